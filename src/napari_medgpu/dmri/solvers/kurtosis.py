"""Diffusion kurtosis (Jensen et al. 2005), by the tensor's weighted least squares with 15 more unknowns.

log S = log s0 - b D(g) + b^2 V(g) / 6, where V is a quartic form and the kurtosis along g is V(g) / D(g)^2. It is array
code in float64, since the normal equations of 22 unknowns are too ill-conditioned for float32.
By default the fit goes on to least squares of the signal above its noise floor, and penalises a negative kurtosis.
"""

import copy
import itertools
import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from napari_medgpu.compute import Array, Backend, array_module
from napari_medgpu.core import harmonics
from napari_medgpu.dmri.scan.noise import LEAST_WATER, Noise
from napari_medgpu.dmri.scan.protocol import Protocol
from napari_medgpu.dmri.solvers import criteria, rician, tensor
from napari_medgpu.dmri.solvers.batches import Batch, peaks
from napari_medgpu.dmri.solvers.estimator import Estimate, Estimator, Quantity, Status
from napari_medgpu.dmri.solvers.log_linear import LogLinear
from napari_medgpu.errors import MedGPUError

LEAST, MOST = -3 / 7, 10.0
"""Kurtosis is held between that of water in spheres, and a value far above any tissue's."""

HIGHEST_B = 3000.0
"""s/mm^2. Beyond it, the expansion in b no longer follows the signal of living tissue."""
ENOUGH_VOLUMES = 40
"""Weighted ones, about twice the unknowns."""
TOP_SHELL = 0.9
"""Of the highest b-value."""

_QUARTICS = list(itertools.combinations_with_replacement(range(3), 4))
_PAIRS = ((0, 1), (0, 2), (1, 2))
_UNKNOWNS = 7 + len(_QUARTICS)
_WORST_CONDITION = 1000
_CONSTRAINED_AXES = 45
_LIKELIEST = (0.95, 1, 1.05)  # times the sigma that the scatter gives
_LEAST_EIGENVALUE = 1e-4  # um^2/ms; below it the mean of V / D^2 is meaningless
_LOG_NODES = range(-9, 21)  # the trapezoid rule in log t is within 1e-5 for eigenvalues from that to 10

_KURTOSES = ("mk", "ak", "rk", "mkt")
_QUANTITIES = (
    Quantity("mk", "scalar", "Mean kurtosis: the mean over all directions"),
    Quantity("ak", "scalar", "Axial kurtosis: along the tensor's main axis"),
    Quantity("rk", "scalar", "Radial kurtosis: the mean over the directions across that axis"),
    Quantity("mkt", "scalar", "The mean of the kurtosis tensor, which noise disturbs less than mk"),
    *tensor.QUANTITIES,
)


def _design_of(protocol: Protocol) -> np.ndarray:
    b = protocol.b[:, None]
    return np.column_stack([-b * protocol.quadratic_terms, np.ones(len(b)), b**2 / 6 * _quartics(protocol.vectors)])


def _quartics(vectors: np.ndarray) -> np.ndarray:
    return np.asarray(vectors[:, _QUARTICS].prod(axis=2))


def model_of(backend: Backend, protocol: Protocol) -> LogLinear:
    """What V adds to the log signal at two thirds of the highest b-value is held at 0 or more, along any axis."""
    added = (2 / 3 * protocol.b.max()) ** 2 / 6 * _quartics(harmonics.axes(_CONSTRAINED_AXES))
    return LogLinear(backend, _design_of(protocol), np.pad(added, ((0, 0), (7, 0))))


def is_determined_by(protocol: Protocol) -> bool:
    design = _design_of(protocol)
    lengths = np.maximum(np.linalg.norm(design, axis=0), 1e-30)
    rank = np.linalg.matrix_rank(design / lengths, rtol=1 / _WORST_CONDITION)
    return bool(rank == _UNKNOWNS and not protocol.is_single_shell)


def weakest_signals(protocol: Protocol, model: LogLinear, solutions: Array) -> Array:
    """The mean of each voxel's fitted signals in the highest shell."""
    is_top = protocol.b >= TOP_SHELL * protocol.b.max()
    return model.predict(solutions) @ array_module(solutions).asarray(is_top / is_top.sum())


class Reach(NamedTuple):
    """What a scan's noise lets it determine."""

    least_signal: float = 0
    """In the highest shell, for a voxel to have a kurtosis."""
    has_axial_and_radial: bool = True


