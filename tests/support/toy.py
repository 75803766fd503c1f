"""An operator in one module. docs/architecture.md walks through it."""

from typing import Annotated, Literal

import numpy as np

from napari_medgpu import compute
from napari_medgpu.core.markers import Above, Needs, Rare
from napari_medgpu.core.operator import operator
from napari_medgpu.core.result import Map, Record, Result
from napari_medgpu.core.types import Device, Image, Mask
from napari_medgpu.io import as_mask, as_volume


@operator("toy.threshold", command="threshold")
def threshold(
    image: Image,
    *,
    level: float = 0.5,
    edge: Literal["hard", "soft"] = "hard",
    width: Annotated[float, Above(0), Needs(edge="soft"), Rare] = 0.1,
    mask: Mask = None,
    device: Device = "auto",
) -> Result:
    """Mark the voxels above a level.

    Parameters
    ----------
    image
        Any image.
    level
        The value that a voxel must exceed.
    edge
        A soft edge rises from 0 to 1 about the level.
    width
        The range of values over which it does.
    mask
        Voxels outside it become 0.
    """
    record = Record("toy.threshold")
    volume = as_volume(image)
    inside = as_mask(mask, volume)
    with compute.on(device) as backend:
        excess = backend.upload(volume.gather(inside)) - level
        marks = backend.xp.clip(excess / width + 0.5, 0, 1) if edge == "soft" else excess > 0
        marks = backend.download(marks.astype(np.float32))
    marked = Map(volume.scatter(marks[0], inside, "marked"), "fraction", "Whether a voxel is above the level")
    return record.result(volume, [marked], device=backend.description, summary={"voxels": int((marks > 0).sum())})
