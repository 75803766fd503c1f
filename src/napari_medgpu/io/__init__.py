"""Files, and the forms in which operators take and return images."""

from napari_medgpu.io.files import load, load_all
from napari_medgpu.io.inputs import as_mask, as_stack, as_volume, like
from napari_medgpu.io.names import IMAGE_SUFFIXES, stem
from napari_medgpu.io.scripting import save

__all__ = [
    "IMAGE_SUFFIXES",
    "as_mask",
    "as_stack",
    "as_volume",
    "like",
    "load",
    "load_all",
    "save",
    "stem",
]
