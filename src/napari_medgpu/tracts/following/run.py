"""Tracking many seeds in batches: sifting the lines by regions, counting them, and collecting those that are kept."""

import threading
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from napari_medgpu import compute
from napari_medgpu.compute import Progress, blocks, cancellable, count_true, spans
from napari_medgpu.compute.memory import format_size
from napari_medgpu.core.streamlines import offsets_of
from napari_medgpu.errors import MedGPUError
from napari_medgpu.tracts.following.field import Follower
from napari_medgpu.tracts.following.rules import Outcome
from napari_medgpu.tracts.places import Region
from napari_medgpu.tracts.visits.lines import Tally

_CPU_SEEDS = (32, 2048)  # the fewest and the most in a task
_SEEDS_PER_MULTIPROCESSOR = 2048  # keeps a launch well under a second on any card
_TASKS_AT_ONCE = 1024
_BYTES_PER_POINT = 24  # of the room for a line, with its packed copy and the tables of a density
_WORTH_CHECKING = 1 << 26  # bytes of points


class Run:
    def __init__(
        self,
        follower: Follower,
        waypoints: Sequence[Region],
        exclusions: Sequence[Region],
        tallies: Sequence[Tally],
        *,
        store: bool,
    ) -> None:
        self._follower = follower
        self._backend = follower.backend
        self._regions = [tuple(map(self._backend.upload, region.arrays)) for region in (*waypoints, *exclusions)]
        self._waypoints = len(waypoints)
        self._tallies = tallies
        self._store = store
        self._lock = threading.Lock()
        self._stored: dict[int, tuple[np.ndarray, np.ndarray, np.ndarray]] = {}
        self._stored_bytes = 0
        self._spare_bytes: int | None = None
        self.seeds = 0
        self.kept = 0
        self.outcomes = np.zeros(len(Outcome), np.int64)
        self.met = np.zeros(len(self._regions), np.int64)
        """How many lines met each waypoint, and then each exclusion region."""

    def track(self, count: int, progress: Progress) -> None:
        """Go on until so many seeds have been tracked."""
        backend = self._backend
        if backend.is_gpu:
            most = _SEEDS_PER_MULTIPROCESSOR * backend.multiprocessors
        else:
            most = int(np.clip(blocks(count - self.seeds, 4 * backend.workers), *_CPU_SEEDS))
        each = backend.workers * _BYTES_PER_POINT * self._follower.points_per_seed
        size = backend.how_many_fit(each, reserved=self._follower.field.nbytes if backend.is_gpu else 0, most=most)

        def done(part: slice) -> None:
            self.seeds = part.stop
            self._check_memory(count)
            progress.advance(part.stop - part.start)

        if not backend.is_gpu and not self.seeds:  # the first seed may wait for the compiler
            cancellable(partial(self._track, slice(0, 1)), progress)
            done(slice(0, 1))
        while self.seeds < count:
            parts = spans(min(count - self.seeds, size * _TASKS_AT_ONCE), size)
            backend.each(self._track, [slice(self.seeds + own.start, self.seeds + own.stop) for own in parts], done)

    def track_until(self, lines: int, most_seeds: int, progress: Progress) -> None:
        """Track about as many seeds as it takes to keep so many lines. The `progress` is in lines."""
        waiting = Progress(lambda *_: progress.advance(max(0, self.kept - progress.done)), 1)
        while self.kept < lines and self.seeds < most_seeds:
            needed = 1.02 * lines * self.seeds / self.kept + 32 if self.kept else 8 * self.seeds
            self.track(int(min(max(needed, lines), most_seeds)), waiting)

    def stored(self, most: int | None = None) -> tuple[np.ndarray, np.ndarray, int]:
        """The points and offsets of the lines in the order of their seeds, and how many seeds those took."""
        parts = [self._stored.pop(first) for first in sorted(self._stored)]
        offsets = offsets_of(np.concatenate([counts for _, counts, _ in parts])[:most])
        seeds = self.seeds
        if most is not None and self.kept >= most:
            seeds = int(np.concatenate([numbers for _, _, numbers in parts])[most - 1]) + 1
        points = np.empty((offsets[-1], 3), np.float32)
        edges = offsets_of(np.array([len(own) for own, _, _ in parts]))

        def copy(part: int) -> None:
            target = points[edges[part] : edges[part + 1]]
            target[...] = parts[part][0][: len(target)]

        compute.in_threads(copy, range(len(parts)))
        return points, offsets, seeds

    def _track(self, seeds: slice) -> None:
        backend = self._backend
        lines, outcomes = self._follower(seeds)
        is_kept = lines.counts > 0
        met = []
        for number, region in enumerate(self._regions):
            meets = lines.meet(*region)
            is_kept &= meets if number < self._waypoints else ~meets
            met.append(count_true(meets))
        lines = replace(lines, counts=lines.counts * is_kept)
        for tally in self._tallies:
            tally.add(lines)
        counts = backend.download(lines.counts)
        kept = np.flatnonzero(counts)
        points = lines.packed() if self._store else None
        outcomes = np.bincount(backend.download(outcomes), minlength=len(Outcome))
        with self._lock:
            self.kept += len(kept)
            self.outcomes += outcomes
            self.met += np.array(met, np.int64)
            if points is not None:
                self._stored[seeds.start] = points, counts[kept], seeds.start + kept
                self._stored_bytes += points.nbytes

    def _check_memory(self, count: int) -> None:
        """Refuse early to store more lines than the computer can hold. They are copied once."""
        if self._stored_bytes < _WORTH_CHECKING:
            return
        if self._spare_bytes is None:
            self._spare_bytes = compute.free_memory(1) + self._stored_bytes
        needed = 2 * self._stored_bytes * count / max(self.seeds, int(self.outcomes.sum()))
        if needed > self._spare_bytes:
            raise MedGPUError(
                f"The streamlines of {count:,} seeds need about {format_size(needed)}, and "
                f"{format_size(self._spare_bytes)} is free. Use fewer seeds, or store=False (--no-store) for the "
                "density and the connectome alone."
            )
