"""Files, and the forms in which operators take and return images."""

from napari_medgpu.io.files import load, load_all, save
from napari_medgpu.io.inputs import ImageLike, as_mask, as_stack, as_volume, like
from napari_medgpu.io.names import IMAGE_SUFFIXES, stem

__all__ = [
    "IMAGE_SUFFIXES",
    "ImageLike",
    "as_mask",
    "as_stack",
    "as_volume",
    "like",
    "load",
    "load_all",
    "save",
    "stem",
]
