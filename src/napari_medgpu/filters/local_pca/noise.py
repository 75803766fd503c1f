"""The noise of a diffusion scan: its level in each place, and whether it leaves a floor (docs/methods/denoising.md)."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple, TypeAlias

import numpy as np

from napari_medgpu.compute import Array, Backend, Progress, spans
from napari_medgpu.core.volume import Volume
from napari_medgpu.errors import MedGPUError
from napari_medgpu.filters import rician
from napari_medgpu.filters.gaussian import Gaussian
from napari_medgpu.filters.local_pca import blocks
from napari_medgpu.filters.separable import along_axes
from napari_medgpu.filters.values import LARGEST_VALUE

Floor: TypeAlias = Literal["rician", "none", "other"]
"""`other` is left alone. It may be higher than the noise explains, as after averaging or a sum of squares."""

FEWEST_VOLUMES = 10
"""With fewer, no component holds noise alone."""

_VOXELS_PER_VOLUME = 4  # the fewest from which the scan's components can be found
_SAMPLE_VOXELS = 60_000
_BYTES_PER_VALUE = 40
_MOST_GPU_VALUES = 1 << 27
_RANK_TOLERANCE = 1e-13  # of the strongest component's power
_LEAST_FILLED = 2  # voxels of a block for each component of a group
_ABOVE_NOISE = 1.05
_ROUNDS = 12
_PROBED_VOLUMES = 16
_PROBE_STRIDE = 7  # among a block's voxels
_PROBE_BLUR = 0.8  # voxels
_DIM = 2.2  # standard deviations; the mean of a magnitude without signal is 1.91
_FEWEST_DIM = 50
_MANY_ZEROS = 0.12  # of the dim values in the head; rounding gives a magnitude a few percent
_MANY_NEGATIVE = 0.02  # of all dim values; interpolation gives a magnitude fewer
_AIR_CONTRAST = 1.4  # between the brightest volume and a dim one
_HIGH_FLOOR = 2.7  # standard deviations
_FEWEST_AIR_BLOCKS = 5
_AIR_WEIGHT = 0.05  # scanners may suppress the air's noise, which must not lower the map at the head's edge
_MAP_BLUR = 0.6  # blocks


@dataclass(frozen=True, eq=False)
class ScanNoise:
    """All that is learnt from the whole scan. With it, any part is denoised just as it would be within the whole."""

    components: np.ndarray
    """(rank, volumes), orthonormal and the strongest first."""
    n_signal: int
    """How many of them vary more over the whole scan than noise alone would."""
    live: np.ndarray
    """Which volumes have any value."""
    shape: tuple[int, ...]
    spacing_mm: tuple[float, ...]
    levels: np.ndarray
    """The standard deviation in each large block. For a Rician floor, that of the complex signal."""
    sigma: float
    """The median level in the head."""
    floor: Floor

    def sides(self, voxels: int) -> tuple[int, ...]:
        return blocks.sides_for(voxels, self.shape, self.spacing_mm)

    def even(self) -> "ScanNoise":
        """With the typical level everywhere."""
        return replace(self, levels=np.full_like(self.levels, self.sigma))

    def level_in(self, backend: Backend, box: tuple[slice, ...] = (slice(None),) * 3) -> Array:
        """The noise map in a (z, y, x) box: linear between the middles of the blocks."""
        matrices = []
        for length, side, span in zip(self.shape, self.sides(blocks.LARGE), box, strict=True):
            middles = [(part.start + part.stop - 1) / 2 for part in spans(length, side)]
            weights = [np.interp(np.arange(length)[span], middles, one) for one in np.eye(len(middles))]
            matrices.append(backend.upload(np.stack(weights, axis=1), np.float32))
        return along_axes(backend.upload(self.levels[None], np.float32), matrices)[0]


class _Blocks(NamedTuple):
    """What some large blocks show. Each array has a row for a block."""

    spread: np.ndarray
    """The standard deviation of the values as they are."""
    counts: np.ndarray
    values: np.ndarray
    """(blocks, volumes, voxels), for a few of each. NaN where a voxel is not usable."""
    means: np.ndarray
    """The local means around those."""


def obstacle_to_pca(scan: Volume, mask: np.ndarray | None = None) -> str | None:
    """Why the scan's size rules out the method, if it does."""
    if scan.n_frames < FEWEST_VOLUMES:
        return f"it has fewer than {FEWEST_VOLUMES} volumes"
    voxels = math.prod(scan.grid_shape) if mask is None else np.count_nonzero(mask)
    if voxels < max(2 * blocks.LARGE, _VOXELS_PER_VOLUME * scan.n_frames):
        return "it has too few voxels"
    return None


