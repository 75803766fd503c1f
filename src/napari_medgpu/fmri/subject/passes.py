"""Passes over (frames, voxels) residuals: on the CPU in threads and in parts that fit the cache, on a GPU at once."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np

from napari_medgpu.compute import Array, Backend, Progress, in_threads, spans
from napari_medgpu.fmri.subject.spatial_filters import Smoother

VOXELS_IN_CACHE = 1 << 13
_VALUES_IN_CACHE = 1 << 17
_FRAMES_ON_CPU, _FRAMES_AT_MOST = 32, 256


def over_voxels(backend: Backend, work: Callable[[slice], object], voxels: int) -> None:
    """Call `work` on slices that cover the voxels."""
    if backend.is_gpu:
        work(slice(0, voxels))
    else:
        in_threads(work, spans(voxels, VOXELS_IN_CACHE))


def smooth_into(backend: Backend, smooth: Smoother, frames: Array, out: Array) -> None:
    """Write the smoothed frames into `out`, which may be the frames themselves."""

    def work(part: slice) -> None:
        out[part] = smooth(frames[part])

    if backend.is_gpu:
        work(slice(None))
    else:
        in_threads(work, spans(len(frames), max(1, _VALUES_IN_CACHE // frames.shape[1])))


def smooth_in_place(backend: Backend, frames: Array, smooth: Smoother, held: int, progress: Progress) -> None:
    for part in spans(len(frames), backend.how_many_fit(2 * smooth.bytes_per_map, reserved=held, most=_FRAMES_AT_MOST)):
        smooth_into(backend, smooth, frames[part], frames[part])
        progress.advance(0)


def smoothed_stretches(
    backend: Backend, stretches: Sequence[Array], past: int, smooth: Smoother, held: int, progress: Progress
) -> Iterator[tuple[int, Array]]:
    """A few smoothed frames at a time, after the `past` frames before them, with the number of their stretch.

    Each overwrites the last.
    """
    voxels = stretches[0].shape[1]
    most = min(_FRAMES_AT_MOST if backend.is_gpu else _FRAMES_ON_CPU, max(map(len, stretches)))
    size = backend.how_many_fit(2 * smooth.bytes_per_map, reserved=held + 8 * past * voxels, most=most)
    recent = backend.xp.zeros((past + size, voxels), np.float32)
    for number, frames in enumerate(stretches):
        for part in spans(len(frames), size):
            count = part.stop - part.start
            smooth_into(backend, smooth, frames[part], recent[past : past + count])
            yield number, recent[: past + count]
            recent[:past] = recent[count : count + past].copy()
            progress.advance(0)
