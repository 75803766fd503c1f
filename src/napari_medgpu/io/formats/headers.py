"""Between NIfTI or Analyze headers and `Volume`."""

import itertools
import math
from dataclasses import replace
from typing import Any

import nibabel
import numpy as np

from napari_medgpu.compute import Array
from napari_medgpu.core.volume import Header, Volume
from napari_medgpu.io.formats import intents
from napari_medgpu.io.formats.nifti_timing import SECONDS, set_timing, with_header_timing
from napari_medgpu.io.metadata.known_elsewhere import told_by_description

LONGEST_TR = 100.0
"""Seconds. A longer one is nearly always milliseconds with the wrong unit."""

_MILLIMETRES = {1: 1000.0, 3: 0.001}  # by NIfTI unit code
_NIFTI1_LONGEST_AXIS = 32767
_UNPLACED = b"plain array, with no place"  # the description of an image whose identity affine only fills the field
_GUESSED = b"left and right are a guess"  # that of one whose sform had to be written to keep its voxels' places


def volume_from(image: Any, data: Array, name: str) -> Volume:
    """A nibabel image as a `Volume`. `data` are its values, with at most four axes, in the file's order reversed."""
    header = image.header
    if not isinstance(header, nibabel.Nifti1Header) or image.affine is None:
        step = float(header["pixdim"][4]) if isinstance(header, nibabel.AnalyzeHeader) else 1.0
        tr, notes = repetition_time(step, "unknown", name) if data.ndim == 4 else (None, [])
        if isinstance(header, nibabel.AnalyzeHeader) and np.array_equal(image.affine, header.get_best_affine()):
            notes.append(f"{name} is an Analyze image, which stores no orientation, so left and right are a guess.")
            kept = Header(sform_code=0, frame_step=step)
        else:
            kept = Header(frame_step=step)
        return Volume(data, image.affine, tr=tr, name=name, header=kept, notes=notes)

    unit_codes = int(header["xyzt_units"])
    to_mm = np.diag([_MILLIMETRES.get(unit_codes % 8, 1.0)] * 3 + [1.0])
    try:
        qform = header.get_qform(coded=True)[0]
    except (ValueError, nibabel.spatialimages.HeaderDataError):  # an impossible quaternion beside a sound sform
        qform = None
    kept = Header(
        sform_code=int(header["sform_code"]),
        qform_code=0 if qform is None else int(header["qform_code"]),
        qform=None if qform is None else to_mm @ qform,
        intent_code=int(header["intent_code"]),
        intent_parameters=(float(header["intent_p1"]), float(header["intent_p2"]), float(header["intent_p3"])),
        dim_info=int(header["dim_info"]),
        frame_step=float(header["pixdim"][4]),
        frame_unit=str(nibabel.nifti1.unit_codes.label.get(unit_codes & 0x38, "unknown")),
    )
    tr, notes = repetition_time(kept.frame_step, kept.frame_unit, name) if data.ndim == 4 else (None, [])
    if header["descrip"] == _GUESSED:
        kept = replace(kept, sform_code=0, qform_code=0, qform=None)
    if not kept.has_orientation:
        notes.append(no_orientation(name))
    affine = to_mm @ image.affine
    if kept.sform_code and kept.qform is not None and _is_sound(kept.qform):
        if _is_sound(affine):
            notes += _disagreement(affine, kept.qform, data.shape, name)
        else:
            notes.append(f"The sform of {name} is singular, so its qform is used.")
            affine = kept.qform
            kept = replace(kept, sform_code=0)
    placed = header["descrip"] != _UNPLACED or not np.array_equal(image.affine, np.eye(4))
    known = told_by_description(header["descrip"].item())
    volume = Volume(data, affine, tr=tr, name=name, placed=bool(placed), header=kept, known=known, notes=notes)
    return with_header_timing(volume, header)


def no_orientation(name: str) -> str:
    return f"The header of {name} gives no orientation, so left and right are a guess."


def _is_sound(affine: np.ndarray) -> bool:
    return bool(np.isfinite(affine).all() and np.linalg.matrix_rank(affine[:3, :3]) == 3)


