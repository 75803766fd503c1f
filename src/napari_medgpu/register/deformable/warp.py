"""`find_warp`: the deformable stage of a registration."""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from napari_medgpu.compute import Array, Backend, Progress, ProgressCallback
from napari_medgpu.core.volume import Volume
from napari_medgpu.errors import MedGPUError
from napari_medgpu.register.deformable import contrast, fields, solver
from napari_medgpu.register.deformable.pyramid import Raster, Scan, prepare, regridded, sampling_stride
from napari_medgpu.register.deformable.solver import Correlation, Level, Pair, Schedule

WITHIN_CONTRAST = Schedule(iterations=(30, 50, 100, 100, 100), coarsest_length=10, is_signed=True)
# Thin layers blur into different shapes in different contrasts, so the coarsest level misleads, and fewer edges match.
ACROSS_CONTRASTS = Schedule(iterations=(30, 50, 50, 50), coarsest_length=32, rate=0.3, field_sigma=1.2)
REDRAWN = replace(ACROSS_CONTRASTS, iterations=(15, 50, 50, 50), is_signed=True)

_LEAST_SIGNED_SHARE = 0.97  # T1 scans of different people give 0.99 or more; T1 with PD, T2 or EPI, 0.4 to 0.8
_LEAST_REDRAWN_SHARE = 0.93
_MOST_COMPARED_VOXELS = 2e6
_MARGIN = 5  # voxels: the reach of the correlation's box and of the force's smoothing
_LARGEST_BOX = 0.8  # of the grid
_BYTES_PER_IMAGE_VOXEL = 12
_BYTES_PER_RESULT_VOXEL = 48
_MOST_VOXELS = (1 << 31) // 3


@dataclass(frozen=True)
class WarpQuality:
    across_contrasts: bool
    """Whether the images were found to differ in contrast, which makes the warp stiffer."""
    correlation_before: float
    correlation: float
    """The mean size of the local correlation, from 0 to 1, where the fixed image has structure."""
    least_jacobian: float
    """Of the warp without the matrix, over the whole grid. It is always above 0."""
    sd_log_jacobian: float
    """Over the fixed image's foreground."""
    inverse_error_voxels: float
    """99% of the foreground's voxels come back this near after the warp and then its inverse."""


class Warp(NamedTuple):
    displacement: np.ndarray
    """u in y = matrix @ (x + u(x)): float32 (3, z, y, x) in RAS mm. A 2D image has one plane."""
    inverse_displacement: np.ndarray
    """w in x = p + w(p), where p = x + u(x), on the same grid."""
    quality: WarpQuality
    affine: np.ndarray
    """Of that grid: the fixed image's, or a coarser one of the same extent."""


