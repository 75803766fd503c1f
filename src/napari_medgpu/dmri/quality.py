"""Signs, in the status map, that a fit should not be taken at face value."""

from napari_medgpu.dmri.estimator import Status

_SHARE_AT_BOUND = 0.9  # in a sound scan up to 0.7 of the voxels have no free water
_SHARE_NOT_CONVERGED = 0.01


def doubts_about_counts(counts: dict[Status, int], fitted: int) -> list[str]:
    doubts = []
    if left_out := counts[Status.NOT_FITTED]:
        doubts.append(
            f"{left_out:,} voxel{'s were' if left_out > 1 else ' was'} not fitted, for holding NaN or infinity, or "
            f"being constant or without signal. The maps do not cover them, and the status is {Status.NOT_FITTED:d}."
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
