"""The Viewer panel, on a viewer without a canvas."""

import napari.settings
import nibabel
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from napari.errors import MultipleReaderError
from scipy import ndimage

import napari_medgpu as mg
from napari_medgpu.core.result import Map
from napari_medgpu.core.volume import Header
from napari_medgpu.filters import regrid
from napari_medgpu.plugin.layers import colours
from napari_medgpu.plugin.layers.layer_data import colour_data
from napari_medgpu.plugin.layers.to_layers import lone_map_data
from napari_medgpu.plugin.panels.viewer.panel import ViewerPanel
from napari_medgpu.plugin.panels.viewer.position import parse_point

STRAIGHT = nibabel.affines.from_matvec(np.diag([1.5, 1.5, 1.5]), (5, -40, 20))


@pytest.fixture
def panel(qtbot, viewer):
    qtbot.addWidget(made := ViewerPanel(viewer))
    made.show()
    return made


@pytest.fixture
def add(qapp, viewer, panel):
    """Shows a volume, and lets the panel take note."""

    def show(values, affine, **options):
        (layer,) = mg.show(mg.Volume(values, affine, **options), viewer)
        qapp.processEvents()
        return layer

    return show


def overlay_data(volume):
    return lone_map_data(Map(volume, "statistic", "", threshold=colours.first_threshold(volume), two_sided=True))


def noise(*shape):
    return np.random.default_rng(0).normal(size=shape).astype(np.float32)


def letters(viewer):
    """Left, right, top and bottom."""
    edges = [f"medgpu_{edge}" for edge in ("middle_left", "middle_right", "top_center", "bottom_center")]
    overlays = viewer.canvas.overlays
    return "".join(overlays[edge].text for edge in edges if edge in overlays and overlays[edge].visible)


def point_at(viewer, layer, value):
    viewer.cursor.position = tuple(layer.data_to_world(np.argwhere(np.asarray(layer.data) == value)[0]))


def resample_to_match(qtbot, panel):
    panel.match.run_button.click()
    qtbot.waitUntil(lambda: not panel.match.busy, timeout=60_000)
    qtbot.wait(1)
    return panel.viewer.layers.selection.active


@pytest.mark.parametrize("frames", [(), (3,)])
def test_planes_and_conventions(viewer, panel, add, oblique, frames):
    add(noise(*frames, 5, 6, 7), oblique)
    for convention, expected in enumerate([("RLAP", "RLSI", "APSI"), ("LRAP", "LRSI", "APSI")]):
        panel.convention.setCurrentIndex(convention)
        for plane, edges in zip(panel.planes.values(), expected, strict=True):
            plane.click()
            assert letters(viewer) == edges
            assert [other for other in panel.planes.values() if other.isChecked()] == [plane]
    panel.planes["Axial"].click()
    viewer.scene.camera.orientation2d = ("up", "right")
    assert letters(viewer) == "RLPA" and panel.convention.currentText().startswith("Radiological")
    if frames:
        viewer.dims.order = (1, 2, 0, 3)
        assert letters(viewer) == "RL"
    panel.close()
    viewer.dims.roll()
    assert not letters(viewer)


def test_the_convention_outlasts_the_layers(qapp, viewer, panel, add):
    add(noise(5, 6, 7), STRAIGHT)
    panel.convention.setCurrentIndex(1)
    panel.planes["Sagittal"].click()
    viewer.layers.clear()
    qapp.processEvents()
    add(noise(5, 6, 7), STRAIGHT)
    panel.planes["Axial"].click()
    assert letters(viewer) == "LRAP"


@pytest.mark.parametrize("options", [{"affine": None}, {"affine": STRAIGHT, "header": Header(sform_code=0)}])
def test_no_letters_are_made_up(viewer, panel, add, options):
    add(noise(5, 6, 7), **options)
    assert not letters(viewer) and "Nothing is known of left and right" in panel.orientation_warning.plain_text


