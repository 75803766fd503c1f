"""Compiling CUDA C++ for a named architecture, with no GPU or driver."""

from functools import cache
from typing import NamedTuple

import pytest

# CuPy adds the last two to ours. Without the last, NVRTC 13.0 takes a generic lambda for a host function.
AS_BY_CUPY = [b"--std=c++17", b"-ftz=true", b"--device-as-default-execution-space"]


class Compiled(NamedTuple):
    log: str  # lists each kernel's registers and spills
    ptx: str


@cache
def compile_for(source, architecture):
    """Fails the test on an error."""
    nvrtc = pytest.importorskip("cuda.bindings.nvrtc", reason="NVRTC is not installed (the nvrtc dependency group)")
    options = [f"-arch={architecture}".encode(), *AS_BY_CUPY, b"--ptxas-options=-v"]
    if nvrtc.nvrtcVersion()[1:] >= (12, 9):
        options.append(b"--no-cache")  # where there is a driver; code from its cache comes without the assembler's log
    _, program = nvrtc.nvrtcCreateProgram(source.encode(), b"kernels.cu", 0, [], [])
    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
        log = bytearray(nvrtc.nvrtcGetProgramLogSize(program)[1])
        nvrtc.nvrtcGetProgramLog(program, log)
        assert status == nvrtc.nvrtcResult.NVRTC_SUCCESS, log.decode()
        ptx = bytearray(nvrtc.nvrtcGetPTXSize(program)[1])
        nvrtc.nvrtcGetPTX(program, ptx)
    finally:
        nvrtc.nvrtcDestroyProgram(program)
    return Compiled(log.decode(), ptx.decode())
