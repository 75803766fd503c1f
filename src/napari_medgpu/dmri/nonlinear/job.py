"""The fit of a generated model to one batch of voxels, on one device."""

import itertools
import math
from collections.abc import Iterable
from dataclasses import replace
from functools import reduce
from typing import Any

import numpy as np

from napari_medgpu.compute import Array, Backend
from napari_medgpu.dmri.nonlinear import coverage, model_maps, posterior
from napari_medgpu.dmri.scan.shell_means import Reducer
from napari_medgpu.dmri.solvers import criteria, forward, levenberg, mcmc, population, rician, states, tensor
from napari_medgpu.dmri.solvers.batches import Batch, peaks
from napari_medgpu.dmri.solvers.estimator import Estimate, Status
from napari_medgpu.dmri.solvers.problem import Problem

_LEAST_NOISE = 1e-3  # of the peak, in one volume; no scan is cleaner


class Job:
    def __init__(self, fit: Any, backend: Backend) -> None:
        """`fit` is the `ModelFit` that makes this."""
        self._fit = fit
        self._backend = backend
        self._code = fit.entry.code
        self._layout = fit.entry.code.layout
        problem = Problem(backend, self._code, fit.table, fit.fixed)
        chain = fit.request.chain
        self._reducer = Reducer(backend, fit.means) if fit.means else None
        self._tensors = tensor.TensorSolver(backend, fit.protocol) if fit.protocol and self._layout.axes else None
        self._solver = levenberg.Solver(problem, refines=fit.refines) if "lm" in fit.request.search else None
        self._chain = mcmc.Sampler(problem, chain, fit.priors, fit.is_rician) if chain and not fit.means else None
        self._population = population.Sampler(problem, chain, fit.priors) if chain and fit.means else None
        self._grid = None if fit.grid is None else backend.upload(fit.grid)
        self._bounds = problem.bounds.astype(np.float32).T.tolist()
        self._forward = forward.Forward(problem)
        if "predicted" in fit.request.keep:
            self._whole = forward.Forward(Problem(backend, self._code, fit.whole_table, fit.fixed))

    def __call__(self, batch: Batch) -> Estimate:
        fit = self._fit
        backend = self._backend
        xp = self._backend.xp
        tensors = self._tensors(batch) if self._tensors else None
        peak = tensors.peak if tensors else peaks(backend, batch)
        known = {
            name: backend.upload(values[:, batch.part] if values.shape[1] > 1 else values)
            for name, values in fit.given.items()
        }
        for name in fit.fixed:
            peak = xp.where(xp.isfinite(known[name]).all(axis=0), peak, -abs(peak))
        starts = states.starts(backend, self._layout, peak, tensors, known)
        return self._of_shells(batch, peak, starts) if self._reducer else self._of_volumes(batch, peak, starts)

    def _of_volumes(self, batch: Batch, peak: Array, starts: Iterable[Array]) -> Estimate:
        fit = self._fit
        layout = self._layout
        xp = self._backend.xp
        best = self._best_of(batch, peak, starts)
        state = best[:-2]
        cost = best[-2]
        sigma = None
        adjusted = batch
        if fit.refines and self._solver:
            floors = self._sigmas(batch) if fit.noise.floor_sigma else xp.zeros(batch.voxels, np.float32)
            adjusted, sigma = rician.refine(self._solver, batch, peak, best, floors)
            batch = batch if fit.is_rician else adjusted
            cost = xp.where(xp.isfinite(cost), self._forward.cost(batch, peak, state), cost)
        if sigma is None or not fit.is_rician:
            sigma = xp.sqrt(cost / np.float32(batch.measurements))
        deviance = self._deviance(batch, peak, state, cost, sigma)
        states.rank(layout, fit.fixed, state[None])
        if self._chain:
            samples = self._chain(batch, peak, self._backend.upload(fit.places[batch.part]), state, cost)
            maps, state = self._summarised(samples, peak)
            cost = self._forward.cost(batch, peak, state)
            deviance = xp.fmin(deviance, self._deviance(batch, peak, state, cost, maps["sigma"] / peak))
            deviance = xp.where(xp.isfinite(maps["sigma"]), deviance, np.float32(np.inf))
        else:
            maps = model_maps.values_of(self._code, state, peak) | {"sigma": sigma * peak}
        sigma = maps["sigma"] / peak
        undetermined = self._undetermined(adjusted, peak, state, sigma)
        maps |= criteria.maps(cost, peak, batch.measurements, fit.unknowns, deviance)
        peak = xp.where(xp.isfinite(cost + deviance), peak, -abs(peak))
        return self._estimate(maps, self._status(best, state), peak, state, sigma, undetermined)

    def _of_shells(self, batch: Batch, peak: Array, starts: Iterable[Array]) -> Estimate:
        """Here `sigma` is the noise of a weighted row, which is that of one volume over `root`."""
        fit = self._fit
        xp = self._backend.xp
        root = np.float32(math.sqrt(fit.means.count))
        batch, level = self._reduced(batch, peak)
        best = self._best_of(batch, peak, starts)
        state = best[:-2]
        cost = best[-2]
        states.rank(self._layout, fit.fixed, state[None])
        if level is None:
            sigma = xp.sqrt(cost / np.float32(batch.measurements))
            deviance = criteria.gaussian_deviance(cost, batch.measurements)
        else:
            sigma = level / root
            deviance = cost / (sigma * sigma) + xp.log(2 * math.pi * sigma * sigma) * np.float32(batch.measurements)
        if self._population:
            # The mean may lie between two solutions, where nothing fits, so the residual stays that of the best fit.
            samples = self._population(batch, peak, self._backend.upload(fit.places[batch.part]), state, sigma)
            samples[:, -1] *= root
            maps, mean = self._summarised(samples, peak)
            undetermined = coverage.left_open(fit.own_code.layout, fit.fixed, maps)
            if not fit.request.search:
                state = mean
                change = self._forward.cost(batch, peak, state) - cost
                cost = cost + change
                deviance = deviance + change / (sigma * sigma)
        else:
            mean = state
            maps = model_maps.values_of(self._code, state, peak) | {"sigma": sigma * root * peak}
            undetermined = self._undetermined(batch, peak, state, sigma)
        maps |= criteria.maps(cost, peak, batch.measurements, fit.unknowns, deviance)
        peak = xp.where(xp.isfinite(cost + deviance + maps["sigma"]), peak, -abs(peak))
        return self._estimate(maps, self._status(best, mean), peak, state, sigma, undetermined)

    def _reduced(self, batch: Batch, peak: Array) -> tuple[Batch, Array | None]:
        """The batch as weighted rows, and the noise of one volume in units of the peak, if that is known.

        Denoising takes away the scatter within a shell, but hardly any of the error of its mean.
        """
        assert self._reducer is not None
        fit = self._fit
        xp = self._backend.xp
        is_gpu = self._backend.is_gpu
        acquired = None if fit.sigmas is None else self._sigmas(batch)
        floor = acquired if fit.noise.floor_sigma else None
        mapped = None if fit.mapped is None else self._backend.upload(fit.mapped[batch.part])
        signals = batch.signals if is_gpu else batch.signals.T
        rows, scatter = self._reducer(signals, floor, is_rician=fit.is_rician, mapped=mapped)
        reduced = replace(batch, signals=xp.ascontiguousarray(rows if is_gpu else rows.T), measurements=len(rows))
        levels = [level / peak for level in (scatter, acquired) if level is not None]
        return reduced, reduce(xp.maximum, levels, np.float32(_LEAST_NOISE)) if levels else None

    def _sigmas(self, batch: Batch) -> Array:
        sigmas = self._fit.sigmas
        return self._backend.upload(sigmas[batch.part] if len(sigmas) > 1 else np.repeat(sigmas, batch.voxels))

    def _summarised(self, samples: Array, peak: Array) -> tuple[dict[str, Array], Array]:
        """The posterior's maps, and its mean as a state."""
        layout = self._layout
        states.rank(layout, self._fit.fixed, samples)
        maps = model_maps.summaries_of(self._code, samples, peak)
        state = posterior.mean(samples[:, :-1])
        for name in layout.axis_names:
            state[layout.rows(name)] = maps[name]
        states.square_pairs(layout, state)
        return maps | {name: state[layout.rows(name)] for name in layout.axis_names}, state

    def _undetermined(self, batch: Batch, peak: Array, state: Array, sigma: Array) -> dict[str, Array]:
        fit = self._fit

        def cost_of(moved: Array, is_wanted: Array) -> Array:
            return self._forward.cost(batch, self._backend.xp.where(is_wanted, peak, np.float32(-1)), moved)

        return coverage.undetermined(fit.own_code, fit.fixed, fit.lost, state, sigma, batch.measurements, cost_of)

    def _status(self, best: Array, state: Array) -> Array:
        xp = self._backend.xp
        if self._fit.request.chain:
            status = xp.full(state.shape[1], int(Status.CONVERGED))
        else:
            status = xp.where(self._at_bound(best), int(Status.AT_BOUND), int(Status.CONVERGED))
            status = xp.where(best[-1] > 0, status, int(Status.NOT_CONVERGED))
        for limit in self._code.on_arrays.limits(xp, state):
            status = xp.where(limit >= 0, status, int(Status.NOT_CONVERGED))
        return status

    def _estimate(
        self,
        maps: dict[str, Array],
        status: Array,
        peak: Array,
        state: Array,
        sigma: Array,
        undetermined: dict[str, Array],
    ) -> Estimate:
        """Flag free water and unlikely solutions, and add the predicted signal."""
        fit = self._fit
        if fit.entry.free_water is not None:
            is_water = maps["fiso"] >= fit.entry.free_water
            status = self._backend.xp.where(is_water, int(Status.FREE_WATER), status)
            is_water |= coverage.lacks_tissue(maps["fiso"], state[0] / sigma, fit.table.shape[1])
            undetermined |= {name: undetermined[name] | is_water for name in fit.entry.tissue if name in undetermined}
        if fit.request.chain:
            undetermined |= coverage.unlikely_solutions(self._layout, fit.fixed, maps)
        if "predicted" in fit.request.keep:
            maps["predicted"] = self._whole.predict(state) * peak
        return Estimate(maps, status, peak, undetermined)

    def _deviance(self, batch: Batch, peak: Array, state: Array, cost: Array, sigma: Array) -> Array:
        if not self._fit.is_rician:
            return criteria.gaussian_deviance(cost, batch.measurements)
        return rician.deviance(rician.magnitudes(self._backend, batch, peak), self._forward.predict(state), sigma)

    def _best_of(self, batch: Batch, peak: Array, starts: Iterable[Array]) -> Array:
        """The lowest end from any start, as `forward` describes it, with 2 for convergence at a constraint."""
        starts = iter(starts)
        first = next(starts)
        best = forward.unsolved(first)
        for start in itertools.chain([first], starts):
            if self._grid is not None:
                found = forward.unsolved(start) if self._solver else best
                self._forward.search(batch, peak, self._grid, start, found)
                start = found[:-2]
            if self._solver:
                self._solver.descend(batch, peak, start, best)
            elif self._grid is None:
                cost = self._forward.cost(batch, peak, start)
                best[:-1] = self._backend.xp.where(cost < best[-2], self._backend.xp.vstack([start, cost]), best[:-1])
        if self._solver:
            self._solver.enforce(batch, peak, best, first)
        return best

    def _at_bound(self, best: Array) -> Array:
        free = (row for row, name in enumerate(self._layout.names) if name not in self._fit.fixed)
        hits = ((best[row] <= self._bounds[row][0]) | (best[row] >= self._bounds[row][1]) for row in free)
        return reduce(self._backend.xp.logical_or, hits, best[-1] > 1)