def test_the_cursor_is_given_in_true_millimetres_and_a_coordinate_is_found(viewer, panel, add, oblique):
    values = noise(4, 5, 6, 7)
    layer = add(values, oblique, tr=2.0, name="bold")
    x, y, z = nibabel.affines.apply_affine(oblique, (6, 1, 3))
    point_at(viewer, layer, values[0, 3, 1, 6])
    assert panel.position.readout.text() == f"x {x:.1f}    y {y:.1f}    z {z:.1f}  mm\nvoxel 6, 1, 3 of bold"
    viewer.dims.set_point(0, 4.0)
    panel.position.entry.setText(f"{x}, {y}, {z}")
    panel.position.go_button.click()
    assert layer.data[tuple(np.rint(layer.world_to_data(viewer.dims.point)).astype(int))] == values[2, 3, 1, 6]
    panel.refresh()
    assert "voxel 6, 1, 3" in panel.position.readout.text()
    before = viewer.dims.point
    panel.position.entry.setText("1e99 0 0")
    panel.position.go_button.click()
    assert "No layer in sight reaches" in panel.position.report.plain_text and viewer.dims.point == before


@pytest.mark.parametrize(
    "text",
    [
        "-38 22.5 56",
        "(-38,22.5,56)",
        "\N{MINUS SIGN}38; 22,5; +56",
        "-38\t22,5\t56\n",
        "-38, 22,5, 56",
        "X = \N{EN DASH} 38, Y = 22.5, Z = 56 mm",
    ],
)
def test_coordinates_are_read_as_people_write_them(text):
    assert parse_point(text) == (-38, 22.5, 56)


@given(st.text("0123456789+-.,; exyzmnaif", max_size=14))
def test_other_text_gives_three_numbers_or_a_message(text):
    try:
        point = parse_point(text)
    except mg.MedGPUError:
        return
    assert len(point) == 3 and np.isfinite(point).all()


@pytest.mark.parametrize("text", ["", "1,2,3,4", "1 2", "nan 0 0", "1 2 3 4", "1 2 three"])
def test_what_is_no_coordinate_is_refused(text):
    with pytest.raises(mg.MedGPUError, match="such as"):
        parse_point(text)


def test_the_time_course_is_that_of_the_place_under_the_cursor_on_a_layer_with_another_tilt(
    qtbot, viewer, panel, add, oblique
):
    run, t1 = noise(9, 5, 6, 7), noise(20, 30, 16)
    add(run, oblique, tr=2.5, name="bold")
    layer = add(t1, STRAIGHT, name="T1")
    i, j, k = np.rint(np.linalg.solve(STRAIGHT, oblique @ (2, 4, 3, 1))[:3]).astype(int)
    point_at(viewer, layer, t1[k, j, i])
    viewer.cursor.position = (0, *viewer.cursor.position[-3:])
    qtbot.waitUntil(lambda: "voxel 2, 4, 3" in panel.time_course.caption.plain_text)
    times, values = panel.time_course.line.getData()
    np.testing.assert_array_equal([times, values], [2.5 * np.arange(9), run[:, 3, 4, 2]])


def test_a_ct_window(panel, add):
    layer = add((1000 * noise(5, 6, 7)).astype(np.int16), STRAIGHT)
    first, windows = layer.contrast_limits, panel.contrast.windows
    windows.activated.emit(windows.findText("CT lung (-600 / 1500)"))
    assert layer.contrast_limits == [-1350, 150] and windows.currentText().startswith("CT lung")
    windows.activated.emit(0)
    assert layer.contrast_limits == first


def colour_of(layer, value):
    low, high = layer.contrast_limits
    return layer.colormap.map(np.clip([(value - low) / (high - low)], 0, 1))[0]


