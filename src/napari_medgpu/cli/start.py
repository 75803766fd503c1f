"""A quicker start and end for a command's own process."""

import atexit
import ctypes
import gc
import os
import sys
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from functools import partial
from importlib import import_module
from types import ModuleType

_OBJECTS_BETWEEN_COLLECTIONS = 20_000


@contextmanager
def importing() -> Iterator[None]:
    """Imports make many objects and no garbage, so the collector need neither run meanwhile nor look at them later.

    It then runs less often than usual, since a job imports as much again.
    """
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
        gc.enable()


@contextmanager
def quick_end() -> Iterator[None]:
    """If the block exits with success, the process ends as soon as its threads and its exit handlers have.

    Taking Python's modules and CUDA's libraries apart takes a tenth of a second, and the system frees them anyway.
    """
    codes: list[object] = []

    @atexit.register  # before the job's own handlers, so it runs after them
    def end() -> None:
        if codes == [0]:
            with suppress(OSError, AttributeError):  # a stream is closed, as Python's own end will say
                sys.stdout.flush()
                sys.stderr.flush()
                os._exit(0)

    try:
        yield
    except SystemExit as ending:
        codes.append(ending.code)
        raise


@contextmanager
def _without(package: str) -> Iterator[None]:
    """Hide a package from imports that can do without it."""
    if package in sys.modules:
        yield
        return
    sys.modules[package] = None  # type: ignore[assignment]
    try:
        yield
    finally:
        del sys.modules[package]


def import_nibabel_alone() -> None:
    """nibabel would spend a fifth of a second importing pydicom, for a kind of NIfTI extension that we pass over."""
    with _without("pydicom"):
        import_module("nibabel")


def import_cupy_alone() -> None:
    """CuPy's first comparison would import SciPy's sparse matrices, which takes longer than CuPy itself."""
    with _without("scipy.sparse"), suppress(Exception):  # choosing the device will say what is wrong
        import_module("cupyx")


def gpu_head_start() -> AbstractContextManager[None]:
    """Call it after `import_cupy_alone`."""
    if "cupyx" not in sys.modules:
        return nullcontext()
    from napari_medgpu.compute.head_start import head_start

    return head_start()


def put_off_imports() -> None:
    """Let what SciPy imports but seldom uses load at its first use. A stand-in is safe for threads, unlike LazyLoader.

    It touches NumPy's Fortran wrapper and its tests' helpers, and its image filters ask for its special functions.
    """
    for name in "numpy.f2py", "numpy.testing", "scipy.special":
        if name not in sys.modules:
            stand_in = ModuleType(name)
            vars(stand_in)["__getattr__"] = partial(_member_of, name)
            package, _, own_name = name.partition(".")
            setattr(import_module(package), own_name, stand_in)


def _member_of(module: str, name: str) -> object:
    return getattr(import_module(module), name)


def start_gpu_driver() -> None:
    """Open the first GPU in the background, which takes about as long as the imports. CuPy then finds it open.

    The driver is called directly, since a second thread must not import what the first is importing.
    """

    def start() -> None:
        with suppress(OSError, AttributeError):  # there is none, as `medgpu doctor` would say
            driver = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
            device = ctypes.c_int()
            if driver.cuInit(0) == 0 and driver.cuDeviceGet(ctypes.byref(device), 0) == 0:
                driver.cuDevicePrimaryCtxRetain(ctypes.byref(ctypes.c_void_p()), device)

    os.environ.setdefault("CUPY_NVRTC_USE_PCH", "1")  # halves the time that CuPy takes to compile each small kernel
    threading.Thread(target=start, name="medgpu driver").start()
