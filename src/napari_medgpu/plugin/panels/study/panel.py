"""The Study panel: a dataset's folder in, each subject's progress and checks, and the group's findings."""

from collections import deque
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from napari.components import ViewerModel
from napari.layers import Layer
from qtpy import QtWidgets
from qtpy.QtCore import QTimer, QUrl
from qtpy.QtGui import QDesktopServices

from napari_medgpu.core.markers import Rare
from napari_medgpu.errors import MedGPUError
from napari_medgpu.pipeline.study.dry_run import overview
from napari_medgpu.pipeline.study.operator import STUDY, planned
from napari_medgpu.pipeline.study.outcome import Study
from napari_medgpu.pipeline.study.plan import Plan
from napari_medgpu.pipeline.study.stages.stage import Stage
from napari_medgpu.pipeline.summary import Outcome
from napari_medgpu.plugin.contributions.sample_data import STUDY_KEY
from napari_medgpu.plugin.forms import fields
from napari_medgpu.plugin.forms.generated import fields_for
from napari_medgpu.plugin.forms.rows import form
from napari_medgpu.plugin.forms.runner import Runner
from napari_medgpu.plugin.forms.script import call_code
from napari_medgpu.plugin.layers.from_layers import unwrapped
from napari_medgpu.plugin.layers.roles import close_layers, earlier_layers, input_of
from napari_medgpu.plugin.layers.to_layers import layer_beneath
from napari_medgpu.plugin.panels.study.checks import Picture, read_checks, show_checks
from napari_medgpu.plugin.panels.study.subjects import Subjects
from napari_medgpu.plugin.widgets.controls import button, column, keep_narrow, row, scrolling, unfolder
from napari_medgpu.plugin.widgets.findings import Findings
from napari_medgpu.plugin.widgets.latest import Latest
from napari_medgpu.plugin.widgets.report import Report

_SET_UP, _SUBJECTS, _GROUP = range(3)
_TYPING_MS = 400
_MOST_LISTED = 4
_DECIDE_THE_LIST = ("bids", "output", "contrast", "task", "raw")


