"""The Regions panel, and the group test of its table."""

import nibabel
import numpy as np
import pandas as pd
import pytest
from napari.components import ViewerModel
from qtpy.QtCore import Qt
from scipy import stats

import napari_medgpu as mg
from napari_medgpu.plugin.layers import space
from napari_medgpu.plugin.panels import GroupPanel, RegionsPanel

pytestmark = pytest.mark.usefixtures("qapp")

AFFINE = nibabel.affines.from_matvec(np.diag([-2.0, 2, 2]), (8, -8, -6))
FRAMES = np.random.default_rng(0).normal(size=(8, 9, 7, 12)).astype(np.float32)  # in nibabel's order
FRAMES[1:4, 1:4, 1:4] += 3
LABELS = np.zeros(FRAMES.shape[:3], np.uint8)
LABELS[1:4, 1:4, 1:4] = 4
LABELS[5:8, 5:8, 3:6] = 9
MEANS = {label: FRAMES[label == LABELS].mean(axis=0) for label in (4, 9)}


@pytest.fixture
def atlas(write_scan, tmp_path):
    (tmp_path / "two_dseg.tsv").write_text("index\tname\n4\t=cube\n9\t<i>other</i>\n")
    return write_scan(LABELS, AFFINE, "two_dseg.nii")


def cells(table, column):
    return [table.model().index(row, column).data() for row in range(table.model().rowCount())]


def test_a_run_in_an_open_atlas_gives_a_table_time_courses_and_a_script(
    qtbot, viewer, write_scan, open_scan, atlas, run, tmp_path, fits_a_laptop
):
    open_scan(write_scan(FRAMES + 100, AFFINE, "bold.nii", tr=2))
    open_scan(atlas)
    panel = RegionsPanel(viewer)
    result = run(panel)
    page = panel.measures
    page.frame.setValue(3)
    assert (
        cells(page.regions, 5) == ["=cube", "<i>other</i>"] and cells(page.regions, 2)[1] == f"{MEANS[9][3] + 100:.4g}"
    )
    page.regions.picked.emit(1)
    np.testing.assert_allclose(page.line.getData(), [2 * np.arange(12), MEANS[9] + 100], rtol=1e-5)
    qtbot.waitUntil(lambda: np.allclose(space.crosshair_of(viewer), nibabel.affines.apply_affine(AFFINE, (6, 6, 4))))
    fits_a_laptop(panel)
    panel.export("time_courses", tmp_path / "courses.tsv")
    qtbot.waitUntil(lambda: not panel.busy)
    np.testing.assert_allclose(pd.read_csv(tmp_path / "courses.tsv", sep="\t")["<i>other</i>"], MEANS[9] + 100, 1e-5)
    names = {"viewer": viewer}
    exec(panel.script(), names)
    pd.testing.assert_frame_equal(names["result"].tables["regions"], result.tables["regions"])


def test_a_scanners_large_values_are_listed_without_an_exponent(viewer, write_scan, open_scan, atlas, run):
    open_scan(write_scan(FRAMES[..., 0] + 12000, AFFINE))
    open_scan(atlas)
    run(panel := RegionsPanel(viewer))
    assert cells(panel.measures.regions, 2) == [f"{MEANS[label][0] + 12000:,.0f}" for label in (4, 9)]


def test_spheres_and_drawn_labels_and_their_faults(viewer, write_scan, open_scan, run):
    scan = open_scan(write_scan(FRAMES[..., 0], AFFINE))
    panel = RegionsPanel(viewer)
    assert run(panel) is None and "No regions are chosen" in panel.report.plain_text
    viewer._new_labels()
    viewer.layers[-1].data[2, 3:5, 1] = 1
    assert run(panel).tables["regions"]["mean"][0] == pytest.approx(scan.data[2, 3:5, 1].mean())
    assert run(panel, labels="spheres") is None and "x, y and z" in panel.report.plain_text
    panel.choose(labels="500, 0, 0", radius=0)
    space.move_crosshair(viewer, (4, -2, 2))
    panel.regions.here_button.click()
    assert run(panel).tables["regions"]["mean"][1] == FRAMES[2, 3, 4, 0]
    assert cells(panel.measures.regions, 2)[0] == "" and "outside the image" in cells(panel.measures.regions, 5)[0]


@pytest.mark.parametrize("way", ["panel", "file"])
def test_the_group_panel_tests_a_table_of_regions_and_reopens_it(
    qtbot, viewer, write_scan, atlas, run, tmp_path, monkeypatch, way
):
    files = [write_scan(FRAMES[..., n], AFFINE, f"sub-{n + 1:02}.nii") for n in range(12)]
    regions, group = RegionsPanel(viewer), GroupPanel(viewer)
    run(regions, images=files, labels=atlas)
    regions.export("regions", tmp_path / "regions.tsv")
    qtbot.waitUntil(lambda: not regions.busy)
    table = regions.measured() if way == "panel" else tmp_path / "regions.tsv"
    run(group, maps=files, n_permutations=100, device="cpu")
    earlier = group.findings.layer
    result = run(group, maps=table, inference=("tfce",), n_permutations=100, device="cpu")
    assert not earlier.visible
    findings = group.findings
    qtbot.waitUntil(lambda: not (findings.busy or group.preview.busy))
    assert group.preview.report.plain_text.startswith("12 maps") and "1 of 2 regions" in findings.outcome.plain_text
    assert findings.clusters.table["t"][0] == pytest.approx(stats.ttest_1samp(MEANS[4], 0).statistic, rel=1e-4)
    qtbot.keyClick(findings.clusters, Qt.Key.Key_Down)
    np.testing.assert_allclose(findings.values.plot.dots.getData()[1], MEANS[9], atol=1e-5)
    names = {}
    exec(group.script(), names)
    pd.testing.assert_frame_equal(names["result"].tables["regions"], result.tables["regions"])
    dialog = group.make_figure()
    qtbot.waitUntil(lambda: not dialog.busy, timeout=60_000)
    assert not dialog.preview.pixmap().isNull()

    other = ViewerModel()
    monkeypatch.setattr("napari.current_viewer", lambda: other)
    for panel in (regions, group):
        panel.save_result(tmp_path / type(panel).__name__)
        qtbot.waitUntil(lambda panel=panel: not panel.busy)
        other.open(tmp_path / type(panel).__name__, plugin="napari-medgpu")
    regions, group = RegionsPanel(other), GroupPanel(other)
    qtbot.waitUntil(lambda: None not in (regions.result, group.result) and not group.findings.busy)
    assert regions.measures.image.count() == 12 and group.findings.values.caption.plain_text == "<i>other</i>"


def test_a_saved_tests_clusters_are_regions(viewer, write_scan, run, tmp_path):
    maps = write_scan(FRAMES, AFFINE)
    mg.save(tested := mg.fmri.group_test(maps, n_permutations=100, device="cpu"), tmp_path / "tested")
    table = run(RegionsPanel(viewer), images=[maps], labels=tmp_path / "tested").tables["regions"]
    expected = FRAMES[tested["cluster_labels"].data.T == 1].mean(axis=0)
    np.testing.assert_allclose(table[table["label"] == 1]["mean"], expected, rtol=1e-5)
