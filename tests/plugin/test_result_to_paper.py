"""From a group's maps to named clusters, subjects' values, a figure, and the same view in another window."""

import json
import shutil
from pathlib import Path

import napari
import napari.settings
import nibabel
import numpy as np
import pandas as pd
import pytest
from napari.components import ViewerModel
from PIL import Image
from qtpy.QtCore import Qt
from qtpy.QtWidgets import QTabBar

import napari_medgpu as mg
from napari_medgpu.io.results.view import View
from napari_medgpu.plugin.layers import orientation, space
from napari_medgpu.plugin.panels import ClusterPanel, DiffusionPanel, GroupPanel, SubjectPanel, ViewerPanel

PLUGIN = "napari-medgpu"
STORED = Path(__file__).parent / "format_1"
N = 14
AFFINE = nibabel.affines.from_matvec(np.diag([-3.0, 3, 3]), (15, -18, -12))
IS_PATIENT = np.arange(N) % 2 == 0
AGE = np.linspace(20, 70, N)
MAPS = np.random.default_rng(0).normal(size=(11, 12, 9, N)).astype(np.float32)  # in nibabel's order
MAPS[1:3, 2:4, 6:8, IS_PATIENT] += 7
MAPS[2, 2, 7, IS_PATIENT] += 20
MAPS[8, 9, 1, IS_PATIENT] += 14
MAPS[5, 5, 3] += AGE
STRONGEST, SECOND, AGEING = (2, 2, 7), (8, 9, 1), (5, 5, 3)
FACE = 12345
NAMES = {1: "<b>right</b> side", 2: "left side"}


def mm(voxel):
    return nibabel.affines.apply_affine(AFFINE, voxel)


@pytest.fixture
def files(write_scan, tmp_path):
    head = np.random.default_rng(1).uniform(50, 100, (33, 36, 27)).astype(np.float32)
    head[:, -1] = FACE
    halves = np.broadcast_to(np.where(np.arange(11) < 5, 1, 2)[:, None, None], MAPS.shape[:3]).astype(np.uint8)
    pd.DataFrame({"index": NAMES.keys(), "name": NAMES.values()}).to_csv(
        tmp_path / "sides_dseg.tsv", sep="\t", index=False
    )
    rows = {"group": np.where(IS_PATIENT, "patients", "controls"), "age (years)": AGE}
    pd.DataFrame(rows).to_csv(tmp_path / "people.tsv", sep="\t", index=False)
    return {
        "anatomy": write_scan(head, AFFINE @ nibabel.affines.from_matvec(np.eye(3) / 3, [-1 / 3] * 3), "Doe_T1.nii"),
        "maps": write_scan(MAPS, AFFINE, "maps.nii"),
        "atlas": write_scan(halves, AFFINE, "sides_dseg.nii"),
        "table": tmp_path / "people.tsv",
    }


@pytest.fixture
def own_settings(monkeypatch, tmp_path):
    monkeypatch.setattr(
        napari.settings, "_SETTINGS", napari.settings.NapariSettings(tmp_path / "own" / "settings.yaml")
    )


@pytest.fixture
def settle(qtbot):
    def wait(panel):
        qtbot.waitUntil(lambda: panel.result is not None or panel.error is not None)
        assert panel.error is None, panel.report.plain_text
        qtbot.waitUntil(lambda: not (panel.busy or getattr(panel, "findings", panel).busy), timeout=60_000)

    return wait


@pytest.fixture
def tested(viewer, files, open_scan, run, settle, qapp):
    open_scan(files["anatomy"])
    open_scan(files["maps"])
    panel = GroupPanel(viewer)
    contrasts = ["patients - controls", "age (years)"]
    run(
        panel,
        design=files["table"],
        formula="group + age (years)",
        contrasts=contrasts,
        n_permutations=200,
        device="cpu",
    )
    settle(panel)
    return panel


def save(panel, folder, settle):
    panel.save_result(folder)
    settle(panel)


def seen(viewer):
    """What a user would notice."""
    images = {
        layer.name: layer for layer in viewer.layers if layer.visible and layer.ndim == 3 and layer.name != "peak"
    }
    looks = {name: (np.nansum(layer.data), getattr(layer, "contrast_limits", None)) for name, layer in images.items()}
    return looks, space.crosshair_of(viewer).round(3).tolist(), orientation.plane_in_view(viewer)


