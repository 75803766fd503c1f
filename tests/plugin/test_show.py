"""Results as layers, with made-up results so that each kind of map has known values."""

import subprocess
import sys

import dask.array
import nibabel
import numpy as np
import pandas as pd
import pytest

import napari_medgpu as mg
from napari_medgpu.core.result import Map, Record
from napari_medgpu.plugin.layers import colours

VALUES = np.linspace(-8, 8, 210, dtype=np.float32).reshape(5, 6, 7)


def result_of(*maps, tables=None, source="scan"):
    scan = mg.Volume(VALUES, name=source)
    return Record("test").result(scan, maps, device="cpu", settings={}, summary={}, tables=tables)


def one_map(kind, values=VALUES, name="map", **meaning):
    return Map(mg.Volume(values, np.eye(4), name=name), kind, "", **meaning)


def opacity(layer, values):
    low, high = layer.contrast_limits
    return layer.colormap.map(np.clip((np.array(values) - low) / (high - low), 0, 1))[:, 3].round(3).tolist()


@pytest.mark.parametrize("two_sided", [False, True])
@pytest.mark.parametrize("limits", [None, (-20, 5), (-1, 1), (6, 7)])
def test_a_statistic_is_transparent_below_its_threshold_at_any_contrast(two_sided, limits, viewer):
    (layer,) = mg.show(result_of(one_map("statistic", threshold=3.1, two_sided=two_sided)), viewer)
    if limits:
        layer.contrast_limits = limits
    assert opacity(layer, [-8, -3.11, -3.09, 0, 3.09, 3.11, 8]) == [two_sided, two_sided, 0, 0, 0, 1, 1]
    np.testing.assert_array_equal(mg.from_layer(layer).data, VALUES)


def test_nothing_shows_if_nothing_reaches_the_threshold(viewer):
    (layer,) = mg.show(result_of(one_map("statistic", threshold=9.0, two_sided=True)), viewer)
    assert not any(opacity(layer, VALUES.ravel()))


def test_p_values_show_up_to_their_threshold(viewer):
    (layer,) = mg.show(result_of(one_map("p", abs(VALUES) / 8, threshold=0.05)), viewer)
    assert opacity(layer, [0.0002, 0.05, 0.0502, 1]) == [1, 1, 0, 0]


def test_directions_are_coloured_by_anatomy_and_saved_as_vectors(viewer, oblique, tmp_path):
    vectors = np.zeros((3, *VALUES.shape), np.float32)
    vectors[0, :2], vectors[2, 2:] = -1, 1
    weight = np.where(np.arange(7) < 3, 0.4, 0.8) * np.ones_like(VALUES)
    result = result_of(
        Map(mg.Volume(weight, oblique, name="fa"), "fraction", ""),
        Map(mg.Volume(vectors, oblique, name="direction"), "direction", "", weight="fa"),
    )
    mg.show(result, viewer)
    colours = viewer.layers["direction (scan)"]
    # On this grid k runs from front to back, and i from left to right, which is right to left on the screen.
    assert colours.data[0, [0, 0, -1], [0, -1, 0]].tolist() == [[255, 0, 0], [128, 0, 0], [0, 0, 255]]
    np.testing.assert_array_equal(colours.extent.world, viewer.layers["fa (scan)"].extent.world)
    colours.save(str(tmp_path / "direction.nii"))
    np.testing.assert_array_equal(nibabel.load(tmp_path / "direction.nii").dataobj, vectors.T)


def test_labels_carry_their_table_and_painting_leaves_the_result_alone(viewer):
    labels = np.digitize(VALUES, [-7, 0]).astype(np.uint8)
    table = pd.DataFrame({"label": [1, 2], "voxels": [111, 222]})
    result = result_of(one_map("labels", labels.copy()), tables={"clusters": table})
    (layer,) = mg.show(result, viewer)
    assert "voxels: 222" in str(layer.get_status((0, 0, 0)))
    layer.fill((0, 0, 0), 9)
    np.testing.assert_array_equal(result["map"].data, labels)


def test_showing_again_updates_layers_and_leaves_renamed_ones_and_other_inputs(viewer):
    def result(scale, *extra, source="scan"):
        return result_of(
            one_map("statistic", VALUES * scale, "t", threshold=scale, primary=True), *extra, source=source
        )

    effect, stale, t = mg.show(result(1, one_map("scalar", name="old"), one_map("scalar", name="effect")), viewer)
    assert [layer.visible for layer in viewer.layers] == [False, False, True]
    effect.name, t.opacity = "kept", 0.5
    t.translate += 5
    (other,) = mg.show(result(1, source="other"), viewer)
    assert mg.show(result(3), viewer) == [t]
    assert list(viewer.layers) == [effect, t, other] and stale not in viewer.layers
    assert (t.data.max(), t.opacity, opacity(t, [2.9, 3.1])) == (24, 0.5, [0, 1])
    np.testing.assert_allclose(mg.from_layer(t).affine, np.eye(4))


FOREIGN = {
    "plain": {},
    "scaled": {"scale": (2, 3, -1, 0.5), "translate": (4, 5, 6, 7), "units": ("ms", "um", "um", "um")},
    "rotated": {"scale": (1, 3, 2, 1), "rotate": 30, "affine": np.eye(5) + 9 * np.eye(5, k=3) * [0, 0, 0, 0, 1]},
    "multiscale": {"scale": (1, 3, 2, 1), "multiscale": True},
}


@pytest.mark.parametrize("settings", FOREIGN.values(), ids=FOREIGN)
def test_results_lie_exactly_over_a_foreign_layer(settings, viewer):
    series = dask.array.from_array(np.stack([VALUES, -VALUES]))
    data = [series, series[:, ::2, ::2, ::2]] if "multiscale" in settings else series
    source = viewer.add_image(data, name="scan", **settings)
    volume = mg.from_layer(source)
    result = result_of(Map(volume.with_data(series), "image", ""), Map(volume.map_of(VALUES, "mean"), "scalar", ""))
    for layer in mg.show(result, viewer):
        for index in [(0, 0, 0, 0), (1, 4, 2, 3)]:
            expected = source.data_to_world(index)[-layer.ndim :]
            np.testing.assert_allclose(layer.data_to_world(index), expected, atol=1e-9)
        assert layer.units == source.units[-layer.ndim :]
        np.testing.assert_array_equal(layer.data, series if layer.ndim == 4 else VALUES)


def test_big_endian_data_are_shown_in_native_order(viewer):
    assert mg.show(mg.Volume(VALUES.astype(">f4")), viewer)[0].data.dtype == np.float32


def test_the_package_the_samples_and_the_demos_names_need_no_qt():
    code = (
        "import sys, napari_medgpu.samples; assert 'napari' not in sys.modules; "
        "import napari_medgpu.plugin.demo; assert 'qtpy' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize("shape", [(1000, 1000, 1000), (100, 200, 200, 200)])
def test_the_contrast_of_a_huge_image_comes_from_a_few_slices(shape):
    slices = []

    def read(block):
        slices.append(block.shape)
        return block + np.arange(shape[-1])

    data = dask.array.zeros(shape, chunks=(*[1] * (len(shape) - 2), -1, -1)).map_blocks(read, meta=np.zeros(0))
    assert colours.contrast_limits(mg.Volume(data))[1] > 0.99 * shape[-1] and len(slices) == 5