class Kurtosis(Estimator):
    uncertain = (*_KURTOSES, *tensor.Tensor.uncertain)

    def __init__(
        self,
        protocol: Protocol,
        name: str,
        predicted: Protocol | None,
        noise: Noise | None,
        sigmas: np.ndarray | None,
        reach: Reach,
    ) -> None:
        """`predicted` has the volumes whose signal is wanted, if any is. `sigmas` is one, or one for each voxel.

        Without `noise`, the fit ends with the weighted least squares.
        """
        if not is_determined_by(protocol):
            raise MedGPUError(
                f"The volumes of {name} cannot determine kurtosis, which needs two shells, a reference or a third, and "
                "15 well-spread directions. Fit the tensor to this scan instead."
            )
        self._protocol = protocol
        self._reach = reach
        self._wanted = _design_of(predicted) if predicted else None
        self._is_rician = noise is not None and noise.likelihood == "rician"
        floor_sigma = noise and noise.floor_sigma
        self._floors: np.ndarray | None = None
        if noise and not self._is_rician:
            self._floors = sigmas if floor_sigma and sigmas is not None else np.full(1, floor_sigma or 0)
        frames = len(predicted.b) if predicted else 0
        self.quantities = [*_QUANTITIES, *([criteria.predicted(frames)] if frames else [])]
        rows = 14 * (len(protocol.b) + _CONSTRAINED_AXES) if noise else 9 * len(protocol.b)
        self.working_bytes = 8 * (4 * _UNKNOWNS**2 + rows + 3 * frames)
        self.statuses = {
            Status.CONVERGED: "fitted",
            Status.AT_BOUND: "a kurtosis was held at -3/7 or 10, or set to 0 for want of positive eigenvalues",
        }
        self.settings = {
            "model": "kurtosis",
            "method": "weighted least squares"
            + ", then least squares with a penalty on negative kurtosis" * bool(noise),
            "noise": noise.likelihood if noise else "gaussian",
            **({"floor_sigma": floor_sigma} if floor_sigma else {}),
        }

    def of_voxels(self, share: slice) -> "Kurtosis":
        own = copy.copy(self)
        if self._floors is not None and len(self._floors) > 1:
            own._floors = self._floors[share]
        return own

    def build(self, is_gpu: bool) -> None:
        """There is nothing to compile."""

    def on(self, backend: Backend) -> Callable[[Batch], Estimate]:
        wanted = None if self._wanted is None else backend.upload(self._wanted)
        return partial(self._estimate, backend, model_of(backend, self._protocol), wanted)

    def _estimate(self, backend: Backend, model: LogLinear, wanted: Array | None, batch: Batch) -> Estimate:
        xp = backend.xp
        peak = peaks(backend, batch)
        scale = xp.where(peak > 0, peak, np.float32(1))
        signals = xp.where(peak[:, None] > 0, batch.signals.T if backend.is_gpu else batch.signals, np.float32(1))
        signals = signals.astype(np.float64) / scale[:, None]
        fit = model.weighted(signals)
        deviance = None
        if self._is_rician:
            fit = model.refined(signals, fit, None)
            deviance_at = partial(rician.deviance, xp.maximum(signals, 0).T, model.predict(fit.solution).T)
            likely = fit.sigma * math.sqrt(model.freedom / batch.measurements)
            deviance = xp.stack([deviance_at(factor * likely) for factor in _LIKELIEST]).min(axis=0)
        elif self._floors is not None:
            floors = self._floors[batch.part] if len(self._floors) > 1 else self._floors
            fit = model.refined(signals, fit, backend.upload(floors.astype(np.float64)) / scale)

        solution = xp.ascontiguousarray(fit.solution.T)
        maps, is_sound, undetermined = maps_of(solution)
        if self._reach.least_signal:
            is_on_floor = weakest_signals(self._protocol, model, fit.solution) * peak < self._reach.least_signal
            undetermined |= {quantity: undetermined[quantity] | is_on_floor for quantity in _KURTOSES}
        if not self._reach.has_axial_and_radial:
            for quantity in "ak", "rk":
                maps[quantity] = xp.zeros_like(maps[quantity])
                undetermined[quantity] = xp.ones_like(is_sound)
        s0 = xp.exp(xp.minimum(solution[6], tensor.HIGHEST_LOG)) * peak
        maps["s0"] = xp.minimum(s0, float(np.finfo(np.float32).max))
        maps |= criteria.maps(fit.cost, peak, batch.measurements, _UNKNOWNS, deviance)
        if wanted is not None:
            maps["predicted"] = xp.exp(xp.minimum(wanted @ solution, tensor.HIGHEST_LOG)) * peak
        status = xp.where(is_sound, int(Status.CONVERGED), int(Status.AT_BOUND))
        return Estimate({name: value.astype(np.float32) for name, value in maps.items()}, status, peak, undetermined)


