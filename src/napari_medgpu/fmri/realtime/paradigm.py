"""What the subject is doing in each volume, and the design that follows from it."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from napari_medgpu.errors import MedGPUError
from napari_medgpu.fmri.subject.design import Recipe, Timing, design_from_events, drift_columns
from napari_medgpu.io.tables.events import BASELINES, Events, read_events
from napari_medgpu.stats.analysis import Design

REST = "rest"
BASELINE_SECONDS = 20.0
"""How much rest a baseline averages."""
_ROUNDING = 1e-15  # of a regressor's peak; a response below it has not begun, and its estimate would overflow


@dataclass(frozen=True, eq=False)
class Paradigm:
    timing: Timing
    conditions: list[str | None]
    """Each volume's: REST where there is none, "a+b" where there are several, and None without events."""
    at_rest: np.ndarray
    """The volumes that may serve as a baseline."""

    @classmethod
    def of(cls, events: Mapping[str, Events] | None, timing: Timing, delay: float) -> "Paradigm":
        if events is None:
            return cls(timing, [None] * timing.volumes, np.arange(timing.volumes) * timing.tr < BASELINE_SECONDS)
        times = timing.times - delay
        tasks = {name: events[name] for name in sorted(events) if name.lower() not in BASELINES}
        during = {name: _during(own, times, timing.tr) for name, own in tasks.items()}
        names = ["+".join(name for name in tasks if during[name][index]) or REST for index in range(len(times))]
        # A response is still falling when its condition ends, so the baseline waits for a second delay.
        busy = _during(np.vstack([np.empty((0, 3)), *tasks.values()]), times, timing.tr, lingering=delay)
        return cls(timing, list(names), ~busy)


def _during(events: Events, times: np.ndarray, tr: float, lingering: float = 0.0) -> np.ndarray:
    """Whether each time lies in an event. A brief one counts as a TR long, so that it has a volume."""
    onsets = events[:, 0] - 1e-6  # so that rounding does not decide about a volume at the very onset
    ends = onsets + np.maximum(events[:, 1], tr) + lingering
    return np.asarray(np.searchsorted(np.sort(onsets), times) > np.searchsorted(np.sort(ends), times))


def conditions_of(events: Any, timing: Timing, warnings: list[str]) -> dict[str, Events] | None:
    return None if events is None else read_events(events, timing.name, timing.volumes * timing.tr, warnings)


def design_of(events: Mapping[str, Events] | None, contrast: Any, timing: Timing, recipe: Recipe) -> Design:
    """A row for every volume that may come. A cubic drift is left to the model, which counts from its first volume."""
    recipe = replace(recipe, drift="none") if recipe.drift == "cubic" else recipe
    if events is None:
        if contrast is not None:
            raise MedGPUError("A contrast compares the conditions of the events. Give those too, or leave it out.")
        names, columns = zip(*drift_columns(timing, recipe), strict=True)
        return Design(np.column_stack(columns), names, ())
    if contrast is None:
        contrast = dict(zip(sorted(events), np.eye(len(events)), strict=True))
    design = design_from_events([timing], events, contrast, recipe)[0]
    sizes = np.abs(design.matrix)
    return replace(design, matrix=np.where(sizes < _ROUNDING * sizes.max(axis=0), 0, design.matrix))
