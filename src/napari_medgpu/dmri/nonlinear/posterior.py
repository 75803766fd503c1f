"""Summaries of samples, which lie along the first axis. Sums are in float64, so that their order leaves no trace."""

import numpy as np

from napari_medgpu.compute import Array, any_true, array_module

_SQUARINGS = 14  # eigenvalues that differ by a thousandth are told apart


def mean(samples: Array) -> Array:
    return samples.mean(axis=0, dtype=np.float64).astype(np.float32)


def spread(samples: Array) -> tuple[Array, Array]:
    """The standard deviation, and the effective sample size by Geyer's initial monotone sequence.

    That size is at most the number of samples, and is 1 for a chain that never moved.
    """
    xp = array_module(samples)
    count = len(samples)
    centred = samples - samples.mean(axis=0, dtype=np.float64)
    squares = (centred * centred).sum(axis=0)
    centred /= xp.sqrt(xp.maximum(squares, 1e-300))
    pair = xp.full(squares.shape, 2.0)
    time = xp.full(squares.shape, -1.0)
    for lag in range(0, count - 1, 2):
        both = sum((centred[: count - k] * centred[k:]).sum(axis=0) for k in (lag, lag + 1))
        pair = xp.maximum(xp.minimum(both, pair), 0)
        time += 2 * pair
        if not any_true(pair != 0):
            break
    size = xp.where(squares > 0, count / xp.maximum(time, 1), 1)
    return xp.sqrt(squares / (count - 1)).astype(np.float32), size.astype(np.float32)


def mean_axis(samples: Array) -> tuple[Array, Array]:
    """Of (samples, 3, voxels): the main eigenvector of the mean of vv', and 1 minus its eigenvalue."""
    xp = array_module(samples)
    dyad = xp.stack([(samples * samples[:, row, None]).mean(axis=0, dtype=np.float64) for row in range(3)])
    power = dyad
    for _ in range(_SQUARINGS):
        power = (power[:, :, None] * power[None]).sum(axis=1)
        power /= xp.maximum(power[0, 0] + power[1, 1] + power[2, 2], 1e-300)
    axis = xp.where(power[0, 0] >= power[1, 1], power[0], power[1])
    axis = xp.where(xp.maximum(power[0, 0], power[1, 1]) >= power[2, 2], axis, power[2])
    axis /= xp.sqrt(xp.maximum((axis * axis).sum(axis=0), 1e-300))
    eigenvalue = (dyad * axis[:, None] * axis[None]).sum(axis=(0, 1))
    return axis.astype(np.float32), xp.clip(1 - eigenvalue, 0, 1).astype(np.float32)
