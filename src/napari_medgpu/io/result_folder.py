"""A `Result` as a folder: a NIfTI file for each map, a TSV file for each table, and result.json."""

import json
import warnings
from dataclasses import fields
from pathlib import Path

from napari_medgpu.errors import MedGPUError, MedGPUWarning
from napari_medgpu.io.atomic import Stage
from napari_medgpu.io.files import as_labels, write_volume
from napari_medgpu.io.names import image_suffix
from napari_medgpu.result import Map, Result

RESULT_FORMAT = 1
"""The version of a result folder's layout (docs/files.md)."""


def map_path(folder: Path, name: str) -> Path:
    """Where a saved result keeps one of its maps."""
    return folder / f"{name}.nii.gz"


def write_result(result: Result, folder: Path, stage: Stage) -> None:
    if image_suffix(folder):
        example = f"result[{next(iter(result))!r}]"
        raise MedGPUError(f"{folder} is named like an image, but a result is a folder. Rename it, or save {example}.")
    if left := [name for name in _earlier_maps(folder) if name not in result and map_path(folder, name).exists()]:
        message = (
            f"{folder} also holds maps of an earlier analysis, which this one does not replace: {', '.join(left)}."
        )
        warnings.warn(message, MedGPUWarning, stacklevel=3)
    for name, item in result.maps.items():
        write_volume(as_labels(item.volume) if item.kind == "labels" else item.volume, map_path(folder, name), stage)
    for name, table in result.tables.items():
        table.to_csv(stage(folder / f"{name}.tsv"), sep="\t", index=False, na_rep="n/a", lineterminator="\n")
    meaning = [field.name for field in fields(Map) if field.name != "volume"]
    description = {
        "format": RESULT_FORMAT,
        **{key: getattr(result, key) for key in ("operator", "source", "version", "device", "seconds", "warnings")},
        "settings": dict(result.settings),
        "summary": dict(result.summary),
        "maps": {name: {key: getattr(item, key) for key in meaning} for name, item in result.maps.items()},
        "tables": list(result.tables),
    }
    text = json.dumps(description, indent=2, allow_nan=False)
    stage(folder / "result.json").write_text(text + "\n", encoding="utf-8")


def _earlier_maps(folder: Path) -> list[str]:
    try:
        return [str(name) for name in json.loads((folder / "result.json").read_bytes())["maps"]]
    except (OSError, ValueError, KeyError, TypeError):
        return []
