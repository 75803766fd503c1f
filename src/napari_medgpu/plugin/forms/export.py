"""A panel's inputs as the settings of `medgpu batch`. A file of the chosen scan becomes a pattern for every scan."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from napari.layers import Layer

from napari_medgpu.core import kinds
from napari_medgpu.core.operator import Operator
from napari_medgpu.core.options import Option
from napari_medgpu.errors import MedGPUError
from napari_medgpu.pipeline import patterns
from napari_medgpu.pipeline.files import with_files
from napari_medgpu.pipeline.settings import write_settings
from napari_medgpu.pipeline.steps import checked_step
from napari_medgpu.plugin.forms.fields import Field
from napari_medgpu.plugin.forms.layer_fields import Scan
from napari_medgpu.plugin.forms.maps_field import Maps
from napari_medgpu.plugin.forms.script import file_of
from napari_medgpu.plugin.layers.placement import origin_of


def export(operator: Operator, scan: Scan, fields: Sequence[Field], path: Path) -> dict[str, str]:
    """Write the file, and give for each option where a batch will look for its files."""
    if scan.count() > 1 and not any(field.option.kind.repeats for field in fields):  # nothing is given run by run
        raise MedGPUError("A batch takes one image of each subject. Choose one, which may be 4D.")
    example = _example(scan)
    told: dict[str, list[str]] = {}

    def generalised(option: Option, file: str) -> str:
        pattern = file if option.kind.is_for_all_scans else patterns.pattern_for(example, file)
        told.setdefault(option.name, []).append(f"{Path(file).name}, for every scan" if pattern == file else pattern)
        return pattern

    options = {}
    for field in fields:
        value = _plain(field.exported(), field.name)
        if value is None or _is_found_by_a_batch(field.option, value, example):
            continue
        options[field.name] = value
        if isinstance(field.option.kind, kinds.MaskFile) and value == kinds.AUTO:
            told[field.name] = ["the brain is found in each scan"]
    write_settings([checked_step(operator.name, with_files(operator, options, generalised), Path.cwd())], path)
    return {option: ", ".join(files) for option, files in told.items()}


def _is_found_by_a_batch(option: Option, value: Any, example: Path | None) -> bool:
    with suppress(MedGPUError):
        found = example and option.kind.found_for(example)
        return found is not None and value == str(found)
    return False


def _example(scan: Scan) -> Path | None:
    if isinstance(scan, Maps):
        return next(iter(scan.files() or map(origin_of, scan.open_layers())), None)
    return None if scan.widget.value is None else origin_of(scan.widget.value)


def _plain(value: Any, option: str) -> Any:
    if isinstance(value, Layer):
        if (path := file_of(value)) is None:
            raise MedGPUError(
                f"The layer {value.name} is in no file, or has changed, so a batch cannot use it as {option}. "
                "Save it beside its scan and open it from there, or leave it out."
            )
        return str(path)
    if isinstance(value, Mapping):
        return {name: _plain(item, option) for name, item in value.items()}
    return [_plain(item, option) for item in value] if isinstance(value, list | tuple | range) else value