@pytest.mark.canvas
def test_from_maps_to_a_figure_and_back_to_the_same_view(qtbot, files, tmp_path, run, settle, own_settings):
    first = napari.Viewer()
    try:
        first.theme = "light"
        first.window.resize(1440, 900)
        first.open([files["anatomy"], files["maps"]], plugin=PLUGIN)
        panel = first.window.add_plugin_dock_widget(PLUGIN, "Group test")[1]
        findings = panel.findings
        panel.choose(design=files["table"])
        for action in panel.formula.menu().actions():
            action.trigger()
        assert panel.formula.widget.value == "group + `age (years)`"
        qtbot.waitUntil(lambda: panel.isVisible() and not panel.preview.busy and panel.width() > 400)
        qtbot.wait(50)
        place = panel.run_button.mapToGlobal(panel.run_button.pos())
        run(panel, contrasts=["age (years)", "patients - controls"], n_permutations=200, device="cpu")
        settle(panel)
        assert panel.run_button.mapToGlobal(panel.run_button.pos()) == place
        np.testing.assert_allclose(space.crosshair_of(first), mm(AGEING), atol=1e-3)

        panel.planes_button.click()
        findings.contrast.setCurrentIndex(1)
        findings.level.setValue(0.02)
        findings.naming.choose(files["atlas"])
        settle(panel)
        clusters = findings.clusters
        assert clusters.table["region"].tolist() == [NAMES[1], NAMES[2]]
        cell = clusters.visualRect(clusters.model().index(1, 7))
        assert clusters.viewport().rect().contains(cell) and cell.width() > 80
        qtbot.mouseClick(clusters.viewport(), Qt.MouseButton.LeftButton, pos=cell.center())
        np.testing.assert_allclose(space.crosshair_of(first), mm(SECOND), atol=1e-3)
        assert not panel.page_area.verticalScrollBar().maximum() and not panel.visibleRegion().isEmpty()
        docks = [tabs for tabs in panel.window().findChildren(QTabBar) if tabs.count() == 2 and tabs is not panel.tabs]
        assert docks and all(tabs.elideMode() == Qt.TextElideMode.ElideNone for tabs in docks)

        findings.export_values(tmp_path / "values.tsv")
        values = pd.read_csv(tmp_path / "values.tsv", sep="\t")
        np.testing.assert_allclose(values["voxel_2_peak"], MAPS[SECOND], rtol=1e-6)
        orientation.show_plane(first, "Coronal", neurological=True)
        first.layers["Doe_T1"].contrast_limits = (10, 150)
        dialog = panel.make_figure()
        dialog.width_mm.setValue(127)
        dialog.dpi.setValue(100)
        dialog.save(tmp_path / "figure")
        qtbot.waitUntil(lambda: not dialog.busy, timeout=60_000)
        assert Image.open(tmp_path / "figure.png").width == 500 and not dialog.preview.pixmap().isNull()
        save(panel, tmp_path / "result", settle)
        left = seen(first), clusters.table, findings.histogram.critical.value()
    finally:
        first.close()

    second = napari.Viewer()
    try:
        second.open(tmp_path / "result" / "result.json", plugin=PLUGIN)
        (panel,) = (widget for widget in second.window.dock_widgets.values() if isinstance(widget, GroupPanel))
        settle(panel)
        findings = panel.findings
        (side,) = (widget for widget in second.window.dock_widgets.values() if isinstance(widget, ViewerPanel))
        qtbot.waitUntil(side.other_planes.isVisible)
        assert panel.window().tabifiedDockWidgets(panel.parentWidget()) == [side.parentWidget()]
        assert (seen(second), findings.histogram.critical.value()) == left[::2]
        assert orientation.is_neurological(second) and panel.tabs.currentIndex() == 1
        pd.testing.assert_frame_equal(findings.clusters.table, left[1])
        np.testing.assert_array_equal(findings.values.plot.dots.getData()[1], MAPS[SECOND])
        count = len(second.layers)
        findings.contrast.setCurrentIndex(0)
        assert len(second.layers) == count and second.layers[-1].name == "significant t (maps, age (years))"
    finally:
        second.close()


