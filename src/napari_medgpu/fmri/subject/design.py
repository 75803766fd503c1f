"""From events, drift and confounds to the design matrix of a subject's runs."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import numpy as np

from napari_medgpu.errors import MedGPUError
from napari_medgpu.fmri.subject.response import RESPONSE_SECONDS, regressors
from napari_medgpu.io.tables.confounds import read_confounds
from napari_medgpu.io.tables.events import Events, events_of_runs
from napari_medgpu.io.tables.table import ROW_LABELS, Table
from napari_medgpu.stats.analysis import Contrast, Design
from napari_medgpu.stats.designs.contrasts import build_contrasts
from napari_medgpu.stats.designs.design import fits_a_constant, read_design
from napari_medgpu.stats.designs.model import PlainModel

DRIFTS = ("cubic", "cosine", "none")
DERIVATIVE = "_derivative"
_MOST_LOST = 2 / 3  # of a condition's variance

Regressors: TypeAlias = list[tuple[str, np.ndarray]]


@dataclass(frozen=True)
class Timing:
    """Of one run."""

    name: str
    volumes: int
    tr: float
    start: float = 0.0
    """The time within a volume to which its slices refer."""

    @property
    def times(self) -> np.ndarray:
        return self.start + self.tr * np.arange(self.volumes)


@dataclass(frozen=True)
class Recipe:
    hrf: str = "spm"
    derivative: bool = False
    drift: str = "cubic"
    high_pass: float = 0.01
    confounds: Any = None
    confound_columns: Sequence[str] | str | None = None


def design_from_events(runs: Sequence[Timing], events: Any, contrasts: Any, recipe: Recipe) -> tuple[Design, list[str]]:
    """The design, and the confounds' names. A condition has one column; drift and confounds have one in each run."""
    warnings: list[str] = []
    each_run = events_of_runs(events, [(run.name, run.volumes * run.tr) for run in runs], warnings)
    conditions = sorted({name for own in each_run for name in own})
    names = [name + suffix for name in conditions for suffix in ("", DERIVATIVE)[: 1 + recipe.derivative]]
    if len(set(names)) < len(names):
        raise MedGPUError(f"A condition's name ends in {DERIVATIVE}, like another one's derivative. Rename it.")
    if len(names) >= (volumes := sum(run.volumes for run in runs)):
        raise MedGPUError(f"{volumes} volumes are too few for {len(conditions)} conditions. Check the trial types.")
    task = np.vstack(
        [
            np.hstack([_response(own.get(name), run, recipe) for name in conditions])
            for own, run in zip(each_run, runs, strict=True)
        ]
    )
    if contrasts is None and len(conditions) == 1:
        contrasts = {conditions[0]: np.eye(len(names))[0]}
    found = build_contrasts(contrasts, None, PlainModel(task, tuple(names)))
    confounds = _confounds(runs, recipe, warnings)
    drifts = [drift_columns(run, recipe) for run in runs]
    if recipe.drift == "cosine":
        warnings += _lost_to_cosines(task, names, found, drifts, recipe.high_pass)
    nuisance = [drift + own for drift, own in zip(drifts, confounds, strict=True)]
    return _joined(task, names, found, runs, nuisance, warnings), _names(confounds)


def design_from_matrix(runs: Sequence[Timing], given: Any, contrasts: Any, recipe: Recipe) -> tuple[Design, list[str]]:
    """A ready matrix for the runs end to end. Only confounds are added, and a constant for each run that lacks one."""
    if (recipe.hrf, recipe.derivative) != (Recipe.hrf, False) or recipe.drift == "cosine":
        raise MedGPUError("A ready design is used as it is. Leave out hrf, derivative and drift, or give the events.")
    warnings: list[str] = []
    source = read_design(given)
    volumes = sum(run.volumes for run in runs)
    if isinstance(source, Table):
        names = [name for name in source.columns if name not in (ROW_LABELS, "time")]
        matrix = np.array([source.numbers(name) for name in names]).reshape(len(names), len(source)).T
    else:
        matrix = np.asarray(source)
        names = [f"EV{column + 1}" for column in range(matrix.shape[1])]
    if len(matrix) != volumes or not names:
        raise MedGPUError(
            f"The design has {len(matrix)} rows and {len(names)} columns, but there are {volumes} volumes. "
            "Give a row for each."
        )
    found = build_contrasts(contrasts, None, PlainModel(matrix, tuple(names)))
    nuisance = _confounds(runs, recipe, warnings)
    confounds = _names(nuisance)
    owner = np.repeat(np.arange(len(runs)), [run.volumes for run in runs])
    for number, run in enumerate(runs):
        if not fits_a_constant(matrix, owner == number):
            nuisance[number].append(("constant", np.ones(run.volumes)))
            warnings.append(f"A constant was added to the design, which could not fit the mean of {run.name}.")
    return _joined(matrix, names, found, runs, nuisance, warnings), confounds


