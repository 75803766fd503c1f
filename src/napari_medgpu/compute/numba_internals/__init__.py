"""Every use of Numba's and LLVM's internals, so that an upgrade can break only these modules."""
