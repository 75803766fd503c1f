"""The live map from a prewhitened fit (docs/methods/realtime.md).

All voxels are whitened by one autoregressive model, that of the head's average. Each voxel's standard error then
comes from a model of its own. The degrees of freedom allow for the uncertainty of those models.
"""

import math
from dataclasses import dataclass, replace

import numpy as np

from napari_medgpu.compute import Array, Backend, spans
from napari_medgpu.core.volume import Volume
from napari_medgpu.filters.gaussian import FWHM_PER_SIGMA, MaskedGaussian
from napari_medgpu.filters.head_size import head_scale
from napari_medgpu.fmri.realtime import autoregression as ar
from napari_medgpu.fmri.realtime.lagged_sums import LaggedSums
from napari_medgpu.fmri.realtime.model import RunningModel
from napari_medgpu.fmri.realtime.whitened_design import FREQUENCIES, DesignSoFar
from napari_medgpu.stats.analysis import Contrast, Design
from napari_medgpu.stats.glm import Model

_SPAN_SECONDS = 8.0  # of the autoregressive model
_FEWEST_LAGS = 4
_MOST_LAGS = 24
_DF_PER_LAG = 5
_POOLING_MM, _LEAST_POOLING_VOXELS = 8.0, 2.0  # full widths at half maximum
_BOX_PER_FWHM = 1.5  # the side of a box that averages as many voxels as a Gaussian does
# The error of a spectrum for each lag of its model, where a voxel's own has 2. It comes from simulations.
_POOLED_ERROR = 0.4
_SHARED_SECONDS = 10.0  # in a short run even the head's average is uncertain
_LEAST_NOISE = 1e-13  # of a voxel's sum of squares; less is rounding
_VOXELS_AT_ONCE = {False: 1 << 12, True: 1 << 18}  # by whether the device is a GPU


def lags_for(tr: float) -> int:
    return min(max(math.ceil(round(_SPAN_SECONDS / tr, 6)), _FEWEST_LAGS), _MOST_LAGS)


class Pooling:
    """Averages the autocorrelations of neighbouring voxels, and says which voxels are the head's."""

    def __init__(self, backend: Backend, reference: Volume, mask: np.ndarray) -> None:
        widths = _POOLING_MM * head_scale(reference) / reference.spacing_mm
        widths *= max(1.0, _LEAST_POOLING_VOXELS / widths.max())
        self.smooth = MaskedGaussian(backend, mask, widths / FWHM_PER_SIGMA)
        brightness = np.abs(reference.data[mask])
        self.is_head = backend.upload(brightness >= brightness.mean(dtype=np.float64) / 2)
        self.share_of_mask = min(float(np.clip(_BOX_PER_FWHM * widths, 1, mask.shape).prod()) / len(brightness), 1.0)
        """About how much of the mask one neighbourhood holds."""


@dataclass(frozen=True, eq=False)
class _Noise:
    """What is known of the noise after some volumes."""

    design: DesignSoFar
    shared_taps: np.ndarray
    average: np.ndarray
    """The autocorrelations of the head's residuals."""
    variance: Array
    correlations: tuple[Array, Array]
    """(lags from 0, voxels): those of each voxel's own residuals, and of its neighbourhood's."""
    df: int


