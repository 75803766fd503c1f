"""What an image's name, header and grid say of the space that it lies in."""

import itertools

import numpy as np

from napari_medgpu.core.grid import is_own_space
from napari_medgpu.core.volume import Volume

_SCANNER, _TALAIRACH, _MNI, _OTHER_TEMPLATE = 1, 3, 4, 5  # NIfTI's codes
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
_MARGIN_MM = 4


def names_a_template(volume: Volume) -> bool:
    """Whether its name or header says that it lies in a template's space, or its grid is a template's."""
    if (space := volume.known.space) is not None:
        return not is_own_space(space)
    return _code(volume) in (_TALAIRACH, _MNI, _OTHER_TEMPLATE) or lies_in_mni_space(volume)


def is_scanner_coded(volume: Volume) -> bool:
    """Whether the header claims scanner coordinates, as ITK's tools always do, and nothing says otherwise."""
    return _code(volume) == _SCANNER and not names_a_template(volume) and not _is_cropped_mni(volume)


def lies_in_mni_space(volume: Volume) -> bool:
    """Whether the header says so and the grid bears it out, or the grid is one that tools normalise to.

    Overlap with the template's brain would be no proof: a head in a scanner is often within a centimetre of it.
    """
    if not volume.placed or len(volume.grid_shape) < 3 or _code(volume) == _TALAIRACH:
        return False
    directions = np.abs(volume.affine[:3, :3]) / volume.spacing_mm[::-1]
    if not np.allclose(directions, directions.round(), atol=1e-3):
        return False
    box = box_mm(volume)
    template = _STANDARD_BOXES_MM[0]
    if _code(volume) == _MNI:
        return bool((box[0] >= template[0] - _PADDING_MM).all() and (box[1] <= template[1] + _PADDING_MM).all())
    return has_standard_box(volume)


def has_standard_box(volume: Volume) -> bool:
    """Whether the grid spans what one of the usual MNI templates does."""
    voxel_mm = np.abs(volume.affine[:3, :3]).max(axis=1)
    return bool((np.abs(_STANDARD_BOXES_MM - box_mm(volume)) <= np.clip(voxel_mm, 2, 5)).all(axis=(1, 2)).any())


def fits_mni_space(volume: Volume) -> bool:
    """Whether the grid is one of MNI space, cropped to a brain or to structures on both its sides.

    Atlases often come so, with a header that says nothing. No scanner's grid is so regular and so placed.
    """
    if not volume.placed or len(volume.grid_shape) < 3 or (np.abs(volume.affine[:3, :3]) > 1e-4).sum() != 3:
        return False
    in_quarter_mm = 4 * volume.affine[:3]
    box = box_mm(volume)
    template = _STANDARD_BOXES_MM[0]
    is_inside = (box[0] >= template[0] - _MARGIN_MM).all() and (box[1] <= template[1] + _MARGIN_MM).all()
    x, y, _ = box.mean(axis=0)
    is_placed = abs(x) <= _MARGIN_MM and y <= -_MARGIN_MM and box[1, 1] > 0  # more of a brain lies behind its origin
    return bool(is_inside and is_placed and np.allclose(in_quarter_mm, in_quarter_mm.round(), atol=1e-3))


def is_far_from_mni_space(volume: Volume) -> bool:
    """Whether the middle of the grid lies where MNI space has no brain."""
    middle = box_mm(volume).mean(axis=0)
    return bool(((middle < _STANDARD_BOXES_MM[-1, 0]) | (middle > _STANDARD_BOXES_MM[-1, 1])).any())


def is_talairach_coded(volume: Volume) -> bool:
    return _code(volume) == _TALAIRACH


def box_mm(volume: Volume) -> np.ndarray:
    """The least and the greatest x, y and z of its voxels' centres."""
    corners = np.array(list(itertools.product(*((0, n - 1) for n in (*volume.grid_shape[::-1], 1)[:3]))))
    points = corners @ volume.affine[:3, :3].T + volume.affine[:3, 3]
    return np.array([points.min(axis=0), points.max(axis=0)])


def _is_cropped_mni(volume: Volume) -> bool:
    return volume.known.space is None and fits_mni_space(volume)


def _code(volume: Volume) -> int:
    return volume.header.sform_code or volume.header.qform_code
