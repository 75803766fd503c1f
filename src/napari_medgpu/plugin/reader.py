"""Opening scans: napari's reader contribution."""

import re
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
from napari.utils.notifications import show_info, show_warning

from napari_medgpu.io import as_stack, load
from napari_medgpu.io.files import as_labels, holds_labels
from napari_medgpu.io.names import image_suffix
from napari_medgpu.plugin.placement import METADATA_KEY
from napari_medgpu.plugin.to_layers import LayerData, layer_data, whole_numbers
from napari_medgpu.volume import Volume

_LABEL_WORDS = {"aparc", "aseg", "atlas", "brainmask", "dseg", "label", "labels", "mask", "seg", "segmentation"}
_MOST_LABELS = 128  # a scan has more grey levels than this
_VISIBLE_TILT_DEGREES = 1.0


def get_reader(path: str | Sequence[str]) -> Callable[[str | Sequence[str]], list[LayerData]] | None:
    paths = [path] if isinstance(path, str) else path
    return read if all(image_suffix(Path(name)) for name in paths) else None


def read(path: str | Sequence[str]) -> list[LayerData]:
    """One file as a layer, or a stack of files on one grid as one 4D layer."""
    volume = load(path) if isinstance(path, str) else as_stack(list(path), "files")
    if not holds_labels(volume) and _looks_like_labels(volume):
        volume = as_labels(volume)
    layer = layer_data(volume)
    for note in volume.notes:
        show_warning(note)
    tilt = layer.settings["metadata"][METADATA_KEY].tilt
    degrees = np.degrees(np.arccos(np.clip(np.diag(tilt).min(), -1, 1)))
    if degrees >= _VISIBLE_TILT_DEGREES:
        show_info(
            f"{volume.name} is tilted by {degrees:.0f} degrees and is shown along its own axes. "
            "It lines up only with layers of the same tilt and centre."
        )
    return [layer]


def _looks_like_labels(volume: Volume) -> bool:
    """Most tools do not mark masks and segmentations in the header, so go by the name and the values."""
    if _LABEL_WORDS.isdisjoint(re.findall("[a-z]+", volume.name.lower())):
        return False
    labels = whole_numbers(volume)
    return labels is not None and labels.data.min() >= 0 and len(np.unique(labels.data)) <= _MOST_LABELS
