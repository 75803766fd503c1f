"""Tractography: following fibres, and measuring the streamlines."""

from typing import TYPE_CHECKING

from napari_medgpu.lazy import on_first_use

if TYPE_CHECKING:
    from napari_medgpu.tracts.bundles import measure, profile
    from napari_medgpu.tracts.counting import connectome, density
    from napari_medgpu.tracts.operator import track
    from napari_medgpu.tracts.tracker import Tracker

__all__ = ["Tracker", "connectome", "density", "measure", "profile", "track"]

__getattr__, __dir__ = on_first_use(
    __name__,
    Tracker="tracts.tracker",
    connectome="tracts.counting",
    density="tracts.counting",
    measure="tracts.bundles",
    profile="tracts.bundles",
    track="tracts.operator",
)
