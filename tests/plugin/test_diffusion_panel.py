"""The diffusion panel, used as a researcher would."""

import re
import threading
import tracemalloc
from dataclasses import replace
from functools import wraps
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from napari.layers import Vectors
from napari.utils.interactions import mouse_move_callbacks, mouse_press_callbacks, mouse_release_callbacks
from qtpy.QtWidgets import QApplication

import napari_medgpu as mg
from napari_medgpu.dmri.scan.shells import shells_of
from napari_medgpu.plugin.panels.diffusion.fits import Fit
from napari_medgpu.plugin.panels.diffusion.gradients import shells_text
from napari_medgpu.plugin.panels.diffusion.panel import DiffusionPanel

BVALS = np.repeat([0.0, 1000, 2500], [3, 20, 20])
VECTORS = np.random.default_rng(0).normal(size=(len(BVALS), 3))
VECTORS /= np.linalg.norm(VECTORS, axis=1, keepdims=True)
"""In RAS axes."""
FIBRE, CROSSING = np.array([2, 3, 1]) / 14**0.5, np.array([3, -2, 0]) / 13**0.5
GRID = (3, 5, 6)
ECHOES = np.array([10.0, 30, 60, 120])
DECAY = """
from sympy import exp
import napari_medgpu as mg
model = mg.dmri.Model("t2")
t2 = model.parameter("t2", 1, 3000, start=80, unit="ms")
model.signal = model.s0 * exp(-model.per_measurement("te") / t2 * model.per_voxel("gain"))
"""


def scan_of(affine, second=0.0, name="dwi", seed=0):
    """A stick along `FIBRE`, and one with the share `second` along `CROSSING`."""
    sticks = [np.exp(-1.5e-3 * BVALS * (VECTORS @ axis) ** 2) for axis in (FIBRE, CROSSING)]
    signal = 1000 * (0.45 * sticks[0] + second * sticks[1] + (0.55 - second) * np.exp(-1.5e-3 * BVALS))
    data = signal[:, None, None, None] + np.random.default_rng(seed).normal(0, 5, (len(BVALS), *GRID))
    table = mg.dmri.Gradients(BVALS, VECTORS, frame="scanner")
    return mg.Volume(data.astype(np.float32), affine, gradients=table, name=name)


@pytest.fixture
def panel(qtbot, viewer):
    panel = DiffusionPanel(viewer)
    qtbot.addWidget(panel)
    panel.show()
    panel.choose(device="cpu")
    return panel


@pytest.fixture
def settle(qtbot, panel):
    def is_busy():
        parts = (panel, panel.preview, panel.results.voxel, panel.comparison)
        return any(part.busy for part in (*parts, panel._describing, panel._reading))

    return lambda: qtbot.waitUntil(lambda: not is_busy(), timeout=240_000)


@pytest.fixture
def scan(viewer, panel, oblique):
    return mg.show(scan_of(oblique, second=0.3), viewer)[0]


def from_script(panel, viewer):
    names = {"viewer": viewer}
    exec(panel.script(), names)
    return names["result"]


def assert_same(result, other):
    assert list(result) == list(other)
    for name in result:
        np.testing.assert_array_equal(result[name], other[name])


def click(viewer, layer, index, drag=0):
    place = layer.data_to_world((0, *index))
    event = SimpleNamespace(position=place, pos=(0, 0), button=1, type="mouse_press", is_dragging=False, modifiers=())
    mouse_press_callbacks(viewer, event)
    event.type, event.pos, event.is_dragging = "mouse_move", (drag, 0), True
    mouse_move_callbacks(viewer, event)
    event.type = "mouse_release"
    mouse_release_callbacks(viewer, event)


@settings(derandomize=True, max_examples=30, deadline=None)
@given(st.sets(st.integers(1, 20), min_size=1, max_size=5), st.integers(0, 99))
def test_jittered_b_values_are_listed_by_shell(levels, seed):
    random, nominal = np.random.default_rng(seed), np.repeat([40, *(500 * level for level in sorted(levels))], 7)
    nominal = random.permutation(nominal)
    shells = shells_of(nominal + random.uniform(-25, 25, len(nominal)))
    assert [set(nominal[shell]) for shell in shells] == [{b} for b in np.unique(nominal)]
    assert shells_text(nominal).startswith(f"{len(levels)} shell")


