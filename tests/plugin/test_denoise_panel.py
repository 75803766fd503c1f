"""The denoising panel, used as a researcher would."""

import numpy as np
import pytest

import napari_medgpu as mg
from napari_medgpu.denoise.monomial.structure import structure_tensor
from napari_medgpu.plugin.panels.denoise.panel import DenoisePanel

CLEAN = np.zeros((6, 9, 14, 16), np.float32)
CLEAN[..., 8:] = 20
NOISY = CLEAN + np.random.default_rng(0).normal(50, 2, CLEAN.shape).astype(np.float32)


@pytest.fixture
def panel(qtbot, viewer):
    panel = DenoisePanel(viewer)
    qtbot.addWidget(panel)
    panel.show()
    panel.choose(device="cpu")
    return panel


@pytest.fixture
def scan(viewer, oblique):
    return mg.show(mg.Volume(NOISY, oblique, name="scan", tr=0.1), viewer)[0]


@pytest.fixture
def settle(qtbot, panel):
    parts = (panel, panel.preview, panel.results.voxel)
    return lambda: qtbot.waitUntil(lambda: not any(part.busy for part in parts), timeout=240_000)


def visible(viewer):
    return [layer.name for layer in viewer.layers if layer.visible]


@pytest.mark.parametrize(("order", "dimensions"), [((0, 1, 2, 3), None), ((0, 3, 1, 2), 3)])
def test_the_preview_is_the_run_in_the_slice_in_view(order, dimensions, viewer, scan, panel, settle, run):
    viewer.dims.order = order
    panel.choose(dimensions=dimensions)
    panel.strength.slider.triggerAction(panel.strength.slider.SliderAction.SliderPageStepAdd)
    settle()
    assert panel.strength.value(scan) == 1.25
    assert float(panel.preview.report.plain_text.split("noise SD: ")[1].split(",")[0]) == pytest.approx(2, rel=0.1)
    panel.choose(strength=0.5)
    viewer.dims.set_current_step([0, order[1]], [4, 1])
    settle()
    assert panel.strength.slider.value() == 10
    after, removed = (np.asarray(viewer.layers[f"{name} (scan preview)"].data) for name in ("denoised", "removed"))
    in_view = np.zeros(after.shape, bool)
    np.moveaxis(in_view, order[1], 1)[4 if dimensions else slice(None), 1] = True
    np.testing.assert_array_equal(np.isfinite(after), in_view)
    run(panel)
    assert [layer.name for layer in viewer.layers] == ["scan", "denoised (scan)"]
    np.testing.assert_allclose(after[in_view], viewer.layers[-1].data[in_view], atol=1e-3)
    np.testing.assert_allclose((after + removed)[in_view], scan.data[in_view], atol=1e-4)


def test_painting_a_region_measures_the_noise_there(viewer, panel, settle, run):
    loud = np.where(np.arange(48) < 24, 1, 5) * np.random.default_rng(1).normal(size=(48, 48))
    viewer.add_image(loud + 100, name="two levels")
    panel.region.draw_button.click()
    region = viewer.layers["noise region"]
    region.brush_size = 20
    panel.choose(varying=False)
    panel.preview.switch.click()
    for centre, level in ((11, 1), (36, 5)):
        region.data[:] = 0
        region.paint((24, centre), 1)
        settle()
        assert panel.preview.result.summary["sigma"] == pytest.approx(level, rel=0.25)
    result, names = run(panel), {"viewer": viewer}
    exec(panel.script(), names)
    np.testing.assert_array_equal(names["result"], result["denoised"])


