"""A few small blocks that stand for a scan of any size, so that estimates cost little and read little."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from napari_medgpu.compute import Array, is_dask, to_host
from napari_medgpu.filters.values import LARGEST_VALUE, largest_size

_MIDDLE = (0.2, 0.7)  # quantiles; unlike a median, the mean between them is not held to the steps of integer data
_MIDDLE_OF_A_NORMAL = 0.61274
_TAIL_OF_A_NORMAL = 1.64485  # a tenth of the sizes are larger
_LEAST_IN_A_BLOCK = 50
_LEAST_DIFFERENCES = 200  # for an error of about 15%
_PLENTY = 100_000
_OVERLAP = 2  # what a second difference loses of a block


@dataclass(frozen=True)
class Sample:
    """Blocks on a regular grid of cells in space, the same every time. They cover a small image."""

    values: np.ndarray
    """(t, z, y, x, block) float32, with NaN for every unusable voxel. Blocks come last to make NumPy's loops long."""
    centres: tuple[np.ndarray, ...]
    """Of the cells along z, y and x, in voxels."""
    is_whole: bool
    frames: np.ndarray
    """(t, 1, 1, 1, block): the number of each frame in the scan."""


def take_sample(
    data: Array,
    mask: np.ndarray | None,
    frames: int,
    block_voxels: int,
    most_voxels: int,
    *,
    first_frames: int | None = None,
) -> Sample:
    """Blocks of `frames` frames by about `block_voxels`, from an image with 2 to 4 axes, or its `first_frames`."""
    n_frames, *grid = (1, 1, *data.shape)[-4:]
    n_frames = first_frames or n_frames
    size = _share_out(grid, block_voxels)
    covering = [math.ceil((n - _OVERLAP) / (s - _OVERLAP)) if n > s else 1 for n, s in zip(grid, size, strict=True)]
    frames = min(n_frames, max(frames, most_voxels // (math.prod(size) * math.prod(covering))))
    counts = _share_out(covering, max(1, most_voxels // (frames * math.prod(size))))
    # Few blocks lie in the middles of their cells; enough to cover the axis reach from end to end.
    starts = [
        np.linspace(spare := max(0, (n / count - s) / 2), n - s - spare, count).round().astype(int)
        for n, s, count in zip(grid, size, counts, strict=True)
    ]
    offsets = np.random.default_rng(0).integers(0, n_frames - frames + 1, math.prod(counts))
    boxes = [
        tuple(slice(int(start), int(start) + s) for start, s in zip((t, *corner), (frames, *size), strict=True))
        for t, corner in zip(offsets, itertools.product(*starts), strict=True)
    ]
    blocks = [data[box[-len(data.shape) :]] for box in boxes]
    if is_dask(data):
        import dask

        blocks = dask.compute(*blocks)  # together, so that a chunk is read once
    values = np.empty((len(boxes), frames, *size), np.float32)
    with np.errstate(over="ignore"):
        for block, box, into in zip(blocks, boxes, values, strict=True):
            into[...] = to_host(block)
            if mask is not None:
                into[:, ~mask.reshape(grid)[box[1:]]] = np.nan
    if not largest_size(values) < LARGEST_VALUE:
        values[~(np.abs(values) < LARGEST_VALUE)] = np.nan
    centres = tuple(start + (s - 1) / 2 for start, s in zip(starts, size, strict=True))
    is_whole = counts == covering and frames == n_frames
    numbers = np.arange(frames).reshape(-1, 1, 1, 1, 1) + offsets
    return Sample(np.ascontiguousarray(np.moveaxis(values, 0, -1)), centres, is_whole, numbers)


def _share_out(limits: Sequence[int], product: int) -> list[int]:
    """Numbers as equal as their limits allow, with about that product."""
    numbers = list(limits)
    left = float(product)
    for remaining, axis in enumerate(np.argsort(limits, kind="stable"), -len(limits)):
        numbers[axis] = max(1, min(limits[axis], round(left ** (-1 / remaining))))
        left /= numbers[axis]
    return numbers


def shifted(values: Array, axis: int, start: int, length: int) -> Array:
    return values[(slice(None),) * axis + (slice(start, start + length),)]


def second_differences(values: np.ndarray, lags: dict[int, int]) -> np.ndarray:
    """Along each axis in turn, with its lag. That removes nearly all anatomy, and keeps white noise's variance."""
    for axis, lag in lags.items():
        for _ in range(2):
            length = values.shape[axis] - lag
            values = shifted(values, axis, lag, length) - shifted(values, axis, 0, length)
    return values * np.float32(6 ** (-len(lags) / 2))


def axes_with_room(values: np.ndarray, axes: list[int]) -> list[int]:
    """As many of the axes as leave enough `second_differences` without NaN; all of them if no choice does."""
    usable = ~np.isnan(values)

    def room(chosen: tuple[int, ...]) -> int:
        left = usable
        for axis in chosen * 2:
            left = shifted(left, axis, 0, left.shape[axis] - 1) & shifted(left, axis, 1, left.shape[axis] - 1)
        return int(np.count_nonzero(left))

    for count in range(len(axes), 0, -1):
        most, best = max((room(chosen), chosen) for chosen in itertools.combinations(axes, count))
        if most >= _LEAST_DIFFERENCES:
            return list(best)
    return axes


def local_means(values: np.ndarray, lags: dict[int, int]) -> np.ndarray:
    """The mean of the voxels in each of `second_differences`."""
    for axis, lag in lags.items():
        for _ in range(2):
            length = values.shape[axis] - lag
            values = shifted(values, axis, lag, length) + shifted(values, axis, 0, length)
    return values * np.float32(4.0 ** -len(lags))


def thinning(count: int, most: int = _PLENTY) -> slice:
    """Picks about `most` of `count` items, with a prime step that no block's shape keeps time with."""
    return slice(None, None, next((step for step in (1, 7, 13, 29, 61, 127) if count / step < 3 * most), 251))


def spread(values: np.ndarray) -> float:
    """The standard deviation of normal values around 0, robust against a minority of others. NaN if there are none."""
    some = values.ravel()[thinning(values.size)]
    if np.count_nonzero(~np.isnan(some)) < _PLENTY // 8:
        some = values[~np.isnan(values)]
    return float(spreads(some[:, None])[0][0]) if len(some) else math.nan


def normal_blocks(differences: np.ndarray, tolerance: float) -> tuple[np.ndarray, bool]:
    """Which blocks hold noise alone, and whether enough do; if not, those that come nearest are returned.

    Anatomy gives a block more large differences, for its small ones, than a normal distribution has.
    """
    columns = differences.reshape(-1, differences.shape[-1])
    sizes = np.sort(np.abs(columns[thinning(len(columns), 1000)].T, order="C"), axis=1)
    counts = np.count_nonzero(~np.isnan(sizes), axis=1)
    large = sizes[np.arange(len(sizes)), 9 * counts // 10] / _TAIL_OF_A_NORMAL
    middle = _middles(sizes, counts)
    usable = (counts >= _LEAST_IN_A_BLOCK) & (middle > 0)
    if not usable.any():
        return ~usable, False
    excess = np.where(usable, large / np.where(usable, middle, 1) - 1, np.inf)
    nearest = float(np.quantile(excess[usable], 0.25))
    return excess <= max(tolerance, nearest), nearest <= tolerance


def spreads(columns: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """`spread` of each column, and the number of values in it."""
    sizes = np.sort(np.abs(columns.T, order="C"), axis=1)  # NaN last
    counts = np.count_nonzero(~np.isnan(sizes), axis=1)
    return _middles(sizes, counts), counts


def _middles(sizes: np.ndarray, counts: np.ndarray) -> np.ndarray:
    bounds = zip(sizes, (_MIDDLE[0] * counts).astype(int), np.ceil(_MIDDLE[1] * counts).astype(int), strict=True)
    middles = [row[start:stop].mean(dtype=float) if stop else math.nan for row, start, stop in bounds]
    return np.array(middles) / _MIDDLE_OF_A_NORMAL
