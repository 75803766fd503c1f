"""Affine resampling of batches of volumes on a device."""

from collections.abc import Sequence
from functools import lru_cache, partial
from pathlib import Path
from typing import Literal

import numpy as np

from napari_medgpu.compute import Array, Backend, Kernels, blocks, in_threads, read_source, spans
from napari_medgpu.compute.threads import is_worker

_THREADS = 256
_MOST_PER_LAUNCH = 65535
_VOXELS_PER_TASK = 1 << 17


@lru_cache(16)
def spline_matrix(length: int) -> np.ndarray:
    """Turns values along an axis into the coefficients of the cubic B-spline through them. See `along_axes`."""
    sampling = (4 * np.eye(length) + np.eye(length, k=1) + np.eye(length, k=-1)) / 6
    sampling[0, 0] += 1 / 6  # the values are reflected at the faces
    sampling[-1, -1] += 1 / 6
    return without_tiny_weights(np.linalg.inv(sampling))


def without_tiny_weights(matrix: np.ndarray) -> np.ndarray:
    """As float32, without the entries that change nothing but make a CPU slow by leading to subnormal numbers."""
    return np.where(np.abs(matrix) < 1e-10, 0, matrix).astype(np.float32)


def load_kernels(backend: Backend, order: int) -> Kernels:
    return backend.load(read_source(Path(__file__).with_name("affine.cu")), ORDER=order)


def sample(
    backend: Backend,
    volumes: Array,
    matrices: np.ndarray,
    shape: Sequence[int],
    *,
    order: Literal[0, 1, 3],
    sources: np.ndarray | None = None,
    fill: float = 0.0,
    reach: float | Sequence[float] = 0.5,
    where: Array | None = None,
) -> Array:
    """One new float32 volume of `shape` for each matrix.

    Parameters
    ----------
    volumes : (n, z, y, x) float32 array on the device
        For order 3, spline coefficients (`spline_matrix`) and not values. Each has fewer than 2**31 voxels.
    matrices : (m, 3 or 4, 4) NumPy array
        Each takes an index (z, y, x, 1) of the output to the place in the input that is read for it.
    order : {0, 1, 3}
        Nearest, linear or cubic B-spline.
    sources : (m,) integers, optional
        The volume that each matrix reads; by default the one of its own number.
    fill, reach : float
        Up to `reach` voxels beyond the outermost centres (one number, or one an axis), the value at the edge is used;
        further out, `fill`. A negative reach leaves out a rim.
    where : booleans of `shape` on the device, optional
        The voxels that are needed. The others get `fill`.
    """
    count = len(matrices)
    sources = np.arange(count) if sources is None else sources
    # Each job is a matrix, the reaches and a source: one small transfer.
    jobs = np.column_stack([matrices[:, :3].reshape(count, 12), np.broadcast_to(reach, (count, 3)), sources])
    jobs = backend.upload(jobs, np.float32)
    out = backend.empty((count, *shape))
    if not backend.is_gpu:
        from napari_medgpu.filters import affine_cpu

        needed = np.ones(shape, bool) if where is None else where
        sample_slices = partial(affine_cpu.sample, volumes, jobs, order, np.float32(fill), needed, out)
        slices = shape[0] if is_worker() else max(1, _VOXELS_PER_TASK // max(1, out[:, :1].size))
        in_threads(lambda part: sample_slices(part.start, part.stop), spans(shape[0], slices))
        return out
    kernels = load_kernels(backend, order)
    for part in spans(count, _MOST_PER_LAUNCH):
        grid = blocks(out[0].size, _THREADS), part.stop - part.start
        arguments = volumes, *volumes.shape[1:], jobs[part], fill, where, out[part], *shape
        kernels.launch("sample", grid, _THREADS, *arguments)
    return out
