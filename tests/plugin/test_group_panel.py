"""The group panel: choosing maps and a design, and looking through the result."""

import nibabel
import numpy as np
import pandas as pd
import pytest
from napari.components import ViewerModel
from qtpy.QtCore import Qt
from qtpy.QtWidgets import QApplication, QFileDialog
from scipy import ndimage, stats

import napari_medgpu as mg
from napari_medgpu.plugin.panels import GroupPanel

N = 12
IS_PATIENT = np.arange(N) % 3 == 0
AGE = np.random.default_rng(1).integers(20, 70, N)
MAPS = np.random.default_rng(0).normal(size=(8, 9, 10, N)).astype(np.float32)  # in nibabel's order
MAPS[1:4, 1:3, 6:9, IS_PATIENT] += 7
MAPS[2, 1, 7, IS_PATIENT] += 15
MAPS[6, 7, 2, IS_PATIENT] -= 12
T = stats.ttest_ind(MAPS[..., IS_PATIENT], MAPS[..., ~IS_PATIENT], axis=-1, equal_var=False).statistic


@pytest.fixture
def files(write_scan, oblique):
    return [write_scan(MAPS[..., n], oblique, f"sub-{n + 1}.nii") for n in range(N)]


@pytest.fixture
def table(tmp_path):
    """Its rows are in the reverse of the maps' order."""
    groups = np.where(IS_PATIENT, "patients", "controls")
    rows = pd.DataFrame({"participant_id": [f"sub-{n + 1}" for n in range(N)], "group": groups, "age": AGE})
    rows[::-1].to_csv(tmp_path / "participants.tsv", sep="\t", index=False)
    return tmp_path / "participants.tsv"


@pytest.fixture
def panel(qtbot, viewer, files, table):
    panel = GroupPanel(viewer)
    qtbot.addWidget(panel)
    panel.choose(maps=files, design=table, formula="group", contrasts="patients - controls", device="cpu")
    return panel


@pytest.fixture
def settle(qtbot, panel):
    return lambda: qtbot.waitUntil(lambda: not (panel.preview.busy or panel.findings.busy), timeout=60_000)


def values(layer):
    return mg.from_layer(layer).data.T


def run_script(panel, viewer=None):
    names = {"viewer": viewer}
    exec(panel.script(), names)
    return names["result"]


def test_the_design_is_seen_before_the_run_and_so_are_its_faults(panel, settle, files):
    picture = panel.preview.picture
    panel.choose(formula="group + age")
    settle()
    panel.grab()  # paints it
    shades = dict(zip(picture.design.columns, picture.shades().T, strict=True))
    np.testing.assert_array_equal(shades["group[patients]"], 255 * IS_PATIENT)
    np.testing.assert_allclose(shades["age"], 255 * (AGE - AGE.min()) / np.ptp(AGE), atol=0.51)
    assert picture.describe(picture.width() - 2, picture._line + 1) == f"Row 1, sub-1\nage = {AGE[0] - AGE.mean():g}"
    for choices, message in [
        ({"contrasts": "<b>patient</b>"}, "patient"),
        ({"contrasts": "age", "formula": "height"}, "height"),
        ({"maps": [*files, files[0].with_name("absent.nii")]}, "absent.nii does not exist"),
        ({"maps": files[:1]}, "one map"),
    ]:
        panel.choose(**choices)
        settle()
        assert picture.isHidden() and message in panel.preview.report.plain_text
        assert "<b>" not in panel.preview.report.text() and "unexpected" not in panel.preview.report.plain_text


def test_files_are_taken_in_natural_order_and_a_pair_counts_once(panel, files, tmp_path, monkeypatch):
    picked = sorted(map(str, [*files, tmp_path / "z.hdr", tmp_path / "z.img"]))
    monkeypatch.setattr(QFileDialog, "getOpenFileNames", lambda *_: (picked, ""))
    panel.maps.files_button.click()
    assert panel.maps.value(None) == [*map(str, files), str(tmp_path / "z.hdr")]


def test_selected_layers_are_matched_by_their_names_in_the_run_and_in_its_script(viewer, panel, files, open_scan, run):
    layers = [open_scan(path) for path in files]
    viewer.layers.selection = layers
    panel.maps.selected_button.click()
    np.testing.assert_allclose(run(panel)["t"].data.T, T, rtol=1e-4, atol=1e-4)
    assert "from_layer" not in panel.script()
    layers[0].name, layers[1].name = "sub-2 really", "sub-1 really"
    result = run(panel)
    swapped = MAPS[..., [1, 0, *range(2, N)]]
    expected = stats.ttest_ind(swapped[..., IS_PATIENT], swapped[..., ~IS_PATIENT], axis=-1, equal_var=False).statistic
    np.testing.assert_allclose(result["t"].data.T, expected, rtol=1e-4, atol=1e-4)
    np.testing.assert_array_equal(run_script(panel, viewer)["p_fwe"], result["p_fwe"])
    viewer.layers.remove(layers[5])
    assert run(panel) is None and "sub-6 was closed" in panel.report.plain_text
    assert not panel.tabs.isTabEnabled(1)


