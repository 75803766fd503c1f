"""Slices that lost signal, found by comparing each with its prediction (Andersson et al. 2016)."""

from typing import NamedTuple

import numpy as np

THRESHOLD = 4.0
"""Standard deviations."""
LEAST_LOSS = 0.08
"""Of a slice's signal. Predictions miss by less, however steady a scan is."""

_FEWEST_VOXELS = 60
_FEWEST_VOLUMES = 3  # in a band; of two, either may be the odd one
_NEIGHBOURS = 2  # slices on each side, whose scatter is pooled
_MAD = 1.4826


class Dropouts(NamedTuple):
    """Each array is (volumes, slices). NaN marks a slice that was not tested."""

    losses: np.ndarray
    """The share of the predicted signal that the slice lacks, beyond what its whole volume does."""
    scores: np.ndarray
    """That, in standard deviations."""
    found: np.ndarray


def find_dropouts(
    measured: np.ndarray, predicted: np.ndarray, counts: np.ndarray, bands: list[np.ndarray], groups: np.ndarray
) -> Dropouts:
    """From each slice's sums over `counts` voxels of the brain. Slices of one of the `groups` were excited together."""
    losses = np.full(measured.shape, np.nan)
    scores = losses.copy()
    found = np.zeros(measured.shape, bool)
    is_tested = (counts >= _FEWEST_VOXELS) & (predicted > 0)
    for band in bands:
        if len(band) < _FEWEST_VOLUMES or not is_tested[band].any():
            continue
        kept = np.ma.masked_array(measured[band] / np.where(is_tested[band], predicted[band], 1), ~is_tested[band])
        # A volume may be dimmer as a whole. The upper quartile shows that even if half of its slices dropped.
        usual = np.array([_usual(row.compressed()) for row in kept])
        loss = 1 - kept / usual[:, None]
        score = loss / _spreads(loss)
        losses[band] = loss.filled(np.nan)
        scores[band] = score.filled(np.nan)
        found[band] = ((score > THRESHOLD) & (loss > LEAST_LOSS)).filled(False)
        if len(np.unique(groups)) < len(groups):
            found[band] |= _in_dropped_groups(loss, groups)
    return Dropouts(losses, scores, found)


def _usual(shares: np.ndarray) -> float:
    """The median of the slices that are near the upper quartile. A volume that is dim throughout has dropped."""
    if not len(shares):
        return 1.0
    usual = float(np.median(shares[shares >= np.quantile(shares, 0.75) * (1 - 2 * LEAST_LOSS)]))
    return usual if usual > 0.7 else 1.0


def _spreads(losses: np.ma.MaskedArray) -> np.ndarray:
    """A robust standard deviation for each slice. It is larger where slices are small or hard to predict."""
    sizes = np.ma.abs(losses)
    overall = max(float(np.ma.median(sizes)), 1e-6)
    nearby = [sizes[:, max(0, at - _NEIGHBOURS) : at + _NEIGHBOURS + 1].compressed() for at in range(losses.shape[1])]
    own = [column.compressed() for column in sizes.T]
    medians = [
        max(overall, np.median(a), np.median(b)) if len(b) else overall for a, b in zip(nearby, own, strict=True)
    ]
    return _MAD * np.array(medians)


def _in_dropped_groups(losses: np.ma.MaskedArray, groups: np.ndarray) -> np.ndarray:
    """Slices that were excited together drop together, and their median shows it where one alone is too small to."""
    labels, members = np.unique(groups, return_inverse=True)
    shared = np.ma.stack([np.ma.median(losses[:, groups == label], axis=1) for label in labels], axis=1)
    spread = _MAD * max(float(np.ma.median(abs(shared))), 1e-6)
    has_dropped = (shared > max(THRESHOLD * spread, LEAST_LOSS)).filled(False)
    return np.asarray(has_dropped[:, members] & (losses > LEAST_LOSS / 2).filled(True))
