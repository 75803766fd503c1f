"""Denoising that keeps edges, vessels and motion."""

from napari_medgpu.denoise.diffusion import noise_map
from napari_medgpu.denoise.operator import adaptive

__all__ = ["adaptive", "noise_map"]
