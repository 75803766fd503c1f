"""Signs, in the signals and in the status map, that a fit should not be taken at face value."""

import numpy as np

from napari_medgpu.compute import Array, to_host
from napari_medgpu.dmri.estimator import Status
from napari_medgpu.dmri.protocol import Protocol

_SAMPLE = 2000  # voxels
_LEVEL_RATIO = 1.25  # drift over a long scan reaches about 1.1
_SHARE_AT_BOUND = 0.9  # in a sound scan up to 0.7 of the voxels have no free water
_SHARE_NOT_CONVERGED = 0.01


def doubts_about_counts(counts: dict[Status, int], fitted: int) -> list[str]:
    doubts = []
    if left_out := counts[Status.NOT_FITTED]:
        doubts.append(
            f"{left_out:,} voxel{'s were' if left_out > 1 else ' was'} not fitted, for holding NaN or infinity, or "
            f"being constant or without signal. The maps are 0 there, and the status is {Status.NOT_FITTED:d}."
        )
    if (share := (counts[Status.AT_BOUND] + counts[Status.FREE_WATER]) / fitted) > _SHARE_AT_BOUND:
        doubts.append(
            f"{share:.0%} of the voxels ended at a bound of the model. Check the mask and the b-values, that all "
            "volumes share one intensity scale, and that the model suits the tissue."
        )
    if counts[Status.NOT_CONVERGED] > _SHARE_NOT_CONVERGED * fitted:
        doubts.append(
            f"{counts[Status.NOT_CONVERGED]:,} voxels had not converged at the step limit, or break a constraint. "
            f"Their status is {Status.NOT_CONVERGED:d}."
        )
    return doubts


def doubts_about_levels(signals: Array, fitted: np.ndarray, protocol: Protocol) -> list[str]:
    """Series that were acquired apart and then joined often differ in gain, which shows in their references."""
    frames = np.flatnonzero(protocol.is_reference)
    if len(frames) < 2:
        return []
    voxels = np.flatnonzero(fitted)
    sample = voxels[:: max(1, len(voxels) // _SAMPLE)]
    levels = np.array([to_host(signals[frame])[sample].mean(dtype=np.float64) for frame in frames.tolist()])
    if levels.max() <= _LEVEL_RATIO * levels.min():
        return []
    return [
        f"The reference volumes differ in brightness: the mean is {levels.max():.4g} in volume "
        f"{frames[levels.argmax()]} and {levels.min():.4g} in volume {frames[levels.argmin()]} (counting from 0). "
        "If series were joined, bring them to one intensity scale first, or every map is biased."
    ]
