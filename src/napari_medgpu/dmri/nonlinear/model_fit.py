"""Fitting a generated model: from its starts, by grid search, least squares and sampling, to its maps."""

import copy
import math
from collections.abc import Callable
from dataclasses import asdict, replace
from functools import partial
from typing import Any

import numpy as np

from napari_medgpu.compute import Backend
from napari_medgpu.core.known import Known
from napari_medgpu.core.result import Result
from napari_medgpu.dmri.catalogue import Entry
from napari_medgpu.dmri.generation.code_cache import import_texts
from napari_medgpu.dmri.measurements import Measurements
from napari_medgpu.dmri.nonlinear import coverage, determinacy, given, model_maps
from napari_medgpu.dmri.nonlinear.job import Job
from napari_medgpu.dmri.nonlinear.request import Request
from napari_medgpu.dmri.scan.noise import Noise
from napari_medgpu.dmri.scan.protocol import Protocol
from napari_medgpu.dmri.scan.shell_means import BYTES_PER_VALUE, ShellMeans
from napari_medgpu.dmri.solvers import forward, mcmc, population, rician, tensor
from napari_medgpu.dmri.solvers.batches import Batch
from napari_medgpu.dmri.solvers.estimator import Estimate, Estimator, Status
from napari_medgpu.dmri.solvers.problem import cpu_source
from napari_medgpu.errors import MedGPUError

_SIGNALS_PER_FIT = 200  # a least-squares fit takes about as long as computing this many
_FITS_PER_RICIAN = 2
_HELD = 1e6  # the precision of a parameter that is as good as fixed


