"""A model's parameters and constants as a table, which gives `fit` its fixed values, bounds, priors and constants."""

import math
from collections.abc import Mapping
from typing import Any

from napari.components import ViewerModel
from napari.layers import Layer
from qtpy.QtWidgets import QGridLayout, QLabel, QVBoxLayout, QWidget

from napari_medgpu.core.options import Option
from napari_medgpu.dmri.models.layout import Layout
from napari_medgpu.plugin.forms.fields import (
    Field,
)
from napari_medgpu.plugin.forms.script import Code, layer_code, worked_out
from napari_medgpu.plugin.layers.from_layers import from_layer
from napari_medgpu.plugin.panels.diffusion.parameter_rows import HEADINGS, Row, SeriesRow
from napari_medgpu.plugin.widgets.report import Report

OPTIONS = ("constants", "fixed", "bounds", "priors")
_STRETCH = (0, 0, 5, 5, 9)


class ParameterTable(QWidget):
    def __init__(self, viewer: ViewerModel) -> None:
        super().__init__()
        self._viewer = viewer
        self.rows: dict[str, Row] = {}
        self.series: dict[str, SeriesRow] = {}
        self._has_priors = False
        self.report = Report()
        self._grid = QGridLayout()
        self._grid.setSpacing(4)
        column = QVBoxLayout(self)
        column.setContentsMargins(0, 0, 0, 0)
        column.addLayout(self._grid)
        column.addWidget(self.report)
        self._headings = [QLabel(text) for text in HEADINGS]
        for place, heading in enumerate(self._headings):
            self._grid.addWidget(heading, 0, place)
        self._arrange()

    def describe(self, layout: Layout | None) -> None:
        """Show a model. What was typed for a name that it also has is kept."""
        items: list[Any] = [] if layout is None else [*layout.parameters[1:], *layout.axes, layout.parameters[0]]
        takes_b = layout is not None and layout.uses_b and not layout.uses_gradient and layout.data == "volumes"
        series = [] if layout is None else [*layout.per_measurement, *(["b"] if takes_b else [])]
        before = self._all_rows()
        self.rows = {item.name: self.rows.get(item.name) or Row(item.name, self._viewer) for item in items}
        self.series = {name: self.series.get(name) or SeriesRow(name, self._viewer) for name in series}
        for row in before:
            if row not in self._all_rows():
                for widget in row.widgets:
                    widget.hide()
                    widget.deleteLater()
        for item in items:
            self.rows[item.name].describe(item)
        self._arrange()

    def show_priors(self, shown: bool) -> None:
        if shown != self._has_priors:
            self._has_priors = shown
            self._arrange()

    def refresh(self) -> None:
        for row in self.rows.values():
            row.refresh()

    def entries(self, option: str) -> dict[str, Any]:
        """One of `OPTIONS`, with layers for maps."""
        rows = self.rows.values()
        if option == "fixed":
            found = {row.name: row.value() for row in rows if not row.is_free and not row.is_constant}
        elif option == "constants":
            found = {row.name: row.value() for row in self._all_rows() if row.is_constant}
        else:
            found = {
                row.name: row.bounds() if option == "bounds" else row.chosen_prior() for row in rows if row.is_free
            }
        return {name: value for name, value in found.items() if value is not None}

    def fill(self, option: str, values: Mapping[str, Any]) -> None:
        for name, value in values.items():
            if option == "constants" and not isinstance(value, Layer | int | float):
                self.series.setdefault(name, SeriesRow(name, self._viewer))
            elif name not in self.rows:
                self.rows[name] = Row(name, self._viewer)
        self._arrange()
        for name, series in self.series.items():
            if option == "constants":
                series.fix(values.get(name))
        for name, row in self.rows.items():
            if option in ("bounds", "priors"):
                (row.bound if option == "bounds" else row.assume)(values.get(name))
            elif name in values or row.is_constant == (option == "constants"):
                row.fix(values.get(name))

    def _all_rows(self) -> list[Row | SeriesRow]:
        return [*self.series.values(), *self.rows.values()]

    def _arrange(self) -> None:
        rows = self._all_rows()
        for line, row in enumerate(rows):
            row.place(self._grid, 1 + 2 * line, self._has_priors)
        for place, (heading, stretch) in enumerate(zip(self._headings, _STRETCH, strict=True)):
            is_shown = self._has_priors or heading is not self._headings[-1]
            heading.setVisible(is_shown and bool(rows))
            self._grid.setColumnStretch(place, stretch * is_shown)


class TableOption(Field):
    """The part of the table that is one argument of `fit`."""

    has_row = False

    def __init__(self, name: str, table: ParameterTable) -> None:
        super().__init__(name)
        self._table = table

    def build(self, option: Option, viewer: ViewerModel) -> None:
        self.option = option

    def set(self, value: Any) -> None:
        self._table.fill(self.name, value or {})

    def entries(self) -> dict[str, Any]:
        return self._table.entries(self.name)

    def exported(self) -> Any:
        return self.entries() or None

    def value(self, scan: Layer | None) -> Any:
        entries = self.entries().items()
        return {name: from_layer(x, like=scan) if isinstance(x, Layer) else x for name, x in entries} or None

    def code(self, scan: Layer | None) -> Code:
        entries = self.entries().items()
        codes = {name: layer_code(x, like=scan) if isinstance(x, Layer) else _literal(x) for name, x in entries}
        if not codes:
            return "None"
        return lambda: "{" + ", ".join(f"{name!r}: {worked_out(code)}" for name, code in codes.items()) + "}"


def _literal(value: Any) -> str:
    if isinstance(value, tuple | list):
        return ("({})" if isinstance(value, tuple) else "[{}]").format(", ".join(map(_literal, value)))
    return f"float('{value}')" if isinstance(value, float) and not math.isfinite(value) else repr(value)
