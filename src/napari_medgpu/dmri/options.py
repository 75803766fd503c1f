"""The kinds of option that only a diffusion fit has."""

from collections.abc import Mapping
from dataclasses import replace
from numbers import Real
from typing import Any

from napari_medgpu.core import kinds
from napari_medgpu.core.markers import Flag
from napari_medgpu.dmri.catalogue import NAMES
from napari_medgpu.errors import MedGPUError, check_amount


class ModelName(kinds.Kind):
    metavar = "MODEL"
    is_for_all_scans = True

    def checked(self, name: str, value: Any) -> Any:
        if isinstance(value, str) and not self.reading(value) and value not in NAMES:
            raise MedGPUError(
                f"model must be one of {', '.join(map(repr, NAMES))}, a Model or the name of a .py file, not {value!r}."
            )
        return value

    def described(self) -> str:
        return f"{', '.join(NAMES)}, a file or a Model"

    def reading(self, text: str) -> kinds.Reading | None:
        return "name" if text.lower().endswith(".py") else None


class ByName(kinds.Kind):
    """A dict, which a command takes as a flag for each name. This class's values are lists of numbers and words."""

    metavar = "NAME=VALUE"
    repeats = True

    def described(self) -> str:
        return "a value for each name"

    def parsed(self, typed: Mapping[str, Any], inputs: int) -> dict[str, Any]:
        ((flag, texts),) = typed.items()
        values = {}
        for text in texts:
            name, _, given = (part.strip() for part in text.partition("="))
            if not given or name in values:
                raise MedGPUError(f"{flag} is given {text!r}. Write NAME=VALUE, once for each name.")
            values[name] = self.from_text(flag, given)
        return values

    def from_text(self, flag: str, text: str) -> Any:
        return [_number_or_word(part) for part in text.split(",")]


class ValuesByName(ByName):
    """Each is a number, a list of numbers, or a file."""

    def from_text(self, flag: str, text: str) -> Any:
        parts = super().from_text(flag, text)
        if not all(isinstance(part, float) for part in parts):
            return text
        return parts if len(parts) > 1 else parts[0]

    def reading(self, text: str) -> kinds.Reading | None:
        return "image or numbers"


class NoiseLevel(kinds.ImageOrNumber):
    """A noise map, or one standard deviation."""

    def checked(self, name: str, value: Any) -> Any:
        return check_amount(name, value, zero=False) if isinstance(value, Real) else value

    def from_text(self, flag: str, text: str) -> Any:
        return _number_or_word(text)


class PerVolume(kinds.Kind):
    """One number for all volumes, one for each, or a text file of them."""

    metavar = "X|X,X|FILE"

    def described(self) -> str:
        return "a number, one for each volume, or a file"

    def checked(self, name: str, value: Any) -> Any:
        return self.from_text(name, value) if isinstance(value, str) else value

    def from_text(self, flag: str, text: str) -> Any:
        parts = [_number_or_word(part) for part in text.replace(",", " ").split()]
        if not all(isinstance(part, float) for part in parts):
            return text
        return parts[0] if len(parts) == 1 else parts

    def reading(self, text: str) -> kinds.Reading | None:
        return "name" if isinstance(self.from_text("", text), str) else None


class Searches(kinds.Several):
    def from_text(self, flag: str, text: str) -> list[str]:
        return [part.strip() for part in text.split(",") if part.strip() != "none"]


class LargeMaps(kinds.Several):
    repeats = True


class Sampler(kinds.Choice):
    def flags(self, own: Flag) -> list[Flag]:
        return [replace(own, name="--mcmc", metavar="")]

    def from_text(self, flag: str, text: Any) -> str:
        return "mcmc"

    def spelled(self, flag: str, value: Any) -> str:
        return flag


def _number_or_word(text: str) -> float | str | None:
    try:
        return float(text)
    except ValueError:
        return text.strip() or None
