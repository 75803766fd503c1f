"""Denoising by local principal components, in two stages (docs/methods/denoising.md)."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from napari_medgpu import compute
from napari_medgpu.compute import Array, Backend, Progress, Tile, product, spans
from napari_medgpu.compute.tiles import TILE_BUFFERS
from napari_medgpu.filters import rician
from napari_medgpu.filters.gaussian import Gaussian
from napari_medgpu.filters.local_pca import blocks
from napari_medgpu.filters.local_pca.noise import ScanNoise, usable_voxels

_Rule: TypeAlias = Callable[[Backend, Array, Array], Array]
"""Takes covariances in units of the noise, and their degrees of freedom. Gives the matrices that leave the noise."""

# Where each grid of blocks begins, in parts of a block's side. Along any two axes, each pair of places occurs once.
_FIRST_GRIDS = [(a / 2, b / 2, (a + b) % 2 / 2) for a in range(2) for b in range(2)]
_SECOND_GRIDS = [(a / 3, b / 3, (a + b) % 3 / 3) for a in range(3) for b in range(3)]
_WIENER_NOISE = 0.55
"""Of the noise's power. The full power would flatten the faintest signal, which is the anisotropy."""
_RESTORING_BLUR = 0.27  # of a small block's side
_RIDGE = 1e-5  # keeps a covariance positive in float32, however little noise there is
_FIELDS = 4  # float32 arrays of a tile's size, with all its volumes
_GROUP_FIELDS = 14  # and those with one group of components
_MOST_GPU_VALUES = 200_000_000
_MOST_CPU_VALUES = 100_000_000


