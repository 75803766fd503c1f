"""What to show beneath a statistic: an anatomy that is open, or the MNI template if the maps are in its space."""

import itertools
import re
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

import numpy as np
from napari.components import ViewerModel
from napari.layers import Image, Layer

from napari_medgpu.errors import MedGPUError
from napari_medgpu.io import load
from napari_medgpu.plugin.from_layers import locate
from napari_medgpu.plugin.placement import KIND_KEY, Placement
from napari_medgpu.volume import Volume

TEMPLATE_KEY = "medgpu template"

_TEMPLATE_FILE = "datasets/data/mni_icbm152_t1_tal_nlin_sym_09a_converted.nii.gz"
_TALAIRACH, _MNI = 3, 4  # NIfTI's codes
_STANDARD_BOXES_MM = np.array(  # the centres of the first and last voxels
    [
        [(-98, -134, -72), (98, 98, 116)],  # ICBM 2009a, the template itself
        [(-96, -132, -78), (96, 96, 114)],  # ICBM 2009c, from fMRIPrep and AFNI
        [(-90, -126, -72), (90, 90, 108)],  # FSL
        [(-78, -112, -70), (78, 76, 85)],  # SPM12
        [(-78, -112, -50), (78, 76, 85)],  # earlier SPM
    ]
)
_PADDING_MM = 40
_ANATOMY_WORD = re.compile(r"anat(omy|omical)?|t[12]w?|mp2?rage|f?spgr|flair|highres|struct(ural)?|template")


def lies_in_mni_space(volume: Volume) -> bool:
    """Whether the header says so and the grid bears it out, or the grid is one that tools normalise to.

    Overlap with the template's brain would be no proof: a head in a scanner is often within a centimetre of it.
    """
    code = volume.header.sform_code or volume.header.qform_code
    if not volume.placed or len(volume.grid_shape) < 3 or code == _TALAIRACH:
        return False
    if not np.allclose(Placement.of(volume).tilt, np.eye(3), atol=1e-3):
        return False
    box, template = _box_mm(volume), _STANDARD_BOXES_MM[0]
    if code == _MNI:
        return bool((box[0] >= template[0] - _PADDING_MM).all() and (box[1] <= template[1] + _PADDING_MM).all())
    voxel_mm = np.abs(volume.affine[:3, :3]).max(axis=1)
    return bool((np.abs(_STANDARD_BOXES_MM - box) <= np.clip(voxel_mm, 2, 5)).all(axis=(1, 2)).any())


def mni_template() -> Volume | None:
    """nilearn's copy of ICBM 2009a, read from its folder: importing nilearn would stop the window for seconds."""
    package = find_spec("nilearn")
    if package is None or package.origin is None or not (path := Path(package.origin).parent / _TEMPLATE_FILE).exists():
        return None
    return replace(load(path), name="MNI template")


def open_anatomy(viewer: ViewerModel, statistic: Volume, placement: Placement) -> Image | None:
    """The topmost anatomy that lies under the statistic: one with its tilt, if there is one."""
    found = []
    for layer in reversed(viewer.layers):
        derived = "description" in layer.metadata or TEMPLATE_KEY in layer.metadata
        if not derived and is_anatomy(layer, placement):
            scan, place = locate(layer)
            parallel = np.allclose(place.tilt, placement.tilt, atol=0.02)
            if _covers(scan, statistic) and (parallel or (place.is_anatomical and placement.is_anatomical)):
                found.append((not parallel, layer))
    return min(found, key=lambda pair: pair[0], default=(True, None))[1]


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


def _covers(scan: Volume, statistic: Volume) -> bool:
    """Most of it, that is: an anatomy is often cropped more tightly than the maps are."""
    (low, high), (first, last) = _box_mm(scan), _box_mm(statistic)
    return bool((np.minimum(high, last) - np.maximum(low, first) >= 0.6 * (last - first)).all())


def _box_mm(volume: Volume) -> np.ndarray:
    corners = np.array(list(itertools.product(*((0, n - 1) for n in (*volume.grid_shape[::-1], 1)[:3]))))
    points = corners @ volume.affine[:3, :3].T + volume.affine[:3, 3]
    return np.array([points.min(axis=0), points.max(axis=0)])
