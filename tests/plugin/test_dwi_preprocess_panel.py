"""The diffusion preprocessing panel, used as a researcher would."""

import re
import runpy
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import napari_medgpu as mg
from napari_medgpu.plugin.panels.dwi_preprocess import DwiPreprocessPanel

simulated = SimpleNamespace(**runpy.run_path(str(Path(__file__).parents[2] / "benchmarks" / "simulated_dwi.py")))


@pytest.fixture(scope="module")
def scan():
    clean = simulated.Brain((20, 30, 26), 6.0).scan(simulated.protocol({0: 1, 1000: 12}))
    clean.data[5, 7] *= 0.4
    return simulated.with_noise(clean, 15)


@pytest.fixture
def panel(qtbot, viewer):
    panel = DwiPreprocessPanel(viewer)
    qtbot.addWidget(panel)
    panel.show()
    panel.choose(device="cpu")
    return panel


def visible(viewer):
    return [layer.name for layer in viewer.layers if layer.visible]


def test_shows_before_and_after_and_leads_to_an_outlier(viewer, scan, panel, run, fits_a_laptop):
    (raw,) = mg.show(scan, viewer)
    fits_a_laptop(panel)
    result = run(panel, steps=["motion"], phase_direction="j")
    assert result.settings["steps"] == ["motion", "slices", "mask"]
    assert visible(viewer) == ["simulated", "dwi (simulated)"]
    assert viewer.canvas.grid.enabled
    assert "SNR at b = 1000" in panel.figures.plain_text
    fits_a_laptop(panel)

    colours = panel.outliers.image.image.astype(int)
    assert np.argwhere(colours[..., 0] != colours[..., 1]).tolist() == [[7, 5]]
    panel.outliers.pick(5, 7)
    assert re.search("Slice 7 of volume 5 has (59|60|61)% less signal", panel.outliers.report.plain_text)
    volume, number = np.rint(raw.world_to_data(viewer.dims.point)[:2]).astype(int)
    assert raw.data[volume, number].sum() == pytest.approx(scan.data[5, 7].sum())

    panel.view.setCurrentText("the brain mask")
    assert visible(viewer) == ["dwi (simulated)", "mask (simulated)"]
    assert not viewer.canvas.grid.enabled
    assert panel.view.findText("the bias field") == -1


def test_a_run_without_motion_and_a_scan_that_was_corrected(viewer, scan, panel, run):
    mg.show(scan, viewer)
    assert panel.fields["steps"].value(None) is None
    run(panel, steps=["unring"])
    assert "no slice was tested" in panel.outliers.report.plain_text
    panel.choose(dwi=viewer.layers["dwi (simulated)"])
    assert panel.hint.plain_text == "Done already: unring. Untick it."
    viewer.layers.clear()
    panel.view.setCurrentText("the scan as it was")
    assert not viewer.canvas.grid.enabled
