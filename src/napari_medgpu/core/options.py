"""One option of an operator, as its signature and its docstring describe it."""

import inspect
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, TypeVar, Union, get_args, get_origin

from napari_medgpu.core import kinds
from napari_medgpu.core.kinds import Kind
from napari_medgpu.core.markers import Above, Between, Flag, Help, Internal, Label, Section, Supplied, Unit

Marker = TypeVar("Marker")

REQUIRED = inspect.Parameter.empty


@dataclass(frozen=True, eq=False)
class Option:
    name: str
    kind: Kind
    default: Any = None
    help: str = ""
    markers: tuple[Any, ...] = ()

    @classmethod
    def of(cls, parameter: inspect.Parameter, help: str) -> "Option":
        types, markers = _unwrapped(parameter.annotation)
        option = cls(parameter.name, Kind(), parameter.default, markers=tuple(markers))
        shared = option.marker(Help)
        kind = option.marker(Kind) or _kind_of(types, option)
        return replace(option, kind=kind, help=help or (shared.text if shared else ""))

    def marker(self, wanted: type[Marker]) -> Marker | None:
        """The last of this class, so that a signature overrules an alias."""
        return next((marker for marker in reversed(self.markers) if isinstance(marker, wanted)), None)

    def __contains__(self, trait: object) -> bool:
        return trait in self.markers

    @property
    def is_setting(self) -> bool:
        return Supplied not in self and Internal not in self

    @property
    def label(self) -> Label:
        given = self.marker(Label) or Label()
        text = given.text or self.name.replace("_", " ").capitalize()
        return replace(given, text=f"{text} ({self.unit})" if self.unit else text)

    @property
    def unit(self) -> str:
        return unit.symbol if (unit := self.marker(Unit)) else ""

    @property
    def section(self) -> str | None:
        return section.title if (section := self.marker(Section)) else None

    @cached_property
    def flags(self) -> list[Flag]:
        dashed = self.name.replace("_", "-")
        name = f"-{dashed}" if len(dashed) == 1 else f"--{dashed}"
        if isinstance(self.kind, kinds.Switch) and self.default is not False:
            name += f"/--no-{dashed}"
        own = self.marker(Flag) or Flag("")
        metavar = self.unit.upper() if self.unit and own.metavar is None else own.metavar
        return self.kind.flags(replace(own, name=own.name or name, metavar=metavar, help=self.help))

    @property
    def default_in_words(self) -> str:
        """Empty where there is nothing to say, or where the help says what None stands for."""
        if self.default is True:
            return "on"
        if self.default is REQUIRED or self.default is None or self.default is False or isinstance(self.default, tuple):
            return ""
        return f"{self.default:g}" if isinstance(self.default, float) else str(self.default)

    def checked(self, value: Any) -> Any:
        return None if value is None and self.default is None else self.kind.checked(self.name, value)

    def is_default(self, value: Any) -> bool:
        if isinstance(self.default, tuple):
            return isinstance(value, list | tuple) and tuple(value) == self.default
        return isinstance(value, str | int | float | None) and value == self.default


def _unwrapped(annotation: Any) -> tuple[list[Any], list[Any]]:
    """The members of a union but None, and the markers of every `Annotated` in it."""
    if get_origin(annotation) is Annotated:
        types, markers = _unwrapped(annotation.__origin__)
        return types, [*markers, *annotation.__metadata__]
    if get_origin(annotation) in (Union, UnionType):
        members = [_unwrapped(member) for member in get_args(annotation) if member is not NoneType]
        return [*_joined(types for types, _ in members)], [*_joined(markers for _, markers in members)]
    return [annotation], []


def _joined(lists: Iterator[list[Any]]) -> Iterator[Any]:
    return (item for items in lists for item in items)


def _kind_of(types: Sequence[Any], option: Option) -> Kind:
    between = option.marker(Between)
    match types:
        case [only] if only is bool:
            return kinds.Switch()
        case [only] if only is int:
            most = None if between is None or between.most is None else int(between.most)
            return kinds.Count(int(between.least) if between else 1, most)
        case [only] if only is float:
            between = between or Between(0)
            return kinds.Amount(zero=option.marker(Above) is None, least=between.least, most=between.most)
        case [only] if only is str:
            return kinds.Text()
        case [only] if get_origin(only) is Literal:
            return kinds.Choice(get_args(only))
    return Kind()
