"""The values at the crosshair, and the names of regions."""

import nibabel
import numpy as np
import pytest

import napari_medgpu as mg
from napari_medgpu.core.volume import Header
from napari_medgpu.plugin.layers import space
from napari_medgpu.plugin.panels.viewer.panel import ViewerPanel

MNI_6MM = nibabel.affines.from_matvec(6 * np.eye(3), (-90, -126, -72))
NAMES = "index\tname\n1\tLeft <b>half</b>\n2\tRight half\n"


@pytest.fixture
def panel(qtbot, viewer):
    qtbot.addWidget(made := ViewerPanel(viewer))
    made.show()
    return made


@pytest.fixture
def read_at(qtbot, viewer, panel):
    def read(*point_mm):
        qtbot.wait(1)
        space.move_crosshair(viewer, point_mm)
        qtbot.wait(1)
        return dict(panel.readout.readings)

    return read


@pytest.fixture
def halves(write_scan):
    labels = np.ones((31, 37, 31), np.uint8)
    labels[16:] = 2
    return write_scan(labels, MNI_6MM, "space-MNI152NLin6Asym_dseg.nii.gz")


def map_in(space_name):
    affine = nibabel.affines.from_matvec(8 * np.eye(3), (-80, -112, -64))
    return mg.Volume(np.ones((20, 24, 21), np.float32), affine, name="map").knowing(entities={"space": space_name})


def test_each_visible_layer_gives_its_own_voxel_in_the_frame_in_view(viewer, read_at, oblique):
    fine = nibabel.affines.from_matvec(np.eye(3), (0, -40, 20))
    t1 = np.arange(30 * 40 * 30).reshape(30, 40, 30)
    run = np.arange(4 * 5 * 6 * 7, dtype=np.float32).reshape(4, 5, 6, 7) / 4
    mg.show(mg.Volume(t1, fine, name="T1"), viewer)
    mg.show(mg.Volume(t1, fine, name="hidden"), viewer)[0].visible = False
    mg.show(mg.Volume(run, oblique, name="bold", tr=2.0), viewer)
    viewer.dims.set_point(0, 4.0)
    point = (oblique @ (5, 3, 2, 1))[:3]
    i, j, k = np.rint(point - fine[:3, 3]).astype(int)
    assert read_at(*point) == {"bold": f"{run[2, 2, 3, 5]:g}", "T1": str(t1[k, j, i])}
    assert read_at(0, -40, 20) == {"bold": "outside", "T1": "0"}


def test_halfway_between_two_slices_the_readout_and_the_planes_give_the_one_on_the_canvas(viewer, panel, read_at):
    values = np.arange(6, dtype=np.uint8)[:, None, None] * np.ones((6, 6, 6), np.uint8)
    (layer,) = mg.show(mg.Volume(values, np.diag([2, 2, 2, 1]), name="map"), viewer)
    layer.contrast_limits = (0, 5)
    for z in (1, 3, 5, 7):
        text = read_at(4, 4, z)["map"]
        on_canvas = layer.get_value(viewer.dims.point, world=True)
        picture = panel.other_planes.panes["Axial"]._picture(layer)
        assert int(text) == on_canvas == picture.image.pixelColor(1, 1).red() / 51


@pytest.mark.parametrize("signs", [(1, 1, 1), (-1, 1, -1)])
def test_midway_between_two_regions_the_readout_names_the_one_that_is_measured(viewer, read_at, signs):
    labels = np.arange(1, 65, dtype=np.uint8).reshape(4, 4, 4)
    affine = nibabel.affines.from_matvec(np.diag(signs), -np.array(signs))
    atlas = mg.regions.atlas(mg.Volume(labels, affine, name="atlas"), {n: f"region {n}" for n in range(1, 65)})
    mg.show(atlas, viewer)
    for point in ((0.5, 0.5, 0.5), (-0.5, -0.5, -0.5)):
        voxel = mg.Volume(np.ones((1, 1, 1)), nibabel.affines.from_matvec(np.eye(3), point))
        table = mg.regions.measure(voxel, atlas).tables["regions"].query("voxels > 0")
        assert read_at(*point)["atlas"] == f"{table['name'].item()} ({table['label'].item()})"


def test_a_frame_on_disk_is_read_once_however_the_crosshair_moves(viewer, panel, read_at):
    import dask.array

    def read(block, block_id):
        frames.append(block_id[0])
        return block

    frames = []
    values = np.arange(3 * 6**3, dtype=np.float32).reshape(3, 6, 6, 6)
    lazy = dask.array.from_array(values, chunks=(1, 6, 6, 6)).map_blocks(read, meta=np.float32([]))
    mg.show(mg.Volume(lazy, np.eye(4), name="run", tr=1.0), viewer)
    viewer.dims.set_point(0, 2)
    assert read_at(1, 2, 3) == {"run": f"{values[2, 3, 2, 1]:g}"}
    viewer.dims.set_point(3, 0)
    frames.clear()
    panel.read_crosshair()
    for pane in panel.other_planes.panes.values():
        pane.grab()
    assert not frames