def test_a_threshold_hides_both_sides_alike_and_can_be_taken_off(panel, add):
    layer = add(3 * noise(5, 6, 7), STRAIGHT)
    before, data = (layer.colormap.name, layer.contrast_limits, layer.blending), layer.data.copy()
    panel.contrast.switch.click()
    for cut in (2.3, 0.5, 40):
        panel.contrast.value.setValue(cut)
        cold, low, high, hot = (colour_of(layer, share * cut) for share in (-1.01, -0.99, 0.99, 1.01))
        assert (cold[3], low[3], high[3], hot[3]) == (1, 0, 0, 1) and cold[2] > cold[0] and hot[0] > hot[2]
    assert layer.colorbar.visible and np.array_equal(layer.data, data)
    panel.contrast.switch.click()
    assert (layer.colormap.name, layer.contrast_limits, layer.blending) == before and not layer.colorbar.visible


def test_the_slider_moves_an_overlays_own_threshold_and_leaves_its_colours(qapp, viewer, panel):
    new = overlay_data(mg.Volume(3 * noise(5, 6, 7), STRAIGHT))
    layer = viewer.add_image(new.data, **new.settings)
    qapp.processEvents()
    limits = layer.contrast_limits
    assert panel.contrast.switch.isChecked() and panel.contrast.value.value() == 3.1
    panel.contrast.slider.setValue(panel.contrast.slider.maximum())
    assert colour_of(layer, 0.95 * limits[1])[3] == 0 and layer.contrast_limits == limits
    panel.contrast.switch.click()
    assert colour_of(layer, 0.1)[3] == 1


def test_the_header(panel, add, oblique):
    add(np.zeros((4, 5, 6, 7), np.int16), oblique, tr=2.5)
    panel.header_button.click()
    text = " ".join(panel.header.toPlainText().split())
    for fact in ("7 x 6 x 5 x 4", "2 x 3 x 4 mm", "int16", "2.5 s", "RSP, tilted by 20.0°", "2.000 0.000 0.000 11.00"):
        assert fact in text


def test_a_new_mask_is_3d_and_is_saved_on_its_scans_grid(viewer, panel, add, oblique, tmp_path):
    values = noise(4, 5, 6, 7)
    scan = add(values, oblique, tr=2.0)
    panel.mask_button.click()
    mask = viewer.layers[-1]
    mask.brush_size = 1
    mask.paint(np.argwhere(scan.data == values[0, 3, 1, 6])[0, 1:], 1)
    mask.save(str(tmp_path / "mask.nii.gz"))
    saved = nibabel.load(tmp_path / "mask.nii.gz")
    assert mask.mode == "paint" and np.argwhere(saved.get_fdata()).tolist() == [[6, 1, 3]]
    np.testing.assert_allclose(saved.affine, oblique, atol=1e-5)


def test_a_tilted_run_is_resampled_a_frame_at_a_time(qtbot, viewer, panel, add, oblique, monkeypatch):
    frames, run = [], regrid.Regrid.run
    monkeypatch.setattr(regrid.Regrid, "run", lambda *given: frames.append(len(given[2])) or run(*given))
    t1, values = add(noise(20, 30, 16), STRAIGHT, name="T1"), noise(50, 5, 6, 7)
    assert not panel.match.isVisible()
    bold = add(values, oblique, tr=2.0, name="bold")
    copy = resample_to_match(qtbot, panel)
    assert not bold.visible and copy.name == "bold on T1"
    assert np.array_equal(copy.extent.world[:, 1:], t1.extent.world) and copy.scale[0] == 2
    point_at(viewer, t1, t1.data[8, 12, 8])
    qtbot.waitUntil(lambda: "bold, voxel" in panel.time_course.caption.plain_text)
    assert sum(frames) < 10
    expected = ndimage.affine_transform(values[7].T, np.linalg.inv(oblique) @ STRAIGHT, 0, (16, 30, 20), order=1).T
    found = np.asarray(mg.from_layer(copy).data[7])
    np.testing.assert_allclose(found[expected != 0], expected[expected != 0], atol=1e-4)


