"""Keeping results that an operator's earlier defaults gave apart from those that it gives now."""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from napari_medgpu.core.catalogue import operator_names
from napari_medgpu.pipeline.steps import Step

OLD_DEFAULTS = "These results come from an earlier release, with other defaults. See CHANGELOG.md."

_REVISION_OF_THE_BRAIN = 2
"""Of the mask that a batch finds for operators that find none themselves."""

_DEFAULTS_OF_REVISION_1: dict[str, dict[str, Any]] = {
    "denoise.adaptive": {"method": "multiscale", "refine": False},
    "filters.resample": {"outside": 0.0},
    "fmri.preprocess": {"steps": ["slice-timing", "motion", "smooth", "detrend"], "fwhm": 6.0},
    "fmri.subject_test": {"fwhm": 6.0},
    "dmri.fit": {"gamma": False, "noise": "gaussian"},
    **{f"cluster.{name}": {"tol": 1e-4} for name in ("kmeans", "parcels", "directions", "compress", "sweep")},
}
"""Those that have changed since. A record leaves out the options that were at their defaults."""


def as_recorded(settings: Sequence[Mapping[str, Any]], record: Mapping[str, Any]) -> list[dict[str, Any]]:
    """Steps as JSON, in the form in which the release that made `record` would have written them."""

    def step_of(operator: str, options: Mapping[str, Any]) -> dict[str, Any]:
        defaults = {} if "revisions" in record else _DEFAULTS_OF_REVISION_1.get(operator, {})
        given = {name: value for name, value in options.items() if name not in defaults or value != defaults[name]}
        return {"operator": operator, "options": given}

    return [step_of(**step) for step in settings]


def is_outdated(record: Mapping[str, Any]) -> bool:
    """Whether one of its steps would give other numbers now."""
    made_by = record.get("revisions", {})
    steps = [Step(**step) for step in record["settings"] if step["operator"] in operator_names()]
    return any(made_by.get(name, 1) != revision for name, revision in revisions_of(steps).items())


def revisions_of(steps: Sequence[Step]) -> dict[str, int]:
    revisions = {step.operator: step.declaration.revision for step in steps}
    if any(step.takes_the_batchs_brain(name) for step in steps for name in step.options):
        revisions["brain"] = _REVISION_OF_THE_BRAIN
    return revisions


def mixing_fault(output: Path) -> str:
    """Why no result may be added to `output`, or an empty string."""
    for path in output.glob("sub-*/**/sub-*_provenance.json"):
        with suppress(OSError, ValueError, KeyError, TypeError, AttributeError):
            record = json.loads(path.read_bytes())
            if record["complete"] and is_outdated(record):
                return (
                    f"{output} holds results of another release, which had other defaults. New results would not be "
                    "comparable with them. Run the whole batch into a new folder."
                )
    return ""
