"""The data of a permutation test: the observed fit, and the statistics of shuffled fits."""

from collections.abc import Callable
from functools import partial

import numpy as np

from napari_medgpu import compute
from napari_medgpu.compute import Array, Backend, Progress, spans
from napari_medgpu.filters.gaussian import MaskedGaussian
from napari_medgpu.stats.glm import LEAST_RSS
from napari_medgpu.stats.permutation.grid import Residual
from napari_medgpu.stats.permutation.loops import Loops
from napari_medgpu.stats.permutation.shuffles import Shuffles

_BYTES_WHILE_FITTING = 48  # for each value, with its float64 temporaries
_MOST_VALUES = 1 << 25  # in a tile on a GPU
_CPU_TILE = 2048  # voxels, whose products then stay in the cache
_MOST_PRODUCT_BYTES = 1 << 29
_NOTHING_LEFT = 1e-24  # of a voxel's sum of squares: less than this after removing the nuisance is rounding
_TIE = 2e-6  # between a float32 statistic and the observed one


class Residuals:
    """Each voxel's values without the nuisance, scaled to length 1, in tiles of voxels.

    The tiles stay on the device if they take at most half of its budget, and are otherwise sent there for each batch.
    """

    def __init__(
        self,
        backend: Backend,
        loops: Loops,
        values: Array,
        shuffles: Shuffles,
        two_sided: bool,
        smooth: MaskedGaussian | None,
        progress: Progress,
    ) -> None:
        model = shuffles.model
        self._restoration = shuffles.restoration
        self._backend = backend
        self._loops = loops
        self._values = values
        self._model = model
        self._two_sided = two_sided
        self._smooth = smooth
        self._welch = welch = shuffles.welch
        n, self.voxels = values.shape
        self._totals = backend.xp.ones((1 if welch is None else len(welch.weights), self.voxels), np.float32)
        signs = np.ones(shuffles.basis.shape[1])
        self._groups: tuple[Array, ...] = ()
        if welch is not None:
            signs = np.r_[np.zeros(model.rank), welch.signs.sum(axis=0)]
        if welch is not None and model.is_f:
            stops = backend.upload(model.rank + np.count_nonzero(welch.signs, axis=1).cumsum(), np.int32)
            self._groups = stops, *(backend.upload(a, np.float32) for a in (welch.shares, welch.sizes, welch.group_df))
        self._signs = backend.upload(signs, np.float32)
        resident = not backend.is_gpu or 4 * values.size <= backend.budget // 2
        self._product_bytes = min(_MOST_PRODUCT_BYTES, backend.budget // 8)
        most = max(1, _MOST_VALUES // n) if backend.is_gpu else _CPU_TILE
        width = backend.how_many_fit(n * _BYTES_WHILE_FITTING, reserved=0.6 * backend.budget, most=most)
        self._parts = spans(self.voxels, width)
        is_usual = smooth is None and not self._groups and (welch is None or shuffles.flips)
        self._sweeps = is_usual and resident and loops.prepare_sweep(shuffles.basis.shape[1])
        if self._sweeps:
            self._unit = backend.empty(values.shape)
            self._tiles = [self._unit[:, part] for part in self._parts]
        else:
            empty = backend.empty if resident else np.empty
            self._tiles = [empty((n, part.stop - part.start), np.float32) for part in self._parts]
        self.held_bytes = self._product_bytes + 24 * self.voxels + 4 * n * (self.voxels if resident else 2 * width)
        self.held_bytes += self._totals.nbytes + 4 * n * width * (welch is not None)
        self.held_bytes *= backend.is_gpu
        self.bytes_per_map = 4 * self.voxels + (0 if smooth is None else smooth.bytes_per_map + 16 * self.voxels)
        effect, observed, self._energy = self._fit(progress)
        self.effect, self.observed = backend.download(effect), backend.download(observed)
        strength = backend.xp.minimum(abs(observed) if two_sided else observed, model.ceiling)
        self._bar = (strength - _TIE * backend.xp.maximum(abs(strength), 1.0)).astype(np.float32)

    def _fit(self, progress: Progress) -> tuple[Array, Array, Array]:
        """Fills the tiles. Returns the effect and statistic in float64, and each voxel's relative sum of squares."""
        backend = self._backend
        model = self._model
        xp = self._backend.xp
        tested, nuisance, estimator = (backend.upload(m) for m in (model.tested, model.nuisance, model.estimator[0]))
        restoration = None if self._restoration is None else backend.upload(self._restoration)
        weights = None if self._welch is None else backend.upload(self._welch.weights)
        effect, energy, rss, statistic, gain = backend.empty((5, self.voxels), np.float64)

        def fit(number: int) -> None:
            part = self._parts[number]
            tile = self._tiles[number]
            data = backend.upload(self._values[:, part]).astype(np.float64)
            effect[part] = estimator @ data
            unit, energy[part] = _unit_residuals(data, nuisance)
            a = tested.T @ unit
            squares = (unit - tested @ a) ** 2  # 1 - |a|^2 would cancel for a very large t
            unit, gain[part] = _restored(unit, restoration)
            if self._welch is None:
                rss[part] = squares.sum(axis=0)
                statistic[part] = model.statistic(a, rss[part])
            else:
                components = weights @ squares
                rss[part] = components.mean(axis=0)
                statistic[part] = self._welch.statistic(a, components)
                self._totals[:, part] = weights @ (unit * unit)
            tile[...] = unit if isinstance(tile, xp.ndarray) else backend.download(unit)

        backend.each(fit, range(len(self._parts)), lambda _: progress.advance(0))
        self.without_residual = int((rss <= LEAST_RSS[8]).sum())
        energy = energy / xp.maximum(energy.mean(), 1e-300)
        if self._smooth is not None:
            variance = xp.maximum(rss, LEAST_RSS[8]) * energy
            statistic = statistic * xp.sqrt(variance / xp.maximum(self._smooth(variance[None])[0], 1e-300))
        return effect, statistic, (energy * gain).astype(np.float32)

    def shuffled(
        self, rows: np.ndarray, weights: np.ndarray | None, counts: Array, *, needs_maps: bool
    ) -> tuple[Callable[[], np.ndarray], Array]:
        """What gives the largest statistic of each of the shuffled bases `rows`, and their float32 maps, if needed.

        Adds to `counts` where they reach the observed statistic.
        `weights` are Welch's, as (shuffles, components, maps), if the shuffles move them.
        """
        peaks: Callable[[], np.ndarray]
        if not self._sweeps:
            maps = self._maps(rows, weights, counts)
            peaks = self._backend.download_later(self._loops.peaks(maps, 0 if self._two_sided else 1))
        else:
            maps = self._backend.empty((len(rows), self.voxels)) if needs_maps else None
            residual = Residual(self._model, self._totals[None], self._signs, self._groups)
            peaks = self._loops.sweep(rows, self._unit, residual, self._two_sided, self._bar, counts, maps)
        exactly = partial(self._exact_maxima, peaks, rows, weights)
        if self._smooth is not None:  # a smoothed variance depends on the neighbours too
            best = self._backend.download(maps[np.arange(len(maps)), peaks()]).astype(np.float64)
            maxima = np.abs(best) if self._two_sided else best
        elif self._backend.is_gpu and not compute.is_cupy(self._values):  # while the GPU goes on
            return compute.in_background(exactly).result, maps
        else:
            maxima = exactly()
        return lambda: maxima, maps

    def _maps(self, rows: np.ndarray, weights: np.ndarray | None, counts: Array) -> Array:
        backend = self._backend
        xp = self._backend.xp
        shuffles, vectors, n = rows.shape
        model = self._model
        bases = backend.upload(rows, np.float32)
        moved = None if weights is None else backend.upload(weights, np.float32)
        maps = backend.empty((shuffles, self.voxels))
        variance = None if self._smooth is None else xp.empty_like(maps)
        held = vectors + (0 if weights is None else weights.shape[1])
        for part, tile in zip(self._parts, self._tiles, strict=True):
            unit = backend.upload(tile)
            squares = None if moved is None else unit * unit
            width = unit.shape[1]
            for some in spans(shuffles, max(1, self._product_bytes // (4 * held * width))):
                products = (bases[some].reshape(-1, n) @ unit).reshape(-1, vectors, width)
                totals = self._totals[None, :, part]
                if moved is not None:
                    totals = (moved[some].reshape(-1, n) @ squares).reshape(len(products), -1, width)
                if variance is None:
                    residual = Residual(model, xp.ascontiguousarray(totals), self._signs, self._groups)
                    self._loops.statistics(
                        products, residual, self._two_sided, self._bar, counts, maps[some], part.start
                    )
                else:
                    maps[some, part] = products[:, 0]
                    products *= products
                    products *= self._signs[:, None]
                    rss = totals[:, 0] - products.sum(axis=1)
                    variance[some, part] = xp.maximum(rss, LEAST_RSS[4]) * self._energy[part]
                del products, totals
        if self._smooth is not None:
            maps *= xp.sqrt(self._energy * model.df / xp.maximum(self._smooth(variance), 1e-30))
            counts += ((abs(maps) if self._two_sided else maps) >= self._bar).sum(axis=0, dtype=np.int32)
        return maps

    def _exact_maxima(
        self, peaks: Callable[[], np.ndarray], rows: np.ndarray, weights: np.ndarray | None
    ) -> np.ndarray:
        """Each map's largest statistic. Float32 has found its voxel, and its value is worked out again in float64."""
        values = compute.to_host(self._values.take(peaks(), axis=1)).astype(np.float64)
        unit = _restored(_unit_residuals(values, self._model.nuisance)[0], self._restoration)[0]
        products = np.einsum("skn,ns->ks", rows, unit)
        a, others = np.split(products, [self._model.rank])
        if (welch := self._welch) is None:
            best = self._model.statistic(a, 1 - (products**2).sum(axis=0))
        else:
            totals = welch.weights @ unit**2 if weights is None else np.einsum("sjn,ns->js", weights, unit**2)
            best = welch.statistic(a, welch.components(totals, others))
        return np.asarray(np.abs(best) if self._two_sided else best)


def _unit_residuals(data: Array, nuisance: Array) -> tuple[Array, Array]:
    """Columns without the nuisance, at length 1, and their sums of squares. One that is all nuisance becomes 0."""
    xp = compute.array_module(data)
    energy = total = (data * data).sum(axis=0)
    if nuisance.size:
        data = data - nuisance @ (nuisance.T @ data)
        energy = (data * data).sum(axis=0)
    return data * ((energy > _NOTHING_LEFT * total) / xp.sqrt(xp.maximum(energy, 1e-300))), energy


def _restored(unit: Array, restoration: Array | None) -> tuple[Array, Array]:
    """Unit columns as they are shuffled, and the factor by which that raises their sums of squares."""
    return (unit, 1.0) if restoration is None else _unit_residuals(restoration @ unit, restoration[:, :0])
