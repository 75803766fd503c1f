"""What a user gives a model at run time: constants, bounds, fixed values, starts and priors."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any

import numpy as np

from napari_medgpu.compute import to_host
from napari_medgpu.core.gradients import HIGHEST_REFERENCE_B, Gradients
from napari_medgpu.core.result import Result
from napari_medgpu.core.volume import Volume
from napari_medgpu.dmri.models.layout import FROM_GRADIENTS, GRADIENT_NAMES, SUPPLIED, Layout, Parameter
from napari_medgpu.dmri.models.priors import Prior, prior_from
from napari_medgpu.dmri.scan.protocol import directed_b
from napari_medgpu.errors import MedGPUError, check_choice
from napari_medgpu.io import as_volume
from napari_medgpu.io.metadata.encoding import FIELDS, TIMING_IGNORED

_ROUNDING = 1e-6  # a float32 map that lies at a bound may lie this share beyond it
_LEAST_S0 = 1e-30  # at 0 the signal says nothing of any other unknown


def named(values: Mapping[str, Any] | None, option: str) -> Mapping[str, Any]:
    if values is not None and not isinstance(values, Mapping):
        raise MedGPUError(f"{option} must be a dict from names to values, not {type(values).__name__}.")
    return {} if values is None else values


def _is_row(value: Any) -> bool:
    return isinstance(value, tuple | list | range) or (isinstance(value, np.ndarray) and value.ndim == 1)


def measurement_values(
    layout: Layout, volume: Volume, gradients: Gradients | None, constants: Mapping[str, Any]
) -> dict[str, np.ndarray]:
    """What is known of each measurement, by name. A model that has no use for directions may be given "b" alone."""
    takes_b = layout.uses_b and not layout.uses_gradient
    needed = [*layout.per_measurement, *(item.name for item in layout.parameters if item.is_constant)]
    if unknown := [name for name in constants if name not in needed + (["b"] if takes_b else [])]:
        raise MedGPUError(f"{layout.name} has no constant {unknown[0]!r}. It takes {', '.join(needed) or 'none'}.")
    from_gradients = {SUPPLIED[name]: name for name in layout.uses_encoding}
    from_gradients |= {name: FROM_GRADIENTS[name] for name in layout.per_measurement if name in FROM_GRADIENTS}
    if missing := [name for name in needed if name not in constants and name not in from_gradients]:
        raise MedGPUError(f"{layout.name} needs the values of {missing[0]}. Give them as a constant of the fit.")
    known = {SUPPLIED["degree"]: np.zeros(volume.n_frames), SUPPLIED["weight"]: np.ones(volume.n_frames)}
    for name in (name for name in from_gradients if name not in constants):
        known[name] = _encoding(from_gradients[name], gradients, layout.name, volume)
    if gradients is not None:
        if layout.uses_gradient and not directed_b(gradients)[gradients.bvals > HIGHEST_REFERENCE_B].all():
            raise MedGPUError(
                f"{layout.name} needs gradient directions, and the volumes of {volume.name} have none. "
                "Check the gradient table, or fit a model that uses only b."
            )
        known["b"] = directed_b(gradients) if layout.uses_gradient else gradients.bvals
        known |= dict(zip(GRADIENT_NAMES, gradients.bvecs.T, strict=True))
    for name in set(constants) & set(layout.columns):
        try:
            known[name] = to_host(constants[name]).astype(np.float64, casting="same_kind")
        except (TypeError, ValueError):
            raise MedGPUError(f"The constant {name} must be a list of numbers, one for each volume.") from None
        if known[name].shape not in ((), (volume.n_frames,)) or not np.isfinite(known[name]).all():
            raise MedGPUError(
                f"The constant {name} has shape {known[name].shape}, and must be one finite number for each of the "
                f"{volume.n_frames} volumes of {volume.name}, or one for all."
            )
        known[name] = np.broadcast_to(known[name], volume.n_frames)
    return known


def _encoding(name: str, gradients: Gradients | None, model: str, volume: Volume) -> np.ndarray:
    """A timing or the shape. A reference without pulses gets the others' longest, at which formulas are finite."""
    values = None if gradients is None else getattr(gradients, name)
    if name == "b_delta":
        return np.ones(volume.n_frames) if values is None else values
    if values is None:
        what = {"big_delta": "separation", "small_delta": "duration"}[name]
        fault = "".join(f" {note}" for note in volume.notes if note.startswith(TIMING_IGNORED))
        raise MedGPUError(
            f"{model} needs the {what} of the gradient pulses, which {volume.name} does not state. Give {name} "
            f"(--{name.replace('_', '-')}) in seconds, {FIELDS[name][0]} in its sidecar, or a scheme file.{fault}"
        )
    return np.where(values > 0, values, values.max())


