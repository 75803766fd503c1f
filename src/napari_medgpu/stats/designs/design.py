"""From the tables, files and formulas that a user gives to a `Design`. docs/designs.md describes each form."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from napari_medgpu.errors import MedGPUError
from napari_medgpu.io.tables.cells import is_gap
from napari_medgpu.io.tables.fsl_design import as_matrix, has_fsl_header, read_matrix
from napari_medgpu.io.tables.table import ROW_LABELS, Table, read_table, table_from_frame
from napari_medgpu.io.tables.text import as_path
from napari_medgpu.stats.analysis import Design
from napari_medgpu.stats.designs.contrasts import build_contrasts
from napari_medgpu.stats.designs.formula import columns_in, model_from
from napari_medgpu.stats.designs.model import MEAN, Model, PlainModel
from napari_medgpu.stats.designs.repeats import numbered
from napari_medgpu.stats.designs.subjects import check_paired_by_order, id_column, rows_for, subject_keys
from napari_medgpu.stats.designs.tokens import listed

NO_MEAN = "The design cannot fit the maps' mean. Unless that is known to be zero, add a column of ones."


def build_design(
    names: Sequence[str],
    design: Any,
    contrasts: Any,
    *,
    formula: str | None = None,
    f_tests: Any = None,
    blocks: Any = None,
    subjects: Any = None,
    variance_groups: Any = None,
) -> Design:
    """The model for as many maps as there are `names`: each map's file stem or layer name, or an empty string.

    `blocks`, `subjects` and `variance_groups` label the maps. Without `subjects`, a table's IDs stand in.
    Whether the contrasts can be estimated and the blocks shuffled is left to the test itself.
    """
    warnings: list[str] = []
    source = read_design(design)
    table = rows_for(names, source, warnings) if isinstance(source, Table) else None
    labels: dict[str, Any] = {}
    label_columns = []
    for what, given in {"blocks": blocks, "subjects": subjects, "variance_groups": variance_groups}.items():
        if given is None:
            continue
        if isinstance(source, Table) and table is not None:
            if column := _column_of(source, given):
                given = table.labels(column)
                label_columns += [column] if what != "variance_groups" or not table.is_numeric(column) else []
            elif table.places != source.places:
                warnings.append(
                    f"The {what} were taken in the maps' order, which is not the table's. Naming a column is safer."
                )
        labels[what] = given
    model: Model
    if table is not None:
        model = _as_it_is(table, label_columns) if formula is None else model_from(formula, table, warnings)
    elif formula is not None:
        raise MedGPUError("A formula needs a table with named columns. Give one as the design, or drop the formula.")
    elif isinstance(source, np.ndarray):
        check_paired_by_order(names, len(source), str(design) if _is_file(design) else "The design", warnings)
        model = PlainModel(source, tuple(f"EV{column + 1}" for column in range(source.shape[1])))
    else:
        model = PlainModel(np.ones((len(names), 1)), (MEAN,))
    if not fits_a_constant(model.matrix):
        warnings.append(NO_MEAN)
    labels = {what: _labels(what, given, len(names), table) for what, given in labels.items()}
    if subjects is None and table is not None and (keys := subject_keys(table)) is not None:
        labels["subjects"] = numbered(keys)
    return Design(
        model.matrix,
        model.columns,
        build_contrasts(contrasts, f_tests, model),
        warnings=tuple(warnings),
        variables=_variables(model, table, formula),
        subject_ids=table.columns[ids] if table is not None and (ids := id_column(table)) is not None else (),
        **labels,
    )


def _variables(model: Model, table: Table | None, formula: str | None) -> dict[str, Any]:
    """The columns that are fitted and that vary. A table's others may be private, and are no part of a result."""
    if table is None:
        return {name: column for name, column in zip(model.columns, model.matrix.T, strict=True) if np.ptp(column)}
    fitted = model.columns if formula is None else columns_in(formula, table)
    return {
        name: _numbers_or_labels(table, name)
        for name in table.columns
        if name in fitted and name != id_column(table) and len(set(table.columns[name])) > 1
    }


def _numbers_or_labels(table: Table, column: str) -> Any:
    try:
        return table.numbers(column) if table.is_numeric(column) else table.columns[column]
    except MedGPUError:  # a formula took them as labels
        return table.columns[column]