class StudyPanel(Runner):
    def __init__(self, napari_viewer: ViewerModel) -> None:
        super().__init__()
        self.viewer = unwrapped(napari_viewer)
        self._bids = fields.Folder("bids")
        self._output = fields.Folder("output")
        own = [self._bids, self._output, fields.Text("task"), fields.Text("measures"), fields.Text("atlas")]
        self.fields = fields_for(STUDY, own, self.viewer)
        self.study: Study | None = None
        self.found = Report()
        self.subjects = Subjects()
        self.analysis = keep_narrow(QtWidgets.QComboBox())
        self.findings = Findings(self.viewer)
        self._plan: Plan | None = None
        self._done: set[str] = set()
        self._last: dict[str, Any] | None = None
        """The arguments of the last run that ended, with which the group is tested again."""
        self._events = deque[Callable[[], None]]()
        self._checks: list[Layer] = []
        self._shown: tuple[str, ...] | None = None
        self._lay_out()

        self._listing = Latest(self)
        self._listing.answered.connect(self._show_plan)
        self._listing.failed.connect(self.found.fail)
        self._reading = Latest(self)
        self._reading.answered.connect(self._show_checks)
        self._reading.failed.connect(self.report.fail)
        self._typing = QTimer(self)
        self._typing.setSingleShot(True)
        self._typing.timeout.connect(self._list)
        for name in _DECIDE_THE_LIST:
            self.fields[name].widget.changed.connect(self._list_soon)
        self.subjects.picked.connect(self.open_checks)
        self.subjects.ticked.connect(self._test_again)
        self.analysis.activated.connect(self._show_analysis)
        self.viewer.layers.events.inserted.connect(self._take_sample)
        self._take_sample()
        self._show_state()

    @property
    def is_reading(self) -> bool:
        """Whether the dataset is being listed, or a subject's checks are being read."""
        return self._typing.isActive() or self._listing.busy or self._reading.busy

    def choose(self, **values: Any) -> None:
        """Fill in inputs, by the names of `study`'s parameters."""
        for name, value in values.items():
            self.fields[name].set(value)

    def run(self) -> None:
        if self.busy:
            return
        self.result = self.study = self._last = None
        with self._errors_in_place():
            self._launch(self._arguments(), "all", "Running")
            self.tabs.setCurrentIndex(_SUBJECTS)
        if not self.busy:
            self._end()

    def script(self) -> str:
        """Python that does what Run would do now."""
        arguments = self._arguments() | {"exclude": self.subjects.unticked or None}
        codes = {name: repr(value) for name, value in arguments.items() if not STUDY.options[name].is_default(value)}
        return f"import napari_medgpu as mg\n\nstudy = {call_code('study', codes, positional=2)}\n"

    def open_checks(self, label: str) -> None:
        """Show a subject's T1, mean scans, masks and maps, in place of the last one's."""
        stages = self._plan.stages.get(label, ()) if self._plan else ()
        if not any(stage.key in self._done for stage in stages):
            self._aside(f"sub-{label} has no results yet.")
            return
        self._reading.ask(partial(read_checks, stages, set(self._done)))

    def _arguments(self) -> dict[str, Any]:
        bids = self._bids.path()
        if not bids:
            raise MedGPUError("No dataset is chosen. Give the top folder of a BIDS dataset, or fMRIPrep's output.")
        folders = {"bids": bids, "output": self._output.path() or str(_usual_output(Path(bids)))}
        return folders | {name: field.value(None) for name, field in self.fields.items() if name not in folders}

    def _launch(self, arguments: dict[str, Any], level: str, doing: str) -> None:
        """The job's thread leaves its news in a queue of its own, so that a cancelled one's is never shown."""
        events = self._events = deque[Callable[[], None]]()
        unticked = self.subjects.unticked
        self._typing.stop()
        self._listing.forget()
        listeners = {
            "on_plan": lambda plan: events.append(partial(self._show_plan, plan)) if level == "all" else None,
            "on_stage": lambda stage, outcome: events.append(partial(self._show_stage, stage, outcome)),
            "on_tests": lambda study: events.append(partial(self._show_tests, study)),
        }
        exclude = (
            unticked if self._plan is not None and self._plan.dataset.root.is_relative_to(arguments["bids"]) else []
        )

        def finish(study: Study) -> None:
            self._last = arguments
            self._tell(study)
            if self.subjects.unticked != unticked:
                QTimer.singleShot(0, self._test_again)

        call = partial(STUDY.call, **arguments, **listeners, level=level, exclude=exclude)
        self._start(lambda progress: call(progress=progress), doing, [], finish)

    def _test_again(self) -> None:
        if self._last is None:  # a run that is under way looks at the ticks when it ends
            return
        self.cancel()
        with self._errors_in_place():
            self._launch(self._last, "group", "Testing the group again")

    def _poll(self) -> None:
        has_ended = self._task is not None and self._task.job.outcome.done()
        while self._task is not None and self._events:
            with self._errors_in_place():
                self._events.popleft()()
        if self._task is not None and (has_ended or not self._task.job.outcome.done()):
            super()._poll()

    def _list_soon(self) -> None:
        self._typing.start(_TYPING_MS)

    def _list(self) -> None:
        if self.busy or not self._bids.path():
            return
        with self._errors_in_place():
            arguments = STUDY.checked(**self._arguments())
            self.found.tell("Looking through the dataset…")
            self._listing.ask(partial(planned, Path(arguments["bids"]), Path(arguments["output"]), arguments))

    def _show_plan(self, plan: Plan) -> None:
        if self._plan is not None and self._plan.dataset.root != plan.dataset.root:
            self.subjects.list_plan(None)
        self._plan = plan
        self._done.clear()
        self._last = None
        self.found.tell(" ".join(overview(plan)), warnings=plan.notes)
        self.subjects.list_plan(plan)

    def _show_stage(self, stage: Stage, outcome: Outcome) -> None:
        if outcome.row["status"] == "ok":
            self._done.add(stage.key)
        self.subjects.report(stage, outcome)

    def _show_tests(self, study: Study) -> None:
        self.study = study
        self.subjects.report_group(study)
        shown = self.analysis.currentText()
        self.analysis.clear()
        self.analysis.addItems(list(study.groups))
        self.analysis.setCurrentIndex(max(0, self.analysis.findText(shown)))
        self.analysis.setVisible(len(study.groups) > 1)
        self._show_analysis()
        self._show_state()

    def _show_analysis(self) -> None:
        title = self.analysis.currentText()
        self.result = self.study.groups.get(title) if self.study else None
        self._close_checks()
        shown = None if self.result is None else input_of(self.result)
        if self._shown is not None and self._shown != shown:  # they must not pass for the present subjects' maps
            close_layers(self.viewer, [layer for _, layer in earlier_layers(self.viewer, self._shown)])
        self._shown = shown
        if self.result is None:
            return
        with self._adding_layers():
            placement = layer_beneath(next(iter(self.result.values())), self.result.source, self.viewer)[0]
            self.findings.present(self.result, placement, None)

    def _show_checks(self, pictures: list[Picture]) -> None:
        with self._errors_in_place():
            self._close_checks()
            self._checks = show_checks(pictures, self.viewer)

    def _close_checks(self) -> None:
        for layer in self._checks:
            if layer in self.viewer.layers:
                self.viewer.layers.remove(layer)
        self._checks = []

    def _tell(self, study: Study) -> None:
        troubles = list(dict.fromkeys([*study.failures, *study.left_out, *study.warnings]))
        more = [f"The report has {len(troubles) - _MOST_LISTED} more."] if len(troubles) > _MOST_LISTED else []
        entered = "" if self.result is None else f" {self.result.summary['subjects']} subjects are in the group."
        self.report.tell(f"Saved in {study.plan.output}.{entered}", warnings=[*troubles[:_MOST_LISTED], *more])

    def _take_sample(self) -> None:
        """The sample's layers name the study that they are from."""
        for layer in self.viewer.layers:
            if STUDY_KEY in layer.metadata and not self._bids.path():
                self.choose(**layer.metadata[STUDY_KEY])

    def _lay_out(self) -> None:
        self.run_button = button("Run", "Run in the background. What was done before is not done again.", self.run)
        self.cancel_button = button("Cancel", "Stop. Finished stages are kept.", self.cancel)
        self.report_button = button("Open report", "Open report.html in a browser.", self._open_report)
        self.script_button = button("Copy as script", "Copy Python that runs these settings.", self._copy_script)
        self.fields["output"].widget.native.setPlaceholderText("beside the dataset")
        usual = [field for field in self.fields.values() if Rare not in field.option]
        folded = form([field for field in self.fields.values() if Rare in field.option])
        self.more_button = unfolder(folded)
        set_up = column(form([*usual[:2], self.found, *usual[2:]]), self.more_button, folded)
        self._pages = [set_up, self.subjects, column(self.analysis, self.findings)]
        self.tabs = QtWidgets.QTabBar()
        self.tabs.setDrawBase(False)
        page = QtWidgets.QWidget()
        layout = QtWidgets.QVBoxLayout(page)
        layout.setContentsMargins(0, 0, 0, 0)
        for title, own in zip(("Set up", "Subjects", "Group"), self._pages, strict=True):
            self.tabs.addTab(title)
            layout.addWidget(own, stretch=0 if own is set_up else 100)
        layout.addStretch(1)
        self.page_area = scrolling(page)
        content = QtWidgets.QWidget()
        whole = QtWidgets.QVBoxLayout(content)
        whole.addWidget(self.tabs)
        whole.addWidget(self.page_area, stretch=1)
        whole.addWidget(row(self.run_button, self.cancel_button))
        whole.addWidget(row(self.report_button, self.script_button))
        for widget in (self.bar, self._note, self.report):
            whole.addWidget(widget)
        self._note.hide()
        self.setWidget(content)
        self.tabs.currentChanged.connect(self._turn_page)
        self._turn_page(_SET_UP)

    def _turn_page(self, number: int) -> None:
        for page in self._pages:
            page.setVisible(page is self._pages[number])
        if number == _GROUP:
            self._close_checks()  # they would cover the group's map

    def _show_state(self) -> None:
        super()._show_state()
        self.run_button.setEnabled(not self.busy)
        self.cancel_button.setEnabled(self.busy)
        self.report_button.setEnabled(self.study is not None and not self.busy)
        self.tabs.setTabEnabled(_GROUP, self.result is not None)

    def _open_report(self) -> None:
        if self.study is not None:
            QDesktopServices.openUrl(QUrl.fromLocalFile(str(self.study.report)))

    def _copy_script(self) -> None:
        with self._errors_in_place():
            if (clipboard := QtWidgets.QApplication.clipboard()) is not None:
                clipboard.setText(self.script())
                self._aside("The script is on the clipboard.")


def _usual_output(bids: Path) -> Path:
    return bids.with_name(f"{bids.name}_medgpu")
