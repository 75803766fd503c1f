"""Running a method over a scan, tile by tile, with all that the methods share: filling what is missing, the noise's
local variance, channels, the second stage and the Rician bias. Images here are in the order of `Axes.arrange`."""

import math
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from napari_medgpu import compute
from napari_medgpu.compute import Array, Backend, Progress, ProgressCallback, Tile, any_true, count_true
from napari_medgpu.compute.tiles import TILE_BUFFERS
from napari_medgpu.denoise import dct, gaps, rician
from napari_medgpu.denoise.axes import Axes
from napari_medgpu.denoise.background import Background
from napari_medgpu.denoise.channels import Rotation
from napari_medgpu.denoise.frame_levels import leakage
from napari_medgpu.denoise.method import Box, Method, Task, widened
from napari_medgpu.denoise.multiscale import blur, steps_for
from napari_medgpu.denoise.noise import Noise
from napari_medgpu.denoise.pointwise import pointwise
from napari_medgpu.denoise.scales import gaussian_taps, radius_of
from napari_medgpu.errors import MedGPUError
from napari_medgpu.filters.local_pca.denoiser import Denoiser
from napari_medgpu.filters.local_pca.noise import ScanNoise
from napari_medgpu.filters.values import LARGEST_VALUE, largest_size

_MEAN_SCALE = 1.0  # of the Gaussian that gives the mean on which noise depends
_MOST_GPU_VOXELS = 400_000_000  # enough for the halo to cost little, yet several tiles for transfers to overlap
_MOST_CPU_BYTES = 1_400_000_000  # keeps a job to 2 GB beside its input and output, though a whole image is quicker


@dataclass(frozen=True)
class Job:
    name: str
    axes: Axes
    noise: Noise
    method: Callable[[Task], Method]
    strength: float
    refine: bool
    mask: np.ndarray | None


class _FoundMissingError(Exception):
    """A tile holds NaN, which takes a wider halo than was planned."""


def filter_image(
    backend: Backend, job: Job, source: Array, part: Box, target: Array, progress: ProgressCallback | None
) -> int:
    """Filter `part` of `source` into `target`. Returns the number of its voxels that had no usable value.

    The part is whole along a cyclic axis and along channels.
    """
    arguments = source, part, target, progress
    if job.noise.pca is not None:
        return _PcaRun(backend, job, job.noise.pca).over(*arguments)
    if not (job.noise.has_missing or job.noise.background or job.mask is not None):
        with suppress(_FoundMissingError):  # left before the second try, since the exception holds the first's memory
            return _Run(backend, job, fills=False).over(*arguments)
    return _Run(backend, job, fills=True).over(*arguments)


def halo_of(backend: Backend, job: Job, shape: tuple[int, ...]) -> list[int]:
    """The most that `filter_image` reads beyond a part. It is twice the length of an axis that is never cut."""
    if job.noise.pca is not None:
        return _PcaRun(backend, job, job.noise.pca).halo(shape)
    return _Run(backend, job, fills=True).halo(shape)


def moved(box: Box, by: list[int]) -> Box:
    return tuple(slice(span.start + step, span.stop + step) for span, step in zip(box, by, strict=True))


def _plan(
    backend: Backend, shape: tuple[int, ...], part: Box, halo: list[int], bytes_per_voxel: int, most_voxels: int
) -> list[Tile]:
    """Tiles that cover the part. Their cores are counted from its corner, as in the output."""
    read = widened(part, halo, shape)
    lengths = [span.stop - span.start for span in read]
    tiles = []
    corner = [-span.start for span in part]
    for tile in compute.plan_tiles(lengths, halo, backend, bytes_per_voxel, most_voxels):
        spans = zip(moved(tile.core, [span.start for span in read]), part, strict=True)
        core = tuple(slice(max(a.start, b.start), min(a.stop, b.stop)) for a, b in spans)
        if all(span.start < span.stop for span in core):
            tiles.append(Tile(moved(core, corner), widened(core, halo, shape)))
    return tiles


class _PcaRun:
    """Local PCA sees to missing voxels, the noise's level and its floor itself."""

    def __init__(self, backend: Backend, job: Job, noise: ScanNoise) -> None:
        self.backend = backend
        self.denoiser = Denoiser(noise, job.strength, job.refine, job.mask)

    def halo(self, shape: tuple[int, ...]) -> list[int]:
        return [2 * shape[0], *self.denoiser.halo]

    def over(self, source: Array, part: Box, target: Array, callback: ProgressCallback | None) -> int:
        backend = self.backend
        denoiser = self.denoiser
        sizes = denoiser.bytes_per_value(), denoiser.most_values(backend)
        tiles = _plan(backend, source.shape, part, self.halo(source.shape), *sizes)
        progress = Progress(callback, len(tiles) * denoiser.n_passes)
        missing = []

        def work(tile: Tile, image: Array, core: Array) -> None:
            inner = Tile(moved(tile.core, [span.start for span in part]), tile.padded).inner
            missing.append(count_true(~(abs(image[inner]) < LARGEST_VALUE)))
            core[...] = denoiser.of_tile(backend, image, tile.padded[1:], progress)[inner]

        compute.process_tiles(backend, source, target, tiles, work)
        progress.finish()
        return sum(missing)


