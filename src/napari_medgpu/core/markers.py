"""What an operator's signature can say of an option beside its type, inside `Annotated`."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any, Literal


@dataclass(frozen=True)
class Between:
    """The range of a number, with its ends. Without one, a real number is at least 0, and a whole one at least 1."""

    least: float
    most: float | None = None


@dataclass(frozen=True)
class Above:
    least: Literal[0]


@dataclass(frozen=True)
class Unit:
    symbol: str


@dataclass(frozen=True, eq=False)
class Label:
    """How a form shows the option. Without one, it goes by its name."""

    text: str = ""
    titles: Mapping[Any, str] = field(default_factory=dict)
    """For the choices that do not speak for themselves."""
    empty: str = ""
    """What an empty field means."""
    step: int = 1
    start: int | None = None
    """What a form first shows for a count that has no default."""


@dataclass(frozen=True)
class Flag:
    """A flag of a command. As a marker, it renames the one that an option would get from its name."""

    name: str
    """A switch that can be turned off has two, as in "--correlated/--white"."""
    metavar: str | None = None
    """A switch has an empty one."""
    help: str = ""
    repeats: bool = False
    short: str = ""


@dataclass(frozen=True)
class Section:
    """The heading under which a command's help lists the option."""

    title: str


@dataclass(frozen=True)
class Help:
    """The help of an option that many operators share, and that their docstrings therefore leave out."""

    text: str


class Not:
    """In a condition: any value but these."""

    def __init__(self, *values: Any) -> None:
        self.values = values


class When:
    """The option has an effect only if these others have such values. Forms hide it otherwise.

    Each value is a choice, a tuple of choices, or a `Not`.
    """

    def __init__(self, **wanted: Any) -> None:
        self.wanted = wanted


class Expects(When):
    """As `When`. A command refuses the option if it is set in vain; a script, which may loop over others, is warned."""


class Needs(Expects):
    """As `Expects`, and a script is refused too."""


@dataclass(frozen=True)
class FromStep:
    """In a chain, the option takes this output of an earlier step: when it is given as that word, or else unasked."""

    output: str
    unasked: bool = True


@dataclass(frozen=True, eq=False)
class AsStep:
    """A switch that a chain carries out as a step before this one, with `options` and with the `shared` ones.

    Where a chain names that step itself, `options` are its defaults.
    """

    operator: str
    options: Mapping[str, Any]
    shared: tuple[str, ...]


class Trait(Enum):
    RARE = auto()
    """Forms fold it away."""
    ARGUMENT = auto()
    """A command takes it without a flag: an image after the input, and anything else before it."""
    OF_SCAN = auto()
    """It states a fact of the scan, and so may differ within a cohort."""
    DEFINING = auto()
    """It decides which maps there are, so that another value makes another analysis."""
    OF_RESULT = auto()
    """In a chain, this input is the whole result of the step before, if that gave maps and no scan."""
    NO_FLAG = auto()
    NO_FIELD = auto()
    SUPPLIED = auto()
    """Front ends give it themselves, or never. It is no setting."""
    INTERNAL = auto()
    """As `SUPPLIED`, and scripts do not see it."""


Rare = Trait.RARE
Argument = Trait.ARGUMENT
OfScan = Trait.OF_SCAN
Defining = Trait.DEFINING
OfResult = Trait.OF_RESULT
NoFlag = Trait.NO_FLAG
NoField = Trait.NO_FIELD
Supplied = Trait.SUPPLIED
Internal = Trait.INTERNAL

MODEL = Section("Model")
COMPUTING = Section("Computing")
