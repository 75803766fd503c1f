"""The part of a prewhitened fit that all voxels share: the design so far, and its algebra with the noise."""

from dataclasses import dataclass

import numpy as np

from napari_medgpu.fmri.realtime.autoregression import correlations_of

_TAIL_ORDERS = 10  # how far the noise's autocorrelation is followed, in multiples of the model's order
FREQUENCIES = 16


@dataclass(frozen=True, eq=False)
class Weighting:
    """A contrast's generalised least-squares estimate, as weights of the lagged sums X'D_k y."""

    effect: np.ndarray
    """(lags x columns): gives the contrast's first row."""
    tested: np.ndarray
    """(the contrast's rank, lags x columns): gives values that are independent, of variance 1 if the noise's is."""
    frequencies: np.ndarray
    """Per volume. Each stands for an equal share of the tested values' variance."""


class DesignSoFar:
    """`rows` runs from the first volume to the last, with zeros for missing ones. `paired` is `LaggedSums.paired`."""

    def __init__(self, rows: np.ndarray, rank: int, paired: np.ndarray) -> None:
        lengths = np.linalg.norm(rows, axis=0)
        lengths[lengths == 0] = 1
        left, singular, right = np.linalg.svd(rows / lengths, full_matrices=False)
        self._basis = left[:, :rank]
        self._to_columns = right[:rank].T / singular[:rank] / lengths[:, None]
        self._from_columns = right[:rank].T * singular[:rank] * lengths[:, None]
        self._paired = paired
        self._lagged = np.array([_neighbours(self._basis, lag, pairs) for lag, pairs in enumerate(paired)])
        self._grams = self._basis.T @ self._lagged
        self._size = 1 << (2 * len(rows) - 1).bit_length()
        self.expected = self._expected()
        """(lags, more lags): takes the noise's autocovariances to the expected lagged sums of the residuals."""

    def residual_terms(self) -> tuple[np.ndarray, np.ndarray]:
        """What takes X'y to the least-squares coefficients b, and for each lag what takes X'y to X'D_k X b."""
        return self._to_columns @ self._to_columns.T, self._from_columns @ self._grams @ self._to_columns.T

    def _expected(self) -> np.ndarray:
        orders = len(self._paired)
        count = max(orders, min(_TAIL_ORDERS * orders, len(self._basis)))
        taken = np.fft.rfft(self._basis @ self._grams - 2 * self._lagged, self._size, axis=1)
        cross = (taken * np.fft.rfft(self._basis, self._size, axis=0).conj()).real.sum(axis=2)
        expected = np.fft.irfft(cross, self._size)[:, :count] * np.where(np.arange(count), 2, 1)
        expected[:, :orders] += np.diag(self._paired.sum(axis=1))
        return np.asarray(expected)

    def weighting(self, weights: np.ndarray, rank: int, taps: np.ndarray) -> Weighting:
        """For a contrast with these (rows, columns) `weights`, in noise that `taps` whiten.

        The variance is that of the estimate as it is made, so it holds at the run's ends and around gaps too.
        """
        precision = np.correlate(taps, taps, "full")[len(taps) - 1 :] * np.where(np.arange(len(taps)), 2, 1)
        solved = np.linalg.solve(np.tensordot(precision, self._grams, 1), (weights @ self._to_columns).T)
        estimators = np.tensordot(precision, self._lagged, 1) @ solved
        correlations = correlations_of(taps, len(estimators))
        power = 2 * np.fft.rfft(correlations, self._size).real - 1
        transformed = np.fft.rfft(estimators, self._size, axis=0)
        covariance = estimators.T @ np.fft.irfft(transformed * power[:, None], axis=0)[: len(estimators)]
        spreads = np.sqrt(np.maximum(np.diag(covariance), 1e-300))
        variances, axes = np.linalg.eigh(covariance / np.outer(spreads, spreads))
        axes = axes[:, -rank:] * np.where(axes[0, -rank:] < 0, -1, 1)
        to_tested = axes / np.sqrt(variances[-rank:]) / spreads[:, None]
        shares = np.cumsum((np.abs(transformed @ to_tested) ** 2).sum(axis=1) * np.maximum(power, 0))
        places = np.searchsorted(shares / shares[-1], (np.arange(FREQUENCIES) + 0.5) / FREQUENCIES)
        of_columns = self._to_columns @ solved
        return Weighting(
            effect=np.kron(precision, of_columns[:, 0]),
            tested=np.kron(precision, (of_columns @ to_tested).T),
            frequencies=places / self._size,
        )


def _neighbours(rows: np.ndarray, lag: int, paired: np.ndarray) -> np.ndarray:
    """D_k times `rows`."""
    half = paired[lag:, None] / 2
    found = np.zeros_like(rows)
    found[lag:] += half * rows[: len(rows) - lag]
    found[: len(rows) - lag] += half * rows[lag:]
    return found
