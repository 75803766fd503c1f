"""The field for an atlas: an open layer, a file, or a name."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from napari.components import ViewerModel
from napari.layers import Image, Labels, Layer
from qtpy.QtWidgets import QFileDialog

from napari_medgpu.plugin.forms.layer_fields import Mask, offer
from napari_medgpu.plugin.layers.placement import KIND_KEY
from napari_medgpu.regions.fetching import FETCHERS

_FROM_FILE = object()


class AtlasField(Mask):
    """`widget.changed` comes once a choice is complete."""

    def _make(self, default: Any, viewer: ViewerModel) -> Any:
        box = super()._make(default, viewer)
        self._before: Any = None
        self._others: dict[Any, str] = {}
        """The titles of files and the like that have been chosen."""
        self._asking: dict[object, tuple[str, Callable[[], Any]]] = {_FROM_FILE: ("From a file…", self._ask_for_file)}
        box.native.activated.connect(self._activated)
        return box

    def set(self, value: Any) -> None:
        """A layer, a file, a name or None."""
        if isinstance(value, str | Path) and value not in (*FETCHERS, *self._words):
            value = str(Path(value).absolute())
            self._others[value] = Path(value).name
        self._offer(value)
        self.widget.changed.emit(value)

    def offer_word(self, word: str, title: str | None) -> None:
        """Offer a further choice under this title, or with None take it away."""
        self._words.pop(word, None)
        if title is not None:
            self._words[word] = title

    def refresh(self) -> None:
        self._offer(self.chosen())

    def chosen(self) -> Any:
        return self._before if self.widget.value in self._asking else self.widget.value

    def _offer(self, chosen: Any) -> None:
        layers = [layer for layer in self._layers if isinstance(layer, Labels)]
        layers += [layer for layer in self._layers if _may_hold_labels(layer)]
        choices = [
            *((title, word) for word, title in self._words.items()),
            *((layer.name, layer) for layer in layers),
            *((title, value) for value, title in self._others.items()),
            *((title, key) for key, (title, _) in self._asking.items()),
            *((name, name) for name in FETCHERS),
        ]
        self._before = chosen if any(value == chosen for _, value in choices) else None
        with self.widget.changed.blocked():
            offer(self.widget, choices, self._before)

    def _activated(self) -> None:
        if (value := self.widget.value) in self._asking:
            value = self._asking[value][1]() or self._before
        self.set(value)

    def _ask_for_file(self) -> str:
        return QFileDialog.getOpenFileName(self.widget.native, "An image of labels, or FSL's XML file")[0]


def _may_hold_labels(layer: Layer) -> bool:
    """Labels that are stored as real numbers open as an image."""
    return isinstance(layer, Image) and not layer.rgb and layer.ndim == 3 and KIND_KEY not in layer.metadata
