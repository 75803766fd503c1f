"""What a denoising method is given and must provide. Tiles, noise models, channels and missing voxels are shared.

Here every image is 4D, (t, z, y, x). Its last `n` axes are filtered together, and any others only count the images.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol, TypeAlias

import numpy as np

from napari_medgpu.compute import Array, Backend

Box: TypeAlias = tuple[slice, ...]


@dataclass(frozen=True)
class Task:
    """What is the same for every tile."""

    backend: Backend
    rates: list[float]
    """For each filtered axis, the finest voxel size over its own; 1 for time."""
    cyclic_axis: int
    """Of the four axes, the one that wraps around and is never cut, or -1. The others mirror."""
    sigma: float
    """The standard deviation of the noise to be removed, above 0."""
    correlation: np.ndarray
    """The noise's autocorrelation is the product of these rows, one for each filtered axis, with lag 0 in the middle.
    For white noise each row is [1]."""
    may_cancel: Callable[[], None]


class Method(Protocol):
    """Made from a `Task`."""

    @property
    def halo(self) -> int:
        """Voxels that must be read on each side of a box."""

    @property
    def n_fields(self) -> int:
        """The float32 arrays of a tile's size that `filter` is lent."""

    @property
    def n_own_fields(self) -> float:
        """Those that it allocates itself."""

    @property
    def n_steps(self) -> int:
        """How often `filter` calls `advance`."""

    def filter(
        self, image: Array, variance: Array | None, box: Box, core: Array, fields: Array, advance: Callable[[], None]
    ) -> None:
        """Fill `core` with `box` of the filtered `image`, keeping the mean. All arrays are contiguous float32.

        `image` is finite, and must not be changed. `variance`, of its shape, multiplies sigma² at each voxel.
        """


def widened(box: Box, margins: list[int], shape: tuple[int, ...]) -> Box:
    """`box` with a margin on both sides of each axis, as far as `shape` allows."""
    return tuple(
        slice(max(0, span.start - margin), min(length, span.stop + margin))
        for span, margin, length in zip(box, margins, shape, strict=True)
    )