@pytest.mark.parametrize("kind", ["MRtrix", "Camino", "FSL folder"])
def test_other_gradient_files_are_found_beside_a_scan(kind, viewer, panel, settle, run, open_scan, tmp_path):
    mg.save(mg.Volume(scan_of(np.eye(4)).data, np.diag([2, 2, 2, 1])), tmp_path / "data.nii")
    in_fsl = VECTORS * (-1, 1, 1)
    if kind == "MRtrix":
        np.savetxt(tmp_path / "data.b", np.column_stack([VECTORS, BVALS]))
    elif kind == "Camino":
        np.savetxt(tmp_path / "data.scheme", np.column_stack([in_fsl, BVALS * 1e6]), header="VERSION: BVECTOR")
    else:
        np.savetxt(tmp_path / "bvals", BVALS)
        np.savetxt(tmp_path / "bvecs", in_fsl)
    open_scan(tmp_path / "data.nii")
    settle()
    assert panel.shells.plain_text.replace("\xa0", " ") == "2 shells. b = 0 (3 vol.), 1000 (20 vol.), 2500 (20 vol.)"
    result = run(panel)
    assert np.abs(FIBRE @ result["direction"].data.reshape(3, -1)).min() > 0.995
    assert_same(from_script(panel, None), result)

    panel.choose(dwi=viewer.add_image(np.ones((len(BVALS), *GRID)), name="other", rgb=False))
    settle()
    assert "other has no gradients" in panel.shells.plain_text


def test_the_brain_mask_of_a_real_scan_is_made_chosen_and_used(data, viewer, panel, settle, run, open_scan):
    open_scan(data("dmri/wholebrain/2axis.nii.gz"))
    panel.mask_field.button.click()
    settle()
    made = mg.from_layer(viewer.layers["brain mask (2axis)"]).data > 0
    known = mg.load(data("dmri/wholebrain/2axis_mask.nii.gz")).data > 0
    assert 2 * (made & known).sum() / (made.sum() + known.sum()) > 0.9
    np.testing.assert_array_equal(run(panel)["status"].data > 0, made)


@pytest.mark.parametrize("mirror", [1, -1])
@pytest.mark.parametrize("order", [(0, 1, 2), (2, 0, 1)])
def test_lines_join_voxels_that_lie_along_the_fibre_in_the_scanner(mirror, order, viewer, panel, run, oblique):
    affine = (oblique * (mirror, 1, 1, 1))[:, [*order, 3]]
    (scan,) = mg.show(scan_of(affine), viewer)
    run(panel)
    panel.results.vectors.click()
    lines = viewer.layers["direction vectors (dwi, tensor)"]
    # Where each of the layer's voxels is in the scanner, found without the code under test.
    ras = np.tensordot(affine[:3, :3], np.indices(GRID)[::-1], 1)
    shown = mg.show(mg.Volume(ras, affine, name="ras"), viewer)[0].data
    steps = np.stack([np.diff(shown, axis=axis)[:, 0, 0, 0] for axis in (1, 2, 3)])
    in_scanner = lines.data[:, 1] @ steps
    assert lines.visible and len(lines.data) == np.prod(GRID)
    assert np.abs(in_scanner @ FIBRE / np.linalg.norm(in_scanner, axis=1)).min() > 0.995
    np.testing.assert_allclose(lines.data[:, 0] + lines.data[:, 1] / 2, np.argwhere(scan.data[0] > 0), atol=1e-5)
    np.testing.assert_allclose(lines.data_to_world((1, 2, 2)), scan.data_to_world((0, 1, 2, 2))[1:])
    np.testing.assert_allclose(lines.edge_color[0, :3], FIBRE / FIBRE.max(), atol=0.1)
    assert np.abs(lines.data[:, 1]).max() < 1  # or a line would start in another slice


