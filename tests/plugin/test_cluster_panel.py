"""The clustering panel: each method, from layers to plots, tables and scripts."""

import inspect

import numpy as np
import pandas
import pytest
from qtpy.QtCore import QPointF, Qt

import napari_medgpu as mg
from napari_medgpu.core.gradients import Gradients
from napari_medgpu.plugin.panels.cluster.panel import ClusterPanel

pytestmark = pytest.mark.usefixtures("qapp")

SHAPE = (12, 10, 8)
TRUTH = np.broadcast_to(np.arange(12)[:, None, None] // 4, SHAPE)  # three slabs, in nibabel's order
NOISE = np.random.default_rng(0).normal(size=(*SHAPE, 20))
COURSES = np.random.default_rng(1).normal(size=(3, 20))
SLAB_MM3 = 4 * 10 * 8 * 24


def script_result(panel):
    names = {"viewer": panel.viewer}
    exec(panel.script(), names)
    return names["result"]


def label_at(layer, point):
    return layer.data[tuple(np.rint(layer.world_to_data(point)).astype(int))]


@pytest.fixture
def bold(write_scan, open_scan, oblique):
    return open_scan(write_scan((100 + 10 * COURSES[TRUTH] + NOISE).astype(np.float32), oblique, "bold.nii", tr=2))


@pytest.fixture
def export(qtbot, tmp_path):
    def through(panel, name):
        panel.export(name, tmp_path / "table.tsv")
        qtbot.waitUntil(lambda: not panel.busy)
        return pandas.read_csv(tmp_path / "table.tsv", sep="\t")

    return through


@pytest.mark.parametrize("method", mg.cluster.__all__)
def test_each_method_has_the_options_and_defaults_of_its_function_and_fits_a_laptop(
    method, viewer, bold, fits_a_laptop
):
    panel = ClusterPanel(viewer)
    panel.choose(method=method)
    parameters = inspect.signature(getattr(mg.cluster, method)).parameters
    assert parameters.keys() - panel.fields.keys() == {"progress"}
    for name in panel.fields.keys() - set(panel._idle()):
        if (default := parameters[name].default) is not inspect.Parameter.empty:
            assert panel.fields[name].value(bold) == (
                range(2, default + 1) if (method, name) == ("sweep", "k") else default
            )
    panel.more_button.click()
    fits_a_laptop(panel)


def test_a_run_is_offered_parcels_though_its_mask_was_opened_last(viewer, bold):
    viewer.add_labels(np.ones(bold.data.shape[1:], np.uint8))
    assert ClusterPanel(viewer).declaration.name == "cluster.parcels"


@pytest.mark.parametrize(
    "options",
    [
        {"method": "tissues", "smoothness": 0.2},
        {"method": "parcels", "k": 5, "connected": True},
        {"method": "compress", "k": 4, "components": 2},
        {"method": "sweep", "k": range(3, 8, 2), "metric": "correlation", "split": "frames"},
        {"method": "kmeans", "k": 5, "init": "lbg", "position_weight": 0.5},
        {"method": "kmeans", "metric": "subspace", "components": 1, "init": "lbg", "position_weight": 0.5},
    ],
    ids=lambda options: options["method"],
)
def test_the_script_repeats_a_run_without_napari(options, viewer, bold, run):
    panel = ClusterPanel(viewer)
    result = run(panel, **options, seed=3, device="cpu")
    assert result is not None, panel.report.plain_text
    assert "from_layer" not in panel.script()
    again = script_result(panel)
    assert (again.operator, again.settings) == (f"cluster.{options['method']}", result.settings)
    for name in result:
        np.testing.assert_array_equal(again[name], result[name])
        panel.clusters.show_map(name)
        (seen,) = [layer for layer in viewer.layers if layer.visible and layer is not bold]
        np.testing.assert_array_equal(mg.from_layer(seen), result[name])


def test_tissues_of_two_layers_in_different_units(viewer, write_scan, open_scan, oblique, run, export, real_device):
    fa = open_scan(write_scan(np.array([0.1, 0.2, 0.8])[TRUTH] + 0.01 * NOISE[..., 0], oblique, "fa.nii"))
    md = open_scan(write_scan(np.array([3e-3, 1e-3, 1e-3])[TRUTH] + 1e-5 * NOISE[..., 1], oblique, "md.nii"))
    panel = ClusterPanel(viewer)
    run(panel, data=[fa, md], device=real_device)
    labels = viewer.layers["labels (fa and 1 more, tissues)"]
    np.testing.assert_array_equal(mg.from_layer(labels).data.T, TRUTH + 1)
    np.testing.assert_allclose(labels.features["volume_mm3"], SLAB_MM3, rtol=1e-5)
    np.testing.assert_allclose(labels.features["centre_0"], [0.1, 0.2, 0.8], atol=0.005)
    np.testing.assert_allclose(export(panel, "clusters")["centre_1"], [3e-3, 1e-3, 1e-3], rtol=0.01)
    labels.selected_label = 3
    np.testing.assert_allclose(panel.clusters.plot.selected.yData, [1, 1 / 3], atol=0.01)
    rows = panel.clusters.table.model()
    assert [rows.headerData(column, Qt.Orientation.Horizontal) for column in (2, 3)] == ["fa", "md"]
    assert [rows.index(2, column).data() for column in (0, 1, 2)] == ["3", "7,680", "0.8"]


def test_the_time_course_follows_the_selected_parcel(viewer, bold, run, export):
    panel = ClusterPanel(viewer)
    run(panel, k=3, device="cpu")
    labels, page = viewer.layers["labels (bold, parcels)"], panel.clusters
    labels.show_selected_label = True
    for label in (3, 2, 1):
        index = np.argwhere(labels.data == label)[0]
        page.pick((0, *labels.data_to_world(index)))
        assert (labels.selected_label, page.table.currentIndex().row()) == (label, label - 1)
        np.testing.assert_array_equal(page.plot.selected.xData, 2 * np.arange(20))
        np.testing.assert_allclose(page.plot.selected.yData, bold.data[:, labels.data == label].mean(axis=1), rtol=1e-5)
    np.testing.assert_allclose(export(panel, "time_courses")["parcel_1"], page.plot.selected.yData)
    page.pick((0, 1e4, 0, 0))
    assert labels.selected_label == 1
    for label in (2, 3):
        page.table.clicked.emit(page.table.model().index(label - 1, 0))
        assert labels.selected_label == label_at(labels, viewer.dims.point) == label
    labels.selected_label = 9
    assert page.plot.selected is None and "no cluster" in page.caption.plain_text


def test_a_fits_directions_come_with_its_fa_and_keep_their_colours(viewer, run, oblique):
    bvecs = np.random.default_rng(0).normal(size=(13, 3))
    bvecs /= np.linalg.norm(bvecs, axis=1, keepdims=True)
    bvals, axes = np.array([0] + [1000] * 12), TRUTH.T.copy()
    along = np.where(np.arange(8)[:, None, None] < 2, 0.02e-3, 1.4e-3)  # two slices are nearly isotropic
    signal = np.exp(-bvals[:, None, None, None] * (0.3e-3 + along * bvecs[:, axes] ** 2))
    dwi = mg.Volume(signal, oblique, name="dwi", gradients=Gradients(bvals, bvecs))
    fit = mg.dmri.fit(dwi, model="tensor", device="cpu")
    mg.show(fit, viewer)
    panel = ClusterPanel(viewer)
    result = run(panel, method="directions", device="cpu")
    assert result.summary["voxels"] == 6 * 10 * 12
    np.testing.assert_array_equal(script_result(panel)["labels"], result["labels"])
    labels = viewer.layers.selection.active
    for slab in range(3):
        (label,) = np.unique(result["labels"].data[2:, :, 4 * slab : 4 * slab + 4])
        np.testing.assert_allclose(
            labels.get_color(label)[:3], abs(fit["direction"].data[:, 5, 0, 4 * slab]), atol=0.01
        )
    panel.choose(method="tissues")
    assert not panel.fields["data"].widget.value.rgb and panel.fields["mask"].value(None) is None


def test_a_mask_above_a_level_in_another_voxel_order(viewer, bold, write_scan, open_scan, oblique, run):
    flip = np.diag([-1.0, 1, 1, 1])
    flip[0, 3] = SHAPE[0] - 1
    level = open_scan(write_scan((100.0 * TRUTH[::-1] - 600).astype(np.float32), oblique @ flip, "ct.nii"))
    panel = ClusterPanel(viewer)
    result = run(panel, method="kmeans", data=bold, mask=(level, -550), k=2, device="cpu")
    for found in (result, script_result(panel)):
        np.testing.assert_array_equal(found["labels"].data.T > 0, TRUTH > 0)


def test_compression_gives_its_error_and_ratio(viewer, bold, run):
    panel = ClusterPanel(viewer)
    run(panel, method="compress", k=3, device="cpu")
    rebuilt = viewer.layers["reconstruction (bold, compress)"]
    assert rebuilt.visible and rebuilt.contrast_limits == bold.contrast_limits
    figures = dict(line.split(": ") for line in panel.report.plain_text.splitlines()[1:])
    assert float(figures["RMS error"]) == pytest.approx(np.sqrt(np.mean((rebuilt.data - bold.data) ** 2)), rel=1e-3)
    assert float(figures["compression ratio"]) == pytest.approx(32 * 960 * 20 / (2 * 960 + 32 * 3 * 20), rel=1e-3)
    run(panel, method="parcels", k=3)
    assert not rebuilt.visible and panel.result.source == "bold"


def test_a_click_on_the_sweep_takes_that_k_with_the_sweeps_settings(viewer, bold, run, qtbot, export):
    panel = ClusterPanel(viewer)
    qtbot.addWidget(panel)
    panel.show()
    swept = run(panel, method="sweep", k=6, metric="correlation", seed=4, device="cpu").tables["sweep"]
    page, labels = panel.sweep, viewer.layers["labels (bold)"]
    assert page.isVisible() and labels.data.max() == 3
    np.testing.assert_array_equal(page.curves["silhouette"].yData, swept["silhouette"])
    panel.choose(metric="euclidean", seed=0)
    plot = page.plots["stability"]
    qtbot.wait(50)
    place = plot.mapFromScene(plot.getViewBox().mapViewToScene(QPointF(5.2, 0.8)))
    qtbot.mouseClick(plot.viewport(), Qt.MouseButton.LeftButton, pos=place)
    qtbot.waitUntil(lambda: not panel.busy)
    assert page.isVisible() and "k = 5" in page.caption.plain_text
    assert len(viewer.layers) == 2 and labels.data.max() == 5
    assert panel.result.summary["squared_error"] == pytest.approx(swept["squared_error"][3], rel=1e-9)
    np.testing.assert_array_equal(script_result(panel)["labels"], mg.from_layer(labels))
    pandas.testing.assert_frame_equal(export(panel, "sweep"), swept)
    viewer.layers.remove(bold)
    panel.take(4)
    assert "bold was closed" in panel.report.plain_text


def test_saved_centres_label_another_scan(viewer, bold, run, qtbot, tmp_path):
    panel = ClusterPanel(viewer)
    assert run(panel, method="predict", device="cpu") is None and "No centres" in panel.report.plain_text
    run(panel, method="kmeans")
    panel.save_result(tmp_path / "fit")
    qtbot.waitUntil(lambda: not panel.busy)
    other = viewer.add_image(bold.data[..., ::-1].copy(), name="other")
    result = run(panel, method="predict", data=other)
    np.testing.assert_array_equal(viewer.layers[-1].data, viewer.layers["labels (bold)"].data[..., ::-1])
    np.testing.assert_array_equal(script_result(panel)["labels"], result["labels"])


def test_closed_and_renamed_layers_are_made_again(viewer, bold, run):
    panel = ClusterPanel(viewer)
    run(panel, method="tissues", device="cpu")
    kept = viewer.layers[-1]
    kept.name = "mine"
    run(panel, k=2)
    assert kept.visible and kept.data.max() == 3
    kept.selected_label = 3
    assert panel.clusters.table.currentIndex().row() == 0
    viewer.layers.pop()
    panel.clusters.show_map("labels")
    viewer.layers[-1].selected_label = 2
    assert panel.clusters.table.currentIndex().row() == 1


def test_wrong_inputs_get_their_remedy_in_place(viewer, bold, run, qtbot, tmp_path):
    (other,) = mg.show(mg.Volume(NOISE[..., 0], np.eye(4), name="other"), viewer)
    panel = ClusterPanel(viewer)
    for choices, message in [
        ({"method": "tissues", "data": [bold, other]}, "not on the grid"),
        ({"method": "directions", "data": bold}, "direction map of a diffusion fit"),
        ({"method": "parcels", "data": other}, "Give a run"),
        ({"method": "sweep", "k": range(5, 3)}, "smaller one first"),
        ({"method": "kmeans", "k": 5000}, "Lower k"),
        ({"k": 2, "mask": (other, 99)}, "other above 99 is empty"),
        ({"mask": (other, "high")}, "must be a number"),
        ({"method": "predict", "mask": None, "fitted": tmp_path}, "cannot be read"),
    ]:
        assert run(panel, **choices, device="cpu") is None and message in panel.report.plain_text
    assert len(viewer.layers) == 2
    run(panel, method="kmeans")
    panel.export("clusters", tmp_path / "bold.nii" / "table.tsv")
    qtbot.waitUntil(lambda: not panel.busy)
    assert isinstance(panel.error, mg.MedGPUError) and panel.result is not None


def test_files_are_clustered_without_being_opened(viewer, write_scan, oblique, run):
    paths = [write_scan(10.0 * TRUTH + NOISE[..., n], oblique, f"t{n}.nii.gz") for n in (1, 2)]
    panel = ClusterPanel(viewer)
    result = run(panel, data=paths, device="cpu")
    (labels,) = viewer.layers
    np.testing.assert_array_equal(mg.from_layer(labels).data.T, TRUTH + 1)
    np.testing.assert_array_equal(script_result(panel)["labels"], result["labels"])
    assert panel.clusters.table.model().headerData(3, Qt.Orientation.Horizontal) == "t2"


@pytest.mark.parametrize("shape", [(9, 8), (9, 8, 3), (1, 9, 8)], ids=["2D", "colour", "one slice"])
def test_a_row_of_a_plain_array_goes_to_its_centroid(shape, viewer, run):
    image = viewer.add_image(np.ones(shape, np.uint8), rgb=shape[-1] == 3, translate=(30, 40))
    panel = ClusterPanel(viewer)
    run(panel, method="kmeans", data=image, k=2, position_weight=1, device="cpu")
    for label in (2, 1):
        panel.clusters.table.picked.emit(label)
        assert label_at(viewer.layers[-1], viewer.dims.point) == label
