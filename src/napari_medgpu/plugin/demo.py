"""`medgpu demo`: the samples, run through the real panels."""

import gc
import signal
from collections.abc import Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

from napari_medgpu import compute
from napari_medgpu.errors import MedGPUError, check_choice
from napari_medgpu.io.atomic import writing
from napari_medgpu.plugin.demo_compiling import compiling_ahead
from napari_medgpu.plugin.display import require_display

if TYPE_CHECKING:
    from napari import Viewer

    from napari_medgpu.plugin.forms.panel import Panel

_PLUGIN = "napari-medgpu"
_WINDOW = (1440, 860)
_MAKERS = {
    "heart": "beating_heart",
    "task": "task_run",
    "group": "group_study",
    "diffusion": "diffusion_scan",
    "brain": "brain",
}
"""For each function of `sample_data`, that of `samples`."""


@dataclass(frozen=True)
class _Step:
    """One run of a panel."""

    sample: str | None
    """A function of `sample_data`. With None, the step works on the result of the one before."""
    panel: str
    operator: str
    layers: Mapping[str, str]
    """The layer for each of the panel's inputs."""
    options: Mapping[str, Any]
    tiles: tuple[tuple[str, ...], ...] = ()
    """The layers to see in each tile of the view: one, or one over another."""
    spare_tiles: tuple[tuple[str, ...], ...] = ()
    """Those that there is room for only when this demo runs alone."""

    @property
    def deciding(self) -> dict[str, Any]:
        """The options that decide which loops it needs, and that suit a rehearsal."""
        return {name: value for name, value in self.options.items() if name in ("model", "fourth_axis", "two_sided")}


_DEMOS = {
    "denoise": [
        _Step(
            "heart",
            "Denoise",
            "denoise.adaptive",
            {"image": "heart"},
            {"fourth_axis": "cyclic"},
            (("heart",), ("denoised (heart)",)),
        )
    ],
    "subject": [
        _Step(
            "task",
            "Preprocess fMRI",
            "fmri.preprocess",
            {"bold": "task run"},
            {"tr": 2, "steps": ("slice-timing", "motion")},
            (("task anatomy", "significant t (task run)"),),
        ),
        _Step(
            None,
            "Subject test",
            "fmri.subject_test",
            {"bold": "bold (task run)"},
            {"tr": 2, "confounds": "motion", "two_sided": True, "n_permutations": 100},
        ),
    ],
    "group": [
        _Step(
            "group",
            "Group test",
            "fmri.group_test",
            {"maps": "subjects", "mask": "group mask"},
            {"two_sided": True, "inference": ("tfce",), "n_permutations": 500},
            (("anatomy", "significant t (subjects)"),),
            (("subjects",),),
        )
    ],
    "diffusion": [
        _Step(
            "diffusion",
            "Diffusion fit",
            "dmri.fit",
            {"dwi": "dwi", "mask": "dwi mask"},
            {"model": "noddi", "layers": ("odi",)},
            (("direction (dwi, noddi)",),),
            (("dwi",), ("ndi (dwi, noddi)",), ("odi (dwi, noddi)",)),
        )
    ],
    "cluster": [
        _Step(
            "brain",
            "Cluster",
            "cluster.tissues",
            {"data": "brain", "mask": "brain mask"},
            {"method": "tissues"},
            (("labels (brain, tissues)",),),
            (("brain",),),
        )
    ],
}
DEMOS = tuple(_DEMOS)
"""Those that share one window."""


def run_demo(name: str | None, *, screenshot: Path | None, device: str) -> None:
    """Open napari and run one demo, or all. With `screenshot`, save the window when they are done, and close it."""
    if name is not None:
        check_choice("The demo", name, (*DEMOS, *_ALONE))
    if screenshot is not None and screenshot.suffix.lower() != ".png":
        raise MedGPUError(f"The screenshot {screenshot} will be a PNG file. End its name with .png.")
    compute.choose(device)
    names = DEMOS if name is None else (name,)
    steps = [step for own in names for step in _DEMOS.get(own, [])]
    with ExitStack() as closing:
        with compiling_ahead([(step.operator, step.deciding) for step in steps], device), _without_collecting():
            require_display()
            made = closing.enter_context(_making_samples(steps))

            import napari
            from napari.utils.notifications import notification_manager

            viewer = napari.Viewer(title="MedGPU demo")
            closing.callback(_close, viewer)
            _fit_window(viewer)
            with notification_manager:  # as in napari.run; without it, Qt aborts on any error in a click's handler
                complete = _ALONE[name](viewer, device) if name in _ALONE else perform(viewer, names, device, made)
            if screenshot is not None:
                if not complete:
                    raise MedGPUError("The demo was stopped before its end, so no screenshot was saved.")
                _save_window(viewer, screenshot)
        if screenshot is None and _is_open(viewer):
            napari.run()


