"""What a sample of the residuals shows to be at odds with the test: wild volumes, and runs that are not independent."""

import itertools
from collections.abc import Sequence

import numpy as np

from napari_medgpu.errors import MedGPUError

_SAMPLED_VOXELS = 512
_FEWEST_VOXELS = 20
_WILD = 10  # times the variance of a usual volume
_MOST_WILD = 0.1  # of the volumes
_SHARED = 0.8  # the correlation between two runs


def wild_volumes(residuals: np.ndarray, basis: np.ndarray) -> list[int]:
    """The volumes of a run that lie far from the rest, as dummy scans and jolts do.

    Each is fitted before the next is sought, since it drags the fit of the design's `basis` away from its neighbours.
    """
    wild: list[int] = []
    residuals = _thinned(residuals)
    while residuals.shape[1] >= _FEWEST_VOXELS and len(wild) < _MOST_WILD * len(basis):
        squares = (residuals**2).sum(axis=1)
        frame = int(squares.argmax())
        spike = np.eye(1, len(basis), frame)[0] - basis @ basis[frame]
        if squares[frame] <= _WILD * np.median(squares) or spike[frame] < 1e-6:
            break
        wild.append(frame)
        spike /= np.linalg.norm(spike)
        basis = np.column_stack([basis, spike])
        residuals = residuals - np.outer(spike, spike @ residuals)
    return sorted(wild)


def refuse_shared_noise(names: Sequence[str], residuals: Sequence[np.ndarray]) -> None:
    """`residuals` are those of the same voxels in each run."""
    for (first, one), (second, other) in itertools.combinations(zip(names, map(_thinned, residuals), strict=True), 2):
        if one.shape != other.shape or one.shape[1] < _FEWEST_VOXELS:
            continue
        # Steps from frame to frame, since activity that the design misses is alike in all runs, but slow.
        one = np.diff(one, axis=0)
        other = np.diff(other, axis=0)
        lengths = np.linalg.norm(one, axis=1) * np.linalg.norm(other, axis=1)
        if np.median((one * other).sum(axis=1) - _SHARED * lengths) > 0:
            raise MedGPUError(
                f"The runs {first} and {second} have much the same noise, so the p values would be too small. "
                "Give each scan once, and combine echoes first."
            )


def _thinned(residuals: np.ndarray) -> np.ndarray:
    return residuals[:, :: (residuals.shape[1] // _SAMPLED_VOXELS) | 1]  # odd, so as not to follow the grid's rows
