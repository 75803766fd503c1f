"""Making the first GPU ready beside a command's own work. Importing this module imports CuPy.

The job waits for none of it: what is not ready, it loads or compiles itself.
"""

import sys
import threading
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import cupy
import numpy as np
from cupy.cuda import compiler

from napari_medgpu.compute.cuda import plain_reductions
from napari_medgpu.compute.nvrtc_process import compiler_process
from napari_medgpu.compute.threads import thread_count
from napari_medgpu.compute.usual_operations import Operation, usual_operations

_MOST_PROCESSES = 12
_SWITCH_SECONDS = 5e-4  # for which a thread keeps Python's lock; compiling a kernel asks for it some dozens of times
_MARK = 'extern "C" __global__ void usual_operations() {}'
"""A kernel that is in CuPy's cache once a command has had its head start."""

_this_thread = threading.local()


@contextmanager
def head_start() -> Iterator[None]:
    """Load CUDA's libraries and, if CuPy's cache is new, compile the usual array operations on the other cores."""
    is_over = threading.Event()
    thread = threading.Thread(target=_prepare, args=(is_over,), name="medgpu head start")
    thread.start()
    try:
        yield
    finally:
        is_over.set()
        thread.join()


def _prepare(is_over: threading.Event) -> None:
    with suppress(Exception), _compilers_of_threads():  # choosing the device will say what is wrong
        processes = min(thread_count() - 1, _MOST_PROCESSES) if _is_cache_new() else 0
        work = partial(_compile, deque(usual_operations(cupy) if processes else ()), is_over)
        threads = [threading.Thread(target=work, name="medgpu usual operations") for _ in range(processes)]
        if threads:
            sys.setswitchinterval(_SWITCH_SECONDS)
        for thread in threads:
            thread.start()
        try:
            _load_libraries(is_over)
        finally:
            for thread in threads:
                thread.join()


def _load_libraries(is_over: threading.Event) -> None:
    """CUB and cuBLAS take up to a tenth of a second each at their first use."""
    matrix = cupy.asarray(np.ones((2, 2), np.float32))
    for operation in matrix.sum, partial(cupy.matmul, matrix, matrix):
        if not is_over.is_set():
            operation()


def _is_cache_new() -> bool:
    cupy.cuda.runtime.free(0)  # gives this thread the device's context
    compiled: list[str] = []
    _this_thread.compile = lambda source, options: compiled.append(source)
    try:
        cupy.RawKernel(_MARK, "usual_operations").compile()
    finally:
        del _this_thread.compile
    return bool(compiled)


def _compile(operations: deque[Operation], is_over: threading.Event) -> None:
    with suppress(Exception), plain_reductions(), compiler_process() as _this_thread.compile:
        cupy.cuda.runtime.free(0)
        while not is_over.is_set():
            operations.popleft()()  # raises when none is left


@contextmanager
def _compilers_of_threads() -> Iterator[None]:
    """Let CuPy try a thread's own compiler first. It has no public way to that, and this one may go."""
    usual = compiler._NVRTCProgram.compile

    def compile_program(program: Any, options: Sequence[str] = (), *more: Any, **named: Any) -> Any:
        is_plain = program.method == "cubin" and not program.name_expressions
        own = getattr(_this_thread, "compile", None)
        cubin = own(program.src, options) if own and is_plain else None
        return (cubin, None) if cubin else usual(program, options, *more, **named)

    compiler._NVRTCProgram.compile = compile_program
    try:
        yield
    finally:
        compiler._NVRTCProgram.compile = usual