def narrowed(layout: Layout, bounds: Mapping[str, Any]) -> Layout:
    """A model's own bounds are those within which its equations hold, so they cannot be widened. None keeps one."""
    parameters = dict(zip(layout.names, layout.parameters, strict=True))
    for name, pair in bounds.items():
        check_choice("A name in bounds", name, layout.unknown_names[1:])
        item = parameters[name]
        ends = list(pair) if _is_row(pair) else []
        if len(ends) != 2 or not all(end is None or isinstance(end, Real) for end in ends):
            raise MedGPUError(f"The bounds of {name} are {pair!r}. Give two numbers, as (lower, upper).")
        lower, upper = (
            own if end is None else float(end) for own, end in zip((item.lower, item.upper), ends, strict=True)
        )
        if not item.lower <= lower < upper <= item.upper:
            raise MedGPUError(
                f"The bounds of {name} are {pair!r}. They must rise, and lie within the model's own: "
                f"{item.lower:.6g} to {item.upper:.6g}. None keeps one as it is."
            )
        parameters[name] = item.within(lower, upper)
    starts = [
        start
        | {
            name: min(max(start[name], parameters[name].lower), parameters[name].upper)
            for name in bounds
            if name in start
        }
        for start in layout.starts
    ]
    return replace(layout, parameters=list(parameters.values()), starts=starts)


def priors_of(layout: Layout, priors: Mapping[str, Any]) -> list[Prior]:
    """Each parameter's prior, in the units of a state."""
    for name in priors:
        check_choice("A name in priors", name, layout.unknown_names[1:])
    return [
        (
            prior_from(priors[item.name], item.name, item.lower, item.upper) if item.name in priors else item.prior
        ).in_units_of(item.size)
        for item in layout.parameters
    ]


