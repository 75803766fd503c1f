"""The priors of a number, all as one family, so that changing them compiles nothing."""

import math
from numbers import Real
from typing import Any, NamedTuple, TypeAlias

from napari_medgpu.errors import MedGPUError

PriorLike: TypeAlias = str | tuple[str, float] | tuple[str, float, float]

_LEAST_SD = 1e-15  # its inverse square must fit in float32
_FURTHEST_MEAN = 5  # SDs outside the bounds


class Prior(NamedTuple):
    """Within the bounds, -log p(x) = logarithmic log x + linear x + quadratic (x - centre)^2."""

    logarithmic: float = 0.0
    linear: float = 0.0
    quadratic: float = 0.0
    centre: float = 0.0

    @property
    def described(self) -> PriorLike:
        """As a user gives it."""
        if self.quadratic:
            return ("gaussian", self.centre, math.sqrt(0.5 / self.quadratic))
        if self.linear:
            return ("gamma", 1 - self.logarithmic, self.linear)
        return {0: "uniform", 1: "ard"}.get(self.logarithmic, ("ard", self.logarithmic))  # type: ignore[call-overload]

    def in_units_of(self, size: float) -> "Prior":
        return Prior(self.logarithmic, self.linear * size, self.quadratic * size**2, self.centre / size)


def prior_from(given: PriorLike, name: str, lower: float, upper: float) -> Prior:
    """The prior that a user describes for the parameter `name`, which has these bounds."""
    kind, *numbers = given if isinstance(given, tuple | list) and given else (given,)
    is_sound = isinstance(kind, str) and all(isinstance(value, Real) and math.isfinite(value) for value in numbers)
    parts: list[Any] = [kind, *map(float, numbers)] if is_sound else []
    match parts:
        case ("uniform",):
            return Prior()
        case ("gaussian", mean, sd) if sd > 0:
            if not _LEAST_SD < sd < 1 / _LEAST_SD or max(lower - mean, mean - upper) > _FURTHEST_MEAN * sd:
                raise MedGPUError(
                    f"The prior of {name}, {mean:g} ± {sd:g}, does not suit its range of {lower:g} to {upper:g}. "
                    "Give it in the parameter's own unit."
                )
            return Prior(quadratic=0.5 / sd**2, centre=mean)
        case ("gamma", shape, rate) if shape > 0 and rate > 0:
            prior = Prior(logarithmic=1 - shape, linear=rate)
        case ("ard",):
            prior = Prior(logarithmic=1.0)
        case ("ard", weight) if weight > 0:
            prior = Prior(logarithmic=weight)
        case _:
            raise MedGPUError(
                f"The prior of {name} is {given!r}. Give 'uniform', ('gaussian', mean, sd), ('gamma', shape, rate), "
                "'ard' or ('ard', weight), where every number but the mean is above 0."
            )
    if lower < 0:
        raise MedGPUError(f"The prior {kind!r} is for positive numbers, so {name} needs a lower bound of 0 or more.")
    return prior
