"""All that a fit needs to know of a model except its equations. It holds only what JSON can.

A state has a row for each parameter, in units of its `size`, and then x, y and z of each axis.
"""

import math
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from numbers import Real
from typing import Any, Literal, TypeAlias

from napari_medgpu.dmri.models.priors import Prior
from napari_medgpu.errors import MedGPUError

GRADIENT_NAMES = ("gx", "gy", "gz")
SUPPLIED = {name: f"_{name}" for name in ("big_delta", "small_delta", "b_delta", "degree", "weight")}
"""The symbols of what else a fit knows of a measurement. No name of a user's begins as these do."""
FROM_GRADIENTS = {"Delta": "big_delta", "delta": "small_delta", "b_delta": "b_delta"}
"""The constants for each volume that need not be given, since the gradients have them."""

Data: TypeAlias = Literal["volumes", "shell means", "invariants"]


@dataclass(frozen=True)
class Parameter:
    name: str
    lower: float
    upper: float
    start: float = 0.0
    grid: list[float] = field(default_factory=list)
    prior: Prior = field(default_factory=Prior)
    unit: str = ""
    description: str = ""
    is_constant: bool = False
    """A constant for each voxel is a parameter that is always fixed."""
    size: float = 0.0
    """The unit in which solvers see it as about 1. A power of two, so that converting rounds nothing."""

    def __post_init__(self) -> None:
        if not self.size:
            typical = min(self.upper - self.lower, 16 * abs(self.start) or math.inf)
            object.__setattr__(self, "size", 1.0 if math.isinf(typical) else 2.0 ** round(math.log2(typical)))

    def within(self, lower: float, upper: float) -> "Parameter":
        """With narrower bounds and the same size, which a model's code has in it."""
        start, *grid = (min(max(value, lower), upper) for value in (self.start, *self.grid))
        return replace(self, lower=lower, upper=upper, start=start, grid=list(dict.fromkeys(grid)))

    def checked(self, value: Any, role: str) -> float:
        if not (isinstance(value, Real) and math.isfinite(value) and self.lower <= float(value) <= self.upper):
            raise MedGPUError(
                f"The {role} of {self.name} holds {value!r}. Give a number from {self.lower:g} to {self.upper:g}."
            )
        return float(value)


S0 = Parameter("s0", 0, 1000, 1 / 16, description="The fitted signal without weighting, in the scan's units")
"""Row 0 of every state, in units of the voxel's largest value. Its start comes from the voxel; this gives size 1."""


@dataclass(frozen=True)
class Axis:
    name: str
    description: str
    weight: str | None


@dataclass(frozen=True)
class Derived:
    name: str
    kind: Literal["scalar", "fraction"]
    description: str
    unit: str


@dataclass
class Layout:
    name: str
    parameters: list[Parameter]
    axes: list[Axis] = field(default_factory=list)
    twists: bool = False
    """Whether the axes come in perpendicular pairs, each of which can also turn about its first."""
    derived: list[Derived] = field(default_factory=list)
    per_measurement: list[str] = field(default_factory=list)
    starts: list[dict[str, Any]] = field(default_factory=list)
    ranked: list[list[str]] = field(default_factory=list)
    uses_b: bool = False
    uses_gradient: bool = False
    uses_encoding: list[str] = field(default_factory=list)
    """Which of the gradients' timings and shapes the signal holds."""
    data: Data = "volumes"
    solutions: list[str] = field(default_factory=list)
    """The names of two, if it has them. The derived map p_FIRST tells them apart."""

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> "Layout":
        parts: dict[str, Any] = {
            "parameters": [Parameter(**item | {"prior": Prior(*item["prior"])}) for item in fields["parameters"]],
            "axes": [Axis(**item) for item in fields["axes"]],
            "derived": [Derived(**item) for item in fields["derived"]],
        }
        return cls(**fields | parts)

    @property
    def names(self) -> list[str]:
        return [parameter.name for parameter in self.parameters]

    @property
    def unknown_names(self) -> list[str]:
        return [parameter.name for parameter in self.parameters if not parameter.is_constant]

    @property
    def axis_names(self) -> list[str]:
        return [axis.name for axis in self.axes]

    @property
    def map_names(self) -> list[str]:
        return [*self.unknown_names, *self.axis_names, *(item.name for item in self.derived)]

    @property
    def is_directional(self) -> bool:
        """Whether it is for a scan of many directions, whose gains can then be told from its decay."""
        return bool(self.axes) or self.data != "volumes"

    @property
    def uses_timing(self) -> bool:
        return bool(
            {"big_delta", "small_delta"} & {*self.uses_encoding, *map(FROM_GRADIENTS.get, self.per_measurement)}
        )

    @property
    def takes_any_shape(self) -> bool:
        """Whether the signal holds for every b-tensor. Pulse timings describe only linear encoding."""
        return self.uses_encoding == ["b_delta"] or "b_delta" in self.per_measurement

    @property
    def component_names(self) -> list[str]:
        return [f"{name}.{letter}" for name in self.axis_names for letter in "xyz"]

    @property
    def columns(self) -> list[str]:
        """What can be known of a measurement."""
        return ["b", *GRADIENT_NAMES, *self.per_measurement, *SUPPLIED.values()]

    @property
    def stored(self) -> int:
        """The number of rows in a state."""
        return len(self.parameters) + 3 * len(self.axes)

    @property
    def freedoms(self) -> list[str]:
        """Whose each of the Jacobian's columns is: an axis has two, and the second of a pair has one."""
        turns = ([name] * (1 if self.twists and index % 2 else 2) for index, name in enumerate(self.axis_names))
        return self.names + [name for turn in turns for name in turn]

    def needs_gradients(self, constants: Collection[str]) -> bool:
        """Whether a fit that is given these constants takes anything from a gradient table."""
        wanted = [*(name for name in self.per_measurement if name in FROM_GRADIENTS), *["b"] * self.uses_b]
        has_timing = bool({"big_delta", "small_delta"} & set(self.uses_encoding))
        return self.uses_gradient or has_timing or any(name not in constants for name in wanted)

    def parameter(self, name: str) -> Parameter:
        return self.parameters[self.names.index(name)]

    def rows(self, name: str) -> slice:
        if name in self.names:
            return slice(row := self.names.index(name), row + 1)
        return slice(row := len(self.parameters) + 3 * self.axis_names.index(name), row + 3)
