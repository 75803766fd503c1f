"""Fitting a generated model: from its starts, by grid search, least squares and sampling, to its maps."""

import copy
from collections.abc import Callable, Iterable, Mapping
from dataclasses import asdict, dataclass, replace
from functools import partial, reduce
from typing import Any

import numpy as np

from napari_medgpu.compute import Array, Backend
from napari_medgpu.core.result import Result
from napari_medgpu.dmri.catalogue import Entry
from napari_medgpu.dmri.measurements import Measurements
from napari_medgpu.dmri.nonlinear import coverage, determinacy, given, model_maps, posterior
from napari_medgpu.dmri.scan.noise import Noise
from napari_medgpu.dmri.scan.protocol import Protocol
from napari_medgpu.dmri.solvers import criteria, forward, levenberg, mcmc, rician, states, tensor
from napari_medgpu.dmri.solvers.batches import Batch, peaks
from napari_medgpu.dmri.solvers.estimator import Estimate, Estimator, Status
from napari_medgpu.dmri.solvers.problem import Problem, cpu_kernels
from napari_medgpu.errors import MedGPUError

_SIGNALS_PER_FIT = 200  # a least-squares fit takes about as long as computing this many
_FITS_PER_RICIAN = 2
_HELD = 1e6  # the precision of a parameter that is as good as fixed
_OF_THE_TISSUE = ("ndi", "odi", "odi_p", "odi_s", "fanning", "direction", "fan_direction")


@dataclass(frozen=True)
class Request:
    """The options of `fit` that only generated models have."""

    constants: Mapping[str, Any]
    fixed: Mapping[str, Any]
    bounds: Mapping[str, Any]
    start: Mapping[str, Any]
    priors: Mapping[str, Any]
    search: tuple[str, ...]
    chain: mcmc.Chain | None
    keep: tuple[str, ...]
    has_sigma: bool
    """Whether the noise level is a map even without a sampler. It is, unless Gaussian noise was asked for."""
    force: bool


