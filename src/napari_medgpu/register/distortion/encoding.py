"""A scan's phase direction and readout time, from options or from its sidecars."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np

from napari_medgpu.core.volume import Volume
from napari_medgpu.errors import MedGPUError
from napari_medgpu.io.metadata.sidecars import DIRECTIONS, inherited, seconds, sidecar_fields
from napari_medgpu.io.names import beside, image_suffix, stem

Direction: TypeAlias = Literal["i", "i-", "j", "j-", "k", "k-"]
Warn: TypeAlias = Callable[[str], None]

LONGEST_READOUT = 1.0
"""In seconds. Real ones are below 0.2 s, so a longer one was given in ms."""

_TOWARDS_THE_FRONT = {"AP": -1, "PA": 1}


class Encoding(NamedTuple):
    direction: str
    """BIDS's PhaseEncodingDirection: an axis of the stored array, whatever its place in the scanner."""
    readout_time: float

    @property
    def axis(self) -> int:
        """In a (z, y, x) array."""
        return "kji".index(self.direction[0])

    @property
    def voxels_per_hz(self) -> float:
        """How far the signal is displaced towards higher indices."""
        return -self.readout_time if self.direction.endswith("-") else self.readout_time

    def mm_per_hz(self, scan: Volume) -> np.ndarray:
        """The same displacement as a vector in RAS."""
        return scan.affine[:3, 2 - self.axis] * self.voxels_per_hz


def acquisition_of(scan: Volume) -> dict[str, Any]:
    """How a scan was made, from its DICOM files, or from the sidecars of the file that it descends from."""
    fields = dict(scan.header.acquisition)
    path = scan.path or scan.origin
    if path is None or not image_suffix(path):
        return fields
    for sidecar in (*inherited(path, f"{stem(path).rpartition('_')[2]}.json"), beside(path, ".json")):
        with suppress(MedGPUError):  # loading has made a note of it
            fields |= sidecar_fields(sidecar)
    if image_suffix(path).startswith(".mif"):  # MRtrix's sidecars count along other axes
        fields.pop("PhaseEncodingDirection", None)
    return fields


def encoding_of(scan: Volume, direction: str | None, readout_time: float | None, warn: Warn) -> Encoding:
    """The options where they are given, and else what the sidecars say."""
    fields = acquisition_of(scan)
    direction = phase_direction_of(scan, direction, "phase_direction", warn)
    if direction is None:
        axis = fields.get("PhaseEncodingAxis")
        found = f"Its sidecar names only the axis, {axis}" if axis else "No sidecar gives its PhaseEncodingDirection"
        raise MedGPUError(
            f"The phase direction of {scan.name} is not known. {found}. "
            "Set phase_direction to i, i-, j, j-, k or k-, which name the axes of the stored array."
        )
    readout_time = readout_time or stated_readout_time(scan, warn)
    if readout_time is None:
        raise MedGPUError(
            f"The readout time of {scan.name} is not known: no sidecar gives its TotalReadoutTime. Set readout_time, "
            "in seconds. With a reversed pair, a guess such as 0.05 gives the right image, but not the right Hz."
        )
    return Encoding(direction, readout_time)


def phase_direction_of(scan: Volume, given: str | None, option: str, warn: Warn) -> str | None:
    """The direction that is `given`, or else the sidecar's once it has been checked against the header."""
    stated = acquisition_of(scan).get("PhaseEncodingDirection")
    if given is not None:
        if stated in DIRECTIONS and stated != given:
            warn(f"The phase direction of {scan.name} is taken to be {given}, though its sidecar says {stated}.")
        return given
    if stated is None:
        return None
    if stated not in DIRECTIONS:
        raise MedGPUError(
            f"The PhaseEncodingDirection of {scan.name} is {stated!r}, which is none of i, i-, j, j-, k and k-. "
            f"Correct its sidecar, or set {option}."
        )
    axis = "ijk".index(stated[0])
    in_header = (scan.header.dim_info >> 2 & 3) - 1
    if in_header not in (-1, axis):
        raise MedGPUError(
            f"The sidecar of {scan.name} gives the phase direction {stated}, but its header names the axis "
            f"{'ijk'[in_header]}. It may have been reoriented without its sidecar. Set {option}."
        )
    label = scan.known.entities.get("dir", "").upper()
    step = Encoding(stated, 1.0).mm_per_hz(scan)
    if label in _TOWARDS_THE_FRONT and _TOWARDS_THE_FRONT[label] * step[1] < 0.5 * np.linalg.norm(step):
        warn(
            f"{scan.name} is named dir-{label}, but its phase direction, {stated}, points another way. "
            f"If it was reoriented without its sidecar, set {option}."
        )
    return str(stated)


def stated_readout_time(scan: Volume, warn: Warn) -> float | None:
    """TotalReadoutTime, or what the echo spacing makes of it. Philips's scans have only estimates."""
    fields = acquisition_of(scan)
    for prefix in ("", "Estimated"):
        time = _readout_time(fields, prefix)
        if time is None:
            continue
        if time > LONGEST_READOUT:
            raise MedGPUError(
                f"The sidecar of {scan.name} gives a readout time of {time:g} s, which is too long. "
                "Correct it to seconds, or set readout_time."
            )
        if prefix:
            warn(f"The readout time of {scan.name}, {time:.4g} s, is only its converter's estimate.")
        return time
    return None


def _readout_time(fields: Mapping[str, Any], prefix: str) -> float | None:
    if total := seconds(fields.get(f"{prefix}TotalReadoutTime")):
        return total
    spacing = seconds(fields.get(f"{prefix}EffectiveEchoSpacing"))
    lines = seconds(fields.get("ReconMatrixPE"))
    return spacing * (lines - 1) if spacing and lines and lines > 1 else None