def test_each_view_shows_its_layers_and_a_new_run_takes_them_away(viewer, scan, panel, settle, run):
    def show(text):
        panel.results.view.setCurrentText(text)
        settle()
        assert panel.error is None
        return visible(viewer)

    volume = mg.from_layer(scan)
    run(panel, fourth_axis="cyclic", strength=1.5)
    assert show("what was removed") == ["scan", "removed (scan)"]
    removed, denoised = viewer.layers["removed (scan)"], viewer.layers["denoised (scan)"]
    np.testing.assert_array_equal(removed.data, scan.data - denoised.data)
    assert show("2D, 3D and 4D, side by side") == ["scan", "2D (scan)", "3D (scan)", "4D (scan)"]
    assert viewer.canvas.grid.enabled
    np.testing.assert_array_equal(viewer.layers["4D (scan)"].data, denoised.data)
    for count in (2, 3):
        expected = mg.denoise.adaptive(volume, dimensions=count, strength=1.5, device="cpu")
        np.testing.assert_array_equal(mg.from_layer(viewer.layers[f"{count}D (scan)"]), expected)
    assert show("the scan as it was") == ["scan"] and not viewer.canvas.grid.enabled
    assert show("the orientation of structure") == ["scan", "tensor_orientation (scan)"]
    red, green, blue = viewer.layers["tensor_orientation (scan)"].data.reshape(-1, 3).max(axis=0)
    assert red > 240 and max(green, blue) < 100  # the edge is crossed from left to right
    assert show("the strength of structure") == ["scan", "tensor_magnitude (scan)"]
    expected = structure_tensor(volume, fourth_axis="cyclic", device="cpu")["tensor_magnitude"]
    np.testing.assert_array_equal(mg.from_layer(viewer.layers["tensor_magnitude (scan)"]), expected)
    show("all three, side by side")
    run(panel)
    assert visible(viewer) == [layer.name for layer in viewer.layers] == ["scan", "denoised (scan)"]
    assert not viewer.canvas.grid.enabled and panel.results.view.currentIndex() == 0


def test_a_cancelled_view_is_not_named_as_shown(viewer, scan, panel, run):
    run(panel)
    panel.results.view.setCurrentText("2D, 3D and 4D, side by side")
    panel.cancel()
    assert panel.results.view.currentText() == "the denoised scan" and len(viewer.layers) == 2


def test_a_voxel_is_plotted_before_and_after(viewer, scan, panel, settle, run):
    run(panel)
    plot = panel.results.voxel
    plot.pick(scan.data_to_world((0, 2, 3, 4)))
    settle()
    np.testing.assert_array_equal(plot.dots.getData()[1], scan.data[:, 2, 3, 4])
    np.testing.assert_array_equal(plot.line.getData()[1], viewer.layers["denoised (scan)"].data[:, 2, 3, 4])


def test_fmri_is_filtered_frame_by_frame_and_warned_of_before_any_other_run(viewer, oblique, panel, run):
    mg.show(mg.Volume(NOISY, oblique, name="sub-01_bold"), viewer)
    assert not panel.caution.isVisible()
    assert run(panel).summary["dimensions"] == 3
    assert "as it looks like fMRI" in panel.results.figures.plain_text
    panel.choose(fourth_axis="cyclic")
    assert "looks like fMRI" in panel.caution.plain_text
    panel.choose(dimensions=3)
    assert not panel.caution.plain_text and "fourth_axis" not in panel.script()


def test_a_bare_layer_of_diffusion_data_is_filtered_as_channels(viewer, panel, run):
    scan = NOISY * np.float32([1, 0.4, 0.4, 0.4, 0.4, 0.4])[:, None, None, None]
    viewer.add_image(scan, name="data")
    assert panel.fields["fourth_axis"].widget.native.itemText(0) == "automatic: channels"
    expected = mg.denoise.adaptive(scan, fourth_axis="channels", device="cpu")
    np.testing.assert_array_equal(run(panel)["denoised"].data, expected)
    assert mg.from_layer(viewer.layers[-1]).history[-1].action == "denoised"
    panel.choose(refine=False, per_frame=False)
    assert "refine=False" in panel.script() and "per_frame=False" in panel.script()
