"""A lit brain in the viewer that follows the camera, drawn in a worker thread."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from napari.components import ViewerModel
from napari.layers import Surface
from qtpy.QtCore import QObject, QTimer, Signal
from qtpy.QtGui import QGuiApplication

from napari_medgpu.compute import ProgressCallback
from napari_medgpu.core.volume import Volume
from napari_medgpu.plugin.layers.from_layers import unwrapped
from napari_medgpu.plugin.panels.light.screen import Frame, Screen
from napari_medgpu.plugin.widgets.latest import Latest
from napari_medgpu.render.camera import FIRST_VIEW, Camera, View, angles_of, directions
from napari_medgpu.render.cast import Look
from napari_medgpu.render.scene import Scene

_MOVING_SECONDS, _RESTING_SECONDS = 0.05, 1.5  # for a frame
_FEWEST_RAYS = 140**2
_REST_MS = 120
_GPU_PATIENCE = 0.02  # seconds for which the window may wait for a frame, which is sooner than it would poll


class _Outdated(BaseException):
    """Ends a fine frame that nobody wants any more."""


@dataclass
class _Requests:
    """The state shared with the worker. It holds no Qt object, since those must not be destroyed in another thread."""

    number: int = 0
    """Counts the changes."""
    seconds_per_ray: float = 1e-6


class LitBrain(QObject):
    """Adds its layer and turns to the 3D view once the anatomy is ready. Call it only from the window's thread.

    Nothing here waits: frames are coarse while changes come quickly, and fine at rest.

    Parameters
    ----------
    anatomy
        A 3D T1-weighted scan, or a scene that has been made of one.
    """

    drawn = Signal()
    failed = Signal(str)
    closed = Signal()
    """By `close`, or because the user has deleted the layer."""

    def __init__(
        self,
        viewer: ViewerModel,
        anatomy: Volume | Scene,
        *,
        name: str = "light",
        view: View = FIRST_VIEW,
        device: str = "auto",
        parent: Any = None,
    ) -> None:
        super().__init__(parent)
        self.scene: Scene | None = None
        self.is_closed = False
        self._viewer = unwrapped(viewer)
        self._name = name
        self._first_view = view
        self._screen: Screen | None = None
        self._look = Look()
        self._requests = _Requests()
        self._light: dict[str, Any] | None = None
        self._asked = -1
        self._is_fine = False
        self._is_hurried = True
        self._worker = Latest(self)
        self._worker.answered.connect(self._take)
        self._worker.failed.connect(self._fail)
        self._rest = QTimer(self)
        self._rest.setSingleShot(True)
        self._rest.timeout.connect(self._refine)
        self._soon = QTimer(self)
        self._soon.setSingleShot(True)
        self._soon.timeout.connect(self._go_on)
        if isinstance(anatomy, Scene):
            self._take(anatomy)
        else:
            self._worker.ask(partial(Scene, anatomy, device=device))

    @property
    def layer(self) -> Surface | None:
        return None if self._screen is None else self._screen.layer

    @property
    def busy(self) -> bool:
        return self._worker.busy or self._rest.isActive() or self._soon.isActive()

    @property
    def view(self) -> tuple[float, float] | None:
        """The camera's azimuth and elevation, while the brain is shown."""
        return angles_of(*self._screen.directions()) if self._screen and self._screen.is_shown else None

    def shine(self, activity: Volume, *, threshold: float | None = None, peak: float | None = None) -> None:
        """Swap in a 3D map, on any grid. Its array must not change afterwards. Of several calls, the last counts."""
        self._light = {"activity": activity, "threshold": threshold, "peak": peak}
        self._change()

    def set_look(self, look: Look) -> None:
        if look != self._look:
            self._look = look
            self._change()

    def turn_to(self, view: View) -> None:
        if self._screen is not None and self.scene is not None:
            self._screen.layer.visible = True
            self._viewer.dims.ndisplay = 3
            self._screen.look(*directions(view), self.scene.tissue.outline_mm)

    def photographer(self, size: int, background: str | None) -> Callable[[ProgressCallback], Any]:
        """Work, for any thread, that pictures the whole brain as it is turned and lit now."""
        assert self.scene is not None and self._screen is not None
        facing = self._screen.directions() if self._screen.is_shown else directions(self._first_view)
        camera = Camera.framing(self.scene.tissue.outline_mm, *facing, (size, size))
        scene = self.scene
        look = self._look
        light = self._light

        def work(progress: ProgressCallback) -> Any:
            with scene.lock:
                _relight(scene, light)
                return scene.picture(camera, look, background=background, samples=2, progress=progress)

        return work

    def close(self) -> None:
        """Remove the layer, put the viewer back as it was, and free the device's memory."""
        if self.is_closed:
            return
        self.is_closed = True
        self._requests.number += 1
        for stop in (self._worker.forget, self._rest.stop, self._soon.stop):
            stop()
        if self._screen is not None:
            for event, action in self._connections(self._screen):
                event.disconnect(action)
            self._screen.close()
        self._screen = self.scene = self._light = None
        self.closed.emit()

    def _connections(self, screen: Screen) -> list[tuple[Any, Callable[[], None]]]:
        viewer = self._viewer
        camera = self._viewer.scene.camera.events
        moves = camera.angles, camera.zoom, camera.center, camera.orientation, viewer.canvas.events.size
        displays = viewer.dims.events.ndisplay, viewer.dims.events.order, screen.layer.events.visible
        return [
            *((event, self._follow_camera) for event in moves),
            *((event, self._follow_display) for event in displays),
            (viewer.layers.events.removed, self._follow_layers),
        ]

    def _follow_camera(self) -> None:
        if self._screen is not None and self._screen.is_shown:
            self._screen.face_camera()
            self._is_hurried = True
            self._change()

    def _follow_display(self) -> None:
        if self._screen is not None:
            self._screen.follow_display()
            self._follow_camera()

    def _follow_layers(self) -> None:
        if self.layer not in self._viewer.layers:
            self._change()  # napari is still in the middle of removing it

    def _change(self) -> None:
        if not self.is_closed:
            self._requests.number += 1
            self._rest.stop()
            self._soon.start(0)

    def _go_on(self) -> None:
        if self._screen is not None and self._screen.layer not in self._viewer.layers:
            self.close()
        elif self._asked != self._requests.number:
            self._draw(fine=not self._is_hurried)
        elif not self._is_fine and not self._worker.busy:
            self._rest.start(_REST_MS)

    def _refine(self) -> None:
        self._draw(fine=True)

    def _draw(self, *, fine: bool) -> None:
        if self.scene is None or self._screen is None or self._worker.busy or not self._screen.is_shown:
            return
        self._screen.straighten()
        self._asked = self._requests.number
        self._is_fine = fine
        self._is_hurried = True
        display = QGuiApplication.primaryScreen()
        camera = self._screen.camera(1.0 if display is None else display.devicePixelRatio())
        work = partial(
            _frame, self.scene, self._light, camera, self._look, self._requests, self._asked if fine else None
        )
        self._worker.ask(work, patience=_GPU_PATIENCE if self.scene.is_gpu else 0)

    def _take(self, answer: Scene | Frame | None) -> None:
        if isinstance(answer, Scene):
            self.scene = answer
            tissue = answer.tissue
            self._screen = Screen(self._viewer, self._name, tissue.box_mm, in_mm=answer.anatomy.placed)
            self._screen.look(*directions(self._first_view), tissue.outline_mm)
            for event, action in self._connections(self._screen):
                event.connect(action)
        elif answer is not None and self._screen is not None:
            self._screen.show(answer)
            self._is_hurried = not self._is_fine or self._asked != self._requests.number
            self.drawn.emit()
        if not self.is_closed:
            self._soon.start(0)

    def _fail(self, message: str) -> None:
        self._is_fine = True  # it is not tried again until something changes
        self._soon.start(0)
        self.failed.emit(message)


