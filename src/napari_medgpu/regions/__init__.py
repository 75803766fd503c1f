"""Atlases, and measures of images in regions."""

from typing import TYPE_CHECKING

from napari_medgpu.lazy import on_first_use

if TYPE_CHECKING:
    from napari_medgpu.regions.atlases import atlas
    from napari_medgpu.regions.operator import measure

__all__ = ["atlas", "measure"]

__getattr__, __dir__ = on_first_use(__name__, atlas="regions.atlases", measure="regions.operator")