def test_labels_in_time_are_resampled_a_frame_at_a_time(qtbot, panel, add, oblique, monkeypatch):
    frames, run = [], regrid.Regrid.run
    monkeypatch.setattr(regrid.Regrid, "run", lambda *given: frames.append(len(given[2])) or run(*given))
    add(noise(20, 30, 16), STRAIGHT, name="T1")
    add(np.random.default_rng(0).choice(np.uint8([3, 200]), (50, 5, 6, 7)), oblique, header=Header(intent_code=1002))
    copy = resample_to_match(qtbot, panel)
    assert sum(frames) < 10 and set(np.unique(np.asarray(copy.data[7]))) == {0, 3, 200}


@pytest.mark.parametrize("what", ["moving", "target", "panel"])
def test_closing_something_ends_the_resampling(qtbot, viewer, panel, add, oblique, what):
    layers = {"target": add(noise(20, 30, 16), STRAIGHT, name="T1"), "moving": add(noise(5, 6, 7), oblique)}
    panel.match.run_button.click()
    panel.close() if what == "panel" else viewer.layers.remove(layers.pop(what))
    qtbot.waitUntil(lambda: not panel.match.busy)
    assert list(viewer.layers) == list(layers.values()) and all(layer.visible for layer in viewer.layers)


@pytest.mark.parametrize("kind", ["labels", "statistic", "colours"])
def test_what_must_not_be_blended_is_not(qtbot, viewer, panel, add, oblique, kind):
    add(noise(20, 30, 16), STRAIGHT, name="T1")
    values = np.random.default_rng(0).choice(np.uint8([3, 200]), (3, 5, 6, 7))
    if kind == "labels":
        add(values[0], oblique, header=Header(intent_code=1002))
    else:
        new = (
            colour_data(mg.Volume(values, oblique))
            if kind == "colours"
            else overlay_data(mg.Volume(values[0], oblique))
        )
        viewer.add_image(new.data, **new.settings)
        qtbot.wait(1)
    original = viewer.layers["image"]
    copy = resample_to_match(qtbot, panel)
    assert type(copy) is type(original) and copy.data.shape[:3] == (20, 30, 16) and viewer.layers["T1"].visible
    assert set(np.unique(copy.data)) == {0, 3, 200}


def test_the_users_choice_of_layers_outlasts_other_changes(panel, add):
    for name in "abc":
        add(noise(5, 6, 7), STRAIGHT, name=name)
    panel.match.moving.setCurrentText("b")
    panel.match.moving.activated.emit(1)
    add(noise(5, 6, 7), STRAIGHT, name="d")
    assert panel.match.moving.currentText() == "b"


def test_layers_that_cannot_be_matched_get_a_message(qtbot, viewer, panel, add):
    add(noise(5, 6, 7), STRAIGHT, name="head")
    add(noise(5, 6, 7), nibabel.affines.from_matvec(np.eye(3), (0, 0, -900)), name="foot")
    resample_to_match(qtbot, panel)
    assert "wholly outside" in panel.match.report.plain_text and all(layer.visible for layer in viewer.layers)


@pytest.mark.parametrize("name", ["a.nii", "a.nii.gz", "A.NII.GZ"])
def test_the_button_makes_this_the_default_reader_for_good_and_takes_it_back(
    qtbot, viewer, write_scan, tmp_path, monkeypatch, name
):
    monkeypatch.setattr(napari.settings, "_SETTINGS", None)
    settings = napari.settings.get_settings(tmp_path / "settings.yaml")
    settings.plugins.extension2reader = {"*.gz": "napari", "*.tif": "napari"}
    path = write_scan(noise(4, 5, 6), STRAIGHT, name.lower()).rename(tmp_path / name)
    qtbot.addWidget(panel := ViewerPanel(viewer))
    panel.reader_button.click()
    assert viewer.open(path, plugin=None)[0].data.shape == (6, 5, 4)
    assert "napari-medgpu" in (tmp_path / "settings.yaml").read_text()
    panel.reader_button.click()
    assert settings.plugins.extension2reader == {"*.gz": "napari", "*.tif": "napari"}
    if name == "a.nii":
        with pytest.raises(MultipleReaderError):
            viewer.open(path, plugin=None)
