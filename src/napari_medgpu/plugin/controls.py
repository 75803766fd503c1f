"""Small pieces of a panel's layout."""

from collections.abc import Callable, Sequence

from qtpy.QtWidgets import QFormLayout, QLabel, QPushButton, QWidget

from napari_medgpu.plugin.fields import Field


def button(text: str, tip: str, action: Callable[[], None]) -> QPushButton:
    made = QPushButton(text)
    made.setToolTip(tip)
    made.clicked.connect(action)
    return made


def form(fields: Sequence[Field]) -> QWidget:
    """A row for each field: its label, then its widget."""
    made = QWidget()
    rows = QFormLayout(made)
    rows.setContentsMargins(0, 0, 0, 0)
    rows.setFieldGrowthPolicy(QFormLayout.FieldGrowthPolicy.AllNonFixedFieldsGrow)
    for field in fields:
        label = QLabel(field.label)
        label.setToolTip(field.tip)
        rows.addRow(label, field.widget.native)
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