def perform(viewer: "Viewer", names: tuple[str, ...], device: str, made: dict[str, Future[Any]] | None = None) -> bool:
    """Run demos in turn, laying out their layers side by side. False if the user stopped one.

    While one step runs, the next one's sample and panel are opened out of sight, and its run joins the queue.
    `made` has the samples that were begun ahead.
    """
    tiles: list[tuple[str, ...]] = []
    running = None
    for step in (step for name in names for step in _DEMOS[name]):
        if step.sample is not None:
            _open_sample(viewer, step.sample, made.pop(step.sample).result() if made else None)
        panel = _open(viewer, step.panel)
        _raise(running or panel)
        if step.sample is None and not _wait_for_tiles(viewer, running, tiles):
            return False
        layers = {key: viewer.layers[layer] for key, layer in step.layers.items()}
        panel.choose(**layers, **step.options, device=device)
        panel.run_button.click()
        tiles += [*(step.spare_tiles if len(names) == 1 else ()), *step.tiles]
        if step.sample is not None and not _wait_for_tiles(viewer, running, tiles):
            if _is_open(viewer):
                panel.cancel()
            return False
        running = panel
        _raise(panel)
    return _wait_for_tiles(viewer, running, tiles)


def _wait_for_tiles(viewer: "Viewer", panel: "Panel | None", tiles: list[tuple[str, ...]]) -> bool:
    """From a result's first layer until all are in their tiles, the canvas keeps its picture."""
    from napari_medgpu.plugin.napari_private import canvas_held_by_new_layers

    with canvas_held_by_new_layers(viewer):
        if is_done := _wait(viewer, panel):
            _arrange(viewer, tiles)
    return is_done


@contextmanager
def _without_collecting() -> Iterator[None]:
    """Opening a window and its layers makes millions of objects and little garbage to look for among them."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()  # these two move them all to the oldest generation, which is seldom searched
        gc.unfreeze()
        gc.enable()


@contextmanager
def _making_samples(steps: list[_Step]) -> Iterator[dict[str, Future[Any]]]:
    """In a thread, while the window opens."""
    from napari_medgpu import samples

    import_module("pandas")  # two threads must not import the same module
    thread = ThreadPoolExecutor(1, "medgpu samples")

    def make(sample: str) -> Any:
        with compute.single_threaded_blas():  # Qt forks to find D-Bus, which hangs if OpenBLAS's threads are at work
            return getattr(samples, _MAKERS[sample])()

    try:
        yield {step.sample: thread.submit(make, step.sample) for step in steps if step.sample}
    finally:
        thread.shutdown(cancel_futures=True)


def _open_sample(viewer: "Viewer", name: str, sample: Any) -> None:
    from napari.layers import Layer

    from napari_medgpu.plugin.contributions import sample_data
    from napari_medgpu.plugin.napari_private import one_scene_update

    with one_scene_update(viewer):
        for new in getattr(sample_data, name)(sample):
            new.settings["visible"] = False
            viewer.add_layer(Layer.create(*new))
    _share_the_slider(viewer)


def _real_time(viewer: "Viewer", device: str) -> bool:
    panel = _open(viewer, "Real-time fMRI")
    panel.load_sample()
    panel.choose(device=device)
    return _run(viewer, panel)


def _light(viewer: "Viewer", device: str) -> bool:
    """The group's t map, in its anatomy."""
    from qtpy.QtCore import QEventLoop, QTimer

    if not perform(viewer, ("group",), device):
        return False
    _arrange(viewer, list(_DEMOS["group"][0].tiles))
    panel = _open(viewer, "Activity as light")
    panel.choose(activity=viewer.layers["significant t (subjects)"], anatomy=viewer.layers["anatomy"], device=device)
    panel.choose(threshold=4, opacity=0.5, glow=1.5)  # the sample's activity lies beneath the surface
    _run(viewer, panel)
    while _is_open(viewer) and panel.brain is not None and panel.brain.busy:
        loop = QEventLoop()
        QTimer.singleShot(50, loop.quit)
        loop.exec()
    return _is_open(viewer) and panel.brain is not None


def _study(viewer: "Viewer", device: str) -> bool:
    """Six subjects, from their raw scans to the group's map."""
    from napari.layers import Layer

    from napari_medgpu.plugin.contributions import sample_data

    raw = [viewer.add_layer(Layer.create(*layer)) for layer in sample_data.study()]
    panel = _open(viewer, "Study")
    panel.choose(device=device)
    if not _run(viewer, panel):
        return False
    for layer in raw:
        layer.visible = False
    return True


