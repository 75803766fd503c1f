"""A process that compiles CUDA source, since NVRTC parses only one source at a time in each.

It is run as a script with the library's path, and imports little, so that it starts at once. It needs no GPU.
"""

import ctypes
import marshal
import sys
from collections.abc import Sequence
from contextlib import suppress


def cubin_of(nvrtc: ctypes.CDLL, source: str, options: Sequence[str]) -> bytes:
    """Empty if the source does not compile."""
    program, size = ctypes.c_void_p(), ctypes.c_size_t()
    if nvrtc.nvrtcCreateProgram(ctypes.byref(program), source.encode(), None, 0, None, None):
        return b""
    try:
        words = (ctypes.c_char_p * len(options))(*map(str.encode, options))
        if nvrtc.nvrtcCompileProgram(program, len(words), words):
            return b""
        nvrtc.nvrtcGetCUBINSize(program, ctypes.byref(size))
        cubin = ctypes.create_string_buffer(size.value)
        return b"" if nvrtc.nvrtcGetCUBIN(program, cubin) else cubin.raw
    finally:
        nvrtc.nvrtcDestroyProgram(ctypes.byref(program))


def serve(library: str) -> None:
    """Answer each source and its options on standard input, until that is closed."""
    nvrtc = ctypes.CDLL(library)
    with suppress(EOFError, KeyboardInterrupt):  # NVRTC removes its temporary files only on a normal exit
        while True:
            marshal.dump(cubin_of(nvrtc, *marshal.load(sys.stdin.buffer)), sys.stdout.buffer)
            sys.stdout.buffer.flush()


if __name__ == "__main__":
    serve(sys.argv[1])
