"""Refusing a batch that would delete another analysis in its folder, or leave the cohort there mixed."""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from napari_medgpu.core.markers import Defining, OfScan
from napari_medgpu.core.operator import operator_named
from napari_medgpu.core.options import Option
from napari_medgpu.errors import MedGPUError
from napari_medgpu.pipeline import records
from napari_medgpu.pipeline.files import with_files
from napari_medgpu.pipeline.revisions import is_outdated
from napari_medgpu.pipeline.scans import Scan
from napari_medgpu.pipeline.steps import Step

Steps = list[tuple[str, dict[str, Any]]]


def check_earlier_results(output: Path, chain: Sequence[Step], scans: Sequence[Scan]) -> None:
    """Other settings of the same analysis are taken only if the batch redoes every scan that has the earlier ones."""
    steps = _comparable(json.loads(json.dumps([vars(step) for step in chain], default=str)))
    redone = {records.place_of(output, scan.name) for scan in scans if not scan.fault}
    left: list[tuple[Path, Steps]] = []
    for path, earlier in _recorded_steps(output):
        if _analysis(earlier) != _analysis(steps):
            raise MedGPUError(
                f"{output} holds another analysis: {_analysis(earlier)}. Run {_analysis(steps)} into a new folder."
            )
        if earlier != steps and path not in redone:
            left.append((path, earlier))
    if left:
        path, earlier = min(left, key=lambda item: item[0])
        raise MedGPUError(
            f"{output} holds {len(left):,} other scan(s), such as {path.name.removesuffix('_provenance.json')}, whose "
            f"results were made with other settings ({', '.join(_differences(earlier, steps))}), so the cohort would "
            "be mixed. Use their settings, give the batch all scans, or run it into a new folder."
        )


def _recorded_steps(output: Path) -> Iterator[tuple[Path, Steps]]:
    for path in output.glob("sub-*/**/sub-*_provenance.json"):
        with suppress(OSError, ValueError, KeyError, TypeError, AttributeError):
            record = json.loads(path.read_bytes())
            if record["files"] and not is_outdated(record):  # `mixing_fault` sees to those
                yield path, _comparable(record["settings"])


def _comparable(settings: Sequence[Mapping[str, Any]]) -> Steps:
    """The steps without what differs from scan to scan."""

    def unnamed(option: Option, file: str) -> str:
        return Path(file).name if Defining in option else "a file"

    def options_of(step: Mapping[str, Any]) -> dict[str, Any]:
        operator = operator_named(step["operator"])
        shared = {name: value for name, value in step["options"].items() if OfScan not in operator.options[name]}
        return with_files(operator, shared, unnamed)

    return [(step["operator"], options_of(step)) for step in settings]


def _analysis(steps: Steps) -> str:
    def described(operator: str, options: Mapping[str, Any]) -> str:
        values = (value for name, value in options.items() if Defining in operator_named(operator).options[name])
        parts = (part for value in values for part in (value if isinstance(value, list) else [value]))
        return " ".join([operator, *sorted(map(repr, parts))])

    return ", then ".join(described(*step) for step in steps)


def _differences(earlier: Steps, steps: Steps) -> Iterator[str]:
    for (_, old), (_, new) in zip(earlier, steps, strict=True):
        for name in sorted(old.keys() | new.keys()):
            if old.get(name, ...) != new.get(name, ...):
                yield f"{name} was {old.get(name, 'the default')}"
