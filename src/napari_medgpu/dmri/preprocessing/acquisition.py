"""How a diffusion scan was acquired: its slices, its phase-encoding axis, and its sampling of k-space."""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from napari_medgpu.core.volume import Volume
from napari_medgpu.errors import MedGPUError
from napari_medgpu.io.metadata.sidecars import DIRECTIONS, seconds
from napari_medgpu.register.distortion.encoding import Warn, acquisition_of, phase_direction_of

_LETTERS = "kji"
_SAME_SIZE = 0.01
_SAME_TIME = 3  # decimals of a second
_MOST_AT_ONCE = 12  # slices
_INTERPOLATED = 1.2  # times the lines that were acquired
_HANDED_ON = ("PhaseEncodingDirection", "PhaseEncodingAxis", "TotalReadoutTime", "PartialFourier")


class Axes(NamedTuple):
    """Of (z, y, x)."""

    slices: int
    phase: int
    other: int | None
    """If nothing tells the phase-encoding axis: the other one that it may be."""


def handed_on(scan: Volume) -> dict[str, Any]:
    """What later steps need of the sidecar. It goes into the history, since a result's own sidecar lacks it."""
    fields = acquisition_of(scan)
    kept = {name: fields[name] for name in _HANDED_ON if fields.get(name) in DIRECTIONS or seconds(fields.get(name))}
    return {"acquisition": kept} if kept else {}


def with_what_was_handed_on(scan: Volume) -> Volume:
    fields = scan.history[-1].details.get("acquisition") if scan.history else None
    if not isinstance(fields, dict):
        return scan
    return replace(scan, header=replace(scan.header, acquisition={**fields, **scan.header.acquisition}))


def axes_of(scan: Volume, phase_direction: str | None, warn: Warn) -> Axes:
    """By the option, the sidecars and the header, in that order. Eddy currents need the axis, and not its sign."""
    stated = phase_direction_of(scan, phase_direction, "phase_direction", warn)
    stated = stated or acquisition_of(scan).get("PhaseEncodingAxis")
    in_header = scan.header.dim_info >> 2 & 3
    phase = _LETTERS.index(stated[0]) if stated and str(stated)[0] in _LETTERS else 3 - in_header if in_header else None
    slices = _slice_axis(scan, phase)
    if phase == slices:
        raise MedGPUError(
            f"The phase-encoding axis of {scan.name} is given as {_LETTERS[slices]}, along which its slices are "
            "stacked. Correct PhaseEncodingDirection in its sidecar, or set phase_direction."
        )
    if phase is not None:
        return Axes(slices, phase, None)
    # Nearly all scans are encoded from front to back, or the reverse.
    forwards = abs(scan.affine[1, 2::-1]) / scan.spacing_mm
    likely, other = sorted((axis for axis in range(3) if axis != slices), key=lambda axis: -forwards[axis])
    return Axes(slices, likely, other)


def letter_of(axis: int) -> str:
    """An axis of (z, y, x), as BIDS names it."""
    return _LETTERS[axis]


def _slice_axis(scan: Volume, phase: int | None) -> int:
    """Without a header's word, the axis whose voxel size stands apart, or else the last of the file."""
    if scan.header.slice_axis is not None:
        return 2 - scan.header.slice_axis
    for axis in range(3):
        first, second = np.delete(scan.spacing_mm, axis)
        is_square = abs(first / second - 1) < _SAME_SIZE
        if axis != phase and is_square and abs(scan.spacing_mm[axis] / first - 1) > _SAME_SIZE:
            return axis
    return 0 if phase != 0 else 1 + int(np.argmin(scan.grid_shape[1:]))


def slice_groups(scan: Volume, axis: int) -> np.ndarray:
    """A label for each slice, which those that were excited together share."""
    count = scan.grid_shape[axis]
    if scan.slice_times is not None and len(scan.slice_times) == count:
        _, labels, sizes = np.unique(np.round(scan.slice_times, _SAME_TIME), return_inverse=True, return_counts=True)
        if sizes.max() <= min(_MOST_AT_ONCE, count // 3):
            return np.asarray(labels)
    return np.arange(count)


def unringing_caveat(scan: Volume) -> str | None:
    """The method expects ringing with a period of two voxels, which only a full k-space of the image's size gives."""
    fields = acquisition_of(scan)
    share = seconds(fields.get("PartialFourier"))
    if share and share < 1:
        return (
            f"{scan.name} was acquired with a PartialFourier of {share:g}. Unringing removes only part of the ringing "
            "along its phase-encoding axis."
        )
    acquired = seconds(fields.get("AcquisitionMatrixPE"))
    stored = seconds(fields.get("ReconMatrixPE"))
    if acquired and stored and stored > _INTERPOLATED * acquired:
        return (
            f"{scan.name} was interpolated from {acquired:g} to {stored:g} lines (AcquisitionMatrixPE, ReconMatrixPE), "
            "so unringing removes little of its ringing."
        )
    return None
