"""Which of an operator's options have no effect, given the others."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from napari_medgpu.core import kinds
from napari_medgpu.core.markers import Argument, Expects, Needs, Not, When
from napari_medgpu.core.options import Option
from napari_medgpu.errors import MedGPUError

Spelling = Callable[[Option, Any], str]
"""An option with a value, or with None its name alone, as the user writes it."""


@dataclass(frozen=True)
class _Unmet:
    condition: When
    other: Option
    value: Any


def in_python(option: Option, value: Any) -> str:
    return option.name if value is None else f"{option.name}={value!r}"


def on_command_line(option: Option, value: Any) -> str:
    flag = f"the {option.name}" if Argument in option else option.flags[0].name.partition("/")[0]
    return flag if value is None else option.kind.spelled(flag, value)


def idle_among(options: Mapping[str, Option], values: Mapping[str, Any]) -> set[str]:
    """An option that `values` lacks is at its default."""
    return {name for name, option in options.items() if _unmet(option, options, values)}


def refuse_idle(options: Mapping[str, Option], values: Mapping[str, Any], spell: Spelling = in_python) -> list[str]:
    """Refuse an option that is set in vain. Returns a warning for each that only a command would refuse."""
    warnings = []
    for name, value in values.items():
        if not _asks_for_something(options[name], value):
            continue
        for unmet in _unmet(options[name], options, values):
            if isinstance(unmet.condition, Needs if spell is in_python else Expects):
                raise MedGPUError(_refusal(options[name], unmet, spell))
            if isinstance(unmet.condition, Expects):
                warnings.append(f"{name} had no effect: {_refusal(options[name], unmet, spell)}")
    return warnings


def _refusal(option: Option, unmet: _Unmet, spell: Spelling) -> str:
    wanted = unmet.condition.wanted[unmet.other.name]
    if isinstance(wanted, Not) and unmet.value is not None:
        return f"{spell(option, None)} does not go with {spell(unmet.other, unmet.value)}. Leave one of them out."
    choices = [None] if isinstance(wanted, Not) else _choices(wanted)
    needed = " or ".join(dict.fromkeys(spell(unmet.other, choice) for choice in choices))
    return f"{spell(option, None)} needs {needed}. Add that, or leave it out."


def _unmet(option: Option, options: Mapping[str, Option], values: Mapping[str, Any]) -> list[_Unmet]:
    unmet = []
    for condition in (marker for marker in option.markers if isinstance(marker, When)):
        for name, wanted in condition.wanted.items():
            other = options[name]
            value = other.default if _unmet(other, options, values) else values.get(name, other.default)
            if not _holds(other, value, wanted):
                unmet.append(_Unmet(condition, other, value))
    return unmet


def _holds(option: Option, value: Any, wanted: Any) -> bool:
    if isinstance(wanted, Not):
        return not _holds(option, value, wanted.values)
    if isinstance(option.kind, kinds.Several):  # for which None stands for all
        return value is None or not set(option.checked(value)).isdisjoint(_choices(wanted))
    return isinstance(value, str | int | float | None) and value in _choices(wanted)


def _choices(wanted: Any) -> tuple[Any, ...]:
    return wanted if isinstance(wanted, tuple) else (wanted,)


def _asks_for_something(option: Option, value: Any) -> bool:
    is_empty = isinstance(value, Mapping | list | tuple) and not value
    return not (value is None or value is False or is_empty or option.is_default(value))
