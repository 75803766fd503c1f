"""A field map as the scanner or another tool left it, turned into a smooth field in Hz that fills its grid."""

import math
import re
from typing import Literal, NamedTuple, TypeAlias

import numpy as np

from napari_medgpu.compute import Array, Backend, to_host
from napari_medgpu.core.volume import Volume
from napari_medgpu.errors import MedGPUError
from napari_medgpu.filters.brain_mask import brain_in
from napari_medgpu.io.inputs import as_volume
from napari_medgpu.io.metadata.sidecars import seconds
from napari_medgpu.io.names import image_suffix
from napari_medgpu.register.distortion.encoding import Warn, acquisition_of
from napari_medgpu.register.distortion.grid import ColumnGrid, blurred

FieldUnit: TypeAlias = Literal["auto", "Hz", "rad/s", "phase"]

LONGEST_ECHO_GAP = 0.1
"""In seconds. Real ones are a few ms."""

_HZ_PER_UNIT = {"Hz": 1.0, "rad/s": 1 / math.tau, "T": 42.577478e6}
_WHOLE_TURNS = ((-1000 * math.pi, 1000 * math.pi), (-2048, 2048), (-4096, 4096), (0, 4096))
_MAGNITUDES = {"phasediff": "magnitude1", "fieldmap": "magnitude"}
_SMOOTHING = 0.6  # sigma, in voxels
_SCALES = 5
_FADING = 0.02  # each wider Gaussian counts this much of the last
_LEAST_CLEARED = 0.05  # of the voxels


class FieldMap(NamedTuple):
    volume: Volume
    """In Hz, with finite values."""
    valid: np.ndarray
    """Where it was measured."""
    magnitude: Volume | None
    is_noisy: bool
    unit: str
    """What the values were taken to be."""


def read_fieldmap(
    fieldmap: Volume, magnitude: Volume | None, unit: FieldUnit, echo_gap: float | None, warn: Warn
) -> FieldMap:
    """Convert a field map to Hz, and find where it holds. A phase difference is unwrapped, on the CPU."""
    fieldmap = _one_volume(fieldmap)
    found = _unit_of(fieldmap, echo_gap, warn) if unit == "auto" else unit
    is_ours = any(step.by == "register.unwarp" for step in fieldmap.known.steps("analysed"))
    if magnitude is None and not is_ours:
        magnitude = _magnitude_beside(fieldmap)
    values = np.asarray(fieldmap, np.float32)
    valid = np.isfinite(values)
    values = np.where(valid, values, np.float32(0))
    if magnitude is not None:
        magnitude = _on_grid(magnitude, fieldmap)
    if not is_ours:
        valid &= ~_cleared(values)
        if magnitude is not None:
            valid &= brain_in(magnitude.data, magnitude)
    if not valid.any():
        raise MedGPUError(f"{fieldmap.name} has no values within the head. Check it and its magnitude image.")
    if found != "phase":
        hz = values * _HZ_PER_UNIT[found]
    elif magnitude is None:
        raise MedGPUError(f"{fieldmap.name} is a phase difference, which needs its magnitude image. Set magnitude.")
    else:
        hz = _unwrapped(_radians(values, fieldmap), valid) / (math.tau * (echo_gap or _echo_gap(fieldmap)))
    is_noisy = magnitude is not None and not is_ours
    return FieldMap(fieldmap.with_data(hz.astype(np.float32)), valid, magnitude, is_noisy, found)


def filled(backend: Backend, fieldmap: FieldMap) -> Array:
    """Extend the field beyond where it was measured, by ever wider Gaussians. A noisy one is also smoothed."""
    hz = backend.upload(fieldmap.volume.data)
    if fieldmap.valid.all() and not fieldmap.is_noisy:
        return hz
    xp = backend.xp
    grid = ColumnGrid.of(hz.shape, fieldmap.volume.affine)
    valid = backend.upload(fieldmap.valid, np.float32)
    weights = valid
    if fieldmap.is_noisy and fieldmap.magnitude is not None:  # the phase's variance falls with the squared magnitude
        magnitude = fieldmap.magnitude.data
        weights = valid * (backend.upload(magnitude) / float(np.median(magnitude[fieldmap.valid]))).clip(0, 1) ** 2
    weighted = xp.stack([hz * weights, weights])
    sigma_mm = _SMOOTHING * float(grid.spacing_mm.min())
    sums = xp.zeros_like(weighted)
    for scale in range(_SCALES):
        sums += _FADING**scale * blurred(backend, weighted, grid, grid, sigma_mm * 2**scale)
    smooth = sums[0] / (sums[1] + 1e-12)
    return smooth if fieldmap.is_noisy else xp.where(valid > 0, hz, smooth)