def _tracts(viewer: "Viewer", device: str) -> bool:
    """Deconvolve the sample, and leave a seed in a crossing for the user to drag."""
    from napari.layers import Layer
    from qtpy.QtCore import QEventLoop, QTimer

    from napari_medgpu.plugin.contributions import sample_data
    from napari_medgpu.plugin.layers import orientation, space
    from napari_medgpu.samples.tracts import SEED_MM

    anatomy, mask, _ = (viewer.add_layer(Layer.create(*layer)) for layer in sample_data.bundles())
    fods = _open(viewer, "Deconvolve")
    fods.choose(mask=mask, device=device)
    if not _run(viewer, fods):
        return False
    for layer in viewer.layers:
        layer.visible = layer is anatomy
    orientation.show_plane(viewer, "Coronal", neurological=False)
    viewer.reset_view()
    space.move_crosshair(viewer, SEED_MM)
    panel = _open(viewer, "Track fibres")
    panel.choose(device=device)
    panel.seeds.sphere_button.click()
    while _is_open(viewer) and panel.live.busy:
        loop = QEventLoop()
        QTimer.singleShot(50, loop.quit)
        loop.exec()
    return _is_open(viewer) and _wait(viewer, panel)


_ALONE = {"realtime": _real_time, "light": _light, "study": _study, "tracts": _tracts}


def _open(viewer: "Viewer", title: str) -> Any:
    from qtpy.QtCore import Qt
    from qtpy.QtWidgets import QTabWidget

    dock, panel = viewer.window.add_plugin_dock_widget(_PLUGIN, title, tabify=True)
    # Along the side there is room for six titles, but napari's style leaves none between them.
    dock.setWindowTitle(f"  {title}  ")
    dock.parentWidget().setTabPosition(Qt.DockWidgetArea.RightDockWidgetArea, QTabWidget.TabPosition.East)
    dock.raise_()
    return panel


def _raise(panel: Any) -> None:
    panel.parentWidget().raise_()


def _run(viewer: "Viewer", panel: "Panel") -> bool:
    panel.run_button.click()
    return _wait(viewer, panel)


def _wait(viewer: "Viewer", panel: "Panel | None") -> bool:
    """Until the panel is idle. False if its run was cancelled, or the window closed."""
    from qtpy.QtCore import QEventLoop

    if panel is None:
        return True
    if panel.busy:
        loop = QEventLoop()
        panel.finished.connect(loop.quit)
        panel.destroyed.connect(loop.quit)  # the window was closed
        interrupted = 1
        # Qt swallows a KeyboardInterrupt that is raised inside its loop, so Ctrl-C leaves the loop first.
        usual = signal.signal(signal.SIGINT, lambda *_: loop.exit(interrupted))
        try:
            if loop.exec() == interrupted:
                raise KeyboardInterrupt
        finally:
            signal.signal(signal.SIGINT, usual)
    if panel.error is not None:
        raise panel.error
    if panel.result is None or not _is_open(viewer):
        return False
    _share_the_slider(viewer)
    return True


def _arrange(viewer: "Viewer", tiles: list[tuple[str, ...]]) -> None:
    from napari_medgpu.plugin.layers.tiles import arrange

    groups = [[viewer.layers[name] for name in tile if name in viewer.layers] for tile in tiles]
    groups = [group for group in groups if group]
    arrange(viewer, groups)
    middle = groups[-1][-1].extent.world.mean(axis=0)[-3:] if groups else [0] * 3  # every sample's is the same
    viewer.dims.set_point(range(viewer.dims.ndim), [*[0] * (viewer.dims.ndim - 3), *middle])


def _share_the_slider(viewer: "Viewer") -> None:
    """Fit the other series into one heartbeat, or the heart would be gone for most of the slider's length.

    Their steps are then no longer times, which is why the fMRI panels are given the TR.
    """
    if "heart" in viewer.layers:
        beat = viewer.layers["heart"].extent.world[1, 0]
        for layer in viewer.layers:
            if layer.ndim == 4 and layer.extent.world[1, 0] > 2 * beat:
                layer.axis_labels = ("volume", *layer.axis_labels[1:])
                layer.scale = (beat / (len(layer.data) - 1), *layer.scale[1:])


def _fit_window(viewer: "Viewer") -> None:
    from qtpy.QtWidgets import QApplication

    if (screen := QApplication.primaryScreen()) is not None:
        room = screen.availableGeometry()
        viewer.window.resize(min(_WINDOW[0], room.width()), min(_WINDOW[1], room.height()))


def _is_open(viewer: "Viewer") -> bool:
    import napari

    return napari.current_viewer() is viewer


def _close(viewer: "Viewer") -> None:
    if _is_open(viewer):
        gc.freeze()  # napari ends with a collection, which would search all that was imported
        try:
            viewer.close()
        finally:
            gc.unfreeze()


def _save_window(viewer: "Viewer", path: Path) -> None:
    from PIL import Image
    from qtpy.QtCore import QEventLoop, QTimer

    loop = QEventLoop()
    QTimer.singleShot(500, loop.quit)  # lets Qt lay out and draw the last changes
    loop.exec()
    if viewer.dims.ndisplay == 2:
        viewer.reset_view()
    picture = Image.fromarray(viewer.screenshot(canvas_only=False, flash=False)).convert("RGB")
    with writing(path) as stage:
        picture.save(stage(path), "PNG")
