"""The tables, figures and warnings with which preprocessing reports on a scan."""

from collections.abc import Callable
from typing import Any

import numpy as np

from napari_medgpu.core.tables import Columns, row_columns
from napari_medgpu.core.volume import Volume
from napari_medgpu.dmri.preprocessing.job import Motion
from napari_medgpu.dmri.preprocessing.motion.eddy import constant_of_field
from napari_medgpu.dmri.preprocessing.motion.warps import EDDY_TERMS
from napari_medgpu.dmri.scan.shells import shells_of
from napari_medgpu.filters.head_size import head_radius_for, head_scale
from napari_medgpu.register.rigid.poses import displacement_summary, motion_table

_SAMPLE = 4000  # voxels of the brain
_MANY_DROPPED = 0.1  # of a scan's slices
_MOSTLY_DROPPED = 0.5  # of a volume's
_LARGE_MOVEMENT_MM = 10.0
_MOST_LISTED = 10


def movements(motion: Motion, scan: Volume, bvals: np.ndarray, brain: np.ndarray) -> Columns:
    """A row for each volume: its pose under fMRIPrep's names, its eddy field, and its dropped slices."""
    estimator = motion.estimator
    warps = estimator.warps
    poses = warps.poses.copy()
    constants = constant_of_field(poses[:, :3, 3] @ warps.direction, estimator.causes, head_scale(scan))
    constants[estimator.predictor.bands[0]] = 0
    poses[:, :3, 3] -= constants[:, None] * warps.direction
    indices = np.argwhere(brain)[:: 1 + np.count_nonzero(brain) // _SAMPLE].T
    points = warps.to_mm @ np.vstack([indices, np.ones(indices.shape[1])])
    table = motion_table(poses, head_radius_for(scan, None))
    table["displacement"] = np.linalg.norm((poses - np.eye(4)) @ points, axis=1).mean(axis=1).round(6)
    table["b"] = bvals
    table["outlier_slices"] = motion.dropouts.found.sum(axis=1)
    table["eddy_shift"] = abs(constants[:, None] + warps.eddy @ warps.terms(points[:3])).mean(axis=1).round(6)
    for name, values in zip(("constant", *EDDY_TERMS), (constants, *warps.eddy.T), strict=True):
        table[f"eddy_{name}"] = values.round(6) + 0.0
    return table


def slice_table(motion: Motion) -> Columns:
    """A row for each slice that was tested, or that dropped with others of its excitation."""
    losses, scores, found = motion.dropouts
    is_listed = np.isfinite(losses) | found
    volumes, numbers = np.nonzero(is_listed)
    columns = {"loss": losses[is_listed].round(4), "score": scores[is_listed].round(2), "outlier": found[is_listed] * 1}
    return {"volume": volumes, "slice": numbers, **columns}


def shell_table(bvals: np.ndarray, signals: np.ndarray, sigma: float | None, motion: Motion | None) -> Columns:
    """A row for each shell. The SNR is its mean signal in the brain over the median noise there, as acquired."""
    rows = []
    for shell in shells_of(bvals):
        row: dict[str, float] = {"b": round(float(np.median(bvals[shell]))), "volumes": len(shell)}
        row["snr"] = round(signals[shell].mean() / sigma, 2) if sigma else np.nan
        rows.append(row if motion is None else row | {"outlier_slices": int(motion.dropouts.found[shell].sum())})
    return row_columns(rows)


def shell_summary(shells: Columns) -> dict[str, float]:
    """The SNR of each shell or, among very many, of the lowest and the highest."""
    rows = list(zip(shells["b"], shells["snr"], strict=True))
    shown = rows if len(rows) <= _MOST_LISTED else [rows[0], rows[-1]]
    return {f"snr_b{b}": float(snr) for b, snr in shown if np.isfinite(snr)}


def motion_summary(table: Columns, motion: Motion, scan: Volume, warn: Callable[[str], None]) -> dict[str, Any]:
    found = motion.dropouts.found
    tested = (np.isfinite(motion.dropouts.losses) | found).sum(axis=1)
    share = found.sum() / max(tested.sum(), 1)
    if share > _MANY_DROPPED:
        warn(f"{share:.0%} of the slices of {scan.name} lost signal. Predictions cannot make up for so many.")
    if len(spoilt := np.flatnonzero(found.sum(axis=1) > _MOSTLY_DROPPED * tested)):
        warn(f"Most slices lost signal in these volumes of {scan.name}: {_listed(spoilt)}. Consider dropping them.")
    if len(far := np.flatnonzero(table["displacement"] > _LARGE_MOVEMENT_MM * head_scale(scan))):
        largest = table["displacement"].max()
        warn(
            f"The head lies up to {largest:.0f} mm away in these volumes of {scan.name}: {_listed(far)}. Look at them."
        )
    figures = {
        **displacement_summary(table),
        "largest_displacement_mm": table["displacement"].max(),
        "largest_eddy_shift_mm": table["eddy_shift"].max(),
        "outlier_slices_percent": 100 * share,
    }
    return {name: round(float(figure), 3) for name, figure in figures.items()} | {"outlier_slices": int(found.sum())}


def _listed(numbers: np.ndarray) -> str:
    return ", ".join(map(str, numbers[:_MOST_LISTED])) + (", ..." if len(numbers) > _MOST_LISTED else "") + " (from 0)"