def _relight(scene: Scene, light: dict[str, Any] | None) -> None:
    if light is not None and scene.lit_by != (light["activity"], light["threshold"], light["peak"]):
        scene.relight(**light)


def _frame(
    scene: Scene, light: dict[str, Any] | None, camera: Camera, look: Look, requests: _Requests, fine_for: int | None
) -> Frame | None:
    """Render as many rays as time allows. A fine frame is dropped once a request later than `fine_for` comes."""

    def check(done: int, total: int) -> None:
        if fine_for is not None and fine_for != requests.number:
            raise _Outdated

    pixels = math.prod(camera.shape)
    samples = 1
    coarseness = 1
    if fine_for is None:
        coarseness = math.ceil(math.sqrt(pixels / max(_MOVING_SECONDS / requests.seconds_per_ray, _FEWEST_RAYS)))
        rows, columns = (math.ceil(side / coarseness) for side in camera.shape)
        camera = replace(camera, pixel_mm=camera.pixel_mm * coarseness, shape=(rows, columns))
    elif 4 * pixels * requests.seconds_per_ray < _RESTING_SECONDS:
        samples = 2
    with scene.lock:
        _relight(scene, light)
        start = time.perf_counter()
        try:
            picture = scene.picture(camera, look, samples=samples, progress=check)
        except _Outdated:
            return None
    if (rays := math.prod(camera.shape) * samples**2) > _FEWEST_RAYS / 4:
        requests.seconds_per_ray = (time.perf_counter() - start) / rays
    return Frame.of(camera, picture, min(coarseness, 3))
