"""What a worker does with a scan: read, compute, write. Its threads compute in turn, and read and write meanwhile."""

import os
import sys
import threading
import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import numpy as np

from napari_medgpu import compute
from napari_medgpu.batch import derivatives, operators, patterns, records
from napari_medgpu.batch.brain import brain_of
from napari_medgpu.batch.operators import FIT, PREPROCESS, SUBJECT
from napari_medgpu.batch.plan import Job
from napari_medgpu.batch.revisions import revisions_of
from napari_medgpu.batch.settings import Step
from napari_medgpu.batch.summary import Outcome, failure
from napari_medgpu.errors import MedGPUError
from napari_medgpu.io import load
from napari_medgpu.io.gradient_files import as_gradients
from napari_medgpu.io.names import image_suffix
from napari_medgpu.io.result_inputs import input_fields
from napari_medgpu.io.text import read_numbers
from napari_medgpu.result import Result
from napari_medgpu.volume import Volume

_device_turn = threading.Lock()  # a job's budget is most of the device's memory
_DESCRIBED = ("operator", "version", "device", "seconds", "warnings")


def process(job: Job, device: str) -> Outcome:
    """Never raises: whatever is wrong with one scan must not stop the others."""
    started = time.perf_counter()
    try:
        return _process(job, device)
    except Exception as error:
        if not isinstance(error, MedGPUError) and _is_lost(device):
            print(f"The GPU failed on {job.scan}, so its worker ends: {error}", file=sys.stderr, flush=True)
            os._exit(1)  # Dask starts another, and runs this one's scans again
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


def _process(job: Job, device: str) -> Outcome:
    started = time.perf_counter()
    stamps = records.stamps(job.inputs)
    sources, record = records.with_digests(stamps), records.read_record(job)
    if records.is_result(record, job, sources):
        were_touched = record["sources"] != sources  # or else a worker finished it in this batch, just before it died
        records.write_record(job, record | {"scan": str(job.scan), "sources": sources})
        return Outcome(records.row_of(record), is_reused=were_touched)
    if job.refusal:
        raise MedGPUError(job.refusal)
    records.check_owner(record, job, sources)
    scan = load(job.scan)
    notes = list(scan.notes)
    steps = [replace(step, options=_read_options(step, scan, notes)) for step in job.steps]
    seconds = {"read": time.perf_counter() - started}

    with _device_turn:
        started = time.perf_counter()
        result, descriptions = _compute(scan, steps, device)
        seconds["compute"] = time.perf_counter() - started
    del scan, steps

    started = time.perf_counter()
    figures = _figures(descriptions) | _medians(result)
    with derivatives.staged(job, result) as (files, maps):
        if records.stamps(job.inputs) != stamps:
            raise MedGPUError(f"The files of {job.scan.name} changed while it was worked on. Run the batch again.")
        seconds["write"] = time.perf_counter() - started
        row = {
            "status": "ok",
            "seconds": sum(seconds.values()),
            **{f"{stage}_seconds": time for stage, time in seconds.items()},
            "device": result.device,
            "finished": datetime.now(UTC).isoformat(timespec="milliseconds"),
            "warnings": " ".join(
                dict.fromkeys([*notes, *(text for step in descriptions for text in step["warnings"])])
            ),
            **figures,
        }
        origin = {
            "scan": str(job.scan),
            "settings": job.settings,
            "revisions": revisions_of(job.steps),
            "sources": sources,
        }
        records.commit(job, files, origin | {"steps": descriptions, "maps": maps, "row": row})
    return Outcome(row)


def _read_options(step: Step, scan: Volume, notes: list[str]) -> dict[str, Any]:
    def read(option: str, file: Path) -> Any:
        if option in patterns.IMAGES or (option in patterns.IMAGES_OR_NUMBERS and image_suffix(file)):
            image = load(file)
            notes.extend(image.notes)
            return image
        return read_numbers(file).squeeze() if option in patterns.IMAGES_OR_NUMBERS else str(file)

    options = patterns.with_files(step.options, read)
    mask = options.get("mask")
    if isinstance(mask, Mapping):
        if mask.keys() != {"image", "above"}:
            raise MedGPUError('A mask with a level is given as {"image": FILE, "above": LEVEL}. Correct the settings.')
        image, level = mask["image"], mask["above"]
        options["mask"] = image.map_of(image.data > level, f"{image.name} above {level:g}")
    elif not isinstance(mask, str) or step.operator == SUBJECT:
        pass
    elif mask == patterns.ALL or step.operator == PREPROCESS:  # which finds the brain itself
        options["mask"] = None
    else:
        gradients = as_gradients(options["gradients"]) if options.get("gradients") else scan.gradients
        options["mask"] = brain_of(scan, None if gradients is None else gradients.bvals)
    return options


def _compute(scan: Volume, steps: Sequence[Step], device: str) -> tuple[Result, list[dict[str, Any]]]:
    """The last step's maps with the tables of all, and how each step went."""
    tables: dict[str, Any] = {}
    descriptions, brain = [], None
    for step in steps:
        options = dict(step.options)
        if step.operator == SUBJECT and brain is not None and options.get("mask") in (None, patterns.AUTO):
            options["mask"] = brain
        if options.get("confounds") == patterns.MOTION:
            if "motion" not in tables:
                raise MedGPUError("The confounds are the head's motion, but motion is not among the preprocessing.")
            options["confounds"] = tables["motion"]
        result = operators.call(step.operator, scan, options, device)
        tables |= result.tables
        brain = result["mask"] if step.operator == PREPROCESS else brain
        described = {key: getattr(result, key) for key in _DESCRIBED}
        described |= {"settings": dict(result.settings), "summary": dict(result.summary), "input": input_fields(result)}
        descriptions.append(described)
        scan = replace(next(iter(result.values())), name=scan.name)
    return replace(result, tables=tables), descriptions


def _figures(descriptions: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """Each step's summary. Where two steps have a figure of one name, the later's has the step's number before it."""
    figures: dict[str, Any] = {}
    for number, description in enumerate(descriptions, 1):
        for name, value in description["summary"].items():
            figures[f"step{number}_{name}" if name in figures else name] = value
    return figures


def _medians(result: Result) -> dict[str, float]:
    """Of a fit's maps, over its voxels: a scan that is unlike the others shows in these."""
    if result.operator != FIT:
        return {}
    from napari_medgpu.dmri.estimator import Status

    status = result["status"].data.ravel()
    fitted = np.flatnonzero((status != int(Status.OUTSIDE)) & (status != int(Status.NOT_FITTED)))
    plain = (name for name, item in result.maps.items() if item.kind in ("scalar", "fraction") and item.volume.ndim < 4)
    medians = {f"median_{name}": _median(result[name], fitted) for name in plain}
    return {name: value for name, value in medians.items() if np.isfinite(value)}


def _median(volume: Volume, voxels: np.ndarray) -> float:
    """Of those voxels that the map covers."""
    if (covered := volume.covered) is not None:
        voxels = voxels[covered.ravel()[voxels]]
    return float(np.median(volume.data.ravel()[voxels])) if len(voxels) else np.nan
