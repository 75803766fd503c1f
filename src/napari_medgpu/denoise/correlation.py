"""How alike the noise of nearby voxels is, as in CT and in resampled images. It is taken as a product over the axes."""

import math
from dataclasses import dataclass

import numpy as np

from napari_medgpu.compute import Array, in_threads, to_host
from napari_medgpu.denoise.sample import normal_blocks, second_differences, shifted, spread
from napari_medgpu.errors import MedGPUError
from napari_medgpu.filters.values import LARGEST_VALUE

_LONGEST_LAG = 7
_LEVEL = 0.07  # variances at two lags that differ by less than this share have levelled off
_NEGLIGIBLE = 0.1  # a correlation that costs the filter nothing
_TAIL, _QUIET_TAIL = 0.1, 0.3  # by which a block of noise alone may exceed a normal distribution's
_SLACK = 0.04
_LEAST_PAIRS = 100
_REGION_VOXELS = 2_000_000


def probe_lags(shape: tuple[int, ...], axes: list[int]) -> dict[int, int]:
    """Lags at which second differences keep most of correlated noise."""
    return {axis: 2 if shape[axis] >= 5 else 1 for axis in axes}


def share_kept(correlation: dict[int, np.ndarray], lags: dict[int, int]) -> float:
    """Of the noise's standard deviation, by `second_differences`."""
    rows = {axis: np.concatenate([[1], correlation.get(axis, []), np.zeros(2 * lag)]) for axis, lag in lags.items()}
    return math.prod(math.sqrt(1 - (4 * rows[a][lag] - rows[a][2 * lag]) / 3) for a, lag in lags.items())


@dataclass(frozen=True)
class Correlation:
    """What was measured, and the signs that it is the noise's rather than the anatomy's."""

    rows: dict[int, np.ndarray]
    is_normal: bool
    """Whether the differences are normally distributed in enough blocks."""
    levels_off: bool
    """Whether it ends within a few voxels along every axis."""
    level: float
    """The spread of the second differences over `probe_lags`."""


