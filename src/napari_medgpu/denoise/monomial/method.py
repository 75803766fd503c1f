"""The monomial method on one tile: monomial filters, structure tensor, control tensor, reconstruction."""

import math
from collections.abc import Callable
from typing import Protocol

import numpy as np

from napari_medgpu.compute import Array
from napari_medgpu.denoise.method import Box, Task, widened
from napari_medgpu.denoise.monomial import design
from napari_medgpu.denoise.multiscale import blur, steps_for
from napari_medgpu.denoise.scales import gaussian_taps, radius_of
from napari_medgpu.filters.bank import HIGHEST_CONTRAST, SCRATCH_FIELDS, Bank, Mode, Way
from napari_medgpu.filters.values import largest_size, sample_of

_TENSOR_REACH = radius_of(design.TENSOR_SCALE)
_MEAN_REACH = radius_of(design.MEAN_SCALE)
_OTHERS_FIELDS = 16  # more than the tile loop holds beside a method


class Voxelwise(Protocol):
    """The steps that look at one voxel at a time. Each fills at least `box`. `variance` is as for `Method.filter`."""

    def tensor(self, responses: Array, gain: float, variance: Array | None, box: Box) -> None:
        """Replace the first responses by the structure tensor q q' + Q Q of `gain` times them, over `variance`."""

    def remove(self, image: Array, tensor: Array, parts: Array, most: float, variance: Array | None, box: Box) -> None:
        """Replace the low-pass, the first of `parts`, by what the reconstruction lacks of `image`, up to `most`."""


class Monomial:
    """See `denoise.method.Method`."""

    n_own_fields = SCRATCH_FIELDS
    n_steps = 2
    most_voxels = 200_000_000
    tensor_halo = _TENSOR_REACH + design.TENSOR_TAPS // 2
    halo = _MEAN_REACH + max(tensor_halo, design.RECONSTRUCTION_TAPS // 2)

    def __init__(self, task: Task, convolution: Way = "auto") -> None:
        self._task = task
        self._convolution = convolution
        self._n = len(task.rates)
        self.n_components = len(design.pairs(self._n))
        self.n_fields = 3 + 2 * self.n_components
        self._sigma = max(task.sigma, 1e-30)  # keeps the gain finite in float32
        self.noise_amplitude = self._sigma * math.sqrt(design.noise_floor(task.rates, task.correlation))
        """The structure tensor is in units of the square of this."""
        self._monomials = self._bank(design.monomial_kernels(tuple(task.rates)))
        self._reconstruction = self._bank(design.reconstruction_kernels(tuple(task.rates)))
        self._steps = steps_for(task)
        self._voxelwise = _voxelwise(task)

    def filter(
        self, image: Array, variance: Array | None, box: Box, core: Array, fields: Array, advance: Callable[[], None]
    ) -> None:
        centred = fields[0]
        spare = fields[1]
        parts = fields[2 + self.n_components : self.n_fields]
        around = self._widened(box, _MEAN_REACH, image)
        tensor = self.structure_tensor(image, variance, around, fields)
        advance()
        self._convolve(self._reconstruction, centred, around, parts)
        self._voxelwise.remove(centred, tensor, parts, design.MOST_REMOVED * self._sigma, variance, around)
        # Steering shifts the local mean, so the local mean of what was removed is given back.
        removed = parts[0]
        restored = parts[1]
        self._blur(removed, restored, spare, design.MEAN_SCALE, box)
        self._task.backend.xp.subtract(restored[box], removed[box], out=core)
        core += image[box]
        advance()

    def structure_tensor(self, image: Array, variance: Array | None, box: Box, fields: Array) -> Array:
        """The smoothed tensor in `box`, as a view of `fields`, whose first becomes the image less a typical value."""
        centred = fields[0]
        spare = fields[1]
        responses = fields[3 : 3 + self._n + self.n_components]
        self._task.backend.xp.subtract(
            image, np.median(sample_of(image)), out=centred
        )  # rounding grows with a baseline
        around = self._widened(box, _TENSOR_REACH, image)
        self._convolve(self._monomials, centred, around, responses)
        self._voxelwise.tensor(responses, 1 / self.noise_amplitude, variance, around)
        smoothed = fields[2 : 2 + self.n_components]  # each component moves to the field before its own
        for component, into in zip(responses, smoothed, strict=False):
            self._blur(component, into, spare, design.TENSOR_SCALE, box)
        return smoothed

    def _bank(self, kernels: np.ndarray) -> Bank:
        modes: list[Mode] = ["wrap" if axis == self._task.cyclic_axis else "reflect" for axis in range(4)]
        return Bank(self._task.backend, kernels[:, *(None,) * (4 - self._n)], modes, self._task.may_cancel)

    def _convolve(self, bank: Bank, image: Array, box: Box, out: Array) -> None:
        way = self._convolution
        if way == "auto" and largest_size(image) > HIGHEST_CONTRAST * self._sigma:
            way = "spatial"
        unclaimed = self._task.backend.budget / 2 - image.nbytes * (self.n_fields + _OTHERS_FIELDS)
        bank.apply(image, box, out, box, way, room=max(image.nbytes * self.n_own_fields, min(unclaimed, 2e8)))

    def _blur(self, source: Array, target: Array, spare: Array, scale: float, box: Box) -> None:
        blur(self._steps, source, target, spare, gaussian_taps(scale, self._task.rates), box)

    def _widened(self, box: Box, margin: int, image: Array) -> Box:
        return widened(box, [0] * (4 - self._n) + [margin] * self._n, image.shape)


def _voxelwise(task: Task) -> Voxelwise:
    if task.backend.is_gpu:
        from napari_medgpu.denoise.monomial.voxelwise_cuda import CudaVoxelwise

        return CudaVoxelwise(task.backend, len(task.rates))
    from napari_medgpu.denoise.monomial.voxelwise_cpu import CpuVoxelwise

    return CpuVoxelwise(len(task.rates), task.may_cancel)
