"""What a worker does with a scan: read, compute, write. Its threads compute in turn, and read and write meanwhile."""

import os
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from datetime import UTC, datetime
from importlib import import_module
from typing import Any

from napari_medgpu import compute
from napari_medgpu.compute import ProgressCallback
from napari_medgpu.errors import MedGPUError
from napari_medgpu.io import load
from napari_medgpu.pipeline import derivatives, records
from napari_medgpu.pipeline.chain import run_chain, with_files_read
from napari_medgpu.pipeline.plan import Job, Made
from napari_medgpu.pipeline.revisions import revisions_of
from napari_medgpu.pipeline.summary import Outcome, failure


def process(job: Job, device: str) -> Outcome:
    """Never raises: whatever is wrong with one scan must not stop the others."""
    started = time.perf_counter()
    try:
        return _process(job, device, None)
    except Exception as error:
        if not isinstance(error, MedGPUError) and _is_lost(device):
            print(f"The GPU failed on {job.scan}, so its worker ends: {error}", file=sys.stderr, flush=True)
            os._exit(1)  # Dask starts another, and runs this one's scans again
        return failure(error, seconds=time.perf_counter() - started, has_older=records.has_record(job.output, job.name))


def process_here(job: Job, device: str, progress: ProgressCallback) -> Outcome:
    """As `process`, in the caller's own process, which a failed GPU must not end. `progress` may raise to cancel."""
    started = time.perf_counter()
    cancellations = []

    def watched(done: int, total: int) -> None:
        try:
            progress(done, total)
        except Exception as error:
            cancellations.append(error)
            raise

    try:
        return _process(job, device, watched)
    except Exception as error:
        if cancellations:
            raise
        return failure(error, seconds=time.perf_counter() - started, has_older=records.has_record(job.output, job.name))


def _is_lost(device: str) -> bool:
    """After a fault in a kernel, or a display's watchdog, every later CUDA call of the process fails."""
    try:
        compute.choose(device).backend.synchronise()
    except MedGPUError:  # it never worked
        return False
    except Exception:
        return True
    return False


def _process(job: Job, device: str, progress: ProgressCallback | None) -> Outcome:
    started = time.perf_counter()
    for module in job.modules:
        import_module(module)
    stamps = records.stamps(job.inputs)
    sources = records.with_digests(stamps)
    record = records.read_record(job)
    if records.is_result(record, job, sources):
        were_touched = record["sources"] != sources  # or else a worker finished it in this batch, just before it died
        records.write_record(job, record | {"scan": str(job.scan), "sources": sources})
        return Outcome(records.row_of(record), is_reused=were_touched)
    if job.refusal:
        raise MedGPUError(job.refusal)
    if job.recipe is None or not job.recipe.is_from_results:
        records.check_owner(record, job, sources)
    with _made(job, device, progress, started) as made:
        if records.stamps(job.inputs) != stamps:
            raise MedGPUError(f"The files of {job.scan.name} changed while it was worked on. Run the batch again.")
        row = {
            "status": "ok",
            "seconds": sum(made.seconds.values()),
            **{f"{stage}_seconds": time for stage, time in made.seconds.items()},
            "device": made.device,
            "finished": datetime.now(UTC).isoformat(timespec="milliseconds"),
            "warnings": " ".join(dict.fromkeys(made.warnings)),
            **made.figures,
        }
        origin = {
            "scan": str(job.scan),
            "settings": job.settings,
            "revisions": revisions_of(job.steps),
            "sources": sources,
        }
        records.commit(job, made.files, origin | {"steps": made.steps, "maps": made.maps, "row": row})
    return Outcome(row)


@contextmanager
def _made(job: Job, device: str, progress: ProgressCallback | None, started: float) -> Iterator[Made]:
    if job.recipe is not None:
        with records.scratch_for(job) as scratch:
            yield job.recipe.make(scratch, device, progress)
        return
    scan = load(job.scan)
    notes = list(scan.notes)
    steps = [with_files_read(step, scan, notes) for step in job.steps]
    seconds = {"read": time.perf_counter() - started}

    with compute.turn():
        started = time.perf_counter()
        result, descriptions = run_chain(scan, steps, device)
        seconds["compute"] = time.perf_counter() - started
    del scan, steps

    started = time.perf_counter()
    notes += [text for step in descriptions for text in step["warnings"]]
    with derivatives.staged(job, result) as (files, maps):
        seconds["write"] = time.perf_counter() - started
        yield Made(files, maps, descriptions, notes, _figures(descriptions), seconds, result.device)


def _figures(descriptions: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """Each step's summary. Where two steps have a figure of one name, the later's has the step's number before it."""
    figures: dict[str, Any] = {}
    for number, description in enumerate(descriptions, 1):
        for name, value in description["summary"].items():
            figures[f"step{number}_{name}" if name in figures else name] = value
    return figures
