"""`regions.measure`: its options and checks."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Annotated, Any, Literal

import numpy as np

from napari_medgpu.compute import Progress
from napari_medgpu.core import kinds
from napari_medgpu.core.markers import Between, Label, Rare, Unit
from napari_medgpu.core.operator import operator
from napari_medgpu.core.result import Record, Result, announce
from napari_medgpu.core.types import Images, Mask, Reporter, TableForm
from napari_medgpu.core.volume import Volume
from napari_medgpu.errors import MedGPUError
from napari_medgpu.io import as_mask, as_volume
from napari_medgpu.io.metadata.known_text import history_fields
from napari_medgpu.io.metadata.layer_names import telling_names
from napari_medgpu.regions.atlases import atlas
from napari_medgpu.regions.coverage import Coverage
from napari_medgpu.regions.options import AtlasFile, CheckSpace
from napari_medgpu.regions.placing import Placed, placed_labels
from napari_medgpu.regions.spaces import check_same_space
from napari_medgpu.regions.spheres import LARGEST_RADIUS_MM, Spheres, spheres_in
from napari_medgpu.regions.statistics import statistics_of
from napari_medgpu.regions.table import OK, REGIONS, columns_of

_UNCOVERED = Label("Uncovered voxels", {"omit": "leave out", "keep": "take as data"})


@operator("regions.measure", command="regions", cohort_table=REGIONS)
def measure(
    images: Images,
    labels: Annotated[Any, AtlasFile(), Label("Regions")],
    *,
    names: Annotated[
        TableForm, kinds.TableFile("*.tsv *.csv *.txt *.xml *.label *.json"), Rare, Label(empty="beside the labels")
    ] = None,
    radius: Annotated[float, Between(0, LARGEST_RADIUS_MM), Unit("mm"), Rare] = 6.0,
    mask: Annotated[Mask, Rare] = None,
    uncovered: Annotated[Literal["omit", "keep"], Rare, _UNCOVERED] = "omit",
    check_space: CheckSpace = True,
    progress: Reporter = None,
) -> Result:
    """Measure images in the regions of an atlas, labels or spheres.

    The regions may lie on any grid in the images' space. A voxel counts for the region in which its centre lies, so no
    value is interpolated. It runs on the CPU.

    Parameters
    ----------
    images
        Maps or 4D scans, each on its own grid.
    labels
        An image of labels; an atlas's name, such as aal or schaefer-200; a result with clusters; or spheres' centres in
        mm, as "-42,20,8; 42,20,8" or a table with x, y, z and perhaps name and radius.
    names
        The regions' names: BIDS's dseg.tsv, FreeSurfer's or ITK-SNAP's table, FSL's XML, or CSV. By default such a file
        beside the labels.
    radius
        That of spheres which have none of their own. 0 takes the voxel at the centre.
    mask
        Only these voxels are measured. It is on the images' grid.
    uncovered
        What becomes of the voxels where an image has no data, such as the zeros outside its mask. NaN never counts.

    Returns
    -------
    Result
        The table ``regions``, with a row for each image, frame and region: its ``label``, ``name``, ``volume_mm3``,
        ``coverage``, ``mean``, ``median`` and ``sd``, and a ``status`` that says why a region has no value.

    Examples
    --------
    >>> image = np.array([[[1.0, 2.0, 6.0, 5.0]]])
    >>> measure(image, np.array([[[1, 1, 1, 2]]])).tables["regions"]["mean"].tolist()
    [3.0, 5.0]
    """
    record = Record("regions.measure")
    announce(progress, [], [REGIONS])
    volumes = _volumes_in(images)
    regions = spheres_in(labels, radius) or atlas(labels, names)
    if isinstance(regions, Spheres) and names is not None:
        raise MedGPUError("names are for an image of labels. Give spheres their names in a column of their table.")
    if isinstance(regions, Volume):
        record.warnings += regions.notes
        record.inputs += filter(None, [regions.origin])
        for volume in volumes if check_space else ():
            check_same_space(regions, volume, record.warn)
    mask = None if mask is None else as_volume(mask, "mask")
    titles = telling_names([volume.name for volume in volumes], [volume.origin for volume in volumes])
    counter = Progress(progress, sum(volume.n_frames for volume in volumes))
    by_grid: dict[Any, Placed] = {}
    parts = []
    guessed = []
    for volume, title in zip(volumes, titles, strict=True):
        record.warnings += volume.notes
        record.inputs += filter(None, [volume.origin])
        inside = as_mask(mask, volume)
        for frames, placed in _placed(regions, volume, by_grid):
            coverage = Coverage(volume, placed.places, inside, takes_all=uncovered == "keep")
            found = statistics_of(volume, placed, coverage, frames, counter)
            parts.append(columns_of(volume, title, frames, placed, found))
            if coverage.has_guessed:
                guessed.append(title)
    columns = {heading: np.concatenate([part[heading] for part in parts]) for heading in parts[0]}
    lacking = np.unique(columns["label"][columns["status"] != OK])
    count = len(np.unique(columns["label"]))
    if guessed:
        record.warn(
            f"The zeros around {guessed[0]}{' and others' if len(set(guessed)) > 1 else ''} were taken to lie outside "
            'its mask, and left out. If they are data, use uncovered="keep" or --uncovered keep.'
        )
    if len(lacking):
        record.warn(f"{len(lacking):,} of {count:,} regions have no value in some image. The column status says why.")
    settings = {
        "labels": "spheres" if isinstance(regions, Spheres) else regions.name,
        "histories": {title: history_fields(own.history) for title, own in zip(titles, volumes, strict=True)},
    }
    source = volumes[0] if len(volumes) == 1 else replace(volumes[0], name=f"{titles[0]} and {len(volumes) - 1} more")
    summary = {"images": len(volumes), "regions": count, "regions_without_value": len(lacking)}
    return record.result(source, [], device="cpu", settings=settings, summary=summary, tables={REGIONS: columns})


def _volumes_in(images: Any) -> list[Volume]:
    if not isinstance(images, list | tuple):
        return [as_volume(images)]
    if not images:
        raise MedGPUError("No images were given. Give at least one.")
    return [as_volume(image, f"images[{number}]") for number, image in enumerate(images)]


def _placed(regions: Volume | Spheres, image: Volume, by_grid: dict[Any, Placed]) -> Iterator[tuple[range, Placed]]:
    """The regions on the image's grid, with the frames that they hold for. `by_grid` keeps the last for the next."""
    if isinstance(regions, Volume) and regions.ndim == 4:
        painted = [frame for frame in regions.data if frame.any()]
        if all(np.array_equal(frame, painted[0]) for frame in painted[1:]):  # people paint one frame of a 4D layer
            regions = regions.with_data(painted[0])
        elif regions.n_frames == image.n_frames:
            for number, frame in enumerate(regions.data):
                yield range(number, number + 1), placed_labels(regions.with_data(frame), image)
            return
        else:
            raise MedGPUError(
                f"{regions.name} has {regions.n_frames} frames that differ, and {image.name} has {image.n_frames}. "
                "Give 3D labels, labels for every frame, or a probabilistic atlas with FSL's XML file as its names."
            )
    grid = image.grid_shape, image.affine.tobytes(), image.placed
    if grid not in by_grid:
        by_grid.clear()
        by_grid[grid] = regions.placed(image) if isinstance(regions, Spheres) else placed_labels(regions, image)
    yield range(image.n_frames), by_grid[grid]
