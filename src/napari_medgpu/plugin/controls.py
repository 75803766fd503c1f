"""Small pieces of a panel's layout."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from qtpy.QtWidgets import QComboBox, QFormLayout, QHBoxLayout, QLabel, QPushButton, QWidget

if TYPE_CHECKING:
    from napari_medgpu.plugin.fields import Field


def button(text: str, tip: str, action: Callable[[], None]) -> QPushButton:
    made = QPushButton(text)
    made.setToolTip(tip)
    made.clicked.connect(action)
    return made


def keep_narrow(box: QComboBox) -> QComboBox:
    """A long name must not widen the panel."""
    box.setSizeAdjustPolicy(QComboBox.SizeAdjustPolicy.AdjustToMinimumContentsLengthWithIcon)
    box.setMinimumContentsLength(8)
    return box


def row(*widgets: QWidget) -> QWidget:
    made = QWidget()
    layout = QHBoxLayout(made)
    layout.setContentsMargins(0, 0, 0, 0)
    for widget in widgets:
        layout.addWidget(widget)
    return made


def form(fields: Sequence["Field | QWidget"]) -> QWidget:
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
    return made


def unfolder(folded: QWidget) -> QPushButton:
    """Hide `folded`, and return the button that shows it. Its arrow is text, so that it follows the theme."""
    made = QPushButton("▸ More options")
    made.setCheckable(True)
    made.setStyleSheet("text-align: left; background: transparent; padding-left: 0")
    made.toggled.connect(folded.setVisible)
    made.toggled.connect(lambda shown: made.setText("▾ More options" if shown else "▸ More options"))
    folded.hide()
    return made
