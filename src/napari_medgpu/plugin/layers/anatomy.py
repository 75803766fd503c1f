"""What to show beneath a statistic: an anatomy that is open, or the MNI template if the maps are in its space."""

import re
from dataclasses import replace

import numpy as np
from napari.components import ViewerModel
from napari.layers import Image, Layer

from napari_medgpu.anatomy.templates import template
from napari_medgpu.core.grid import is_own_space
from napari_medgpu.core.volume import Volume
from napari_medgpu.errors import MedGPUError
from napari_medgpu.io.metadata.spaces import box_mm
from napari_medgpu.plugin.layers.colours import THRESHOLD_KEY
from napari_medgpu.plugin.layers.from_layers import locate
from napari_medgpu.plugin.layers.placement import KIND_KEY, LINES_KEY, METADATA_KEY, Placement

TEMPLATE_KEY = "medgpu template"

_OVERLAYS = ("statistic", "p", "labels")
_ANATOMY_WORD = re.compile(r"anat(omy|omical)?|t[12]w?|mp2?rage|f?spgr|flair|highres|struct(ural)?|template")


def mni_template() -> Volume | None:
    """ICBM 2009a, or None if nilearn's copy is missing."""
    try:
        volume = template()
    except MedGPUError:
        return None
    return replace(volume, data=volume.data.copy())  # a layer may be edited


def open_anatomy(viewer: ViewerModel, statistic: Volume, placement: Placement) -> Image | None:
    """The topmost anatomy that lies under the statistic."""
    for layer in reversed(viewer.layers):
        derived = "description" in layer.metadata or TEMPLATE_KEY in layer.metadata
        if not derived and is_anatomy(layer, placement):
            scan, place = locate(layer)
            if _is_unregistered(scan, statistic):
                continue
            in_one_space = place.is_anatomical and placement.is_anatomical
            if _covers(scan, statistic) and (in_one_space or np.allclose(place.tilt, placement.tilt, atol=0.02)):
                return layer
    return None


def put_beneath_overlays(new: Layer, viewer: ViewerModel) -> None:
    """An anatomy that is opened after a statistic, a result's labels or streamlines must not cover them."""
    if (
        viewer.canvas.grid.enabled
        or new not in viewer.layers
        or {KIND_KEY, "description", TEMPLATE_KEY} & set(new.metadata)
    ):
        return
    lowest = top = viewer.layers.index(new)
    for number in reversed(range(top)):
        layer = viewer.layers[number]
        if layer.visible and isinstance(new, Image) and _is_of_streamlines(layer):
            lowest = number
            continue
        if not (layer.visible and METADATA_KEY in layer.metadata):
            continue
        if layer.metadata.get(KIND_KEY) not in _OVERLAYS or not is_anatomy(new, layer.metadata[METADATA_KEY]):
            break
        lowest = number
    if lowest < top:
        viewer.layers.move(top, lowest)


def _is_of_streamlines(layer: Layer) -> bool:
    is_density = layer.metadata.get(KIND_KEY) == "scalar" and layer.metadata.get(THRESHOLD_KEY) is not None
    return is_density or LINES_KEY in layer.metadata


def is_anatomy(layer: Layer, placement: Placement) -> bool:
    """Whether it is a 3D scan that has finer voxels than a result at `placement`, or is named like an anatomy."""
    if not isinstance(layer, Image) or layer.ndim != 3 or layer.rgb or layer.metadata.get(KIND_KEY, "image") != "image":
        return False
    try:
        scan = locate(layer)[0]
    except MedGPUError:
        return False
    words = re.findall("[a-z0-9]+", layer.name.lower())
    finer = scan.spacing_mm.prod() < 0.9 * placement.scan.spacing_mm.prod()
    named = any(map(_ANATOMY_WORD.fullmatch, words))
    return scan.placed and placement.scan.placed and (bool(finer) or named) and "mask" not in words


def _is_unregistered(scan: Volume, statistic: Volume) -> bool:
    """Whether it is a subject's raw BIDS scan, while the statistic is in a template's space."""
    is_in_template = bool(space := statistic.known.space) and not is_own_space(str(space))
    return is_in_template and "sub" in scan.known.entities and is_own_space(scan.known.space or "T1w")


def _covers(scan: Volume, statistic: Volume) -> bool:
    """Most of it, that is: an anatomy is often cropped more tightly than the maps are."""
    low, high = box_mm(scan)
    first, last = box_mm(statistic)
    return bool((np.minimum(high, last) - np.maximum(low, first) >= 0.6 * (last - first)).all())
