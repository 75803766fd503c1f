"""Diffusion MRI: models fitted to every voxel of a scan."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from napari_medgpu.dmri.fitting import fit
from napari_medgpu.gradients import Gradients
from napari_medgpu.io.gradient_files import read_gradients

if TYPE_CHECKING:
    from napari_medgpu.dmri.model import Model

__all__ = ["Gradients", "Model", "fit", "read_gradients"]


def __getattr__(name: str) -> Any:
    """`Model` imports SymPy, which is slow, and which a built-in model needs only for its first fit."""
    if name == "Model":
        return import_module(f"{__name__}.model").Model
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
