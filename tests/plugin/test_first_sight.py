"""What a user sees with nothing set: a panel's first input, a map's edges and colours, and a layer's name."""

import napari
import nibabel
import numpy as np
import pytest

import napari_medgpu as mg
from napari_medgpu.core.result import Map, Record
from napari_medgpu.plugin.layers import colours, space
from napari_medgpu.plugin.layers.names import layer_name
from napari_medgpu.plugin.panels import ClusterPanel, DiffusionPanel, GroupPanel, ViewerPanel

pytestmark = pytest.mark.usefixtures("qapp")

AFFINE = np.diag([2.0, 2, 2, 1])
GRID = (9, 12, 12)


def dwi(name):
    table = mg.dmri.Gradients([0] + [1000] * 12, np.random.default_rng(0).normal(size=(13, 3)))
    decay = 100 * np.exp(-table.bvals * (table.bvecs**2 @ [1.7e-3, 0.3e-3, 0.3e-3]))
    return mg.Volume(np.tile(decay[:, None, None, None], GRID).astype(np.float32), AFFINE, name=name, gradients=table)


def test_a_panel_starts_from_the_selected_layer_even_if_it_is_a_map(viewer):
    (segmentation,) = mg.show(mg.Volume(np.ones(GRID, np.float32), AFFINE, name="segmentation"), viewer)
    segmentation.visible = False
    mg.show(mg.dmri.fit(dwi("dwi"), "tensor", device="cpu"), viewer)
    viewer.layers.selection.active = fa = viewer.layers["fa (dwi, tensor)"]
    panel = ClusterPanel(viewer)
    assert panel.fields["data"].widget.value is fa
    viewer.add_labels(np.zeros(GRID, np.uint8))
    assert panel.fields["data"].widget.value is fa
    viewer.layers.remove(segmentation)
    viewer.layers.selection.active = viewer.layers["direction (dwi, tensor)"]
    fitting = DiffusionPanel(viewer)
    assert fitting.fields["dwi"].widget.value is None
    (scan,) = mg.show(dwi("new"), viewer)
    assert fitting.fields["dwi"].widget.value is scan


def test_a_fit_adds_two_layers_comes_into_view_and_forgets_another_scans_map(viewer, run):
    (first,), (second,) = (mg.show(dwi(name), viewer) for name in ("first", "second"))
    inside = np.zeros(GRID, np.uint8)
    inside[7, 2:5, 2:5] = 1
    (mask,) = mg.show(mg.Volume(inside, AFFINE, name="mask"), viewer)
    panel = DiffusionPanel(viewer)
    run(panel, dwi=first, mask=mask, device="cpu")
    assert {layer.name for layer in viewer.layers[3:]} == {"fa (first, tensor)", "direction (first, tensor)"}
    np.testing.assert_allclose(space.crosshair_of(viewer), (6, 6, 14))
    panel.results.map.setCurrentText("rd")
    run(panel)
    assert panel.results.map.currentText() == "rd"
    run(panel, dwi=second)
    assert panel.results.map.currentText() == "fa" and viewer.layers["fa (second, tensor)"].colormap.name == "gray"