def test_the_table_sampler_and_cascade_reach_the_fit_the_script_and_the_voxel(
    viewer, panel, scan, settle, run, fits_a_laptop
):
    run(panel, model="ball-sticks")
    settle()
    rows = panel.table.rows
    assert list(rows) == ["f1", "f2", "d", "d_std", "direction", "direction2", "s0"]  # gamma, for two shells
    assert (rows["f2"].prior.lineEdit().placeholderText(), rows["d"].upper.placeholderText()) == ("ard", "0.01")
    (kept,) = mg.show(mg.Volume(np.full(GRID, 1.5e-3), mg.from_layer(scan).affine, name="it's d"), viewer)
    rows["d"].mode.setCurrentText("fix: it's d")
    rows["f2"].upper.setText("0,25")
    rows["f1"].prior.setEditText("Gaussian 0.5, 0.1")
    result = run(panel, sampler="mcmc", burn_in=100, length=200, thin=5, seed=3, start=panel.fits[0], keep=("samples",))
    assert result.settings["priors"] == {"f1": ["gaussian", 0.5, 0.1]} and "f1" in result.settings["start"]
    assert 0.2 < result["f2"].data.min() < result["f2_samples"].data.max() <= 0.25
    np.testing.assert_allclose(result["d"], 1.5e-3, rtol=1e-5)
    assert panel.script().startswith("# This reads layers")
    assert_same(from_script(panel, viewer), result)

    panel.results.vectors.click()
    assert [layer.name for layer in viewer.layers if isinstance(layer, Vectors) and layer.visible] == [
        "direction vectors (dwi, ball-sticks)",
        "direction2 vectors (dwi, ball-sticks)",
    ]
    click(viewer, scan, (1, 2, 3))
    settle()
    (voxel,) = np.argwhere(mg.from_layer(scan).data[0] == scan.data[0, 1, 2, 3])
    samples, posterior = result["f1_samples"].data[(slice(None), *voxel)], panel.results.posterior
    assert posterior.isVisible() and posterior.report.plain_text.startswith(f"{samples.mean():.3g} ±")
    np.testing.assert_array_equal(posterior.bars.opts["height"], np.histogram(samples.astype(float), 12)[0])
    posterior.unknown.setCurrentText("direction")
    assert 0 < float(re.search(r"within (.*)°", posterior.report.plain_text)[1]) < 5
    fits_a_laptop(panel)

    viewer.layers.remove(kept)
    assert run(panel) is None and "d needs one number or a layer" in panel.report.plain_text


@pytest.mark.parametrize(
    ("choices", "message"),
    [
        ({"fixed": {"ad": "much"}}, "'much', in the value of ad, is no number"),
        ({"fixed": {"direction": "1 0"}}, "direction needs three numbers"),
        ({"bounds": {"ad": ("1,000", None)}}, "could be 1000 or 1.000"),
        ({"bounds": {"ad": (0, 5)}}, "within the model's own"),
        ({"sampler": "mcmc", "priors": {"ad": "gaussian MEAN SD"}}, "in the prior of ad, is no number"),
        ({"model": "absent.txt"}, "Choose the .py file"),
    ],
)
def test_a_mistake_in_the_table_is_named(choices, message, panel, scan, settle, run):
    settle()
    assert run(panel, **choices) is None and message in panel.report.plain_text


def test_options_of_other_models_are_hidden_and_left_out(viewer, panel, scan, run):
    panel.choose(model="ball-sticks", sticks=3, gamma=True, sampler="mcmc", noise="rician", thin=2)
    assert panel.fields["sticks"].native().isVisible() and not panel.fields["preset"].native().isVisible()
    result = run(panel, model="kurtosis")
    assert not panel.fields["sticks"].native().isVisibleTo(panel._inputs) and "sampler" not in panel.script()
    assert_same(from_script(panel, viewer), result)