def fits_a_constant(matrix: np.ndarray, rows: np.ndarray | None = None) -> bool:
    """Whether some sum of the columns is 1 in every row, or in those that `rows` marks and 0 in the others."""
    if rows is None and ((matrix == matrix[0]).all(axis=0) & (matrix[0] != 0)).any():
        return True
    ones = np.ones(len(matrix)) if rows is None else rows.astype(float)
    scaled = matrix / np.maximum(np.abs(matrix).max(axis=0), np.finfo(float).tiny)
    return bool(np.abs(scaled @ np.linalg.lstsq(scaled, ones)[0] - ones).max() < 1e-4)  # files hold about 6 digits


def read_design(design: Any) -> Table | np.ndarray | None:
    """A design in any form as a table with named columns, or a plain matrix."""
    if design is None:
        return None
    if _is_file(design):
        path = as_path(design)
        table = None if has_fsl_header(path) else read_table(path)
        return read_matrix(path).values if table is None else table
    if isinstance(design, Mapping):
        import pandas

        try:
            design = pandas.DataFrame(design)
        except (TypeError, ValueError) as error:
            raise MedGPUError("The design's columns are not lists of one length. Give a value for each map.") from error
    if hasattr(design, "to_frame"):
        design = design.to_frame("EV1" if design.name is None else design.name)
    if hasattr(design, "columns") and hasattr(design, "index"):
        return table_from_frame(design, "the design table")
    matrix = as_matrix(design, "The design")
    return matrix.reshape(len(matrix), -1)


def _is_file(given: object) -> bool:
    return isinstance(given, str | os.PathLike)


def _column_of(table: Table, blocks: Any) -> str | None:
    """The column that `blocks` names, or that it is as a Series. Its labels follow their rows to the maps."""
    if isinstance(blocks, str):
        return blocks if blocks in table.columns else None
    if hasattr(blocks, "to_frame") and (name := str(blocks.name)) in table.columns:
        same = table_from_frame(blocks.to_frame(name), "blocks").columns[name] == table.columns[name]
        return name if same else None
    return None


def _as_it_is(table: Table, label_columns: Sequence[str]) -> PlainModel:
    """The table's columns and, unless they fit one, a mean, about which they are then centred."""
    columns = tuple(name for name in table.columns if name not in (ROW_LABELS, id_column(table), *label_columns))
    if not columns:
        return PlainModel(np.ones((len(table), 1)), (MEAN,))
    for name in columns:
        if not table.is_numeric(name):
            table.check_no_units(name)
            raise MedGPUError(
                f"Column {name!r} of {table.name} holds no numbers, so the table is no design matrix. "
                f"Give a formula of the columns to fit: {listed(columns)}."
            )
    matrix = np.column_stack([table.numbers(name) for name in columns])
    if fits_a_constant(matrix):
        return PlainModel(matrix, columns)
    centred = np.column_stack([matrix - matrix.mean(axis=0), np.ones(len(matrix))])
    return PlainModel(centred, (*columns, f"({MEAN})" if MEAN in columns else MEAN), has_added_mean=True)


def _labels(what: str, given: Any, maps: int, table: Table | None) -> np.ndarray:
    """Labels in the maps' order, as integers from 0."""
    source = str(given) if _is_file(given) else what
    if isinstance(given, str) and not os.path.exists(as_path(given)):  # noqa: PTH110
        choices = "" if table is None else f" Choose from {listed(table.columns)}."
        raise MedGPUError(f"The {what} {given!r} are neither a file nor a column.{choices}")
    labels = read_matrix(as_path(given)).values if _is_file(given) else np.asarray(given, dtype=object)
    if labels.ndim == 0 or labels.size != max(labels.shape):
        raise MedGPUError(f"{source} must have one label for each map. Nested {what} are not supported.")
    if labels.size != maps:
        raise MedGPUError(f"{source} has {labels.size} labels, but there are {maps} maps. Give one for each.")
    for row, label in enumerate(labels.ravel().tolist(), 1):
        if not np.isscalar(label) or is_gap(str(label)):
            raise MedGPUError(f"{source} has no label for map {row}, but {label!r}. Give a number or a word.")
    return numbered(labels.ravel().tolist())
