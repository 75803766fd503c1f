"""A command from the declarations of its operators: its flags, its help, and the options that typed flags stand for."""

import inspect
import re
import textwrap
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Annotated, Any

import typer

from napari_medgpu.core import catalogue, kinds
from napari_medgpu.core.conditions import on_command_line, refuse_idle
from napari_medgpu.core.markers import COMPUTING, Argument, Flag, NoFlag
from napari_medgpu.core.operator import Operator, operator_named
from napari_medgpu.core.options import REQUIRED, Option
from napari_medgpu.errors import MedGPUError, check_choice

Typed = Mapping[str, Any]
"""What was typed, by flag. Arguments go by their stand-ins, such as `IN`."""

METHOD = "--method"
OUTPUT = Flag("--output", "DIR", "The folder for the results.", short="-o")
OUT = Flag("OUT", help="An image file, such as a .nii or .nii.gz.")
SHARING = (
    Flag("--workers", "N", "Share the work among N new processes, which take the GPUs in turn."),
    Flag("--scheduler", "ADDRESS", "Share the work among the workers of this Dask scheduler."),
)


@dataclass(frozen=True)
class Entry:
    """A line of a command's help."""

    flag: Flag
    section: str | None = None
    is_required: bool = False


@dataclass(frozen=True)
class OperatorCommand:
    name: str

    @cached_property
    def operators(self) -> list[Operator]:
        """Several are told apart by `--method`, and then by the flags that they require. The first is the default."""
        return [operator_named(name) for name in catalogue.commands()[self.name][1]]

    @property
    def input(self) -> Flag:
        option = self.operators[0].input
        named = option.marker(Flag)
        stand_in = (named and named.metavar) or ("IN" if option.name == "image" else option.name.upper())
        return Flag(stand_in + "..." * option.kind.repeats, help=option.help, repeats=option.kind.repeats)

    @property
    def output(self) -> Flag:
        return OUT if self.operators[0].is_filter else OUTPUT

    @cached_property
    def entries(self) -> list[Entry]:
        first = self.operators[0]
        arguments = [self.input]
        for name, own in first.settings.items():
            if Argument in own:
                place = len(arguments) if isinstance(own.kind, kinds.ImageFile) else arguments.index(self.input)
                arguments.insert(place, Flag(name.upper(), help=own.help))
        entries = [Entry(flag, is_required=True) for flag in (*arguments, self.output)]
        if len(self._methods) > 1:
            entries.append(
                Entry(Flag(METHOD, "NAME", f"One of {', '.join(self._methods)}. By default {first.method}."))
            )
        takers: dict[str, list[tuple[Operator, Option, Flag]]] = {}
        for operator in self.operators:
            for option in _with_flags(operator):
                for flag in option.flags:
                    takers.setdefault(flag.name, []).append((operator, option, flag))
        entries += map(self._entry, takers.values())
        return entries + [Entry(flag, COMPUTING.title) for flag in SHARING if "client" in first.options]

    def description(self) -> str:
        if len(self._methods) > 1:
            lines = (f"{method:<12}{own[0].docstring.short_description}" for method, own in self._methods.items())
            lines = (textwrap.fill(line, 76, subsequent_indent=" " * 12) for line in lines)
            return f"{catalogue.commands()[self.name][0]} The methods are:\n\n\b\n" + "\n".join(lines)
        operator = self.operators[0]
        docstring = operator.docstring
        paragraphs = [docstring.short_description, docstring.long_description]
        if not operator.is_filter and docstring.returns and (writes := docstring.returns.description):
            paragraphs.append(f"Writes {_lower_first(writes)}")
        paragraphs += [part.description for part in docstring.meta if part.args == ["references"]]
        return _plain("\n\n".join(filter(None, paragraphs)))

    def function(self, perform: Callable[[Typed], object], entries: Sequence[Entry]) -> Callable[..., Any]:
        """What Typer makes the command from. Every flag is taken as text, which the option's kind then reads."""

        def command(**values: Any) -> Any:
            given = {entry.flag.name: values[_identifier(entry.flag)] for entry in entries}
            return perform({flag: value for flag, value in given.items() if value is not None and value != []})

        parameters = list(map(_parameter, entries))
        command.__dict__["__signature__"] = inspect.Signature(parameters)
        command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        command.__doc__ = self.description()
        return command

    def chosen(self, typed: Typed, inputs: int) -> tuple[Operator, dict[str, Any]]:
        """The operator that is meant, and the settings that were typed for so many input images."""
        operator = self.operators[0]
        if len(self._methods) > 1:
            check_choice(METHOD, method := typed.get(METHOD, operator.method), self._methods)
            operator, *others = self._methods[method]
            operator = next((other for other in others if _required_flags(other) <= typed.keys()), operator)
            self._refuse_foreign_flags(operator, typed)
        options = {name: typed[name.upper()] for name, option in operator.settings.items() if Argument in option}
        for option in filter(lambda option: option.is_setting, _with_flags(operator)):
            if own := {flag.name: typed[flag.name] for flag in option.flags if flag.name in typed}:
                options[option.name] = self._parsed(option, own, inputs)
            elif option.default is REQUIRED:
                raise MedGPUError(f"{option.flags[0].name} is missing. Add it: {_lower_first(option.help)}")
        refuse_idle(operator.options, options, on_command_line)
        return operator, options

    @cached_property
    def _methods(self) -> dict[str, list[Operator]]:
        methods: dict[str, list[Operator]] = {}
        for operator in self.operators:
            methods.setdefault(operator.method, []).append(operator)
        return methods

    def _parsed(self, option: Option, typed: Typed, inputs: int) -> Any:
        try:
            return option.kind.parsed(typed, inputs)
        except MedGPUError as error:
            for other in (operator for operator in self.operators if option.name in operator.options):
                with suppress(MedGPUError):
                    other.options[option.name].kind.parsed(typed, inputs)
                    break
            else:
                raise
            raise MedGPUError(f"{error} That goes with {METHOD} {other.method}.") from None

    def _entry(self, takers: Sequence[tuple[Operator, Option, Flag]]) -> Entry:
        """One flag, with the help of the first operator that takes it and of each whose default differs."""
        _, option, flag = takers[0]
        methods = list(dict.fromkeys(operator.method for operator, _, _ in takers))
        text = _with_default(flag.help, option)
        for operator, own, own_flag in takers[1:]:
            if own.default_in_words != option.default_in_words:
                text += f" For {operator.method}: {_with_default(_lower_first(own_flag.help), own)}"
        if flag.repeats:
            text += " May be repeated."
        is_special = len(self._methods) > 1 and 2 * len(methods) < len(self._methods)
        section = f"For {' and '.join(methods)}" if is_special else option.section
        return Entry(replace(flag, help=text), section, option.default is REQUIRED and len(self.operators) == 1)

    def _refuse_foreign_flags(self, operator: Operator, typed: Typed) -> None:
        def flags_of(own: Operator) -> set[str]:
            return {flag.name for option in _with_flags(own) for flag in option.flags}

        known = set().union(*map(flags_of, self.operators))
        for flag in (flag for flag in typed if flag in known - flags_of(operator)):
            is_main = operator is self._methods[operator.method][0]
            other = f"{METHOD} {operator.method}" if is_main else min(_required_flags(operator))
            raise MedGPUError(f"{flag.partition('/')[0]} does not go with {other}. Leave one of them out.")


