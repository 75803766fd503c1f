"""The Activity as light panel."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from napari.components import ViewerModel
from napari.layers import Layer
from PIL import Image as Pillow
from qtpy.QtCore import QTimer
from qtpy.QtWidgets import QFileDialog

from napari_medgpu.compute import ProgressCallback
from napari_medgpu.core.volume import Volume
from napari_medgpu.io.atomic import writing
from napari_medgpu.io.inputs import as_mask
from napari_medgpu.io.metadata.spaces import lies_in_mni_space
from napari_medgpu.plugin.forms.layer_fields import Scan
from napari_medgpu.plugin.forms.panel import Panel
from napari_medgpu.plugin.forms.script import call_code
from napari_medgpu.plugin.panels.light.inputs import TEMPLATE, Anatomy, Cut, Pixels, Slide, as_activity, threshold_of
from napari_medgpu.plugin.panels.light.lit_brain import LitBrain
from napari_medgpu.plugin.widgets.controls import button, row
from napari_medgpu.render import light
from napari_medgpu.render.camera import FIRST_VIEW, VIEWS, Camera, directions
from napari_medgpu.render.cast import Look
from napari_medgpu.render.scene import Scene, default_threshold, own_threshold
from napari_medgpu.render.tissue import finite_values

_NOT_MNI = "{} does not seem to be in MNI space, so its light may be misplaced. Open the subject's own T1."


class LightPanel(Panel):
    """Show prepares the anatomy. The sliders then act at once."""

    def __init__(self, viewer: ViewerModel) -> None:
        self.brain: LitBrain | None = None
        self._activity: Volume | None = None
        self._status: tuple[str, list[str]] = "", []
        self._threshold = Slide("threshold")
        self._cut = Cut("cut", -100, 100)
        self._anatomy = Anatomy("anatomy")
        views = [button(name[0].upper(), f"The {name} view.", partial(self._turn_to, name)) for name in VIEWS]
        for view in views:
            view.setMinimumWidth(24)
        sliders = [self._threshold, Slide("glow", most=4), Slide("opacity"), self._cut]
        super().__init__(
            viewer,
            light,
            top=[Scan("activity", as_activity, enough=2), self._anatomy, *sliders, row(*views)],
            own=[Pixels("size")],
            about="A map shines inside the brain: warm where it is positive, and cool where it is negative.",
        )
        for name in ("strip_skull", "mask", "surface"):
            self.fields[name].widget.tooltip += " Press Show to apply it."
        for widget, text, tip in (
            (self.run_button, "Show", "Show the lit brain in the 3D view. Drag there to turn it."),
            (self.save_button, "Save picture…", "Save the whole brain, as it is turned now, as a PNG file."),
        ):
            widget.setText(text)
            widget.setToolTip(tip)
        self.figure_button.hide()
        self.planes_button.hide()
        for name in ("threshold", "peak", "glow", "opacity", "cut"):
            self.fields[name].widget.changed.connect(self._adjust)
        self._cut.axis.currentIndexChanged.connect(self._follow_cut)
        self._scan.widget.native.activated.connect(self._follow_activity)

    def choose(self, **values: Any) -> None:
        if "activity" in values:
            self._scan.set(values.pop("activity"))
            self._follow_activity()
        super().choose(**values)

    def run(self) -> None:
        if self.busy:
            return
        with self._errors_in_place():
            (layer,) = self._scan.layers()
            beneath = self._anatomy.widget.value
            self.choose(activity=layer)  # so that new layers do not take their places
            if isinstance(beneath, Layer):  # but the template gives way to a scan
                self.choose(anatomy=beneath)
            given = self._arguments(beneath if isinstance(beneath, Layer) else None)
            look = self._look()
            anatomy = given["anatomy"]
            activity = given["activity"]
            notes = [*anatomy.notes, *activity.notes]
            if beneath == TEMPLATE and not lies_in_mni_space(activity):
                notes.append(_NOT_MNI.format(activity.name))

            def prepare(progress: ProgressCallback) -> tuple[Scene, float]:
                peak = float(np.abs(finite_values(activity, "activity")).max())
                options = {name: given[name] for name in ("strip_skull", "surface", "device")}
                scene = Scene(anatomy, mask=as_mask(given["mask"], anatomy), **options, progress=progress)
                scene.relight(activity, threshold=given["threshold"], peak=given["peak"], progress=progress)
                camera = Camera.framing(scene.tissue.outline_mm, *directions(FIRST_VIEW), (8, 8))
                scene.picture(camera, look)  # compiles, while that can be seen and cancelled
                return scene, peak

            needs = [item for item in (layer, beneath) if isinstance(item, Layer)]
            self._start(prepare, "Lighting", needs, lambda made: self._show(made[0], made[1], activity, notes))
        if not self.busy:
            self._end()

    def save_picture(self, path: Path) -> None:
        if self.brain is None or self.busy:
            return
        path = path if path.suffix.lower() == ".png" else path.with_name(f"{path.name}.png")
        take = self.brain.photographer(*(self.fields[name].value(None) for name in ("size", "background")))

        def save(progress: ProgressCallback) -> None:
            picture = Pillow.fromarray(take(progress))
            with writing(path) as stage:
                picture.save(stage(path), "PNG")

        self._start(save, "Saving", (), lambda _: self._aside(f"Saved {path}."))

    def _show(self, scene: Scene, peak: float, activity: Volume, notes: list[str]) -> None:
        view = (self.brain and self.brain.view) or FIRST_VIEW
        self._close_brain()
        self._activity = activity
        self.brain = LitBrain(self.viewer, scene, name=f"light ({activity.name})", view=view, parent=self)
        self.brain.failed.connect(self.report.fail)
        self.brain.drawn.connect(self._tell)
        self.brain.closed.connect(self._forget_brain)
        self._status = f"Lit on {scene.description}.{' The skull was removed.' * scene.tissue.stripped}", notes
        self.report.tell(self._status[0], warnings=notes)
        self._threshold.span(0, peak)
        if not self._threshold.widget.value.strip():
            usual = f"{default_threshold(self.fields['peak'].value(None) or peak):.3g}"
            self._threshold.set(own_threshold(activity) or usual)
        self._follow_cut()

    def _tell(self) -> None:
        if self.error is None and self.brain is not None and self.brain.scene is not None and not self.busy:
            self.report.tell(self._status[0], {"voxels that shine": self.brain.scene.shining}, self._status[1])

    def _look(self) -> Look:
        return Look(*(self.fields[name].value(None) for name in ("glow", "opacity", "cut")))

    def _adjust(self) -> None:
        if self.brain is not None and self._activity is not None:
            with self._errors_in_place():
                self.brain.set_look(self._look())
                self.brain.shine(
                    self._activity, **{name: self.fields[name].value(None) for name in ("threshold", "peak")}
                )

    def _follow_cut(self) -> None:
        if self.brain is not None and self.brain.scene is not None and (axis := self._cut.axis.currentIndex()):
            places = self.brain.scene.tissue.outline_mm[:, axis - 1]
            self._cut.span(places.min(), places.max())
        self._adjust()

    def _follow_layers(self) -> None:
        super()._follow_layers()
        self._follow_activity()

    def _follow_activity(self) -> None:
        """A map brings its own threshold along. The light of the last one goes, since its sliders do."""
        if (layer := self._scan.widget.value) is self._anatomy.activity:
            return
        self._anatomy.activity, self._activity = layer, None
        self._anatomy.refresh()
        if layer is not None:
            self._threshold.span(0, max(map(abs, layer.contrast_limits)))
            self._threshold.set(threshold_of(layer))
        if self.brain is not None:
            QTimer.singleShot(0, self.brain.close)  # napari may be in the middle of removing a layer

    def _turn_to(self, view: str, *_: Any) -> None:
        if self.brain is not None:
            self.brain.turn_to(view)

    def _script_writer(self) -> Callable[[], str]:
        beneath = self._anatomy.widget.value
        codes = self._codes(beneath if isinstance(beneath, Layer) else None)
        if self.brain is not None and (view := self.brain.view) is not None:
            codes["view"] = repr((round(view[0], 1), round(view[1], 1)))
        template = "from nilearn.datasets import load_mni152_template\n" if beneath == TEMPLATE else ""

        def write() -> str:
            call = call_code("render.light", codes, positional=2)
            return (
                ("# This reads layers, so run it in napari's console.\n" if "mg.from_layer(" in call else "")
                + f"import napari_medgpu as mg\n{template}from PIL import Image\n\npicture = {call}\n"
                + '# Image.fromarray(picture).save("light.png")\n'
            )

        return write

    def _ask_and_save(self) -> None:
        if name := QFileDialog.getSaveFileName(self, "Save the picture", "light.png", "PNG (*.png)")[0]:
            self.save_picture(Path(name))

    def _show_state(self) -> None:
        super()._show_state()
        self.save_button.setEnabled(self.brain is not None and not self.busy)

    def _close_brain(self) -> None:
        if self.brain is not None:
            self.brain.close()

    def _forget_brain(self) -> None:
        if self.brain is not None:
            self.brain.deleteLater()
        self.brain = self._activity = None
        self.report.tell("")
        self._show_state()

    def _leave(self) -> None:
        super()._leave()
        if getattr(self, "brain", None):
            self._close_brain()
