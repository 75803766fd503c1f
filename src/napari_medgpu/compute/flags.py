"""Whether any or all of a large boolean array are true, and how many, on either device.

CuPy's own `any`, `all` and `sum` of booleans either run in one block of threads, or take seconds to compile for each
size. Its least and largest byte are compiled already.
"""

import numpy as np

from napari_medgpu.compute.arrays import Array, array_module, is_cupy

_PER_BLOCK = 1 << 14


def any_true(flags: Array) -> bool:
    return bool(_as_bytes(flags).max() if is_cupy(flags) and flags.size else flags.any())


def all_true(flags: Array) -> bool:
    return bool(_as_bytes(flags).min() if is_cupy(flags) and flags.size else flags.all())


def count_true(flags: Array) -> int:
    if not is_cupy(flags):
        return int(np.count_nonzero(flags))
    if not any_true(flags):
        return 0
    row = _as_bytes(flags)
    rest = len(row) % _PER_BLOCK
    parts = row[rest:].reshape(-1, _PER_BLOCK), row[None, :rest]
    return sum(int(part.sum(axis=1, dtype=np.int64).sum()) for part in parts if part.size)


def _as_bytes(flags: Array) -> Array:
    return array_module(flags).ascontiguousarray(flags).reshape(-1).view(np.uint8)
