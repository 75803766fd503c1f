"""How a result was being looked at when it was saved: the field `view` of result.json."""

import math
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass
from typing import Any

TEMPLATE = "template"
NO_UNDERLAY = "none"


@dataclass(frozen=True)
class View:
    """None stands for the usual choice. Nothing here names a file or a person."""

    contrast: str | None = None
    """The prefix of its maps and tables."""
    inference: str | None = None
    level: float | None = None
    map: str | None = None
    """The one in view, of a result that is no test."""
    limits: tuple[float, ...] | None = None
    """Of its colours."""
    label: int | None = None
    """The cluster or region that was selected."""
    shows_vectors: bool = False
    shows_labels: bool = False
    crosshair_mm: tuple[float, ...] | None = None
    plane: str | None = None
    neurological: bool = False
    three_planes: bool = False
    underlay: str | None = None
    """`TEMPLATE`, `NO_UNDERLAY`, or the checksum of a scan. A scan may show a face, so its voxels are never saved."""
    underlay_limits: tuple[float, ...] | None = None

    def as_fields(self) -> dict[str, Any]:
        usual = asdict(View())
        return {name: value for name, value in asdict(self).items() if value != usual[name]}

    @classmethod
    def from_fields(cls, fields: Any) -> "View":
        """A field that is unknown or damaged is left out, since the result is whole without it."""
        given = fields if isinstance(fields, Mapping) else {}
        sound: dict[str, Any] = {name: given[name] for name, check in _CHECKS.items() if check(given.get(name))}
        sound |= {name: tuple(value) for name, value in sound.items() if isinstance(value, list)}
        return cls(**sound)


def _is_number(value: Any) -> bool:
    return type(value) in (int, float) and abs(value) < math.ldexp(1, 120)


def _are_numbers(value: Any, count: int) -> bool:
    return isinstance(value, list | tuple) and len(value) == count and all(map(_is_number, value))


def _are_limits(value: Any) -> bool:
    return _are_numbers(value, 2) and value[0] < value[1]


_CHECKS: dict[str, Callable[[Any], bool]] = {
    **dict.fromkeys(("contrast", "inference", "map", "plane", "underlay"), lambda value: isinstance(value, str)),
    **dict.fromkeys(("shows_vectors", "shows_labels", "neurological", "three_planes"), lambda value: value is True),
    "level": lambda value: _is_number(value) and 0.0001 <= value <= 0.2,
    "label": lambda value: type(value) is int and 0 <= value < 2**31,
    "crosshair_mm": lambda value: _are_numbers(value, 3),
    "limits": _are_limits,
    "underlay_limits": _are_limits,
}
