"""A session's options, checked and interpreted before its first volume."""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from napari_medgpu.core.types import Image
from napari_medgpu.core.volume import Volume
from napari_medgpu.errors import MedGPUError
from napari_medgpu.filters.head_size import default_fwhm, head_radius_for
from napari_medgpu.fmri.realtime.classifier import checked_classes
from napari_medgpu.fmri.realtime.feedback import labels_in
from napari_medgpu.fmri.realtime.paradigm import Paradigm, conditions_of, design_of
from napari_medgpu.fmri.realtime.reference import Reference
from napari_medgpu.fmri.subject.design import Recipe
from napari_medgpu.fmri.subject.runs import as_runs, mask_for, timings_of
from napari_medgpu.io import as_volume
from napari_medgpu.io.tables.events import events_of_runs
from napari_medgpu.register.rigid.motion import FEWEST_SLICES
from napari_medgpu.stats.analysis import Design

MOST_VOLUMES = 2**13 + 1
"""Of a run whose length is not given. nilearn divides by one less, and any rounding there shifts its regressors."""
_ENDS_EARLY = "Are they in seconds?"  # a doubt about the events that needs the length of the run


@dataclass(frozen=True, eq=False)
class Plan:
    reference: Reference
    mask: np.ndarray
    labels: np.ndarray
    """Of the mask's voxels."""
    paradigm: Paradigm
    design: Design
    cubic: bool
    motion: bool
    fwhm: float
    head_radius: float
    is_prewhitened: bool
    classes: tuple[str, ...]
    train_volumes: int
    """How many of this run's first volumes the classifier learns from."""
    train_runs: list[tuple[Volume, Paradigm]]
    settings: dict[str, Any]


def make_plan(
    reference: Image,
    events: Any,
    contrast: Any,
    warnings: list[str],
    *,
    tr: float | None,
    n_volumes: int | None,
    mask: Image | None,
    motion: bool,
    fwhm: float | None,
    head_radius: float | None,
    noise_model: str,
    recipe: Recipe,
    region: Image | None,
    delay: float,
    classify: Any,
    train_seconds: float | None,
    train_runs: Any,
    train_events: Any,
) -> Plan:
    if n_volumes is None and recipe.drift == "cosine":
        raise MedGPUError("The cosines depend on the run's length. Give n_volumes, or use the cubic drift.")
    _check_training(classify, train_seconds, train_runs, train_events, events)

    still = Reference(as_volume(reference, "reference"))
    volume = still.volume
    fwhm = default_fwhm(volume) if fwhm is None else fwhm
    head_radius = head_radius_for(volume, head_radius)
    timing = replace(timings_of([volume], tr, warnings)[0], name="the run", volumes=n_volumes or MOST_VOLUMES)
    inside = mask_for([volume.with_data(volume.data[None])], mask)
    inside = still.measured if inside is None else inside & still.measured
    if not inside.any():
        raise MedGPUError(f"The reference {volume.name} is NaN throughout the mask. Check both.")
    if not volume.placed and (motion or fwhm):
        warnings.append(f"{volume.name} has no voxel size, so 1 mm is assumed. Give it as mg.Volume(data, affine).")
    if motion and min(volume.shape) < FEWEST_SLICES:
        warnings.append(
            f"{volume.name} has fewer than {FEWEST_SLICES} slices, so only motion within them is corrected."
        )

    found: list[str] = []
    conditions = conditions_of(events, timing, found)
    paradigm = Paradigm.of(conditions, timing, delay)
    design = design_of(conditions, contrast, timing, recipe)
    found += design.warnings
    warnings += [text for text in dict.fromkeys(found) if n_volumes or not text.endswith(_ENDS_EARLY)]
    labels = labels_in(region, volume, inside, warnings)
    if region is not None and not paradigm.at_rest[:-1].any():
        raise MedGPUError(
            f"The events leave no rest of more than {delay:g} s, so there is no baseline. Add rest, or lower delay."
        )

    train_volumes = min(math.ceil(round((train_seconds or 0) / timing.tr, 6)), timing.volumes)
    if train_volumes == timing.volumes:
        raise MedGPUError(f"A train_seconds of {train_seconds:g} leaves no volume of the run to label. Give fewer.")
    earlier = _earlier_runs(
        train_runs, events if train_events is None else train_events, volume, timing.tr, delay, warnings
    )
    examples = paradigm.conditions[:train_volumes] + [name for _, own in earlier for name in own.conditions]
    classes = () if classify is None else checked_classes(classify, examples)
    settings = {
        "tr": timing.tr,
        "start_time": timing.start,
        "n_volumes": n_volumes,
        "reference": volume.name,
        "motion": motion,
        "fwhm": fwhm,
        "head_radius": head_radius,
        "noise_model": noise_model,
        "hrf": recipe.hrf,
        "drift": recipe.drift,
        "high_pass": recipe.high_pass,
        "contrasts": {each.name: each.weights.tolist() for each in design.contrasts},
        "delay": delay,
        "classify": list(classes),
        "train_seconds": train_seconds,
        "train_runs": [run.name for run, _ in earlier],
    }
    return Plan(
        reference=still,
        mask=inside,
        labels=labels,
        paradigm=paradigm,
        design=design,
        cubic=recipe.drift == "cubic",
        motion=motion,
        fwhm=fwhm,
        head_radius=head_radius,
        is_prewhitened=noise_model == "ar" and bool(design.contrasts),
        classes=classes,
        train_volumes=train_volumes,
        train_runs=earlier,
        settings=settings,
    )


def _check_training(classify: Any, seconds: float | None, runs: Any, train_events: Any, events: Any) -> None:
    if (classify is None) != (seconds is None and runs is None):
        raise MedGPUError(
            "A classifier needs both the conditions to tell apart (classify) and something to learn from "
            "(train_seconds or train_runs). Give both, or neither."
        )
    if events is None and (seconds is not None or (runs is not None and train_events is None)):
        raise MedGPUError("The classifier learns from volumes whose conditions are known. Give their events.")


def _earlier_runs(
    given: Any, events: Any, reference: Volume, tr: float, delay: float, warnings: list[str]
) -> list[tuple[Volume, Paradigm]]:
    if given is None:
        return []
    runs = [run.with_data(run.data_on_grid_of(reference), affine=reference.affine) for run in as_runs(given)]
    # A TR that was given in place of the reference's takes the place of the same one in these runs.
    timings = [timings_of([run], tr if run.tr in (None, reference.tr) else None, warnings)[0] for run in runs]
    each = events_of_runs(events, [(timing.name, timing.volumes * timing.tr) for timing in timings], warnings)
    return [(run, Paradigm.of(own, timing, delay)) for run, own, timing in zip(runs, each, timings, strict=True)]
