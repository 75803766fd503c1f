"""`medgpu realtime`, which saves as it goes, can print each volume's values, and ends well on Ctrl-C."""

import os
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from napari_medgpu.cli.operator_command import OUTPUT, Entry, OperatorCommand, Typed
from napari_medgpu.cli.operator_run import files_among, read_options
from napari_medgpu.cli.running import report
from napari_medgpu.core.markers import Flag
from napari_medgpu.errors import MedGPUError
from napari_medgpu.fmri.realtime.journal import as_line
from napari_medgpu.fmri.realtime.options import FEEDBACK
from napari_medgpu.io.atomic import check_not_inputs

STDOUT = Entry(Flag("--stdout", "", "Print each volume's line of JSON, and nothing else."), FEEDBACK.title)
_WRITTEN = ("t.nii.gz", "F.nii.gz", "effect.nii.gz", "mask.nii.gz", "motion.tsv", "volumes.tsv", "design.tsv")


def perform(command: OperatorCommand, typed: Typed) -> None:
    operator, options = command.chosen(typed, 1)
    source = Path(typed[command.input.name])
    output = Path(typed[OUTPUT.name])
    stdout = STDOUT.flag.name in typed
    if "speed" in options and (source.is_dir() or "speed" in operator.idle(options)):
        raise MedGPUError("--speed needs a run to replay without --no-wait. Add that, or leave it out.")
    check_not_inputs([source, *files_among(operator, options)], [output / name for name in _WRITTEN])
    said: set[str] = set()

    def send(values: dict[str, Any]) -> None:
        try:
            print(as_line(values), end="", flush=True)
        except OSError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            note("Nothing reads the standard output any more. The session and its log go on.")

    def progress(done: int, total: int) -> None:
        if done and sys.stderr.isatty() and not (stdout and sys.stdout.isatty()):
            print(f"volume {done} of {total}" if total else f"volume {done}", end="\r", file=sys.stderr)

    def note(text: str) -> None:
        said.add(text)
        if text:
            with suppress(OSError):
                print(text, file=sys.stderr, flush=True)

    progress.note = note  # type: ignore[attr-defined]
    options = read_options(operator, options) | {"output": output, "device": typed.get("--device", "auto")}
    with _stopping_on_signals() as stop:
        result = operator.call(source, **options, callback=send if stdout else None, stop=stop, progress=progress)
    with redirect_stdout(sys.stderr if stdout else sys.stdout):
        report(replace(result, warnings=tuple(text for text in result.warnings if text not in said)), output)


@contextmanager
def _stopping_on_signals() -> Iterator[threading.Event]:
    """The first Ctrl-C or kill lets the volume in hand be finished and saved. A second one does not wait."""
    stop = threading.Event()

    def handle(*_: object) -> None:
        if stop.is_set():
            raise KeyboardInterrupt
        stop.set()

    is_main = threading.current_thread() is threading.main_thread()
    usual = {number: signal.signal(number, handle) for number in (signal.SIGINT, signal.SIGTERM) if is_main}
    try:
        yield stop
    finally:
        for number, handler in usual.items():
            signal.signal(number, handler)