def usable_voxels(backend: Backend, values: Array, live: np.ndarray, mask: np.ndarray | None) -> Array:
    """The voxels of a (volumes, z, y, x) image that lie in the mask, have all their values, and are not all 0."""
    values = values if live.all() else values[backend.upload(np.flatnonzero(live))]
    largest = backend.empty(values.shape[1:])

    def find(planes: slice) -> None:
        largest[planes] = abs(values[:, planes]).max(axis=0)

    backend.across(find, len(largest), values[:, 0].size)
    usable = (largest > 0) & (largest < LARGEST_VALUE)
    return usable if mask is None else usable & backend.upload(mask)


def measure_noise(
    backend: Backend,
    scan: Volume,
    progress: Progress,
    *,
    mask: np.ndarray | None = None,
    sigma: float | None = None,
    floor: Floor | None = None,
    variance_left: float = 1.0,
) -> ScanNoise:
    """Measure what is not given. `progress` only offers the chance to cancel.

    `variance_left` is the share of the noise's variance that an interpolation has left in the scan.
    """
    if obstacle := obstacle_to_pca(scan, mask):
        raise MedGPUError(f"The noise of {scan.name} cannot be told from its signal, since {obstacle}.")
    components, n_signal, order = _components(backend, scan, mask)
    live = np.isin(np.arange(scan.n_frames), order)
    spacing_mm = tuple(scan.spacing_mm.tolist())
    sides = blocks.sides_for(blocks.LARGE, scan.grid_shape, spacing_mm)
    slabs = list(_slabs(backend, scan, sides[0]))
    found: dict[int, _Blocks] = {}

    def survey(slab: slice) -> None:
        values = backend.upload(scan.data[:, slab], np.float32)
        usable = usable_voxels(backend, values, live, None if mask is None else mask[slab])
        found[slab.start] = _survey(backend, values, usable, components, order, sides)

    backend.each(survey, slabs, lambda _: progress.advance(0))
    seen = _Blocks(*(np.concatenate(parts) for parts in zip(*(found[slab.start] for slab in slabs), strict=True)))
    grid = [math.ceil(length / side) for length, side in zip(scan.grid_shape, sides, strict=True)]
    if sigma is None and seen.counts.max() < _LEAST_FILLED * min(blocks.GROUP, len(components)):
        raise MedGPUError(f"The usable voxels of {scan.name} lie too far apart to show its noise. Check any mask.")
    is_measured = seen.spread > 0
    seen = _Blocks(*(part[is_measured] for part in seen))
    seen = seen._replace(spread=seen.spread / math.sqrt(variance_left))
    levels = np.full(grid, sigma or 0.0)
    if is_measured.any():
        brightness = np.nan_to_num(np.fmax.reduce(seen.means, axis=1))
        in_head = brightness >= brightness[brightness != 0].mean() if brightness.any() else brightness == 0
        floor = floor or _floor(seen, in_head)
        if sigma is None:
            own = _complex_sigma(backend, seen) if floor == "rician" else seen.spread
            shares = in_head.mean(axis=1)
            levels = _smooth_map(own, seen.counts * (shares + _AIR_WEIGHT), is_measured.reshape(grid))
            sigma = float(np.median(levels.ravel()[is_measured][shares >= min(0.5, shares.max())]))
    return ScanNoise(components, n_signal, live, scan.grid_shape, spacing_mm, levels, sigma or 0.0, floor or "none")


