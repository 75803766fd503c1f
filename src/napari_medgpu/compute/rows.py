"""Blocks for compiled loops that work on several voxels at once: (rows, lanes), with a voxel in each lane."""

import numpy as np
from numpy.typing import DTypeLike

ROW_BYTES = 128
"""Four of AVX2's registers, and two lines of the cache."""


def blocks_of(dtype: DTypeLike, *rows: int) -> tuple[np.ndarray, ...]:
    """Zeros with so many rows each. No row straddles a line of the cache."""
    memory = np.zeros((sum(rows) + 1) * ROW_BYTES, np.uint8)
    start = -memory.ctypes.data % ROW_BYTES
    whole = memory[start : start + sum(rows) * ROW_BYTES].reshape(-1, ROW_BYTES).view(dtype)
    return tuple(np.split(whole, np.cumsum(rows[:-1], dtype=int)))
