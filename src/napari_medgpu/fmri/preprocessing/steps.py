"""The steps of preprocessing, each one pass over a `Series`."""

import numpy as np

from napari_medgpu.compute import Array
from napari_medgpu.filters.gaussian import Gaussian
from napari_medgpu.filters.trends import cubic_trends
from napari_medgpu.filters.values import LARGEST_VALUE
from napari_medgpu.fmri.preprocessing.series import Series
from napari_medgpu.fmri.preprocessing.slice_timing import Shift
from napari_medgpu.register.rigid.motion import MotionCorrector


def fill_missing(series: Series) -> np.ndarray:
    """Give NaN and infinite values their voxel's mean, or 0 if it has none. Returns the voxels that have one."""
    backend = series.backend
    xp = series.backend.xp
    measured = np.empty(series.grid_shape, bool)

    def work(courses: Array, box: tuple[slice, ...]) -> Array:
        finite = abs(courses) <= LARGEST_VALUE
        count = finite.sum(axis=0)
        mean = xp.where(finite, courses, np.float32(0)).sum(axis=0, dtype=np.float64) / xp.maximum(count, 1)
        measured[box] = backend.download(count > 0).reshape(measured[box].shape)
        return xp.where(finite, courses, mean.astype(np.float32))

    series.each_courses(work)
    return measured


def replace_first(series: Series, others: np.ndarray) -> None:
    """Put these volumes in the place of as many at the run's start."""

    def work(volumes: Array, numbers: slice) -> Array | None:
        if numbers.start >= len(others):
            return None
        volumes = volumes.copy()
        volumes[: len(others) - numbers.start] = series.backend.upload(others[numbers])
        return volumes

    series.each_volumes(work, 8 * series.voxels)


def estimate_motion(series: Series, corrector: MotionCorrector, reference: int | None) -> tuple[np.ndarray, np.ndarray]:
    """Each volume's pose, and the numbers of those that could not be aligned and have the nearest good one's.

    `reference` is the number of the corrector's reference, if that is one of the volumes.
    """
    poses = np.empty((series.frames, 4, 4))
    trusted = np.empty(series.frames, bool)

    def work(volumes: Array, numbers: slice) -> None:
        poses[numbers], trusted[numbers] = corrector.estimate(volumes)

    series.each_volumes(work, corrector.bytes_per_volume)
    if reference is not None:
        poses[reference] = np.eye(4)
        trusted[reference] = True
    good = np.flatnonzero(trusted)
    failed = np.flatnonzero(~trusted)
    if len(good):
        poses[failed] = poses[good[np.searchsorted((good[:-1] + good[1:]) / 2, failed)]]
    return poses, failed


def shift_slices(series: Series, axis: int, fractions: np.ndarray) -> None:
    """Give each slice the values that it has that fraction of a volume later."""

    def work(courses: Array, box: tuple[slice, ...]) -> Array | None:
        fraction = fractions[box[axis].start]
        return Shift(series.backend, series.frames, fraction)(courses) if fraction else None

    series.each_courses(work, axis)


def undo_motion(series: Series, corrector: MotionCorrector, poses: np.ndarray) -> np.ndarray:
    """Resample each volume. Returns the voxels that never left the field of view."""
    in_view = np.ones(series.grid_shape, bool)

    def work(volumes: Array, numbers: slice) -> Array:
        in_view[~corrector.always_in_view(poses[numbers])] = False
        return corrector.undo(volumes, poses[numbers])

    series.each_volumes(work, 20 * series.voxels)
    return in_view


def mean_volume(series: Series) -> np.ndarray:
    mean = np.empty(series.grid_shape, np.float32)

    def work(courses: Array, box: tuple[slice, ...]) -> None:
        mean[box] = series.backend.download(courses.mean(axis=0, dtype=np.float64)).reshape(mean[box].shape)

    series.each_courses(work)
    return mean


def smooth(series: Series, sigma_voxels: np.ndarray, mask: np.ndarray | None) -> None:
    gaussian = Gaussian(series.backend, series.grid_shape, sigma_voxels)
    inside = None if mask is None else series.backend.upload(mask[None])
    series.each_volumes(lambda volumes, _: gaussian(volumes, inside), Gaussian.BYTES_PER_VOXEL * series.voxels)


def detrend(series: Series) -> None:
    """Remove each voxel's cubic trend, and keep its mean."""
    trends = series.backend.upload(cubic_trends(series.frames), np.float32)
    # The trends have no mean, so taking off the first value changes only the rounding, which it makes far smaller.
    series.each_courses(lambda courses, _: courses - trends @ (trends.T @ (courses - courses[0])))
