"""The field from an image of the opposite phase direction: the checks before the fit, and those after it."""

import math

import numpy as np

from napari_medgpu.compute import Array, Backend, Progress
from napari_medgpu.core.volume import Volume
from napari_medgpu.errors import MedGPUError
from napari_medgpu.io.metadata.sidecars import seconds
from napari_medgpu.register.distortion.correction import Correction
from napari_medgpu.register.distortion.encoding import (
    Encoding,
    Warn,
    acquisition_of,
    phase_direction_of,
    stated_readout_time,
)
from napari_medgpu.register.distortion.estimate import Estimate, correlation, head_in, mean_movement_mm, weighted_mean
from napari_medgpu.register.distortion.grid import ColumnGrid
from napari_medgpu.register.distortion.pair import fit_pair
from napari_medgpu.register.distortion.pair_level import Pair, in_view, moved_reverse, reverse_splines
from napari_medgpu.register.distortion.scans import check_as_acquired, check_columns, typical_frame

_BYTES_PER_VOXEL = 160
_MOST_DEGREES = 10.0  # between the two phase-encoding axes
_LEAST_OVERLAP = 0.5
_FAILED_BELOW = 0.6
_DOUBTFUL_BELOW = 0.8
_GOOD_FROM = 0.9
_SLIGHT_MISMATCH = 0.04
_DOUBTFUL_MISMATCH = 0.1
_FAILED_MISMATCH = 0.15
_CLEARLY_LESS = 0.75
_LEAST_SPREAD = 0.1  # voxels: the standard deviation of the shifts in the head
_MOST_HEAD_MOVEMENT_MM = 3.0
_STATE_DIRECTION = "say so by PhaseEncodingDirection in its sidecar, or by unwarp's reverse_direction"
_TWO_STEPS = "Correct one image of a matched pair, and give its field as this scan's fieldmap."


class FromReverse:
    """Checks the two scans when it is made."""

    def __init__(
        self,
        scan: Volume,
        encoding: Encoding,
        reverse: Volume,
        *,
        direction: str | None,
        has_own_readout: bool,
        smoothness: float,
        warn: Warn,
    ) -> None:
        check_as_acquired(reverse, warn)
        if not (scan.placed and reverse.placed):
            reverse = reverse.with_data(reverse.data_on_grid_of(scan), affine=scan.affine)
        direction = phase_direction_of(reverse, direction, "reverse_direction", warn)
        self._is_assumed = direction is None
        readout_time = stated_readout_time(reverse, warn) if has_own_readout else None
        self.encoding = Encoding(direction or _opposite(scan, encoding, reverse), readout_time or encoding.readout_time)
        check_columns(reverse, self.encoding.axis)
        self._ratio = _ratio(scan, encoding, reverse, self.encoding)
        self._scan = scan
        self._axis = encoding.axis
        self._reverse = reverse
        self._smoothness = smoothness
        self._warn = warn
        echo_time = seconds(acquisition_of(scan).get("EchoTime"))
        reverse_echo_time = seconds(acquisition_of(reverse).get("EchoTime"))
        if echo_time and reverse_echo_time and not math.isclose(echo_time, reverse_echo_time, rel_tol=0.1):
            warn(f"{scan.name} and {reverse.name} differ in echo time, and so in contrast. {_TWO_STEPS}")

    def estimate(self, backend: Backend, progress: Progress) -> Estimate:
        scan = self._scan
        reverse = self._reverse
        backend.how_many_fit(_BYTES_PER_VOXEL * max(math.prod(scan.grid_shape), math.prod(reverse.grid_shape)))
        grid = ColumnGrid.of(scan.grid_shape, scan.affine, self._axis)
        pair = Pair(
            typical_frame(backend, scan, self._axis)[None],
            grid,
            typical_frame(backend, reverse, self.encoding.axis)[None],
            ColumnGrid.of(reverse.grid_shape, reverse.affine, self.encoding.axis),
            self._ratio,
        )
        if weighted_mean(in_view(backend, pair, np.eye(4)), abs(pair.forward[0])) < _LEAST_OVERLAP:
            raise MedGPUError(
                f"{reverse.name} covers less than half of {scan.name}. Give a reversed image of the same slices."
            )
        shifts, movement = fit_pair(backend, pair, self._smoothness, progress)
        splines = reverse_splines(backend, pair)
        forward = Correction(backend, shifts)(pair.forward)[0]
        moved = moved_reverse(backend, pair, splines, movement)
        backward = Correction(backend, self._ratio * shifts)(moved)[0]
        head = head_in(backend, forward, grid)
        seen = in_view(backend, pair, movement)
        shared = head * seen
        unmoved = moved_reverse(backend, pair, splines, np.eye(4))[0]
        summary = {
            "correlation_before": correlation(pair.forward[0], unmoved, shared),
            "correlation": correlation(forward, backward, shared),
            "movement_mm": mean_movement_mm(backend, movement, head, grid),
        }
        spread = math.sqrt(weighted_mean((shifts - weighted_mean(shifts, head)) ** 2, head))
        mismatches = _mismatches(pair.forward[0] * seen, moved[0] * seen)
        self._check_axis(mismatches)
        self._judge(summary, spread, mismatches[0])
        return Estimate(shifts, head, summary)

    def _check_axis(self, mismatches: list[float]) -> None:
        names = ["kji"[self._axis], *(name for axis, name in enumerate("kji") if axis != self._axis)]
        best = int(np.argmin(mismatches))
        if mismatches[0] > _SLIGHT_MISMATCH and mismatches[best] < _CLEARLY_LESS * mismatches[0]:
            raise MedGPUError(
                f"{self._scan.name} and {self._reverse.name} seem to be distorted along {names[best]}, not along "
                f"{names[0]}. Correct their phase directions, which name the axes of the stored arrays."
            )

    def _judge(self, summary: dict[str, float], spread: float, mismatch: float) -> None:
        """A free field makes even two heads look alike, so the correlation alone would pass too much."""
        names = f"{self._scan.name} and {self._reverse.name}"
        agreement = summary["correlation"]
        problem = (
            f"{names} correlate at {agreement:.2f} once corrected, and {mismatch:.0%} of their signal differs in a "
            "way that no distortion explains. Check the phase direction, and that they show one head in one contrast."
        )
        if not agreement >= _FAILED_BELOW or (agreement < _GOOD_FROM and mismatch > _FAILED_MISMATCH):
            raise MedGPUError(f"The correction failed: {problem}")
        if agreement < _DOUBTFUL_BELOW or mismatch > _DOUBTFUL_MISMATCH:
            self._warn(problem)
        if spread < _LEAST_SPREAD:
            alike = f"{names} are distorted alike, so they seem to have the same phase direction."
            if self._is_assumed:
                raise MedGPUError(f"{alike} Give one of the opposite direction or, if it is one, {_STATE_DIRECTION}.")
            self._warn(f"{alike} The correction changes next to nothing.")
        if summary["movement_mm"] > _MOST_HEAD_MOVEMENT_MM:
            self._warn(
                f"The head moved by {summary['movement_mm']:.1f} mm between {names}. "
                "That changes the field itself, so check the result."
            )


