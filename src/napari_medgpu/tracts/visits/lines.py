"""A batch of lines on a device, and the kernels that work on one."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from napari_medgpu.compute import Array, Backend, Progress, blocks, read_source, spans
from napari_medgpu.core.streamlines import Streamlines

_THREADS = 128
_CPU_POINTS = 1 << 18  # in a task
_GPU_POINTS = 1 << 24
_BYTES_PER_POINT = 64  # with the tables of a density


@dataclass(frozen=True, eq=False)
class Lines:
    """Line n has `counts[n]` of the `points`, from `starts[n]`. One that has been dropped has none."""

    backend: Backend
    points: Array
    starts: Array
    counts: Array
    lengths_mm: Array

    def __len__(self) -> int:
        return len(self.counts)

    @property
    def arrays(self) -> tuple[Array, Array, Array]:
        return self.points, self.starts, self.counts

    def launch(self, name: str, *arguments: Any, lanes: int = 1) -> None:
        """Run a kernel of visits.cu, with so many threads for each line."""
        kernels = self.backend.load(read_source(Path(__file__).with_name("visits.cu")))
        kernels.launch(name, blocks(len(self) * lanes, _THREADS), _THREADS, *self.arrays, *arguments, len(self))

    def meet(self, frame: Array, region: Array) -> Array:
        """Whether each line passes through a region's voxels, be it between two of its points."""
        met = self.backend.empty(len(self), bool)
        if self.backend.is_gpu:
            self.launch("meets", frame, region, met)
        else:
            from napari_medgpu.tracts.visits.visits_cpu import walk

            nothing = np.empty(0, np.int32)
            walk(*self.arrays, frame, region, met, nothing, nothing, 0)
        return met

    def packed(self) -> np.ndarray:
        """All the points in a row, on the host."""
        so_far = self.backend.xp.cumsum(self.counts, dtype=np.int64)
        packed = self.backend.empty((int(so_far[-1]), 3))
        if self.backend.is_gpu:
            self.launch("pack", so_far, packed, lanes=32)
        else:
            from napari_medgpu.tracts.visits.visits_cpu import pack

            pack(*self.arrays, so_far, packed)
        return self.backend.download(packed)


class Tally(Protocol):
    needs_lengths: bool

    def add(self, lines: Lines) -> None:
        """Count some more lines. Threads may call it at once, and in any order."""


def add_stored(backend: Backend, stored: Streamlines, tallies: Sequence[Tally], progress: Progress) -> None:
    """Count streamlines that are on the host."""
    most = backend.how_many_fit(backend.workers * _BYTES_PER_POINT, most=_GPU_POINTS if backend.is_gpu else _CPU_POINTS)

    needs_lengths = any(tally.needs_lengths for tally in tallies)

    def add(part: slice) -> None:
        edges = stored.offsets[part.start : part.stop + 1]
        own = Streamlines(stored.points[edges[0] : edges[-1]], edges - edges[0])
        lines = Lines(
            backend,
            backend.upload(np.require(own.points, requirements="W")),
            backend.upload(own.offsets[:-1]),
            backend.upload(own.counts, np.int32),
            backend.upload(own.lengths_mm, np.float32) if needs_lengths else None,
        )
        for tally in tallies:
            tally.add(lines)

    backend.each(add, parts_of(stored, most), lambda part: progress.advance(part.stop - part.start))


def parts_of(stored: Streamlines, points: int) -> Iterator[slice]:
    """Runs of lines that have about so many points."""
    return iter(spans(len(stored), max(1, points * len(stored) // max(1, len(stored.points)))))