def with_columns(design: Design, runs: Sequence[Timing], own: Sequence[Regressors]) -> Design:
    """The design with more nuisance columns for each run."""
    return _joined(design.matrix, design.columns, design.contrasts, runs, own, design.warnings)


def _names(own: Sequence[Regressors]) -> list[str]:
    return list(dict.fromkeys(name for listed in own for name, _ in listed))


def _joined(
    shared: np.ndarray,
    names: Sequence[str],
    contrasts: Sequence[Contrast],
    runs: Sequence[Timing],
    own: Sequence[Regressors],
    warnings: Sequence[str],
) -> Design:
    """The columns that the runs share, to which the contrasts refer, and then each run's own."""
    columns = list(names)
    parts = [shared]
    start = 0
    for number, (run, listed) in enumerate(zip(runs, own, strict=True), 1):
        for name, values in listed:
            name = f"run{number}_{name}" if len(runs) > 1 else name
            while name in columns:
                name += "_"
            columns.append(name)
            parts.append(np.pad(values, (start, len(shared) - start - run.volumes))[:, None])
        start += run.volumes
    more = [(0, 0), (0, len(columns) - len(names))]
    padded = tuple(replace(contrast, weights=np.pad(contrast.weights, more)) for contrast in contrasts)
    return Design(np.hstack(parts), tuple(columns), padded, warnings=tuple(warnings))


def _response(events: Events | None, run: Timing, recipe: Recipe) -> np.ndarray:
    """A condition's regressor, and its derivative if that is wanted."""
    if events is None:
        return np.zeros((run.volumes, 1 + recipe.derivative))
    earliest = max(min(-24.0, events[:, 0].min() - run.start), -2 * RESPONSE_SECONDS)
    return regressors(events, run.times, recipe.hrf, derivative=recipe.derivative, earliest=earliest)


def drift_columns(run: Timing, recipe: Recipe) -> Regressors:
    if recipe.drift == "cosine":
        count = math.floor(2 * run.volumes * run.tr * recipe.high_pass)
        if count >= run.volumes - 1:
            raise MedGPUError(f"A high_pass of {recipe.high_pass:g} Hz removes everything. For 100 s, give 0.01.")
        shapes = np.cos(np.pi / run.volumes * np.outer(np.arange(1, count + 1), np.arange(run.volumes) + 0.5))
    else:
        order = 3 if recipe.drift == "cubic" else 0
        shapes = np.polynomial.legendre.legvander(np.linspace(-1, 1, run.volumes), order).T[1:]
    return [*((f"drift_{number}", shape) for number, shape in enumerate(shapes, 1)), ("constant", np.ones(run.volumes))]


def _lost_to_cosines(
    task: np.ndarray,
    names: Sequence[str],
    contrasts: Sequence[Contrast],
    drifts: Sequence[Regressors],
    high_pass: float,
) -> list[str]:
    """Warn of the tested conditions that are so slow that the drift takes most of them."""
    whole = np.zeros(len(names))
    lost = np.zeros(len(names))
    start = 0
    for drift in drifts:
        shapes = np.array([values / np.linalg.norm(values) for _, values in drift])  # orthonormal
        own = task[start : start + shapes.shape[1]]
        own, start = own - own.mean(axis=0), start + len(own)
        whole = whole + (own**2).sum(axis=0)
        lost = lost + ((shapes @ own) ** 2).sum(axis=0)
    tested = np.vstack([contrast.weights for contrast in contrasts]).any(axis=0)
    return [
        f"The cosines up to {high_pass:g} Hz remove {lost[i] / whole[i]:.0%} of {names[i]}. Lower high_pass."
        for i in np.flatnonzero(tested & (lost > _MOST_LOST * whole)).tolist()
    ]


def _confounds(runs: Sequence[Timing], recipe: Recipe, warnings: list[str]) -> list[Regressors]:
    given = recipe.confounds
    if given is None:
        if recipe.confound_columns is not None:
            raise MedGPUError("confound_columns chooses among the confounds. Give those too, or leave it out.")
        return [[] for _ in runs]
    listed = list(given) if isinstance(given, list | tuple) else [given]
    if len(listed) != len(runs):
        raise MedGPUError(f"There are {len(runs)} runs, but {len(listed)} tables of confounds. Give one for each run.")
    tables = (
        read_confounds(table, recipe.confound_columns, run.name, run.volumes, warnings)
        for table, run in zip(listed, runs, strict=True)
    )
    return [[(name, values - values.mean() * (np.ptp(values) > 0)) for name, values in own.items()] for own in tables]
