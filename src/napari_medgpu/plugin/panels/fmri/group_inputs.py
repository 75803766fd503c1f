"""The inputs that only the group test has: maps or a table of regions, and a formula with the table's columns."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from napari.layers import Image, Layer
from qtpy.QtWidgets import QFileDialog, QMenu, QWidget

from napari_medgpu.core.result import Result
from napari_medgpu.errors import MedGPUError
from napari_medgpu.io.tables.table import Table
from napari_medgpu.plugin.forms.fields import IMAGE_FILES, Text
from napari_medgpu.plugin.forms.layer_fields import offer
from napari_medgpu.plugin.forms.maps_field import Maps, in_order
from napari_medgpu.plugin.forms.script import Code, call_code
from napari_medgpu.plugin.widgets.controls import button, row
from napari_medgpu.stats.designs.design import read_design
from napari_medgpu.stats.designs.subjects import id_column
from napari_medgpu.stats.group.region_sources import table_file
from napari_medgpu.stats.group.region_tables import region_table

_TABLES = "*.tsv *.csv *.xlsx *.xls *.ods"


@dataclass(frozen=True, eq=False)
class Measured:
    """What the Regions panel found."""

    result: Result
    codes: Mapping[str, Code] | Path
    """How a script gets it: the arguments that measured it, or its folder."""


class MapsOrTable(Maps):
    _measured: Measured | None = None

    @property
    def is_table(self) -> bool:
        """Whether a table of regions is chosen in place of maps."""
        try:
            return isinstance(self.widget.value, Measured) or any(map(table_file, self.files()[:1]))
        except MedGPUError:  # a folder with several tables; Run says so
            return True

    def set(self, value: Any) -> None:
        """As for any maps, or a table's file, or what was `Measured`."""
        if isinstance(value, Measured):
            self._measured = value
        super().set([value] if isinstance(value, str | Path) else value)

    def refresh(self) -> None:
        if isinstance(self.widget.value, Measured):
            self._offer(self.widget.value)
        else:
            super().refresh()

    def layers(self) -> list[Image]:
        return [] if isinstance(self.widget.value, Measured) else super().layers()

    def names(self, measure: str = "mean") -> Callable[[], list[str]]:
        if not self.is_table:
            return super().names()
        given = self.value(None)

        def read() -> list[str]:
            table = region_table(given, measure)
            assert table is not None
            return list(table.group.names)

        return read

    def value(self, scan: Layer | None) -> Any:
        return chosen.result if isinstance(chosen := self.widget.value, Measured) else super().value(scan)

    def code(self, scan: Layer | None) -> Code:
        if not isinstance(chosen := self.widget.value, Measured):
            return super().code(scan)
        if isinstance(codes := chosen.codes, Path):
            return repr(str(codes))
        return lambda: call_code("regions.measure", codes, positional=2).replace("\n", "\n    ")

    def _offer(self, chosen: Any) -> None:
        choices = self._choices()
        if self._measured is not None:
            choices.insert(0, (f"regions of {self._measured.result.source}", self._measured))
        offer(self.widget, choices, chosen)

    def _ask(self) -> None:
        kinds = f"Maps, or a table of regions {IMAGE_FILES.partition(' ')[2][:-1]} {_TABLES})"
        if names := QFileDialog.getOpenFileNames(self.widget.native, "Choose the maps", "", kinds)[0]:
            self.set(in_order(names))


class Formula(Text):
    """`design` gives the file of the table whose columns are offered."""

    def __init__(self, name: str, design: Callable[[], Any]) -> None:
        super().__init__(name)
        self._design = design

    def native(self) -> QWidget:
        self.picker = button("+", "Add one of the table's columns.", self._pick)
        self.picker.setFixedWidth(28)
        return row(self.widget.native, self.picker)

    def menu(self) -> QMenu:
        """An action for each column that can be fitted, or else one that says why there is none."""
        menu = QMenu(self.picker)
        try:
            table = read_design(self._design())
            reason = "First choose a table with named columns."
        except MedGPUError as error:
            table = None
            reason = str(error)
        if not isinstance(table, Table):
            menu.addAction(reason.replace("&", "&&")).setEnabled(False)  # type: ignore[union-attr]
            return menu
        for name in table.columns:
            if name and name != id_column(table):
                menu.addAction(name.replace("&", "&&"), lambda name=name: self.add(name))
        return menu

    def add(self, column: str) -> None:
        term = column if column.isidentifier() or "`" in column else f"`{column}`"
        text = self.widget.value.rstrip()
        if term not in map(str.strip, text.split("+")):
            self.set(f"{text} {term}".strip() if re.search(r"(^|[-+*:(])$", text) else f"{text} + {term}")

    def _pick(self) -> None:
        menu = self.menu()
        menu.aboutToHide.connect(menu.deleteLater)
        menu.popup(self.picker.mapToGlobal(self.picker.rect().bottomLeft()))