def _mismatches(first: Array, second: Array) -> list[float]:
    """For each axis, by what share the images' sums along it differ. Distortion keeps those along its own axis."""
    totals = [max(float(abs(image).sum()), 1e-30) for image in (first, second)]
    difference = first / totals[0] - second / totals[1]
    return [float(abs(difference.sum(axis=axis)).sum()) for axis in range(3)]


def _opposite(scan: Volume, encoding: Encoding, reverse: Volume) -> str:
    """The direction among the axes of `reverse` that points most against that of `scan`."""
    axes = reverse.affine[:3, :3]
    along = encoding.mm_per_hz(scan) @ (axes / np.linalg.norm(axes, axis=0))
    axis = int(np.abs(along).argmax())
    return "ijk"[axis] + ("-" if along[axis] > 0 else "")


def _ratio(scan: Volume, encoding: Encoding, reverse: Volume, reversed_encoding: Encoding) -> float:
    """See `Pair.ratio`. The directions are compared in the scanner, since the two may be stored differently."""
    ours = encoding.mm_per_hz(scan)
    theirs = reversed_encoding.mm_per_hz(reverse)
    cosine = ours @ theirs / (np.linalg.norm(ours) * np.linalg.norm(theirs))
    degrees = math.degrees(math.acos(min(abs(cosine), 1)))
    names = f"{scan.name} ({encoding.direction}) and {reverse.name} ({reversed_encoding.direction})"
    if degrees > _MOST_DEGREES:
        raise MedGPUError(
            f"The phase-encoding axes of {names} are {degrees:.0f} degrees apart. Give a pair along one axis."
        )
    if cosine > 0:
        raise MedGPUError(
            f"{names} have the same phase direction in the scanner. Give a reverse image of the opposite direction, "
            f"or, if it is one, {_STATE_DIRECTION}."
        )
    return float(ours @ theirs / (ours @ ours))
