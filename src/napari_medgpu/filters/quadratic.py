"""Resampling batches of volumes through an affine map and a quadratic shift along one direction."""

import itertools
from collections.abc import Callable, Sequence
from functools import lru_cache
from pathlib import Path

import numpy as np

from napari_medgpu.compute import Array, Backend, Kernels, blocks, read_source

_THREADS = 256
_LATTICE = np.array(list(itertools.product((-0.7, 0.0, 0.7), repeat=3))).T


def monomials(points: Array) -> list[Array]:
    """The ten terms of a quadratic in the three rows of `points`."""
    a, b, c = points
    return [a * 0 + 1, a, b, c, a * a, b * b, c * c, a * b, a * c, b * c]


def jobs_of(
    shape: Sequence[int],
    matrices: np.ndarray,
    directions: np.ndarray,
    shift: Callable[[np.ndarray], np.ndarray | float],
    gain: Callable[[np.ndarray], np.ndarray | float],
) -> np.ndarray:
    """For each of the (n, 4, 4) matrices, the 29 numbers that tell `sample` how to make one volume.

    The voxel at the index x, in (z, y, x), becomes gain(x) times the value at matrix x + direction shift(x). Both
    functions take (3, m) indices and give what broadcasts to (n, m). They are replaced by the nearest quadratic and
    the nearest linear function.
    """
    count = len(matrices)
    indices, to_quadratic, to_linear = _fitting(tuple(shape))
    shifts = np.broadcast_to(shift(indices), (count, indices.shape[1])) @ to_quadratic
    gains = np.broadcast_to(gain(indices), (count, indices.shape[1])) @ to_linear
    return np.column_stack([matrices[:, :3].reshape(count, 12), np.broadcast_to(directions, (count, 3)), shifts, gains])


@lru_cache(8)
def _fitting(shape: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Some indices, and what takes values there to the coefficients of a quadratic, and of a linear function."""
    halves = np.array(shape)[:, None] / 2
    terms = np.array(monomials(halves * _LATTICE))
    return halves - 0.5 + halves * _LATTICE, np.linalg.pinv(terms), np.linalg.pinv(terms[:4])


def load_kernels(backend: Backend) -> Kernels:
    return backend.load(read_source(Path(__file__).with_suffix(".cu")), ORDER=3)


def sample(
    backend: Backend,
    splines: Array,
    jobs: np.ndarray,
    *,
    field: Array | None = None,
    where: Array | None = None,
    reach: float = np.inf,
) -> Array:
    """One new float32 volume for each of the (n, z, y, x) `splines`, on the same grid.

    Parameters
    ----------
    splines
        The coefficients of cubic B-splines (`affine.spline_matrix`).
    jobs
        A row from `jobs_of` for each, for fewer than 65,536 volumes.
    field : (2, z, y, x) float32, optional
        For all the volumes: a further shift along the direction, and a further gain.
    where : (z, y, x) booleans, optional
        The voxels that are needed. The others become 0.
    reach
        Up to this many voxels beyond the outermost centres the value at the edge is used. Further out it is NaN.
    """
    out = backend.empty(splines.shape)
    rows = backend.upload(jobs, np.float32)
    if backend.is_gpu:
        kernels = load_kernels(backend)
        grid = blocks(out[0].size, _THREADS), len(out)
        kernels.launch("sample_shifted", grid, _THREADS, splines, *out.shape[1:], rows, field, where, reach, out)
        return out
    from napari_medgpu.filters import quadratic_cpu

    field = np.empty((0, 0, 0, 0), np.float32) if field is None else field
    where = np.empty((0, 0, 0), bool) if where is None else where
    quadratic_cpu.sample(splines, rows, field, where, np.float32(reach), out)
    return out
