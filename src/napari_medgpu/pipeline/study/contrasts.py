"""Each task's conditions, and the contrasts that apply to it as weights by condition."""

import math
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from napari_medgpu.errors import MedGPUError
from napari_medgpu.io.tables.events import BASELINES, read_events
from napari_medgpu.pipeline.bids import label
from napari_medgpu.pipeline.study.dataset.scans import Dataset
from napari_medgpu.stats.designs.contrasts import build_contrasts
from napari_medgpu.stats.designs.model import PlainModel

ALL = "all"
"""The mean of a task's conditions, against rest."""

_LONGEST_LABEL = 60


@dataclass(frozen=True)
class Contrast:
    name: str
    label: str
    """For the names of files."""
    weights: Mapping[str, float]


@dataclass(frozen=True)
class Task:
    conditions: Mapping[str, int]
    """How many subjects have each."""
    contrasts: tuple[Contrast, ...]
    fault: str = ""
    """That of an events file which cannot be read."""


def tasks_of(dataset: Dataset, given: Any) -> dict[str, Task]:
    """A contrast applies to each task that has its conditions. One that applies to none is refused."""
    counts, unread = _conditions(dataset)
    wanted = _named(ALL if given is None else given)
    found: dict[str, list[tuple[str, dict[str, float]]]] = {task: [] for task in counts}
    for name, expression in wanted:
        faults = []
        for task, conditions in counts.items():
            if conditions:
                try:
                    found[task].append((name, _weights(expression, conditions)))
                except MedGPUError as error:
                    faults.append(f"In the task {task}: {error}")
        if given is not None and len(faults) == sum(map(bool, counts.values())):
            remedy = "" if not dataset.space else " If they are in the raw dataset, give its folder as raw."
            raise MedGPUError(
                " ".join(faults or unread.values()) or f"No run has events that can be read, for the contrast.{remedy}"
            )
    return {
        task: Task(dict(sorted(counts[task].items())), _labelled(own), unread.get(task, ""))
        for task, own in found.items()
    }


def _conditions(dataset: Dataset) -> tuple[dict[str, Counter[str]], dict[str, str]]:
    """For each task, how many subjects have each condition; and why one of its files cannot be read."""
    faults: dict[str, str] = {}
    counts: dict[str, Counter[str]] = defaultdict(Counter)
    for subject in dataset.subjects:
        own: dict[str, set[str]] = {run.task: set() for run in subject.runs}
        for run in subject.runs:
            try:
                own[run.task] |= set(read_events(run.events, run.path.name, math.inf, [])) if run.events else set()
            except MedGPUError as error:  # the subject's model names it, unless no file of the task can be read
                faults.setdefault(run.task, str(error))
        for task, conditions in own.items():
            counts[task].update(conditions)
    return dict(sorted(counts.items())), faults


def _named(given: Any) -> list[tuple[str, str]]:
    if isinstance(given, str):
        return [(given.strip(), given.strip())]
    if isinstance(given, Mapping) and all(isinstance(text, str) for text in given.values()):
        return [(str(name), text.strip()) for name, text in given.items()]
    if isinstance(given, list | tuple) and given:
        return list(dict.fromkeys(pair for item in given for pair in _named(item)))
    raise MedGPUError('A study takes contrasts by their conditions\' names. Write one as "faces - houses".')


def _weights(expression: str, counts: Mapping[str, int]) -> dict[str, float]:
    names = sorted(counts)
    if expression == ALL and ALL not in counts:
        usual = [name for name in names if 2 * counts[name] > max(counts.values())]  # errors, say, which few make
        rests = [name for name in usual if name.lower() in BASELINES]
        tasks = [name for name in usual if name not in rests]
        if not tasks:
            raise MedGPUError(f"Its only condition is {rests[0]}.")
        return {name: 1 / len(tasks) for name in tasks} | {name: -1 / len(rests) for name in rests}
    contrast, *others = build_contrasts(expression, None, PlainModel(np.eye(len(names)), tuple(names)))
    if others or contrast.is_f:
        raise MedGPUError(f"{expression!r} is an F test or a list, which gives no one effect. Give each part alone.")
    return {name: weight for name, weight in zip(names, contrast.weights[0].tolist(), strict=True) if weight}


def _labelled(contrasts: Sequence[tuple[str, dict[str, float]]]) -> tuple[Contrast, ...]:
    labelled: list[Contrast] = []
    for name, weights in contrasts:
        if any(name == other.name for other in labelled):
            raise MedGPUError(f"Two contrasts are named {name!r}. Rename one.")
        spelt = name.replace("+", " plus ").replace("-", " minus ").replace(">", " gt ").replace("<", " lt ")
        own = label(unicodedata.normalize("NFKD", spelt).encode("ascii", "ignore").decode())[:_LONGEST_LABEL]
        own = own or "contrast"
        while any(own.casefold() == other.label.casefold() for other in labelled):
            own += str(len(labelled) + 1)
        labelled.append(Contrast(name, own, weights))
    return tuple(labelled)
