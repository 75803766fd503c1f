"""The panels of registration and anatomy, and a transform as a layer."""

import numpy as np
import pytest
from napari.layers import Labels
from nibabel.affines import from_matvec
from qtpy.QtWidgets import QApplication
from scipy import ndimage

import napari_medgpu as mg
from napari_medgpu.core.options import REQUIRED
from napari_medgpu.plugin import panels

pytestmark = pytest.mark.usefixtures("qapp")

SCENE = ndimage.gaussian_filter(np.random.default_rng(0).normal(size=(28, 30, 26)), 1.5).astype(np.float32)
AFFINE = np.diag([-3.0, 3, 3, 1])
SHIFT = from_matvec(np.eye(3), [0, 90, 0])
PLAIN = ["ApplyPanel", "JacobianPanel", "UnwarpPanel", "FollowPanel", "BrainMaskPanel", "BiasPanel"]


def wait_for(panel):
    while panel.busy:
        QApplication.processEvents()
    assert panel.error is None, panel.report.plain_text


def run_script(panel, viewer):
    names = {"viewer": viewer}
    exec(panel.script(), names)
    return names["result"]


@pytest.fixture
def pair(write_scan, open_scan):
    return open_scan(write_scan(SCENE, AFFINE, "fixed.nii")), open_scan(write_scan(SCENE, SHIFT @ AFFINE, "moving.nii"))


def test_a_move_by_hand_is_the_start_and_the_transform_is_that_of_the_file(viewer, pair, run, write_scan, open_scan):
    fixed, moving = pair
    panel = panels.RegisterPanel(viewer)
    moving.translate = fixed.translate + np.array([2, -1, 0])
    result = run(panel, model="rigid", search=False, device="cpu")
    assert result is not None, panel.report.plain_text
    np.testing.assert_allclose(result.transform.points([-40, 40, 40]), [-40, 130, 40], atol=0.1)
    np.testing.assert_allclose(run_script(panel, viewer).transform.matrix, result.transform.matrix, atol=1e-6)

    aligned = viewer.layers["aligned (moving, rigid)"]
    for view in ("chequerboard", "edges"):
        panel.check.choose_view(view)
        assert {layer.name for layer in viewer.layers if layer.visible} == {"fixed", aligned.name, view}
        np.testing.assert_allclose(viewer.layers[view].extent.world, fixed.extent.world)
    panel.check.choose_view("flick")
    panel.check.flick()
    assert not aligned.visible

    marks = (SCENE > 0).astype(np.uint8)
    panel.check.other.set(open_scan(write_scan(marks, SHIFT @ AFFINE, "labels.nii")))
    panel.check.apply_button.click()
    wait_for(panel)
    assert isinstance(viewer.layers[-1], Labels)
    np.testing.assert_array_equal(mg.from_layer(viewer.layers[-1]).data, marks.T)

    count = len(viewer.layers)
    assert run(panel) is not None
    assert len(viewer.layers) == count


def test_a_registration_is_saved_and_opened_again(viewer, pair, run, tmp_path):
    panel = panels.RegisterPanel(viewer)
    run(panel, model="rigid", device="cpu")
    panel.save_result(tmp_path / "found")
    wait_for(panel)
    written = viewer.layers.save(str(tmp_path / "layers"), plugin="napari-medgpu")
    np.testing.assert_allclose(mg.load(written[-1]).matrix, panel.result.transform.matrix)
    viewer.layers.clear()
    aligned, grid = viewer.open(tmp_path / "found", plugin="napari-medgpu")
    assert aligned.visible
    assert not grid.visible


def test_plain_arrays_in_two_dimensions(viewer, run):
    scene = ndimage.gaussian_filter(np.random.default_rng(0).normal(size=(80, 80)), 2)
    fixed = viewer.add_image(scene, name="fixed")
    viewer.add_image(scene[:, 20:], name="moving", translate=(1, 19))
    panel = panels.RegisterPanel(viewer)
    result = run(panel, model="rigid", search=False, device="cpu")
    assert result is not None, panel.report.plain_text
    np.testing.assert_allclose(
        viewer.layers["aligned (moving, rigid)"].data[2:-2, 22:-2], scene[2:-2, 22:-2], atol=0.01
    )
    fixed.scale = (2, 2)
    assert run(panel) is None
    assert "has none" in panel.report.plain_text


def test_the_grid_moves_as_the_image_does_and_follows_the_view(viewer, pair):
    fixed = mg.from_layer(pair[0])
    displacement = np.zeros((3, *fixed.shape))
    displacement[1] = 3  # each fixed point reads a point further forward, so the image moves back
    (still,) = mg.show(mg.Transform.deformable(SHIFT, 0 * displacement, AFFINE, fixed=fixed), viewer)
    before = still.data.copy()
    (layer,) = mg.show(mg.Transform.deformable(SHIFT, displacement, AFFINE, fixed=fixed), viewer)
    assert layer is still
    np.testing.assert_allclose(np.median(layer.data[:, 0] - before[:, 0], axis=0), [0, 1, 0], atol=1e-3)
    assert not layer.data[:, 1, 0].any()
    viewer.dims.order = (1, 0, 2)
    assert layer.data[:, 1, 0].any()
    assert not layer.data[:, 1, 1].any()


def test_applying_a_file_and_mapping_its_jacobian(viewer, pair, run, tmp_path):
    fixed, moving = pair
    mg.save(mg.Transform.linear(SHIFT, fixed=mg.from_layer(fixed)), tmp_path / "t.h5")
    options = {"transform": str(tmp_path / "t.h5"), "device": "cpu"}
    panel = panels.ApplyPanel(viewer)
    assert run(panel, image=moving) is None
    assert "No transform" in panel.report.plain_text
    run(panel, **options)
    np.testing.assert_allclose(viewer.layers["transformed (moving)"].data, fixed.data, atol=1e-5)
    np.testing.assert_array_equal(run_script(panel, viewer), panel.result["transformed"])
    run(panels.JacobianPanel(viewer), image=fixed, **options)
    np.testing.assert_allclose(viewer.layers["jacobian (fixed)"].data, 1, atol=1e-3)


@pytest.mark.parametrize("name", ["RegisterPanel", *PLAIN])
def test_a_panel_has_its_operators_defaults_and_fits_a_laptop(name, viewer, run, fits_a_laptop):
    layer = viewer.add_image(np.full((1, 9), np.nan), name="long" * 80)
    panel = getattr(panels, name)(viewer)
    for field in panel.fields.values():
        assert field.option.default is REQUIRED or field.value(layer) == field.option.default, field.name
    assert run(panel) is None
    assert isinstance(panel.error, mg.MedGPUError)
    fits_a_laptop(panel)
