"""The search for a start: every shift at each of a grid of rotations, scored by how parallel the images' edges are."""

import itertools
from functools import cache

import numpy as np

from napari_medgpu.compute import Array, Backend, Progress, spans
from napari_medgpu.core.rotations import from_vectors
from napari_medgpu.register.linear import loops
from napari_medgpu.register.linear.pyramid import Pyramid

_REACH = 1.6  # of the shifts from the target's centre, in its standard deviations
_NEAR_STEPS = 4
_WEAK_EDGE = 0.005  # a change of value over one step that counts half
_ROTATIONS_AT_ONCE = 600


@cache
def rotations(dimensions: int, most_degrees: float, step_degrees: float) -> np.ndarray:
    """(n, 3, 3) rotations whose vectors lie on a cubic grid. In 2D they are about the third axis."""
    reach = int(most_degrees // step_degrees)
    angles = step_degrees * np.arange(-reach, reach + 1)
    across = angles if dimensions == 3 else [0.0]
    vectors = np.array(list(itertools.product(across, across, angles)))
    vectors = vectors[np.linalg.norm(vectors, axis=1) <= most_degrees]
    return from_vectors(vectors)


def symmetries(centre: np.ndarray, covariance: np.ndarray, dimensions: int) -> np.ndarray:
    """(n, 4, 4): a half and a third of a turn about each principal axis of an object, or in 2D about the third axis."""
    axes = np.linalg.eigh(covariance)[1].T if dimensions == 3 else np.eye(3)[2:]
    matrices = np.tile(np.eye(4), (2 * len(axes), 1, 1))
    matrices[:, :3, :3] = from_vectors(np.concatenate([180 * axes, 120 * axes]))
    matrices[:, :3, 3] = centre - matrices[:, :3, :3] @ centre
    return matrices


def best_starts(
    backend: Backend,
    source: Pyramid,
    target: Pyramid,
    points: Array,
    turns: np.ndarray,
    step_mm: float,
    dimensions: int,
    progress: Progress,
    near: np.ndarray | None = None,
) -> np.ndarray:
    """For each of the (n, 3, 3) `turns` of the source's `points`, a 4x4 matrix with its best shift, best first.

    The source's centre is tried all over the target, or only about the point `near`.
    """
    xp = backend.xp
    normals = _normals(backend, source, points, step_mm)
    offsets = (points - backend.upload(source.centre, np.float32)) / np.float32(step_mm)
    margin = np.zeros(3, int)
    margin[:dimensions] = int(float(xp.sqrt((offsets**2).sum(axis=1)).max()) * np.linalg.norm(turns[0], 2)) + 2
    reach = np.zeros(3, int)
    reach[:dimensions] = np.ceil(_REACH * np.sqrt(np.diag(target.covariance))[:dimensions] / step_mm)
    middle = target.centre
    if near is not None:
        reach[:dimensions] = _NEAR_STEPS
        middle = near
    shifts = tuple((2 * reach + 1).tolist())
    shape = (2 * (reach + margin) + 1).tolist()
    cells = xp.indices(shape, np.float32).reshape(3, -1).T * np.float32(step_mm)
    cells = cells + backend.upload(middle - step_mm * (reach + margin), np.float32)
    field = xp.ascontiguousarray(_normals(backend, target, cells, step_mm).T).reshape(3, *shape)

    scores = np.empty(len(turns))
    best = np.empty(len(turns), int)
    for part in spans(len(turns), _ROTATIONS_AT_ONCE):
        transposed = backend.upload(turns[part].transpose(0, 2, 1), np.float32)
        turned = xp.rint(offsets @ transposed).astype(np.int32) + backend.upload(margin, np.int32)
        turned_normals = xp.ascontiguousarray(normals @ transposed)
        found = loops.match_edges(backend, field, xp.ascontiguousarray(turned), turned_normals, shifts, 1 / dimensions)
        scores[part] = backend.download(found.max(axis=1))
        best[part] = backend.download(found.argmax(axis=1))
        progress.advance(0)
    matrices = np.tile(np.eye(4), (len(turns), 1, 1))
    matrices[:, :3, :3] = turns
    centres = middle + step_mm * (np.column_stack(np.unravel_index(best, shifts)) - reach)
    matrices[:, :3, 3] = centres - turns @ source.centre
    return matrices[np.argsort(-scores, kind="stable")]


def _normals(backend: Backend, image: Pyramid, points: Array, step_mm: float) -> Array:
    """The directions of the gradient. They are shorter than 1 where it is weak, and 0 where there is no value."""
    xp = backend.xp
    probed = image.detail(step_mm).probe(backend, points)
    gradient = xp.where(xp.isnan(probed[:, :1]), np.float32(0), probed[:, 1:]) * np.float32(step_mm)
    return gradient / xp.sqrt((gradient**2).sum(axis=1, keepdims=True) + np.float32(_WEAK_EDGE**2))
