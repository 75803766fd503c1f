"""The runner that every panel shares. A panel only declares its operator and its inputs."""

import inspect
import weakref
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, TypeAlias

from napari.components import ViewerModel
from napari.layers import Layer
from qtpy import QtWidgets
from qtpy.QtCore import QEvent, QTimer, Signal

from napari_medgpu.compute import ProgressCallback
from napari_medgpu.errors import MedGPUError
from napari_medgpu.io import save
from napari_medgpu.plugin.controls import button, form, unfolder, when_destroyed
from napari_medgpu.plugin.fields import Choice, Field, Scan
from napari_medgpu.plugin.from_layers import locate, unwrapped
from napari_medgpu.plugin.jobs import WAITING, Job, cancel_all
from napari_medgpu.plugin.latest import Latest, explained
from napari_medgpu.plugin.placement import Placement
from napari_medgpu.plugin.report import Report
from napari_medgpu.plugin.script import Code, script
from napari_medgpu.plugin.to_layers import layer_beneath, show_over
from napari_medgpu.result import Result
from napari_medgpu.volume import Volume

_POLL_MS = 50
_BAR_STEPS = 1000
_PATIENCE = 0.2  # seconds for which the window may wait
_DEVICES = {"GPU if there is one": "auto", "CPU": "cpu", "GPU": "cuda"}

Start: TypeAlias = Callable[[Callable[[ProgressCallback], Any], str, Sequence[Layer], Callable[[Any], None]], None]
"""`Panel._start`, for a page that has work of its own."""


@dataclass(frozen=True)
class _Task:
    job: Job
    doing: str
    needs: Sequence[Layer] | None
    """The task is cancelled if one of these is closed. None stands for a task that cannot be stopped."""
    then: Callable[[Any], None]


