"""`medgpu demo`: the samples, run through the real panels."""

import signal
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from napari_medgpu import compute
from napari_medgpu.errors import MedGPUError, check_choice
from napari_medgpu.io.atomic import writing
from napari_medgpu.plugin.display import require_display

if TYPE_CHECKING:
    from napari import Viewer

    from napari_medgpu.plugin.forms.panel import Panel

_PLUGIN = "napari-medgpu"
_WINDOW = (1440, 860)


@dataclass(frozen=True)
class _Demo:
    sample: str
    panel: str
    layers: Mapping[str, str]
    """The sample's layer for each of the panel's inputs."""
    options: Mapping[str, Any]
    tiles: tuple[tuple[str, ...], ...]
    """The layers to see in each tile of the view: one, or one over another."""
    spare_tiles: tuple[tuple[str, ...], ...] = ()
    """Those that there is room for only when this demo runs alone."""
    first: tuple[str, Mapping[str, Any]] | None = None
    """A panel that prepares the sample, with its options."""


_DEMOS = {
    "denoise": _Demo(
        "heart", "Denoise", {"image": "heart"}, {"fourth_axis": "cyclic"}, (("heart",), ("denoised (heart)",))
    ),
    "subject": _Demo(
        "task",
        "Subject test",
        {"bold": "bold (task run)"},
        {"tr": 2, "confounds": "motion", "two_sided": True, "n_permutations": 100},
        (("task anatomy", "significant t (bold (task run))"),),
        first=("Preprocess fMRI", {"tr": 2, "steps": ("slice-timing", "motion")}),
    ),
    "group": _Demo(
        "group",
        "Group test",
        {"maps": "subjects", "mask": "group mask"},
        {"two_sided": True, "inference": ("tfce",), "n_permutations": 500},
        (("anatomy", "significant t (subjects)"),),
        (("subjects",),),
    ),
    "diffusion": _Demo(
        "diffusion",
        "Diffusion fit",
        {"dwi": "dwi", "mask": "dwi mask"},
        {"model": "noddi"},
        (("direction (dwi, noddi)",),),
        (("dwi",), ("ndi (dwi, noddi)",), ("odi (dwi, noddi)",)),
    ),
    "cluster": _Demo(
        "brain",
        "Cluster",
        {"data": "brain", "mask": "brain mask"},
        {"method": "tissues"},
        (("labels (brain, tissues)",),),
        (("brain",),),
    ),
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
    require_display()

    import napari
    from napari.utils.notifications import notification_manager

    viewer = napari.Viewer(title="MedGPU demo")
    try:
        _fit_window(viewer)
        with notification_manager:  # as in napari.run; without it, Qt aborts on any error in a click's handler
            names = DEMOS if name is None else (name,)
            complete = _ALONE[name](viewer, device) if name in _ALONE else perform(viewer, names, device)
        if screenshot is not None:
            if not complete:
                raise MedGPUError("The demo was stopped before its end, so no screenshot was saved.")
            _save_window(viewer, screenshot)
        elif _is_open(viewer):
            napari.run()
    finally:
        if _is_open(viewer):
            viewer.close()


def perform(viewer: "Viewer", names: tuple[str, ...], device: str) -> bool:
    """Run demos in turn, laying out their layers side by side. False if the user stopped one."""
    tiles: list[tuple[str, ...]] = []
    for name in names:
        demo = _DEMOS[name]
        viewer.open_sample(_PLUGIN, demo.sample)
        _share_the_slider(viewer)
        own = [*(demo.spare_tiles if len(names) == 1 else ()), *demo.tiles]
        _arrange(viewer, [*tiles, *own])
        if demo.first is not None and not _use(viewer, demo.first[0], {**demo.first[1], "device": device}):
            return False
        layers = {key: viewer.layers[layer] for key, layer in demo.layers.items()}
        if not _use(viewer, demo.panel, {**layers, **demo.options, "device": device}):
            return False
        tiles += own
        _arrange(viewer, tiles)
    return True


def _real_time(viewer: "Viewer", device: str) -> bool:
    panel = _open(viewer, "Real-time fMRI")
    panel.load_sample()
    panel.choose(device=device)
    return _run(panel) and _is_open(viewer)


def _light(viewer: "Viewer", device: str) -> bool:
    """The group's t map, in its anatomy."""
    from qtpy.QtCore import QEventLoop, QTimer

    if not perform(viewer, ("group",), device):
        return False
    _arrange(viewer, list(_DEMOS["group"].tiles))
    panel = _open(viewer, "Activity as light")
    panel.choose(activity=viewer.layers["significant t (subjects)"], anatomy=viewer.layers["anatomy"], device=device)
    panel.choose(threshold=4, opacity=0.5, glow=1.5)  # the sample's activity lies beneath the surface
    _run(panel)
    while _is_open(viewer) and panel.brain is not None and panel.brain.busy:
        loop = QEventLoop()
        QTimer.singleShot(50, loop.quit)
        loop.exec()
    return _is_open(viewer) and panel.brain is not None


_ALONE = {"realtime": _real_time, "light": _light}


def _open(viewer: "Viewer", title: str) -> Any:
    from qtpy.QtCore import Qt
    from qtpy.QtWidgets import QTabWidget

    dock, panel = viewer.window.add_plugin_dock_widget(_PLUGIN, title, tabify=True)
    # Along the side there is room for six titles, but napari's style leaves none between them.
    dock.setWindowTitle(f"  {title}  ")
    dock.parentWidget().setTabPosition(Qt.DockWidgetArea.RightDockWidgetArea, QTabWidget.TabPosition.East)
    dock.raise_()
    return panel


def _use(viewer: "Viewer", title: str, inputs: Mapping[str, Any]) -> bool:
    panel = _open(viewer, title)
    panel.choose(**inputs)
    if not (_run(panel) and _is_open(viewer)):
        return False
    _share_the_slider(viewer)
    return True


def _run(panel: "Panel") -> bool:
    from qtpy.QtCore import QEventLoop

    loop = QEventLoop()
    panel.finished.connect(loop.quit)
    panel.destroyed.connect(loop.quit)  # the window was closed
    panel.run_button.click()
    interrupted = 1
    # Qt swallows a KeyboardInterrupt that is raised inside its loop, so Ctrl-C leaves the loop first.
    usual = signal.signal(signal.SIGINT, lambda *_: loop.exit(interrupted))
    try:
        if panel.busy and loop.exec() == interrupted:
            raise KeyboardInterrupt
    finally:
        signal.signal(signal.SIGINT, usual)
    if panel.error is not None:
        raise panel.error
    return panel.result is not None


def _arrange(viewer: "Viewer", tiles: list[tuple[str, ...]]) -> None:
    from napari_medgpu.plugin.layers.tiles import arrange

    groups = [[viewer.layers[name] for name in tile if name in viewer.layers] for tile in tiles]
    arrange(viewer, [group for group in groups if group])
    viewer.dims.set_point(range(viewer.dims.ndim), [0] * viewer.dims.ndim)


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
        picture.save(stage(path), "PNG", optimize=True)
