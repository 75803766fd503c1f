"""Making the first GPU ready beside a command's own work. Importing this module imports CuPy.

The job waits for none of it: what is not ready, it loads or compiles itself.
"""

import inspect
import sys
import threading
import zlib
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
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
"""A kernel that is in CuPy's cache once all of this release's usual operations are."""

_this_thread = threading.local()


@contextmanager
def head_start() -> Iterator[None]:
    """Load CUDA's libraries, and compile on the other cores the usual array operations that CuPy's cache lacks."""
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
        cupy.cuda.runtime.free(0)  # gives this thread the device's context
        processes = min(thread_count() - 1, _MOST_PROCESSES)
        if not processes or _is_marked():
            _load_libraries(is_over)
            return
        operations = deque(usual_operations(cupy))
        with _switching_often(), ThreadPoolExecutor(processes, "medgpu usual operations") as pool:
            for _ in range(processes):
                pool.submit(_compile, operations, is_over)
            _load_libraries(is_over)
        if not operations:
            _mark()


@contextmanager
def _switching_often() -> Iterator[None]:
    usual = sys.getswitchinterval()
    sys.setswitchinterval(_SWITCH_SECONDS)
    try:
        yield
    finally:
        sys.setswitchinterval(usual)


def _load_libraries(is_over: threading.Event) -> None:
    """CUB and cuBLAS take up to a tenth of a second at their first use, and cuBLAS more for each kind of product."""
    floats, doubles = (cupy.asarray(np.ones((32, 4096), own)) for own in (np.float32, float))
    square = floats.ravel()[:1024].reshape(32, 32)
    pairs = (square, floats), (floats, floats.T), (doubles, doubles.T)
    for operation in floats.sum, *(partial(cupy.matmul, *pair) for pair in pairs):
        if not is_over.is_set():
            operation()


def _mark() -> None:
    edition = zlib.crc32(Path(inspect.getfile(usual_operations)).read_bytes())
    cupy.RawKernel(f"{_MARK} // {edition}", "usual_operations").compile()


def _is_marked() -> bool:
    def refuse(source: str, options: Sequence[str]) -> bytes:
        raise LookupError

    _this_thread.compile = refuse
    try:
        _mark()
    except LookupError:
        return False
    finally:
        del _this_thread.compile
    return True


def _compile(operations: deque[Operation], is_over: threading.Event) -> None:
    cupy.cuda.runtime.free(0)
    with plain_reductions(), compiler_process() as _this_thread.compile:
        while operations and not is_over.is_set():
            with suppress(Exception):  # the job will compile it, or say why it cannot
                operations.popleft()()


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
