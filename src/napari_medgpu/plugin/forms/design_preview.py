"""The design that a run would fit, or what is wrong with it, kept up to date while it is typed."""

from collections.abc import Callable, Sequence
from typing import TypeAlias

from qtpy.QtCore import QTimer
from qtpy.QtWidgets import QVBoxLayout, QWidget

from napari_medgpu.plugin.forms.fields import Field
from napari_medgpu.plugin.widgets.design_picture import DesignPicture
from napari_medgpu.plugin.widgets.latest import Latest, explained
from napari_medgpu.plugin.widgets.report import Report
from napari_medgpu.stats.analysis import Design

Build: TypeAlias = Callable[[], tuple[Design, Sequence[str]]]
"""Gives a design and the names of its rows. It runs in the background, so it must not touch a widget."""

_PAUSE_MS = 250


class DesignPreview(QWidget):
    """`prepare` reads the panel's inputs, and gives None if there is no design to show.

    While `contrasts` is empty the user is still at work, so what is amiss is not shown as an error.
    """

    def __init__(self, prepare: Callable[[], Build | None], contrasts: Field, picture: DesignPicture) -> None:
        super().__init__()
        self._prepare = prepare
        self._contrasts = contrasts
        self.picture = picture
        self.report = Report()
        column = QVBoxLayout(self)
        column.setContentsMargins(0, 0, 0, 0)
        column.addWidget(self.picture)
        column.addWidget(self.report)
        self._build = Latest(self)
        self._build.answered.connect(self._draw)
        self._build.failed.connect(self._fail)
        self._pause = QTimer(self)
        self._pause.setSingleShot(True)
        self._pause.setInterval(_PAUSE_MS)
        self._pause.timeout.connect(self._ask)
        self.hide()

    @property
    def busy(self) -> bool:
        return self._pause.isActive() or self._build.busy

    def refresh(self) -> None:
        self._build.forget()
        self._pause.start()

    def _ask(self) -> None:
        try:
            build = self._prepare()
        except Exception as error:
            self._fail(explained(error))
            return
        if build is None:
            self.hide()
        else:
            self._build.ask(build)

    def _draw(self, answer: tuple[Design, Sequence[str]]) -> None:
        design, names = answer
        self.picture.draw(design, names)
        self.report.tell(self.picture.caption(), warnings=design.warnings)
        self.picture.show()
        self.show()

    def _fail(self, message: str) -> None:
        if self._contrasts.value(None):
            self.report.fail(message)
        else:
            self.report.warn(message)
        self.picture.hide()
        self.show()
