"""The options that decide the subjects' results, which the output folder keeps for the group level."""

import json
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Any

from napari_medgpu.errors import MedGPUError
from napari_medgpu.io.atomic import writing
from napari_medgpu.pipeline.derivatives import STUDY_SETTINGS

STUDY_FORMAT = 1
"""The version of code/study.json's layout (docs/formats.md)."""


@dataclass(frozen=True)
class Settings:
    """They are described with `study`."""

    contrast: Any
    task: list[str] | None
    raw: str | None
    template: str | None
    resolution: float | None
    registration: str
    distortion: bool
    fwhm: float | None
    confounds: str | None
    max_motion: float
    check_timing: bool
    check_registration: bool
    subject_permutations: int
    diffusion_model: str
    gradient_check: str
    seed: int

    @classmethod
    def names(cls) -> list[str]:
        return [field.name for field in fields(cls)]


def stored_settings(output: Path) -> dict[str, Any]:
    path = output / STUDY_SETTINGS
    try:
        stored = json.loads(path.read_bytes())
        if stored["format"] > STUDY_FORMAT:
            raise MedGPUError(f"{path} is in format {stored['format']}, of a later napari-medgpu. Upgrade to read it.")
        return {name: value for name, value in stored["subjects"].items() if name in Settings.names()}
    except FileNotFoundError:
        return {}
    except (OSError, ValueError, KeyError, TypeError, AttributeError):
        raise MedGPUError(f"{path} is damaged. Remove it, and give the study its options again.") from None


def store_settings(output: Path, settings: Settings) -> None:
    content = {"format": STUDY_FORMAT, "subjects": asdict(settings)}
    with writing(output / STUDY_SETTINGS) as stage:
        stage(output / STUDY_SETTINGS).write_text(json.dumps(content, indent=2, default=str) + "\n", "utf-8")