class PrewhitenedModel(RunningModel):
    """The least-squares fit says which contrasts can be estimated, once there are volumes for one lag of the noise."""

    def __init__(self, backend: Backend, design: Design, cubic: bool, voxels: int, tr: float, pooling: Pooling) -> None:
        super().__init__(backend, design, cubic, voxels)
        self._tr = tr
        self._pooling = pooling
        self._sums = LaggedSums(backend, lags_for(tr), len(self.columns), voxels, len(design.matrix))
        self._parts = spans(voxels, _VOXELS_AT_ONCE[backend.is_gpu])
        self._noise: _Noise | None = None

    @staticmethod
    def extra_bytes_per_voxel(design: Design, tr: float) -> int:
        """The sums, the models of the noise, and the work on them."""
        lags = lags_for(tr)
        columns = len(design.columns) + 3
        return LaggedSums.bytes_per_voxel(lags, columns) + 28 * (lags + 1) + 24 * columns + 24 * FREQUENCIES

    def add(self, index: int, smoothed: Array, raw: Array) -> None:
        if not self.count:
            self._origin = index
        add_to_sums = self._sums.prepare(index, smoothed, self.rows)
        super().add(index, smoothed, raw)
        add_to_sums()
        self._noise = None

    def split(self, contrast: Contrast) -> Model | None:
        if (model := super().split(contrast)) is None or model.df < _DF_PER_LAG:
            return None
        if self._noise is None:
            self._noise = self._fit_noise(model.df)
        return replace(model, df=self._noise.df)

    def estimates(self, model: Model, contrast: Contrast) -> tuple[Array, Array]:
        backend = self._backend
        noise = self._noise
        assert noise is not None
        weights = np.pad(contrast.weights, [(0, 0), (0, len(self.columns) - contrast.weights.shape[1])])
        weighting = noise.design.weighting(weights, model.rank, noise.shared_taps)
        products = self._sums.products[: len(noise.average)].reshape(len(weighting.effect), -1)
        found = backend.upload(np.vstack([weighting.effect, weighting.tested])) @ products
        squares = (found[1:] * found[1:]).mean(axis=0)
        variance = noise.variance * self._relative_power(noise, weighting.frequencies)
        variance = backend.xp.maximum(variance, 1e-300)
        statistic = squares / variance if contrast.is_f else found[1] / backend.xp.sqrt(variance)
        return statistic.astype(np.float32), found[0].astype(np.float32)

    def _relative_power(self, noise: _Noise, frequencies: np.ndarray) -> Array:
        """Each voxel's share of noise at these frequencies, over that of the head's average.

        It is the larger of its own and its neighbourhood's: the first is uncertain, and the second misses a vessel.
        """
        backend = self._backend
        waves = ar.waves_at(frequencies, len(noise.average) - 1)
        weights = backend.upload(1 / len(frequencies) / ar.spectrum(noise.average, waves), np.float32)
        waves = backend.upload(waves, np.float32)
        relative = backend.empty(len(noise.variance))

        def work(part: slice) -> None:
            own, pooled = (weights @ ar.spectrum(each[:, part], waves) for each in noise.correlations)
            relative[part] = backend.xp.maximum(own, pooled)

        backend.each(work, self._parts)
        return relative

    def _fit_noise(self, df: int) -> _Noise:
        backend = self._backend
        came = np.flatnonzero(self._sums.paired[0])
        span = slice(came[0], came[-1] + 1)
        rows = self.rows(np.arange(span.start, span.stop)) * self._sums.paired[0, span, None]
        lags = min(self._sums.lags, df // _DF_PER_LAG)
        design = DesignSoFar(rows, self.count - df, self._sums.paired[: lags + 1, span])
        rss, own = self._residual_correlations(design, lags)
        pooled = backend.xp.concatenate([self._pooling.smooth(own[lag : lag + 1]) for lag in range(lags + 1)])
        pooled /= backend.xp.maximum(pooled[0], np.float32(1e-30))

        average = self._head_average(own)
        taps = ar.unbiased_filter(average, design.expected)
        expected_rss = design.expected[0] @ ar.correlations_of(taps, design.expected.shape[1])
        # Satterthwaite's: the errors of a voxel's variance, of its spectrum and of the head's average add up.
        of_variance = (2 * average @ average - 1) / df
        of_spectrum = max(_POOLED_ERROR, 2 * self._pooling.share_of_mask) * lags / df
        of_average = (_SHARED_SECONDS / (self.count * self._tr)) ** 2
        effective_df = max(1, int(1 / (of_variance + of_spectrum + of_average)))
        return _Noise(design, taps, average, rss / expected_rss, (own, pooled), effective_df)

    def _head_average(self, correlations: Array) -> np.ndarray:
        """The air's noise is white, and is left out."""
        backend = self._backend
        counted = (correlations[0] > 0) & self._pooling.is_head
        if not counted.any():
            counted = correlations[0] > 0
        if not counted.any():
            return np.eye(len(correlations))[0]
        sums = backend.download((correlations * counted).sum(axis=1, dtype=np.float64))
        return np.asarray(sums / sums[0])

    def _residual_correlations(self, design: DesignSoFar, lags: int) -> tuple[Array, Array]:
        """The least-squares residuals' sum of squares, and their (lags from 0, voxels) autocorrelations.

        Those are 0 for a voxel that is not tested.
        """
        backend = self._backend
        sums = self._sums
        to_coefficients, to_fitted = map(backend.upload, design.residual_terms())
        voxels = sums.squares.shape[1]
        rss = backend.empty(voxels, np.float64)
        correlations = backend.empty((lags + 1, voxels))

        def work(part: slice) -> None:
            plain = sums.products[0, :, part]
            coefficients = to_coefficients @ plain
            for lag in range(lags + 1):
                terms = to_fitted[lag] @ plain - 2 * sums.products[lag, :, part]
                lagged = sums.squares[lag, part] + (coefficients * terms).sum(axis=0)
                if not lag:
                    rounding = _LEAST_NOISE * sums.squares[0, part]
                    rss[part] = backend.xp.maximum(lagged, rounding)
                    is_noisy = self._varying[part] & (lagged > rounding)
                    scale = is_noisy / backend.xp.maximum(lagged, 1e-300)
                correlations[lag, part] = lagged * scale

        backend.each(work, self._parts)
        return rss, correlations