class ModelFit(Estimator):
    def __init__(
        self,
        entry: Entry,
        request: Request,
        voxels: given.Voxels,
        measurements: Measurements,
        protocol: Protocol | None,
        noise: Noise,
    ) -> None:
        layout = given.narrowed(entry.code.layout, request.bounds)
        chain = request.chain
        volume = voxels.volume
        code = replace(entry.code, layout=layout)
        self.entry = replace(entry, code=code)
        self.request = request
        self.protocol = protocol
        self.own_code = entry.code
        """With the model's own bounds."""
        self.noise = noise
        self.is_rician = noise.likelihood == "rician"
        self.refines = "lm" in request.search and (self.is_rician or bool(noise.floor_sigma))
        self.whole_table = code.tabulate(
            given.measurement_values(layout, volume, measurements.table, request.constants)
        )
        self.table = self.whole_table[:, measurements.used]
        count = len(measurements.used)
        self.fixed = voxels.fixed(layout, request.fixed, request.constants)
        self.given = voxels.starts(layout, request.start) | self.fixed
        self.priors = given.priors_of(layout, request.priors)
        self.grid = forward.grid_of(layout, self.given) if "grid" in request.search else None
        if request.search == ("grid",) and self.grid is None:
            raise MedGPUError(f"No free parameter of {layout.name} has a grid. Give one grid=, or search with 'lm'.")
        slopes = determinacy.check(code, self.table, self.fixed, volume.name)
        level = measurements.survey.relative_sigma
        self.lost = [] if request.force or level is None else self._lost(slopes, level, volume.name)
        """The parameters that the protocol determines in no voxel."""
        self.unknowns = sum(name not in self.fixed for name in layout.freedoms)
        if chain and not self.unknowns + 2 <= count <= mcmc.MOST_MEASUREMENTS:
            raise MedGPUError(
                f"{volume.name} has {count} volumes, but sampling {layout.name} and the noise needs from "
                f"{self.unknowns + 2} to {mcmc.MOST_MEASUREMENTS}. Fit it without the sampler."
            )
        self.places = voxels.places.astype(np.uint32) if chain else None
        self.uncertain = coverage.names_of(layout, self.fixed)

        samples = chain.samples if chain else 0
        listed = model_maps.quantities(
            entry.code.layout, self.fixed, samples, request.keep, volume.n_frames, has_sigma=request.has_sigma
        )
        self.quantities = sorted(listed, key=lambda item: item.name != entry.shown)
        self.statuses = self._statuses()
        self.settings = self._settings()
        self.warnings = list(entry.warnings)
        if self.lost:
            self.warnings.append(
                f"These shells cannot determine {', '.join(self.lost)} while {entry.spare} is free. Their maps, and "
                f"those derived from them, cover no voxel and must not be used. Hold {entry.spare} with fixed= "
                "(--fix), or use a scan with a further shell."
            )
        if gaps := [name for name, values in self.fixed.items() if np.isnan(values).any()]:
            self.warnings.append(
                f"Voxels where the map of {' or '.join(gaps)} is NaN or out of bounds were not fitted."
            )
        frames = sum(item.frames for item in self.quantities)
        self.working_bytes = 20 * (layout.stored + frames) + (0 if layout.axes else 8 * volume.n_frames)
        self.working_bytes += samples * (
            8 * (layout.stored + len(layout.derived)) + 64 + 4 * _steps(entry)
        ) + 512 * bool(chain)
        self.working_bytes += rician.BYTES_PER_VALUE * count * (self.is_rician or self.refines)
        signals = (chain.sweeps * self.unknowns if chain else 0) + (0 if self.grid is None else len(self.grid))
        self.effort = 1 + signals / _SIGNALS_PER_FIT + _FITS_PER_RICIAN * self.refines

    def _lost(self, slopes: np.ndarray, relative_sigma: float, scan: str) -> list[str]:
        """Refuse a protocol that loses an essential parameter, unless it does so only for the spare one."""
        layout = self.own_code.layout
        essential = self.entry.essential
        spare = self.entry.spare
        lost_with = partial(determinacy.lost_in_noise, layout, slopes, self.fixed, relative_sigma=relative_sigma)
        lost = lost_with(self._assumed())
        if not (needed := {name: sd for name, sd in lost.items() if essential is None or name in essential}):
            return []
        if spare and not needed.keys() & lost_with(self._assumed() | {spare: _HELD}).keys():
            return list(lost)
        spreads = ", ".join(f"{name} (SD {sd:.2g})" for name, sd in needed.items())
        raise MedGPUError(
            f"At its SNR of {1 / relative_sigma:.0f}, the {slopes.shape[1]} volumes of {scan} cannot determine "
            f"{spreads} in {layout.name}: other values give all but the same signals. Hold some with fixed=, use a "
            "scan with more shells or more volumes in each or, to fit all the same, give force=True (--force)."
        )

    def _assumed(self) -> dict[str, float]:
        """The precision that narrowed bounds and a sampler's priors give each parameter, in a state's units."""
        assumed = {}
        for item, prior in zip(self.entry.code.layout.parameters, self.priors, strict=True):
            assumed[item.name] = 12 * (item.size / (item.upper - item.lower)) ** 2 * (item.name in self.request.bounds)
            if self.request.chain:  # of a Gaussian, or of a gamma distribution
                assumed[item.name] += 2 * prior.quadratic + (prior.linear and prior.linear**2 / (1 - prior.logarithmic))
        return assumed

    def _statuses(self) -> dict[Status, str]:
        statuses = {
            Status.CONVERGED: "converged",
            Status.AT_BOUND: "converged at a bound or a constraint",
            Status.NOT_CONVERGED: "stopped at the step limit, or outside a constraint",
        }
        if self.request.chain:
            statuses = {Status.CONVERGED: "sampled", Status.NOT_CONVERGED: "the mean breaks a constraint"}
        if (level := self.entry.free_water) is not None:
            statuses[Status.FREE_WATER] = f"free water (fiso of {level} or more: the tissue's maps are undetermined)"
        return statuses

    def _settings(self) -> dict[str, Any]:
        request = self.request
        used = {
            "grid search": self.grid is not None,
            "Levenberg-Marquardt least squares": "lm" in request.search,
            "expectation-maximisation": self.refines and self.is_rician,
            "MCMC": request.chain,
        }
        options = {name: given.described(getattr(request, name)) for name in ("constants", "fixed", "bounds", "priors")}
        is_result = isinstance(request.start, Result)
        options["start"] = given.described({k: v for k, v in request.start.items() if k in self.given or not is_result})
        return {
            "model": self.entry.code.layout.name,
            "method": ", then ".join(name for name, is_used in used.items() if is_used),
            "noise": self.noise.likelihood,
            **({"floor_sigma": self.noise.floor_sigma} if self.noise.floor_sigma else {}),
            **self.entry.settings,
            **{name: values for name, values in options.items() if values},
            **(asdict(request.chain) if request.chain else {}),
        }

    def of_voxels(self, share: slice) -> "ModelFit":
        own = copy.copy(self)
        own.given = {name: values[:, share] if values.shape[1] > 1 else values for name, values in self.given.items()}
        own.fixed = {name: own.given[name] for name in self.fixed}
        own.places = None if self.places is None else self.places[share]
        # These may hold whole images, and have all been taken into the tables.
        own.request = replace(self.request, constants={}, fixed={}, bounds={}, start={}, priors={})
        return own

    def build(self, is_gpu: bool) -> None:
        if is_gpu:
            return
        code = self.entry.code
        chain = self.request.chain
        if code.layout.axes:
            tensor.compile_for_cpu()
        cpu_kernels(code, "forward")
        if "lm" in self.request.search:
            cpu_kernels(code, "levenberg")
        if chain:
            cpu_kernels(code, "mcmc", RICIAN=self.is_rician)

    def on(self, backend: Backend) -> Callable[[Batch], Estimate]:
        return _Job(self, backend)