def from_differences(values: np.ndarray, axes: list[int], *, is_quiet: bool) -> Correlation:
    """Measure the correlation in a `Sample`'s values.

    Second differences along the other axes, time above all, remove the anatomy. The variance of one more along this
    axis is then proportional to 1 - (4 r(lag) - r(2 lag)) / 3. For noise it levels off as the lag grows; for anatomy it
    keeps rising. `is_quiet` says that most anatomy has already been removed. Only blocks that look like
    noise alone are used.
    """
    differences = second_differences(values, probe_lags(values.shape, axes))
    normal, enough = normal_blocks(differences, _QUIET_TAIL if is_quiet else _TAIL)
    values = np.ascontiguousarray(values[..., normal])

    def along(axis: int) -> tuple[np.ndarray, bool]:
        detail = second_differences(values, probe_lags(values.shape, [other for other in axes if other != axis]))
        variances: list[float] = []
        for lag in range(1, min(_LONGEST_LAG, (values.shape[axis] - 1) // 2) + 1):
            if not (variance := spread(second_differences(detail, {axis: lag})) ** 2) > 0:
                break
            variances.append(variance)
            if lag > 1 and abs(variances[-2] / variance - 1) < _LEVEL:
                row = _solve(variances)  # a reconstruction or a resampling leaves no slower fall than an exponential
                return row, is_quiet or row[2:].max(initial=0) < row[0] ** 3 + _SLACK
        if axis == 0 or len(variances) < 2:  # motion, or an axis too short to tell
            return np.zeros(0), True
        return _solve(variances), len(variances) < 4

    found = dict(zip(axes, in_threads(along, axes), strict=True))
    rows = _significant({axis: row for axis, (row, _) in found.items()})
    levels_off = all(levelled for _, levelled in found.values())
    return Correlation(rows, enough, levels_off, spread(differences[..., normal]))


def _solve(variances: list[float]) -> np.ndarray:
    """Correlations from the variances at lags 1, 2, ..., given that none is left at the last."""
    row = np.zeros(2 * len(variances))
    for lag in range(len(variances) - 1, 0, -1):
        row[lag] = 0.75 * (1 - variances[lag - 1] / variances[-1]) + row[2 * lag] / 4
    return row[1 : len(variances)]


def _significant(correlation: dict[int, np.ndarray]) -> dict[int, np.ndarray]:
    return {axis: row for axis, row in correlation.items() if len(row) and np.abs(row).max() > _NEGLIGIBLE}


def from_region(
    data: Array, region: np.ndarray, axes: list[int], frame_levels: np.ndarray | None
) -> tuple[dict[int, np.ndarray], float, np.ndarray]:
    """The correlation and standard deviation in a region that holds only noise, and the mean of each frame there.

    A region drawn on one slice is compared with the slices beside it. Each frame is divided by its level.
    """
    values, inside = _read_region(data, region)
    if frame_levels is not None:
        values /= frame_levels[: len(values), None, None, None]
    own = np.where(inside, values, np.nan)
    wide = sorted(range(1, 4), key=lambda axis: np.count_nonzero(~np.isnan(_steps(own, axis, 1))), reverse=True)
    if np.count_nonzero(~np.isnan(_steps(own, wide[1], 1))) < _LEAST_PAIRS:
        raise MedGPUError("The noise region has too few usable voxels. Mark a patch of at least 12 by 12.")
    correlation = {}
    for axis in axes:
        across = next(other for other in wide if other != axis)  # steps along it remove the mean and any shading
        detail = _steps(own, across, 1)
        beside = _steps(values, across, 1)
        row = []
        for lag in range(1, min(_LONGEST_LAG, values.shape[axis])):
            length = values.shape[axis] - lag
            for first, second in ((detail, detail), (detail, beside), (beside, detail)):
                a = shifted(first, axis, 0, length)
                b = shifted(second, axis, lag, length)
                if (pairs := np.count_nonzero(~np.isnan(a + b))) >= _LEAST_PAIRS:
                    break
            together = _deviation(a + b) ** 2
            apart = _deviation(a - b) ** 2
            if pairs < _LEAST_PAIRS or not abs(together - apart) > max(0.03, 2 / pairs**0.5) * (together + apart):
                break
            row.append((together - apart) / (together + apart))
            if lag > 3 and abs(row[-1]) > 0.8 * abs(row[-2]):  # it has stopped falling: chance, or shading
                row = row[:-2]
                break
        correlation[axis] = np.array(row)
    lag = len(correlation.get(wide[0], ())) + 1
    while np.count_nonzero(~np.isnan(_steps(own, wide[0], lag))) < _LEAST_PAIRS:
        lag -= 1
    left = 1 - np.append(correlation.get(wide[0], np.zeros(0)), 0)[lag - 1]
    sigma = _deviation(_steps(own, wide[0], lag)) / math.sqrt(2 * max(left, 0.01))
    usable = ~np.isnan(own)
    means = np.nansum(own, axis=(1, 2, 3)) / np.maximum(1, usable.sum(axis=(1, 2, 3)))
    return _significant(correlation), sigma, means[usable.any(axis=(1, 2, 3))]


def _read_region(data: Array, region: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """(t, z, y, x) values around the region, or around one of its voxels if it is large, and the region there."""
    region = region.reshape((1, *region.shape)[-3:])
    box = [np.flatnonzero(region.any(axis=tuple({0, 1, 2} - {axis})))[[0, -1]] for axis in range(3)]
    frames = min(data.shape[0], 2 * _LONGEST_LAG) if len(data.shape) == 4 else 1
    if frames * math.prod(int(last - first) + 1 for first, last in box) > _REGION_VOXELS:
        z = int(region.sum(axis=(1, 2)).argmax())
        y = int(region[z].sum(axis=1).argmax())
        row = np.flatnonzero(region[z, y])
        middle = np.array([z, y, row[len(row) // 2]])
        box = [np.clip([at - half, at + half], *ends) for at, half, ends in zip(middle, (8, 48, 48), box, strict=True)]
    spans = tuple(slice(max(0, int(first) - _LONGEST_LAG), int(last) + 1 + _LONGEST_LAG) for first, last in box)
    inside = region[spans]
    values = to_host(data[(slice(frames), *spans)[-len(data.shape) :]]).astype(float).reshape(frames, *inside.shape)
    return np.where(np.abs(values) < LARGEST_VALUE, values, np.nan), inside


def _steps(values: np.ndarray, axis: int, lag: int) -> np.ndarray:
    length = max(0, values.shape[axis] - lag)
    return np.asarray(shifted(values, axis, lag, length) - shifted(values, axis, 0, length))


def _deviation(values: np.ndarray) -> float:
    """The standard deviation without outliers: in a small region a median would be too uncertain."""
    values = values[~np.isnan(values)]
    if not len(values):
        return 0.0
    values = values - np.median(values)
    return float(values[np.abs(values) <= 4 * (spread(values) or np.inf)].std())
