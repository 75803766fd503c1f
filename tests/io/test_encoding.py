"""Pulse timings and b-tensor shapes: where they come from, and that they stay with the scan."""

import json

import numpy as np
import pytest
from dipy.core.gradients import gradient_table
from scipy.spatial.transform import Rotation

import napari_medgpu as mg
from napari_medgpu.core.gradients import of_volumes
from napari_medgpu.dmri import Gradients, read_gradients
from napari_medgpu.io.metadata.gradient_files import as_gradients

BVALS = np.array([0, 1000, 1000, 2000, 2000])
BVECS = np.array([[0, 0, 0], [1, 0, 0], [0, 0, 0], [0, 0.6, 0.8], [0, 0, 1]])
ENCODING = {"big_delta": [0, 0.02, 0.02, 0.04, 0.04], "small_delta": [0, *[0.008] * 4], "b_delta": [1, 1, 0, -0.5, 1]}


def scan(gradients=None, seed=0):
    values = np.random.default_rng(seed).uniform(1, 2, (5, 6, 6, 6)).astype(np.float32)
    return mg.Volume(values, np.diag([2.0, 2, 2, 1]), gradients=gradients or Gradients(BVALS, BVECS, **ENCODING))


def assert_encoded(gradients):
    np.testing.assert_allclose(gradients.bvals, BVALS)
    for name, values in ENCODING.items():
        np.testing.assert_array_equal(getattr(gradients, name), values)


@pytest.mark.parametrize("suffix", [".nii.gz", ".mif", ".mgz"])
def test_they_survive_a_file(tmp_path, suffix):
    mg.save(scan(), tmp_path / f"dwi{suffix}")
    assert_encoded(mg.load(tmp_path / f"dwi{suffix}").gradients)


def test_they_survive_resampling_a_transform_and_a_choice_of_volumes():
    matrix = np.eye(4)
    matrix[:3, :3] = Rotation.from_euler("z", 20, degrees=True).as_matrix()
    assert_encoded(mg.filters.resample(scan(), 3, device="cpu").gradients)
    assert_encoded(mg.register.apply(scan(), mg.Transform.linear(matrix), like=scan(), device="cpu").gradients)
    assert of_volumes(scan().gradients, np.array([2, 3])).b_delta.tolist() == [0, -0.5]


def test_a_scan_takes_on_nothing_of_the_one_that_it_replaces(tmp_path):
    mg.save(scan(), tmp_path / "dwi.nii")
    mg.save(scan(Gradients(BVALS, np.ones((5, 3))), seed=1), tmp_path / "dwi.nii")
    table = mg.load(tmp_path / "dwi.nii").gradients
    assert table.big_delta is None
    assert (table.b_delta == 1).all()


def test_a_bids_scan_inherits_them(tmp_path):
    path = tmp_path / "sub-01" / "dwi" / "sub-01_dwi.nii"
    path.parent.mkdir(parents=True)
    mg.save(scan(Gradients(BVALS, np.ones((5, 3)))), path)
    (tmp_path / "dwi.json").write_text(json.dumps({"LargeDelta": 0.03, "SmallDelta": 0.01}))
    table = mg.load(path).gradients
    assert (table.big_delta == 0.03).all()
    assert (table.small_delta == 0.01).all()


def test_faulty_timings_are_noted_and_faulty_shapes_void_the_table(tmp_path):
    mg.save(scan(Gradients(BVALS, np.ones((5, 3)))), tmp_path / "dwi.nii")
    (tmp_path / "dwi.json").write_text(json.dumps({"DiffusionGradientSeparation": 42}))
    loaded = mg.load(tmp_path / "dwi.nii")
    assert loaded.gradients.big_delta is None
    assert "in seconds" in loaded.notes[0]
    (tmp_path / "dwi.json").write_text(json.dumps({"BDelta": [1, 0]}))
    with pytest.raises(mg.MedGPUError, match="b_delta has 2 values"):
        mg.dmri.fit(tmp_path / "dwi.nii", adc())


def adc():
    import sympy

    model = mg.dmri.Model()
    model.signal = model.s0 * sympy.exp(-model.b * model.parameter("d", 0, 1e-2))
    return model


def test_schemes_give_their_timings(data):
    table = read_gradients(data("tracts/timings/isbi_schemefile.txt"))
    weighted = table.bvals > 0
    assert (table.big_delta[weighted].min(), table.big_delta.max()) == (0.022, 0.12)
    assert set(table.small_delta[weighted]) == {0.003, 0.008}
    assert table.bvals.max() == pytest.approx(45823, abs=30)
    table = read_gradients(data("dmri/tables/mdt_b1k_b2k.prtcl"), small_delta=0.01)
    assert table.big_delta[0] == pytest.approx(0.0265)
    assert (table.small_delta == 0.01).all()


def test_dipys_table_gives_its_shapes_and_timings():
    vectors = np.where(BVECS.any(axis=1, keepdims=True), BVECS, [0, 1, 0])
    shapes = np.array(["LTE", "LTE", "STE", "PTE", "CTE"])
    theirs = gradient_table(BVALS, bvecs=vectors, btens=shapes, big_delta=0.03, small_delta=0.01)
    table = as_gradients(theirs)
    along = table.bvecs[:, :, None] * table.bvecs[:, None]
    shape = table.b_delta[:, None, None]
    np.testing.assert_allclose(
        BVALS[:, None, None] * ((1 - shape) / 3 * np.eye(3) + shape * along), theirs.btens, atol=1e-6
    )
    assert (table.big_delta == 0.03).all()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"big_delta": 42}, "big_delta holds 42.*in seconds"),
        ({"small_delta": 0}, "small_delta holds 0"),
        ({"small_delta": 0.03}, "longer than their separation"),
        ({"big_delta": [0.1, 0.2]}, "big_delta has 2 values"),
        ({"big_delta": "long"}, "big_delta must be one number"),
        ({"b_delta": [1, 1, 0, np.nan, 1]}, "b_delta of volume 3"),
        ({"b_delta": 1}, "no gradient direction.*give b_delta"),
    ],
)
def test_bad_values_are_refused(changes, message):
    with pytest.raises(mg.MedGPUError, match=message):
        Gradients(BVALS, BVECS, **ENCODING | changes)
