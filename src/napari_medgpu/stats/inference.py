"""From null distributions to p values."""

import numpy as np

ALPHA = 0.05
_TIE = 1e-10  # statistics this close, relative to their size, differ by rounding alone


def corrected_p(statistic: np.ndarray, maxima: np.ndarray) -> np.ndarray:
    """The share of shuffles whose maximum reaches each statistic. The unshuffled data are among them, so p > 0."""
    ordered = np.sort(maxima)
    ordered += _TIE * np.maximum(np.abs(ordered), 1)
    p, above = np.ones(len(statistic), np.float32), statistic > ordered[0]  # most voxels lie below every maximum
    p[above] = (len(ordered) - np.searchsorted(ordered, statistic[above])) / len(ordered)
    return p


def critical_value(maxima: np.ndarray, alpha: float = ALPHA) -> float:
    """The value that a statistic must exceed for its corrected p to be at most `alpha`."""
    return float(np.sort(maxima)[::-1][min(int(alpha * len(maxima) + 1e-9), len(maxima) - 1)])


def least_p(maxima: np.ndarray) -> float:
    """The least p that these shuffles allow. It is above 1/N where the largest maxima tie, as mirror images do."""
    return float(np.isclose(maxima, maxima.max(), rtol=_TIE, atol=0).mean())


def false_discovery_rate(counts: np.ndarray, shuffles: int) -> np.ndarray:
    """Benjamini and Hochberg's adjustment of the p values `counts / shuffles`."""
    at_most = np.cumsum(np.bincount(counts))
    adjusted = np.arange(len(at_most)) / shuffles * len(counts) / np.maximum(at_most, 1)
    return np.minimum.accumulate(adjusted[::-1])[::-1].astype(np.float32)[counts]
