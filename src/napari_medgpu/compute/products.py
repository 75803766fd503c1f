"""Large matrix products on all cores. A job's BLAS has one thread, since most of its work is in threads of our own."""

from typing import Any

import numpy as np

from napari_medgpu.compute.arrays import Array
from napari_medgpu.compute.kernels import blocks
from napari_medgpu.compute.threads import in_threads, is_worker, spans

_WORK_PER_PIECE = 1 << 24  # multiplications, which take a core about half a millisecond
_MOST_PIECES = 32
_LEAST_SPAN = 256


def product(left: Array, right: Array) -> Array:
    """`left @ right`, for a matrix and a matrix or a stack of them. Its rounding is the same on any cores."""
    rows, columns = len(left), right.shape[-1]
    pieces = min(_MOST_PIECES, rows * right.size // _WORK_PER_PIECE)
    if not isinstance(right, np.ndarray) or pieces < 2:
        return left @ right
    out = np.empty((*right.shape[:-2], rows, columns), np.result_type(left, right))
    jobs: list[tuple[Any, ...]]
    if right.ndim == 3 and len(right) >= pieces:
        jobs = [(left, right[part], out[part]) for part in spans(len(right), blocks(len(right), pieces))]
    elif rows > columns:
        parts = spans(rows, max(_LEAST_SPAN, blocks(rows, pieces)))
        jobs = [(left[part], right, out[..., part, :]) for part in parts]
    else:
        parts = spans(columns, max(_LEAST_SPAN, blocks(columns, pieces)))
        jobs = [(left, right[..., part], out[..., part]) for part in parts]
    if is_worker():
        for job in jobs:
            np.matmul(*job)
    else:
        in_threads(lambda job: np.matmul(*job), jobs)
    return out
