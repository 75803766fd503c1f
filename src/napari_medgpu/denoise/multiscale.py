"""The multi-scale adaptive filter, tile by tile, in steps that each device provides (docs/denoising.md).

Here every image is 4D, (t, z, y, x). Its last `n` axes are filtered together, and any others only count the images.
"""

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Protocol, TypeAlias

import numpy as np

from napari_medgpu import compute
from napari_medgpu.compute import Array, Backend, Progress, ProgressCallback, Tile
from napari_medgpu.compute.tiles import TILE_BUFFERS
from napari_medgpu.denoise.noise import LARGEST_VALUE, sample_blocks
from napari_medgpu.denoise.scales import SCALES, TENSOR_SCALE, Band, design_bands, gaussian_taps, radius_of

Box: TypeAlias = tuple[slice, ...]

_DERIVATIVE_REACH = 2
_TENSOR_REACH = radius_of(TENSOR_SCALE)
_BLUR_REACH = radius_of(SCALES[-1])
_HALO = _BLUR_REACH + _DERIVATIVE_REACH + _TENSOR_REACH + _DERIVATIVE_REACH
_FILL_ARRAYS = 3
# On a GPU, enough for the halo to cost little, yet with several tiles for transfers to overlap. On the CPU, few enough
# for each step to end, and so for a cancel to take effect, within a fraction of a second.
_MOST_VOXELS = {True: 400_000_000, False: 30_000_000}


class Steps(Protocol):
    """The filter's loops. Each fills only `box` of its output. Borders mirror, except on a cyclic time axis.

    Vector fields are (n, t, z, y, x), and tensor fields hold the upper triangle row by row in the same way.
    """

    def blur_outer(self, source: Array, target: Array, taps: np.ndarray, box: Box) -> None:
        """Blur along t and z."""

    def blur_inner(self, source: Array, target: Array, taps: np.ndarray, box: Box) -> None:
        """Blur along y and x."""

    def gradient(self, image: Array, gradient: Array, box: Box) -> None: ...

    def tensor(self, image: Array, gradient: Array, tensor: Array, band: Band, box: Box) -> None:
        """The structure tensor, before smoothing."""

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


class _FoundMissingError(Exception):
    """A tile holds NaN, which takes a wider halo than was planned."""


def filter_image(
    backend: Backend,
    data: Array,
    output: Array,
    axes: Sequence[int],
    step: np.ndarray,
    sigma: float,
    *,
    cyclic: bool,
    progress: ProgressCallback | None,
) -> int:
    """Filter `axes` of `data` together into `output`. Returns the number of voxels that had no usable value."""
    order = [axis for axis in range(data.ndim) if axis not in axes] + list(axes)
    source, target = (array.transpose(order)[(None,) * (4 - data.ndim)] for array in (data, output))
    job = _Job(backend, (1 / step).tolist(), sigma, cyclic, progress)
    with suppress(_FoundMissingError):  # left before the second try, since the exception holds the first one's memory
        job.run(source, target, background=None)
        return 0
    sample = np.concatenate([block.ravel() for block in sample_blocks(data, axes)])
    usable = sample[np.isfinite(sample)]
    job.run(source, target, background=float(np.median(usable)) if len(usable) else 0.0)
    return job.n_missing


