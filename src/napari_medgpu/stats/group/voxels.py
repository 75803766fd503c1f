"""The maps' values at the voxels of a mask, and which of those voxels can be tested."""

from dataclasses import dataclass

import numpy as np

from napari_medgpu.compute import Array, in_threads, spans, to_host
from napari_medgpu.core.result import Record
from napari_medgpu.core.volume import Volume
from napari_medgpu.errors import MedGPUError

_VOXELS_PER_TASK = 1 << 15


@dataclass(frozen=True)
class Voxels:
    mask: np.ndarray | None
    values: Array
    """(maps, voxels), as floats that lose no digit."""
    is_finite: np.ndarray
    """For each voxel, in every map."""
    has_zero: np.ndarray
    varies: np.ndarray

    @classmethod
    def of(cls, stack: Volume, mask: np.ndarray | None) -> "Voxels":
        values = _values_in(stack, mask)

        def look_at(part: slice) -> list[np.ndarray]:
            own = values[:, part]
            return [to_host(found) for found in (own.min(axis=0), own.max(axis=0), own.all(axis=0))]

        parts = in_threads(look_at, spans(values.shape[1], _VOXELS_PER_TASK) or [slice(0)])
        least, most, lacks_zeros = map(np.concatenate, zip(*parts, strict=True))
        return cls(mask, values, np.isfinite(least) & np.isfinite(most), ~lacks_zeros, least < most)

    def among(self, stack: Volume, chosen: np.ndarray) -> "Voxels":
        """Those for which `chosen` is true."""
        mask = stack.scatter(chosen, self.mask, "chosen").data
        return Voxels(mask, _values_in(stack, mask), self.is_finite[chosen], self.has_zero[chosen], self.varies[chosen])

    def testable(self, stack: Volume, record: Record) -> tuple[Array, np.ndarray]:
        """The values of the voxels that are finite and not constant, and the mask of those."""
        finite = self.is_finite
        usable = finite & self.varies
        if not usable.any():
            raise MedGPUError(
                f"No voxel of {stack.name} can be tested: each is NaN or constant. Check the maps and mask."
            )
        if usable.all():
            return self.values, usable.reshape(stack.grid_shape) if self.mask is None else self.mask.copy()
        if not finite.all():
            record.warn(f"{(~finite).sum():,} voxels were left out, since they are NaN in some subject.")
        if self.mask is not None and (constant := (finite & ~usable).sum()):
            record.warn(f"{constant:,} voxels were left out, since they are equal in all maps.")
        tested = self.among(stack, usable)
        return tested.values, np.asarray(tested.mask)


def _values_in(stack: Volume, mask: np.ndarray | None) -> Array:
    return stack.gather(mask, np.result_type(stack.data.dtype, np.float32))
