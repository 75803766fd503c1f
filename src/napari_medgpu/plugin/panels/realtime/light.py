"""The growing map as light in the anatomy."""

from napari.components import ViewerModel
from qtpy.QtCore import Signal
from qtpy.QtWidgets import QCheckBox

from napari_medgpu.core.volume import Volume
from napari_medgpu.fmri.realtime.apart import Picture
from napari_medgpu.plugin.layers import anatomy
from napari_medgpu.plugin.layers.from_layers import locate
from napari_medgpu.plugin.layers.placement import METADATA_KEY, Placement
from napari_medgpu.plugin.panels.light.lit_brain import LitBrain

_TEXT = "Show the map as light in the anatomy"
_PEAK = 15.0  # the statistic that shines brightest; it is fixed, so that the light grows with the map


class LiveLight(QCheckBox):
    failed = Signal(str)

    def __init__(self, viewer: ViewerModel) -> None:
        super().__init__(_TEXT)
        self.setToolTip("In the 3D view, within an open T1 scan of this session, or else within the run itself.")
        self.brain: LitBrain | None = None
        self.device = "auto"
        self._viewer = viewer
        self._picture: Picture | None = None
        self.toggled.connect(self._follow)

    def shine(self, picture: Picture) -> None:
        self._picture = picture
        self._follow()

    def forget(self) -> None:
        """The next session may be of another head. The box stays as it is."""
        self._picture = None
        self._put_out()

    def _put_out(self) -> None:
        self.setText(_TEXT)
        brain = self.brain
        self.brain = None
        if brain is not None:
            brain.blockSignals(True)
            brain.close()
            brain.deleteLater()

    def _follow(self) -> None:
        if not self.isChecked():
            self._put_out()
        elif (picture := self._picture) is not None:
            if self.brain is None:
                scan = self._anatomy(picture.scan)
                self.brain = LitBrain(self._viewer, scan, name="live light", device=self.device, parent=self)
                self.brain.closed.connect(self._untick)
                self.brain.failed.connect(self._fail)
                self.brain.drawn.connect(self._show_ready)
                self.setText("Preparing the light…")
            if picture.statistic is not None:
                peak = max(_PEAK, 1.5 * (picture.threshold or 0))
                self.brain.shine(picture.statistic, threshold=picture.threshold, peak=peak)

    def _anatomy(self, scan: Volume) -> Volume:
        """Light is placed by the affines, so an anatomy with another tilt will do too."""
        for place in (Placement.of(scan), *(layer.metadata.get(METADATA_KEY) for layer in self._viewer.layers)):
            if place is not None and (layer := anatomy.open_anatomy(self._viewer, scan, place)) is not None:
                return locate(layer)[0]
        return scan

    def _show_ready(self) -> None:
        self.setText(_TEXT)

    def _untick(self) -> None:
        self.setChecked(False)

    def _fail(self, message: str) -> None:
        self._untick()
        self.failed.emit(message)
