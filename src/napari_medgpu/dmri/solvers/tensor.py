"""The diffusion tensor, by weighted least squares.

The log signal is fitted twice: without weights, and then weighted by the square of the signal that the first fit
predicts (Veraart et al. 2013, doi:10.1016/j.neuroimage.2013.05.028). A value of 0 or less has no logarithm, and is
raised to its voxel's smallest positive one, a rule that does not depend on the scale of the intensities.
"""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from napari_medgpu import compute
from napari_medgpu.compute import Array, Backend
from napari_medgpu.dmri.generation import code_cache
from napari_medgpu.dmri.scan.protocol import UNIT, Protocol
from napari_medgpu.dmri.solvers import criteria
from napari_medgpu.dmri.solvers.batches import Batch, whole_vectors
from napari_medgpu.dmri.solvers.estimator import Estimate, Estimator, Quantity, Status

SOURCE = Path(__file__).with_suffix(".cu")
HIGHEST_LOG = 10  # of a signal over its peak; extrapolating noise can give anything, and this keeps it finite
SWEEPS = 5  # Jacobi's method converges quadratically, and reaches float32's limit in 4
DEFINES = {"ROWS": 15, "SWEEPS": SWEEPS, "HIGHEST_LOG": HIGHEST_LOG}
BLOCK = 128
HIGHEST_B = 1500.0
"""s/mm^2. Beyond it, the signal of living tissue is far from one exponential."""
_LEAST_FA = 1e-3
QUANTITIES = (
    Quantity("fa", "fraction", "Fractional anisotropy"),
    Quantity("md", "scalar", "Mean diffusivity: the mean of the three eigenvalues", "mm^2/s"),
    Quantity("ad", "scalar", "Axial diffusivity: the largest eigenvalue", "mm^2/s"),
    Quantity("rd", "scalar", "Radial diffusivity: the mean of the two smaller eigenvalues", "mm^2/s"),
    Quantity("s0", "scalar", "The fitted signal without diffusion weighting, in the scan's units"),
    *criteria.QUANTITIES,
    Quantity.axis("direction", "The eigenvector of the largest eigenvalue", "fa"),
)


@dataclass(frozen=True)
class Tensors:
    """The kernels' output for a batch, in the order of its rows."""

    peak: Array
    """A voxel's largest magnitude. It is negated if the voxel cannot be fitted, and so is 0 where all values are."""
    s0: Array
    """As a share of the peak."""
    eigenvalues: Array
    """(3, voxels), largest first, in um^2/ms."""
    eigenvectors: Array
    """(3, xyz, voxels)"""
    cost: Array
    """The sum of squares of measured minus fitted signal, in units of the peak."""


def cpu_source() -> str:
    return code_cache.cpu_source("tensor_cpu")


def compile_for_cpu() -> Any:
    return code_cache.import_text(cpu_source())


class TensorSolver:
    """One protocol on one device."""

    def __init__(self, backend: Backend, protocol: Protocol) -> None:
        self._backend = backend
        design = np.column_stack([-protocol.b[:, None] * protocol.quadratic_terms, np.ones(len(protocol.b))])
        table = np.concatenate([design.T, np.linalg.pinv(design)])
        if backend.is_gpu:
            self._table = backend.upload(table, np.float32)
            self._gpu = backend.load(compute.read_source(SOURCE), **DEFINES)
        else:
            self._table = whole_vectors(table)
            self._cpu = compile_for_cpu()

    def __call__(self, batch: Batch) -> Tensors:
        xp = self._backend.xp
        out = self._backend.empty((DEFINES["ROWS"], batch.voxels))
        if self._backend.is_gpu:
            grid = compute.blocks(batch.voxels, BLOCK)
            self._gpu.launch(
                "fit_tensors", grid, BLOCK, batch.signals, self._table, batch.measurements, batch.voxels, out
            )
        else:
            self._cpu.fit_tensors(batch.signals, self._table, SWEEPS, HIGHEST_LOG, out, np.zeros_like(self._table[0]))
        return Tensors(out[0], xp.exp(xp.minimum(out[1], HIGHEST_LOG)), out[2:5], out[5:14].reshape(3, 3, -1), out[14])


class Tensor(Estimator):
    uncertain = ("fa", "direction")

    def __init__(self, protocol: Protocol, predicted: Protocol | None) -> None:
        """`predicted` has the volumes whose signal is wanted, if any is."""
        self.protocol = protocol
        self.predicted = predicted
        self.quantities = list(QUANTITIES)
        if predicted:
            self.quantities.append(criteria.predicted(len(predicted.b)))
            self.working_bytes = 24 * len(predicted.b)
        self.statuses = {Status.CONVERGED: "fitted", Status.AT_BOUND: "at a bound (a negative eigenvalue was set to 0)"}
        self.settings = {"model": "tensor", "method": "weighted least squares", "noise": "gaussian"}

    def build(self, is_gpu: bool) -> None:
        if not is_gpu:
            compile_for_cpu()

    def on(self, backend: Backend) -> Callable[[Batch], Estimate]:
        solver = TensorSolver(backend, self.protocol)
        xp = backend.xp
        wanted = self.predicted or self.protocol
        scaled = backend.upload((np.sqrt(wanted.b) * wanted.vectors.T)[:, :, None], np.float32)

        def estimate(batch: Batch) -> Estimate:
            tensors = solver(batch)
            maps = diffusivity_maps(tensors.eigenvalues)
            maps |= {"s0": tensors.s0 * tensors.peak, "direction": tensors.eigenvectors[0]}
            maps["direction2"] = tensors.eigenvectors[1]
            maps |= criteria.maps(tensors.cost, tensors.peak, batch.measurements, unknowns=7)
            if self.predicted:
                along = (sum(scaled[i] * tensors.eigenvectors[k, i] for i in range(3)) for k in range(3))
                logs = xp.log(tensors.s0) - sum(tensors.eigenvalues[k] * xp.square(x) for k, x in enumerate(along))
                maps["predicted"] = xp.exp(xp.minimum(logs, HIGHEST_LOG)) * tensors.peak
            status = xp.where(tensors.eigenvalues[2] > 0, int(Status.CONVERGED), int(Status.AT_BOUND))
            return Estimate(maps, status, tensors.peak, undetermined(maps))

        return estimate


def undetermined(maps: dict[str, Array]) -> dict[str, Array]:
    """Without a positive eigenvalue there is no anisotropy to speak of, and a sphere has no axis."""
    return {"fa": maps["ad"] <= 0, "direction": maps["fa"] < _LEAST_FA}


def diffusivity_maps(eigenvalues: Array) -> dict[str, Array]:
    """From (3, voxels) in um^2/ms, largest first. A negative one counts as 0."""
    xp = compute.array_module(eigenvalues)
    values = xp.maximum(eigenvalues, 0)
    first = values[0]
    second = values[1]
    third = values[2]
    differences = xp.square(first - second) + xp.square(second - third) + xp.square(third - first)
    size = 2 * (first * first + second * second + third * third)
    return {
        "fa": xp.sqrt(xp.minimum(differences / xp.maximum(size, 1e-30), 1)),
        "md": (first + second + third) * (UNIT / 3),
        "ad": first * UNIT,
        "l2": second * UNIT,
        "l3": third * UNIT,
        "rd": (second + third) * (UNIT / 2),
    }
