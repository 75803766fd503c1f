"""Slices that lost signal, found by comparing each with its prediction (Andersson et al. 2016)."""

from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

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
        kept = measured[band] / np.where(is_tested[band], predicted[band], np.nan)
        loss = losses[band] = 1 - kept / _usual(kept)[:, None]
        score = scores[band] = loss / _spreads(loss)
        found[band] = (score > THRESHOLD) & (loss > LEAST_LOSS)
        if len(np.unique(groups)) < len(groups):
            found[band] |= _in_dropped_groups(loss, groups)
    return Dropouts(losses, scores, found)


def _usual(shares: np.ndarray) -> np.ndarray:
    """A volume may be dimmer as a whole. The slices near its upper quartile show that even if half have dropped.

    A volume that is dim throughout has dropped.
    """
    is_near = shares >= _quantiles(shares, 0.75)[:, None] * (1 - 2 * LEAST_LOSS)
    usual = _quantiles(np.where(is_near, shares, np.nan))
    return np.where(usual > 0.7, usual, 1.0)


def _spreads(losses: np.ndarray) -> np.ndarray:
    """A robust standard deviation for each slice. It is larger where slices are small or hard to predict."""
    sizes = np.abs(losses.T)
    padded = np.pad(sizes, [(_NEIGHBOURS, _NEIGHBOURS), (0, 0)], constant_values=np.nan)
    nearby = sliding_window_view(padded, 2 * _NEIGHBOURS + 1, axis=0).reshape(len(sizes), -1)
    return np.asarray(_MAD * np.maximum(_quantiles(nearby), _quantiles(sizes)).clip(_typical_size(losses)))


def _in_dropped_groups(losses: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """Slices that were excited together drop together, and their median shows it where one alone is too small to."""
    labels, members = np.unique(groups, return_inverse=True)
    shared = np.stack([_quantiles(losses[:, groups == label]) for label in labels], axis=1)
    has_dropped = shared > max(THRESHOLD * _MAD * _typical_size(shared), LEAST_LOSS)
    return np.asarray(has_dropped[:, members] & ((losses > LEAST_LOSS / 2) | np.isnan(losses)))


def _typical_size(losses: np.ndarray) -> float:
    return max(float(np.nanmedian(np.abs(losses))), 1e-6)


def _quantiles(rows: np.ndarray, share: float = 0.5) -> np.ndarray:
    """As `np.nanquantile` along the rows, which takes them one by one and warns of those that have no value."""
    ranked = np.sort(rows, axis=1)  # NaN comes last
    places = share * (np.count_nonzero(~np.isnan(rows), axis=1) - 1).clip(0)
    below, above = (ranked[np.arange(len(rows)), rounded(places).astype(int)] for rounded in (np.floor, np.ceil))
    return np.asarray(below + (above - below) * (places % 1))
