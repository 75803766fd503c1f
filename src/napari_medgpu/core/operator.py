"""`@operator`: a typed signature and its docstring are all that any front end needs (docs/architecture.md)."""

import inspect
import re
import textwrap
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property, wraps
from importlib import import_module
from typing import Any, ParamSpec, TypeVar, overload

from docstring_parser import Docstring, numpydoc

from napari_medgpu import compute
from napari_medgpu.compute import ProgressCallback
from napari_medgpu.core.conditions import idle_among, refuse_idle
from napari_medgpu.core.markers import Internal
from napari_medgpu.core.options import Option
from napari_medgpu.core.read_only import ReadOnly
from napari_medgpu.core.result import Map, Record, Result
from napari_medgpu.core.volume import Volume
from napari_medgpu.errors import MedGPUError

Arguments = ParamSpec("Arguments")
Output = TypeVar("Output")

DECLARED: dict[str, "Operator"] = {}
"""The operators of every module that has been imported, by name."""

_PARAMETERS = re.compile(r"(?ms)^Parameters\n-+\n.*?(?=^\w[\w ]*\n-+\n|\Z)")


@dataclass(frozen=True, eq=False)
class Operator:
    function: Callable[..., Any]
    name: str
    """What scripts call it after ``mg.``, and settings files too."""
    command: str = ""
    method: str = ""
    """What `--method` calls it, where several operators share a command."""
    image: str = ""
    """What its output is called, if that is a scan again."""
    gives: tuple[str, ...] = ()
    """The outputs that later steps of a chain take by `FromStep`."""
    in_batch: bool = True
    """Whether it works on one scan, and so can be a step."""
    suffix: str = ""
    """The BIDS suffix of the scans that it is for."""
    revision: int = 1
    """Raised whenever the same settings give other numbers, so that no batch mixes the two."""
    figures: Callable[[Result], Mapping[str, float]] | None = None
    """What a batch's summary shows besides the result's own."""
    cohort_table: str = ""
    """The table that a batch joins over all scans."""
    rehearsals: Callable[[], Iterable[Mapping[str, Any]]] = tuple
    """Gives the arguments of tiny jobs that use the loops of its usual ones, the most usual first."""

    @cached_property
    def docstring(self) -> Docstring:
        return numpydoc.parse(inspect.getdoc(self.function))

    @cached_property
    def signature(self) -> inspect.Signature:
        return inspect.signature(self.function, eval_str=True)

    @cached_property
    def options(self) -> dict[str, Option]:
        """In the order of the signature. The first is the input."""
        helps = {entry.arg_name: " ".join((entry.description or "").split()) for entry in self.docstring.params}
        return {name: Option.of(own, helps.get(name, "")) for name, own in self.signature.parameters.items()}

    @property
    def input(self) -> Option:
        return next(iter(self.options.values()))

    @property
    def settings(self) -> dict[str, Option]:
        """The options after the input that decide the numbers."""
        return {name: option for name, option in list(self.options.items())[1:] if option.is_setting}

    @property
    def is_filter(self) -> bool:
        """Whether its one output is an image, which is saved as a file and not as a folder."""
        return bool(self.image and not self.gives)

    def idle(self, values: Mapping[str, Any]) -> set[str]:
        """The options that have no effect, given these values of the others."""
        return idle_among(self.options, values)

    def checked(self, /, *arguments: Any, **named: Any) -> dict[str, Any]:
        """Every argument by its name, in the form that the function gets."""
        bound = self.signature.bind(*arguments, **named)
        bound.apply_defaults()
        values = {name: self.options[name].checked(value) for name, value in bound.arguments.items()}
        refuse_idle(self.options, values)
        return values

    def call(self, /, *arguments: Any, **named: Any) -> Any:
        """Check the arguments, call the function, and record the settings in its result."""
        values = self.checked(*arguments, **named)
        with compute.single_threaded_blas():
            output = self.function(**values)
        if not isinstance(output, Result):
            return output
        settings = ReadOnly(self._recorded(values) | dict(output.settings))
        return replace(output, settings=settings, warnings=(*output.warnings, *refuse_idle(self.options, values)))

    def result(self, /, *arguments: Any, **named: Any) -> Result:
        """As `call`, for front ends: a bare image is given a `Result`. The input must be a `Volume`."""
        record = Record(self.name)
        values = self.checked(*arguments, **named)
        if values.get("caution", record.warn) is None:  # a bare image cannot carry its warnings
            values["caution"] = record.warn
        output = self.call(**values)
        if isinstance(output, Result):
            return output
        if not isinstance(output, Volume):
            raise MedGPUError(f"With these options {self.name} gives several images, which only a script can take.")
        scan = values.pop(self.input.name)
        images = {name: value.name for name, value in values.items() if isinstance(value, Volume)}
        image = Map(replace(output, name=self.image), "image", f"The {self.image} scan", primary=True)
        device = compute.choose(values.get("device", "cpu")).backend.description
        return record.result(scan, [image], device=device, settings=self._recorded(values) | images)

    def rehearse(self, device: str, progress: ProgressCallback | None = None, only: int | None = None) -> None:
        """Import and compile what the usual jobs need, or `only` the one of that number."""
        for number, arguments in enumerate(self.rehearsals()):
            if only in (None, number):
                self.call(**arguments, **self.computing(device, progress))

    def computing(self, device: str, progress: ProgressCallback | None) -> dict[str, Any]:
        """Those of the two that it takes."""
        return {name: value for name, value in (("device", device), ("progress", progress)) if name in self.options}

    def _recorded(self, values: Mapping[str, Any]) -> dict[str, Any]:
        """An option that had no effect is recorded as None."""
        idle = self.idle(values)
        options = (option for option in self.settings.values() if option.kind.is_recorded)
        return {option.name: None if option.name in idle else values[option.name] for option in options}


