"""Compiling a panel's operator in the background, while the user fills in the form."""

import gc
import logging
import threading
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import nullcontext, suppress
from functools import partial
from typing import Any, NamedTuple

from qtpy.QtWidgets import QWidget

from napari_medgpu import compute
from napari_medgpu.compute import ProgressCallback
from napari_medgpu.core import kinds
from napari_medgpu.core.markers import Defining
from napari_medgpu.core.operator import Operator
from napari_medgpu.errors import MedGPUError
from napari_medgpu.plugin.layers.first_use import prepare_layers
from napari_medgpu.plugin.widgets.jobs import Jobs, any_job_runs

_POLL_MS = 400

_log = logging.getLogger(__name__)
_this_thread = threading.local()


class Plan(NamedTuple):
    """What decides which loops a run needs."""

    operator: Operator
    device: str
    choices: tuple[tuple[str, Any], ...]

    @classmethod
    def of(cls, operator: Operator, chosen: Mapping[str, Any]) -> "Plan":
        """Of the `chosen` values it keeps the model, and the switches and choices that are not at their defaults."""
        choices = tuple(
            (name, chosen[name])
            for name, option in operator.settings.items()
            if name in chosen and isinstance(chosen[name], str | int) and chosen[name] != option.default
            if Defining in option or isinstance(option.kind, kinds.Choice | kinds.Switch)
        )
        return cls(operator, chosen.get("device", "cpu"), choices)

    def jobs(self) -> Iterator[tuple[dict[str, Any], Mapping[str, Any]]]:
        """The arguments of each rehearsal of the chosen model: with the other choices, and as declared."""
        options = self.operator.options
        defining = {name: value for name, value in self.choices if Defining in options[name]}
        others = {name: value for name, value in self.choices if name not in defining}
        for declared in self.operator.rehearsals():
            named = [name for name in defining if isinstance(declared.get(name), str)]
            if all(declared[name] == defining[name] for name in named):
                yield {**declared, **others}, declared
                if named:  # a model's usual scan comes first, and a panel spares the rest
                    return


rehearsed: set[Plan] = set()
"""Each is rehearsed once in a process."""


class Rehearsal:
    """Once started, rehearses the plan of a panel that is in view, whenever no job runs. Any job cancels it."""

    def __init__(self, panel: QWidget, plan: Callable[[], Plan]) -> None:
        self._panel = panel
        self._plan = plan
        self._last_plan: Plan | None = None
        self._left_garbage = False
        self._jobs = Jobs(panel, self._poll, _POLL_MS)

    def start(self) -> None:
        self._jobs.start()

    def stop(self) -> None:
        self._jobs.stop()
        self._jobs.cancel()

    def _poll(self) -> None:
        if not self._panel.isVisible() or self._panel.visibleRegion().isEmpty():  # as behind another tab
            return
        plan = self._plan()
        if self._last_plan not in (None, plan):  # work begins once nothing has changed for one turn
            self._jobs.cancel()
        elif plan not in rehearsed and not any_job_runs():
            self._jobs.launch(partial(rehearse, plan), gives_way=True)
            self._left_garbage = True
        elif self._left_garbage and plan in rehearsed and not any_job_runs():
            gc.collect()  # compiling makes a full collection due, which would otherwise hold up the first Run
            self._left_garbage = False
        self._last_plan = plan


def rehearse(plan: Plan, progress: ProgressCallback) -> None:
    """Run the plan's tiny jobs in silence. If something is wrong, Run says so."""
    _this_thread.is_rehearsing = True
    warnings.filterwarnings("ignore", category=_FromRehearsal)
    try:
        # On the CPU a run need not wait for a compilation to end. A GPU's memory pool is for one job at a time.
        is_gpu = compute.choose(plan.device).backend.is_gpu
        with compute.turn(waiting=lambda: progress(0, 1)) if is_gpu else nullcontext():
            for chosen, declared in plan.jobs():
                _perform(plan, [chosen, declared], progress)
    except Exception:
        _log.debug("The rehearsal of %s failed", plan.operator.name, exc_info=True)
    finally:
        _this_thread.is_rehearsing = False
    rehearsed.add(plan)


def _perform(plan: Plan, attempts: list[Mapping[str, Any]], progress: ProgressCallback) -> None:
    """Stop at the first arguments that are accepted, since a choice may not suit the tiny scan."""
    for arguments in attempts:
        progress(0, 1)
        with suppress(MedGPUError):
            prepare_layers(plan.operator.result(**arguments, **plan.operator.computing(plan.device, progress)))
            return


class _WhileRehearsing(type):
    def __subclasscheck__(cls, subclass: type) -> bool:
        return subclass is cls or getattr(_this_thread, "is_rehearsing", False)


class _FromRehearsal(Warning, metaclass=_WhileRehearsing):
    """As a filter's category, it matches any warning of a rehearsing thread. `catch_warnings` would hit all threads."""
