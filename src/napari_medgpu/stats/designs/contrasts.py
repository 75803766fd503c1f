"""Contrasts in each form that a user may give them, as named weights."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from numbers import Real
from typing import Any

import numpy as np

from napari_medgpu.errors import MedGPUError
from napari_medgpu.io.tables.cells import is_number, parse_number
from napari_medgpu.io.tables.fsl_design import as_matrix, read_matrix
from napari_medgpu.io.tables.text import as_path
from napari_medgpu.io.tables.workbooks import WORKBOOK_SUFFIXES
from napari_medgpu.stats.analysis import Contrast
from napari_medgpu.stats.designs.expressions import weights_of
from napari_medgpu.stats.designs.model import Model
from napari_medgpu.stats.designs.tokens import listed

_FILE_SUFFIXES = (".con", ".csv", ".tsv", ".txt", ".mat", ".fts", *WORKBOOK_SUFFIXES)


def build_contrasts(contrasts: Any, f_tests: Any, model: Model) -> tuple[Contrast, ...]:
    """The contrasts in the order given and then the F tests over them, each with a name of its own."""
    if contrasts is None:
        if len(model.columns) - model.has_added_mean > 1:
            choices = listed([repr(choice) for choice in model.choices]).replace(" (an F test)'", "' (an F test)")
            raise MedGPUError(f"The design has {len(model.columns)} columns, so say which contrast to test: {choices}.")
        contrasts = [1.0]
    found = _contrasts(contrasts, model)
    if not found:
        raise MedGPUError("The list of contrasts is empty. Give at least one.")
    if f_tests is not None:
        found += _f_tests(f_tests, [contrast for contrast in found if not contrast.is_f])
    taken: set[str] = set()
    for index, contrast in enumerate(found):
        name = contrast.name
        copy = 1
        while name.casefold() in taken:
            copy += 1
            name = f"{contrast.name} ({copy})"
        taken.add(name.casefold())
        found[index] = replace(contrast, name=name)
    return tuple(found)


def _contrasts(given: Any, model: Model) -> list[Contrast]:
    if isinstance(given, Mapping):
        return [_named(str(name).strip(), item, model) for name, item in given.items()]
    if isinstance(given, os.PathLike):
        return _from_file(given, model)
    if isinstance(given, str):
        return _from_text(given.strip(), model)
    if isinstance(given, list | tuple) and not (given and all(isinstance(item, Real) for item in given)):
        return [contrast for item in given for contrast in _contrasts(item, model)]
    if hasattr(given, "to_frame"):
        given = given.to_frame().T
    if hasattr(given, "columns"):  # pandas says which column each weight is for
        labels = [str(label) for label in given.columns]
        if sorted(labels) == sorted(model.columns):
            given = given.iloc[:, [labels.index(column) for column in model.columns]]
        elif model.has_added_mean and sorted(labels) == sorted(model.columns[:-1]):
            given = given.iloc[:, [labels.index(column) for column in model.columns[:-1]]]
    rows = np.atleast_2d(as_matrix([given] if isinstance(given, Real) else given, "A contrast"))
    return [_from_row(row, "", model, "A contrast") for row in rows]


def _named(name: str, given: Any, model: Model) -> Contrast:
    found = _contrasts(given, model)
    if not name or not found:
        raise MedGPUError(f"The contrast {name!r} needs both a name and weights.")
    is_list = isinstance(given, list | tuple) and not isinstance(given[0], Real)
    is_f = is_list or getattr(given, "ndim", 1) == 2 or len(found) > 1 or found[0].is_f
    return Contrast(name, np.vstack([contrast.weights for contrast in found]), is_f)


def _from_text(text: str, model: Model) -> list[Contrast]:
    """Numbers, an expression, several of those parted by semicolons (one F test), or failing that a file's name."""
    try:
        rows = [text] if text in model.names else [row.strip() for row in text.split(";")]
        found = [_from_line(row, model) for row in rows]
    except MedGPUError:
        if text.lower().endswith(_FILE_SUFFIXES) or os.path.isfile(as_path(text)):  # noqa: PTH113 - never raises
            return _from_file(text, model)
        raise
    if len(found) == 1:
        return found
    return [Contrast("; ".join(row.name for row in found), np.vstack([row.weights for row in found]), is_f=True)]


def _from_line(text: str, model: Model) -> Contrast:
    what = f"The contrast {text!r}"
    inner = text.strip("[]").replace("\N{MINUS SIGN}", "-")
    fields = [field.strip(",") for field in inner.split()] if " " in inner.strip() else inner.strip().split(",")
    if all(map(is_number, fields)):
        return _from_row(as_matrix([parse_number(field, what) for field in fields], what), "", model, what)
    weights, is_f = weights_of(text, model)
    if not weights.any():
        raise MedGPUError(f"{what} is zero in this design, so it tests nothing. Check it against the model's terms.")
    return Contrast(text, weights, is_f)


def _from_file(name: str | os.PathLike[str], model: Model) -> list[Contrast]:
    file = read_matrix(as_path(name), columns=len(model.columns))
    return [
        _from_row(row, row_name, model, f"Contrast {number} in {name}")
        for number, (row, row_name) in enumerate(zip(file.values, file.row_names, strict=True), 1)
    ]


def _from_row(row: np.ndarray, name: str, model: Model, what: str) -> Contrast:
    if model.has_added_mean and len(row) == len(model.columns) - 1:
        row = np.append(row, 0.0)
    if len(row) != len(model.columns):
        raise MedGPUError(
            f"{what} has {len(row)} weights, but the design has {len(model.columns)} columns "
            f"({listed(model.columns)}). Give a weight for each."
        )
    if not row.any():
        raise MedGPUError(f"{what} is all zeros, so it tests nothing. Give some column a weight.")
    return Contrast(name or _written_out(row, model.columns), row[None])


def _written_out(row: np.ndarray, columns: Sequence[str]) -> str:
    text = "".join(
        (" - " if weight < 0 else " + ") + ("" if abs(weight) == 1 else f"{abs(weight):.3g}*") + column
        for weight, column in zip(row.tolist(), columns, strict=True)
        if weight
    )
    return ("-" if text.startswith(" -") else "") + text[3:]


def _f_tests(given: Any, t_contrasts: list[Contrast]) -> list[Contrast]:
    is_file = isinstance(given, str | os.PathLike)
    source = str(given) if is_file else "f_tests"
    rows = read_matrix(as_path(given)).values if is_file else np.atleast_2d(as_matrix(given, source))
    if rows.shape[1] != len(t_contrasts):
        raise MedGPUError(
            f"{source} has {rows.shape[1]} columns, but there are {len(t_contrasts)} t contrasts. Give one for each."
        )
    tests = []
    for number, row in enumerate(rows, 1):
        if not row.any() or not np.isin(row, (0, 1)).all():
            raise MedGPUError(f"Row {number} of {source} must be 1 for the t contrasts to test together, and else 0.")
        tests.append(Contrast(f"F{number}", np.vstack([t_contrasts[i].weights for i in np.flatnonzero(row)]), True))
    return tests