def maps_of(solution: Array) -> tuple[dict[str, Array], Array, dict[str, Array]]:
    """The maps, whether no kurtosis was held at a limit, and where each map is undetermined."""
    xp = array_module(solution)
    values, axes = _eigensystem(solution[:6])
    maps = _kurtoses(xp.maximum(values, _LEAST_EIGENVALUE), axes, solution[7:])
    is_sound = is_positive = values[2] > _LEAST_EIGENVALUE
    diffusivities = tensor.diffusivity_maps(values)
    is_fluid = diffusivities["md"] > LEAST_WATER  # its signal lies on the floor, which passes for kurtosis
    undetermined = {}
    for name, value in maps.items():
        is_within = (value > LEAST) & (value < MOST)
        is_sound = is_sound & is_within
        is_defined = is_positive if name in ("mk", "rk") else values[0] > _LEAST_EIGENVALUE
        maps[name] = xp.where(is_defined, xp.clip(value, LEAST, MOST), 0)
        undetermined[name] = ~(is_defined & is_within) | is_fluid
    maps |= diffusivities | {"direction": axes[0], "direction2": axes[1]}
    return maps, is_sound, undetermined | tensor.undetermined(maps)


def _eigensystem(elements: Array) -> tuple[Array, Array]:
    """Of xx, xy, yy, xz, yz and zz, by Jacobi's method: eigenvalues, largest first, and (3, xyz, voxels) axes."""
    xp = array_module(elements)
    matrix = xp.stack([elements[index] for index in (0, 1, 3, 1, 2, 4, 3, 4, 5)]).reshape(3, 3, -1)
    axes = xp.eye(3)[:, :, None] * xp.ones(elements.shape[1])
    for p, q in _PAIRS * tensor.SWEEPS:
        gap = matrix[p, p] - matrix[q, q]
        angle = xp.arctan2(2 * matrix[p, q] * xp.copysign(1.0, gap), abs(gap)) / 2
        cosine = xp.cos(angle)
        sine = xp.sin(angle)
        for rows in (matrix, matrix.swapaxes(0, 1), axes):
            rows[p], rows[q] = cosine * rows[p] + sine * rows[q], cosine * rows[q] - sine * rows[p]
    values = xp.stack([matrix[i, i] for i in range(3)])
    for p, q in _PAIRS:
        is_swapped = values[p] < values[q]
        for rows in (values, axes):
            rows[p], rows[q] = xp.where(is_swapped, rows[q], rows[p]), xp.where(is_swapped, rows[p], rows[q])
    return values, axes


def _kurtoses(values: Array, axes: Array, coefficients: Array) -> dict[str, Array]:
    """In the tensor's own axes, only V's terms in n_i^4 and n_i^2 n_j^2 outlast a mean."""
    xp = array_module(values)

    n = xp.stack([*axes, *(axes[i] + sign * axes[j] for sign in (1, -1) for i, j in _PAIRS)], axis=1)
    forms: Array = sum(coefficients[row] * n[i] * n[j] * n[k] * n[m] for row, (i, j, k, m) in enumerate(_QUARTICS))
    pure, sums, differences = forms.reshape(3, 3, -1)
    mixed = {(i, j): (sums[row] + differences[row]) / 2 - pure[i] - pure[j] for row, (i, j) in enumerate(_PAIRS)}

    def gaussian_mean(variances: Array) -> Array:
        fourths = sum(3 * pure[i] * variances[i] ** 2 for i in range(3))
        return fourths + sum(mixed[i, j] * variances[i] * variances[j] for i, j in _PAIRS)

    # V / D^2 does not depend on length, so its mean over the sphere is its mean over a Gaussian. With 1 / D^2 as the
    # integral of t exp(-t D), that is an integral over t of moments of narrower Gaussians.
    t = xp.asarray(np.exp(_LOG_NODES))[:, None]
    variances = 1 / (1 + 2 * t * values[:, None])
    mean = (t * t * xp.sqrt(variances[0] * variances[1] * variances[2]) * gaussian_mean(variances)).sum(axis=0)
    a = xp.sqrt(values[1])
    b = xp.sqrt(values[2])
    across = pure[1] * (2 * a + b) / a**3 + pure[2] * (2 * b + a) / b**3 + mixed[1, 2] / (a * b)
    return {
        "mk": mean,
        "ak": pure[0] / values[0] ** 2,
        "rk": across / (2 * (a + b) ** 2),
        "mkt": gaussian_mean([1, 1, 1]) / 15 / ((values[0] + values[1] + values[2]) / 3) ** 2,
    }
