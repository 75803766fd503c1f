"""From a table and a formula such as "group * time + age" to a model."""

import math
import re
from itertools import accumulate
from unicodedata import normalize

import numpy as np

from napari_medgpu.errors import MedGPUError
from napari_medgpu.io.tables.table import Table
from napari_medgpu.stats.designs.model import FormulaModel, Part, Variable
from napari_medgpu.stats.designs.subjects import id_column
from napari_medgpu.stats.designs.tokens import tokenise

_SIGNS = ("C(", "+", "-", "*", ":", "(", ")")
_MOST_COLUMNS = 5000
_DEEPEST = 50  # brackets
_MOST_CODES = 6  # so few whole numbers in a row may be the codes of groups


def model_from(formula: str, table: Table, warnings: list[str]) -> FormulaModel:
    terms, forced = _terms(formula, table)
    labelled = forced | {id_column(table)}
    used = dict.fromkeys(name for term in terms for name in term)
    factors = {name for name in used if name in labelled or not table.is_numeric(name)}
    for name in used:
        if name in factors - labelled:
            table.check_no_units(name, f" If they stand for groups, write C({name}).")
    # With no mean in the model, centring would change what it can fit.
    centre = any(factors.issuperset(term) for term in terms)
    variables = {
        name: _factor(table, name, warnings) if name in factors else _covariate(table, name, centre, warnings)
        for name in used
    }
    # As in FSL's designs, the first factor has a column for each level, in place of a column of ones.
    first = next((term for term in terms if len(term) == 1 and term[0] in factors), None)
    fitted = {frozenset(term) for term in terms} | ({frozenset[str]()} if first else set())
    coded = [
        [Part(variables[name], term == first or frozenset(term) - {name} not in fitted) for name in term]
        for term in terms
        if term or first is None
    ]
    if sum(math.prod(_width(part) for part in term) for term in coded) > _MOST_COLUMNS:
        raise _too_large(formula)
    return FormulaModel(coded, len(table))


def columns_in(formula: str, table: Table) -> set[str]:
    return {name for term in _terms(formula, table)[0] for name in term}


def _width(part: Part) -> int:
    levels = len(part.variable.levels)
    return max(1, levels if part.every_level else levels - 1)


def _too_large(formula: str) -> MedGPUError:
    return MedGPUError(
        f"The formula {formula[:80]!r} expands to over {_MOST_COLUMNS:,} columns. "
        "Join columns by +, and keep * and : for the interactions that you need."
    )


def _count_terms(text: str) -> int:
    """An upper bound on the terms of a formula of stand-ins, without expanding it: each `*` doubles them.

    The innermost brackets are replaced by their count until none are left.
    """

    def count(flat: str) -> int:
        total = 0
        for summand in re.split(r"[-+]", flat):
            crossed = [math.prod(map(int, re.findall(r"\d+", part))) for part in summand.split("*") if part.strip()]
            total += math.prod(terms + 1 for terms in crossed) - 1
        return min(total, _MOST_COLUMNS + 1)

    counts = re.sub(r"v?\d+", "1", text)
    for _ in range(_DEEPEST):
        counts = re.sub(r"\(([^()]*)\)", lambda inner: str(count(inner[1])), counts)
    return count(counts)


def _terms(formula: str, table: Table) -> tuple[list[tuple[str, ...]], set[str]]:
    """The columns in each term (none for the mean), and those that were written as C(column)."""
    from formulaic import Formula
    from formulaic.errors import FormulaicError

    if not isinstance(formula, str):
        raise MedGPUError(f"formula must be text such as 'group + age', not {type(formula).__name__}.")
    what = f"The formula {formula!r}"
    # formulaic is shown only stand-ins, signs, 0 and 1, and only expands them into terms.
    stand_ins = {name: f"v{index}" for index, name in enumerate(table.columns)}
    columns = {stand_in: name for name, stand_in in stand_ins.items()}
    tokens = tokenise(formula.strip().removeprefix("~"), stand_ins, _SIGNS, what)
    text = " ".join(stand_ins[token.text] if token.kind == "name" else token.text for token in tokens)
    forced = {columns[stand_in] for stand_in in re.findall(r"C\( (v\d+) \)", text)}
    text = re.sub(r"C\( (v\d+) \)", r"\1", text)
    if re.search(r"\* \*|\b(v\d+) [*:] \1\b", text):
        raise MedGPUError(f"{what} has a power. Add a column that holds it to the table.")
    unreadable = MedGPUError(f"{what} cannot be read. Join columns by +, * or :, as in 'C(site) + group * age'.")
    if any(token.kind == "number" and token.text not in ("0", "1") for token in tokens) or re.search(
        r"C\(|[\d)] [v\d(]|\b[01] [*:]|[*:] [-+01]|\( \)", text
    ):
        raise unreadable
    if max(accumulate((sign == "(") - (sign == ")") for sign in text)) > _DEEPEST or text.count("(") != text.count(")"):
        raise unreadable
    if _count_terms(text) > _MOST_COLUMNS:
        raise _too_large(formula)
    try:
        parsed = Formula(text)
    except (FormulaicError, RecursionError):
        raise unreadable from None
    terms = [tuple(columns[factor.expr] for factor in term.factors if factor.expr != "1") for term in parsed]
    if not terms:
        raise MedGPUError(f"{what} leaves nothing to fit. Add a column, or write 1 for the mean alone.")
    return terms, forced


def _factor(table: Table, name: str, warnings: list[str]) -> Variable:
    levels, indices, counts = np.unique(table.labels(name), return_inverse=True, return_counts=True)
    spelt: dict[str, str] = {}
    for level in levels.tolist():
        if (other := spelt.setdefault(normalize("NFKC", level).casefold().rstrip("."), level)) != level:
            raise MedGPUError(f"Column {name!r} of {table.name} has both {other!r} and {level!r}. Spell them alike.")
    if len(levels) == 1:
        raise MedGPUError(f"Column {name!r} of {table.name} is {levels[0]} for every map. Leave it out of the formula.")
    if counts.min() == 1 and name != id_column(table):
        warnings.append(f"Only one map is {levels[counts.argmin()]} in column {name!r}. Check its spelling.")
    return Variable(name, indices, tuple(levels.tolist()))


def _covariate(table: Table, name: str, centre: bool, warnings: list[str]) -> Variable:
    values = table.numbers(name)
    distinct = np.unique(values)
    if not centre:
        return Variable(name, values)
    if len(distinct) == 1:
        raise MedGPUError(
            f"Column {name!r} of {table.name} is {values[0]:g} for every map. Leave it out of the formula."
        )
    if (
        2 < len(distinct) <= min(_MOST_CODES, len(values) / 2)
        and distinct[0] in (0, 1)
        and (np.diff(distinct) == 1).all()
    ):
        warnings.append(f"Column {name!r} was fitted as a slope. If its numbers stand for groups, write C({name}).")
    return Variable(name, values - values.mean())
