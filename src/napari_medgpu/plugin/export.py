"""A panel's inputs as the settings of `medgpu batch`. A file of the chosen scan becomes a pattern for every scan."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from napari.layers import Layer

from napari_medgpu.batch import patterns
from napari_medgpu.batch.settings import checked_step, write_settings
from napari_medgpu.errors import MedGPUError
from napari_medgpu.io.sidecars import events_of
from napari_medgpu.plugin.cluster.inputs import MaskAbove
from napari_medgpu.plugin.diffusion.gradients import GradientFiles
from napari_medgpu.plugin.diffusion.inputs import EarlierFit
from napari_medgpu.plugin.diffusion.parameters import TableOption
from napari_medgpu.plugin.fields import Field, Mask, Scan
from napari_medgpu.plugin.fmri.inputs import Confounds, Events
from napari_medgpu.plugin.maps_field import Maps
from napari_medgpu.plugin.placement import origin_of
from napari_medgpu.plugin.roles import role_of
from napari_medgpu.plugin.script import file_of

_FOUND_MASKS = ("brain mask", "mask")  # by the diffusion panel, and by preprocessing
_SHARED_FILES = ("model", "fitted")


def export(operator: str, scan: Scan, fields: Sequence[Field], path: Path) -> dict[str, str]:
    """Write the file, and give for each option where a batch will look for its files."""
    if operator.startswith("cluster.") and isinstance(scan, Maps) and scan.count() > 1:
        raise MedGPUError("A batch clusters one image of each subject. Choose one, which may be 4D.")
    example, told = _example(scan), dict[str, list[str]]()

    def generalised(option: str, file: str) -> str:
        pattern = file if option in _SHARED_FILES else patterns.pattern_for(example, file)
        told.setdefault(option, []).append(f"{Path(file).name}, for every scan" if pattern == file else pattern)
        return pattern

    options = {field.name: value for field in fields if (value := _plain(_chosen(field), field.name)) is not None}
    if example is not None and options.get("events") == str(events_of(example)):
        del options["events"]  # a batch finds each run's own
    if options.get("mask") == patterns.AUTO:
        told["mask"] = ["the brain is found in each scan"]
    write_settings([checked_step(operator, patterns.with_files(options, generalised), Path.cwd())], path)
    return {option: ", ".join(files) for option, files in told.items()}


def _example(scan: Scan) -> Path | None:
    if isinstance(scan, Maps):
        return next(iter(scan.files() or map(origin_of, scan.open_layers())), None)
    return None if scan.widget.value is None else origin_of(scan.widget.value)


def _chosen(field: Field) -> Any:
    """The argument, with layers and files' names where a run has their contents."""
    if isinstance(field, MaskAbove) and field.widget.value is not None and field.above.value(None) is not None:
        return {"image": field.widget.value, "above": field.above.value(None)}
    if isinstance(field, Mask):
        chosen = field.widget.value
        is_found = field.name == "mask" and isinstance(chosen, Layer) and role_of(chosen) in _FOUND_MASKS
        return patterns.AUTO if is_found else chosen
    if isinstance(field, GradientFiles):
        return field.paths() or None
    if isinstance(field, TableOption):
        return field.entries() or None
    if isinstance(field, EarlierFit) and field.widget.value is not None:
        raise MedGPUError("A batch cannot start from an earlier fit of this window. Choose the model's starts.")
    if isinstance(field, Confounds) and field.motion.isChecked():
        return patterns.MOTION
    value = field.value(None)
    is_by_run = isinstance(field, Events | Confounds) and field.runs.count() > 1 and isinstance(value, list)
    return value[0] if is_by_run else value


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