def _steps(entry: Entry) -> int:
    """How many arrays computing the derived maps holds at once."""
    return entry.code.arrays.rpartition("def derive")[2].count("\n")


class _Job:
    """A `ModelFit` on one device."""

    def __init__(self, fit: ModelFit, backend: Backend) -> None:
        self._fit = fit
        self._backend = backend
        self._code = fit.entry.code
        self._layout = fit.entry.code.layout
        problem = Problem(backend, self._code, fit.table, fit.fixed)
        chain = fit.request.chain
        self._tensors = tensor.TensorSolver(backend, fit.protocol) if fit.protocol and self._layout.axes else None
        self._solver = levenberg.Solver(problem, refines=fit.refines) if "lm" in fit.request.search else None
        self._sampler = mcmc.Sampler(problem, chain, fit.priors, fit.is_rician) if chain else None
        self._grid = None if fit.grid is None else backend.upload(fit.grid)
        self._bounds = problem.bounds.astype(np.float32).T.tolist()
        self._forward = forward.Forward(problem)
        if "predicted" in fit.request.keep:
            self._whole = forward.Forward(Problem(backend, self._code, fit.whole_table, fit.fixed))

    def __call__(self, batch: Batch) -> Estimate:
        fit = self._fit
        backend = self._backend
        layout = self._layout
        xp = self._backend.xp
        tensors = self._tensors(batch) if self._tensors else None
        peak = tensors.peak if tensors else peaks(backend, batch)
        known = {
            name: backend.upload(values[:, batch.part] if values.shape[1] > 1 else values)
            for name, values in fit.given.items()
        }
        for name in fit.fixed:
            peak = xp.where(xp.isfinite(known[name]).all(axis=0), peak, -abs(peak))

        best = self._best_of(batch, peak, states.starts(backend, layout, peak, tensors, known))
        state = best[:-2]
        cost = best[-2]
        sigma = None
        adjusted = batch
        if fit.refines and self._solver:
            adjusted, sigma = rician.refine(self._solver, batch, peak, best, fit.noise.floor_sigma)
            batch = batch if fit.is_rician else adjusted
            cost = xp.where(xp.isfinite(cost), self._forward.cost(batch, peak, state), cost)
        if sigma is None or not fit.is_rician:
            sigma = xp.sqrt(cost / np.float32(batch.measurements))
        deviance = self._deviance(batch, peak, state, cost, sigma)
        states.rank(layout, fit.fixed, state[None])
        if self._sampler:
            assert fit.places is not None
            samples = self._sampler(batch, peak, backend.upload(fit.places[batch.part]), state, cost)
            states.rank(layout, fit.fixed, samples)
            maps = model_maps.summaries_of(self._code, samples, peak)
            state = posterior.mean(samples[:, :-1])
            for name in layout.axis_names:
                state[layout.rows(name)] = maps[name]
            states.square_pairs(layout, state)
            maps |= {name: state[layout.rows(name)] for name in layout.axis_names}
            cost = self._forward.cost(batch, peak, state)
            deviance = xp.fmin(deviance, self._deviance(batch, peak, state, cost, maps["sigma"] / peak))
            deviance = xp.where(xp.isfinite(maps["sigma"]), deviance, np.float32(np.inf))
            status = xp.full(batch.voxels, int(Status.CONVERGED))
        else:
            maps = model_maps.values_of(self._code, state, peak) | {"sigma": sigma * peak}
            status = xp.where(self._at_bound(best), int(Status.AT_BOUND), int(Status.CONVERGED))
            status = xp.where(best[-1] > 0, status, int(Status.NOT_CONVERGED))
        for limit in self._code.on_arrays.limits(xp, state):
            status = xp.where(limit >= 0, status, int(Status.NOT_CONVERGED))

        def cost_of(moved: Array, is_wanted: Array) -> Array:
            return self._forward.cost(adjusted, xp.where(is_wanted, peak, np.float32(-1)), moved)

        sigma = maps["sigma"] / peak
        undetermined = coverage.undetermined(
            fit.own_code, fit.fixed, fit.lost, state, sigma, batch.measurements, cost_of
        )
        if fit.entry.free_water is not None:
            is_water = maps["fiso"] >= fit.entry.free_water
            status = xp.where(is_water, int(Status.FREE_WATER), status)
            is_water |= coverage.lacks_tissue(maps["fiso"], state[0] / sigma, batch.measurements)
            undetermined |= {name: undetermined[name] | is_water for name in _OF_THE_TISSUE if name in undetermined}

        maps |= criteria.maps(cost, peak, batch.measurements, fit.unknowns, deviance)
        if "predicted" in fit.request.keep:
            maps["predicted"] = self._whole.predict(state) * peak
        return Estimate(maps, status, xp.where(xp.isfinite(cost + deviance), peak, -abs(peak)), undetermined)

    def _deviance(self, batch: Batch, peak: Array, state: Array, cost: Array, sigma: Array) -> Array:
        if not self._fit.is_rician:
            return criteria.gaussian_deviance(cost, batch.measurements)
        return rician.deviance(rician.magnitudes(self._backend, batch, peak), self._forward.predict(state), sigma)

    def _best_of(self, batch: Batch, peak: Array, starts: Iterable[Array]) -> Array:
        """The lowest end from any start, as `forward` describes it, with 2 for convergence at a constraint."""
        best = None
        for start in starts:
            best = forward.unsolved(start) if best is None else best
            if self._grid is not None:
                found = forward.unsolved(start) if self._solver else best
                self._forward.search(batch, peak, self._grid, start, found)
                start = found[:-2]
            if self._solver:
                self._solver.descend(batch, peak, start, best)
            elif self._grid is None:
                cost = self._forward.cost(batch, peak, start)
                best[:-1] = self._backend.xp.where(cost < best[-2], self._backend.xp.vstack([start, cost]), best[:-1])
        assert best is not None
        if self._solver:
            self._solver.enforce(batch, peak, best)
        return best

    def _at_bound(self, best: Array) -> Array:
        free = (row for row, name in enumerate(self._layout.names) if name not in self._fit.fixed)
        hits = ((best[row] <= self._bounds[row][0]) | (best[row] >= self._bounds[row][1]) for row in free)
        return reduce(self._backend.xp.logical_or, hits, best[-1] > 1)
