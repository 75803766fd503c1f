"""From a null distribution of maxima to family-wise corrected p values."""

import numpy as np

ALPHA = 0.05
_TIE = 1e-10  # statistics this close, relative to their size, differ by rounding alone


def corrected_p(statistic: np.ndarray, maxima: np.ndarray) -> np.ndarray:
    """The share of shuffles whose maximum reaches each statistic. The unshuffled data are among them, so p > 0."""
    lower = np.searchsorted(np.sort(maxima), statistic - _TIE * np.maximum(np.abs(statistic), 1))
    return (len(maxima) - lower) / len(maxima)


def critical_value(maxima: np.ndarray) -> float:
    """The value that a statistic must exceed for its corrected p to be at most `ALPHA`."""
    return float(np.sort(maxima)[::-1][int(ALPHA * len(maxima) + 1e-9)])
