"""The kinds of option. Each knows how its values are checked, how a command takes them, and which are files.

Front ends go by these, never by an option's name. A field may add kinds of its own.
"""

import math
import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from numbers import Integral, Real
from pathlib import Path
from typing import Any, ClassVar, Literal, TypeAlias

import numpy as np

from napari_medgpu.core.markers import Flag
from napari_medgpu.errors import MedGPUError, check_amount, check_choice, check_count

Reading: TypeAlias = Literal["image", "image or numbers", "name"]
"""What an operator is given for a file."""

AUTO = "auto"
ALL = "all"
WORKBOOKS = "*.xlsx *.xls *.ods"


@dataclass(frozen=True, eq=False)
class Kind:
    """This class is for values that the operator checks itself, and that a command takes as text."""

    metavar: ClassVar[str] = "TEXT"
    repeats: ClassVar[bool] = False
    is_recorded: ClassVar[bool] = False
    """Whether a result's settings hold the value as it was given."""
    is_for_all_scans: ClassVar[bool] = False
    """Whether a file of it serves a whole cohort, even if it lies beside one scan."""

    def checked(self, name: str, value: Any) -> Any:
        """The value in the form that the operator gets."""
        return value

    def described(self) -> str:
        """What it takes, for the manual."""
        return self.metavar.lower().replace("|", " or ")

    def flags(self, own: Flag) -> list[Flag]:
        """A command's flags, given the one that the option's name and markers make."""
        return [replace(own, metavar=self.metavar if own.metavar is None else own.metavar, repeats=self.repeats)]

    def parsed(self, typed: Mapping[str, Any], inputs: int) -> Any:
        """The value, as a settings file would hold it, of the flags that were typed for so many input images."""
        ((flag, given),) = typed.items()
        return [self.from_text(flag, text) for text in given] if self.repeats else self.from_text(flag, given)

    def from_text(self, flag: str, text: Any) -> Any:
        return text

    def spelled(self, flag: str, value: Any) -> str:
        """What to type for a value."""
        return flag if value is True else f"{flag} {value}"

    def reading(self, text: str) -> Reading | None:
        """How to read `text`, a part of a value, if it names a file."""
        return None

    def found_for(self, scan: Path) -> Path | None:
        """The file that a batch takes for a scan if none is given."""
        return None

    def read_with(self, file: Path) -> list[Path]:
        """The further files that decide what `file` stands for, beyond an image's sidecars."""
        return []


@dataclass(frozen=True, eq=False)
class Other(Kind):
    takes: str

    def described(self) -> str:
        return self.takes


class Text(Kind):
    is_recorded = True


class Switch(Kind):
    metavar = ""
    is_recorded = True

    def checked(self, name: str, value: Any) -> bool:
        if not isinstance(value, Integral | np.bool_) or value not in (0, 1):
            raise MedGPUError(f"{name} must be true or false, not {value!r}.")
        return bool(value)

    def described(self) -> str:
        return "true or false"


@dataclass(frozen=True, eq=False)
class Count(Kind):
    least: int = 1
    most: int | None = None
    metavar = "N"
    is_recorded = True

    def checked(self, name: str, value: Any) -> int:
        return check_count(name, value, self.least, self.most)

    def described(self) -> str:
        return "whole number"

    def from_text(self, flag: str, text: str) -> Any:
        if not is_whole_number(text):
            raise MedGPUError(f"{flag} must be a whole number, not {text!r}.")
        return int(text)


@dataclass(frozen=True, eq=False)
class Amount(Kind):
    """A finite real number, by default from 0."""

    zero: bool = True
    least: float = 0
    most: float | None = None
    metavar = "X"
    is_recorded = True

    def checked(self, name: str, value: Any) -> float:
        if self.least == 0:
            check_amount(name, value, zero=self.zero)
        is_number = isinstance(value, Real) and not isinstance(value, bool) and math.isfinite(value)
        if not is_number or value < self.least or (self.most is not None and value > self.most):
            span = f"of at least {self.least:g}" if self.most is None else f"from {self.least:g} to {self.most:g}"
            raise MedGPUError(f"{name} must be a number {span}, not {value!r}.")
        return float(value)

    def described(self) -> str:
        return "number"

    def from_text(self, flag: str, text: str) -> float:
        try:
            return float(text)
        except ValueError:
            raise MedGPUError(f"{flag} must be a number such as 0.5 or 1e-4, not {text!r}.") from None


class AnyNumber(Amount):
    """It may be negative, infinite or NaN."""

    is_recorded = False  # JSON holds no NaN

    def checked(self, name: str, value: Any) -> float:
        if not isinstance(value, Real):
            raise MedGPUError(f"{name} must be a number or NaN, not {value!r}.")
        return float(value)


@dataclass(frozen=True, eq=False)
class Choice(Kind):
    values: tuple[Any, ...]
    is_recorded = True

    def checked(self, name: str, value: Any) -> Any:
        check_choice(name, value, self.values)
        return self.values[self.values.index(value)]

    def described(self) -> str:
        return ", ".join(map(str, self.values))

    def flags(self, own: Flag) -> list[Flag]:
        return [replace(own, metavar="|".join(map(str, self.values)) if own.metavar is None else own.metavar)]

    def from_text(self, flag: str, text: str) -> Any:
        return next((value for value in self.values if str(value) == text), text)


class ChoiceOrArray(Choice):
    is_recorded = False

    def checked(self, name: str, value: Any) -> Any:
        return super().checked(name, value) if isinstance(value, str) else value