@overload
def operator(
    name: str, *, for_scripts: None = None, **facts: Any
) -> Callable[[Callable[Arguments, Output]], Callable[Arguments, Output]]: ...
@overload
def operator(
    name: str, *, for_scripts: Callable[..., Output], **facts: Any
) -> Callable[[Callable[Arguments, Result]], Callable[Arguments, Output]]: ...
def operator(name: str, *, for_scripts: Callable[..., Any] | None = None, **facts: Any) -> Any:
    """Declare a function as the operator `name`. The `facts` are the other fields of `Operator`.

    With `for_scripts`, a script's call is ``for_scripts(call, *arguments)``, which may return something else.
    """

    def declare(function: Callable[..., Any]) -> Callable[..., Any]:
        DECLARED[name] = Operator(function, name, **facts)
        return published(DECLARED[name], for_scripts)

    return declare


def published(declaration: Operator, for_scripts: Callable[..., Any] | None = None) -> Callable[..., Any]:
    """The function that scripts call, with its checks and its whole docstring."""
    function = declaration.function
    shown = [option for option in declaration.options.values() if Internal not in option]
    parameters = (declaration.signature.parameters[option.name] for option in shown)
    signature = inspect.Signature([parameter.replace(annotation=parameter.empty) for parameter in parameters])

    @wraps(function)
    def public(*arguments: Any, **named: Any) -> Any:
        try:
            given = signature.bind(*arguments, **named).arguments
        except TypeError as error:
            raise TypeError(f"{function.__name__}() {error}") from None
        if for_scripts is None:
            return declaration.call(**given)
        return for_scripts(declaration.call, given.pop(declaration.input.name), **given)

    public.__dict__.update(__signature__=signature, declaration=declaration)
    public.__doc__ = _PARAMETERS.sub(lambda _: _parameters_text(shown), inspect.getdoc(function) or "")
    return public


def checked(function: Callable[Arguments, Output]) -> Callable[Arguments, Output]:
    """Check the arguments of a function that is no operator, by the same types."""
    declaration = Operator(function, function.__qualname__)

    @wraps(function)
    def checking(*arguments: Any, **named: Any) -> Any:
        return declaration.call(*arguments, **named)

    return checking


def declaration_of(function: Callable[..., Any]) -> Operator:
    declaration: Operator = function.__dict__["declaration"]
    return declaration


def operator_named(name: str) -> Operator:
    """An operator that has been declared, or one of the package's own, which is then imported."""
    if name not in DECLARED and "." not in name:  # one that joins others, such as the study, is no step or filter
        return declaration_of(getattr(import_module("napari_medgpu"), name))
    if name not in DECLARED:
        package, _, function = name.partition(".")
        getattr(import_module(f"napari_medgpu.{package}"), function)
    return DECLARED[name]


def _parameters_text(options: list[Option]) -> str:
    """A docstring's section, with the types and the shared help filled in."""
    lines = ["Parameters", "----------"]
    for option in options:
        takes = ", ".join(filter(None, [option.kind.described(), option.unit and f"in {option.unit}"]))
        lines.append(f"{option.name} : {takes}" if option.is_setting else option.name)
        lines += textwrap.wrap(option.help, 112, initial_indent="    ", subsequent_indent="    ")
    return "\n".join(lines) + "\n\n"
