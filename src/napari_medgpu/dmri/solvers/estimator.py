"""What `fit` needs of a way to estimate maps."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any

from napari_medgpu.compute import Array, Backend
from napari_medgpu.core.known import Kind
from napari_medgpu.dmri.solvers.batches import Batch


class Status(IntEnum):
    OUTSIDE = 0
    CONVERGED = 1
    AT_BOUND = 2
    NOT_FITTED = 3
    NOT_CONVERGED = 4
    FREE_WATER = 5


@dataclass(frozen=True)
class Quantity:
    """A map's name and meaning."""

    name: str
    kind: Kind
    description: str
    unit: str = ""
    frames: int = 1
    holds_axes: bool = False
    """Whether its frames are x, y and z, once or more, which `fit` takes from the gradients' frame to the scanner's."""
    weight: str | None = None

    @classmethod
    def axis(cls, name: str, description: str, weight: str | None) -> "Quantity":
        return cls(name, "direction", description, frames=3, holds_axes=True, weight=weight)


@dataclass(frozen=True)
class Estimate:
    """A batch's maps on the device, as (voxels,) or (frames, voxels). They mean nothing where `peak` is not above 0."""

    maps: dict[str, Array]
    status: Array
    peak: Array
    """As `Tensors.peak`."""
    undetermined: dict[str, Array] = field(default_factory=dict)
    """For each of the estimator's `uncertain` maps, whether the signal leaves it open."""


class Estimator(ABC):
    """It is made for one protocol, and refuses one that cannot determine the model."""

    quantities: Sequence[Quantity]
    """The first is the one that is shown."""
    statuses: dict[Status, str]
    """The meaning of each status that a fitted voxel can have."""
    settings: dict[str, Any]
    uncertain: Sequence[str] = ()
    """The maps that a fitted voxel may not determine."""
    warnings: Sequence[str] = ()
    working_bytes = 0
    """What a voxel needs beyond the usual."""
    effort = 1.0
    """A voxel's work, where a least-squares fit is 1."""

    def of_voxels(self, share: slice) -> "Estimator":
        """The estimator for some of the voxels, with nothing that cannot be sent to a worker."""
        return self

    @abstractmethod
    def build(self, is_gpu: bool) -> None:
        """Do the slow work of a first use that needs no device. It runs in another thread."""

    @abstractmethod
    def on(self, backend: Backend) -> Callable[[Batch], Estimate]:
        """The job for each batch."""
