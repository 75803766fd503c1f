"""Signs, in the status map, that a fit should not be taken at face value."""

import numpy as np

from napari_medgpu.core.result import Result
from napari_medgpu.core.volume import Volume
from napari_medgpu.dmri.solvers.estimator import Status

_SHARE_AT_BOUND = 0.9  # in a sound scan up to 0.7 of the voxels have no free water
_SHARE_NOT_CONVERGED = 0.01


def warnings_about_counts(counts: dict[Status, int], fitted: int) -> list[str]:
    warnings = []
    if left_out := counts[Status.NOT_FITTED]:
        warnings.append(
            f"{left_out:,} voxel{'s were' if left_out > 1 else ' was'} not fitted, for holding NaN or infinity, or "
            f"being constant or without signal. The maps do not cover them, and the status is {Status.NOT_FITTED:d}."
        )
    if (share := (counts[Status.AT_BOUND] + counts[Status.FREE_WATER]) / fitted) > _SHARE_AT_BOUND:
        warnings.append(
            f"{share:.0%} of the voxels ended at a bound of the model. Check the mask and the b-values, that all "
            "volumes share one intensity scale, and that the model suits the tissue."
        )
    if counts[Status.NOT_CONVERGED] > _SHARE_NOT_CONVERGED * fitted:
        warnings.append(
            f"{counts[Status.NOT_CONVERGED]:,} voxels had not converged at the step limit, or break a constraint. "
            f"Their status is {Status.NOT_CONVERGED:d}."
        )
    return warnings


def medians(result: Result) -> dict[str, float]:
    """Of a fit's maps, over its voxels: a scan that is unlike the others shows in these."""
    status = result["status"].data.ravel()
    fitted = np.flatnonzero((status != int(Status.OUTSIDE)) & (status != int(Status.NOT_FITTED)))
    plain = (name for name, item in result.maps.items() if item.kind in ("scalar", "fraction") and item.volume.ndim < 4)
    medians = {f"median_{name}": _median(result[name], fitted) for name in plain}
    return {name: value for name, value in medians.items() if np.isfinite(value)}


def _median(volume: Volume, voxels: np.ndarray) -> float:
    """Of those voxels that the map covers."""
    if (covered := volume.covered) is not None:
        voxels = voxels[covered.ravel()[voxels]]
    return float(np.median(volume.data.ravel()[voxels])) if len(voxels) else np.nan
