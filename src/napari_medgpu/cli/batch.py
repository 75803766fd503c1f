"""`medgpu batch`."""

import sys
import time
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer

from napari_medgpu.cli.running import COMPUTING, Device, Folder, Scheduler, Workers, option, options_under, run
from napari_medgpu.errors import MedGPUError

_INPUTS = "BIDS datasets, scans, folders of scans, wildcards in quotes, or .txt files that list those."
_RUN = 'A command without its scan and output, such as "denoise, fit tensor". @fa is an earlier step\'s map.'
_MASK = "A file for all scans, a pattern such as {folder}/{base}_mask.nii.gz, or auto to find each brain."
_SCANS = "Take only the scans of a folder whose names fit, such as '*_task-rest_bold'."
_AT_ONCE = "The scans that a worker holds: it computes one, and reads or writes the others. By default 4."
_FAILURES_PRINTED = 20
_computing = options_under(COMPUTING)


def batch(
    inputs: Annotated[list[str], typer.Argument(metavar="INPUTS...", help=_INPUTS)],
    output: Folder,
    commands: Annotated[list[str] | None, option(_RUN, "STEPS", "--run")] = None,
    settings: Annotated[list[Path] | None, option("What a panel has exported. Several make a chain.", "FILE")] = None,
    mask: Annotated[str | None, option(_MASK, "FILE|auto")] = None,
    scans: Annotated[str | None, option(_SCANS, "PATTERN")] = None,
    seed: Annotated[int | None, _computing("For the steps that draw. By default their own, or else 0.")] = None,
    device: Device = "auto",
    workers: Workers = None,
    scheduler: Scheduler = None,
    at_once: Annotated[int | None, _computing(_AT_ONCE, "N")] = None,
) -> None:
    """Run an operator, or a chain of them, on every scan of a cohort.

    Writes a BIDS-derivatives folder, and summary.tsv with a row for each scan. A scan that fails is reported, the rest
    go on, and the exit code is 1. Run the command again to resume: only what is unfinished or changed is done.
    By default there is a worker for each GPU or, without one, for every four cores.
    """
    from napari_medgpu.cli.batch_steps import steps_in
    from napari_medgpu.pipeline.cohort import run_cohort
    from napari_medgpu.pipeline.derivatives import SUMMARY
    from napari_medgpu.pipeline.settings import read_settings
    from napari_medgpu.pipeline.steps import chain_of

    if bool(commands) == bool(settings):
        raise MedGPUError('Say what to do, either with --run, as in --run "fit tensor", or with --settings FILE.')
    if scheduler is not None and (workers is not None or at_once is not None):
        raise MedGPUError("A cluster that is running has its own workers. Leave out --workers and --at-once.")
    steps = [step for text in commands or () for step in steps_in(text)]
    steps += [step for path in settings or () for step in read_settings(path)]
    started = time.perf_counter()
    failures = 0

    def tell(file: str, fault: str) -> None:
        nonlocal failures
        if (failures := failures + 1) <= _FAILURES_PRINTED:
            print(f"failed: {fault}" if file in fault else f"failed: {file}: {fault}", file=sys.stderr)
        elif failures == _FAILURES_PRINTED + 1:
            print(f"More have failed, which {output / SUMMARY} lists.", file=sys.stderr)

    cohort: Any = partial(run_cohort, scheduler=scheduler, workers=workers)  # it starts them only if there is work
    options: dict[str, Any] = {"device": device, "at_once": at_once}
    counts: Any = run(cohort, inputs, output, chain_of(steps, mask, seed), pattern=scans, on_failure=tell, **options)
    details = [
        f"{counts[key]:,} {text}"
        for key, text in (("reused", "done before"), ("warned", "with warnings"))
        if counts[key]
    ]
    ok = f"{counts['ok']:,} ok" + (f" ({', '.join(details)})" if details else "")
    print(f"{ok}, {counts['failed']:,} failed, in {time.perf_counter() - started:,.1f} s; wrote {output / SUMMARY}")
    if failures:
        raise typer.Exit(1)
