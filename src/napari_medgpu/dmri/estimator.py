"""What `fit` needs of a way to estimate maps."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from enum import IntEnum
from typing import Any, ClassVar

from napari_medgpu.compute import Array, Backend
from napari_medgpu.dmri.batches import Batch
from napari_medgpu.dmri.protocol import Protocol
from napari_medgpu.result import Kind


class Status(IntEnum):
    OUTSIDE = 0
    CONVERGED = 1
    AT_BOUND = 2
    NOT_FITTED = 3
    NOT_CONVERGED = 4
    FREE_WATER = 5


@dataclass(frozen=True)
class Quantity:
    """A scalar map's name and meaning."""

    name: str
    kind: Kind
    description: str
    unit: str = ""


@dataclass(frozen=True)
class Estimate:
    """A batch's maps on the device. Where a voxel cannot be fitted they are finite, but mean nothing."""

    scalars: dict[str, Array]
    axis: Array
    """(3, voxels), in the gradients' frame."""
    status: Array
    peak: Array
    """As `Tensors.peak`."""


class Estimator(ABC):
    """Made from a protocol, which it refuses if that cannot determine the model."""

    quantities: ClassVar[tuple[Quantity, ...]]
    """The first is the one that is shown."""
    direction: ClassVar[str]
    direction_weight: ClassVar[str]
    statuses: ClassVar[dict[Status, str]]
    """The meaning of each status that a fitted voxel can have."""
    settings: ClassVar[dict[str, Any]]

    def __init__(self, protocol: Protocol, name: str) -> None:
        self.protocol = protocol

    @abstractmethod
    def build(self, is_gpu: bool) -> None:
        """Do the slow work of a first use that needs no device. It runs in another thread."""

    @abstractmethod
    def on(self, backend: Backend) -> Callable[[Batch], Estimate]:
        """The job for each batch."""