class Panel(QtWidgets.QScrollArea):
    """Inputs, Run and Cancel, progress, the outcome, "Copy as script" and "Save result".

    Parameters
    ----------
    operator
        Returns a `Result`. Its signature gives every default.
    public_name
        What scripts call it, after ``mg.``.
    scan, options, rare
        Its inputs. The rare ones are folded away. A bare widget among the options is shown in its place.
    elsewhere
        Inputs that the panel lays out itself.
    saved_as
        What a script would pass to `mg.save`.
    """

    finished = Signal()
    """A task has ended, with `result`, with `error`, or by being cancelled."""

    def __init__(
        self,
        viewer: ViewerModel,
        *,
        operator: Callable[..., Result],
        public_name: str,
        about: str,
        scan: Scan,
        options: Sequence[Field | QtWidgets.QWidget],
        rare: Sequence[Field] = (),
        elsewhere: Sequence[Field] = (),
        saved_as: str = "result",
    ) -> None:
        super().__init__()
        self.viewer, self.operator = unwrapped(viewer), operator
        self.result: Result | None = None
        self.error: Exception | None = None
        self._public_name, self._saved_as, self._scan = public_name, saved_as, scan
        self._task: _Task | None = None

        device = Choice("device", "Device", "Where to compute. `medgpu doctor` says why a GPU is not used.", _DEVICES)
        self._parameters = inspect.signature(operator).parameters
        inputs = (scan, *options, *rare, *elsewhere, device)
        declared = {field.name: field for field in inputs if isinstance(field, Field)}
        self.fields = {name: declared[name] for name in sorted(declared, key=list(self._parameters).index)}
        for name, field in self.fields.items():
            field.build(self._parameters[name].default, self.viewer)
        self._lay_out(about, [scan, *options, device], rare)

        self._copying = Latest(self)
        self._copying.answered.connect(self._to_clipboard)
        self._copying.failed.connect(self.report.fail)
        self._timer = QTimer(self)
        self._timer.setInterval(_POLL_MS)
        self._timer.timeout.connect(self._poll)
        self._jobs = weakref.WeakSet[Job]()
        when_destroyed(self, cancel_all, self._jobs)
        events = self.viewer.layers.events
        for event in (events.inserted, events.removed, events.reordered, events.renamed):
            event.connect(self._follow_layers)
        self._follow_layers()
        self._show_state()

    @property
    def busy(self) -> bool:
        return self._task is not None

    def choose(self, **values: Any) -> None:
        """Fill in inputs, by the names of the operator's parameters."""
        for name, value in values.items():
            self.fields[name].set(value)

    def run(self) -> None:
        if self.busy:
            return
        self.result = None
        with self._errors_in_place():
            layers = self._scan.layers()
            layer = next(iter(layers), None)
            arguments = self._arguments(layer)
            placement = None if layer is None else locate(layer)[1]
            given = [item for value in arguments.values() for item in (value if isinstance(value, list) else [value])]
            notes = [note for item in given if isinstance(item, Volume) for note in item.notes]

            def show(result: Result) -> None:
                place = placement or layer_beneath(next(iter(result.values())), result.source, self.viewer)[0]
                figures = self._present(result, place, layer)
                self.result = result
                status = f"Done in {result.seconds:.2f} s on {result.device}."
                self.report.tell(status, figures, [*notes, *result.warnings])

            self._start(self._work(arguments, layer), "Running", layers, show)
        if not self.busy:
            self._end()

    def cancel(self) -> None:
        """Be idle at once. The job is left to end by itself, since it may be inside a long compilation."""
        self._abandon("Cancelled.")

    def script(self) -> str:
        """Python that does what Run would do now."""
        return self._script_writer()()

    def _idle(self) -> Collection[str]:
        """The inputs that have no effect with the present choices. Runs and scripts leave them out."""
        return ()

    def _arguments(self, layer: Layer | None) -> dict[str, Any]:
        idle = self._idle()
        return {name: field.value(layer) for name, field in self.fields.items() if name not in idle}

    def _codes(self, layer: Layer | None) -> dict[str, Code]:
        idle = self._idle()
        return {name: field.code(layer) for name, field in self.fields.items() if name not in idle}

    def _work(self, arguments: Mapping[str, Any], layer: Layer | None) -> Callable[[ProgressCallback], Result]:
        """What a run does in the background."""
        operator = self.operator
        return lambda progress: operator(**arguments, progress=progress)

    def _script_writer(self) -> Callable[[], str]:
        arguments = self._codes(next(iter(self._scan.layers()), None))
        positional = sum(self._parameters[name].default is inspect.Parameter.empty for name in arguments)
        return partial(script, self._public_name, arguments, positional=positional, destination=self._saved_as)

    def save_result(self, folder: Path) -> None:
        """Write the last result's maps, tables and settings."""
        if (result := self.result) is not None and not self.busy:
            self.error = None
            self._start(lambda _: save(result, folder), "Saving", None, lambda _: self._aside(f"Saved in {folder}."))

    def event(self, event: Any) -> bool:
        # napari closes a panel by taking it out of its dock. One that is only hidden, or behind a tab, runs on.
        closed = event.type() == QEvent.Type.Close or (event.type() == QEvent.Type.ParentChange and not self.parent())
        if closed:
            self._leave()
        return super().event(event)

    def _leave(self) -> None:
        """The panel is being closed."""
        if getattr(self, "_task", None):
            self.cancel()

    def _present(self, result: Result, placement: Placement, layer: Layer | None) -> Mapping[str, Any]:
        """Show a new result, and return the figures to list under the buttons."""
        show_over(result, self.viewer, placement, layer)
        return result.summary

    def _lay_out(self, about: str, usual: Sequence[Field | QtWidgets.QWidget], rare: Sequence[Field]) -> None:
        self.run_button = button("Run", "Run in the background. Running again updates the layers.", self.run)
        self.cancel_button = button("Cancel", "Stop the run.", self.cancel)
        self.script_button = button("Copy as script", "Copy Python that runs these settings.", self._copy_script)
        self.save_button = button("Save result…", "Save the maps, tables and settings.", self._ask_and_save)
        self.bar = QtWidgets.QProgressBar()
        self.report = Report()
        self._note = Report()

        introduction = QtWidgets.QLabel(about)
        introduction.setWordWrap(True)
        buttons = QtWidgets.QGridLayout()
        for place, item in enumerate((self.run_button, self.cancel_button, self.script_button, self.save_button)):
            buttons.addWidget(item, *divmod(place, 2))
        self._inputs = QtWidgets.QWidget()
        inputs = QtWidgets.QVBoxLayout(self._inputs)
        inputs.setContentsMargins(0, 0, 0, 0)
        if about:
            inputs.addWidget(introduction)
        inputs.addWidget(form(usual))
        if rare:
            folded = form(rare)
            self.more_button = unfolder(folded)
            inputs.addWidget(self.more_button)
            inputs.addWidget(folded)
        content = QtWidgets.QWidget()
        column = self._column = QtWidgets.QVBoxLayout(content)
        column.addWidget(self._inputs)
        column.addLayout(buttons)
        for widget in (self.bar, self._note, self.report):
            column.addWidget(widget)
        column.addStretch()
        self._note.hide()
        self.setWidget(content)
        self.setWidgetResizable(True)
        self.setFrameShape(QtWidgets.QFrame.Shape.NoFrame)
        self.setMinimumWidth(300)

    def _follow_layers(self) -> None:
        for field in self.fields.values():
            field.refresh()
        needs = (self._task and self._task.needs) or ()
        if closed := [layer for layer in needs if layer not in self.viewer.layers]:
            self._abandon(f"Cancelled, because {closed[0].name} was closed.")

    def _start(
        self,
        work: Callable[[ProgressCallback], Any],
        doing: str,
        needs: Sequence[Layer] | None,
        then: Callable[[Any], None],
    ) -> None:
        self._task = _Task(Job(work), doing, needs, then)
        self._jobs.add(self._task.job)
        if self.result is None:
            self.report.tell("")
        self._aside(f"{doing}…")
        self.bar.setRange(0, 0)
        self._timer.start()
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
        self._timer.stop()
        self._show_state()
        self.finished.emit()

    def _show_state(self) -> None:
        self.run_button.setEnabled(not self.busy)
        self.cancel_button.setEnabled(self._task is not None and self._task.needs is not None)  # saving cannot stop
        self.save_button.setEnabled(self.result is not None and not self.busy)
        self.bar.setVisible(self.busy)

    def _aside(self, text: str) -> None:
        """A passing message, which leaves the last run's figures in view."""
        self._note.tell(text)
        self._note.show()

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

    def _copy_script(self) -> None:
        with self._errors_in_place():
            work = self._script_writer()
            self._aside("Comparing the layers with their files…")
            self._copying.ask(work, patience=_PATIENCE)

    def _to_clipboard(self, text: str) -> None:
        if (clipboard := QtWidgets.QApplication.clipboard()) is not None:
            clipboard.setText(text)
            self._aside("The script is on the clipboard.")

    def _ask_and_save(self) -> None:
        if folder := QtWidgets.QFileDialog.getSaveFileName(self, "Save the result as a new folder", "result")[0]:
            self.save_result(Path(folder))
