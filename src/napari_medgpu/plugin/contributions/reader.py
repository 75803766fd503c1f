"""Opening scans: napari's reader contribution."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import napari
import numpy as np
from napari.utils.notifications import show_warning

from napari_medgpu.core.volume import Volume
from napari_medgpu.errors import MedGPUError
from napari_medgpu.io import as_stack, load, load_all
from napari_medgpu.io.formats.intents import holds_colour
from napari_medgpu.io.images import as_labels, holds_dicom
from napari_medgpu.io.metadata.recognition import is_labels
from napari_medgpu.io.names import image_suffix
from napari_medgpu.io.results.folder import is_result
from napari_medgpu.io.streamlines.files import is_streamlines, read_streamlines
from napari_medgpu.plugin.layers.layer_data import LayerData, colour_data, layer_data, map_in
from napari_medgpu.plugin.layers.to_layers import lone_map_data, streamlines_data

_SERIES_KEY = "medgpu series"
_CENTRE_KEY = "medgpu centre"
_NO_LAYERS: list[Any] = [(None,)]  # as napari wants it
_MOST_LAYERS = 100
_CHANNELS = ("red", "green", "blue")


def get_reader(path: str | Sequence[str]) -> Callable[[str | Sequence[str]], list[Any]] | None:
    kinds = (image_suffix, is_streamlines, is_result, holds_dicom)
    return read if all(any(is_kind(own) for is_kind in kinds) for own in _paths(path)) else None


def read(path: str | Sequence[str]) -> list[Any]:
    """A layer for each image in a file or folder, a result as it was shown, or a stack of files as one 4D layer."""
    paths = _paths(path)
    if len(paths) == 1 and is_result(paths[0]):
        return _result_layers(paths[0])
    if all(map(is_streamlines, paths)):
        return [layer for file in paths for layer in _streamline_layers(file)]
    if len(paths) > 1 and not all(map(holds_dicom, paths)):
        return _layers([as_stack([load(path) for path in paths], "files")], paths[0])
    volumes: list[Volume] = []
    for file in paths:  # each of a DICOM series' files opens all of it, and people select them all
        if not any(file.absolute() in volume.files for volume in volumes) and not _came_with_another(file):
            volumes += load_all(file, to_look=True)
    return _layers(volumes, paths[0]) if volumes else _NO_LAYERS


def _paths(path: str | Sequence[str]) -> list[Path]:
    return list(map(Path, [path] if isinstance(path, str) else path))


def _result_layers(folder: Path) -> list[LayerData]:
    from napari_medgpu.plugin.layers.saved import saved_layers  # which imports the analyses

    try:
        return saved_layers(folder) or _NO_LAYERS
    except (KeyError, TypeError) as error:
        raise MedGPUError(
            f"The result in {folder} was changed or cut short: its summary does not fit its maps. "
            "Save it again, or open its maps singly."
        ) from error


def _streamline_layers(file: Path) -> list[LayerData]:
    lines = read_streamlines(file)
    for note in lines.notes if len(lines.points) else [f"{file} holds no streamlines."]:
        show_warning(note)
    return list(streamlines_data(lines).values())


def _came_with_another(file: Path) -> bool:
    viewer = napari.current_viewer() if holds_dicom(file) else None
    return viewer is not None and any(file.absolute() in layer.metadata.get(_SERIES_KEY, ()) for layer in viewer.layers)


def _layers(volumes: Sequence[Volume], opened: Path) -> list[LayerData]:
    if len(volumes) > _MOST_LAYERS:
        raise MedGPUError(f"These are {len(volumes)} images, too many to show. Open fewer, or use `medgpu convert`.")
    layers = [_layer(volume) for volume in volumes]
    for layer, volume in zip(layers, volumes, strict=True):
        if volume.files:
            layer.settings["metadata"][_SERIES_KEY] = volume.files - {opened.absolute()}
    sizes = [0 if volume.secondary else volume.data.size for volume in volumes]  # a scan rather than its scout
    main = [int(np.argmax(sizes))]
    endings = tuple(volume.name.rpartition("_")[2].partition(" ")[0] for volume in volumes)
    for start in range(len(volumes)):
        if endings[start : start + 3] == _CHANNELS:  # colour that changes in time
            for layer, channel in zip(layers[start:], _CHANNELS, strict=False):
                layer.settings.update(colormap=channel, blending="additive", contrast_limits=(0, 255))
            if start == main[0]:
                main = [start, start + 1, start + 2]
    shown = [layers[index] for index in main]
    hidden = [layer for index, layer in enumerate(layers) if index not in main]
    for layer in hidden:
        layer.settings["visible"] = False
    if hidden:
        _centre_on_arrival(shown[0])
    for note in dict.fromkeys(note for volume in volumes for note in volume.notes):
        show_warning(note)
    return [*hidden, *shown]  # napari selects the last


def _centre_on_arrival(layer: LayerData) -> None:
    """napari puts its sliders in the middle of the first layer, which may be hidden and lie elsewhere."""
    viewer = napari.current_viewer()
    if viewer is not None and not viewer.layers:
        layer.settings["metadata"][_CENTRE_KEY] = True
        viewer.layers.events.inserted.connect(_arrived, position="last")


def _arrived(event: Any) -> None:
    if event.value.metadata.pop(_CENTRE_KEY, False) and (viewer := napari.current_viewer()) is not None:
        layer = event.value
        middle = layer.data_to_world((layer.level_shapes[0][: layer.ndim] - 1) // 2)
        viewer.dims.set_point(range(viewer.dims.ndim - layer.ndim, viewer.dims.ndim), middle)
        viewer.fit_to_view(layers=[layer])


def _layer(volume: Volume) -> LayerData:
    if holds_colour(volume) and volume.data.dtype == np.uint8:
        return colour_data(volume)
    if (item := map_in(volume)) is not None:
        return lone_map_data(item)
    return layer_data(as_labels(volume) if is_labels(volume) else volume)
