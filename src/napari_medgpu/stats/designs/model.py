"""A design matrix, with the contrast weights that each of its names stands for."""

import itertools
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cached_property, reduce

import numpy as np

from napari_medgpu.errors import MedGPUError

MEAN = "mean"


@dataclass(frozen=True, eq=False)
class PlainModel:
    """A matrix that is used as it is. A name stands for its column's coefficient."""

    matrix: np.ndarray
    columns: tuple[str, ...]
    has_added_mean: bool = False
    """Whether the last column was added to the user's, whose contrasts may then leave it out."""

    @property
    def names(self) -> Collection[str]:
        return self.columns

    @property
    def choices(self) -> list[str]:
        return list(self.columns)

    def weights(self, parts: Sequence[str]) -> tuple[np.ndarray, bool]:
        """The rows of weights for names that were joined by colons, and whether they make an F test."""
        if len(parts) > 1:
            raise MedGPUError(f"The design has no column {':'.join(parts)}. For an interaction, give a formula.")
        return np.eye(1, len(self.columns), self.columns.index(parts[0])), False


@dataclass(frozen=True, eq=False)
class Variable:
    name: str
    values: np.ndarray
    """A covariate's numbers, or the index of each row's level."""
    levels: tuple[str, ...] = ()
    """Empty for a covariate."""


@dataclass(frozen=True, eq=False)
class Part:
    """A variable as it enters one term."""

    variable: Variable
    every_level: bool
    """A column for each level; otherwise each but the last against the last, so that the effects sum to zero."""

    @cached_property
    def coding(self) -> np.ndarray:
        """A factor's (levels, columns)."""
        identity = np.eye(len(self.variable.levels))
        return identity if self.every_level else identity[:, :-1] - identity[:, -1:]

    @property
    def matrix(self) -> np.ndarray:
        return self.coding[self.variable.values] if self.variable.levels else self.variable.values[:, None]

    @property
    def columns(self) -> list[str]:
        name = self.variable.name
        levels = self.variable.levels
        if self.every_level:
            return [f"{name}[{level}]" for level in levels] or [name]
        return [f"{name}[{level} vs {levels[-1]}]" for level in levels[:-1]] or [name]


class FormulaModel:
    """A matrix made from terms. Names stand for marginal means and slopes, so no contrast depends on the coding.

    A level is the fitted mean there, with the covariates at zero (their mean, once centred) and the levels of other
    factors weighted equally. A covariate is its slope, averaged likewise. A factor is all differences of its levels.
    """

    has_added_mean = False

    def __init__(self, terms: Sequence[Sequence[Part]], rows: int) -> None:
        self._terms = terms
        self.matrix = np.hstack(
            [reduce(_products, (part.matrix for part in term), np.ones((rows, 1))) for term in terms]
        )
        self.columns = tuple(
            ":".join(names) or MEAN for term in terms for names in itertools.product(*(part.columns for part in term))
        )
        variables = sorted({part.variable.name: part.variable for term in terms for part in term}.items())
        self._variables = sorted((variable for _, variable in variables), key=lambda variable: len(variable.levels))
        self._meanings: dict[str, list[tuple[Variable, int | None]]] = {}
        for variable in self._variables:
            self._meanings[variable.name] = [(variable, None)]
        for variable in self._variables:
            for index, level in enumerate(variable.levels):
                self._meanings.setdefault(level, []).append((variable, index))
        self._meanings.setdefault(MEAN, [])
        for variable in self._variables:
            for index, level in enumerate(variable.levels):
                self._meanings[f"{variable.name}[{level}]"] = [(variable, index)]

    @property
    def names(self) -> Collection[str]:
        return self._meanings.keys()

    @property
    def choices(self) -> list[str]:
        """Contrasts to suggest."""
        choices = []
        for variable in self._variables:
            if variable.levels:
                first, second = (self._level_name(variable, level) for level in variable.levels[:2])
                choices += [f"{second} - {first}", f"{variable.name} (an F test)"]
            else:
                choices += [variable.name, f"-{variable.name}"]
        return [
            *choices,
            *(":".join(part.variable.name for part in term) for term in self._terms if len(term) > 1),
            MEAN,
        ]

    def _level_name(self, variable: Variable, level: str) -> str:
        return level if len(self._meanings[level]) == 1 and level[0].isalpha() else f"{variable.name}[{level}]"

    def weights(self, parts: Sequence[str]) -> tuple[np.ndarray, bool]:
        """The rows of weights for names that were joined by colons, and whether they make an F test."""
        picks: dict[Variable, np.ndarray] = {}  # rows of weights over each named variable's levels
        is_f = False
        for name in parts:
            meanings = self._meanings[name]
            if len(meanings) > 1 and meanings[0][1] is not None:
                options = " or ".join(f"{variable.name}[{name}]" for variable, _ in meanings)
                raise MedGPUError(f"{name!r} is a level of several factors. Write {options}.")
            for variable, level in meanings[:1]:
                if variable in picks:
                    raise MedGPUError(f"{':'.join(parts)} has {variable.name} twice. Join different variables by ':'.")
                identity = np.eye(len(variable.levels) or 1)
                if level is None and variable.levels:
                    picks[variable] = identity[:-1] - identity[-1]
                    is_f = True
                else:
                    picks[variable] = identity[[level or 0]]
        rows = [self._row(dict(zip(picks, pick, strict=True))) for pick in itertools.product(*picks.values())]
        return np.array(rows), is_f

    def _row(self, pick: dict[Variable, np.ndarray]) -> np.ndarray:
        slopes = {variable for variable in pick if not variable.levels}
        pieces = []
        for term in self._terms:
            present = {part.variable for part in term}
            piece = np.array([float(slopes == {variable for variable in present if not variable.levels})])
            for part in term:
                if count := len(part.variable.levels):
                    over_levels = (
                        pick[part.variable] @ part.coding if part.variable in pick else part.coding.sum(0) / count
                    )
                    piece = np.kron(piece, over_levels)
            pieces.append(
                piece * np.prod([weights.sum() for variable, weights in pick.items() if variable not in present])
            )
        return np.concatenate(pieces) + 0.0  # no negative zeros


Model = PlainModel | FormulaModel


def _products(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    return (left[:, :, None] * right[:, None, :]).reshape(len(left), -1) + 0.0
