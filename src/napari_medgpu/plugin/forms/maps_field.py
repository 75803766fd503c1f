"""The maps of a group or the runs of a subject: one 4D layer, several layers, or files."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import nibabel
from napari.components import ViewerModel
from napari.layers import Image, Layer
from qtpy.QtWidgets import QFileDialog, QVBoxLayout, QWidget

from napari_medgpu.errors import MedGPUError
from napari_medgpu.io import load, stem
from napari_medgpu.io.names import format_of, halves
from napari_medgpu.plugin.forms.fields import IMAGE_FILES
from napari_medgpu.plugin.forms.layer_fields import Scan, offer
from napari_medgpu.plugin.forms.script import Code, layer_code, layers_code, list_code
from napari_medgpu.plugin.layers.from_layers import from_layer
from napari_medgpu.plugin.layers.placement import origin_of
from napari_medgpu.plugin.widgets.controls import button, row
from napari_medgpu.stats.designs.subjects import map_names


@dataclass(frozen=True, eq=False)
class _Several:
    """Layers or files. They are fixed when they are chosen, since a run changes which layers are selected."""

    layers: tuple[Image, ...] = ()
    files: tuple[Path, ...] = ()

    @property
    def title(self) -> str:
        names = [layer.name for layer in self.layers] or [path.name for path in self.files]
        if len(names) < 2:
            return names[0] if names else "no image is selected"
        return f"{len(names)} {'files' if self.files else 'layers'}: {names[0]} …"

    @cached_property
    def frames_in_files(self) -> list[tuple[str, Path, int]]:
        return [(stem(path), path, _frames_in(path)) for path in self.files]


class Maps(Scan):
    @property
    def noun(self) -> str:
        return self.label.lower()

    def _make(self, default: Any, viewer: ViewerModel) -> Any:
        self._several: _Several | None = None
        self.selected_button = button("Selected layers", "Use the selected layers, lowest first.", self._take_selected)
        self.files_button = button("Files…", "Use files without opening them, in the order of their names.", self._ask)
        return super()._make(default, viewer)

    def native(self) -> QWidget:
        made = QWidget()
        column = QVBoxLayout(made)
        column.setContentsMargins(0, 0, 0, 0)
        column.setSpacing(3)
        column.addWidget(self.widget.native)
        column.addWidget(row(self.selected_button, self.files_button))
        return made

    def set(self, value: Any) -> None:
        """A layer, or a list of layers or of paths, which keeps its order."""
        if isinstance(value, list | tuple):
            if all(isinstance(item, Layer) for item in value):
                value = self._several = _Several(layers=tuple(value))
            else:
                value = self._several = _Several(files=tuple(Path(item).absolute() for item in value))
        self._offer(value)
        self.widget.changed.emit(value)  # other files take the same place in the list, which Qt sees as no change

    def refresh(self) -> None:
        if self._several is not None and self.widget.value is self._several:
            self._offer(self._several)
        else:
            self._offer(self._best())

    def layers(self) -> list[Image]:
        if self.widget.value is None:
            raise MedGPUError(
                f"No {self.noun} are chosen. Choose files, open some, or try File > Open Sample > MedGPU."
            )
        if not isinstance(chosen := self.widget.value, _Several):
            return [chosen]
        if not (chosen.layers or chosen.files):
            raise MedGPUError(
                f"No image is selected. Select the {self.noun} in the layer list, then press Selected layers."
            )
        if closed := [layer.name for layer in chosen.layers if layer not in self._layers]:
            raise MedGPUError(f"{closed[0]} was closed. Select the {self.noun}, then press Selected layers again.")
        return list(chosen.layers)

    def open_layers(self) -> list[Image]:
        """As `layers`, but none where that has a complaint."""
        try:
            return self.layers()
        except MedGPUError:
            return []

    def files(self) -> list[Path]:
        return list(chosen.files) if isinstance(chosen := self.widget.value, _Several) else []

    def count(self) -> int:
        return len(self.files() or self.open_layers())

    def names(self) -> Callable[[], list[str]]:
        """What gives each map's name, as the test will see it. It may read files, so call it in the background."""
        layers = self.layers()
        chosen = self.widget.value
        images = [
            (layer.name, origin_of(layer), int(layer.level_shapes[0][0]) if layer.ndim == 4 else 1) for layer in layers
        ]
        return lambda: map_names(images or chosen.frames_in_files)

    def value(self, scan: Layer | None) -> Any:
        maps: list[Any] = [from_layer(layer) for layer in self.layers()]
        maps = maps or [str(path) for path in self.widget.value.files]
        return maps if len(maps) > 1 else maps[0]

    def code(self, scan: Layer | None) -> Code:
        if layers := self.layers():
            return layers_code(layers) if len(layers) > 1 else layer_code(layers[0])
        return list_code(repr(str(path)) for path in self.widget.value.files)

    def _offer(self, chosen: Any) -> None:
        offer(self.widget, self._choices(), chosen)

    def _choices(self) -> list[tuple[str, Any]]:
        choices: list[tuple[str, Any]] = [(layer.name, layer) for layer in self._layers if isinstance(layer, Image)]
        return [(self._several.title, self._several), *choices] if self._several else choices

    def _take_selected(self) -> None:
        self.set([layer for layer in self._layers if layer in self._layers.selection and isinstance(layer, Image)])

    def _ask(self) -> None:
        if names := QFileDialog.getOpenFileNames(self.widget.native, f"Choose the {self.noun}", "", IMAGE_FILES)[0]:
            self.set(in_order(names))


def in_order(names: list[str]) -> list[Path]:
    """sub-2 before sub-10, as people number them. Both halves of a pair are one map, or it would count twice."""
    paths = [Path(name) for name in names]
    given = set(paths)
    paths = [path for path in paths if (header := halves(path)[0]) == path or header not in given]
    return sorted(paths, key=lambda path: re.sub(r"\d+", lambda number: number[0].zfill(20), str(path)))


def _frames_in(path: Path) -> int:
    if (kind := format_of(path)) is None or kind.module != "nifti":
        return load(path).n_frames
    try:
        shape = nibabel.load(path).header.get_data_shape()  # type: ignore[attr-defined]
    except Exception:  # `load` reads more files than nibabel does, and says what is wrong with the rest
        return load(path).n_frames
    return shape[3] if len(shape) == 4 else 1 if len(shape) < 4 else load(path).n_frames