def find_warp(
    backend: Backend,
    moving: Volume,
    fixed: Volume,
    matrix: np.ndarray,
    *,
    moving_mask: np.ndarray | None = None,
    fixed_mask: np.ndarray | None = None,
    smoothness: float = 1.0,
    schedule: Schedule | None = None,
    on_fixed_grid: bool = True,
    progress: ProgressCallback | None = None,
) -> Warp:
    """Find the warp, without folds, that best matches two 2D or 3D images of any contrasts.

    Parameters
    ----------
    matrix
        The linear fit, from fixed points to moving points in RAS mm.
    moving_mask, fixed_mask
        Booleans on each image's grid, true where it counts. What lies outside, such as a lesion, has no influence.
    smoothness
        A factor on the width by which the field is smoothed at each step.
    schedule
        In place of the one that is chosen by whether the images have the same contrast.
    on_fixed_grid
        If False, the field of a coarser moving image keeps the coarse grid on which it was found.
    """
    for volume in (moving, fixed):
        if volume.n_frames > 1:
            raise MedGPUError(f"{volume.name} is 4D, but a warp needs a 2D or 3D image. Choose a frame, or their mean.")
        check_grid(volume)
    grid = Raster.of(fixed)
    moving_grid = Raster.of(moving)
    # Detail that only one image has cannot be matched.
    moving_mm = moving_grid.finest_mm / solver.magnification(matrix, moving_grid)
    finest_mm = moving_mm if moving_mm > 1.4 * grid.finest_mm else grid.finest_mm
    _check_memory(backend, moving_grid, grid, grid.coarsened(finest_mm))
    fixed_scan = prepare(backend, fixed.data, grid, fixed_mask, fixed.name)
    moving_scan = prepare(backend, moving.data, moving_grid, moving_mask, moving.name)

    stiff_levels = solver.plan_levels(grid, finest_mm, ACROSS_CONTRASTS)
    likeness = _likeness(backend, moving_scan, fixed_scan, matrix, stiff_levels[0])
    if likeness.size == 0:
        raise MedGPUError(f"{moving.name} and {fixed.name} do not overlap. Check their positions and their masks.")
    matched, usual = _by_contrast(backend, moving_scan, fixed_scan, matrix, stiff_levels, likeness)
    across_contrasts = usual is not WITHIN_CONTRAST
    schedule = schedule or usual
    schedule = replace(schedule, field_sigma=smoothness * schedule.field_sigma)

    levels = solver.plan_levels(grid, finest_mm, schedule)
    box = _box_of_object(backend, fixed_scan) if levels[-1].grid.shape == grid.shape and len(levels) > 1 else None
    if box is None:
        counter = Progress(progress, solver.work_of(levels))
        field, pair = solver.solve(backend, moving_scan, matched, matrix, levels, schedule, counter)
        before, after = (pair.correlation(own).size for own in (solver.no_field(backend, levels[-1].grid), field))
        del pair
    else:
        field, before, after = _solved_in_box(backend, moving_scan, matched, matrix, levels, schedule, box, progress)
    del moving_scan, matched

    if not on_fixed_grid:
        grid = levels[-1].grid
        fixed_scan = fixed_scan.reduced(backend, grid, levels[-1].detail_mm)
    field = regridded(backend, field, levels[-1].grid, grid)
    fields.unfold(backend, field, grid)
    inverse = fields.invert(backend, field)
    quality = WarpQuality(across_contrasts, before, after, *_regularity(backend, field, inverse, fixed_scan))
    return Warp(_in_mm(backend, field, grid), _in_mm(backend, inverse, grid), quality, grid.affine)


def _likeness(backend: Backend, moving: Scan, fixed: Scan, matrix: np.ndarray, level: Level) -> Correlation:
    return Pair(backend, moving, fixed, matrix, level).correlation(solver.no_field(backend, level.grid))


def _by_contrast(
    backend: Backend, moving: Scan, fixed: Scan, matrix: np.ndarray, levels: list[Level], likeness: Correlation
) -> tuple[Scan, Schedule]:
    """The image with which to match `moving`, and how. `likeness` is that of the two at the coarsest level."""
    small = [level for level in levels[1:] if math.prod(level.grid.shape) <= _MOST_COMPARED_VOXELS]
    level = [levels[0], *small][-1]
    reduced, warped, weight = Pair(backend, moving, fixed, matrix, level).images(solver.no_field(backend, level.grid))
    has_like_edges = likeness.signed >= _LEAST_SIGNED_SHARE * likeness.size
    if has_like_edges and not contrast.differ_in_histogram(backend, reduced, warped, weight):
        return fixed, WITHIN_CONTRAST
    if contrast.is_bare(backend, fixed):
        redrawn = contrast.redrawn(backend, fixed, level, warped, weight)
        likeness = _likeness(backend, moving, redrawn, matrix, levels[0])
        if likeness.signed > _LEAST_REDRAWN_SHARE * likeness.size:
            return redrawn, REDRAWN
    return fixed, ACROSS_CONTRASTS


