"""A quicker start for a command's own process."""

import sys
from importlib import import_module


def import_nibabel_alone() -> None:
    """nibabel would spend a fifth of a second importing pydicom, for a kind of NIfTI extension that we pass over."""
    if "pydicom" in sys.modules:
        return
    sys.modules["pydicom"] = None  # type: ignore[assignment]
    try:
        import_module("nibabel")
    finally:
        del sys.modules["pydicom"]
