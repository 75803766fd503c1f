"""A quicker start and end for a command's own process."""

import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module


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
