"""The choice of the atlas that names a test's clusters, after the test was run."""

from dataclasses import replace
from typing import Any

from napari.components import ViewerModel
from napari.layers import Labels, Layer
from qtpy.QtCore import QObject, QTimer, Signal

from napari_medgpu.core.result import Result
from napari_medgpu.errors import MedGPUError
from napari_medgpu.plugin.forms.atlas_field import AtlasField
from napari_medgpu.plugin.forms.fields import plain_option
from napari_medgpu.plugin.layers.from_layers import from_layer, place_of
from napari_medgpu.plugin.layers.placement import KIND_KEY
from napari_medgpu.plugin.widgets.latest import Latest
from napari_medgpu.regions.spaces import check_same_space
from napari_medgpu.stats.reporting.clusters import named_by
from napari_medgpu.stats.reporting.listings import ATLAS

_OWN = "the result's own"
_TIP = "Names the peaks' regions. One that is open is taken unasked; a published one is downloaded on first use."


class Naming(QObject):
    """Until the user chooses, a result without an atlas takes an open one that lies in its space."""

    named = Signal(object)
    """With the result that has the names."""
    failed = Signal(str)

    def __init__(self, viewer: ViewerModel, parent: Any) -> None:
        super().__init__(parent)
        self._viewer = viewer
        self._first: Result | None = None
        self._last: Result | None = None
        self._used: Any = None
        self._wanted: Any = None
        self._is_picked = False
        self.field = AtlasField()
        self.field.build(plain_option("Atlas", _TIP), viewer)
        self._naming = Latest(self)
        self._naming.answered.connect(self._answer)
        self._naming.failed.connect(self._fail)
        self._following = QTimer(self)  # not while napari is changing its layers
        self._following.setSingleShot(True)
        self._following.timeout.connect(self._follow_layers)
        self.field.widget.native.activated.connect(lambda _: self.choose(self.field.chosen()))
        events = viewer.layers.events
        for event in (events.inserted, events.removed, events.renamed):
            event.connect(self._note_layers)
        self.field.refresh()

    @property
    def busy(self) -> bool:
        return self._naming.busy or self._following.isActive()

    def present(self, result: Result) -> None:
        """The atlas that was chosen for the last result is kept, unless this one has its own."""
        self._naming.forget()
        self._first = result if result.maps else None
        earlier = self._used
        self._used = _OWN if ATLAS in result else None
        title = result.maps[ATLAS].description.removeprefix("The regions of ") if ATLAS in result else None
        self.field.offer_word(_OWN, title and f"{title} (in the result)")
        self.field.set(self._used)
        is_open = not isinstance(earlier, Layer) or earlier in self._viewer.layers
        if self._is_picked and self._used is None and earlier not in (None, _OWN) and is_open:
            self.choose(earlier)
        else:
            self._is_picked = False
            self._follow_layers()

    def choose(self, atlas: Any) -> None:
        """A layer, a file, a name or None."""
        self._is_picked = True
        self._name(atlas)

    def _name(self, atlas: Any) -> None:
        if (result := self._first) is None:
            return
        self.field.set(atlas)
        self._wanted = atlas = self.field.chosen()
        try:
            source = from_layer(atlas) if isinstance(atlas, Layer) else atlas
        except MedGPUError as error:
            self._fail(str(error))
            return

        def name() -> Result:
            if atlas == _OWN:
                return result
            warnings = list(result.warnings)
            named = named_by(result, source, warnings.append, check_space=result.settings.get("check_space", True))
            return replace(named, warnings=tuple(dict.fromkeys(warnings)))

        self._naming.ask(name)

    def _answer(self, result: Result) -> None:
        self._used = self._wanted
        self._last = result
        self.named.emit(result)

    def _fail(self, message: str) -> None:
        self.field.set(self._used)
        self.failed.emit(message.partition(" If they do lie")[0])  # the rest is for scripts

    def _note_layers(self) -> None:
        self._following.start(0)

    def _follow_layers(self) -> None:
        if isinstance(self._used, Layer) and self._used not in self._viewer.layers:
            self.field.offer_word(_OWN, f"{self._used.name} (closed)")
            self._used = _OWN
            self._first = self._last
            self.field.set(_OWN)
        self.field.refresh()
        if self._first is not None and self._used is None and not (self._is_picked or self._naming.busy):
            found = next((layer for layer in reversed(self._viewer.layers) if _names(layer, self._first)), None)
            if found is not None:
                self._name(found)


def _names(layer: Layer, result: Result) -> bool:
    """Whether it is an atlas with names, and is not known to lie in another space."""
    if not isinstance(layer, Labels) or KIND_KEY in layer.metadata or (place := place_of(layer)) is None:
        return False
    try:
        check_same_space(place.blank, next(iter(result.values())), lambda _: None)
    except MedGPUError:
        return False
    return bool(place.scan.known.label_names)