class _Run:
    def __init__(self, backend: Backend, job: Job, *, fills: bool) -> None:
        self.backend = backend
        self.job = job
        self.noise = job.noise
        self.fills = fills
        axes = job.axes
        noise = job.noise
        self.n = len(axes.filtered)
        self.n_missing = 0
        self.progress = Progress(None, 1)
        sigma = job.strength * noise.sigma
        self.is_idle = sigma == 0
        task = Task(
            backend,
            axes.rates,
            4 - self.n if axes.fourth == "cyclic" else -1,
            sigma or 1.0,
            noise.correlation_rows(axes.filtered),
            lambda: self.progress.advance(0),
        )
        self.steps = steps_for(task)
        self.method = job.method(task)
        self.refiner = dct.Refiner(task) if job.refine else None
        self.leakage = None
        if noise.frame_levels is not None and 0 in axes.filtered:
            self.leakage = leakage(noise.frame_levels, cyclic=axes.fourth == "cyclic")
        self.rotation = None
        if axes.fourth == "channels" and noise.components is not None:
            self.rotation = Rotation(task, noise.components, noise.frame_levels)
        # The variance and the level map, the first result, and for channels the rotated image and variance or result.
        varies = noise.ramp is not None or noise.has_levels
        self.n_extra = varies + job.refine + (self.rotation is not None) * (2 + varies)
        self.n_temporary = 2 * fills + 3 * bool(noise.levels) * (1 + (noise.frame_levels is not None))

    def over(self, source: Array, part: Box, target: Array, callback: ProgressCallback | None) -> int:
        backend = self.backend
        method = self.method
        n_fields = max(4, method.n_fields) + self.n_extra
        size = 4 * (n_fields + method.n_own_fields + self.n_temporary + TILE_BUFFERS)
        most = _MOST_GPU_VOXELS if backend.is_gpu else _MOST_CPU_BYTES // size
        most = int(min(most, getattr(method, "most_voxels", most)))
        tiles = _plan(backend, source.shape, part, self.halo(source.shape), math.ceil(size), most)
        self.progress = Progress(callback, len(tiles) * (method.n_steps + self.job.refine))
        memory = backend.empty(n_fields * max(math.prod(tile.shape) for tile in tiles))
        corner = [span.start for span in part]

        def work(tile: Tile, image: Array, core: Array) -> None:
            fields = memory[: n_fields * image.size].reshape(n_fields, *image.shape)
            placed = Tile(moved(tile.core, corner), tile.padded)
            self._tile(placed, image, source.dtype.kind == "f", core, fields[self.n_extra :], iter(fields))

        compute.process_tiles(backend, source, target, tiles, work)
        self.progress.finish()
        return self.n_missing

    def halo(self, shape: tuple[int, ...]) -> list[int]:
        reach = self.method.halo + dct.REACH * self.job.refine + radius_of(gaps.FILL_SCALE) * self.fills
        if self.noise.background and self.noise.background.by_chance:
            reach += Background.reach
        halo = [0] * (4 - self.n) + [reach] * self.n
        if self.job.axes.fourth in ("cyclic", "channels"):
            axis = self.job.axes.order.index(0)
            halo[axis] = 2 * shape[axis]  # never cut
        return halo

    def _tile(
        self, tile: Tile, image: Array, is_float: bool, core: Array, fields: Array, extra: Iterator[Array]
    ) -> None:
        xp = self.backend.xp
        noise = self.noise
        box = tile.inner
        skipped = self._skipped(tile, image, is_float)
        if noise.model == "poisson" and any_true(image < 0 if skipped is None else (image < 0) & ~skipped):
            raise MedGPUError(
                f"{self.job.name} has negative values, which counts cannot have. Use the image from before any "
                "background was subtracted, or choose automatic noise, which allows for an offset."
            )
        if self.is_idle:
            core[...] = image[box]
            return
        filled = image
        if skipped is not None:
            filled = gaps.filled(xp, self.steps, self.job.axes.rates, image, skipped, noise.typical_value, fields)
        levels = self._levels(tile.padded)
        variance = None
        if noise.ramp or noise.has_levels:
            variance = self._variance(filled, levels, next(extra), fields[0])
        if self.rotation is None:
            self._stages(tile, filled, variance, core, fields, extra)
        else:
            rotated = self.rotation.components(filled, next(extra))
            result = _shaped(next(extra), core.shape)
            variance = None if variance is None else self.rotation.variance(variance, next(extra))
            self._stages(tile, rotated, variance, result, fields, extra)
            self.rotation.channels(
                result, None if variance is None else variance[box], _shaped(fields, core.shape), core
            )
        if noise.model == "rician":
            sigma = noise.sigma if levels is None else xp.broadcast_to(noise.sigma * levels, image.shape)[box]
            rician.remove_bias(core, sigma, _shaped(fields, (2, *core.shape)))
        if skipped is not None:
            pointwise(lambda into, kept, where: xp.copyto(into, kept, where=where), core, image[box], skipped[box])

    def _stages(
        self, tile: Tile, image: Array, variance: Array | None, core: Array, fields: Array, extra: Iterator[Array]
    ) -> None:
        fields = fields[: self.method.n_fields]
        leaked = None if self.leakage is None else self._along_frames(self.leakage, tile.padded)
        if variance is not None and leaked is not None:
            variance *= leaked
        if self.refiner is None:
            self.method.filter(image, variance, tile.inner, core, fields, self.progress.advance)
            return
        wide = widened(tile.inner, [0] * (4 - self.n) + [dct.REACH] * self.n, image.shape)
        first = _shaped(next(extra), tuple(span.stop - span.start for span in wide))
        self.method.filter(image, variance, wide, first, fields, self.progress.advance)
        if variance is not None and leaked is not None:
            variance /= leaked  # the second stage averages the variance over each block itself
        self.refiner.refine(image, variance, first, wide, tile.inner, [span.start for span in tile.padded], core)
        self.backend.synchronise()
        self.progress.advance()

    def _skipped(self, tile: Tile, image: Array, is_float: bool) -> Array | None:
        """The voxels that stay as they are: missing, background, or outside the mask. None if there are none."""
        skipped = None
        axes = self.job.axes
        if is_float and not largest_size(image) < LARGEST_VALUE:
            if not self.fills:
                raise _FoundMissingError
            skipped = ~(abs(image) < LARGEST_VALUE)
            self.n_missing += count_true(skipped[tile.inner])
        if self.noise.background:
            found = self.noise.background.where(image.transpose(np.argsort(axes.order).tolist())).transpose(axes.order)
            skipped = found if skipped is None else skipped | found
        if self.job.mask is not None:
            mask = axes.arrange(self.job.mask)
            own = tuple(span if length > 1 else slice(1) for span, length in zip(tile.padded, mask.shape, strict=True))
            outside = self.backend.xp.broadcast_to(~self.backend.upload(mask[own]), image.shape)
            skipped = outside if skipped is None else skipped | outside
        return skipped if skipped is not None and any_true(skipped) else None

    def _levels(self, box: Box) -> Array | None:
        """The factor on sigma in a box. It has length 1 along the axes where it does not vary."""
        in_space = self._level_map(box)
        if self.noise.frame_levels is None:
            return in_space
        in_time = self._along_frames(self.noise.frame_levels, box)
        return in_time if in_space is None else in_time * in_space

    def _along_frames(self, values: np.ndarray, box: Box) -> Array:
        """The values of a box's frames, on the device, shaped to multiply it."""
        axes = self.job.axes
        own = values[box[axes.order.index(0)]]
        return axes.arrange(self.backend.upload(own.reshape(-1, 1, 1, 1), np.float32))

    def _level_map(self, box: Box) -> Array | None:
        if (level_map := self.noise.levels) is None:
            return None
        order = self.job.axes.order
        xp = self.backend.xp
        factors = self.backend.upload(level_map.factors, np.float32)
        for axis in range(3):  # each product moves its axis to the end
            weights = self.backend.upload(level_map.weights(axis, box[order.index(axis + 1)]).T, np.float32)
            factors = xp.tensordot(factors, weights, (0, 0))
        return self.job.axes.arrange(factors)

    def _variance(self, image: Array, levels: Array | None, variance: Array, spare: Array) -> Array:
        if self.noise.ramp is not None:
            whole = tuple(slice(0, length) for length in image.shape)
            blur(self.steps, image, variance, spare, gaussian_taps(_MEAN_SCALE, self.job.axes.rates), whole)
        pointwise(self._mean_to_variance, variance, levels)
        return variance

    def _mean_to_variance(self, variance: Array, levels: Array | None) -> None:
        xp = self.backend.xp
        ramp = self.noise.ramp
        if ramp is None:
            variance.fill(1)
        else:
            is_rician = self.noise.model == "rician"
            variance *= ramp.slope / self.noise.sigma if is_rician else ramp.slope
            if is_rician and levels is not None:
                variance /= levels
            variance += ramp.offset
            xp.clip(variance, ramp.least, min(ramp.most, LARGEST_VALUE), out=variance)
        if levels is not None:
            variance *= levels * levels


def _shaped(memory: Array, shape: tuple[int, ...]) -> Array:
    return memory.reshape(-1)[: math.prod(shape)].reshape(shape)
