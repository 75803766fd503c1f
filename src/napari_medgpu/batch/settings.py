"""What a batch does to each scan: a chain of steps, and the JSON file that holds one."""

import inspect
import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import Path
from types import NoneType, UnionType
from typing import Any, Literal, Union, get_args, get_origin

from napari_medgpu.batch import patterns
from napari_medgpu.batch.operators import FIT, OPERATORS, PREPROCESS, SUBJECT, parameters_of
from napari_medgpu.errors import MedGPUError, check_choice, check_count
from napari_medgpu.io.atomic import writing
from napari_medgpu.io.text import read_text

SETTINGS_FORMAT = 1
"""The version of the file's layout (docs/batch.md)."""

_EXAMPLE = '{"format": 1, "steps": [{"operator": "dmri.fit", "options": {"model": "tensor"}}]}'
_BEFORE_A_TEST = ["slice-timing", "motion"]
_KINDS = {bool: "true or false", int: "a whole number", float: "a number"}


@dataclass(frozen=True)
class Step:
    operator: str
    """Its name after ``mg.``."""
    options: Mapping[str, Any]
    """Its arguments after the scan, as JSON holds them. A file is a name or a pattern."""


def checked_step(operator: Any, options: Mapping[str, Any], folder: Path) -> Step:
    """Refuse what would fail for every scan. Files get their whole names, from `folder`."""
    check_choice("The operator", operator, OPERATORS)
    parameters = parameters_of(operator)
    if strangers := [name for name in options if name not in parameters]:
        raise MedGPUError(f"{operator} has no option {strangers[0]!r} in a batch. It takes {', '.join(parameters)}.")
    options = {name: _checked_value(parameters[name], value) for name, value in options.items()}
    for name, parameter in parameters.items():
        if parameter.default is inspect.Parameter.empty and options.get(name) is None:
            raise MedGPUError(f"{operator} needs the option {name}. Add it.")
    if operator == FIT and not str(options["model"]).lower().endswith(".py"):
        from napari_medgpu.dmri.catalogue import NAMES

        check_choice("model, unless it is a .py file,", options["model"], NAMES)
    return Step(operator, patterns.with_files(options, lambda _, name: patterns.anchored(name, folder)))


def _checked_value(parameter: inspect.Parameter, value: Any) -> Any:
    kind = parameter.annotation
    if get_origin(kind) in (Union, UnionType) and get_args(kind)[1:] == (NoneType,) and value is not None:
        kind = get_args(kind)[0]
    if get_origin(kind) is Literal:
        check_choice(parameter.name, value, get_args(kind))
    if not (isinstance(kind, type) and kind in _KINDS):
        return value
    if isinstance(value, float) and math.isfinite(value) and (kind is float or (kind is int and value.is_integer())):
        return kind(value)
    if not isinstance(value, int) or isinstance(value, bool) != (kind is bool):
        raise MedGPUError(f"{parameter.name} must be {_KINDS[kind]}, not {value!r}.")
    return value


def chain_of(steps: Sequence[Step], mask: str | None = None, seed: int | None = None) -> list[Step]:
    """The steps as they are run, without the options that are at their defaults.

    `mask` and `seed` replace those of each step that takes one. A subject test has its mask from the preprocessing.
    """
    chain = list(steps)
    for step, following in pairwise(steps):
        if not OPERATORS[step.operator].image:
            raise MedGPUError(f"{step.operator} gives maps and no scan, so {following.operator} cannot follow it.")
    is_test = chain[-1].operator == SUBJECT
    is_corrected = False
    for place, step in enumerate(chain):
        parameters, options = parameters_of(step.operator), dict(step.options)
        if mask == patterns.ALL and "mask" in parameters:
            options["mask"] = mask if step.operator == SUBJECT else None
        elif mask and step.operator == SUBJECT and is_corrected:
            options["mask"] = None
        elif mask and "mask" in parameters:
            options["mask"] = mask if mask == patterns.AUTO else patterns.anchored(mask, Path.cwd())
        if seed is not None and "seed" in parameters:
            options["seed"] = check_count("seed", seed, least=0)
        if step.operator == PREPROCESS:
            if is_test:  # which smooths and detrends by itself
                options.setdefault("steps", _BEFORE_A_TEST)
            is_corrected = True
        if options.get("confounds") == patterns.MOTION and not is_corrected:
            raise MedGPUError("The confounds are the head's motion, which no step finds. Put preprocess before it.")
        given = {name: value for name, value in options.items() if value != _plain(parameters[name].default)}
        patterns.with_files(given, patterns.check_present)
        chain[place] = replace(step, options=given)
    return chain


def _plain(default: Any) -> Any:
    return list(default) if isinstance(default, tuple) else default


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