def test_a_row_plots_the_subjects_by_group_or_against_the_covariate(tested, settle):
    findings, plot = tested.findings, tested.findings.values.plot
    places, values = plot.dots.getData()
    np.testing.assert_array_equal(values, MAPS[STRONGEST])
    np.testing.assert_array_equal(places.round(), IS_PATIENT)
    np.testing.assert_allclose(plot.line.getData()[1][-1], MAPS[STRONGEST][IS_PATIENT].mean(), rtol=1e-5)
    findings.labels.click()
    inside = mg.from_layer(tested.viewer.layers["clusters (maps)"]).data.T == 1
    findings.values.where.setCurrentIndex(1)
    assert inside.sum() == findings.clusters.table["voxels"][0] > 1
    np.testing.assert_allclose(plot.dots.getData()[1], MAPS[inside].mean(axis=0), rtol=1e-5)
    findings.contrast.setCurrentIndex(1)
    settle(tested)
    np.testing.assert_allclose(plot.dots.getData(), [AGE, MAPS[AGEING]], rtol=1e-5)
    assert np.argwhere(mg.from_layer(tested.viewer.layers["clusters (maps)"]).data.T == 1).tolist() == [list(AGEING)]
    findings.labels.click()
    assert "clusters (maps)" not in tested.viewer.layers


def test_the_colours_span_what_is_significant_at_each_level(tested):
    layer = tested.findings.layer
    for alpha in (0.2, 0.005):
        tested.findings.level.setValue(alpha)
        low, high = layer.contrast_limits
        assert 0.9 * np.nanmin(layer.data) < low <= np.nanmin(layer.data)
        assert np.nanmax(layer.data) <= high < 1.1 * np.nanmax(layer.data)


def test_an_atlas_that_is_opened_later_names_the_clusters_and_a_wrong_one_is_refused(tested, files, open_scan, settle):
    findings = tested.findings
    assert "region" not in findings.clusters.table
    atlas = open_scan(files["atlas"])
    settle(tested)
    assert (
        findings.clusters.table["region"][0]
        == NAMES[1]
        == tested.result.tables["patients-controls/clusters"]["region"][0]
    )
    assert "<b>" not in findings.values.caption.text()
    findings.naming.choose(files["anatomy"])
    settle(tested)
    assert "whole numbers" in findings.note.plain_text and findings.naming.field.chosen() is atlas
    findings.naming.choose(None)
    settle(tested)
    assert "region" not in findings.clusters.table and "atlas" not in tested.result


def test_the_figure_is_of_what_is_in_view(tested, qtbot, tmp_path):
    tested.findings.contrast.setCurrentIndex(1)
    tested.findings.level.setValue(0.01)
    space.move_crosshair(tested.viewer, (3, -6, 0))
    dialog = tested.make_figure()
    dialog.dpi.setValue(60)
    dialog.save(tmp_path / "seen.png")
    qtbot.waitUntil(lambda: not dialog.busy, timeout=60_000)
    anatomy = mg.from_layer(tested.viewer.layers["Doe_T1"])
    asked = {"contrast": "age (years)", "alpha": 0.01, "at": (3, -6, 0), "underlay": anatomy, "radiological": True}
    mg.figure(tested.result, tmp_path / "asked.png", dpi=60, **asked)
    np.testing.assert_array_equal(Image.open(tmp_path / "seen.png"), Image.open(tmp_path / "asked.png"))
    dialog.layout_choice.setCurrentText("a glass brain")
    qtbot.waitUntil(lambda: not dialog.busy, timeout=60_000)
    assert "MNI" in dialog.report.plain_text and not dialog.save_button.isEnabled()


def test_a_folder_holds_no_face_name_or_path_and_opens_without_the_scan(tested, files, tmp_path, settle, own_settings):
    folder = tmp_path / "shared"
    save(tested, folder, settle)
    text = (folder / "result.json").read_text()
    assert "Doe" not in text and str(tmp_path) not in text
    assert all(nibabel.load(file).shape == MAPS.shape[:3] for file in folder.rglob("*.nii.gz"))
    assert "Doe_T1" in [layer.name for layer in ViewerModel().open(folder, plugin=PLUGIN)]
    nibabel.Nifti1Image(MAPS[..., 0], AFFINE).to_filename(tmp_path / "other.nii")
    (tmp_path / "other.nii").replace(files["anatomy"])
    layers = ViewerModel().open(folder, plugin=PLUGIN)
    assert [layer.name.partition(" (")[0] for layer in layers if layer.visible] == ["t", "significant t"]


