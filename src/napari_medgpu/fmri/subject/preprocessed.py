"""Correcting the runs as a part of their test."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from napari_medgpu.compute import ProgressCallback
from napari_medgpu.core.result import Record, announce
from napari_medgpu.core.tables import Columns
from napari_medgpu.core.volume import Volume
from napari_medgpu.fmri.preprocessing import preprocess

BEFORE_A_TEST = ["slice-timing", "motion"]
"""The test smooths and detrends by itself."""


@dataclass(frozen=True)
class Preprocessed:
    runs: list[Volume]
    mask: Any
    motion: dict[str, Columns]
    """A table for each run, by its name in the result."""


def preprocessed(
    runs: Sequence[Volume], mask: Any, tr: float | None, device: str, progress: ProgressCallback | None, record: Record
) -> Preprocessed:
    """Align each run with the middle of the first. Unless it is "all", the mask becomes what stayed in view of it."""
    names = [f"motion_run{number + 1}" for number in range(len(runs))] if len(runs) > 1 else ["motion"]
    announce(progress, ["mask"], ["design", *names])
    for later in runs[1:]:
        later.data_on_grid_of(runs[0])  # refused before the work is done
    word = mask if isinstance(mask, str) and mask in ("auto", "all") else None

    def may_cancel(done: int, total: int) -> None:
        if progress is not None:
            progress(0, 1)

    options: dict[str, Any] = {"tr": tr, "steps": BEFORE_A_TEST, "mask": None if word else mask, "device": device}
    results = [
        preprocess(run, reference=runs[0] if number else None, **options, progress=may_cancel)
        for number, run in enumerate(runs)
    ]
    record.warnings += [text for result in results for text in result.warnings]
    record.inputs += [run.origin for run in runs if run.origin]
    if word != "all":
        first = results[0]["mask"]
        mask = first.with_data(np.all([result["mask"].data_on_grid_of(first) for result in results], axis=0))
    corrected = [replace(result["bold"], name=run.name) for result, run in zip(results, runs, strict=True)]
    motion = {name: result.tables.columns("motion") for name, result in zip(names, results, strict=True)}
    return Preprocessed(corrected, mask, motion)
