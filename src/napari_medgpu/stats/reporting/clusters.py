"""A permutation test's clusters at any level, from its `Result` alone: tables, images and region names."""

import time
from collections.abc import Callable
from dataclasses import replace
from typing import Annotated, Any

import numpy as np

from napari_medgpu.core import kinds
from napari_medgpu.core.markers import Between
from napari_medgpu.core.operator import operator
from napari_medgpu.core.read_only import ReadOnly
from napari_medgpu.core.result import Map, Result
from napari_medgpu.core.tables import Tables
from napari_medgpu.core.types import FileName
from napari_medgpu.core.volume import Volume
from napari_medgpu.errors import MedGPUError
from napari_medgpu.regions.options import Atlas, CheckSpace
from napari_medgpu.stats.inference import ALPHA
from napari_medgpu.stats.reporting.listings import ATLAS, HIGHEST_LEVEL, as_test, kinds_in, labels_name, listing_of
from napari_medgpu.stats.reporting.subject_values import SUBJECTS, VALUES, values_table


@operator("fmri.list_clusters", command="list-clusters", in_batch=False)
def list_clusters(
    result: Annotated[Result | FileName, kinds.Folder()],
    *,
    atlas: Atlas = None,
    level: Annotated[float, Between(0, HIGHEST_LEVEL)] = ALPHA,
    check_space: CheckSpace = True,
) -> Result:
    """List a test's clusters again, with an atlas's names or at another level. The test is not run again.

    Parameters
    ----------
    result
        The result of a group or subject test, or its folder.
    level
        The family-wise p up to which a voxel is significant.

    Returns
    -------
    Result
        The same result, with new ``clusters`` tables and ``cluster_labels`` images. It keeps an earlier atlas unless
        another is given.

    Examples
    --------
    >>> from napari_medgpu.fmri import group_test
    >>> maps = np.random.default_rng(0).normal(size=(12, 8, 8, 8))
    >>> maps[:, 4, 4, 4] += 4
    >>> named = list_clusters(group_test(maps, device="cpu"), atlas=np.full((8, 8, 8), 7))
    >>> named.tables["clusters"]["region"].tolist()
    ['label 7']
    """
    tested = as_test(result)
    warnings = list(tested.warnings)
    regions = atlas_for(atlas, next(iter(tested.values())), check_space, warnings.append)
    if level != tested.settings.get("level", ALPHA):
        tables = {name: table for name, table in tested.tables.items() if name.rpartition("/")[2] != VALUES}
        tested = replace(tested, tables=Tables(tables))
    settings = {**tested.settings, "level": level}
    tested = replace(tested, warnings=tuple(dict.fromkeys(warnings)), settings=ReadOnly(settings))
    return replace(with_clusters(tested, regions, level), seconds=tested.seconds)


def atlas_for(given: Any, image: Volume, check_space: bool, warn: Callable[[str], object]) -> Volume | None:
    """The `atlas` option as labels on the grid of a test's maps. Call it before the test, so that it fails early."""
    if given is None:
        return None
    from napari_medgpu.regions import atlases, placing, spaces

    atlas = atlases.atlas(given)
    if atlas.n_frames > 1:
        raise MedGPUError(f"The atlas {atlas.name} is 4D. Give 3D labels, or FSL's XML file for a probabilistic atlas.")
    if check_space:
        spaces.check_same_space(atlas, image, warn)
    for note in atlas.notes:
        warn(note)
    labels = placing.labels_on_grid(atlas, image).astype(np.int32)
    names = {
        label: atlas.known.label_names[label] for label in np.unique(labels).tolist() & atlas.known.label_names.keys()
    }
    placed = replace(image.map_of(labels, atlas.name), origin=atlas.origin)
    return placed.knowing(label_names=dict(sorted(names.items())))


def with_clusters(result: Result, atlas: Volume | None, level: float) -> Result:
    """The result with each contrast's `clusters`, `cluster_labels` and, for a group, `subject_values`."""
    started = time.perf_counter()
    maps = dict(result.maps)
    tables = result.tables.as_held()
    if atlas is not None:
        maps[ATLAS] = _labels_map(replace(atlas, name=ATLAS), f"The regions of {atlas.name}")
        inputs = (*result.inputs, *filter(None, [atlas.origin]))
        result = replace(result, maps=ReadOnly(maps), inputs=inputs)
    for prefix, own_kinds in kinds_in(result).items():
        listings = {kind: listing_of(result, prefix, kind, level) for kind in own_kinds}
        statistic = result[prefix + result.summary[f"{prefix}statistic"]]
        for kind, listing in listings.items():
            image = listing.image(statistic, prefix + labels_name(kind))
            maps[image.name] = _labels_map(image, f"The clusters with a corrected p of at most {level:g}")
        parts = [{"inference": np.full(len(own.peaks), kind), **own.columns} for kind, own in listings.items()]
        tables[f"{prefix}clusters"] = {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
        if SUBJECTS in tables and (values := values_table(result, listings)) is not None:
            tables[prefix + VALUES] = values
    seconds = result.seconds + time.perf_counter() - started
    return replace(result, maps=ReadOnly(maps), tables=Tables(tables), seconds=seconds)


def named_by(result: Result, atlas: Any, warn: Callable[[str], object], *, check_space: bool = True) -> Result:
    """The result with its clusters named by another atlas, or with None by none. Its settings stay as they are."""
    maps = {name: item for name, item in result.maps.items() if name != ATLAS}
    regions = atlas_for(atlas, next(iter(result.values())), check_space, warn)
    named = with_clusters(replace(result, maps=ReadOnly(maps)), regions, result.settings.get("level", ALPHA))
    return replace(named, seconds=result.seconds)


def _labels_map(volume: Volume, description: str) -> Map:
    item = Map(volume, "labels", description)
    return replace(item, volume=volume.knowing(meaning=item.meaning))