@pytest.mark.canvas
@pytest.mark.parametrize("degrees", [0, 15])
def test_a_map_is_clear_outside_its_mask_and_dark_where_it_is_undetermined(qtbot, degrees):
    cos, sin = np.cos(np.radians(degrees)), np.sin(np.radians(degrees))
    tilted = nibabel.affines.from_matvec(2 * np.array([[1, 0, 0], [0, cos, -sin], [0, sin, cos]]))
    grid = mg.Volume(np.zeros(GRID, np.float32), tilted, name="scan")
    inside = np.zeros(GRID, bool)
    inside[:, :, :8] = True
    determined = inside & (np.arange(12) < 4)
    ndi = grid.scatter(np.ones(inside.sum(), np.float32), inside, "ndi")
    ndi = ndi.knowing(covered=determined, n_values=int(determined.sum()))
    result = Record("dmri.fit").result(grid, [Map(ndi, "fraction", "", primary=True)], device="cpu", mask=inside)
    viewer = napari.Viewer()
    try:
        (beneath,) = mg.show(mg.Volume(np.ones(GRID, np.float32), AFFINE, name="anatomy"), viewer)
        beneath.colormap, beneath.contrast_limits = "blue", (0, 1)
        (layer,) = mg.show(result, viewer)
        layer.colormap = "red"
        np.testing.assert_array_equal(mg.from_layer(layer).data, inside)
        viewer.window.add_dock_widget(panel := ViewerPanel(viewer))
        panel.has_crosshair.setChecked(False)
        qtbot.waitUntil(panel.other_planes.isVisible, timeout=60_000)
        for x, colour in ((3, [255, 0, 0]), (11, [0, 0, 0]), (19, [0, 0, 255])):
            space.move_crosshair(viewer, (x, 10, 8))
            viewer.scene.camera.center = viewer.dims.point[1:]
            picture = viewer.screenshot(flash=False)
            assert picture[len(picture) // 2, picture.shape[1] // 2, :3].tolist() == colour
            panel.read_crosshair()
            cut = panel.other_planes.panes["Sagittal"]._picture(layer).image
            assert (cut.pixelColor(cut.rect().center()).alpha() == 0) == (x == 19)
    finally:
        viewer.close()


@pytest.mark.parametrize("seed", range(20))
def test_every_significant_value_has_the_colour_of_its_sign(seed):
    random = np.random.default_rng(seed)
    values = random.uniform(0.5, 1, random.integers(1, 5)) * 10 ** random.uniform(-2, 3)
    values *= random.choice([-1, 1], len(values))
    look = colours.significant_appearance(np.append(values, np.nan))
    low, high = look["contrast_limits"]
    red, _, blue, opacity = look["colormap"].map((values - low) / (high - low)).T
    assert low <= values.min() and values.max() <= high and (opacity == 1).all()
    np.testing.assert_array_equal(red > blue, values > 0)


def test_a_name_has_no_brackets_within_brackets():
    assert layer_name("t", "bold (bold)", "visual") == "t (bold, visual)"
    assert layer_name("fa", "denoised (scan) [1]", "tensor") == "fa (denoised scan, tensor)"
    assert layer_name("labels", "fa (dwi, tensor)", "tissues") == "labels (fa dwi, tissues)"


def test_a_long_message_of_the_design_is_not_drawn_over(qtbot, viewer, tmp_path):
    viewer.add_image(np.random.default_rng(0).normal(size=(6, 3, 4, 5)), rgb=False)
    (tmp_path / "table.csv").write_text(
        ",".join(f"a long name {n}" for n in range(20)) + ("\n" + ",".join("1" * 20)) * 6
    )
    panel = GroupPanel(viewer)
    panel.resize(340, 500)
    panel.show()
    panel.choose(design=tmp_path / "table.csv", formula="absent")
    qtbot.waitUntil(lambda: not panel.preview.busy)
    qtbot.wait(50)
    report = panel.preview.report
    below = panel.fields["inference"].native()
    assert report.heightForWidth(report.width()) > 100
    bottom = report.mapTo(panel, report.rect().topLeft()).y() + report.heightForWidth(report.width())
    assert bottom <= below.mapTo(panel, below.rect().topLeft()).y()


@pytest.mark.canvas
def test_the_colour_map_of_a_two_sided_test_does_not_widen_the_layer_controls(qapp):
    viewer = napari.Viewer()
    try:
        controls = viewer.window._qt_viewer.dockLayerControls
        viewer.add_image(np.ones((4, 4)))
        qapp.processEvents()
        usual = controls.minimumSizeHint().width()
        for values in ([0.00123, -0.00456], [-3.0, -5]):
            viewer.add_image(np.ones((4, 4)), **colours.significant_appearance(np.array(values)))
            qapp.processEvents()
            assert controls.minimumSizeHint().width() <= usual
    finally:
        viewer.close()
