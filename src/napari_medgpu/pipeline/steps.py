"""The steps of a chain, checked before any scan is read."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from napari_medgpu.core import kinds
from napari_medgpu.core.catalogue import operator_names
from napari_medgpu.core.conditions import refuse_idle
from napari_medgpu.core.markers import AsStep, FromStep, OfResult
from napari_medgpu.core.operator import Operator, operator_named
from napari_medgpu.core.options import REQUIRED, Option
from napari_medgpu.errors import MedGPUError, check_choice
from napari_medgpu.pipeline import patterns
from napari_medgpu.pipeline.files import are_outputs, output_in, with_files, with_texts


@dataclass(frozen=True)
class Step:
    operator: str
    """Its name after ``mg.``."""
    options: Mapping[str, Any]
    """Its arguments as JSON holds them. A file is a name or a pattern. The input is there only if it is an output."""

    @property
    def declaration(self) -> Operator:
        return operator_named(self.operator)

    def takes_the_batchs_brain(self, name: str) -> bool:
        """Whether an option asks for a brain mask that the operator does not find itself."""
        option = self.declaration.options.get(name)
        if option is None or not isinstance(option.kind, kinds.MaskFile):
            return False
        is_auto = isinstance(self.options[name], str) and self.options[name] == kinds.AUTO
        return is_auto and kinds.AUTO not in option.kind.words and not option.kind.finds_brain

    def with_files(self, change: Callable[[Option, Any], Any]) -> "Step":
        return replace(self, options=with_files(self.declaration, self.options, change))


def checked_step(name: Any, options: Mapping[str, Any], folder: Path) -> Step:
    """Refuse what would fail for every scan. Files get their whole names, from `folder`."""
    check_choice("The operator", name, operator_names())
    operator = operator_named(name)
    if not operator.in_batch:
        raise MedGPUError(f"The operator {name} does not work on one scan, so it cannot be a step.")
    takes = operator.settings
    for key, value in options.items():
        if key not in takes and not (key == operator.input.name and are_outputs(value)):
            raise MedGPUError(f"{name} has no option {key!r} in a batch. It takes {', '.join(takes)}.")
    if isinstance(options.get(operator.input.name), list) and not operator.input.kind.repeats:
        raise MedGPUError(f"{name} takes one image. Name one output.")
    for option in takes.values():
        if option.default is REQUIRED and options.get(option.name) is None:
            raise MedGPUError(f"{name} needs the option {option.name}. Add it.")
    options = {key: _checked_value(operator.options[key], value) for key, value in options.items()}
    refuse_idle(operator.options, options)
    return Step(name, options).with_files(lambda _, file: patterns.anchored(file, folder))


def _checked_value(option: Option, value: Any) -> Any:
    """It stays as it was written, since records are compared by it, but JSON's 3.0 is a count."""
    if isinstance(option.kind, kinds.Count) and isinstance(value, float) and math.isfinite(value) and not value % 1:
        value = int(value)
    option.checked(value)
    return value


def chain_of(steps: Sequence[Step], mask: str | None = None, seed: int | None = None) -> list[Step]:
    """The steps as they are run, without the options that are at their defaults.

    `mask` and `seed` replace those of each step that takes one, but a mask from an earlier step's output stays.
    """
    steps = [own for step in steps for own in _with_its_earlier_steps(step)]
    chain: list[Step] = []
    for place, step in enumerate(steps):
        operator = step.declaration
        gives = {name for earlier in chain for name in earlier.declaration.gives}
        options = _defaults_before(steps[place + 1 :], step) | dict(step.options)
        takes_mask = isinstance(operator.options.get("mask", operator.input).kind, kinds.MaskFile)
        if mask and takes_mask and not _is_from_an_output(options.get("mask")):
            options["mask"] = _cohort_mask(operator.options["mask"], mask, gives)
        if seed is not None and "seed" in operator.settings:
            options["seed"] = operator.options["seed"].checked(seed)
        _check_outputs_taken(operator, options, chain, gives)
        given = {name: value for name, value in options.items() if not operator.options[name].is_default(value)}
        chain.append(replace(step, options=given))
        chain[-1].with_files(patterns.check_present)
    return chain


def _with_its_earlier_steps(step: Step) -> list[Step]:
    options = dict(step.options)
    earlier = []
    for name, option in step.declaration.settings.items():
        if (as_step := option.marker(AsStep)) and options.pop(name, False):
            earlier.append(Step(as_step.operator, {key: options[key] for key in as_step.shared if key in options}))
            for key in as_step.shared:  # that step hands on what it made of them
                if step.declaration.options[key].marker(FromStep) and options.get(key) != kinds.ALL:
                    options.pop(key, None)
    return [*earlier, replace(step, options=options)]


def _defaults_before(later: Sequence[Step], step: Step) -> dict[str, Any]:
    markers = (option.marker(AsStep) for own in later for option in own.declaration.settings.values())
    return next((dict(marker.options) for marker in markers if marker and marker.operator == step.operator), {})


def _is_from_an_output(mask: Any) -> bool:
    return are_outputs(mask.get("image") if isinstance(mask, dict) else mask)


def _cohort_mask(option: Option, mask: str, gives: set[str]) -> str | None:
    assert isinstance(option.kind, kinds.MaskFile)
    if mask == kinds.ALL:
        return mask if mask in option.kind.words else None
    if (taken := option.marker(FromStep)) and taken.output in gives:
        return None
    return mask if mask == kinds.AUTO else patterns.anchored(mask, Path.cwd())


def _check_outputs_taken(
    operator: Operator, options: Mapping[str, Any], earlier: Sequence[Step], gives: set[str]
) -> None:
    def check(option: Option, text: Any) -> None:
        taken = option.marker(FromStep)
        if taken and not taken.unasked and text == taken.output and text not in gives:
            raise MedGPUError(f"{option.name} is given as {text}, which no step finds. Put preprocess before it.")
        if not earlier and option.kind.reading(text) and output_in(text):
            raise MedGPUError(f"{text} stands for an earlier step's output, but {operator.name} is the first step.")

    with_texts(operator, options, check)
    from_step = operator.input.marker(FromStep)
    has_input = operator.input.name in options or from_step is not None or OfResult in operator.input
    if earlier and not earlier[-1].declaration.image and not has_input:
        raise MedGPUError(
            f"{earlier[-1].operator} gives maps and no scan, so {operator.name} cannot follow it unless it names one, "
            'as in "fit tensor, smooth @fa --fwhm 4".'
        )
