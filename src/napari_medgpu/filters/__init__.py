"""Image operations that several fields need."""

from napari_medgpu.filters.convolution import convolve
from napari_medgpu.filters.resampling import resample
from napari_medgpu.filters.smoothing import smooth

__all__ = ["convolve", "resample", "smooth"]