def test_a_model_file_is_mended_in_place_and_takes_constants(qtbot, viewer, panel, settle, run, tmp_path):
    path = tmp_path / "t2.py"
    path.write_text(DECAY.replace("exp(-", "ex(-"))
    gain = viewer.add_image(np.random.default_rng(0).uniform(1, 2, GRID), name="gain", rgb=False)
    echoes = viewer.add_image(500 * np.exp(-ECHOES[:, None, None, None] / 70 * gain.data), name="echoes", rgb=False)
    panel.choose(model=path)
    settle()
    assert panel.model_report.isVisible() and panel.model_report.plain_text.startswith(f"Line 6 of {path}: NameError")
    path.write_text(DECAY)
    qtbot.waitUntil(lambda: "te" in panel.table.series, timeout=60_000)
    assert not panel.shells.isVisible() and "te, gain" in panel.model_report.plain_text
    assert run(panel) is None and "te needs a number for each volume" in panel.report.plain_text

    np.savetxt(tmp_path / "te.txt", ECHOES)
    for written in ("10, 30, 60, 120", "10,30,60,120", "10,0; 30,0; 60; 120", tmp_path / "te.txt"):
        result = run(panel, constants={"te": written, "gain": gain})
        np.testing.assert_allclose(result["t2"], 70, rtol=1e-3)
    assert_same(from_script(panel, viewer), result)
    click(viewer, echoes, (1, 1, 1))
    settle()
    np.testing.assert_allclose(panel.results.voxel.line.getData(), [ECHOES, echoes.data[:, 1, 1, 1]], rtol=1e-3)
    echoes.data[2, 1, 1, 1] *= 2
    click(viewer, echoes, (1, 1, 1))
    settle()
    assert "has changed since this fit" in panel.results.voxel.report.plain_text


def test_a_click_plots_its_voxel_but_a_drag_or_a_brush_does_not(viewer, panel, scan, settle, run):
    mask = viewer.add_labels(np.ones(scan.data.shape[1:], int), scale=scan.scale[1:], translate=scan.translate[1:])
    mask.data[0] = 0
    result, plot = run(panel, mask=mask, keep=("predicted",)), panel.results.voxel
    click(viewer, scan, (1, 2, 3), drag=30)
    click(viewer, scan, (1, 2, 99))
    viewer.layers.selection.active, mask.mode = mask, "paint"
    click(viewer, scan, (1, 2, 3))
    assert not plot.busy and not plot.plot.isVisible()

    mask.mode = "pan_zoom"
    click(viewer, scan, (1, 2, 3))
    settle()
    assert np.corrcoef(np.array(plot.line.getData())[:, 3:23])[0, 1] > 0.8  # a shell rises from along the fibre
    assert not panel.results.posterior.isVisible()
    plot.against.setCurrentText("volume")
    np.testing.assert_array_equal(plot.dots.getData()[1], scan.data[:, 1, 2, 3])
    panel.results.map.setCurrentText("predicted")
    np.testing.assert_allclose(plot.line.getData()[1], viewer.layers["predicted (dwi, tensor)"].data[:, 1, 2, 3], 1e-5)
    assert result is panel.result and viewer.layers["voxel"].data.tolist() == [[1, 2, 3]]
    click(viewer, scan, (0, 2, 3))
    settle()
    assert plot.report.plain_text.endswith("not fitted.") and len(plot.dots.data) == len(BVALS)
    viewer.layers.select_all()
    viewer.layers.remove_selected()
    QApplication.processEvents()
    assert panel.tabs.currentIndex() == 0 and not panel.fits and not viewer.layers


def test_one_voxel_is_explained_without_a_grid_of_predictions():
    signal = np.exp(-BVALS * 1e-3 * (0.3 + VECTORS[:, 0] ** 2)).astype(np.float32)
    grid = np.broadcast_to(signal[:, None, None, None], (len(signal), 100, 100, 100))
    dwi = mg.Volume(grid, gradients=mg.dmri.Gradients(BVALS, VECTORS))
    fit = Fit(1, None, None, {"dwi": dwi, "model": "tensor"}, {}, {"status": mg.Volume(np.ones(grid.shape[1:]))})
    np.testing.assert_allclose(fit.at((1, 2, 3))["predicted"], signal, rtol=1e-4)
    tracemalloc.start()
    fit.at((4, 5, 6))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2 * grid[0].nbytes


