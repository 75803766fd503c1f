"""`medgpu realtime`."""

import os
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout, suppress
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import typer

from napari_medgpu.cli.group import split_name
from napari_medgpu.cli.preprocessing import HEAD_RADIUS
from napari_medgpu.cli.running import Device, Folder, RepetitionTime, options_under, protect, read, report
from napari_medgpu.errors import MedGPUError

_source, _model, _feedback = map(options_under, ("Source", "Model", "Feedback"))


def realtime(
    source: Annotated[
        Path, typer.Argument(metavar="FOLDER|BOLD", help="An export folder to watch, or a run to replay.")
    ],
    output: Folder,
    events: Annotated[
        list[str] | None,
        _model("A BIDS table, NAME=FILE in FSL's 3 columns, or blocks: 'rest 20, task 20'. May be repeated.", "FILE"),
    ] = None,
    contrast: Annotated[
        list[str] | None, _model("'faces - houses'; NAME= before it names its folder. May be repeated.", "EXPR")
    ] = None,
    mask: Annotated[
        str | None, _model("Fit only where this image is not 0; auto finds the brain.", "FILE|auto")
    ] = None,
    fwhm: Annotated[
        float | None, _model("The smoothing. By default 6, or two voxels for a small animal.", "MM")
    ] = None,
    hrf: Annotated[str | None, _model("The haemodynamic response. By default spm.", "spm|glover|none")] = None,
    drift: Annotated[str | None, _model("By default cubic.", "cubic|cosine|none")] = None,
    high_pass: Annotated[float | None, _model("The cosine drift's highest frequency. By default 0.01.", "HZ")] = None,
    noise_model: Annotated[
        str | None, _model("By default ar, which prewhitens. The threshold of ols holds no error rate.", "ar|ols")
    ] = None,
    reference: Annotated[Path | None, _model("Correct motion to this. By default the first volume.", "FILE")] = None,
    no_motion: Annotated[bool, _model("The volumes are aligned already.", None, "--no-motion")] = False,
    no_wait: Annotated[
        bool, _source("Replay as fast as possible, or read the folder as it is now and end.", None, "--no-wait")
    ] = False,
    tr: RepetitionTime = None,
    n_volumes: Annotated[int | None, _source("End after this many.", "N")] = None,
    timeout: Annotated[float | None, _source("End when no volume has come for so long. By default 30.", "S")] = None,
    series: Annotated[
        str | None,
        _source(
            "A DICOM series, the newest that is there, or one that has yet to begin. By default the run that is "
            "being written, or else the next.",
            "N|newest|next",
        ),
    ] = None,
    pattern: Annotated[str | None, _source("Read only names like 'vol_#_*.nii', where # counts the volumes.")] = None,
    first: Annotated[int | None, _source("The number of the file at time 0. By default 0 or 1.", "N")] = None,
    speed: Annotated[float | None, _source("Replay this many times faster than the scanner.", "X")] = None,
    stdout: Annotated[
        bool, _feedback("Print each volume's line of JSON, and nothing else, to standard output.", None, "--stdout")
    ] = False,
    region: Annotated[Path | None, _feedback("Give the percent signal change in each label of this.", "FILE")] = None,
    classify: Annotated[str | None, _feedback("Conditions to tell apart, such as 'face, house'.", "NAMES")] = None,
    train_seconds: Annotated[float | None, _feedback("Train on the first so many seconds.", "S")] = None,
    train_run: Annotated[list[Path] | None, _feedback("Train on an earlier run. May be repeated.", "BOLD")] = None,
    train_events: Annotated[
        list[str] | None, _feedback("For all training runs, or for each. By default --events.", "FILE")
    ] = None,
    delay: Annotated[float | None, _feedback("By how much the brain lags the events. By default 4.", "S")] = None,
    motion_limit: Annotated[
        float | None, _feedback("The displacement that alerts. By default 0.5, or less for a small animal.", "MM")
    ] = None,
    head_radius: Annotated[float | None, _feedback(HEAD_RADIUS, "MM")] = None,
    device: Device = "auto",
) -> None:
    """Analyse each fMRI volume as the scanner writes it, for live maps and neurofeedback.

    Writes a line of volumes.jsonl for each volume, and keeps t and the other results up to date. Ctrl-C ends the
    session. A finished run that lies in the folder is passed over. An interrupted session that is started again with
    the same folders catches up.

    Eklund et al., MICCAI 2009.
    """
    from napari_medgpu.fmri.realtime.follow import follow_scan
    from napari_medgpu.fmri.realtime.journal import as_line

    for flag, value, needed, present in [
        ("--high-pass", high_pass, "--drift cosine", drift == "cosine"),
        ("--train-events", train_events or None, "--train-run", bool(train_run)),
        ("--speed", speed, "a run to replay without --no-wait", not no_wait and not source.is_dir()),
    ]:
        if value is not None and not present:
            raise MedGPUError(f"{flag} needs {needed}. Add that, or leave it out.")
    named = [Path(text) for _, text in map(split_name, [mask or "", *(events or ())]) if os.path.isfile(text)]  # noqa: PTH113
    maps = [output / f"{name}.nii.gz" for name in ("t", "F", "effect", "mask")]
    tables = [output / f"{name}.tsv" for name in ("motion", "volumes", "design")]
    protect([source, reference, region, *(train_run or ()), *named], [*maps, *tables])
    said: set[str] = set()

    def send(values: dict[str, Any]) -> None:
        try:
            print(as_line(values), end="", flush=True)
        except OSError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            note("Nothing reads the standard output any more. The session and its log go on.")

    def progress(done: int, total: int) -> None:
        if done and sys.stderr.isatty() and not (stdout and sys.stdout.isatty()):
            print(f"volume {done}{f' of {total}' * bool(total)}", end="\r", file=sys.stderr)

    def note(text: str) -> None:
        said.add(text)
        if text:
            with suppress(OSError):
                print(text, file=sys.stderr, flush=True)

    progress.note = note  # type: ignore[attr-defined]
    options: dict[str, Any] = {
        "tr": tr,
        "n_volumes": n_volumes,
        "reference": read(reference),
        "mask": mask if mask in (None, "auto") else read(Path(str(mask))),
        "fwhm": fwhm,
        "hrf": hrf,
        "drift": drift,
        "high_pass": high_pass,
        "noise_model": noise_model,
        "head_radius": head_radius,
        "region": read(region),
        "delay": delay,
        "classify": classify,
        "train_seconds": train_seconds,
        "train_runs": [read(path) for path in train_run or ()] or None,
        "train_events": train_events[0] if train_events and len(train_events) == 1 else train_events or None,
        "motion_limit": motion_limit,
        "series": series,
        "pattern": pattern,
        "first": first,
        "timeout": timeout,
        "speed": speed,
        "callback": send if stdout else None,
    }
    with _stopping_on_signals() as stop:
        result = follow_scan(
            source,
            _named(events),
            _named(contrast),
            output=output,
            motion=not no_motion,
            wait=not no_wait,
            stop=stop,
            device=device,
            progress=progress,
            **{name: value for name, value in options.items() if value is not None},
        )
    with redirect_stdout(sys.stderr if stdout else sys.stdout):
        report(replace(result, warnings=tuple(text for text in result.warnings if text not in said)), output)


def _named(texts: list[str] | None) -> list[Any] | None:
    return [{name: text} if name else text for name, text in map(split_name, texts or ())] or None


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