def _disagreement(sform: np.ndarray, qform: np.ndarray, shape: tuple[int, ...], name: str) -> list[str]:
    """A qform cannot shear, so it is held against the nearest that it could be to the sform."""
    used = "The sform is used, but other programs may use the qform."
    if np.linalg.det(sform) * np.linalg.det(qform) < 0:
        return [f"The qform and sform of {name} are mirror images, so check left and right. {used}"]
    spacing = np.linalg.norm(sform[:3, :3], axis=0)
    left, _, right = np.linalg.svd(sform[:3, :3] / spacing)
    unsheared = nibabel.affines.from_matvec(left @ right * spacing, sform[:3, 3])
    corners = np.array(list(itertools.product(*((0, n - 1) for n in (*shape[::-1], 1)[:3]), [1]))).T
    apart, beyond_shear = (np.linalg.norm((form - qform) @ corners, axis=0).max() for form in (sform, unsheared))
    if min(apart, beyond_shear) < spacing.min() / 2:
        return []
    return [f"The qform and sform of {name} disagree by up to {apart:.3g} mm. {used}"]


def repetition_time(step: float, unit: str, name: str) -> tuple[float | None, list[str]]:
    """A header's step between frames as a TR in seconds, or None and perhaps a note. `unit` is NIfTI's name for it."""
    if unit == "unknown" and step != 1:  # 1 with no unit is what writers leave when they know nothing
        unit = "sec"
    if unit not in SECONDS or not (math.isfinite(step) and step > 0):
        return None, []
    tr = float(f"{step * SECONDS[unit]:.7g}")  # 0.72 rather than float32's 0.7200000286
    if tr > LONGEST_TR:
        return None, [f"The header of {name} gives a TR of {tr:g} s, which is ignored: is it in ms?"]
    return tr, []


def header_for(volume: Volume, dtype: np.dtype, *, pair: bool = False) -> Any:
    """A NIfTI header for `volume`: NIfTI-1 unless an axis is too long for it."""
    kinds: tuple[Any, ...] = (nibabel.Nifti1Header, nibabel.nifti1.Nifti1PairHeader)
    if max(volume.shape) > _NIFTI1_LONGEST_AXIS:
        kinds = (nibabel.Nifti2Header, nibabel.nifti2.Nifti2PairHeader)
    header = kinds[pair]()
    kept = volume.header
    shape = volume.shape[::-1]
    if dtype.names:  # a colour's channels lie within a voxel
        shape = shape[:3]
    elif volume.ndim == 4 and volume.tr is None and kept.intent_code in intents.COMPONENTS:
        shape = (*shape[:3], 1, shape[3])
    header.set_data_shape(shape)
    header.set_data_dtype(dtype)
    header.set_slope_inter(1, 0)

    # The affine always goes in the sform, which can hold any. A qform is written back only while it still describes
    # voxels of this size, because it shares pixdim with the image.
    spacing = np.linalg.norm(volume.affine[:3, :3], axis=0)
    if kept.qform is not None and np.allclose(np.linalg.norm(kept.qform[:3, :3], axis=0), spacing, rtol=1e-3):
        header.set_qform(kept.qform if kept.sform_code else volume.affine, kept.qform_code)
    else:
        header.set_qform(volume.affine, 0)
    needs_no_sform = not kept.has_orientation and np.allclose(header.get_base_affine(), volume.affine)
    header.set_sform(volume.affine, 0 if needs_no_sform else kept.sform_code or kept.qform_code or 2)

    step, unit = (kept.frame_step, kept.frame_unit) if volume.tr is None else (volume.tr, "sec")
    header["pixdim"][4] = step
    header.set_xyzt_units("mm", unit)
    header["dim_info"] = kept.dim_info
    set_timing(header, volume)
    if not volume.placed:
        header["descrip"] = _UNPLACED
    elif not (kept.has_orientation or needs_no_sform):
        header["descrip"] = _GUESSED
    header["intent_code"] = 0 if dtype.names else kept.intent_code
    header["intent_p1"], header["intent_p2"], header["intent_p3"] = kept.intent_parameters
    return header