@dataclass(frozen=True)
class Voxels:
    """The voxels that are fitted."""

    volume: Volume
    inside: np.ndarray | None
    to_scanner: np.ndarray

    @property
    def places(self) -> np.ndarray:
        """Each one's place in the whole grid."""
        return np.arange(np.prod(self.volume.grid_shape)) if self.inside is None else np.flatnonzero(self.inside)

    def fixed(self, layout: Layout, fixed: Mapping[str, Any], constants: Mapping[str, Any]) -> dict[str, np.ndarray]:
        """Fixed parameters and axes, and constants for each voxel, as `_values` gives them."""
        for name in fixed:
            check_choice("A name in fixed", name, [*layout.unknown_names, *layout.axis_names])
        for first, second in zip(layout.axis_names[::2], layout.axis_names[1::2], strict=False):
            if layout.twists and second in fixed and first not in fixed:
                raise MedGPUError(f"{second} is at right angles to {first}, so it can be fixed only with it.")
        given = {**fixed, **{name: value for name, value in constants.items() if name in layout.names}}
        return {name: self._values(layout, name, value, "given value") for name, value in given.items()}

    def starts(self, layout: Layout, start: Mapping[str, Any]) -> dict[str, np.ndarray]:
        """An earlier result gives those of its maps that have the names of unknowns."""
        names = [*layout.unknown_names, *layout.axis_names]
        if isinstance(start, Result):
            start = {name: start[name] for name in names if name in start}
        for name in start:
            check_choice("A name in start", name, names)
        return {name: self._values(layout, name, value, "start") for name, value in start.items()}

    def sigmas(self, sigma: Any) -> tuple[np.ndarray, list[str]]:
        """A number or a noise map as (1 or voxels,), and a warning if the map has gaps, which its median fills."""
        if isinstance(sigma, Real):
            return np.full(1, sigma, np.float32), []
        values = self._gathered("sigma", sigma, 1)[0]
        is_usable = (values > 0) & (values < np.finfo(np.float32).max)
        if not is_usable.any() or (values < 0).any():
            raise MedGPUError("The map of sigma is negative, or nowhere above 0. Give the noise's standard deviation.")
        median = np.median(values[is_usable])
        gaps = np.count_nonzero(~is_usable)
        warning = f"The noise map has no value in {gaps:,} voxels. Its median, {median:.4g}, was used there."
        return np.where(is_usable, values, median).astype(np.float32), [warning] if gaps else []

    def _values(self, layout: Layout, name: str, given: Any, role: str) -> np.ndarray:
        """(1 or 3, 1 or voxels), in a state's units (but s0 in the scan's), and NaN where a map's value is unusable."""
        if name in layout.axis_names:
            if _is_row(given) and len(given) == 3 and all(isinstance(x, Real) for x in given):
                vectors = np.array(given, np.float64)[:, None]
            elif isinstance(given, Real) or _is_row(given):
                raise MedGPUError(f"{name} is an axis, so it takes three numbers, x, y and z, or a map of directions.")
            else:
                vectors = self._gathered(name, given, 3)
            with np.errstate(all="ignore"):
                vectors = np.linalg.inv(self.to_scanner) @ vectors
                values = vectors / np.linalg.norm(vectors, axis=0)
                wanted = "a vector other than 0"
        else:
            item = Parameter(name, _LEAST_S0, np.inf) if name == "s0" else layout.parameter(name)
            if isinstance(given, Real):
                return np.full((1, 1), item.checked(given, role) / item.size, np.float32)
            if _is_row(given):
                raise MedGPUError(f"{name} takes one number or a map, not a list. Write decimals with a point.")
            values = self._gathered(name, given, 1)
            kept = values.clip(item.lower, item.upper)
            with np.errstate(invalid="ignore"):
                is_usable = np.isfinite(values) & ((role == "start") | (abs(values - kept) <= _ROUNDING * abs(kept)))
            values = np.where(is_usable, kept / item.size, np.nan)
            wanted = f"a number from {item.lower:g} to {item.upper:g}"
        if np.isnan(values).any(axis=0).all():
            raise MedGPUError(f"The {role} of {name} is nowhere {wanted}. Check the map and its units.")
        return values.astype(np.float32)

    def _gathered(self, name: str, given: Any, frames: int) -> np.ndarray:
        image = as_volume(given, f"the map of {name}")
        if image.n_frames != frames:
            raise MedGPUError(f"The map of {name} has {image.n_frames} frames, and must have {frames}.")
        values = to_host(image.data_on_grid_of(self.volume)).reshape(frames, -1)
        return (values if self.inside is None else values[:, self.inside.ravel()]).astype(np.float64)


def described(values: Mapping[str, Any]) -> dict[str, Any]:
    """For a result's settings: numbers as they are, and maps by name."""

    def one(value: Any) -> Any:
        if _is_row(value):
            return [one(part) for part in value]
        if isinstance(value, Real):
            return float(value) if np.isfinite(float(value)) else None
        if value is None:
            return None
        return value if isinstance(value, str) else str(getattr(value, "name", "a map"))

    return {name: one(value) for name, value in values.items()}
