"""Diffusion MRI: models fitted to every voxel of a scan."""

from napari_medgpu.dmri.fitting import fit
from napari_medgpu.gradients import Gradients
from napari_medgpu.io.gradient_files import read_gradients

__all__ = ["Gradients", "fit", "read_gradients"]
