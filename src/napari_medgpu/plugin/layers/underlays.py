"""The scan beneath a result, and finding it again when the result is reopened.

A result's folder may be shared, so it gets only the scan's checksum. Which file that is stays among the user's own
napari settings.
"""

import hashlib
import json
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import numpy as np
from napari.components import ViewerModel
from napari.layers import Image, Layer
from napari.settings import get_settings

from napari_medgpu.core.volume import Volume
from napari_medgpu.errors import MedGPUError
from napari_medgpu.io import load
from napari_medgpu.io.atomic import writing
from napari_medgpu.plugin.layers.colours import sampled_values
from napari_medgpu.plugin.layers.from_layers import locate
from napari_medgpu.plugin.layers.placement import KIND_KEY

UNDERLAY_KEY = "medgpu underlay"
"""In the metadata of a scan that was opened because it lay beneath a saved result."""

_REGISTER = "medgpu-underlays.json"
_MOST_REMEMBERED = 1000


def underlay_of(layer: Layer, viewer: ViewerModel) -> Image | None:
    """The scan that is seen beneath a layer."""
    for other in reversed(viewer.layers[: viewer.layers.index(layer)]):
        is_scan = other.metadata.get(KIND_KEY, "image") == "image" or UNDERLAY_KEY in other.metadata
        if isinstance(other, Image) and other.visible and not other.rgb and is_scan:
            return other
    return None


def checksum(volume: Volume) -> str:
    """Of a sample of the values, so that it is quick for any size."""
    digest = hashlib.sha256(str(volume.shape).encode())
    digest.update(sampled_values(volume).astype(np.float32).tobytes())
    return digest.hexdigest()[:32]


def remember(layer: Layer) -> str:
    """Note the file of a scan, if it has one, and give its checksum."""
    volume, placement = locate(layer)
    key = checksum(volume)
    if (path := placement.scan.path) is not None and (register := _register()) is not None:
        files = {other: file for other, file in _files().items() if other != key} | {key: str(path.absolute())}
        with suppress(MedGPUError), writing(register) as stage:  # settings that cannot be written must not stop a save
            stage(register).write_text(json.dumps(dict([*files.items()][-_MOST_REMEMBERED:])), encoding="utf-8")
    return key


def open_layer(key: str, layers: Iterable[Layer]) -> Image | None:
    """The layer that holds the scan with this checksum."""
    for layer in layers:
        with suppress(MedGPUError):
            if isinstance(layer, Image) and not layer.rgb and checksum(locate(layer)[0]) == key:
                return layer
    return None


def remembered_scan(key: str) -> Volume | None:
    """The scan with this checksum, if its file is still where it was and as it was."""
    if isinstance(file := _files().get(key), str):
        with suppress(MedGPUError):
            if checksum(volume := load(file)) == key:
                return volume
    return None


def _register() -> Path | None:
    settings = get_settings().config_path
    return Path(settings).with_name(_REGISTER) if settings else None


def _files() -> dict[str, str]:
    with suppress(OSError, ValueError):
        if (register := _register()) is not None and isinstance(files := json.loads(register.read_bytes()), dict):
            return files
    return {}
