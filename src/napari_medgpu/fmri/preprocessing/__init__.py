"""Slice timing, motion correction, smoothing and detrending of a run."""

from napari_medgpu.fmri.preprocessing.operator import preprocess

__all__ = ["preprocess"]
