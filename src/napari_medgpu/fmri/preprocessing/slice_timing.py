"""When each slice was acquired, and shifting its time courses to another moment."""

from typing import Literal, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from napari_medgpu.compute import Array, Backend, spans
from napari_medgpu.core.volume import Volume
from napari_medgpu.errors import MedGPUError

SliceOrder: TypeAlias = Literal[
    "ascending", "descending", "interleaved", "interleaved-descending", "interleaved-from-second", "interleaved-siemens"
]

_RADIUS = 16  # volumes on either side; with this window, waves are shifted truly up to 0.87 of the Nyquist frequency
_KAISER = 6.0
_BLOCK = 128


def slice_axis(volume: Volume) -> int:
    """The axis of a (z, y, x) frame along which its slices are stacked: z, unless its file says otherwise."""
    return 0 if volume.header.slice_axis is None else 2 - volume.header.slice_axis


def middle(times: ArrayLike) -> float:
    """The moment halfway between the first slice and the last."""
    return round(float(np.min(times) + np.max(times)) / 2, 6)


def named_times(order: str, multiband: int, slices: int, tr: float) -> np.ndarray:
    """The time of each slice, for excitations spread evenly over the TR. Each takes one slice from each band."""
    if slices % multiband:
        raise MedGPUError(f"{slices} slices cannot be acquired {multiband} at a time. Check multiband.")
    shots = np.arange(slices // multiband)
    if order.startswith("interleaved"):
        first = int(order == "interleaved-from-second" or (order == "interleaved-siemens" and len(shots) % 2 == 0))
        shots = np.r_[shots[first::2], shots[1 - first :: 2]]
    times = np.tile(np.argsort(shots) * tr / len(shots), multiband)
    return times[::-1] if order.endswith("descending") else times


def checked_times(volume: Volume, tr: float) -> np.ndarray:
    """The volume's own slice times, if they can be right."""
    times = np.array(volume.slice_times)
    axis = slice_axis(volume)
    remedy = "Correct SliceTiming in its sidecar, or name the slice order."
    if len(times) != volume.grid_shape[axis]:
        raise MedGPUError(
            f"{volume.name} has {volume.grid_shape[axis]} slices along {'kji'[axis]}, but {len(times)} slice times. "
            + remedy
        )
    if not (np.isfinite(times).all() and times.min() >= 0):
        raise MedGPUError(f"The slice times of {volume.name} must be seconds from the start of a volume. {remedy}")
    if times.max() >= tr:
        hint = "Are they in ms?" if times.max() > 20 * tr else "Is the TR right?"
        raise MedGPUError(
            f"The slice times of {volume.name} reach {times.max():g} s, but its TR is {tr:g} s. {hint} {remedy}"
        )
    return times


class Shift:
    """Gives (time, voxels) courses the values that they have a fraction of a volume later, by a windowed sinc.

    The run is reflected at its ends, so the last volume does not leak into the first.
    """

    def __init__(self, backend: Backend, frames: int, fraction: float) -> None:
        distance = np.arange(-_RADIUS, _RADIUS + 1) - fraction
        taps = np.sinc(distance) * np.i0(_KAISER * np.sqrt(1 - (distance / (_RADIUS + 1)) ** 2))
        rows = np.arange(min(frames, _BLOCK))[:, None]
        band = np.zeros((len(rows), len(rows) + 2 * _RADIUS), np.float32)
        band[rows, rows + np.arange(len(taps))] = taps / taps.sum()
        self._backend = backend
        self._band = backend.upload(band)
        self._padded = backend.upload(np.pad(np.arange(frames), _RADIUS, "symmetric"))

    def __call__(self, courses: Array) -> Array:
        # Only the change from the first value is shifted, so a constant voxel stays exactly constant.
        padded = courses.take(self._padded, axis=0)
        padded -= courses[0]
        shifted = self._backend.empty(courses.shape)
        for span in spans(len(courses), _BLOCK):
            count = span.stop - span.start
            shifted[span] = self._band[:count, : count + 2 * _RADIUS] @ padded[span.start : span.stop + 2 * _RADIUS]
        shifted += courses[0]
        return shifted