def _one_volume(fieldmap: Volume) -> Volume:
    if fieldmap.ndim == 2 or fieldmap.n_frames > 1:
        raise MedGPUError(
            f"The field map {fieldmap.name} is {fieldmap.ndim}D. Give one 3D map in Hz, or one phase difference. "
            "An image of the opposite phase direction is given as reverse."
        )
    return fieldmap.with_data(fieldmap.data[0], path=fieldmap.path) if fieldmap.ndim == 4 else fieldmap


def _unit_of(fieldmap: Volume, echo_gap: float | None, warn: Warn) -> str:
    if (meaning := fieldmap.known.meaning) is not None and meaning.unit in _HZ_PER_UNIT:
        return meaning.unit
    fields = acquisition_of(fieldmap)
    suffix = fieldmap.name.rpartition("_")[2].lower()
    if suffix in ("phase1", "phase2", "epi", "bold", "dwi", "sbref") or suffix.startswith("magnitude"):
        raise MedGPUError(
            f"By its name, {fieldmap.name} is no field map. Give a map in Hz or the difference of two phases, "
            "or set fieldmap_unit. An image of the opposite phase direction is given as reverse."
        )
    for unit in _HZ_PER_UNIT:
        if str(fields.get("Units")).lower() == unit.lower():
            return unit
    if echo_gap or "EchoTime1" in fields or fields.get("Units") == "rad" or suffix in ("phasediff", "phase", "ph"):
        return "phase"
    warn(f"No sidecar gives the Units of {fieldmap.name}, so it is taken to be in Hz. If not, set fieldmap_unit.")
    return "Hz"


def _magnitude_beside(fieldmap: Volume) -> Volume | None:
    """The magnitude image that BIDS names after a field map."""
    path = fieldmap.path or fieldmap.origin
    ending = re.escape(image_suffix(path)) if path else ""
    if path is None or not (found := re.fullmatch(rf"(.*_)({'|'.join(_MAGNITUDES)})({ending})", path.name)):
        return None
    beside = path.with_name(found[1] + _MAGNITUDES[found[2]] + found[3])
    return as_volume(beside) if beside.is_file() else None


def _on_grid(magnitude: Volume, fieldmap: Volume) -> Volume:
    """The first echo's magnitude, in the field map's voxel order."""
    values = magnitude.data_on_grid_of(fieldmap)
    values = np.nan_to_num(to_host(values[0] if values.ndim == 4 else values).astype(np.float32), posinf=0, neginf=0)
    return fieldmap.map_of(values, magnitude.name)


def _cleared(values: np.ndarray) -> np.ndarray:
    """The zeros that a mask has left around the head. Those within it are measurements."""
    from scipy import ndimage

    zeros = values == 0
    if zeros.all() or zeros.mean() < _LEAST_CLEARED:
        return np.zeros_like(zeros)
    return ~ndimage.binary_fill_holes(~zeros)


def _echo_gap(fieldmap: Volume) -> float:
    fields = acquisition_of(fieldmap)
    first = seconds(fields.get("EchoTime1"))
    second = seconds(fields.get("EchoTime2"))
    if first is None or second is None or not 0 < second - first <= LONGEST_ECHO_GAP:
        raise MedGPUError(
            f"No sidecar of {fieldmap.name} gives EchoTime1 and a later EchoTime2 in seconds. "
            "Set echo_gap to their difference."
        )
    return second - first


def _radians(values: np.ndarray, fieldmap: Volume) -> np.ndarray:
    """Scanners store a turn as one of a few ranges. The phase is noise in the air, so it spans the whole of it."""
    least = float(values.min())
    most = float(values.max())
    if max(-least, most) <= 1.001 * math.tau or acquisition_of(fieldmap).get("Units") == "rad":
        return values
    for low, high in _WHOLE_TURNS:
        turn = high - low
        if low - 1 <= least and most <= high + 1 and most - least > 0.9 * turn:
            return (values - (low + high) / 2) * (math.tau / turn)
    raise MedGPUError(
        f"The phase in {fieldmap.name} runs from {least:g} to {most:g}, which is no known scale. Convert it to radians."
    )


def _unwrapped(radians: np.ndarray, valid: np.ndarray) -> np.ndarray:
    """Unwrap by reliability (Herraez et al. 2002). Shimming centres the field, so each part's median is near 0."""
    from scipy import ndimage
    from skimage.restoration import unwrap_phase

    wrapped = (radians + math.pi) % math.tau - math.pi
    # The unwrapper gives voxels on the array's faces a random reliability.
    padded = np.ma.masked_array(np.pad(wrapped, 1), np.pad(~valid, 1, constant_values=True))
    phase = np.ma.filled(unwrap_phase(padded, rng=0), 0)[1:-1, 1:-1, 1:-1]
    parts, count = ndimage.label(valid)
    turns = np.rint(np.asarray(ndimage.median(phase, parts, np.arange(1, count + 1))) / math.tau)
    return phase - math.tau * np.append(0, turns)[parts]
