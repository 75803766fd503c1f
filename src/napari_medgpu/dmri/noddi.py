"""NODDI: its constants, its starting points and its maps. The equations are in noddi_model.py."""

import math
from collections.abc import Callable, Iterator
from typing import Any, ClassVar

import numpy as np

from napari_medgpu.compute import Array, Backend
from napari_medgpu.dmri import levenberg, tensor
from napari_medgpu.dmri.batches import Batch
from napari_medgpu.dmri.estimator import Estimate, Estimator, Quantity, Status
from napari_medgpu.dmri.model_code import ModelCode, code_for
from napari_medgpu.dmri.protocol import UNIT, Protocol
from napari_medgpu.errors import MedGPUError

PARALLEL, ISOTROPIC = 1.7e-3, 3.0e-3
"""The fixed diffusivities of the living brain, along neurites and in free water, in mm^2/s."""
HIGHEST_KAPPA = 64.0
FREE_WATER = 0.95
"""From this fiso on, too little signal comes from tissue to describe it."""

ORDERS = {3300: 16, 6600: 20, 11000: 24, 22000: 32}
"""For each highest b-value, the order at which the series is within 2e-5. Round b-values have room to jitter."""

STARTS = (
    {"fiso": 0.4, "ndi": 0.15, "spread": 0.05},
    {"fiso": 0.05, "ndi": 0.9, "spread": 0.3},
    {"fiso": 0.8, "ndi": 0.9, "spread": 0.05},
)
"""A start along each of the tensor's eigenvectors; the lowest end is kept. A single fit can stick where the signal no
longer depends on the other unknowns: at fiso = 1, which unlike fractions avoid, and at kappa = 0, where the slope
leads inward along at least one of any three perpendicular axes."""


def code_at(order: int) -> ModelCode:
    constants = {"parallel": PARALLEL / UNIT, "isotropic": ISOTROPIC / UNIT, "highest_kappa": HIGHEST_KAPPA}
    return code_for("noddi_model", order=order, **constants)


class Noddi(Estimator):
    quantities = (
        Quantity("ndi", "fraction", "Neurite density index: the neurites' share of the tissue, free water left out"),
        Quantity("odi", "fraction", "Orientation dispersion index: (2/pi) atan(1/kappa) of the Watson distribution"),
        Quantity("fiso", "fraction", "Free water's share of the unweighted signal"),
        Quantity("neurite_fraction", "fraction", "The neurites' share of the whole voxel: ndi times (1 - fiso)"),
        tensor.S0,
        Quantity("residual", "scalar", "The root mean square of measured minus fitted signal, in the scan's units"),
    )
    direction = "The mean axis of the neurites"
    direction_weight = "neurite_fraction"
    statuses: ClassVar[dict[Status, str]] = {
        Status.CONVERGED: "converged",
        Status.AT_BOUND: "converged at a bound (most often fiso = 0)",
        Status.NOT_CONVERGED: "stopped at the step limit",
        Status.FREE_WATER: f"free water (fiso of {FREE_WATER} or more: ndi, odi and direction are undetermined)",
    }
    settings: ClassVar[dict[str, Any]] = {
        "method": "Levenberg-Marquardt least squares",
        "parallel_diffusivity": PARALLEL,
        "isotropic_diffusivity": ISOTROPIC,
        "highest_kappa": HIGHEST_KAPPA,
    }

    def __init__(self, protocol: Protocol, name: str) -> None:
        super().__init__(protocol, name)
        highest = protocol.b.max() / UNIT
        if protocol.is_single_shell:
            raise MedGPUError(
                f"{name} has a single shell (b = {highest:g}), which cannot tell neurite density from free water. "
                "NODDI needs two or more, such as b = 1000 and 2000; fit the tensor to this scan instead."
            )
        if highest > max(ORDERS):
            raise MedGPUError(
                f"{name} has b-values up to {highest:g}, but NODDI's in-vivo model is computed only up to "
                f"{max(ORDERS)} s/mm^2. Leave the higher shells out."
            )
        self._order = next(order for limit, order in ORDERS.items() if highest <= limit)

    def build(self, is_gpu: bool) -> None:
        code = code_at(self._order)
        if not is_gpu:
            tensor.compile_for_cpu()
            levenberg.compile_for_cpu(code)

    def on(self, backend: Backend) -> Callable[[Batch], Estimate]:
        code, xp = code_at(self._order), backend.xp
        tensors_of = tensor.TensorSolver(backend, self.protocol)
        solver = levenberg.Solver(backend, code, self.protocol)

        def starts(tensors: tensor.Tensors) -> Iterator[Array]:
            s0 = xp.clip(tensors.s0, 0.1, 2)
            for eigenvector, values in enumerate(STARTS):
                start = backend.empty((len(code.names) + 3, len(s0)))
                for row, name in enumerate(code.names):
                    start[row] = s0 if name == "s0" else values[name]
                start[len(code.names) :] = tensors.eigenvectors[eigenvector]
                yield start

        def estimate(batch: Batch) -> Estimate:
            tensors = tensors_of(batch)
            best = solver.best_of(batch, tensors.peak, starts(tensors))
            s0, fiso, ndi, spread = (best.parameters[name] for name in ("s0", "fiso", "ndi", "spread"))
            scalars = {
                "ndi": ndi,
                "odi": xp.minimum(xp.arctan2(spread, 1 - spread) * (2 / math.pi), 1),
                "fiso": fiso,
                "neurite_fraction": ndi * (1 - fiso),
                "s0": s0 * tensors.peak,
                "residual": xp.sqrt(best.cost / np.float32(batch.measurements)) * tensors.peak,
            }
            status = xp.where(best.at_bound, int(Status.AT_BOUND), int(Status.CONVERGED))
            status = xp.where(best.converged, status, int(Status.NOT_CONVERGED))
            status = xp.where(fiso >= FREE_WATER, int(Status.FREE_WATER), status)
            return Estimate(scalars, best.axes[0], status, tensors.peak)

        return estimate
