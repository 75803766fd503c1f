"""Pictures as rows of slices, in one of the layouts."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from napari_medgpu.errors import MedGPUError
from napari_medgpu.figures import cuts, glass
from napari_medgpu.figures.picture import Picture
from napari_medgpu.figures.planes import AXES, Space, slab_axis
from napari_medgpu.figures.sheets import Row, Tile

LAYOUTS = ("planes", "row", "mosaic", "glass")

_IN_ROW = 7
_IN_SLAB_ROW = 5
_IN_MOSAIC = 24


@dataclass(frozen=True, eq=False)
class Layout:
    """The options of `figure` that decide where pictures are cut."""

    name: str | None = None
    at: np.ndarray | None = None
    axis: str | None = None
    slices: int | Sequence[float] | None = None
    radiological: bool = False


def rows_of(pictures: Sequence[Picture], layout: Layout) -> list[Row]:
    """Each statistic is cut at its own peak. Other maps are all cut alike, so that they can be compared."""
    first = pictures[0]
    space = Space.of(first.interest, radiological=layout.radiological)
    wants_slices = layout.axis is not None or layout.slices is not None
    name = layout.name or (
        "row" if wants_slices or (slab_axis(first.interest) is not None and layout.at is None) else "planes"
    )
    if wants_slices and name not in ("row", "mosaic"):
        raise MedGPUError(f"axis and slices apply to a row or a mosaic, not to the layout {name}. Leave them out.")
    if layout.at is not None and name != "planes":
        raise MedGPUError(f"at applies to three planes, not to the layout {name}. Leave it out, or give slices.")
    if name == "glass":
        return [_glass_row(picture, layout) for picture in pictures]
    boxes = np.array([cuts.view_box(picture, space) for picture in pictures])
    box = np.array([boxes[:, 0].min(axis=0), boxes[:, 1].max(axis=0)])
    rows = []
    for picture in pictures:
        guide = first if picture.peak is None else picture
        if name == "planes":
            point = guide.focus if layout.at is None else layout.at
            marked = layout.at is not None or (picture.peak is not None and bool(picture.interest.data.any()))
            strips = [cuts.three_planes(picture, space, box, point, marked=marked)]
        else:
            strips = _strips(guide, space, box, layout, is_mosaic=name == "mosaic")
        tiles = [[Tile(cut, picture.layers) for cut in strip] for strip in strips]
        rows.append(Row(tiles, picture.title, f"{picture.note} {picture.ground}".strip(), picture.key))
    return rows


def _strips(
    picture: Picture, space: Space, box: np.ndarray, layout: Layout, *, is_mosaic: bool
) -> list[list[cuts.Cut]]:
    thin = slab_axis(picture.interest)
    normal = AXES["axial"] if thin is None else space.normal_of(picture.interest, thin)
    normal = normal if layout.axis is None else AXES[layout.axis]
    slices = layout.slices or (_IN_MOSAIC if is_mosaic else _IN_ROW if thin is None else _IN_SLAB_ROW)
    chosen = cuts.parallel_slices(picture, space, box, normal, slices, at_peaks=not is_mosaic)
    if not is_mosaic:
        return [chosen]
    count = math.ceil(len(chosen) / math.ceil(math.sqrt(1.5 * len(chosen))))
    columns = math.ceil(len(chosen) / count)
    return [chosen[start : start + columns] for start in range(0, len(chosen), columns)]


def _glass_row(picture: Picture, layout: Layout) -> Row:
    overlay = glass.overlay_of(picture)
    space = Space(np.eye(3), radiological=layout.radiological)
    box = glass.BOX_MM
    if (inside := picture.interest.data > 0).any():
        shown = space.box(picture.interest, inside)
        box = np.array([np.minimum(box[0], shown[0]), np.maximum(box[1], shown[1])])
    tiles = [
        Tile(
            cuts.Cut(space.plane(normal, 0, box), ""),
            [glass.projected(overlay, normal)],
            partial(glass.draw_outlines, normal=normal),
        )
        for normal in range(3)
    ]
    note = f"{picture.note} Each point shows the strongest value along its line of sight, in MNI space."
    return Row([tiles], picture.title, note, picture.key, is_dark=False)
