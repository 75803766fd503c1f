"""Image operations that several fields need."""

from typing import TYPE_CHECKING

from napari_medgpu.lazy import on_first_use

if TYPE_CHECKING:
    from napari_medgpu.filters.convolution import convolve
    from napari_medgpu.filters.resampling import resample
    from napari_medgpu.filters.smoothing import smooth

__all__ = ["convolve", "resample", "smooth"]

__getattr__, __dir__ = on_first_use(
    __name__, convolve="filters.convolution", resample="filters.resampling", smooth="filters.smoothing"
)
