"""What a panel does with work in the background: one task at a time, its progress, and its error shown in place."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

from napari.layers import Layer
from qtpy import QtWidgets
from qtpy.QtCore import Signal

from napari_medgpu.compute import ProgressCallback
from napari_medgpu.core.result import Result
from napari_medgpu.errors import MedGPUError
from napari_medgpu.plugin.forms.docked import Docked
from napari_medgpu.plugin.layers.pacing import paced
from napari_medgpu.plugin.widgets.controls import draw_window
from napari_medgpu.plugin.widgets.jobs import WAITING, Job, Jobs
from napari_medgpu.plugin.widgets.latest import explained
from napari_medgpu.plugin.widgets.report import Report

_BAR_STEPS = 1000


@dataclass(frozen=True)
class _Task:
    job: Job
    doing: str
    needs: Sequence[Layer] | None
    """The task is cancelled if one of these is closed. None stands for a task that cannot be stopped."""
    then: Callable[[Any], None]


class Runner(Docked):
    """`Panel` lays out its bar and its reports."""

    finished = Signal()
    """A task has ended, with `result`, with `error`, or by being cancelled."""

    def __init__(self) -> None:
        super().__init__()
        self.result: Result | None = None
        self.error: Exception | None = None
        self._task: _Task | None = None
        self._is_adding = False
        self.bar = QtWidgets.QProgressBar()
        self.report = Report()
        self._note = Report()
        self._jobs = Jobs(self, self._poll)

    @property
    def busy(self) -> bool:
        return self._task is not None or self._is_adding

    def cancel(self) -> None:
        """Be idle at once. The job is left to end by itself, since it may be inside a long compilation."""
        self._abandon("Cancelled.")

    def _leave(self) -> None:
        if getattr(self, "_task", None):
            self.cancel()

    def _start(
        self,
        work: Callable[[ProgressCallback], Any],
        doing: str,
        needs: Sequence[Layer] | None,
        then: Callable[[Any], None],
    ) -> None:
        self._task = _Task(self._jobs.launch(work), doing, needs, then)
        if self.result is None:
            self.report.tell("")
        self._aside(f"{doing}…")
        self.bar.setRange(0, 0)
        self._show_state()

    def _poll(self) -> None:
        if (task := self._task) is None:
            return
        if task.job.outcome.done():
            self._task = None
            with self._errors_in_place():
                task.then(task.job.outcome.result())
            self._end()
        elif not task.job.started:
            self._aside(WAITING)
        elif task.job.remark:
            self._aside(task.job.remark)
            self.bar.setRange(0, 0)
        elif task.job.fraction:
            self._aside(f"{task.doing}…")
            self.bar.setRange(0, _BAR_STEPS)
            self.bar.setValue(round(task.job.fraction * _BAR_STEPS))
        elif task.needs is not None:
            self._aside("Starting. The first run compiles its code, so it takes longer.")

    def _abandon(self, reason: str) -> None:
        if self._task is not None:
            self._task.job.cancel()
            self._task = None
            self._note.hide()
            self.report.tell(reason)
            self._end()

    def _end(self) -> None:
        self._jobs.stop()
        self._show_state()
        self.finished.emit()

    def _show_state(self) -> None:
        self.bar.setVisible(self.busy)

    def _aside(self, text: str, figures: Mapping[str, Any] | None = None) -> None:
        """A passing message, which leaves the last run's figures in view."""
        self._note.tell(text, figures)
        self._note.show()

    @contextmanager
    def _adding_layers(self) -> Iterator[None]:
        """Only the window's own thread can add layers, so the window is drawn in between."""
        self._aside("Adding the layers…")
        self._note.repaint()
        self._is_adding = True
        try:
            with paced(draw_window) if self.isVisible() else nullcontext():
                yield
        finally:
            self._is_adding = False
            self._note.hide()

    @contextmanager
    def _errors_in_place(self) -> Iterator[None]:
        self.error = None
        self._note.hide()
        try:
            yield
        except Exception as error:
            self.report.fail(explained(error))
            # The frames hold the job's arrays, some on the GPU.
            self.error = error.with_traceback(None) if isinstance(error, MedGPUError) else error
