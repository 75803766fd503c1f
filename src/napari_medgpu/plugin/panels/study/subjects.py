"""The list of a study's subjects: their scans, their progress, and a tick for each that is in the group."""

from html import escape

from qtpy.QtCore import QSignalBlocker, Qt, Signal
from qtpy.QtGui import QColor
from qtpy.QtWidgets import QHeaderView, QTreeWidget, QTreeWidgetItem

from napari_medgpu.pipeline.study.outcome import Study
from napari_medgpu.pipeline.study.plan import Plan
from napari_medgpu.pipeline.study.schedule import NOT_RUN
from napari_medgpu.pipeline.study.stages.stage import Stage
from napari_medgpu.pipeline.summary import Outcome

_LABEL = Qt.ItemDataRole.UserRole
_TROUBLE = QColor(230, 60, 60, 70)
_CLEAR = QColor(0, 0, 0, 0)


class Subjects(QTreeWidget):
    picked = Signal(str)
    """A subject was clicked. It gives the label."""
    ticked = Signal()

    def __init__(self) -> None:
        super().__init__()
        self.setHeaderLabels(["Subject", "State"])
        self.setMinimumHeight(180)
        self.setIndentation(14)
        self.setToolTip("Click a subject to see its checks. Untick it to test the group without it.")
        if (header := self.header()) is not None:
            header.setStretchLastSection(False)
            header.setSectionResizeMode(0, QHeaderView.ResizeMode.Stretch)
            header.setSectionResizeMode(1, QHeaderView.ResizeMode.ResizeToContents)
        self.items_by_label: dict[str, QTreeWidgetItem] = {}
        self._of_stages: dict[str, QTreeWidgetItem] = {}
        self._states: dict[str, dict[str, str]] = {}
        self._was_ticked = False
        self.itemChanged.connect(self._tick)
        self.itemClicked.connect(self._click)

    @property
    def unticked(self) -> list[str]:
        return [label for label, item in self.items_by_label.items() if item.checkState(0) != Qt.CheckState.Checked]

    def list_plan(self, plan: Plan | None) -> None:
        """Those who were unticked stay so."""
        unticked = self.unticked
        with QSignalBlocker(self):
            self.clear()
            self.items_by_label.clear()
            self._of_stages.clear()
            self._states.clear()
            for label, stages in plan.stages.items() if plan else ():
                item = self.items_by_label[label] = QTreeWidgetItem(
                    self, [f"sub-{label}", "" if stages else "no scans"]
                )
                item.setData(0, _LABEL, label)
                item.setCheckState(0, Qt.CheckState.Unchecked if label in unticked else Qt.CheckState.Checked)
                self._states[label] = {stage.key: NOT_RUN for stage in stages}
                for stage in stages:
                    name = stage.title.partition("_")[2]
                    self._of_stages[stage.key] = QTreeWidgetItem(item, [f"{stage.kind} {name}".strip(), ""])

    def report(self, stage: Stage, outcome: Outcome) -> None:
        label = stage.name.entities["sub"]
        if stage.key not in self._of_stages:  # the folder has changed since it was listed
            return
        row = outcome.row
        states = self._states[label]
        states[stage.key] = row["status"]
        done = sum(state == "ok" for state in states.values())
        summary = (
            "failed" if "failed" in states.values() else "done" if done == len(states) else f"{done} of {len(states)}"
        )
        told = " ".join(str(row.get(key) or "") for key in ("error", "left_out", "warnings")).strip()
        self._mark(self._of_stages[stage.key], "done" if row["status"] == "ok" else row["status"], told)
        self._mark(self.items_by_label[label], summary, told if row["status"] == "failed" else "")

    def report_group(self, study: Study) -> None:
        """Mark those who have results, and yet are in no test."""
        causes = {label: cause for analysis in study.analyses for label, cause in analysis.left_out}
        for label, states in self._states.items():
            if states and set(states.values()) == {"ok"}:
                self._mark(self.items_by_label[label], "left out" if label in causes else "done", causes.get(label, ""))

    def _mark(self, item: QTreeWidgetItem, state: str, tip: str) -> None:
        with QSignalBlocker(self):
            item.setText(1, state)
            item.setBackground(1, _TROUBLE if state in ("failed", "left out") else _CLEAR)
            for column in (0, 1):
                item.setToolTip(column, tip and f"<p>{escape(tip)}</p>")

    def _tick(self) -> None:
        self._was_ticked = True
        self.ticked.emit()

    def mousePressEvent(self, event: object) -> None:
        self._was_ticked = False
        super().mousePressEvent(event)  # type: ignore[arg-type]

    def _click(self, item: QTreeWidgetItem) -> None:
        if not self._was_ticked:  # a click on the tick is no wish to see the subject
            self.picked.emit((item.parent() or item).data(0, _LABEL))