def _slabs(backend: Backend, scan: Volume, side: int) -> Iterator[slice]:
    """Whole layers of blocks."""
    values = scan.n_frames * side * math.prod(scan.grid_shape[1:])
    most = max(1, _MOST_GPU_VALUES // values) if backend.is_gpu else 1
    layers = backend.how_many_fit(_BYTES_PER_VALUE * values, reserved=backend.budget / 2, most=most)
    yield from spans(scan.grid_shape[0], layers * side)


def _components(backend: Backend, scan: Volume, mask: np.ndarray | None) -> tuple[np.ndarray, int, np.ndarray]:
    """From a sample: the principal components, how many hold signal, and the volumes with values, dimmest first."""
    voxels = math.prod(scan.grid_shape) if mask is None else int(mask.sum())
    stride = max(1, round((voxels / _SAMPLE_VOXELS) ** 0.5))
    values = backend.upload(scan.data[:, :, ::stride, ::stride], np.float32)
    is_finite = abs(values) < LARGEST_VALUE
    live = backend.download((is_finite & (values != 0)).any(axis=(1, 2, 3)))
    if not live.any():
        return np.zeros((0, scan.n_frames)), 0, np.arange(scan.n_frames)
    usable = usable_voxels(backend, values, live, None if mask is None else mask[:, ::stride, ::stride])
    rows = values.reshape(len(values), -1).take(backend.xp.flatnonzero(usable), axis=1)
    rows = rows[backend.upload(np.flatnonzero(live))].astype(np.float64)
    if rows.shape[1] < max(blocks.LARGE / 2, len(rows)) or len(rows) < 2:
        raise MedGPUError(f"{scan.name} has too few usable voxels to show its noise. Check the scan, and any mask.")
    means = rows.mean(axis=1)
    rows -= means[:, None]
    powers, columns = np.linalg.eigh(backend.download(rows @ rows.T))
    kept = columns.T[powers > _RANK_TOLERANCE * powers[-1]][::-1]  # a repeated volume adds no component
    components = np.zeros((len(kept), scan.n_frames))
    components[:, live] = kept
    edge = _ABOVE_NOISE * (1 + math.sqrt(len(rows) / rows.shape[1])) ** 2 * np.median(powers[-len(kept) :])
    return (
        components,
        int(np.count_nonzero(powers > edge)),
        np.flatnonzero(live)[np.argsort(backend.download(means), kind="stable")],
    )


def _survey(
    backend: Backend, values: Array, usable: Array, components: np.ndarray, order: np.ndarray, sides: tuple[int, ...]
) -> _Blocks:
    xp = backend.xp
    shape = values.shape[1:]
    after = [-length % side for length, side in zip(shape, sides, strict=True)]

    def in_blocks(image: Array) -> Array:
        return blocks.cut(blocks.padded(image, (0, 0, 0), after), sides)

    values = xp.where(usable, values[backend.upload(order)], np.float32(0))
    inside = in_blocks(usable[None])
    counts = inside.sum(axis=(1, 2))
    rotated = backend.upload(components[:, order], np.float32) @ values.reshape(len(values), -1)
    spread = xp.zeros_like(counts)
    if len(components):
        spread = _spread(backend, blocks.centred(in_blocks(rotated.reshape(-1, *shape)), inside)[0], counts)
    probed = values[backend.upload(np.linspace(0, len(order) - 1, _PROBED_VOLUMES).round().astype(int))]
    means = Gaussian(backend, shape, np.array([0, _PROBE_BLUR, _PROBE_BLUR]))(probed, usable[None])
    probes = [xp.where(inside > 0, in_blocks(image), np.nan)[:, :, ::_PROBE_STRIDE] for image in (probed, means)]
    return _Blocks(*(backend.download(xp.ascontiguousarray(part)) for part in (spread, counts, *probes)))


def _spread(backend: Backend, centred: Array, counts: Array) -> Array:
    """Each block's noise level, from the eigenvalues that noise alone can reach by the Marchenko-Pastur law.

    It is 0 for a block with too few voxels.
    """
    xp = backend.xp
    freedoms = xp.maximum(counts - 1, 1)[:, None]
    groups = blocks.groups_of(centred.shape[1])
    spectra = [xp.linalg.eigvalsh(blocks.covariances(centred[:, group], freedoms[:, None])) for group in groups]
    variance = backend.upload(np.full(freedoms.shape, np.inf), np.float32)
    for _ in range(_ROUNDS):
        power = xp.zeros_like(freedoms)
        weight = xp.zeros_like(freedoms)
        for spectrum in spectra:
            size = spectrum.shape[1]
            is_noise = spectrum <= variance * (1 + xp.sqrt(size / freedoms)) ** 2
            n_noise = is_noise.sum(axis=1, keepdims=True).astype(np.float32)
            power += (spectrum * is_noise).sum(axis=1, keepdims=True)
            weight += n_noise * xp.maximum(1 - (size - n_noise) / freedoms, 0)  # the signal takes some noise with it
        variance = xp.maximum(power, 0) / xp.maximum(weight, 1e-6)
    return xp.sqrt(variance[:, 0]) * (counts >= _LEAST_FILLED * groups[0].stop)


def _floor(seen: _Blocks, in_head: np.ndarray) -> Floor:
    """Tell by the dim values. Scanners may suppress the air, so zeros count only in the head."""
    ratios = seen.means / seen.spread[:, None, None]
    is_dim = ratios < _DIM
    dim_in_head = seen.values[is_dim & in_head[:, None]]
    if np.count_nonzero(seen.values[is_dim] < 0) > _MANY_NEGATIVE * max(is_dim.sum(), 10 * _FEWEST_DIM):
        return "none"
    if len(dim_in_head) >= _FEWEST_DIM and np.mean(dim_in_head <= 0) > _MANY_ZEROS:
        return "none"
    by_volume = _mean(ratios, axis=2)
    typical = np.median(by_volume, axis=1)
    in_air = typical[(by_volume.max(axis=1) < _AIR_CONTRAST * typical) & ~in_head.any(axis=1)]
    return "other" if len(in_air) >= _FEWEST_AIR_BLOCKS and np.quantile(in_air, 0.25) > _HIGH_FLOOR else "rician"


def _complex_sigma(backend: Backend, seen: _Blocks) -> np.ndarray:
    """A magnitude varies less where it is weak, so its spread understates sigma."""
    xp = backend.xp
    all_means = seen.means.reshape(len(seen.means), -1)
    sigmas = np.empty_like(seen.spread)

    def solve(part: slice) -> None:
        spread = backend.upload(seen.spread[part])
        means = backend.upload(all_means[part])
        is_usable = means == means
        means = xp.where(is_usable, means, 0)
        counts = xp.maximum(is_usable.sum(axis=1), 1)
        sigma = spread / math.sqrt(2 - rician.FLOOR**2)
        for _ in range(_ROUNDS // 2):
            variance = (rician.variance(means / sigma[:, None]) * is_usable).sum(axis=1) / counts
            sigma = spread / xp.sqrt(xp.where(variance > 0, variance, 1))
        sigmas[part] = backend.download(sigma)

    backend.across(solve, *all_means.shape)
    return sigmas


def _mean(values: np.ndarray, axis: int) -> np.ndarray:
    """Of the values that are not NaN, and 0 where there are none."""
    return np.asarray(np.nansum(values, axis=axis) / np.maximum((~np.isnan(values)).sum(axis=axis), 1))


def _smooth_map(levels: np.ndarray, counts: np.ndarray, is_measured: np.ndarray) -> np.ndarray:
    """The levels of the measured blocks on the whole grid of blocks. The others take the nearest one's."""
    from scipy import ndimage

    weights = np.zeros(is_measured.shape)
    weights[is_measured] = counts
    logs = np.zeros(is_measured.shape)
    logs[is_measured] = np.log(levels)
    total = ndimage.gaussian_filter(weights * logs, _MAP_BLUR, mode="nearest")
    weight = ndimage.gaussian_filter(weights, _MAP_BLUR, mode="nearest")
    nearest = tuple(ndimage.distance_transform_edt(~is_measured, return_distances=False, return_indices=True))
    return np.asarray(np.exp(total[nearest] / weight[nearest]))
