"""A raw task fMRI run, with head motion, interleaved slices and drift."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np
from scipy import ndimage, special

from napari_medgpu.compute import in_threads
from napari_medgpu.core.rotations import from_angles
from napari_medgpu.core.volume import Volume
from napari_medgpu.samples import head
from napari_medgpu.samples.grid import Grid, Position, depth_in

if TYPE_CHECKING:
    from pandas import DataFrame

_GRID = Grid((43, 49, 41), 4.0, head.CENTRE_MM)
_TR = 2.0
_VOLUMES = 120
_BLOCK_SECONDS = 16.0
_BLOCK_EVERY = 28.0
_EPI_SIGNAL = np.array([1250, 950, 700], np.float32)  # fluid, grey matter, white matter
_REGIONS = (  # centre and radii in MNI mm, and the signal change at the centre for faces and for houses
    ((0, -87, 4), (26, 15, 16), (0.04, 0.04)),  # the early visual cortex
    ((42, -52, -19), (11, 17, 11), (0.045, 0)),  # the fusiform face areas
    ((-42, -54, -19), (10, 15, 10), (0.035, 0)),
    ((55, -50, 8), (14, 17, 13), (0.045, 0)),  # the posterior superior temporal sulci
    ((-55, -53, 8), (12, 14, 12), (0.035, 0)),
    ((23, -41, -10), (10, 15, 10), (0, 0.045)),  # the parahippocampal place areas
    ((-23, -43, -10), (10, 15, 10), (0, 0.045)),
    ((16, -55, 10), (11, 12, 13), (0, 0.04)),  # the retrosplenial cortex
    ((-16, -57, 10), (11, 12, 13), (0, 0.04)),
)
_CONDITIONS = ("faces", "houses")
_NOISE_MEMORY = 0.3  # the correlation from one volume to the next


@dataclass(frozen=True)
class TaskRun:
    bold: Volume
    events: "DataFrame"
    mask: Volume
    anatomy: Volume
    activity: dict[str, np.ndarray]
    """For each condition, the relative signal change in a long block; exactly 0 outside its regions."""
    motion: np.ndarray
    """(volumes, 6), as in `preprocess`'s table. The head is where the maps show it in the middle volume."""


def task_run(*, noise: float = 14.0, seed: int = 0) -> TaskRun:
    """Four minutes of alternating faces and houses. One region answers both, and two pairs of regions each alone."""
    import pandas

    onsets = np.arange(12.0, _TR * _VOLUMES, _BLOCK_EVERY)
    slices = _GRID.shape[0]
    slice_times = np.argsort(np.r_[0:slices:2, 1:slices:2]) * _TR / slices
    times = _TR * np.arange(_VOLUMES)[:, None] + slice_times
    responses = np.stack([block_response(times, onsets[first::2]) for first in (0, 1)], axis=1).astype(np.float32)
    # The head is drawn on a finer grid, and blurred to the size of a voxel.
    fine = ndimage.gaussian_filter(np.einsum("t,t...->...", _EPI_SIGNAL, head.tissues()), 0.9)
    motion = _motion()
    bold = np.empty((_VOLUMES, *_GRID.shape), np.float32)
    position = np.stack(np.broadcast_arrays(*_GRID.position)).reshape(3, -1).astype(np.float32)
    centre = np.array(head.CENTRE_MM, np.float32)[:, None]  # which the head turns about
    inside = head.tissues(_GRID).sum(axis=0) > 0.5
    activity = _activity(_GRID.position)
    near_head = np.flatnonzero(ndimage.binary_dilation(inside, iterations=3))
    near_activity = np.flatnonzero(ndimage.binary_dilation(activity.any(axis=0), iterations=2))

    def acquire(number: int) -> None:
        back = from_angles(np.degrees(motion[number, 3:])).T

        def in_head(voxels: np.ndarray) -> np.ndarray:
            """Where these voxels lie in the head, from its centre."""
            return np.einsum("ab,bv->av", back, position[:, voxels] - centre - motion[number, :3, None])

        index = in_head(near_head)[::-1] / head.GRID.spacing_mm + (np.array(head.GRID.shape)[:, None] - 1) / 2
        values = np.zeros(inside.size, np.float32)
        values[near_head] = ndimage.map_coordinates(fine, index, order=1)
        response = responses[number][:, near_activity // inside[0].size]
        values[near_activity] *= 1 + (
            _activity(tuple((in_head(near_activity) + centre).astype(np.float32))) * response
        ).sum(axis=0)
        bold[number] = values.reshape(_GRID.shape) * (1 - 0.02 * (number / _VOLUMES) ** 2)

    in_threads(acquire, range(_VOLUMES))
    random = np.random.default_rng(seed)
    error = random.standard_normal(_GRID.shape, np.float32)
    for volume in bold:
        error = _NOISE_MEMORY * error + (1 - _NOISE_MEMORY**2) ** 0.5 * random.standard_normal(error.shape, np.float32)
        np.abs(volume + noise * error, out=volume)
    kinds = np.resize(_CONDITIONS, len(onsets))
    return TaskRun(
        bold=replace(head.in_mni(bold, _GRID, "task run"), tr=_TR, slice_times=slice_times.tolist()),
        events=pandas.DataFrame({"onset": onsets, "duration": _BLOCK_SECONDS, "trial_type": kinds}),
        mask=head.in_mni(inside.astype(np.uint8), _GRID, "task mask"),
        anatomy=head.anatomy(),
        activity=dict(zip(_CONDITIONS, activity * inside, strict=True)),
        motion=motion,
    )


def _activity(position: Position) -> np.ndarray:
    """(conditions, ...) at these places in the head."""
    activity = np.zeros((len(_CONDITIONS), *np.broadcast(*position).shape), np.float32)
    for centre, radii, peaks in _REGIONS:
        depth = np.maximum(depth_in(position, centre, radii) / min(radii), 0)
        activity += np.multiply.outer(np.array(peaks, np.float32), np.sin(np.pi / 2 * depth))
    return activity


def block_response(times: np.ndarray, onsets: np.ndarray) -> np.ndarray:
    """Blocks convolved with SPM's two gamma functions, whose integrals are known. A long block levels out at 1."""

    def to_a_step(delay: np.ndarray) -> np.ndarray:
        delay = np.maximum(delay, 0)
        return (6 * special.gammainc(6, delay) - special.gammainc(16, delay)) / 5

    since = times[..., None] - onsets
    return (to_a_step(since) - to_a_step(since - _BLOCK_SECONDS)).sum(axis=-1)


def _motion() -> np.ndarray:
    """The head sinks slowly, sways a little, and twice moves at once."""
    time = np.linspace(0, 1, _VOLUMES)[:, None]
    sway = ndimage.gaussian_filter1d(np.random.default_rng(1).standard_normal((_VOLUMES, 6)), 3, axis=0)
    motion = time * (0.3, 0.8, -1.4, 1.3, 0.2, -0.4) + 0.25 * sway
    motion += special.expit((time - 0.3) * 200) * (0.7, -0.3, 0.4, 0.5, -0.4, 0.8)
    motion += special.expit((time - 0.72) * 200) * (-0.4, 0.6, 0.5, -0.9, 0.3, 0.3)
    return (motion - motion[_VOLUMES // 2]) * np.repeat([1, np.pi / 180], 3)
