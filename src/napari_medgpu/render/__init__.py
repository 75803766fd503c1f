"""Pictures of activity as light inside an anatomy."""

from napari_medgpu.render.operator import light

__all__ = ["light"]
