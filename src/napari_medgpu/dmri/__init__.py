"""Diffusion MRI: models fitted to every voxel of a scan."""

from typing import TYPE_CHECKING

from napari_medgpu.core.gradients import Gradients
from napari_medgpu.io.metadata.gradient_files import read_gradients
from napari_medgpu.lazy import on_first_use

if TYPE_CHECKING:
    from napari_medgpu.dmri.deconvolution.operator import deconvolve
    from napari_medgpu.dmri.models.model import Model
    from napari_medgpu.dmri.operator import fit
    from napari_medgpu.dmri.preprocessing.operator import preprocess

__all__ = ["Gradients", "Model", "deconvolve", "fit", "preprocess", "read_gradients"]

# `Model` imports SymPy, which is slow, and which a built-in model needs only for its first fit.
__getattr__, __dir__ = on_first_use(
    __name__,
    Model="dmri.models.model",
    deconvolve="dmri.deconvolution.operator",
    fit="dmri.operator",
    preprocess="dmri.preprocessing.operator",
)
