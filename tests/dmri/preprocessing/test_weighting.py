"""Tables and scans that a fit sets right by itself must come through preprocessing just as a plain one does."""

import numpy as np
import pytest

import napari_medgpu as mg
from napari_medgpu.dmri.preprocessing.weighting import turned_with_head

POSE = ["trans_x", "trans_y", "trans_z", "rot_x", "rot_y", "rot_z"]


@pytest.fixture(scope="module")
def joined(simulated, brain):
    """Two series, of which the second is short."""
    first = simulated.protocol({0: 2, 1000: 12, 3000: 12})
    second = simulated.protocol({0: 1, 1000: 7}, seed=1)
    table = mg.dmri.Gradients(np.r_[first.bvals, second.bvals], np.r_[first.bvecs, second.bvecs])
    return simulated.with_noise(brain.scan(table), 15)


def preprocess(scan, moved, **options):
    options = {"steps": ["denoise", "motion"]} | options
    return mg.dmri.preprocess(scan, mask=moved.mask, phase_direction="j", device="cpu", **options)


def test_a_dimmer_series_and_b_in_the_lengths_change_nothing(joined, moved):
    plain = preprocess(joined, moved)
    table = joined.gradients
    lengths = np.sqrt(table.bvals / 3000)
    gains = np.repeat(np.float32([1, 0.5]), [26, 8])[:, None, None, None]
    nominal = mg.dmri.Gradients(3000 * (lengths > 0), table.bvecs * lengths[:, None])
    found = preprocess(joined.with_data(joined.data * gains, gradients=nominal), moved)

    assert found.summary["outlier_slices"] == 0
    assert found.tables["shells"]["b"].tolist() == [0, 1000, 3000]
    np.testing.assert_allclose(found.tables["motion"][POSE], plain.tables["motion"][POSE], atol=0.05)
    assert np.std(found["dwi"].data / gains - plain["dwi"].data) < 2
    np.testing.assert_allclose(found["dwi"].gradients.lengths, lengths)
    np.testing.assert_array_equal(found["dwi"].gradients.bvals, nominal.bvals)


@pytest.mark.parametrize("change", [np.diag([1, -1, 1]), np.eye(3)[[1, 2, 0]]])
def test_a_wrong_table_that_the_fit_corrects_has_turned_the_right_way(data, simulated, change):
    scan = mg.load(data("dmri/wholebrain/ortho.nii.gz"))
    table = scan.gradients
    poses = simulated.random_faults(table, scan.data[0] > 0).poses
    warnings = []
    right = turned_with_head(scan, table, poses, warnings.append)
    assert not warnings
    wrong = turned_with_head(scan, mg.dmri.Gradients(table.bvals, table.bvecs @ change), poses, warnings.append)
    assert "gradient_check='correct'" in warnings[0]
    used = mg.dmri.fit(scan, "tensor", gradients=wrong, gradient_check="correct", device="cpu").gradients
    np.testing.assert_allclose(abs((used.bvecs * right.bvecs).sum(axis=1)), table.bvals > 0, atol=1e-6)


def test_timings_stay_when_the_vectors_are_given_apart(joined, moved, tmp_path):
    table = joined.gradients
    timed = mg.dmri.Gradients(table.bvals, table.bvecs, big_delta=0.03, small_delta=0.01)
    mg.save(
        preprocess(joined.with_data(joined.data, gradients=timed), moved, gradients=table, steps=["bias"]), tmp_path
    )
    np.testing.assert_allclose(mg.load(tmp_path / "dwi.nii.gz").gradients.big_delta, 0.03)


@pytest.mark.parametrize("unit", [1e-3, 1e6])
def test_b_values_in_another_unit_are_named_as_the_cause(joined, moved, unit):
    table = mg.dmri.Gradients(joined.gradients.bvals * unit, joined.gradients.bvecs)
    with pytest.raises(mg.MedGPUError, match=r"s/mm\^2"):
        preprocess(joined, moved, gradients=table)
