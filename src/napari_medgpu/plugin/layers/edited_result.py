"""A result with the user's edits, in which no table silently contradicts them."""

from collections.abc import Iterable
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np
from napari.layers import Layer

from napari_medgpu.compute import to_host
from napari_medgpu.core.read_only import ReadOnly
from napari_medgpu.core.result import Result
from napari_medgpu.core.tables import Tables
from napari_medgpu.core.volume import Volume
from napari_medgpu.errors import MedGPUError
from napari_medgpu.plugin.layers.edits import MAP_KEY, is_edited
from napari_medgpu.plugin.layers.placement import METADATA_KEY

if TYPE_CHECKING:
    from pandas import DataFrame

UNEDITED = "_unedited"


def with_layer_edits(result: Result, layers: Iterable[Layer]) -> Result:
    """The result with the values that its edited layers hold, or itself if there are none."""
    names = {id(item.volume): name for name, item in result.maps.items() if item.kind != "direction"}
    for layer in layers:
        shown = layer.metadata.get(MAP_KEY)
        if shown is None or (name := names.get(id(shown()))) is None or not is_edited(layer):
            continue
        placement = layer.metadata[METADATA_KEY]
        if layer.data.shape != placement.geometry.shape:
            raise MedGPUError(
                f"{layer.name} has another shape than the result. Save that layer by itself, and close it."
            )
        result = with_edit(result, name, placement.to_volume(np.array(layer.data)))
    return result


def with_edit(result: Result, name: str, edited: Volume) -> Result:
    """The result with other values in one map. The map as it was computed stays, with `UNEDITED` after its name."""
    item = result.maps[name]
    maps = dict(result.maps)
    volume = item.volume.with_data(to_host(edited.data_on_grid_of(item.volume)))
    if item.kind == "labels" and (covered := volume.known.covered) is not None:
        volume = volume.knowing(covered=to_host(covered) | (volume.data != 0))
    maps[name] = replace(item, volume=volume)
    warning = f"The map {name} was edited by hand."
    if not np.array_equal(volume.data, to_host(item.volume.data), equal_nan=True):  # an image's layer shares its array
        computed = replace(item.volume, name=name + UNEDITED)
        maps.setdefault(computed.name, replace(item, volume=computed, primary=False))
    tables = dict(result.tables)
    summary = dict(result.summary)
    if name == "labels" and "clusters" in tables:
        tables["clusters"] = _recounted(tables["clusters"], volume)
        if "time_courses" in tables:
            tables["time_courses" + UNEDITED] = tables.pop("time_courses")
        if "voxels" in summary:
            summary["voxels"] = int(np.count_nonzero(volume.data))
        warning += " The clusters' voxels and volume_mm3 are counted from it."
    warning += " All other maps, columns and figures are as they were computed, before the edit."
    warnings = tuple(dict.fromkeys([*result.warnings, warning]))
    return replace(result, maps=ReadOnly(maps), tables=Tables(tables), summary=ReadOnly(summary), warnings=warnings)


def _recounted(table: "DataFrame", labels: Volume) -> "DataFrame":
    """The table with the sizes of the edited labels. A new label gets a row with its size alone."""
    import pandas

    sizes = pandas.Series(labels.data[labels.data != 0].astype(np.int64)).value_counts()
    table = table.set_index("label")
    table = table.reindex(table.index.union(sizes.index).rename("label"))
    before = "voxels" + UNEDITED
    table[before] = table.get(before, table["voxels"]).fillna(0).astype(np.int64)
    table["voxels"] = sizes.reindex(table.index, fill_value=0)
    table["volume_mm3"] = table["voxels"] * labels.voxel_mm3
    return table.reset_index()
