"""Choosing a scan's gradients, and its shells in words."""

from pathlib import Path
from typing import Any

import numpy as np
from magicgui import widgets
from napari.components import ViewerModel
from napari.layers import Layer
from qtpy.QtWidgets import QWidget

from napari_medgpu.core.gradients import HIGHEST_REFERENCE_B, Gradients
from napari_medgpu.core.volume import Volume
from napari_medgpu.dmri import read_gradients
from napari_medgpu.dmri.scan.shells import shells_of
from napari_medgpu.errors import MedGPUError
from napari_medgpu.io.metadata.gradient_files import check_length, gradient_fault
from napari_medgpu.io.names import beside
from napari_medgpu.plugin.forms.fields import Field, file_field
from napari_medgpu.plugin.forms.script import Code
from napari_medgpu.plugin.widgets.controls import column

_WHOLE_TABLES = (".b", ".scheme", ".prtcl")
_MOST_LISTED = 6


class GradientFiles(Field):
    def _make(self, default: Any, viewer: ViewerModel) -> Any:
        tables = "Gradients (*bval* *.b *.scheme *.prtcl *.txt)"
        self._table = file_field(self.label, self.tip, "the scan's own", tables, viewer)
        self._vectors = file_field("Gradient vectors", self.tip, "its .bvec", "Vectors (*bvec* *.txt)", viewer)
        self._rows = self._table.native(), self._vectors.native()
        self._native = column(*self._rows)
        self._rows[1].hide()
        self._table.widget.changed.connect(self._find_vectors)
        self._vectors.widget.changed.connect(lambda _: self.widget.changed.emit(None))
        return widgets.EmptyWidget()

    def native(self) -> QWidget:
        return self._native

    def set(self, value: Any) -> None:
        table, vectors = (*value, None)[:2] if isinstance(value, tuple | list) else (value, None)
        self._table.set(table)
        if vectors is not None:
            self._vectors.set(vectors)

    def find_for(self, scan: Volume) -> None:
        """Start afresh on another scan. If it has no gradients of its own, look for another tool's table beside it."""
        found = None
        if scan.gradients is None and scan.origin is not None and not gradient_fault(scan):
            names = [beside(scan.origin, suffix) for suffix in _WHOLE_TABLES]
            found = next((name for name in names if name.is_file()), None)
        self.set(found)

    def paths(self) -> list[str]:
        return [path for part in (self._table, self._vectors) if (path := part.path())]

    def value(self, scan: Layer | None) -> Any:
        return read_gradients(*paths) if (paths := self.paths()) else None

    def code(self, scan: Layer | None) -> Code:
        return f"mg.dmri.read_gradients({', '.join(map(repr, paths))})" if (paths := self.paths()) else "None"

    def exported(self) -> Any:
        return self.paths() or None

    def chosen(self) -> Any:
        return self.exported()

    def _find_vectors(self) -> None:
        table = Path(self._table.path() or "")
        is_half = bool(table.name) and table.suffix.lower() not in _WHOLE_TABLES
        partner = table.with_name("bvec".join(table.name.rsplit("bval", 1))) if is_half else table
        self._vectors.set(partner if partner != table and _exists(partner) else None)
        self._rows[1].setVisible(is_half)
        self.widget.changed.emit(None)


def _exists(path: Path) -> bool:
    try:
        return path.is_file()
    except OSError:  # such as a name that is too long
        return False


def table_for(scan: Volume, paths: list[str]) -> Gradients:
    """The gradients that a fit would use."""
    table = read_gradients(*paths) if paths else scan.gradients
    if table is None:
        raise MedGPUError(gradient_fault(scan) or f"{scan.name} has no gradients. Choose their files above.")
    check_length(table, scan)
    return table


def count_shells(bvals: np.ndarray) -> int:
    """References make none."""
    return len([shell for shell in shells_of(bvals) if bvals[shell[0]] > HIGHEST_REFERENCE_B])


def shell_b(bvals: np.ndarray) -> str:
    return f"{np.median(bvals):.0f}"


def shells_text(bvals: np.ndarray) -> str:
    shells = [bvals[shell] for shell in shells_of(bvals)]
    weighted = count_shells(bvals)
    count = f"{weighted} shell{'s' * (weighted != 1)}"
    if len(shells) > _MOST_LISTED:
        return f"{count}: {len(bvals)} volumes with b from {bvals.min():.0f} to {bvals.max():.0f}."
    return f"{count}. b = " + ", ".join(f"{shell_b(shell)}\xa0({len(shell)}\xa0vol.)" for shell in shells)
