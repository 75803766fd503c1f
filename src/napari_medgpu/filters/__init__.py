"""Image operations that several fields need."""

from napari_medgpu.filters.smoothing import smooth

__all__ = ["smooth"]