def _with_default(text: str, option: Option) -> str:
    return f"{text} By default {option.default_in_words}." if option.default_in_words and not option.flags[1:] else text


def _with_flags(operator: Operator) -> list[Option]:
    options = [*operator.settings.values(), *(own for name, own in operator.options.items() if name == "device")]
    return [option for option in options if NoFlag not in option and Argument not in option]


def _required_flags(operator: Operator) -> set[str]:
    return {option.flags[0].name for option in _with_flags(operator) if option.default is REQUIRED}


def _identifier(flag: Flag) -> str:
    return re.sub(r"\W", "_", flag.name.partition("/")[0].strip("-.[]"))


def _parameter(entry: Entry) -> inspect.Parameter:
    flag = entry.flag
    kind = list[str] if flag.repeats else bool if flag.metavar == "" else str
    if flag.name.startswith("-"):
        names = filter(None, [flag.name, flag.short])
        declared = typer.Option(*names, help=_plain(flag.help), metavar=flag.metavar, rich_help_panel=entry.section)
    else:
        declared = typer.Argument(help=_plain(flag.help), metavar=flag.name)
    annotation: Any = Annotated[kind if entry.is_required else kind | None, declared]
    default = REQUIRED if entry.is_required else None
    return inspect.Parameter(_identifier(flag), inspect.Parameter.KEYWORD_ONLY, default=default, annotation=annotation)


def _lower_first(text: str) -> str:
    return text[:1].lower() + text[1:]


def _plain(text: str) -> str:
    return re.sub("`+", "", text)