class _Job:
    def __init__(
        self, backend: Backend, rates: list[float], sigma: float, cyclic: bool, callback: ProgressCallback | None
    ) -> None:
        self.backend, self.rates, self.cyclic, self.callback = backend, rates, cyclic, callback
        self.n = len(rates)
        self.n_components = self.n * (self.n + 1) // 2
        self.bands = design_bands(rates, sigma) if sigma > 0 else []
        self.tensor_taps = gaussian_taps(TENSOR_SCALE, rates)
        self.n_missing = 0

    def run(self, source: Array, target: Array, background: float | None) -> None:
        """With a `background`, missing voxels are filled for the filter and restored afterwards."""
        backend, n_fields = self.backend, 1 + 2 * self.n + self.n_components
        reach = _HALO if background is None else _HALO + _BLUR_REACH
        halo = [0] * (4 - self.n) + [reach] * self.n
        if self.cyclic:
            halo[4 - self.n] = 2 * source.shape[4 - self.n]  # never cut
        # The CPU's outer blur keeps one more field of its own.
        floats = n_fields + TILE_BUFFERS + (not backend.is_gpu) + (0 if background is None else _FILL_ARRAYS)
        tiles = compute.plan_tiles(source.shape, halo, backend, 4 * floats, _MOST_VOXELS[backend.is_gpu])
        progress = Progress(self.callback, len(tiles) * len(self.bands))
        memory = backend.empty(n_fields * max(math.prod(tile.shape) for tile in tiles))
        steps = self._steps(lambda: progress.advance(0))

        def work(tile: Tile, image: Array, core: Array) -> None:
            fields = memory[: n_fields * image.size].reshape(n_fields, *image.shape)
            if source.dtype.kind != "f" or -LARGEST_VALUE < float(image.min()) <= float(image.max()) < LARGEST_VALUE:
                self._filter(steps, tile, image, core, fields, progress)
                return
            if background is None:
                raise _FoundMissingError
            missing = ~(abs(image) < LARGEST_VALUE)
            self._filter(steps, tile, self._filled(steps, image, missing, background, fields), core, fields, progress)
            backend.xp.copyto(core, image[tile.inner], where=missing[tile.inner])
            self.n_missing += int(missing[tile.inner].sum())

        compute.process_tiles(backend, source, target, tiles, work)
        progress.finish()

    def _steps(self, may_cancel: Callable[[], None]) -> Steps:
        cyclic_axis = 4 - self.n if self.cyclic else -1
        if self.backend.is_gpu:
            from napari_medgpu.denoise.steps_cuda import CudaSteps

            return CudaSteps(self.backend, self.rates, cyclic_axis)
        from napari_medgpu.denoise.steps_cpu import CpuSteps

        return CpuSteps(self.rates, cyclic_axis, may_cancel)

    def _filter(self, steps: Steps, tile: Tile, image: Array, core: Array, fields: Array, progress: Progress) -> None:
        n = self.n
        blurred, gradient, pool = fields[0], fields[1 : 1 + n], fields[1 + n :]
        # Each tensor component is smoothed into the slot `n` before its own, which frees the last `n` for M's diagonal.
        tensor, smoothed, diagonal = (pool[n:], pool[:-n], pool[-n:]) if n > 2 else (pool[:-n], pool[:-n], pool[-n:])

        def box(outer: int, inner: int | None = None) -> Box:
            """The core, widened by what later steps will read: along t and z, and along y and x."""
            margins = [outer] * 2 + [outer if inner is None else inner] * 2
            return tuple(
                slice(max(0, span.start - margin), min(length, span.stop + margin))
                for span, margin, length in zip(tile.inner, margins, image.shape, strict=True)
            )

        flux_margin = _DERIVATIVE_REACH
        tensor_margin = flux_margin + _TENSOR_REACH
        blur_margin = tensor_margin + _DERIVATIVE_REACH
        if not self.bands:
            core[...] = image[tile.inner]
        for band in self.bands:
            self._blur(steps, image, blurred, pool[0], band.taps, box(blur_margin, _HALO), box(blur_margin))
            steps.gradient(blurred, gradient, box(blur_margin))
            steps.tensor(blurred, gradient, tensor, band, box(tensor_margin))
            if n > 2:
                for component, into in zip(tensor, smoothed, strict=True):
                    steps.blur_outer(component, into, self.tensor_taps, box(flux_margin, tensor_margin))
            weight = band.weight
            if band.unblurred_weight:  # the flux is linear in the image, so two bands with one M are diffused as one
                steps.mix(blurred, weight, image, band.unblurred_weight, box(flux_margin))
                steps.gradient(blurred, gradient, box(flux_margin))
                weight = 1.0
            steps.steer(smoothed, self.tensor_taps, gradient, diagonal, box(flux_margin))
            steps.diffuse(blurred, gradient, diagonal, weight, image if band is self.bands[0] else None, core, box(0))
            self.backend.synchronise()
            progress.advance()

    def _blur(
        self, steps: Steps, source: Array, target: Array, spare: Array, taps: np.ndarray, outer_box: Box, box: Box
    ) -> None:
        if self.n > 2:
            steps.blur_outer(source, spare, taps, outer_box)
            source = spare
        steps.blur_inner(source, target, taps, box)

    def _filled(self, steps: Steps, image: Array, missing: Array, background: float, fields: Array) -> Array:
        """A copy with each missing voxel set to the mean of the usable ones near it, so that it is no edge."""
        xp, whole = self.backend.xp, tuple(slice(0, length) for length in image.shape)
        taps = gaussian_taps(SCALES[-1], self.rates)
        total, weight, spare, values = fields[:4]
        values[...] = ~missing
        self._blur(steps, values, weight, spare, taps, whole, whole)
        filled = xp.where(missing, np.float32(background), image)
        xp.subtract(filled, background, out=values)
        self._blur(steps, values, total, spare, taps, whole, whole)
        xp.maximum(weight, 1e-5, out=weight)  # far from any usable voxel, the mean fades to the background
        total /= weight
        total *= missing
        filled += total
        return filled
