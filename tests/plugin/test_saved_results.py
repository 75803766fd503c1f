"""Opening a saved result gives the layers that showing it gave."""

import json

import numpy as np
import pandas
import pytest
from napari.components import ViewerModel

import napari_medgpu as mg
from napari_medgpu.denoise.operator import adaptive_result

AFFINE = np.array([[-2, 0, 0, 10], [0, 2.9, -1, -5], [0, 0.7, 3.9, 3], [0, 0, 0, 1]])
LOOKS = ("name", "visible", "scale", "translate", "opacity", "units", "contrast_limits", "gamma", "rgb")


def scan(frames, effect=0.0, **options):
    data = np.random.default_rng(0).normal(100, 1, (frames, 6, 8, 10)).astype(np.float32)
    data[:, 2:4, 3:6, 3:7] += np.reshape(effect, (-1, 1, 1, 1))
    return mg.Volume(data, AFFINE, name="scan", **options)


def run():
    return scan(60, 3 * ((np.arange(60) - 3) % 20 >= 10), tr=2)


def maps():
    volume = scan(12, 3)
    return volume.with_data(volume.data - 100)


def contrasts():
    design = pandas.DataFrame({"one": np.ones(12), "age": np.arange(12) - 5.5})
    return mg.fmri.group_test(maps(), design, ["one", "age"], n_permutations=50)


def tensor():
    table = mg.dmri.Gradients([0] + [1000] * 12, np.random.default_rng(0).normal(size=(13, 3)))
    decay = np.exp(-table.bvals * (table.bvecs**2 @ [1.7e-3, 0.3e-3, 0.3e-3]))
    return mg.dmri.fit(scan(13).with_data(scan(13).data * decay[:, None, None, None]), "tensor", gradients=table)


def session():
    live = mg.fmri.RealTimeSession(run(), "rest 20, task 20", "task", tr=2, motion=False)
    for frame in run().data:
        live.add(mg.Volume(frame, AFFINE))
    return live.result()


OPERATORS = {
    "denoise": lambda: adaptive_result(scan(4, 20), sigma=1),
    "preprocess": lambda: mg.fmri.preprocess(run(), steps=["smooth"]),
    "subject": lambda: mg.fmri.subject_test(run(), "rest 20, task 20", fwhm=0, n_permutations=50),
    "group": lambda: mg.fmri.group_test(maps(), inference=("tfce",), two_sided=True, n_permutations=50),
    "contrasts": contrasts,
    "real time": session,
    "tensor": tensor,
    "kmeans": lambda: mg.cluster.kmeans(scan(3, 9), 2),
    "predict": lambda: mg.cluster.predict(scan(3, 8), mg.cluster.kmeans(scan(3, 9), 2)),
    "sweep": lambda: mg.cluster.sweep(scan(3, 9), 3),
    "compress": lambda: mg.cluster.compress(scan(3, 9), 2),
    "parcels": lambda: mg.cluster.parcels(run(), 2),
    "directions": lambda: mg.cluster.directions(scan(3, 9), 2),
    "tissues": lambda: mg.cluster.tissues(scan(1, 9), 2),
}


def assert_alike(opened, shown):
    assert [(type(layer), layer.name) for layer in opened] == [(type(layer), layer.name) for layer in shown]
    for ours, theirs in zip(opened, shown, strict=True):
        np.testing.assert_allclose(ours.data, theirs.data, atol=1e-5, err_msg=ours.name)
        for key in LOOKS:
            value, expected = getattr(ours, key, None), getattr(theirs, key, None)
            assert value == (expected if key == "units" else pytest.approx(expected, abs=1e-4)), (ours.name, key)
        if hasattr(theirs, "contrast_limits"):
            np.testing.assert_allclose(ours.colormap.controls, theirs.colormap.controls, atol=1e-6)
            np.testing.assert_allclose(ours.colormap.colors, theirs.colormap.colors, atol=1e-6)
            assert ours.colorbar.visible == theirs.colorbar.visible


@pytest.mark.parametrize("operator", OPERATORS)
def test_a_folder_opens_as_its_result_was_shown(viewer, tmp_path, monkeypatch, operator):
    result, first = OPERATORS[operator](), ViewerModel()
    mg.show(result, first)
    mg.save(result, tmp_path / "out")
    monkeypatch.setattr("napari.current_viewer", lambda: viewer)
    viewer.open(tmp_path / "out", plugin="napari-medgpu")
    assert len(first.layers) > 0
    assert_alike(viewer.layers, first.layers)


def test_a_contrasts_folder_shows_that_contrast(viewer, tmp_path):
    result = contrasts()
    mg.save(result, tmp_path)
    layers = viewer.open(tmp_path / "age", plugin="napari-medgpu")
    assert all("age" in layer.name for layer in layers)
    assert any(np.array_equal(np.sort(layer.data, None), np.sort(result["age/t"].data, None)) for layer in layers)


def test_a_summary_that_no_longer_fits_the_maps_is_explained(viewer, tmp_path):
    mg.save(OPERATORS["group"](), tmp_path)
    made = json.loads((tmp_path / "result.json").read_text())
    (tmp_path / "result.json").write_text(json.dumps(made | {"summary": {}}))
    with pytest.raises(mg.MedGPUError, match="changed or cut short"):
        viewer.open(tmp_path, plugin="napari-medgpu")
    assert not viewer.layers
