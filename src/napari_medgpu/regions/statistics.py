"""The mean, median and SD of each region in each frame.

The regions' voxels are gathered once, some frames at a time. All later passes over a region stay in the cache.
"""

from typing import NamedTuple

import numpy as np

from napari_medgpu.compute import Progress, in_threads, spans, to_host
from napari_medgpu.core.volume import Volume
from napari_medgpu.regions.coverage import Coverage
from napari_medgpu.regions.placing import Placed

_VALUES_PER_TASK = 1 << 23


class Statistics(NamedTuple):
    """Each is (frames, regions). The last three are NaN where there is no voxel."""

    voxels: np.ndarray
    mean: np.ndarray
    median: np.ndarray
    sd: np.ndarray


def statistics_of(volume: Volume, regions: Placed, coverage: Coverage, frames: range, counter: Progress) -> Statistics:
    places = regions.places[coverage.possible]
    # A frame is read in the order of memory, and the few values from that are then reordered within the cache.
    ascending, by_region = np.unique(places, return_inverse=True)
    stops = np.append(0, np.cumsum(coverage.possible))[np.cumsum(regions.sizes)]
    bounds = np.append(0, stops).tolist()
    shape = len(frames), len(stops)
    found = Statistics(np.zeros(shape, np.int64), *(np.full(shape, np.nan) for _ in range(3)))
    dtype = np.result_type(volume.data.dtype, np.float32)

    def measure(part: slice) -> None:
        rows = np.empty((part.stop - part.start, len(places)), dtype)
        for row, frame in zip(rows, frames[part], strict=True):
            whole = to_host(volume.data[frame] if volume.ndim == 4 else volume.data).ravel()
            whole.take(ascending, mode="clip").astype(dtype, copy=False).take(by_region, mode="clip", out=row)
            if (lacking := coverage.lacking(frame, row, places)) is not None:
                row[lacking] = np.nan
        for region in np.flatnonzero(np.diff(bounds)).tolist():
            for table, column in zip(found, _of_rows(rows[:, bounds[region] : bounds[region + 1]]), strict=True):
                table[part, region] = column

    parts = spans(len(frames), max(1, _VALUES_PER_TASK // max(1, len(places))))
    in_threads(measure, parts, lambda part: counter.advance(part.stop - part.start))
    return found


def _of_rows(values: np.ndarray) -> Statistics:
    """Of the finite values in each row, which are reordered. Sums are in float64."""
    count = values.shape[1]
    values.partition(count // 2, axis=1)
    upper = values[:, count // 2].astype(np.float64)
    lower = upper if count % 2 else values[:, : count // 2].max(axis=1)
    with np.errstate(invalid="ignore"):
        deviations = values.astype(np.float64)
        deviations -= upper[:, None]
        excess = deviations @ np.ones(count) / count
    if not np.isfinite(excess).all():
        return _of_rows_with_gaps(values)
    # A median lies within one SD of the mean, so this difference loses no digits.
    variance = (deviations[:, None] @ deviations[..., None]).ravel() / count - excess**2
    return Statistics(np.array(count), upper + excess, (lower + upper) / 2, np.sqrt(np.maximum(variance, 0)))


def _of_rows_with_gaps(values: np.ndarray) -> Statistics:
    is_finite = np.isfinite(values)
    counts = is_finite.sum(axis=1)
    ordered = np.sort(np.where(is_finite, values, np.nan), axis=1).astype(np.float64)  # the gaps come last
    rows = np.arange(len(values))
    median = (ordered[rows, (counts - 1) // 2] + ordered[rows, counts // 2]) / 2
    with np.errstate(invalid="ignore"):
        mean = np.nansum(ordered, axis=1) / counts
        return Statistics(counts, mean, median, np.sqrt(np.nansum((ordered - mean[:, None]) ** 2, axis=1) / counts))
