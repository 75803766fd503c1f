"""Running a chain on one scan. Any step may take an earlier one's outputs by name, and scans stay on the device."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from napari_medgpu import compute, filters
from napari_medgpu.core import kinds
from napari_medgpu.core.markers import FromStep, OfResult
from napari_medgpu.core.operator import Operator
from napari_medgpu.core.options import Option
from napari_medgpu.core.read_only import ReadOnly
from napari_medgpu.core.result import Result
from napari_medgpu.core.tables import Tables
from napari_medgpu.core.volume import Volume
from napari_medgpu.errors import MedGPUError
from napari_medgpu.io.metadata.gradient_files import as_gradients
from napari_medgpu.io.results.inputs import input_fields
from napari_medgpu.pipeline.brain import brain_of
from napari_medgpu.pipeline.files import output_in, read_files, with_levels_applied, with_texts
from napari_medgpu.pipeline.steps import Step

_DESCRIBED = ("operator", "version", "device", "seconds", "warnings")


@dataclass(frozen=True)
class _FoundMask:
    """The brain of the scan as it was read. An earlier step may have put the scan on another grid since."""

    scan: Volume
    bvals: np.ndarray | None

    def on_grid_of(self, image: Volume, device: str) -> Volume:
        brain = brain_of(self.scan, self.bvals, device=device)
        if image.grid_shape == brain.grid_shape and np.allclose(image.affine, brain.affine):
            return brain
        mask: Volume = filters.resample(brain, image, interpolation="nearest", device="cpu")
        return mask


def with_files_read(step: Step, scan: Volume, notes: list[str]) -> Step:
    """Load a step's files, and note that the brain is to be found for an operator that does not do so itself."""
    options = read_files(step.declaration, step.options, notes)
    kinds_given = {name: step.declaration.options[name].kind for name in options}
    tables = [options[name] for name, kind in kinds_given.items() if isinstance(kind, kinds.GradientFiles)]
    for name, kind in kinds_given.items():
        word = options[name]
        if not isinstance(kind, kinds.MaskFile) or not isinstance(word, str) or word in kind.words or output_in(word):
            continue
        if step.takes_the_batchs_brain(name):
            gradients = as_gradients(tables[0]) if any(tables) else scan.gradients
            options[name] = _FoundMask(scan, None if gradients is None else gradients.bvals)
        else:
            options[name] = None
    return replace(step, options=options)


def run_chain(scan: Volume, steps: Sequence[Step], device: str) -> tuple[Result, list[dict[str, Any]]]:
    """The last step's maps with the tables of all, and how each step went."""
    backend = compute.choose(device).backend
    named: dict[str, Any] = {}
    tables: dict[str, Any] = {}
    descriptions = []
    earlier: Result | None = None
    with backend.keeping_memory():
        latest: Volume | None = replace(scan, data=backend.kept(scan.data)) if len(steps) > 1 else scan
        for step in steps:
            operator = step.declaration
            options = _with_outputs(operator, step.options, named)
            usual = earlier if latest is None and OfResult in operator.input else latest
            if (given := options.pop(operator.input.name, usual)) is None:
                raise MedGPUError(f"No earlier step gave a map for {operator.name}. They gave {', '.join(named)}.")
            if "device" in operator.options:
                options["device"] = device
            first = given[0] if isinstance(given, list) else _under_name(given, scan.name)
            found = {name: own for name, own in options.items() if isinstance(own, _FoundMask)}
            options |= {name: own.on_grid_of(first, device) for name, own in found.items()}
            earlier = result = operator.result(given if isinstance(given, list) else first, **options)
            named |= {**result, **result.tables, **result.outputs}
            tables |= result.tables
            descriptions.append(described(operator, result))
            if not operator.image:
                latest = None
            elif (output := next(iter(result.maps.values()))).kind == "image":  # after a mask, the scan goes on
                latest = output.volume
        maps = {name: replace(item, volume=_on_host(item.volume)) for name, item in result.maps.items()}
        result = replace(result, maps=ReadOnly(maps), tables=Tables(tables))
        del named, latest, earlier, usual, given, first, options  # before the pool is emptied
    return result, descriptions


def _under_name(given: Any, name: str) -> Any:
    return given if isinstance(given, Result) else replace(given, name=name)


def _with_outputs(operator: Operator, options: Mapping[str, Any], named: Mapping[str, Any]) -> dict[str, Any]:
    def output_for(option: Option, text: Any) -> Any:
        taken = option.marker(FromStep)
        name = text if taken and text == taken.output else option.kind.reading(text) and output_in(text)
        if name and name not in named:
            raise MedGPUError(f"{option.name} is given as {text}, but the earlier steps gave only {', '.join(named)}.")
        if name and isinstance(option.kind, kinds.ImageFile) and not isinstance(named[name], Volume):
            maps = ", ".join(key for key, output in named.items() if isinstance(output, Volume))
            raise MedGPUError(f"{option.name} is given as {text}, which is not an image. Choose one of {maps}.")
        return named[name] if name else text

    options = with_texts(operator, options, output_for)
    for name, option in operator.options.items():
        given = options.get(name)
        is_open = given is None or (isinstance(given, str) and given == kinds.AUTO)
        if (taken := option.marker(FromStep)) and taken.unasked and is_open and taken.output in named:
            options[name] = named[taken.output]
    return with_levels_applied(operator, options)


def _on_host(volume: Volume) -> Volume:
    return replace(volume, data=compute.to_host(volume.data)) if compute.is_cupy(volume.data) else volume


def described(operator: Operator, result: Result) -> dict[str, Any]:
    summary = {**result.summary, **(operator.figures(result) if operator.figures else {})}
    described = {key: getattr(result, key) for key in _DESCRIBED}
    return described | {"settings": dict(result.settings), "summary": summary, "input": input_fields(result)}