class ModelFit(Estimator):
    def __init__(
        self,
        entry: Entry,
        request: Request,
        voxels: given.Voxels,
        measurements: Measurements,
        protocol: Protocol | None,
        noise: Noise,
        sigmas: np.ndarray | None,
        mapped: np.ndarray | None,
    ) -> None:
        """`sigmas` has the noise level that the user gave: one, or one for each voxel. `mapped` is the scan's own."""
        layout = given.narrowed(entry.code.layout, request.bounds)
        chain = request.chain
        volume = voxels.volume
        code = replace(entry.code, layout=layout)
        self.entry = replace(entry, code=code)
        self.request = request
        self.warnings: list[str] = list(entry.warnings)
        self.protocol = protocol
        self.own_code = entry.code
        """With the model's own bounds."""
        self.noise = noise
        self.mapped = mapped
        self.is_rician = noise.likelihood == "rician"
        self.sigmas = _acquired_sigmas(sigmas, noise, volume.known)
        """The noise's level before any denoising, if that is known: one, or one for each voxel."""
        known = given.measurement_values(layout, volume, measurements.table, request.constants)
        self.whole_table = code.tabulate(known)
        self.table = self.whole_table[:, measurements.used]
        self.means = None
        if layout.data != "volumes":
            of_used = {name: values[measurements.used] for name, values in known.items()}
            self.means = ShellMeans(layout, measurements.gradients, of_used, volume.name, force=request.force)
            self.table = code.tabulate(self.means.known)
        self.refines = not self.means and "lm" in request.search and (self.is_rician or bool(noise.floor_sigma))
        count = self.table.shape[1]
        self.fixed = voxels.fixed(layout, request.fixed, request.constants)
        self.given = voxels.starts(layout, request.start) | self.fixed
        self.priors = given.priors_of(layout, request.priors)
        self.grid = forward.grid_of(layout, self.given) if "grid" in request.search else None
        if request.search == ("grid",) and self.grid is None:
            raise MedGPUError(f"No free parameter of {layout.name} has a grid. Give one grid=, or search with 'lm'.")
        rests_on_priors = entry.rests_on_priors and bool(chain)
        slopes = determinacy.check(code, self.table, self.fixed, volume.name, rests_on_priors=rests_on_priors)
        level = None if rests_on_priors else measurements.survey.relative_sigma
        self.lost = [] if request.force or level is None else self._lost(slopes, level, volume.name)
        """The parameters that the protocol determines in no voxel."""
        self.unknowns = sum(name not in self.fixed for name in layout.freedoms)
        if chain and self.means:
            self._check_population(volume.name)
        elif chain and not self.unknowns + 2 <= count <= mcmc.MOST_MEASUREMENTS:
            raise MedGPUError(
                f"{volume.name} has {count} volumes, but sampling {layout.name} and the noise needs from "
                f"{self.unknowns + 2} to {mcmc.MOST_MEASUREMENTS}. Fit it without the sampler."
            )
        self.places = voxels.places.astype(np.uint32) if chain else None
        self.uncertain = coverage.names_of(layout, self.fixed) + coverage.solution_names(layout, self.fixed) * bool(
            chain
        )

        samples = 0 if not chain else population.members_of(chain) if self.means else chain.samples
        listed = model_maps.quantities(
            entry.code.layout, self.fixed, samples, request.keep, volume.n_frames, has_sigma=request.has_sigma
        )
        self.quantities = sorted(listed, key=lambda item: item.name != entry.shown)
        self.statuses = self._statuses()
        self.settings = self._settings()
        if self.means and self.is_rician and not self.means.has_noise and mapped is None:
            self.warnings.append(
                "The shells have too few volumes to show the noise, so its floor is not allowed for. If the weakest "
                "signals are near it, give the noise's standard deviation in one acquired volume as sigma (--sigma)."
            )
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
        signals = chain.sweeps * self.unknowns if chain else 0
        if self.means:
            self.working_bytes += BYTES_PER_VALUE * len(measurements.used) + 8 * samples * layout.stored
            signals = population.USUAL_STAGES * population.sweeps_of(chain) * samples if chain else 0
        signals += 0 if self.grid is None else len(self.grid)
        self.effort = 1 + signals / _SIGNALS_PER_FIT + _FITS_PER_RICIAN * self.refines

    def _check_population(self, scan: str) -> None:
        layout = self.entry.code.layout
        assert self.means is not None
        for item in layout.parameters[1:]:
            if item.name not in self.fixed and math.isinf(item.upper - item.lower):
                raise MedGPUError(f"Sampling {layout.data} begins everywhere within the bounds. Give {item.name} two.")
        if not self.means.has_noise and self.sigmas is None and self.mapped is None:
            raise MedGPUError(
                f"The shells of {scan} have too few volumes to show its noise, which a posterior needs. Give the "
                "noise's standard deviation as sigma (--sigma)."
            )

    def _lost(self, slopes: np.ndarray, relative_sigma: float, scan: str) -> list[str]:
        """Refuse a protocol that loses an essential parameter, unless it does so only for the spare one."""
        layout = self.own_code.layout
        essential = self.entry.essential
        spare = self.entry.spare
        of_a_row = relative_sigma / math.sqrt(self.means.count if self.means else 1)
        lost_with = partial(determinacy.lost_in_noise, layout, slopes, self.fixed, relative_sigma=of_a_row)
        lost = lost_with(self._assumed())
        if not (needed := {name: sd for name, sd in lost.items() if essential is None or name in essential}):
            if lost and self.entry.warns_of_noise and not self.request.chain:
                self.warnings.append(
                    f"At its SNR of {1 / relative_sigma:.0f}, least squares leaves {', '.join(lost)} largely to the "
                    "noise in a single voxel. The posterior mean is far steadier: give sampler='mcmc' (--mcmc)."
                )
            return []
        if spare and not needed.keys() & lost_with(self._assumed() | {spare: _HELD}).keys():
            return list(lost)
        spreads = ", ".join(f"{name} (SD {sd:.2g})" for name, sd in needed.items())
        posterior = " Without a search, it gives its posterior." * self.entry.rests_on_priors
        raise MedGPUError(
            f"At its SNR of {1 / relative_sigma:.0f}, the {slopes.shape[1]} {layout.data} of {scan} cannot determine "
            f"{spreads} in {layout.name}: other values give all but the same signals. Hold some with fixed=, use a "
            "scan with more shells or more volumes in each or, to fit all the same, give force=True (--force)."
            + posterior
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
            "MCMC by a tempered population" if self.means else "MCMC": request.chain,
        }
        options = {name: given.described(getattr(request, name)) for name in ("constants", "fixed", "bounds", "priors")}
        is_result = isinstance(request.start, Result)
        options["start"] = given.described({k: v for k, v in request.start.items() if k in self.given or not is_result})
        return {
            "model": self.entry.code.layout.name,
            "method": ", then ".join(name for name, is_used in used.items() if is_used),
            "noise": self.noise.likelihood,
            **({"data": self.entry.code.layout.data} if self.means else {}),
            **({"floor_sigma": self.noise.floor_sigma} if self.noise.floor_sigma else {}),
            **self.entry.settings,
            **{name: values for name, values in options.items() if values},
            **({"sampler": "mcmc", **asdict(request.chain)} if request.chain else {}),
        }

    def of_voxels(self, share: slice) -> "ModelFit":
        own = copy.copy(self)
        own.given = {name: values[:, share] if values.shape[1] > 1 else values for name, values in self.given.items()}
        own.fixed = {name: own.given[name] for name in self.fixed}
        own.places = None if self.places is None else self.places[share]
        own.sigmas = self.sigmas[share] if self.sigmas is not None and len(self.sigmas) > 1 else self.sigmas
        # These may hold whole images, and have all been taken into the tables.
        own.request = replace(self.request, constants={}, fixed={}, bounds={}, start={}, priors={})
        return own

    def build(self, is_gpu: bool) -> None:
        if is_gpu:
            return
        code = self.entry.code
        chain = self.request.chain
        sources = [cpu_source(code, "forward")]  # from the quickest to compile to the slowest
        if code.layout.axes:
            sources.append(tensor.cpu_source())
        if chain and self.means:
            sources.append(cpu_source(code, "population"))
        elif chain:
            sources.append(cpu_source(code, "mcmc", RICIAN=self.is_rician))
        if "lm" in self.request.search:
            sources.append(cpu_source(code, "levenberg"))
        import_texts(sources)

    def on(self, backend: Backend) -> Callable[[Batch], Estimate]:
        return Job(self, backend)


def _acquired_sigmas(sigmas: np.ndarray | None, noise: Noise, known: Known) -> np.ndarray | None:
    if sigmas is not None:
        return sigmas
    level = noise.floor_sigma or next((step.details.get("sigma") for step in known.steps("denoised")), None)
    return np.full(1, level, np.float32) if level else None


def _steps(entry: Entry) -> int:
    """How many arrays computing the derived maps holds at once."""
    return entry.code.arrays.rpartition("def derive")[2].count("\n")
