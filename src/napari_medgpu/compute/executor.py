"""Who does a job that can be cut into parts: one device in this process, or the workers of a Dask client."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import TYPE_CHECKING, Any, Generic, TypeAlias, TypeVar

from napari_medgpu.compute.arrays import Array
from napari_medgpu.compute.backend import Backend
from napari_medgpu.compute.progress import Progress

if TYPE_CHECKING:
    import distributed

Client: TypeAlias = "distributed.Client"
Output = TypeVar("Output")

_MOST_BYTES = 1 << 30  # of the input that a part takes to its worker


@dataclass(frozen=True)
class Part(Generic[Output]):
    work: Callable[..., Output]
    """Called as ``work(backend, progress, *arrays)``. It and its output must be picklable, and hold no GPU arrays."""
    arrays: Sequence[Array]
    """The large inputs, which are read only when a worker is ready for them."""
    amount: int
    """By how much `work` advances the progress."""


class Executor:
    """This class is one device; `remote.Workers` overrides it for a Dask client."""

    size = 1
    is_remote = False

    def __init__(self, backend: Backend) -> None:
        self.backend = backend
        """For what is done in this process."""

    @property
    def description(self) -> str:
        return self.backend.description

    def split(self, count: int, n_bytes: int = 0) -> list[slice]:
        """`range(count)` in even shares: one for each member, or several if `n_bytes` are too many to send at once."""
        rounds = max(1, -(-n_bytes // (self.size * _MOST_BYTES))) if self.is_remote else 1
        shares = max(1, min(count, self.size * rounds))
        return [slice(*ends) for ends in pairwise(count * number // shares for number in range(shares + 1))]

    def run(
        self, parts: Sequence[Part[Output]], progress: Progress, keep: Callable[[int, Output], Any] | None = None
    ) -> list[Any]:
        """The outputs in the order of the parts, or what `keep(index, output)` makes of each as it arrives."""
        outputs = (part.work(self.backend, progress, *part.arrays) for part in parts)
        return [keep(index, output) if keep else output for index, output in enumerate(outputs)]
