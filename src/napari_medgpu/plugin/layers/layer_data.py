"""One `Volume` or `Map` in the form from which napari makes a layer."""

import weakref
from dataclasses import asdict, replace
from typing import Any, NamedTuple

import numpy as np

from napari_medgpu.compute import is_dask, to_host
from napari_medgpu.core.result import Map, Result
from napari_medgpu.core.volume import Volume
from napari_medgpu.io.images import holds_labels
from napari_medgpu.io.metadata.recognition import ONE_MINUS_P, is_one_minus_p, is_p, is_statistic
from napari_medgpu.plugin.layers import colours, space
from napari_medgpu.plugin.layers.coverage import COVERAGE_KEY, coverage_of
from napari_medgpu.plugin.layers.edits import MAP_KEY
from napari_medgpu.plugin.layers.from_layers import VECTORS_KEY, remember
from napari_medgpu.plugin.layers.placement import KIND_KEY, METADATA_KEY, Placement
from napari_medgpu.plugin.napari_private import guard_canvases

_USUAL_LEVEL = 0.05


class LayerData(NamedTuple):
    """A layer in the form that napari takes from readers."""

    data: Any
    settings: dict[str, Any]
    type: str


def layer_data(volume: Volume, placement: Placement | None = None, *, owned: bool = False) -> LayerData:
    """A scan as a grey image, or as labels if it is marked as such and holds whole numbers.

    Labels are copied, unless the volume is `owned`: nobody else holds its array.
    """
    placement = placement or Placement.of(volume)
    data = volume.data
    is_ready = owned and isinstance(data, np.ndarray) and data.dtype.kind in "iu" and data.flags.writeable
    if holds_labels(volume) and (labels := volume if is_ready else whole_numbers(volume)) is not None:
        return placed_layer(labels, placement, "labels")
    look: dict[str, Any] = {}
    if volume.gradients is not None:
        look["gamma"] = 0.5  # weighted volumes are far darker than those at b = 0
    if volume.header.acquisition.get("PhotometricInterpretation") == "MONOCHROME1":
        look["colormap"] = "gray_r"  # as on an X-ray film, the least value is white
    return placed_layer(volume, placement, "image", rgb=False, contrast_limits=colours.contrast_limits(volume), **look)


def map_in(volume: Volume) -> Map | None:
    """The map that a volume is, as far as it is known or can be told. None for scans and labels."""
    meaning = volume.known.meaning
    if meaning is not None and meaning.kind == "direction" and volume.n_frames != 3:
        return None
    if meaning is not None and meaning.kind not in ("image", "labels"):
        item = Map(volume, **asdict(meaning))
        if item.threshold is None and item.kind == "statistic":
            return replace(item, threshold=colours.first_threshold(volume), two_sided=True)
        return replace(item, threshold=_USUAL_LEVEL) if item.threshold is None and item.kind == "p" else item
    if is_one_minus_p(volume):
        return Map(volume, **asdict(ONE_MINUS_P))
    if is_p(volume) and colours.sampled_values(volume).all():  # a background of 0 would all show as significant
        return Map(volume, "p", "", threshold=_USUAL_LEVEL)
    if is_statistic(volume):
        return Map(volume, "statistic", "", threshold=colours.first_threshold(volume), two_sided=True)
    return None


def colour_data(volume: Volume, placement: Placement | None = None) -> LayerData:
    """A volume whose three or four frames are red, green, blue and perhaps opacity, as bytes."""
    channels = to_host(volume.data)
    red = volume.with_data(channels[0], tr=None)
    placement = placement or Placement.of(red)
    layer = placed_layer(red, placement, "image", rgb=True, contrast_limits=(0, 255))
    return layer._replace(data=np.ascontiguousarray(np.moveaxis(placement.to_layer(channels), 0, -1)))


def whole_numbers(volume: Volume) -> Volume | None:
    """A copy of the volume that can be painted on, in an integer type, or None if that would change a value."""
    values = to_host(volume.data)
    dtype = {"f": "int32", "b": "uint8"}.get(values.dtype.kind, values.dtype.name)
    with np.errstate(invalid="ignore"):
        labels = np.array(values, dtype)
    return replace(volume, data=labels) if values.dtype.kind != "f" or np.array_equal(labels, values) else None


def placed_layer(volume: Volume, placement: Placement, layer_type: str, **settings: Any) -> LayerData:
    guard_canvases()  # the user may give any layer a colour bar
    space.prepare()
    placement = placement.carrying(volume)
    remember(placement)
    data = volume.data if is_dask(volume.data) else to_host(volume.data)
    if not data.dtype.isnative:
        data = data.astype(data.dtype.newbyteorder("="))
    settings |= {"name": volume.name, "metadata": {METADATA_KEY: placement}, **placement.geometry.settings()}
    return LayerData(placement.to_layer(data), settings, layer_type)


def map_layer(item: Map, result: Result | None, placement: Placement) -> LayerData:
    layer = _by_kind(item, result, placement)
    layer.settings["metadata"].update({KIND_KEY: item.kind, "description": item.description, "unit": item.unit})
    layer.settings["metadata"][MAP_KEY] = weakref.ref(item.volume)
    layer.settings["metadata"][COVERAGE_KEY] = coverage_of(item, result, layer.settings["metadata"][METADATA_KEY])
    return layer


def _by_kind(item: Map, result: Result | None, placement: Placement) -> LayerData:
    volume = item.volume
    if item.kind == "labels":
        layer = placed_layer(whole_numbers(volume) or volume, placement, "labels")
        tables = result.tables.values() if result else ()
        table = next((table for table in tables if "label" in table and table["label"].is_unique), None)
        if table is not None:
            layer.settings["features"] = table.rename(columns={"label": "index"})  # napari's name for it
        return layer
    if item.kind == "direction":
        rgb = colours.direction_colours(volume, result[item.weight] if result and item.weight else None)
        layer = colour_data(volume.with_data(rgb), placement)
        layer.settings["metadata"][VECTORS_KEY] = placement.to_layer(to_host(volume.data))
        return layer
    return _coloured(item, placement)


def _coloured(item: Map, placement: Placement) -> LayerData:
    settings, threshold = colours.appearance(item)
    layer = placed_layer(item.volume, placement, "image", rgb=False, **settings)
    layer.settings["metadata"][colours.THRESHOLD_KEY] = threshold
    return layer