@dataclass(frozen=True, eq=False)
class Several(Choice):
    """Any number of the values. The operator gets them as a list, in the order of `values`."""

    always: tuple[Any, ...] = ()

    def checked(self, name: str, value: Any) -> list[Any]:
        if isinstance(value, str):
            value = [part.strip().lower() for part in value.split(",") if part.strip()]
        chosen = list(value) if isinstance(value, Iterable) else [value]
        for item in chosen:
            check_choice(f"Each of {name}", item, self.values)
        return [item for item in self.values if item in (*self.always, *chosen)]

    def described(self) -> str:
        return f"any of {super().described()}"

    def flags(self, own: Flag) -> list[Flag]:
        return [replace(own, metavar=own.metavar or ",".join(self.values), repeats=self.repeats)]


@dataclass(frozen=True, eq=False)
class ImageFile(Kind):
    words: tuple[str, ...] = ()
    """What the operator takes in place of an image."""

    def described(self) -> str:
        return ", ".join(["image", *self.words])

    def flags(self, own: Flag) -> list[Flag]:
        return [replace(own, metavar=own.metavar or "|".join(["FILE", *self.words]), repeats=self.repeats)]

    def reading(self, text: str) -> Reading | None:
        return None if text in self.words else "image"


class ImageOrStreamlines(ImageFile):
    """A filter's input. Its command writes streamlines if it is given them."""

    def described(self) -> str:
        return "image or streamlines"


class ImageOrNumber(ImageFile):
    def described(self) -> str:
        return "image or number"

    def from_text(self, flag: str, text: str) -> Any:
        if is_whole_number(text):
            return int(text)
        return float(text) if re.fullmatch(r"\d*\.\d+|\d+\.", text) else text


class ImageFiles(ImageFile):
    repeats = True

    def described(self) -> str:
        return "one image or several"


@dataclass(frozen=True, eq=False)
class MaskFile(ImageFile):
    """In a batch, any mask may be `AUTO` for the scan's brain, or `ALL` for none."""

    finds_brain: bool = False
    """Whether the operator does so when it has no mask."""

    def reading(self, text: str) -> Reading | None:
        return None if text in (AUTO, ALL) else "image"


class MaskAboveLevel(MaskFile):
    """Front ends can make the mask from a map and a level, which settings hold as `{"image": FILE, "above": LEVEL}`."""

    def flags(self, own: Flag) -> list[Flag]:
        text = f"Use only the voxels where {own.name}, such as an FA map, exceeds this."
        return [*super().flags(own), Flag(f"{own.name}-above", "X", text)]

    def parsed(self, typed: Mapping[str, Any], inputs: int) -> Any:
        flag, text = list(typed.items())[-1]
        if not flag.endswith("-above"):
            return text
        if len(typed) == 1:
            raise MedGPUError(f"{flag} needs an image to compare with. Add {flag.removesuffix('-above')}.")
        return {"image": typed[flag.removesuffix("-above")], "above": Amount().from_text(flag, text)}


@dataclass(frozen=True, eq=False)
class TableFile(Kind):
    """A file that the operator reads itself. Scripts may give its contents instead."""

    suffixes: str = "*.tsv *.csv *.txt"
    takes: str = "file or table"
    metavar = "FILE"

    def described(self) -> str:
        return self.takes

    def reading(self, text: str) -> Reading | None:
        return "name"


class GradientFiles(Kind):
    def described(self) -> str:
        return "a file, a pair of files, or a table"

    def flags(self, own: Flag) -> list[Flag]:
        return [
            Flag("--bvals", "FILE", "FSL's b-values. By default the scan's .bval file, or bvals beside it."),
            Flag("--bvecs", "FILE", "FSL's vectors. By default the scan's .bvec file, or bvecs beside it."),
            Flag(own.name, "FILE", "In place of those, MRtrix's .b file or a Camino scheme."),
        ]

    def parsed(self, typed: Mapping[str, Any], inputs: int) -> Any:
        pair = [typed[flag] for flag in ("--bvals", "--bvecs") if flag in typed]
        if len(pair) == 1:
            raise MedGPUError("--bvals and --bvecs go together. Give both, or neither to use the scan's own files.")
        if pair and len(typed) > len(pair):
            raise MedGPUError("--gradients takes the place of --bvals and --bvecs. Give one or the other.")
        return pair or super().parsed(typed, inputs)

    def reading(self, text: str) -> Reading | None:
        return "name"


class Folder(Kind):
    metavar = "DIR"
    is_for_all_scans = True

    def described(self) -> str:
        return "folder"

    def reading(self, text: str) -> Reading | None:
        return "name"


@dataclass(frozen=True, eq=False)
class TransformFiles(TableFile):
    """Transforms, their files, or the folders of registrations."""

    suffixes: str = "*.h5 *.mat *.tfm *.txt *.fsl *.lta *.nii *.nii.gz"
    takes: str = "one transform or several"
    repeats = True


class NamedTexts(TableFile):
    """Expressions or files. A command takes each as `NAME=TEXT` or bare."""

    metavar = "EXPR"
    repeats = True

    def described(self) -> str:
        return "expression or file"

    def flags(self, own: Flag) -> list[Flag]:
        return super().flags(replace(own, help=f"{own.help} Write NAME=EXPR to name it."))

    def from_text(self, flag: str, text: str) -> str | dict[str, str]:
        named = re.fullmatch(r"(\w[\w -]*)=(.+)", text)
        return {named[1]: named[2]} if named and not os.path.isfile(text) else text  # noqa: PTH113 - never raises

    def reading(self, text: str) -> Reading | None:
        return None


def is_whole_number(text: str) -> bool:
    return re.fullmatch(r"\s*[-+]?\d{1,30}\s*", text) is not None
