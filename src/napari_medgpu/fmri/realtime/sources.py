"""What a source of volumes gives, and the replay of a finished run."""

import time
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from napari_medgpu.compute import to_host
from napari_medgpu.core.volume import Volume
from napari_medgpu.errors import MedGPUError


@dataclass(frozen=True)
class Arrival:
    index: int
    """Counted from 0. Times the TR, it is the volume's place among the events."""
    volume: Volume
    file: str | None
    seen: float
    """`time.perf_counter` when it was first seen whole."""
    stale: bool
    """Whether it was there before the start, or a newer one has come."""
    opens: bool
    """Whether it is the first of a run. If some came before it, they were of no run, or wrongly numbered."""


class Source(Protocol):
    name: str
    series: str | None
    """What tells this run from others in the same place."""
    n_volumes: int | None
    ended: bool
    duplicates: int
    """How many it has kept back."""
    notes: list[str]
    """For the reader to take away."""

    def poll(self) -> Arrival | None:
        """The next volume. If there is none, it returns after a moment's sleep."""

    def resume(self, indices: Sequence[int]) -> None:
        """An earlier session has dealt with these volumes."""


class Replay:
    """A 4D image, a volume every TR, or with a `speed` of None as fast as they are taken."""

    _LONGEST_SLEEP = 0.05

    def __init__(self, run: Volume, tr: float | None, speed: float | None, n_volumes: int | None) -> None:
        run.require_frames(2, "a replay", "Give a whole run, or the folder that its volumes are written to.")
        if (tr := tr or run.tr) is None:
            raise MedGPUError(f"The TR of {run.name} is not known. Give it in seconds, as tr or --tr.")
        self.name = run.name
        self.notes = list(run.notes)
        self.ended = False
        self.series: str | None = None
        self.duplicates = 0
        self.n_volumes: int | None = min(run.n_frames, n_volumes or run.n_frames)
        self.length = run.n_frames
        """What its events are meant for, even if the replay ends sooner."""
        self._run = run
        self._step = tr / speed if speed else 0.0
        self._left = deque(range(self.n_volumes))
        self._done_before = 0
        self._zero: float | None = None

    def frame(self, index: int) -> Volume:
        return self._run.with_data(np.array(to_host(self._run.data[index])), notes=())

    def resume(self, indices: Sequence[int]) -> None:
        self._done_before = max(indices, default=-1) + 1

    def poll(self) -> Arrival | None:
        if not self._left:
            self.ended = True
            return None
        index = self._left[0]
        due = time.perf_counter()
        stale = False
        if self._step and index >= self._done_before:
            if self._zero is None:
                self._zero = due - index * self._step
            due = self._zero + index * self._step  # by the clock, so that delays do not add up
            if (early := due - time.perf_counter()) > 0:
                time.sleep(min(early, self._LONGEST_SLEEP))
                return None
            stale = -early > self._step
        self._left.popleft()
        return Arrival(index, self.frame(index), None, due, stale, opens=index == 0)
