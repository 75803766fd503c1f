from pathlib import Path

import napari.settings
import nibabel
import npe2
import numpy as np
import pytest
from napari.components import ViewerModel
from qtpy.compat import isalive

from napari_medgpu.plugin.forms.docked import Docked
from napari_medgpu.plugin.forms.rehearsal import Rehearsal
from napari_medgpu.plugin.layers import from_layers

MANIFEST = Path(__file__).parents[2] / "napari.yaml"


@pytest.fixture(scope="session", autouse=True)
def _plugin_is_registered():
    """A source tree on PYTHONPATH has no entry point for napari to find, and an editable install holds an old copy."""
    manager = npe2.PluginManager.instance()
    manager.discover()
    if "napari-medgpu" in manager:
        manager.unregister("napari-medgpu")
    manager.register(npe2.PluginManifest.from_file(MANIFEST))


@pytest.fixture(scope="session", autouse=True)
def _default_settings():
    """Neither read the developer's napari settings nor pass one test's window size on to the next."""
    with pytest.MonkeyPatch.context() as patch:
        own = napari.settings.NapariSettings(config_path=None)
        own.application.save_window_geometry = own.application.save_window_state = False
        patch.setattr(napari.settings, "_SETTINGS", own)
        yield


@pytest.fixture(autouse=True)
def _no_earlier_scans():
    from_layers._shown.clear()


@pytest.fixture(autouse=True)
def _panels_have_an_owner(monkeypatch):
    """In napari a dock owns a panel. Without one, the garbage collector may destroy it while its parts are in use."""
    panels, start = [], Docked.__init__

    def keep(panel):
        start(panel)
        panels.append(panel)

    monkeypatch.setattr(Docked, "__init__", keep)
    yield
    for panel in filter(isalive, panels):
        panel.close()
    panels.clear()


@pytest.fixture(autouse=True)
def no_rehearsals(monkeypatch):
    """They would compile what a test does not use. Their own tests override this."""
    monkeypatch.setattr(Rehearsal, "start", lambda rehearsal: None)


@pytest.fixture
def viewer():
    return ViewerModel()


@pytest.fixture
def open_scan(viewer):
    """Opens a file through napari's own reader path and returns its layer."""
    return lambda path, **options: viewer.open(path, plugin="napari-medgpu", **options)[0]


@pytest.fixture
def write_scan(tmp_path):
    """Writes an array in nibabel's order, with nibabel, and returns the path."""

    def write(values, affine, name="scan.nii.gz", tr=None):
        image = nibabel.Nifti1Image(values, affine)
        if tr is not None:
            image.header.set_zooms((*image.header.get_zooms()[:3], tr))
            image.header.set_xyzt_units("mm", "sec")
        image.to_filename(tmp_path / name)
        return tmp_path / name

    return write


@pytest.fixture
def oblique():
    """A coronal grid with unequal voxels, tilted by 20 degrees."""
    cos, sin = np.cos(np.radians(20)), np.sin(np.radians(20))
    tilt = np.array([[1, 0, 0, 11], [0, cos, -sin, -7], [0, sin, cos, 30], [0, 0, 0, 1]])
    return tilt @ np.array([[2, 0, 0, 0], [0, 0, -4, 0], [0, 3, 0, 0], [0, 0, 0, 1]])


@pytest.fixture
def run(qtbot):
    """Presses Run, and waits for the panel to be idle."""

    def press(panel, **values):
        panel.choose(**values)
        panel.run_button.click()
        qtbot.waitUntil(lambda: not panel.busy, timeout=240_000)
        return panel.result

    return press


@pytest.fixture
def fits_a_laptop():
    """Checks that the page in view needs no sideways scrolling, and is no taller than a window 768 high can show."""

    def check(panel):
        page = panel.page_area.widget()
        assert panel.widget().minimumSizeHint().width() <= panel.minimumWidth() <= 340
        assert page.minimumSizeHint().width() <= 310
        wraps = page.layout().hasHeightForWidth()
        assert (page.layout().minimumHeightForWidth(310) if wraps else page.minimumSizeHint().height()) <= 520

    return check
