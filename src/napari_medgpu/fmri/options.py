"""The options that several of fMRI's operators have."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, TypeAlias

from napari_medgpu.core import kinds
from napari_medgpu.core.markers import MODEL, Above, Expects, Flag, Help, Label, OfScan, Rare, Unit
from napari_medgpu.core.types import (
    TableForm,
)
from napari_medgpu.errors import MedGPUError
from napari_medgpu.io.metadata.sidecars import events_of

MOTION = "motion"
"""In place of confounds: the head's motion, as preprocessing finds it."""


class _Events(kinds.NamedTexts):
    metavar = "FILE"

    def described(self) -> str:
        return "file, table or text"

    def flags(self, own: Flag) -> list[Flag]:
        return kinds.TableFile.flags(self, own)

    def parsed(self, typed: Mapping[str, Any], inputs: int) -> list[Any]:
        """Of several runs, tables and each named condition are given once for all, or once for each."""
        sources = super().parsed(typed, inputs)
        if inputs == 1:
            return list(sources)
        by_name: dict[str, list[Any]] = {}
        for source in sources:
            by_name.setdefault(next(iter(source)) if isinstance(source, dict) else "", []).append(source)
        for name, own in by_name.items():
            if len(own) not in (1, inputs):
                raise MedGPUError(
                    f"There are {inputs} runs, but {len(own)} of --events{f' for {name}' if name else ''}. "
                    "Give one for all runs or one for each, and FSL's files as NAME=FILE."
                )
        return [[own[run % len(own)] for own in by_name.values()] for run in range(inputs)]

    def reading(self, text: str) -> kinds.Reading | None:
        is_file = re.search(r"[/\\]|\.[a-zA-Z]\w*$", text) or os.path.isfile(text)  # noqa: PTH113 - it never raises
        return "name" if is_file else None

    def found_for(self, scan: Path) -> Path:
        if (events := events_of(scan)) is None:
            raise MedGPUError(f"{scan.name} has no events.tsv, beside it or above it. Add one, or give the events.")
        return events


class TablePerRun(kinds.TableFile):
    repeats = True

    def parsed(self, typed: Mapping[str, Any], inputs: int) -> Any:
        files = super().parsed(typed, inputs)
        return files[0] if files == [MOTION] or len(files) == inputs == 1 else files

    def reading(self, text: str) -> kinds.Reading | None:
        return None if text == MOTION else "name"


Events: TypeAlias = Annotated[
    TableForm,
    _Events(),
    OfScan,
    MODEL,
    Label(empty="a file, or: rest 20, task 20"),
    Help(
        "A BIDS events table; FSL's three-column files, each under its condition's name, as in faces=faces.txt; or a "
        'cycle of blocks in seconds, such as "rest 20, task 20".'
    ),
]
RepetitionTime: TypeAlias = Annotated[
    float | None,
    Above(0),
    Unit("s"),
    OfScan,
    Label("TR", empty="from the file"),
    Help("The time from one volume to the next. By default the sidecar's or the header's."),
]
Width: TypeAlias = Annotated[float | None, Unit("mm"), Label("FWHM", empty="to suit the scan")]
HeadRadius: TypeAlias = Annotated[
    float | None,
    Above(0),
    Unit("mm"),
    Rare,
    Label(empty="to suit the scan"),
    Help("The radius at which rotations count in the framewise displacement. By default 50, or less for a small head."),
]
Response: TypeAlias = Annotated[
    Literal["spm", "glover", "none"],
    MODEL,
    Rare,
    Label("Response", {"spm": "SPM", "glover": "Glover"}),
    Help("The haemodynamic response."),
]
Drift: TypeAlias = Annotated[
    Literal["cubic", "cosine", "none"],
    MODEL,
    Rare,
    Label(titles={"cosine": "cosines"}),
    Help("The slow change that is removed from each run."),
]
HighPass: TypeAlias = Annotated[
    float,
    Unit("Hz"),
    Expects(drift="cosine"),
    MODEL,
    Rare,
    Label("Up to"),
    Help("The cosine drift's highest frequency."),
]
