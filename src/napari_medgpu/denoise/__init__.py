"""Denoising that keeps edges, vessels and motion."""

from napari_medgpu.denoise.operator import adaptive

__all__ = ["adaptive"]
