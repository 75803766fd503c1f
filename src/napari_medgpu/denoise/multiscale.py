"""The multi-scale adaptive filter, in steps that each device provides (docs/methods/denoising.md)."""

from collections.abc import Callable
from typing import Protocol

import numpy as np

from napari_medgpu.compute import Array
from napari_medgpu.denoise.method import Box, Task, widened
from napari_medgpu.denoise.scales import SCALES, TENSOR_SCALE, Band, design_bands, gaussian_taps, radius_of

_DERIVATIVE_REACH = 2
_FLUX_MARGIN = _DERIVATIVE_REACH
_TENSOR_MARGIN = _FLUX_MARGIN + radius_of(TENSOR_SCALE)
_BLUR_MARGIN = _TENSOR_MARGIN + _DERIVATIVE_REACH


class Steps(Protocol):
    """The filter's loops. Each fills only `box` of its output. Borders mirror, except on a cyclic time axis.

    Vector fields are (n, t, z, y, x), and tensor fields hold the upper triangle row by row in the same way.
    """

    def blur_outer(self, source: Array, target: Array, taps: np.ndarray, box: Box) -> None:
        """Blur along t and z."""

    def blur_inner(self, source: Array, target: Array, taps: np.ndarray, box: Box) -> None:
        """Blur along y and x."""

    def gradient(self, image: Array, gradient: Array, box: Box) -> None: ...

    def tensor(
        self, image: Array, gradient: Array, variance: Array | None, tensor: Array, band: Band, box: Box
    ) -> None:
        """The structure tensor over the noise's relative variance, before smoothing."""

    def mix(self, image: Array, weight: float, other: Array, other_weight: float, box: Box) -> None:
        """Replace `image` by the weighted sum of the two."""

    def steer(self, tensor: Array, taps: np.ndarray, gradient: Array, diagonal: Array, box: Box) -> None:
        """Finish smoothing the tensor, along y and x, and turn it into the diffusivity M.

        Stores the diagonal of M, and replaces each g_i by the sum of M_ij g_j over j != i.
        """

    def diffuse(
        self, image: Array, flux: Array, diagonal: Array, weight: float, start: Array | None, core: Array, box: Box
    ) -> None:
        """Add `weight` div(M grad image) to `core`, which has the box's shape; or to the box of `start`, if given."""


def steps_for(task: Task) -> Steps:
    if task.backend.is_gpu:
        from napari_medgpu.denoise.steps_cuda import CudaSteps

        return CudaSteps(task.backend, task.rates, task.cyclic_axis)
    from napari_medgpu.denoise.steps_cpu import CpuSteps

    return CpuSteps(task.rates, task.cyclic_axis, task.may_cancel)


def blur(steps: Steps, source: Array, target: Array, spare: Array, taps: np.ndarray, box: Box) -> None:
    """Fill `box` of `target` with `source`, blurred by one row of `taps` along each filtered axis."""
    if len(taps) > 2:
        reach = taps.shape[1] // 2
        steps.blur_outer(source, spare, taps, widened(box, [0, 0, reach, reach], source.shape))
        source = spare
    steps.blur_inner(source, target, taps, box)


class Multiscale:
    """See `method.Method`."""

    halo = _BLUR_MARGIN + radius_of(SCALES[-1])
    n_steps = len(SCALES)

    def __init__(self, task: Task) -> None:
        self._backend = task.backend
        self._steps = steps_for(task)
        self._n = n = len(task.rates)
        self._bands = design_bands(task.rates, task.sigma, task.correlation)
        self._tensor_taps = gaussian_taps(TENSOR_SCALE, task.rates)
        self.n_fields = 1 + 2 * n + n * (n + 1) // 2
        self.n_own_fields = float(not task.backend.is_gpu)  # for the CPU's outer blur

    def filter(
        self, image: Array, variance: Array | None, box: Box, core: Array, fields: Array, advance: Callable[[], None]
    ) -> None:
        n = self._n
        steps = self._steps
        blurred = fields[0]
        gradient = fields[1 : 1 + n]
        pool = fields[1 + n :]
        # Each tensor component is smoothed into the slot `n` before its own, which frees the last `n` for M's diagonal.
        tensor, smoothed, diagonal = (pool[n:], pool[:-n], pool[-n:]) if n > 2 else (pool[:-n], pool[:-n], pool[-n:])

        def around(outer: int, inner: int | None = None) -> Box:
            """The box, widened by what later steps will read: along t and z, and along y and x."""
            margins = [outer] * 2 + [outer if inner is None else inner] * 2
            return widened(box, [0] * (4 - n) + margins[4 - n :], image.shape)

        for band in self._bands:
            blur(steps, image, blurred, pool[0], band.taps, around(_BLUR_MARGIN))
            steps.gradient(blurred, gradient, around(_BLUR_MARGIN))
            steps.tensor(blurred, gradient, variance, tensor, band, around(_TENSOR_MARGIN))
            if n > 2:
                for component, into in zip(tensor, smoothed, strict=True):
                    steps.blur_outer(component, into, self._tensor_taps, around(_FLUX_MARGIN, _TENSOR_MARGIN))
            weight = band.weight
            if band.unblurred_weight:  # the flux is linear in the image, so two bands with one M are diffused as one
                steps.mix(blurred, weight, image, band.unblurred_weight, around(_FLUX_MARGIN))
                steps.gradient(blurred, gradient, around(_FLUX_MARGIN))
                weight = 1.0
            steps.steer(smoothed, self._tensor_taps, gradient, diagonal, around(_FLUX_MARGIN))
            steps.diffuse(blurred, gradient, diagonal, weight, image if band is self._bands[0] else None, core, box)
            self._backend.synchronise()
            advance()