@pytest.mark.parametrize(
    "damage", [7, {"level": "x", "contrast": "gone/", "crosshair_mm": [1], "limits": [2, 1], "map": 3}]
)
def test_a_damaged_view_does_not_keep_a_result_from_opening(viewer, qapp, tmp_path, settle, damage):
    shutil.copytree(STORED / "group", tmp_path / "group")
    file = tmp_path / "group" / "result.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"view": damage}))
    viewer.open(file, plugin=PLUGIN)
    panel = GroupPanel(viewer)
    settle(panel)
    findings = panel.findings
    assert (findings.contrast.count(), findings.inference.prefix, findings.alpha) == (2, "one/", 0.05)
    assert findings.histogram.bars.opts["height"].sum() > 0 and len(findings.clusters.table)
    findings.export_values(tmp_path / "values.tsv")
    assert "holds no subjects' values" in findings.note.plain_text


def test_a_view_survives_json():
    view = View("a/", "tfce", 0.01, "fa", (0, 1), 3, True, True, (1, 2, 3), "Coronal", True, True, "template", (0, 9))
    assert View.from_fields(json.loads(json.dumps(view.as_fields()))) == view


def test_a_fit_opens_on_the_map_that_was_in_view(viewer, qapp, tmp_path, settle):
    panel = DiffusionPanel(viewer)
    viewer.open(STORED / "tensor", plugin=PLUGIN)
    settle(panel)
    assert viewer.layers["fa (dwi, tensor)"].colormap.name == "gray" and panel.fields["dwi"].widget.value is None
    panel.results.map.setCurrentText("md")
    viewer.layers["md (dwi, tensor)"].contrast_limits = (0, 0.002)
    save(panel, tmp_path / "fit", settle)
    other = ViewerModel()
    other.open(tmp_path / "fit", plugin=PLUGIN)
    again = DiffusionPanel(other)
    settle(again)
    assert seen(other) == seen(viewer) and list(seen(other)[0]) == ["md (dwi, tensor)"]
    assert again.tabs.tabText(again.tabs.currentIndex()) == "Results" and again.results.map.count() == len(again.result)


def test_a_clustering_opens_with_its_table_and_its_selected_label(viewer, qapp, tmp_path, settle):
    panel = ClusterPanel(viewer)
    (labels,) = viewer.open(STORED / "kmeans", plugin=PLUGIN)
    settle(panel)
    labels.selected_label = 2
    save(panel, tmp_path / "clusters", settle)
    other = ViewerModel()
    other.open(tmp_path / "clusters", plugin=PLUGIN)
    again = ClusterPanel(other)
    settle(again)
    assert again.tabs.currentIndex() == 1 and len(other.layers) == 1
    assert (again.clusters.table.model().rowCount(), again.clusters.table.currentIndex().row()) == (2, 1)


def test_a_subjects_result_opens_on_the_mean_of_its_run(viewer, qapp, tmp_path, settle):
    data = np.random.default_rng(0).normal(100, 1, (60, 6, 8, 10)).astype(np.float32)
    data[:, 2, 3, 4] += 5 * ((np.arange(60) - 3) % 20 >= 10)
    bold = mg.Volume(data, AFFINE, name="bold (run)", tr=2)
    mg.save(mg.fmri.subject_test(bold, "rest 20, task 20", fwhm=0, n_permutations=50, device="cpu"), tmp_path / "out")
    viewer.open(tmp_path / "out", plugin=PLUGIN)
    panel = SubjectPanel(viewer)
    settle(panel)
    panel.findings.level.setValue(0.1)
    assert [layer.name for layer in viewer.layers if layer.visible] == ["anatomy (run)", "significant t (run)"]
    np.testing.assert_allclose(space.crosshair_of(viewer), mm((4, 3, 2)), atol=1e-3)
    assert [panel.tabs.isTabEnabled(page) for page in range(4)] == [True, True, False, False]
