"""What was found in each volume. Its room is set aside at the start, so that memory stays flat."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from napari_medgpu.fmri.realtime.paradigm import Paradigm
from napari_medgpu.register.rigid.poses import COLUMNS, framewise_displacement

if TYPE_CHECKING:
    from pandas import DataFrame

MISSING = "missing"
OK = "ok"
LATE = "late"
UNALIGNED = "unaligned"
DUPLICATE = "duplicate"


class History:
    """A row for each volume that may come. NaN stands for what was not measured."""

    def __init__(self, paradigm: Paradigm, regions: Sequence[str], classes: Sequence[str], head_radius: float) -> None:
        self._head_radius = head_radius
        count = paradigm.timing.volumes
        self._paradigm = paradigm
        self._regions = regions
        self._classes = classes
        self.status = np.full(count, MISSING, object)
        self.used = np.zeros(count, bool)
        self.motion = np.full((count, 6), np.nan)
        self.displacement = np.full(count, np.nan)
        self.percent_change = np.full((count, len(regions)), np.nan)
        self.probabilities = np.full((count, len(classes)), np.nan)
        self.latency_ms = np.full(count, np.nan)
        self.highest = -1
        self.duplicates = 0
        self.repaired = 0

    def note_motion(self, index: int, motion: np.ndarray) -> None:
        self.motion[index] = motion
        for earlier in np.flatnonzero(self.used[:index])[-1:]:
            self.displacement[index] = framewise_displacement(self.motion[[earlier, index]], self._head_radius)[1]

    def values(self, index: int, status: str, notes: list[str]) -> dict[str, Any]:
        """As `RealTimeSession.add` returns them, but for the latency."""

        def named(names: Sequence[str], row: np.ndarray) -> dict[str, float | None]:
            listed = zip(names, row.tolist(), strict=True)
            return {name: value if status != DUPLICATE and math.isfinite(value) else None for name, value in listed}

        motion = named(COLUMNS, self.motion[index])
        chances = named(self._classes, self.probabilities[index])
        classified = bool(chances) and None not in chances.values()
        return {
            "index": index,
            "time": round(index * self._paradigm.timing.tr, 9),
            "status": status,
            "notes": notes,
            "condition": self._paradigm.conditions[index],
            "motion": None if None in motion.values() else motion,
            **named(["framewise_displacement"], self.displacement[index : index + 1]),
            "percent_change": named(self._regions, self.percent_change[index]),
            "state": self._classes[self.probabilities[index].argmax()] if classified else None,
            "probabilities": chances if classified else None,
        }

    def columns(self) -> dict[str, Any]:
        """A copy of the rows up to the highest index."""
        rows = slice(self.highest + 1)
        classes = np.array([*self._classes, None], object)
        chances = self.probabilities[rows]
        columns = {
            "index": np.arange(rows.stop),
            "time": (np.arange(rows.stop) * self._paradigm.timing.tr).round(9),
            "status": self.status[rows],
            "condition": self._paradigm.conditions[rows],
            **{f"percent_change_{name}": self.percent_change[rows, i] for i, name in enumerate(self._regions)},
        }
        if self._classes:
            columns["state"] = classes[np.where(np.isnan(chances[:, 0]), -1, chances.argmax(axis=1))]
            columns |= {f"probability_{name}": chances[:, i] for i, name in enumerate(self._classes)}
        columns["latency_ms"] = self.latency_ms[rows]
        return {name: column.copy() for name, column in columns.items()}  # type: ignore[attr-defined]


def motion_so_far(motion: np.ndarray, head_radius: float) -> "DataFrame":
    """As in `preprocess`, with empty rows for the volumes that were left out."""
    import pandas

    table = pandas.DataFrame(motion, columns=list(COLUMNS))
    known = ~np.isnan(motion[:, 0])
    displacement = framewise_displacement(motion[known], head_radius)
    table["framewise_displacement"] = pandas.Series(displacement, np.flatnonzero(known))
    return table
