"""Short work that follows a control, such as a slider, without holding up the window."""

import logging
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any

from qtpy.QtCore import QObject, QTimer, Signal

from napari_medgpu.errors import MedGPUError
from napari_medgpu.plugin.layers.pacing import is_paced

_POLL_MS = 25

_log = logging.getLogger(__name__)


class Latest(QObject):
    """Answers only the last question. It is no `Job`, because it must not wait for a run to end."""

    answered = Signal(object)
    failed = Signal(str)

    def __init__(self, parent: Any) -> None:
        super().__init__(parent)
        self._thread = ThreadPoolExecutor(1, "medgpu panel")
        self._outcome: Future[Any] | None = None
        self._timer = QTimer(self)
        self._timer.setInterval(_POLL_MS)
        self._timer.timeout.connect(self._tick)

    @property
    def busy(self) -> bool:
        return self._outcome is not None

    def ask(self, work: Callable[[], Any], *, patience: float = 0) -> None:
        """Work that ends within `patience` seconds is answered before this returns."""
        self.forget()
        self._outcome = self._thread.submit(work)
        self._timer.start()
        if patience:
            wait([self._outcome], patience)
            self._poll()

    def forget(self) -> None:
        self._timer.stop()
        if self._outcome is not None:
            self._outcome.cancel()
            self._outcome = None

    def _tick(self) -> None:
        if not is_paced():
            self._poll()

    def _poll(self) -> None:
        if (outcome := self._outcome) is None or not outcome.done():
            return
        self.forget()
        if (error := outcome.exception()) is None:
            self.answered.emit(outcome.result())
        else:
            self.failed.emit(explained(error))


def explained(error: BaseException) -> str:
    """What to tell the user. A fault that is not theirs goes to the log too."""
    if isinstance(error, MedGPUError):
        return str(error)
    _log.error("A panel's work failed", exc_info=error)
    return f"Something unexpected went wrong ({error!r}). Please report it, with napari's log."
