"""Resampling batches of volumes through an affine map and a quadratic shift along one direction."""

import itertools
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from napari_medgpu.compute import Array, Backend, blocks, read_source

_THREADS = 256
_LATTICE = np.array(list(itertools.product((-0.7, 0.0, 0.7), repeat=3))).T


def monomials(points: Array) -> list[Array]:
    """The ten terms of a quadratic in the three rows of `points`."""
    a, b, c = points
    return [a * 0 + 1, a, b, c, a * a, b * b, c * c, a * b, a * c, b * c]


def job_of(
    shape: Sequence[int],
    matrix: np.ndarray,
    direction: np.ndarray,
    shift: Callable[[np.ndarray], np.ndarray],
    gain: Callable[[np.ndarray], np.ndarray],
) -> np.ndarray:
    """The 29 numbers that tell `sample` how to make one volume.

    The voxel at the index x, in (z, y, x), becomes gain(x) times the value at matrix x + direction shift(x). Both
    functions take (3, n) indices. They are replaced by the nearest quadratic and the nearest linear function.
    """
    middle = (np.array(shape)[:, None] - 1) / 2
    halves = np.array(shape)[:, None] / 2
    indices = middle + halves * _LATTICE
    terms = np.array(monomials(_LATTICE)).T
    scales = np.array(monomials(halves[:, 0]))
    shifts = np.linalg.lstsq(terms, shift(indices))[0] / scales
    gains = np.linalg.lstsq(terms[:, :4], gain(indices))[0] / scales[:4]
    return np.concatenate([matrix[:3].ravel(), direction, shifts, gains])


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
        A row from `job_of` for each, for fewer than 65,536 volumes.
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
        kernels = backend.load(read_source(Path(__file__).with_suffix(".cu")), ORDER=3)
        grid = blocks(out[0].size, _THREADS), len(out)
        kernels.launch("sample_shifted", grid, _THREADS, splines, *out.shape[1:], rows, field, where, reach, out)
        return out
    from napari_medgpu.filters import quadratic_cpu

    field = np.empty((0, 0, 0, 0), np.float32) if field is None else field
    where = np.empty((0, 0, 0), bool) if where is None else where
    quadratic_cpu.sample(splines, rows, field, where, np.float32(reach), out)
    return out