@dataclass(frozen=True)
class Denoiser:
    noise: ScanNoise
    strength: float = 1.0
    refine: bool = True
    mask: np.ndarray | None = None

    @property
    def halo(self) -> list[int]:
        """The voxels along z, y and x on which one depends."""
        large = self.noise.sides(blocks.LARGE)
        small = self.noise.sides(blocks.SMALL)
        return [
            first - 1 + (second - 1 + round(4 * _RESTORING_BLUR * second)) * self.refine
            for first, second in zip(large, small, strict=True)
        ]

    @property
    def n_passes(self) -> int:
        """By which a tile advances the progress."""
        return len(blocks.groups_of(len(self.noise.components))) * len(_FIRST_GRIDS) + self.refine * len(_SECOND_GRIDS)

    def bytes_per_value(self) -> int:
        return math.ceil(4 * (TILE_BUFFERS + _FIELDS + _GROUP_FIELDS * min(1, blocks.GROUP / len(self.noise.live))))

    def most_values(self, backend: Backend) -> int:
        """In one tile."""
        return _MOST_GPU_VALUES if backend.is_gpu else _MOST_CPU_VALUES

    def of_scan(self, backend: Backend, source: Array, target: Array, progress: Progress, amount: int) -> None:
        """Denoise a whole (volumes, z, y, x) scan into another array. `progress` advances by `amount`.

        Half of the budget is left to the caller.
        """
        halo = [2 * len(source), *self.halo]
        tiles = compute.plan_tiles(source.shape, halo, backend, 2 * self.bytes_per_value(), self.most_values(backend))
        start = progress.done

        def report(done: int, total: int) -> None:
            progress.advance(start + amount * done // total - progress.done)

        passes = Progress(report, len(tiles) * self.n_passes)

        def work(tile: Tile, image: Array, core: Array) -> None:
            core[...] = self.of_tile(backend, image, tile.padded[1:], passes)[tile.inner]

        compute.process_tiles(backend, source, target, tiles, work)
        passes.finish()

    def of_tile(self, backend: Backend, image: Array, box: tuple[slice, ...], progress: Progress) -> Array:
        """Denoise all the volumes in a (z, y, x) `box` of the scan. Voxels that are not usable stay as they are."""
        xp = backend.xp
        noise = self.noise
        if self.strength * noise.sigma == 0 or not len(noise.components):
            return image
        usable = usable_voxels(backend, image, noise.live, None if self.mask is None else self.mask[box])
        is_changed = usable & backend.upload(noise.live[:, None, None, None])
        level = noise.level_in(backend, box)
        values = xp.where(is_changed, image, np.float32(0))
        values /= self.strength * level
        corner = [span.start for span in box]
        stages = _Stages(backend, usable, corner, noise, progress)
        components = backend.upload(noise.components, np.float32)
        rotated = product(components, values.reshape(len(values), -1)).reshape(-1, *usable.shape)
        for group in blocks.groups_of(len(components)):
            # The later groups hold little but noise, of which small blocks would keep more.
            rotated[group] -= stages.denoised(rotated[group], refine=self.refine and group.start == 0)
        values -= product(components.T, rotated.reshape(len(rotated), -1)).reshape(values.shape)
        del rotated
        values *= self.strength * level
        if noise.floor == "rician":
            backend.each(
                lambda part: rician.remove_floor(values[part], level, *backend.empty((2, *values[part].shape))),
                spans(len(values), blocks.GROUP if backend.is_gpu else 1),
            )
        xp.copyto(values, image, where=~is_changed)
        return values


class _Stages:
    """Filters groups of components whose noise has a variance of 1. The grids are fixed to the whole scan."""

    def __init__(
        self, backend: Backend, usable: Array, corner: Sequence[int], noise: ScanNoise, progress: Progress
    ) -> None:
        self._backend = backend
        self._progress = progress
        self._large = noise.sides(blocks.LARGE)
        self._small = noise.sides(blocks.SMALL)
        self._scan_shape = noise.shape
        self._corner = corner
        self._n_signal = max(noise.n_signal, 1)
        self._inner = tuple(slice(side, side + length) for side, length in zip(self._large, usable.shape, strict=True))
        self._usable = self._padded(usable[None])

    def denoised(self, components: Array, *, refine: bool) -> Array:
        values = self._padded(components)
        estimate = self._averaged(values, None, _shrinkage, self._large, _FIRST_GRIDS)
        if refine:
            estimate[: self._n_signal] += self._smoothed((values - estimate)[: self._n_signal])
            estimate = self._averaged(values, estimate, _wiener, self._small, _SECOND_GRIDS)
        return estimate[(slice(None), *self._inner)]

    def _smoothed(self, removed: Array) -> Array:
        """Signal that is too faint for the first stage to find in a block still shows where it is smooth."""
        smoothing = Gaussian(self._backend, removed.shape[1:], _RESTORING_BLUR * np.array(self._small))
        return smoothing(removed) / self._backend.xp.maximum(smoothing(self._usable), np.float32(1e-3)) * self._usable

    def _padded(self, values: Array) -> Array:
        return blocks.padded(values, self._large, self._large)

    def _averaged(
        self, values: Array, guide: Array | None, rule: _Rule, sides: tuple[int, ...], grids: Sequence[Sequence[float]]
    ) -> Array:
        """The mean over the grids, in which a block counts for more the less noise it keeps."""
        backend = self._backend
        xp = backend.xp
        total = xp.zeros_like(values)
        weight = xp.zeros_like(self._usable)
        identity = xp.eye(len(values), dtype=np.float32)

        def add(box: tuple[slice, ...]) -> None:
            usable = blocks.cut(self._usable[box], sides)
            counts = usable.sum(axis=2, keepdims=True)
            freedoms = xp.maximum(counts - 1, 1)
            noisy, means = blocks.centred(blocks.cut(values[box], sides), usable)
            guiding = noisy if guide is None else blocks.centred(blocks.cut(guide[box], sides), usable)[0]
            removing = rule(backend, blocks.covariances(guiding, freedoms), freedoms)
            noisy -= removing @ noisy
            noisy += means
            weights = usable * counts / (1 + xp.square(identity - removing).sum(axis=(1, 2), keepdims=True))
            noisy *= weights
            shape = weight[box].shape[1:]
            total[box] += blocks.joined(noisy, shape, sides)
            weight[box] += blocks.joined(weights, shape, sides)

        for grid in grids:
            backend.each(add, self._boxes(sides, grid), lambda _: self._progress.advance(0))
            self._progress.advance()
        total /= xp.maximum(weight, np.float32(1e-20))
        return total

    def _boxes(self, sides: tuple[int, ...], grid: Sequence[float]) -> list[tuple[slice, ...]]:
        """The blocks of one grid that cover the tile: all at once for a GPU, and layer by layer for a CPU's caches."""
        box = []
        for inner, corner, side, place, whole in zip(
            self._inner, self._corner, sides, grid, self._scan_shape, strict=True
        ):
            offset = round(place * side) if side < whole else 0
            start = inner.start - (corner + offset) % side
            box.append(slice(start, start + math.ceil((inner.stop - start) / side) * side))
        if self._backend.is_gpu:
            return [(slice(None), *box)]
        return [(slice(None), slice(z, z + sides[0]), *box[1:]) for z in range(box[0].start, box[0].stop, sides[0])]


def _shrinkage(backend: Backend, covariances: Array, freedoms: Array) -> Array:
    """Shrink the singular values so as to leave the least error (Gavish and Donoho 2017)."""
    xp = backend.xp
    powers, columns = xp.linalg.eigh(covariances)
    aspect = covariances.shape[1] / freedoms[:, 0]
    edge = (1 + xp.sqrt(aspect)) ** 2
    powers = xp.maximum(powers, edge)
    gains = xp.sqrt((1 - edge / powers) * (1 - (1 - xp.sqrt(aspect)) ** 2 / powers))
    return (columns * (1 - gains)[:, None]) @ columns.transpose(0, 2, 1)


def _wiener(backend: Backend, covariances: Array, freedoms: Array) -> Array:
    """Wiener's filter, for a signal with the covariance of the first estimate."""
    identity = backend.xp.eye(covariances.shape[1], dtype=np.float32)
    covariances += identity * (_WIENER_NOISE + _RIDGE * covariances)
    return _WIENER_NOISE * backend.xp.linalg.inv(covariances)
