"""The JSON file that holds a chain of steps."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from napari_medgpu.errors import MedGPUError
from napari_medgpu.io.atomic import writing
from napari_medgpu.io.tables.text import read_text
from napari_medgpu.pipeline.steps import Step, checked_step

SETTINGS_FORMAT = 1
"""The version of the file's layout (docs/formats.md)."""

_EXAMPLE = '{"format": 1, "steps": [{"operator": "dmri.fit", "options": {"model": "tensor"}}]}'


def read_settings(path: Path) -> list[Step]:
    text = read_text(path)
    try:
        content = json.loads(text, object_pairs_hook=_without_repeats)
        if isinstance(content, dict) and content.get("format", SETTINGS_FORMAT) != SETTINGS_FORMAT:
            raise MedGPUError(
                f"Its format is {content['format']!r}, and this version reads {SETTINGS_FORMAT}. "
                "Update napari-medgpu, or export the settings again."
            )
        if not isinstance(content, dict) or content.keys() != {"format", "steps"}:
            raise MedGPUError(f"It must hold a format and steps, as in {_EXAMPLE}.")
        steps = content["steps"]
        if not (isinstance(steps, list) and steps and all(map(_is_step, steps))):
            raise MedGPUError(f"Each of its steps must hold an operator and its options, as in {_EXAMPLE}.")
        return [checked_step(step["operator"], step.get("options", {}), path.absolute().parent) for step in steps]
    except json.JSONDecodeError as error:
        raise MedGPUError(f"Line {error.lineno} of {path} is not JSON ({error.msg}). Correct the file.") from None
    except (RecursionError, ValueError):
        raise MedGPUError(f"{path} is no settings file. Check that it is the right one.") from None
    except MedGPUError as error:
        raise MedGPUError(f"{path}: {error}") from None


def _is_step(step: Any) -> bool:
    return (
        isinstance(step, dict)
        and step.keys() - {"options"} == {"operator"}
        and isinstance(step.get("options", {}), dict)
    )


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    for name, value in pairs:
        if name in fields:
            raise MedGPUError(f"It gives {name} twice. Keep one.")
        fields[name] = value
    return fields


def write_settings(steps: Sequence[Step], path: Path) -> None:
    content = {"format": SETTINGS_FORMAT, "steps": [vars(step) for step in steps]}
    with writing(path) as stage:
        stage(path).write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")
