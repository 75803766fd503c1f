"""Finds the rigid or affine matrix between two images: search, refine from coarse to fine, and judge the result."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from napari_medgpu.compute import Backend, Progress, ProgressCallback
from napari_medgpu.core.volume import Volume
from napari_medgpu.errors import MedGPUError
from napari_medgpu.register.linear.pair import SURE_QUALITY, Pair
from napari_medgpu.register.linear.patches import Model
from napari_medgpu.register.linear.symmetry import best_pose

LEAST_QUALITY = 0.06
"""Below this a registration has failed."""
GOOD_QUALITY = 0.12
"""Below this it is in doubt, and the search is widened."""

_LEAST_OVERLAP = 0.2
_FEWEST_PATCHES = 4
_MOST_STRETCH = 2.0
# The largest rotation and the step in degrees, and the quality after which no other search follows.
_SEARCHES = ((60, 15, SURE_QUALITY), (180, 30, GOOD_QUALITY), (84, 12, GOOD_QUALITY), (180, 18, GOOD_QUALITY))


class LinearFit(NamedTuple):
    matrix: np.ndarray
    """Takes points of the fixed image to points of the moving one, in RAS mm."""
    quality: float
    """0 where the images agree no better than by chance, and near 1 where they agree perfectly."""


def find_linear(
    backend: Backend,
    moving: Volume,
    fixed: Volume,
    *,
    model: Model = "affine",
    moving_mask: np.ndarray | None = None,
    fixed_mask: np.ndarray | None = None,
    start: np.ndarray | None = None,
    search: bool = True,
    progress: ProgressCallback | None = None,
    warn: Callable[[str], object] | None = None,
) -> LinearFit:
    """Align two 3D images, or two 2D ones. Raises a `MedGPUError` if that fails.

    The masks are NumPy booleans on their images' grids, and true where voxels count; NaN never does. `start` is a
    matrix like the result. If it leads to a good fit, or without `search`, no other start is tried. `warn` is told if
    the object is so symmetric that another pose fits as well.
    """
    counter = Progress(progress, 4)
    pair = Pair(backend, moving, fixed, moving_mask, fixed_mask, counter)
    counter.advance()
    given = pair.from_ras(np.eye(4) if start is None else start, model)
    best = pair.choose(given[None], model)
    enough = math.inf if start is None else SURE_QUALITY
    has_searched = False
    for most_degrees, step_degrees, enough_after in _SEARCHES if search else ():
        if pair.quality(best) >= enough:
            break
        best = pair.choose(pair.search(given, model, most_degrees, step_degrees), model, rival=best)
        enough = enough_after
        has_searched = True
    counter.advance(2)
    if has_searched and pair.quality(best) >= LEAST_QUALITY:
        best, is_ambiguous = best_pose(pair, best, given, model)
    else:
        best = pair.finish(best, model)
        is_ambiguous = False
    quality = pair.quality(best)
    overlap = pair.overlap(best)
    # Among few patches, a search finds a fair match by luck.
    least = max(LEAST_QUALITY, 1 / math.sqrt(max(pair.separate_patches * overlap, _FEWEST_PATCHES)))
    if cause := _cause_of_failure(best, quality, least, overlap):
        remedy = "give a start, or masks of what both show" if search else "allow the search for a start"
        raise MedGPUError(
            f"The registration of {moving.name} to {fixed.name} failed: {cause}. "
            f"Check that they show the same thing and that their voxel sizes are right, or {remedy}."
        )
    if is_ambiguous and warn is not None:
        warn(
            f"{moving.name} fits {fixed.name} equally well in several poses, as a symmetric object does. The one "
            "that is turned least from the headers was taken. Look at the result, and give a start if it is wrong."
        )
    counter.finish()
    return LinearFit(pair.to_ras(best), quality)


def _cause_of_failure(matrix: np.ndarray, quality: float, least_quality: float, overlap: float) -> str | None:
    stretches = np.linalg.svd(matrix[:3, :3], compute_uv=False)
    if overlap < _LEAST_OVERLAP:
        return "they hardly overlap" if overlap else "they do not overlap"
    if quality < least_quality:
        return f"the best fit has a quality of {quality:.3f}, and {least_quality:.2f} is the least that is trusted"
    if max(stretches[0], 1 / stretches[-1]) > _MOST_STRETCH:
        return f"the best fit changes lengths by more than a factor of {_MOST_STRETCH:g}"
    return None
