"""Adding an atlas, and giving names to the regions of a Labels layer."""

from dataclasses import replace
from pathlib import Path

from napari.layers import Labels, Layer
from qtpy import QtWidgets

from napari_medgpu import regions
from napari_medgpu.core.volume import Volume
from napari_medgpu.errors import MedGPUError
from napari_medgpu.plugin.layers.from_layers import locate
from napari_medgpu.plugin.layers.placement import KIND_KEY, METADATA_KEY
from napari_medgpu.plugin.layers.to_layers import show
from napari_medgpu.plugin.panels.viewer.scene import Scene
from napari_medgpu.plugin.widgets.controls import button, keep_narrow, row
from napari_medgpu.plugin.widgets.latest import Latest
from napari_medgpu.plugin.widgets.report import Report
from napari_medgpu.regions.fetching import FETCHERS
from napari_medgpu.regions.spaces import check_same_space

_FROM_FILE = "From a file…"
_OPACITY = 0.3


class Atlas(QtWidgets.QWidget):
    def __init__(self, scene: Scene) -> None:
        super().__init__()
        self._scene = scene
        self.choice = keep_narrow(QtWidgets.QComboBox())
        self.choice.setPlaceholderText("Add an atlas…")
        self.choice.setToolTip("Its region at the crosshair is named. A published atlas is downloaded on first use.")
        self.choice.addItems([_FROM_FILE, *FETCHERS])
        self.choice.textActivated.connect(self._chosen)
        tip = "Read the names of the selected Labels layer's regions from a table."
        self.names_button = button("Region names…", tip, self._ask_for_names)
        self.report = Report()
        layout = QtWidgets.QVBoxLayout(self)
        layout.setContentsMargins(0, 0, 0, 0)
        layout.addWidget(row(self.choice, self.names_button))
        layout.addWidget(self.report)
        self.report.hide()
        self._loading = Latest(self)
        self._loading.answered.connect(self._show)
        self._loading.failed.connect(self._fail)

    @property
    def busy(self) -> bool:
        return self._loading.busy

    def refresh(self) -> None:
        self.names_button.setEnabled(self._labels() is not None)

    def cancel(self) -> None:
        self._loading.forget()

    def add(self, source: str | Path) -> None:
        """By its name or its file, in the background."""
        self.report.tell(f"Loading {Path(source).name}…")
        self.report.show()
        self._loading.ask(lambda: regions.atlas(source))

    def name_regions(self, path: str | Path) -> None:
        """Of the selected layer. The names are saved with it."""
        if (layer := self._labels()) is None:
            return
        try:
            volume, place = locate(layer)
            names = regions.atlas(volume, path).known.label_names
        except MedGPUError as error:
            self._fail(str(error))
            return
        named = replace(place, scan=place.scan.knowing(label_names=names))
        layer.metadata = layer.metadata | {METADATA_KEY: named}
        self.report.hide()

    def _labels(self) -> Layer | None:
        layer = self._scene.viewer.layers.selection.active
        return layer if isinstance(layer, Labels) else None

    def _chosen(self, text: str) -> None:
        self.choice.setCurrentIndex(-1)
        if text != _FROM_FILE:
            self.add(text)
        elif path := QtWidgets.QFileDialog.getOpenFileName(self, "An atlas's image, or FSL's XML file")[0]:
            self.add(path)

    def _ask_for_names(self) -> None:
        kinds = "Names (*.tsv *.csv *.txt *.xml *.json *.lut);;All files (*)"
        if path := QtWidgets.QFileDialog.getOpenFileName(self, "The regions' names", "", kinds)[0]:
            self.name_regions(path)

    def _show(self, atlas: Volume) -> None:
        """Faintly, and beneath the statistics."""
        layers = self._scene.viewer.layers
        warnings: list[str] = []
        if (image := self._scene.top_image) is not None:
            try:
                check_same_space(atlas, self._scene.placed[image].blank, warnings.append)
            except MedGPUError as error:
                self._fail(str(error).partition(" If they do lie")[0])  # the rest is for scripts
                return
        (layer,) = show(atlas, self._scene.viewer)
        layer.opacity = _OPACITY
        lowest = layers.index(layer)
        while lowest and (not layers[lowest - 1].visible or _is_statistic(layers[lowest - 1])):
            lowest -= 1
        layers.move(layers.index(layer), lowest)
        self.report.warn(*warnings)

    def _fail(self, message: str) -> None:
        self.report.fail(message)
        self.report.show()


def _is_statistic(layer: Layer) -> bool:
    return layer.metadata.get(KIND_KEY) in ("statistic", "p")
