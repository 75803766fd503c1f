"""A quicker start and end for a command's own process."""

import ctypes
import gc
import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib import import_module
from importlib.util import find_spec


@contextmanager
def importing() -> Iterator[None]:
    """Imports make many objects and no garbage, so the collector need neither run meanwhile nor look at them later."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def import_nibabel_alone() -> None:
    """nibabel would spend a fifth of a second importing pydicom, for a kind of NIfTI extension that we pass over."""
    if "pydicom" in sys.modules:
        return
    sys.modules["pydicom"] = None  # type: ignore[assignment]
    try:
        import_module("nibabel")
    finally:
        del sys.modules["pydicom"]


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

    if find_spec("cupy") is not None:
        os.environ.setdefault("CUPY_NVRTC_USE_PCH", "1")  # halves the time that CuPy takes to compile each small kernel
        threading.Thread(target=start, name="medgpu driver").start()
