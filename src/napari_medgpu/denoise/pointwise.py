"""Array code that takes each voxel alone, on all the CPU's cores."""

from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from napari_medgpu.compute import Array, in_threads, is_cupy
from napari_medgpu.compute.tiles import pieces

_VOXELS_PER_TASK = 1 << 18

Output = TypeVar("Output")


def pointwise(work: Callable[..., Output], first: Array, *others: Any, whole_axes: int = 0) -> list[Output]:
    """Call `work` on matching pieces of its arguments, side by side. A GPU takes them whole.

    Arrays must broadcast to `first`; numbers and None are passed on as they are. The first `whole_axes` are not cut.
    """
    if is_cupy(first) or first.size <= _VOXELS_PER_TASK:
        return [work(first, *others)]
    arguments = [first, *(_matching(other, first.shape) for other in others)]
    whole = (slice(None),) * whole_axes

    def run(piece: tuple[int | slice, ...]) -> Output:
        return work(*(item[whole + piece] if isinstance(item, np.ndarray) else item for item in arguments))

    most = max(1, _VOXELS_PER_TASK // int(np.prod(first.shape[:whole_axes])))
    return in_threads(run, pieces(first.shape[whole_axes:], most))


def assign(target: Array, source: Array) -> None:
    pointwise(_assign, target, source)


def _assign(target: Array, source: Array) -> None:
    target[...] = source


def _matching(other: Any, shape: tuple[int, ...]) -> Any:
    return np.broadcast_to(other, shape) if isinstance(other, np.ndarray) and other.shape != shape else other
