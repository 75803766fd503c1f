"""Compiling CUDA C++ for a named architecture, with no GPU or driver."""

from functools import cache

import pytest


@cache
def compile_for(source, architecture):
    """The compiler's log, which lists each kernel's registers and spills. Fails the test on an error."""
    nvrtc = pytest.importorskip("cuda.bindings.nvrtc", reason="NVRTC is not installed (the nvrtc dependency group)")
    _, program = nvrtc.nvrtcCreateProgram(source.encode(), b"kernels.cu", 0, [], [])
    try:
        options = [f"-arch={architecture}".encode(), b"--std=c++17", b"-ftz=true", b"--ptxas-options=-v"]
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
        log = bytearray(nvrtc.nvrtcGetProgramLogSize(program)[1])
        nvrtc.nvrtcGetProgramLog(program, log)
    finally:
        nvrtc.nvrtcDestroyProgram(program)
    assert status == nvrtc.nvrtcResult.NVRTC_SUCCESS, log.decode()
    return log.decode()
