"""A live session in a process of its own, where a window's drawing cannot hold Python's lock against it."""

import os
import pickle
import signal
import subprocess
import sys
import threading
from collections import deque
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import IO, Any

from napari_medgpu.core.operator import declaration_of
from napari_medgpu.core.result import Result
from napari_medgpu.core.volume import Volume
from napari_medgpu.errors import MedGPUError
from napari_medgpu.fmri.realtime.follow import follow_scan
from napari_medgpu.fmri.realtime.runner import Runner

_START = f"import pickle, sys; sys.path[:] = pickle.load(sys.stdin.buffer); import {__name__} as it; it.serve()"
_HEARTBEAT = 0.1


@dataclass(frozen=True)
class Picture:
    """What there is to draw after a volume."""

    name: str
    scan: Volume
    statistic: Volume | None
    threshold: float | None
    contrast: str | None

    @property
    def description(self) -> str:
        if self.statistic is None:
            return "No map without events" if self.contrast is None else f"No map of {self.contrast} yet"
        return f"Map of {self.contrast}: {self.statistic.name} beyond {self.threshold:.2f}"


def run_apart(arguments: Mapping[str, Any], receive: Callable[[str, Any], object], stop: threading.Event) -> Result:
    """`follow_scan`, whose news is given to `receive` in this thread: "line", "earlier", "note", "picture" or "beat".

    If this process dies, the other saves its results and ends.
    """
    process = subprocess.Popen([sys.executable, "-P", "-c", _START], stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    assert process.stdin is not None and process.stdout is not None
    try:
        pickle.dump(sys.path, process.stdin)
        pickle.dump(dict(arguments), process.stdin, pickle.HIGHEST_PROTOCOL)
        process.stdin.flush()
        while True:
            kind, content = pickle.load(process.stdout)
            if kind == "result":
                return content
            if kind == "error":
                raise content
            receive(kind, content)
            if stop.is_set():
                process.stdin.close()
    except (EOFError, BrokenPipeError, pickle.UnpicklingError) as error:
        raise MedGPUError("The session's process ended unexpectedly. Start again, and it will catch up.") from error
    finally:
        with suppress(OSError):
            process.stdin.close()
        process.stdout.close()
        process.wait()


class _Outbox:
    """Sending never waits for the reader. Of pictures, only the latest is kept for it."""

    def __init__(self, pipe: IO[bytes]) -> None:
        self._pipe = pipe
        self._is_ready = threading.Event()
        self._news: deque[tuple[str, Any]] = deque()
        self._pictures: deque[tuple[str, Any]] = deque(maxlen=1)
        self._thread = threading.Thread(target=self._deliver)
        self._thread.start()

    def send(self, kind: str, content: Any) -> None:
        (self._pictures if kind == "picture" else self._news).append((kind, content))
        self._is_ready.set()

    def _deliver(self) -> None:
        kind = ""
        with suppress(OSError), self._pipe:
            while kind not in ("result", "error"):
                if not self._pictures and not self._news:
                    self._is_ready.wait(_HEARTBEAT)
                    self._is_ready.clear()
                waiting = self._pictures or self._news
                kind, content = waiting.popleft() if waiting else ("beat", None)
                pickle.dump((kind, content), self._pipe, pickle.HIGHEST_PROTOCOL)
                self._pipe.flush()


def serve() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # a terminal's Ctrl-C is for the window's process
    pipe = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # whatever a library prints must not get among the news
    arguments = pickle.load(sys.stdin.buffer)
    outbox = _Outbox(pipe)
    stop = threading.Event()

    def listen() -> None:
        os.read(0, 1)  # until the other end is closed
        stop.set()

    def progress(done: int, total: int) -> None:
        """Only its notes are of use."""

    def show() -> None:
        assert runner.session is not None and runner.latest is not None
        session = runner.session
        contrast = next(iter(runner.session.contrasts), None)
        outbox.send("picture", Picture(runner.name, runner.latest, session.statistic(), session.threshold(), contrast))

    progress.note = lambda text: outbox.send("note", text)  # type: ignore[attr-defined]
    threading.Thread(target=listen, daemon=True).start()
    ours: dict[str, Any] = {"callback": lambda line: outbox.send("line", line), "stop": stop, "progress": progress}
    try:
        runner = Runner(**declaration_of(follow_scan).checked(**arguments | ours))
        runner.when_idle = show
        runner.when_opened = lambda lines: outbox.send("earlier", lines)
        outbox.send("result", runner.run())
    except BaseException as error:
        outbox.send("error", error if isinstance(error, MedGPUError) else RuntimeError(repr(error)))
        if not isinstance(error, MedGPUError):
            raise