def _box_of_object(backend: Backend, fixed: Scan) -> tuple[slice, ...] | None:
    """The voxels that are not 0 and a margin, if leaving out the others saves much."""
    box = []
    for others in (1, 2), (0, 2), (0, 1):
        profile = backend.download(fixed.values.max(axis=others))
        used = np.flatnonzero(profile)
        box.append(slice(max(int(used[0]) - _MARGIN, 0), min(int(used[-1]) + 1 + _MARGIN, len(profile))))
    voxels = math.prod(part.stop - part.start for part in box)
    return tuple(box) if voxels < _LARGEST_BOX * fixed.values.size else None


def _solved_in_box(
    backend: Backend,
    moving: Scan,
    fixed: Scan,
    matrix: np.ndarray,
    levels: list[Level],
    schedule: Schedule,
    box: tuple[slice, ...],
    progress: ProgressCallback | None,
) -> tuple[Array, float, float]:
    """The field, and the correlation before and after. The finest level takes most time, and works only in `box`."""
    *coarse, finest = levels
    inner = fixed.cropped(backend, box)
    finest = replace(finest, grid=inner.grid)
    counter = Progress(progress, solver.work_of([*coarse, finest]))
    field = solver.solve(backend, moving, fixed, matrix, coarse, schedule, counter)[0]
    field = regridded(backend, field, coarse[-1].grid, fixed.grid)
    part = field[:, box[0], box[1], box[2]].copy()
    pair = Pair(backend, moving, inner, matrix, finest)
    pair.improve(part, schedule, counter)
    before, after = (pair.correlation(own).size for own in (solver.no_field(backend, inner.grid), part))
    del pair
    part -= field[:, box[0], box[1], box[2]]
    for axis, (span, length) in enumerate(zip(box, fixed.grid.shape, strict=True), 1):
        nearest = np.clip(np.arange(length), span.start, span.stop - 1) - span.start
        part = part.take(backend.upload(nearest), axis=axis)  # the change at the box's faces goes on beyond them
    field += part
    return field, before, after


def check_grid(volume: Volume) -> None:
    """Refuse a grid that cannot be warped."""
    if sum(length > 1 for length in volume.grid_shape) < 2:
        raise MedGPUError(f"{volume.name} is a single line of voxels. Give a 2D or 3D image.")
    if math.prod(volume.grid_shape) > _MOST_VOXELS:
        raise MedGPUError(f"{volume.name} has over {_MOST_VOXELS:,} voxels. Crop it, or resample it to larger ones.")


def _check_memory(backend: Backend, moving: Raster, fixed: Raster, finest: Raster) -> None:
    images = _BYTES_PER_IMAGE_VOXEL * (math.prod(moving.shape) + math.prod(fixed.shape))
    solving = solver.BYTES_PER_VOXEL * math.prod(finest.shape)
    backend.how_many_fit(max(solving, _BYTES_PER_RESULT_VOXEL * math.prod(fixed.shape)), reserved=images)


def _regularity(backend: Backend, field: Array, inverse: Array, fixed: Scan) -> tuple[float, float, float]:
    """The least Jacobian, the SD of its logarithm and the inverse's error. The last two are from an even sample."""
    stride = sampling_stride(fixed.values.size)
    foreground = backend.download(fixed.values.ravel()[::stride]) > contrast.FOREGROUND
    if fixed.weight is not None:
        foreground &= backend.download(fixed.weight.ravel()[::stride]) > 0
    foreground |= not foreground.any()
    jacobian = fields.jacobians(backend, field)[0]
    spread = np.log(backend.download(jacobian.ravel()[::stride])[foreground]).std()
    misses = backend.download(fields.compose(backend, field, inverse).reshape(3, -1)[:, ::stride])[:, foreground]
    return float(jacobian.min()), float(spread), float(np.percentile(np.linalg.norm(misses, axis=0), 99))


def _in_mm(backend: Backend, field: Array, grid: Raster) -> np.ndarray:
    axes = backend.upload(grid.affine[:3, :3], np.float32)
    return backend.download(axes @ field.reshape(3, -1)).reshape(field.shape)