def test_each_choice_and_level_shows_its_own_map_histogram_and_table(viewer, panel, run, settle, real_device):
    contrasts = ["patients - controls", "controls - patients"]
    result = run(panel, contrasts=contrasts, inference=("extent", "tfce"), device=real_device)
    findings, layers = panel.findings, list(viewer.layers)
    panel.operator = None  # nothing below may need another run
    assert len(layers) == 4 and findings.kind.currentText() == "TFCE" and panel.tabs.currentIndex() == 1
    sizes = set()
    for contrast, (prefix, sign) in enumerate([("patients-controls/", 1), ("controls-patients/", -1)]):
        findings.contrast.setCurrentIndex(contrast)
        for kind, p_name in enumerate(["p_fwe", "extent_p_fwe", "tfce_p_fwe"]):
            findings.kind.setCurrentIndex(kind)
            null = result.tables[f"{prefix}null"].iloc[:, kind].to_numpy()
            for alpha in (0.2, 0.003):
                findings.level.setValue(alpha)
                settle()
                passes = alpha >= result[prefix + p_name].data.T
                np.testing.assert_allclose(values(layers[-1]), np.where(passes, sign * T, np.nan), rtol=1e-4)
                assert findings.clusters.table["voxels"].sum() == passes.sum()
                assert len(findings.clusters.table) == ndimage.label(passes, np.ones((3, 3, 3)))[1]
                critical = findings.histogram.critical.value()
                assert (null > critical).mean() <= alpha < (null >= critical).mean()
                assert float(findings.histogram.observed.label.format.split()[1].replace(",", "")) == pytest.approx(
                    null[0], rel=1e-3
                )
                sizes.add(passes.sum())
            assert layers[1].name == f"{p_name} (sub-1 and 11 more, {contrasts[contrast]})"
    assert list(viewer.layers) == layers and len(sizes) > 3


def test_the_script_and_show_give_the_panels_layers_which_can_be_saved(viewer, panel, run, tmp_path):
    run(panel, formula="group + age", contrasts=["patients/2 - controls/2", "age"], inference=("mass",), seed=3)
    other = ViewerModel()
    for mine, theirs in zip(viewer.layers, mg.show(run_script(panel), other), strict=True):
        assert (mine.name, mine.visible, mine.contrast_limits) == (theirs.name, theirs.visible, theirs.contrast_limits)
        np.testing.assert_array_equal(mine.data, theirs.data)
        np.testing.assert_array_equal(mine.extent.world, theirs.extent.world)
    written = viewer.layers.save(str(tmp_path / "out"), plugin="napari-medgpu")
    assert len(list((tmp_path / "out").glob("*.nii.gz"))) == 4
    np.testing.assert_array_equal(nibabel.load(written[-1]).dataobj, values(viewer.layers[-1]))


def test_a_click_goes_to_the_peak_and_the_table_is_exported(qtbot, viewer, panel, run, settle, oblique, tmp_path):
    run(panel, two_sided=True)
    settle()
    panel.show()
    findings, layer = panel.findings, viewer.layers[-1]
    clusters, peaks = findings.clusters, [(2, 1, 7), (6, 7, 2)]
    for row, peak in enumerate(peaks):
        viewer.scene.camera.zoom, viewer.scene.camera.center = 100, (0, 500, 500)
        if row:
            qtbot.keyClick(clusters, Qt.Key.Key_Down)
        else:
            place = clusters.visualRect(clusters.model().index(0, 0)).center()
            qtbot.mouseClick(clusters.viewport(), Qt.MouseButton.LeftButton, pos=place)
        assert layer.get_value(viewer.dims.point, world=True) == pytest.approx(T[peak], rel=1e-4)
        marker = viewer.layers["peak"]
        np.testing.assert_allclose(marker.data_to_world(marker.data[0]), viewer.dims.point)
        np.testing.assert_allclose(viewer.scene.camera.center[1:], viewer.dims.point[1:])
    assert len(viewer.layers) == 5

    findings.export(tmp_path / "clusters.tsv")
    saved = pd.read_csv(tmp_path / "clusters.tsv", sep="\t")
    np.testing.assert_allclose(saved[["x_mm", "y_mm", "z_mm"]], nibabel.affines.apply_affine(oblique, peaks), atol=1e-4)
    findings.export(tmp_path / "clusters.tsv" / "under a file.tsv")
    assert findings.note.plain_text.startswith("Cannot write")


def test_the_methods_follow_the_result_and_level_and_not_the_inputs_as_they_now_are(panel, run):
    run(panel, inference=("tfce",))
    panel.choose(two_sided=True, n_permutations=7)
    panel.findings.level.setValue(0.0125)
    panel.findings.methods_button.click()
    text = QApplication.clipboard().text()
    assert all(
        words in text for words in ["one-sided", "all 4,096 distinct sign flips and permutations", "TFCE", "at 0.0125 "]
    )


def test_a_level_out_of_reach_is_called_so(panel, run, settle, files):
    run(panel, maps=files[:6], design="", formula="", contrasts="", two_sided=True)
    for alpha, reachable in [(0.04, True), (0.03, False)]:  # 2 in 64
        panel.findings.level.setValue(alpha)
        settle()
        assert ("out of reach" not in panel.findings.outcome.plain_text) == reachable


def test_the_slider_leaves_a_renamed_map_alone_and_brings_back_a_closed_one(viewer, panel, run):
    run(panel)
    kept = viewer.layers[-1]
    name, data, kept.name = kept.name, kept.data.copy(), "kept"
    panel.findings.slider.setValue(0)
    np.testing.assert_array_equal(kept.data, data)
    assert np.isfinite(data).any() and np.isnan(viewer.layers[name].data).all()
    viewer.layers.clear()
    panel.findings.level.setValue(0.05)
    np.testing.assert_array_equal(viewer.layers[name].data, data)


def test_both_pages_fit_a_laptop_whatever_the_contrasts_are_called(panel, run, settle, fits_a_laptop):
    run(panel, contrasts=[" + ".join(["patients"] * 40) + " - 40*controls", "patients; controls"])
    settle()
    panel.findings.contrast.setCurrentIndex(1)
    assert panel.viewer.layers[-1].name.startswith("significant F") and len(panel.viewer.layers) == 3
    for page in (1, 0):
        panel.tabs.setCurrentIndex(page)
        fits_a_laptop(panel)
