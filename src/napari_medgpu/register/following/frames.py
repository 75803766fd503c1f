"""The order in which frames are visited, and whether they make a cycle."""

import numpy as np

from napari_medgpu.compute import to_host
from napari_medgpu.core.volume import Volume

_SAMPLED_LENGTH = 64
_LEAST_FRAMES_OF_CYCLE = 4


def is_cycle(series: Volume) -> bool:
    """Whether the step from the last frame to the first is like the steps between neighbours."""
    if series.n_frames < _LEAST_FRAMES_OF_CYCLE:
        return False
    thinned = (slice(None), *(slice(None, None, -(-length // _SAMPLED_LENGTH)) for length in series.grid_shape))
    frames = np.nan_to_num(to_host(series.data[thinned]).astype(np.float32), posinf=0, neginf=0)
    steps = np.array([np.square(frames[n] - frames[n - 1], dtype=np.float64).mean() for n in range(len(frames))])
    closing = steps[0]
    # Noise adds alike to every step, and is at most the least of them.
    return bool(closing <= 2 * steps[1:].max() - 0.9 * steps[1:].min())


def walks(n_frames: int, start: int, cycle: bool) -> list[list[int]]:
    """The other frames, as a walk forward and a walk backward. A cycle's frames are reached the shorter way round."""
    ahead = n_frames // 2 if cycle else n_frames - 1 - start
    forward = [(start + step) % n_frames for step in range(1, ahead + 1)]
    backward = [(start - step) % n_frames for step in range(1, n_frames - ahead)]
    return [forward, backward]
