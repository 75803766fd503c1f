"""Fields as the rows of a form."""

from collections.abc import Sequence

from qtpy.QtWidgets import (
    QFormLayout,
    QLabel,
    QWidget,
)

from napari_medgpu.plugin.forms.fields import Field


def form(fields: Sequence[Field | QWidget]) -> QWidget:
    """A row for each field: its label, then its widget. A bare widget gets the whole width."""
    made = QWidget()
    rows = QFormLayout(made)
    rows.setContentsMargins(0, 0, 0, 0)
    rows.setFieldGrowthPolicy(QFormLayout.FieldGrowthPolicy.AllNonFixedFieldsGrow)
    for field in fields:
        if isinstance(field, QWidget):
            rows.addRow(field)
        else:
            label = QLabel(field.label)
            label.setToolTip(field.tip)
            rows.addRow(label, field.native())
            field.place = rows, rows.rowCount() - 1
    return made


def show_row(field: Field, shown: bool) -> None:
    """Show or hide the row that `form` gave a field."""
    if field.place is None:
        return
    rows, number = field.place
    if hasattr(rows, "setRowVisible"):  # from Qt 6.4; before it, a hidden row keeps its spacing
        rows.setRowVisible(number, shown)
        return
    for role in (QFormLayout.ItemRole.LabelRole, QFormLayout.ItemRole.FieldRole):
        rows.itemAt(number, role).widget().setVisible(shown)
