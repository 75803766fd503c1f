"""What the user paints on a result is saved with it, and survives the next run."""

import nibabel
import numpy as np
import pandas
import pytest

import napari_medgpu as mg
from napari_medgpu.core.result import Map, Record
from napari_medgpu.plugin.layers import peak_marker
from napari_medgpu.plugin.panels.cluster.panel import ClusterPanel

pytestmark = pytest.mark.usefixtures("qapp")

SLABS = np.broadcast_to(np.arange(12)[:, None, None] // 4, (12, 10, 8))
VOXEL_MM3 = 24


@pytest.fixture
def panel(viewer, write_scan, open_scan, oblique, run):
    open_scan(write_scan((100 * SLABS + np.random.default_rng(0).normal(size=SLABS.shape)).astype("f4"), oblique))
    panel = ClusterPanel(viewer)
    run(panel, method="kmeans", k=3, device="cpu")
    return panel


def paint(layer):
    """A new label, an erased voxel and a voxel that changes its cluster."""
    for index, label in (((0, 0, 0), 9), ((0, 0, 1), 9), ((1, 2, 3), 0), ((2, 2, 2), layer.data[2, 2, 2] % 3 + 1)):
        layer.data_setitem(tuple(np.array(index)[:, None]), label)


def assert_saved(folder, layer, computed):
    labels = np.asarray(nibabel.load(folder / "labels.nii.gz").dataobj).T
    np.testing.assert_array_equal(labels, mg.from_layer(layer).data)
    np.testing.assert_array_equal(nibabel.load(folder / "labels_unedited.nii.gz").dataobj, computed.T)
    assert (labels != computed).sum() == 4
    table = pandas.read_csv(folder / "clusters.tsv", sep="\t")
    assert table["label"].tolist() == [1, 2, 3, 9]
    assert table["voxels"].tolist() == [(labels == label).sum() for label in (1, 2, 3, 9)]
    assert table["voxels_unedited"].tolist() == [320, 320, 320, 0]
    np.testing.assert_allclose(table["volume_mm3"], table["voxels"] * VOXEL_MM3, rtol=1e-5)
    saved = mg.load(folder)
    assert saved.summary["voxels"] == SLABS.size - 1 and "edited by hand" in saved.warnings[-1]


def test_paint_is_saved_with_the_result_and_its_table_is_counted_again(panel, viewer, qtbot, tmp_path):
    scan, layer = viewer.layers
    paint(layer)
    panel.save_result(tmp_path / "result")
    qtbot.waitUntil(lambda: not panel.busy)
    assert_saved(tmp_path / "result", layer, panel.result["labels"].data)
    panel.export("clusters", tmp_path / "table.tsv")
    qtbot.waitUntil(lambda: not panel.busy)
    assert (tmp_path / "table.tsv").read_text() == (tmp_path / "result" / "clusters.tsv").read_text()
    again = mg.cluster.predict(mg.from_layer(scan), tmp_path / "result", device="cpu")
    np.testing.assert_array_equal(again["labels"].data, panel.result["labels"].data)


def test_painted_labels_that_are_saved_over_those_of_a_result_take_its_table_along(panel, open_scan, tmp_path):
    mg.save(panel.result, tmp_path / "result")
    layer = open_scan(tmp_path / "result")
    paint(layer)
    layer.save(str(tmp_path / "result" / "labels.nii.gz"))
    assert_saved(tmp_path / "result", layer, panel.result["labels"].data)


def test_the_next_run_keeps_a_painted_layer_and_updates_one_whose_paint_was_undone(panel, viewer, run, qtbot, tmp_path):
    layer = viewer.layers[-1]
    layer.fill((0, 0, 0), 9)
    layer.undo()
    run(panel, k=2)
    assert viewer.layers[1:] == [layer] and layer.data.max() == 2
    paint(layer)
    painted = layer.data.copy()
    run(panel, k=3)
    assert [item.name for item in viewer.layers] == ["scan", "labels (scan) edited", "labels (scan)"]
    np.testing.assert_array_equal(layer.data, painted)
    assert not layer.visible
    panel.save_result(tmp_path / "result")
    qtbot.waitUntil(lambda: not panel.busy)
    assert list(mg.load(tmp_path / "result")) == ["labels"]  # the paint belongs to the run before


def test_edited_images_and_points_are_kept_too(viewer):
    def show(**values):
        volumes = [mg.Volume(np.full((3, 4, 5), value), np.eye(4), name=name) for name, value in values.items()]
        source = mg.Volume(np.zeros((3, 4, 5)), np.eye(4), name="scan")
        maps = [Map(volume, "scalar", "") for volume in volumes]
        return mg.show(Record("test").result(source, maps, device="", settings={}, summary={}), viewer)

    show(a=1.0, b=2.0)
    viewer.layers["a (scan)"].data[0] = 7
    viewer.layers["b (scan)"].data = viewer.layers["b (scan)"].data * 4
    (layer,) = show(a=3.0)
    tops = {item.name: item.data.max() for item in viewer.layers}
    assert tops == {"a (scan) edited": 7, "b (scan) edited": 8, "a (scan)": 3}
    peak_marker.go_to((1, 1, 1), layer, viewer)
    viewer.layers["peak"].add([0, 0, 0])
    peak_marker.go_to((2, 2, 2), layer, viewer)
    peak_marker.unmark(viewer)
    assert len(viewer.layers["peak edited"].data) == 2 and "peak" not in viewer.layers


def test_an_array_that_a_script_changes_and_shows_again_keeps_its_one_layer(viewer):
    volume = mg.Volume(np.zeros((3, 4, 5)), np.eye(4))
    mg.show(volume, viewer)
    volume.data[0] = 1
    mg.show(volume, viewer)
    assert len(viewer.layers) == 1