def test_the_preview_follows_the_slice_and_the_settings_and_equals_the_run(viewer, panel, scan, settle, run):
    def previewed(name):
        settle()
        return viewer.layers[name].data

    panel.preview.switch.click()
    viewer.dims.set_current_step(1, 2)
    axial = previewed("fa (dwi preview, tensor)").copy()
    viewer.dims.order = (0, 3, 1, 2)
    viewer.dims.set_current_step(3, 4)
    sagittal = previewed("fa (dwi preview, tensor)").copy()
    panel.choose(model="kurtosis")
    assert previewed("mk (dwi preview, kurtosis)").any() and "fa (dwi preview, tensor)" not in viewer.layers
    viewer.dims.ndisplay = 3
    settle()
    assert "No single slice" in panel.preview.report.plain_text and panel.result is None

    run(panel, model="tensor")
    assert not any("preview" in layer.name for layer in viewer.layers)
    for preview, place in ((axial, np.s_[2]), (sagittal, np.s_[..., 4])):
        expected = np.zeros_like(preview)
        expected[place] = viewer.layers["fa (dwi, tensor)"].data[place]
        np.testing.assert_allclose(preview, expected, atol=1e-6)


def test_bic_prefers_two_sticks_for_a_crossing_and_refuses_other_data(viewer, panel, scan, settle, run, oblique):
    def compared():
        panel.comparison.button.click()
        settle()
        return panel.comparison.report.plain_text

    tensor = run(panel, shells="all")
    assert not panel.comparison.button.isEnabled()
    sticks = run(panel, model="ball-sticks")
    assert "fit 2 is clearly better in 100%" in compared()
    difference = mg.from_layer(viewer.layers["BIC difference (dwi)"])
    np.testing.assert_array_equal(difference, tensor["bic"].data - sticks["bic"].data)
    panel.comparison.second.setCurrentIndex(1)
    assert "same fit twice" in compared()
    run(panel, model="tensor", shells="auto")
    assert "different volumes" in compared()

    (other,) = mg.show(scan_of(oblique, second=0.3, name="rescan", seed=1), viewer)
    run(panel, dwi=other, model="tensor")
    assert "only fits of the same measurements" in compared()
    for half in (0, 1):
        inside = np.arange(np.prod(GRID)).reshape(GRID) % 2 == half
        run(panel, mask=mg.show(mg.Volume(inside, oblique, name=f"half {half}"), viewer)[0])
    assert "no voxel in common" in compared()


def test_the_choice_of_volumes_reaches_the_fit_the_report_and_the_script(viewer, panel, scan, settle, run):
    run(panel)
    assert "volumes: 23 of 43, at b = 0, 1000\nnoise: Gaussian" in panel.report.plain_text
    result = run(
        panel, model="noddi", shells=[1000, 2500], drop="4, 30-31", b_scaling=False, match_gains=False, sigma=5
    )
    assert result.settings["volumes_left_out"] == [4, 30, 31]
    assert (
        "volumes: 40 of 43, at b = 0, 1000, 2500\nnoise: Gaussian above a floor of sigma 5" in panel.report.plain_text
    )
    assert "match_gains=False" in panel.script() and "b_scaling=False" in panel.script()
    assert_same(from_script(panel, viewer), result)


def test_compiling_is_announced_while_the_window_stays_free(qtbot, panel, scan):
    release = threading.Event()

    def compiling(*, progress, **arguments):
        progress.note("Compiling the model.")
        release.wait(20)
        return mg.dmri.fit(**arguments)

    panel.declaration = replace(panel.declaration, function=wraps(panel.declaration.function)(compiling))
    panel.run_button.click()
    qtbot.waitUntil(lambda: panel._note.plain_text == "Compiling the model.")
    assert panel.bar.isVisible() and panel.bar.maximum() == 0
    with qtbot.waitSignal(panel.finished, timeout=120_000):
        release.set()
    QApplication.processEvents()
    assert not panel._note.isVisible()


def test_the_search_row_claims_no_search_by_default_and_can_ask_for_each(qtbot, viewer):
    panel = DiffusionPanel(viewer)
    field = panel.fields["search"]
    assert (field.widget.native.currentText(), field.value(None)) == ("automatic", None)
    for search, expected in [(("lm", "grid"), ("grid", "lm")), ("lm", ("lm",)), ((), ()), (None, None)]:
        panel.choose(model="tensor", search=search)
        assert field.value(None) == expected