def test_a_dropped_atlas_names_a_map_in_its_space_and_no_other(viewer, panel, read_at, open_scan, halves):
    halves.with_name("space-MNI152NLin6Asym_dseg.tsv").write_text(NAMES)
    mg.show(map_in("MNI152NLin2009cAsym"), viewer)
    open_scan(halves).name = "atlas"
    assert read_at(40, 0, 0)["atlas"] == "Right half (2)"
    assert read_at(-40, 0, 0)["atlas"] == "Left <b>half</b> (1)" and "&lt;b&gt;half" in panel.readout.text()
    (native,) = mg.show(map_in("T1w").with_data(np.ones((19, 24, 21)), name="native"), viewer)
    assert read_at(40, 0, 0)["atlas"] == "not named: the image is in another space"
    native.visible = False
    assert read_at(40, 0, 0)["atlas"] == "Right half (2)"


def test_names_are_attached_to_labels_and_saved_with_them(qtbot, viewer, panel, read_at, open_scan, halves, tmp_path):
    layer = open_scan(halves)
    layer.name = "atlas"
    assert read_at(40, 0, 0) == {"atlas": "2"}
    (tmp_path / "other.tsv").write_text("index\tname\n7\tA\n8\tB\n")
    panel.atlas.name_regions(tmp_path / "other.tsv")
    assert "other.tsv" in panel.atlas.report.plain_text and read_at(40, 0, 0) == {"atlas": "2"}
    (tmp_path / "names.tsv").write_text(NAMES)
    panel.atlas.name_regions(tmp_path / "names.tsv")
    assert read_at(40, 0, 0) == {"atlas": "Right half (2)"}
    layer.save(str(tmp_path / "named.nii.gz"))
    assert mg.load(tmp_path / "named.nii.gz").known.label_names[2] == "Right half"


@pytest.mark.parametrize("space_name", ["MNI152NLin2009cAsym", "T1w"])
def test_an_atlas_is_added_by_name_unless_it_lies_in_another_space(
    qtbot, viewer, panel, read_at, halves, monkeypatch, space_name
):
    import pandas
    from nilearn import datasets

    fetched = {"maps": str(halves), "lut": pandas.DataFrame({"index": [0, 1, 2], "name": ["none", "L", "R"]})}
    monkeypatch.setattr(datasets, "fetch_atlas_aal", lambda **options: fetched)
    mg.show(map_in(space_name), viewer)
    panel.atlas.choice.textActivated.emit("aal")
    qtbot.waitUntil(lambda: not panel.atlas.busy)
    if space_name == "T1w":
        assert "not in the space of map" in panel.atlas.report.plain_text and len(viewer.layers) == 1
    else:
        assert read_at(40, 0, 0) == {"aal": "R (2)", "map": "1"}


def test_a_real_atlas_names_the_hand_area_beneath_a_motor_map(qtbot, viewer, panel, read_at, open_scan, data):
    statistic = open_scan(data("files/nifti/motor_zmap_10426.nii.gz"))
    panel.atlas.add(data("anatomy/atlases/schaefer200.nii.gz"))
    qtbot.waitUntil(lambda: not panel.atlas.busy, timeout=30_000)
    assert "RH_SomMot" in read_at(39, -22, 58)["schaefer200"] and viewer.layers[-1] is statistic


def test_the_panel_turns_the_slices_to_a_layer_and_back(qtbot, viewer, panel, oblique):
    (t1,) = mg.show(map_in("T1w"), viewer)
    qtbot.wait(1)
    assert panel.axes.isHidden()
    (mask,) = mg.show(mg.Volume(np.ones((5, 6, 7), np.uint8), oblique, name="mask", header=Header(1)), viewer)
    qtbot.wait(1)
    box = panel.axes.box
    for number, text, tilted in ((1, "mask (20°)", t1), (0, "the scanner's axes", mask)):
        box.activated.emit(number)
        qtbot.wait(1)
        assert box.currentText() == text and [layer for layer in viewer.layers if space.is_tilted(layer)] == [tilted]


def test_a_layers_source_is_named_only_where_it_tells_two_apart(viewer, read_at):
    for value, name in enumerate(["significant t (contrasts_30, mean)", "fa (a, tensor)", "fa (b, tensor)"]):
        mg.show(mg.Volume(np.full((4, 4, 4), value), np.eye(4), name=name), viewer)
    assert read_at(1, 1, 1) == {"significant t": "0", "fa (a, tensor)": "1", "fa (b, tensor)": "2"}
