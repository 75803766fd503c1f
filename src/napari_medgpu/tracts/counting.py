"""`density` and `connectome`, of streamlines that are stored."""

from dataclasses import replace
from typing import Annotated, Any

import numpy as np

from napari_medgpu import compute
from napari_medgpu.compute import Progress
from napari_medgpu.core import kinds
from napari_medgpu.core.grid import Grid
from napari_medgpu.core.markers import Label, Rare
from napari_medgpu.core.operator import operator
from napari_medgpu.core.result import Record, Result, announce
from napari_medgpu.core.streamlines import Streamlines
from napari_medgpu.core.types import Device, Image, Reporter, TableForm
from napari_medgpu.core.volume import Volume
from napari_medgpu.errors import MedGPUError
from napari_medgpu.io import as_volume
from napari_medgpu.regions.atlases import atlas
from napari_medgpu.regions.options import AtlasFile
from napari_medgpu.regions.spaces import check_same_space
from napari_medgpu.tracts import tables
from napari_medgpu.tracts.options import CheckSpace, EndRadius, Tracks, as_streamlines
from napari_medgpu.tracts.visits.lines import add_stored
from napari_medgpu.tracts.visits.tallies import Connectome, Density

_SAMPLED_POINTS = 10_000
_MOSTLY = 0.5


@operator("tracts.density", command="density")
def density(
    tracks: Tracks,
    *,
    like: Annotated[Image | None, Label("On the grid of", {None: "the tracked image"})] = None,
    check_space: CheckSpace = True,
    device: Device = "auto",
    progress: Reporter = None,
) -> Result:
    """Count the streamlines that pass through each voxel.

    A streamline counts once in each voxel that it crosses, however far apart its points are.

    Parameters
    ----------
    like
        An image in the streamlines' space, whose grid is wanted. By default the one that their file records.

    Returns
    -------
    Result
        The map ``density``.

    Examples
    --------
    >>> lines = Streamlines([[(0, 0, 0), (2, 0, 0)], [(1, 0, 0), (1, 1, 0)]])
    >>> density(lines, like=Volume(np.zeros((1, 2, 3)), np.eye(4)), device="cpu")["density"].data.tolist()
    [[[1.0, 2.0, 1.0], [0.0, 1.0, 0.0]]]
    """
    record = Record("tracts.density")
    lines = as_streamlines(tracks)
    if like is not None:
        grid = placed_beside(lines, as_volume(like, "like"), record, check_space=check_space)
    elif lines.grid is not None:
        grid = placed_beside(lines, lines.grid.blank("the grid in their file"), record, check_space=False)
    else:
        raise MedGPUError(f"{lines.name} records no grid. Give an image in its space as like or --like.")
    announce(progress, ["density"])
    with compute.on(device) as backend:
        tally = Density(backend, Grid.of(grid))
        add_stored(backend, lines, [tally], Progress(progress, len(lines)))
        counts = tally.counts()
    summary = {"streamlines": len(lines), "volume_mm3": int(np.count_nonzero(counts)) * grid.voxel_mm3}
    maps = [tables.density_map(grid, counts)]
    return record.result(
        stand_in(lines), maps, device=backend.description, settings={"like": grid.name}, summary=summary
    )


@operator("tracts.connectome", command="connectome", cohort_table=tables.CONNECTOME)
def connectome(
    tracks: Tracks,
    labels: Annotated[Any, AtlasFile(), Label("Regions")],
    *,
    names: Annotated[
        TableForm, kinds.TableFile("*.tsv *.csv *.txt *.xml *.label *.json"), Rare, Label(empty="beside the labels")
    ] = None,
    end_radius: EndRadius = 4.0,
    check_space: CheckSpace = True,
    device: Device = "auto",
    progress: Reporter = None,
) -> Result:
    """Count the streamlines that join each two regions of an atlas.

    Parameters
    ----------
    labels
        An image of labels on any grid in the streamlines' space, or an atlas's name, such as aal.
    names
        The regions' names, as for regions. By default a file beside the labels.

    Returns
    -------
    Result
        The table ``connectome``, with a row for each pair of regions: its ``streamlines``, their ``share`` of all, and
        their mean ``length_mm``. The table ``matrix`` has the same counts in a square.

    Examples
    --------
    >>> lines = Streamlines([[(0, 0, 0), (2, 0, 0)]])
    >>> result = connectome(lines, Volume(np.array([[[1, 0, 2]]]), np.eye(4)), device="cpu")
    >>> result.tables["connectome"]["streamlines"].tolist()
    [0, 1, 0]
    """
    record = Record("tracts.connectome")
    lines = as_streamlines(tracks)
    nodes = placed_beside(lines, atlas(labels, names), record, check_space=check_space)
    announce(progress, [], [tables.CONNECTOME, tables.MATRIX])
    with compute.on(device) as backend:
        tally = Connectome(backend, nodes, end_radius)
        add_stored(backend, lines, [tally], Progress(progress, len(lines)))
    summary = {"streamlines": len(lines)}
    found = tables.of_connectome(tally, nodes, tables.Owner.of_lines(lines), record, summary)
    settings = {"labels": nodes.name}
    return record.result(
        stand_in(lines), [], device=backend.description, settings=settings, summary=summary, tables=found
    )


def stand_in(lines: Streamlines) -> Volume:
    """An image that speaks for streamlines where a result or a check wants one."""
    if lines.grid is None:
        return Volume(np.zeros((1, 1, 1)), name=lines.name, origin=lines.origin, notes=lines.notes)
    blank = lines.grid.blank(lines.name)
    subject = {"sub": lines.grid.subject} if lines.grid.subject else {}
    return replace(blank.knowing(entities={**blank.known.entities, **subject}), origin=lines.origin, notes=lines.notes)


def placed_beside(lines: Streamlines, image: Volume, record: Record, *, check_space: bool) -> Volume:
    """An image in the space of streamlines. A plain array takes their grid. Refuses one that they miss."""
    record.warnings += image.notes
    record.inputs += filter(None, [image.origin])
    if not image.placed and lines.grid is not None:
        if Grid.of(image).shape_3d != lines.grid.shape_3d:
            raise MedGPUError(f"{image.name} has no affine, so its place is unknown. Pass mg.Volume(array, affine).")
        image = replace(image, affine=lines.grid.affine, placed=True)
    elif check_space:
        check_same_space(image, stand_in(lines), record.warn)
    inside = Grid.of(image).contains(lines.points[:: 1 + len(lines.points) // _SAMPLED_POINTS]).mean()
    if not inside and not Grid.of(image).meets_box_of(np.array([lines.points.min(axis=0), lines.points.max(axis=0)])):
        raise MedGPUError(f"{lines.name} lies wholly outside {image.name}. Check that they are in one space.")
    if inside < _MOSTLY:
        record.warn(f"{1 - inside:.0%} of {lines.name} lies outside {image.name}. Check that they are in one space.")
    return image
