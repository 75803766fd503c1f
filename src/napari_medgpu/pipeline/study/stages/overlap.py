"""How much of the task a run's confounds share, and so would take from its effects."""

from collections.abc import Mapping

import numpy as np

from napari_medgpu.fmri.subject.design import Recipe, Timing, drift_columns
from napari_medgpu.fmri.subject.response import RESPONSE_SECONDS, regressors
from napari_medgpu.io.tables.events import Events

TISSUE_SIGNALS = ("white_matter", "csf")

_MOST_OF_SIGNAL = 1 / 3
_MOST_OF_TASK = 0.8


def without_task_signals(
    confounds: Mapping[str, np.ndarray], events: Mapping[str, Events], timing: Timing, warnings: list[str]
) -> dict[str, np.ndarray]:
    """Without a tissue's signal that follows the task, as it does when activity spills into its mask."""
    task = list(_responses(events, timing).values())
    others = [*_drift(timing), *(values for name, values in confounds.items() if name not in TISSUE_SIGNALS)]
    by_chance = len(task) / max(timing.volumes - len(others), len(task))
    kept = dict(confounds)
    for name in (name for name in TISSUE_SIGNALS if name in confounds):
        if (share := _share(confounds[name], task, others)) > by_chance + _MOST_OF_SIGNAL * (1 - by_chance):
            warnings.append(
                f"The task explains {share:.0%} of the {name} signal of {timing.name}, so it is not fitted."
            )
            del kept[name]
    return kept


def warnings_of_overlap(confounds: Mapping[str, np.ndarray], events: Mapping[str, Events], timing: Timing) -> list[str]:
    """For the conditions that the confounds all but reproduce, as when the head moves with the task."""
    shares = {
        name: _share(response, list(confounds.values()), _drift(timing))
        for name, response in _responses(events, timing).items()
    }
    return [
        f"The confounds of {timing.name} explain {share:.0%} of {name}, which makes its effect uncertain."
        for name, share in shares.items()
        if share > _MOST_OF_TASK
    ]


def _responses(events: Mapping[str, Events], timing: Timing) -> dict[str, np.ndarray]:
    return {
        name: regressors(own, timing.times, "spm", derivative=False, earliest=-RESPONSE_SECONDS)[:, 0]
        for name, own in events.items()
    }


def _drift(timing: Timing) -> list[np.ndarray]:
    return [values for _, values in drift_columns(timing, Recipe())]


def _share(values: np.ndarray, columns: list[np.ndarray], given: list[np.ndarray]) -> float:
    """What `columns` explain of the variance that those `given` leave."""

    def left(fitted: list[np.ndarray]) -> float:
        matrix = np.column_stack(fitted)
        return float(((values - matrix @ np.linalg.lstsq(matrix, values)[0]) ** 2).sum())

    before = left(given)
    return 1 - left([*given, *columns]) / before if before > 1e-12 * (values @ values) else 0.0
