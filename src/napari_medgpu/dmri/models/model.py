"""How a signal model is written down: named unknowns, and one SymPy expression."""

import math
import re
from collections.abc import Iterable, Sequence
from numbers import Real
from typing import Any, Literal, get_args

import sympy
from sympy import Expr, Symbol

from napari_medgpu.dmri.models import expressions
from napari_medgpu.dmri.models.layout import GRADIENT_NAMES, S0, SUPPLIED, Axis, Data, Derived, Layout, Parameter
from napari_medgpu.dmri.models.priors import PriorLike, prior_from
from napari_medgpu.dmri.models.vocabulary import Vocabulary, symbol_for
from napari_medgpu.errors import MedGPUError, check_choice

_NAME = re.compile(r"[A-Za-z][A-Za-z0-9_]{0,63}")  # it becomes a file's name
_LARGEST = 1e38
_RESERVED = re.compile(r"b|g[xyz]|s0|status|residual|aic|bic|sigma|predicted|.*_(sd|ess|samples|dispersion)")


class Model(Vocabulary):
    """A signal model for `fit`. Declare its unknowns, each of which returns a SymPy symbol, and then set `signal`.

    Parameters
    ----------
    name : str
        Used in messages and in the result's settings.
    data : {"volumes", "shell means", "invariants"}
        What the signal is fitted to: each volume, each shell's mean over its directions, or that mean and the size of
        the shell's anisotropy. The last two are freed of the noise floor, and weighted by their numbers of volumes.

    Examples
    --------
    >>> import numpy as np, sympy, napari_medgpu as mg
    >>> model = mg.dmri.Model("decay")
    >>> t2 = model.parameter("t2", 1, 3000, start=80, unit="ms")
    >>> model.signal = model.s0 * sympy.exp(-model.per_measurement("te") / t2)
    >>> te = np.array([10, 30, 60, 120])
    >>> result = mg.dmri.fit(500 * np.exp(-te / 70).reshape(4, 1, 1, 1), model, constants={"te": te})
    >>> round(result["t2"].data.item(), 2)
    70.0
    """

    __slots__ = ("_derived", "_limits", "_names", "_signal")  # so that a misspelt `signal` is an error

    def __init__(self, name: str = "model", *, data: Data = "volumes") -> None:
        check_choice("data", data, get_args(Data))
        self._layout = Layout(str(name), [S0], data=data)
        self._names: list[str] = []
        self._signal: Expr | None = None
        self._limits: list[Expr] = []
        self._derived: list[Expr] = []

    def __repr__(self) -> str:
        return f"<Model {self._layout.name!r} of {', '.join(['s0', *self._names])}>"

    def parameter(
        self,
        name: str,
        lower: float = -math.inf,
        upper: float = math.inf,
        *,
        start: float | None = None,
        grid: Iterable[float] = (),
        prior: PriorLike = "uniform",
        unit: str = "",
        description: str = "",
    ) -> Symbol:
        """An unknown number, which becomes a map.

        `start` is a typical value: by default the middle of the `grid`, or else of the bounds. `grid` holds the values
        that a grid search tries. `prior`, which only MCMC uses, is "uniform", ("gaussian", mean, sd),
        ("gamma", shape, rate), "ard" or ("ard", weight).
        """
        if not (isinstance(lower, Real) and isinstance(upper, Real) and lower < upper):
            raise MedGPUError(f"The bounds of {name} are {lower!r} and {upper!r}. Give two numbers, the lower first.")
        if any(_LARGEST < abs(float(end)) < math.inf for end in (lower, upper)):
            raise MedGPUError(f"A bound of {name} is too large for float32. Leave it out, and give a start.")
        bounded = Parameter(name, float(lower), float(upper))
        if not isinstance(grid, Iterable):
            raise MedGPUError(f"The grid of {name} must list the values to try, not be {grid!r}.")
        points = [bounded.checked(value, "grid") for value in grid]
        if start is None and not points and math.isinf(upper - lower):
            raise MedGPUError(f"{name} lacks a bound, so its size is unknown. Give a typical value as start=...")
        if start is None:
            start = sorted(points)[len(points) // 2] if points else (lower + upper) / 2
        start = bounded.checked(start, "start")
        energy = prior_from(prior, name, bounded.lower, bounded.upper)
        symbol = self._declare(name)
        self._layout.parameters.append(
            Parameter(name, bounded.lower, bounded.upper, start, points, energy, str(unit), str(description or name))
        )
        return symbol

    def axis(self, name: str = "direction", *, weight: str | None = None, description: str = "") -> Symbol:
        """An unknown axis, which has no sign. The symbol is the cosine of its angle with the gradient.

        Its prior is uniform on the sphere. `weight` names the map that sets the brightness of its colour.
        """
        return self._add_axes([Axis(name, str(description or name), weight)])[0]

    def frame(
        self, name: str, second: str, *, weight: str | None = None, descriptions: tuple[str, str] = ("", "")
    ) -> tuple[Symbol, ...]:
        """Two unknown axes at right angles, as `axis` gives one. A model has either axes or frames."""
        pairs = zip((name, second), descriptions, strict=True)
        return self._add_axes([Axis(part, str(text or part), weight) for part, text in pairs])

    def vector(self, axis: Symbol) -> tuple[Symbol, ...]:
        """x, y and z of an axis, in the frame of `gradient`. The signal must not depend on the vector's sign."""
        check_choice("The axis of vector", str(axis), self._layout.axis_names)
        return tuple(symbol_for(f"{axis}.{letter}") for letter in "xyz")

    def per_measurement(self, name: str) -> Symbol:
        """A known number for each volume, such as its echo time. `fit` takes the values, or one, in `constants`.

        Those that are named Delta, delta or b_delta otherwise come from the scan's gradients.
        """
        symbol = self._declare(name, is_map=False)
        self._layout.per_measurement.append(name)
        return symbol

    def per_voxel(self, name: str) -> Symbol:
        """A known number for each voxel, such as its T1. `fit` takes a map or one value in `constants`."""
        symbol = self._declare(name, is_map=False)
        self._layout.parameters.append(Parameter(name, -math.inf, math.inf, is_constant=True))
        return symbol

    @property
    def signal(self) -> Expr | None:
        """The signal of one measurement: `s0` times an expression of what has been declared."""
        return self._signal

    @signal.setter
    def signal(self, signal: Expr) -> None:
        layout = self._layout
        known = [*layout.names, *layout.axis_names, *layout.component_names, *layout.columns]
        signal = self._checked(signal, "The signal", known)
        if signal.as_independent(self.s0, as_Add=False)[1] != self.s0:
            signal = sympy.factor_terms(signal)
        if signal.as_independent(self.s0, as_Add=False)[1] != self.s0:
            raise MedGPUError(
                "The signal must be model.s0 times an expression without s0. "
                "For a scan that is normalised already, fix s0 at 1 in the fit."
            )
        self._signal = signal

    def require(self, condition: Any) -> None:
        """Keep fits and samples to an inequality between parameters, such as ``f1 + f2 <= 1``."""
        if not isinstance(condition, sympy.Lt | sympy.Le | sympy.Gt | sympy.Ge):
            raise MedGPUError(f"A constraint must be one inequality, such as f1 + f2 <= 1, not {condition}.")
        self._limits.append(self._checked(condition.gts - condition.lts, "A constraint", self._layout.names[1:]))

    def derive(
        self,
        name: str,
        expression: Expr,
        *,
        kind: Literal["scalar", "fraction"] = "scalar",
        unit: str = "",
        description: str = "",
    ) -> None:
        """Add a map that is computed from the parameters. A "fraction" is kept, and shown, from 0 to 1."""
        check_choice("kind", kind, ("scalar", "fraction"))
        expression = self._checked(expression, f"The map {name}", self._layout.names)
        self._declare(name)
        self._derived.append(expression)
        self._layout.derived.append(Derived(name, kind, str(description or name), str(unit)))

    def add_start(self, /, **values: float | Sequence[float]) -> None:
        """Add a point to fit from, in place of the parameters' own `start`. Of several, the best end is kept.

        An axis is given as weights of the voxel's three tensor eigenvectors: (1, 0, 0) is the main one.
        """
        start: dict[str, Any] = {}
        for name, value in values.items():
            check_choice("A name in a start", name, [*self._layout.unknown_names[1:], *self._layout.axis_names])
            if name in self._layout.names:
                start[name] = self._layout.parameter(name).checked(value, "start")
                continue
            weights = list(value) if isinstance(value, Iterable) else []
            is_sound = all(isinstance(weight, Real) and math.isfinite(weight) for weight in weights)
            if len(weights) != 3 or not is_sound or not any(weights):
                raise MedGPUError(f"The start of {name} must be three weights, such as (1, 0, 0), not {value!r}.")
            start[name] = [float(weight) for weight in weights]
        self._layout.starts.append(start)

    def rank(self, *groups: Sequence[str]) -> None:
        """Name interchangeable compartments, such as ``("f1", "direction"), ("f2", "direction2")``.

        In each voxel they are sorted so that the groups' first members fall.
        """
        layout = self._layout
        for name in (names := [name for group in groups for name in group]):
            check_choice("A name in rank", name, [*layout.unknown_names[1:], *layout.axis_names])
        shapes = {tuple(name in layout.names for name in group) for group in groups}
        if len(shapes) != 1 or shapes.pop()[:1] != (True,) or len(set(names)) != len(names):
            raise MedGPUError("rank takes groups of different names, of like kinds, that each begin with a parameter.")
        layout.ranked = [list(group) for group in groups]

    def solutions(self, condition: Any, first: str, second: str) -> None:
        """Name the two solutions that a model can have: where an inequality between parameters holds, and where not.

        The map ``p_FIRST`` says whether it holds. From a sampler it is the probability of that, and each parameter
        gets the maps ``NAME_FIRST`` and ``NAME_SECOND``: its posterior mean within each solution.
        """
        if not isinstance(condition, sympy.Lt | sympy.Le | sympy.Gt | sympy.Ge) or self._layout.solutions:
            raise MedGPUError(f"solutions is called once, with one inequality such as da > de, not {condition}.")
        description = f"Whether {condition}, or from a sampler the probability of that"
        self.derive(f"p_{first}", sympy.Piecewise((1, condition), (0, True)), kind="fraction", description=description)
        self._layout.solutions = [str(first), str(second)]

    def _declare(self, name: str, *, is_map: bool = True) -> Symbol:
        """Maps become files, whose names may not differ by capitals alone. Constants, such as Delta and delta, may."""
        if not isinstance(name, str) or not _NAME.fullmatch(name):
            raise MedGPUError(f"{name!r} cannot name a map. Use a letter, and then letters, digits or underscores.")
        if _RESERVED.fullmatch(name.lower()):
            raise MedGPUError(f"The name {name} is kept for what every model has, such as model.s0. Choose another.")
        if name in self._names or (is_map and name.lower() in map(str.lower, self._layout.map_names)):
            raise MedGPUError(f"The name {name} is taken. Choose one that differs by more than capitals.")
        self._names.append(name)
        return symbol_for(name)

    def _add_axes(self, axes: list[Axis]) -> tuple[Symbol, ...]:
        if self._layout.data != "volumes":
            raise MedGPUError(f"A model of {self._layout.data} has no axes. Leave the axis out, or fit the volumes.")
        if self._layout.axes and self._layout.twists != (len(axes) == 2):
            raise MedGPUError("A model has either axes or frames. Make each of them a frame.")
        symbols = []
        for axis in axes:
            symbols.append(self._declare(axis.name))
            self._layout.axes.append(axis)
        self._layout.twists = len(axes) == 2
        return tuple(symbols)

    def _checked(self, expression: Any, what: str, names: list[str]) -> Expr:
        if not isinstance(expression, Expr) or not expression.free_symbols:
            raise MedGPUError(f"{what} must be a SymPy expression of the model's symbols, not {expression!r}.")
        expression = expressions.without_integrals(expression)
        if unknown := sorted(map(str, expression.free_symbols - set(map(symbol_for, names)))):
            names = [name for name in names if name not in SUPPLIED.values()]
            raise MedGPUError(
                f"{what} cannot use {', '.join(unknown)}. Use this model's symbols for {', '.join(names)}."
            )
        if (part := expressions.unsupported_part(expression)) is not None:
            raise MedGPUError(f"{what} holds {part}, which cannot be computed. Use {expressions.SUPPORTED}.")
        return expression

    def _finished(self) -> tuple[Layout, Expr, list[Expr], list[Expr]]:
        """For the package: the layout, the signal, what must not be negative, and the derived maps."""
        layout = self._layout
        if self._signal is None:
            raise MedGPUError(f"The model {layout.name} has no signal. Set it: model.signal = model.s0 * ...")
        used = {str(symbol).partition(".")[0] for symbol in self._signal.free_symbols}
        if idle := [name for name in (*layout.unknown_names, *layout.axis_names) if name not in used]:
            raise MedGPUError(f"The signal of {layout.name} does not use {', '.join(idle)}. Use or remove each.")
        if not layout.axes and not used & {"b", *GRADIENT_NAMES, *layout.per_measurement, *SUPPLIED.values()}:
            raise MedGPUError(f"The signal of {layout.name} is alike in all volumes. Use model.b or per_measurement.")
        for axis in layout.axes:
            maps = [None, *layout.unknown_names, *(item.name for item in layout.derived)]
            check_choice(f"The weight of {axis.name}", axis.weight, maps)
        taken = [name.lower() for name in layout.map_names]
        for name in (f"{name}_{solution}" for name in layout.unknown_names[1:] for solution in layout.solutions):
            if not _NAME.fullmatch(name) or _RESERVED.fullmatch(name.lower()) or name.lower() in taken:
                raise MedGPUError(f"The solutions of {layout.name} cannot have a map {name!r}. Name them otherwise.")
            taken.append(name.lower())
        layout.uses_b = "b" in used
        layout.uses_gradient = bool(layout.axes or used & set(GRADIENT_NAMES))
        layout.uses_encoding = [name for name in ("big_delta", "small_delta", "b_delta") if SUPPLIED[name] in used]
        if layout.data == "volumes":
            return layout, self._signal, self._limits, self._derived
        if layout.uses_gradient:
            raise MedGPUError(f"{layout.name} is fitted to {layout.data}, which have no gradient. Leave that out.")
        return layout, self._signal * symbol_for(SUPPLIED["weight"]), self._limits, self._derived
