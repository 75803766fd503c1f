import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import napari_medgpu as mg
from napari_medgpu.core.gradients import Gradients, fsl_to_scanner
from napari_medgpu.errors import MedGPUError

BVALS = [0, 1000, 1000, 2000]
BVECS = [[0, 0, 0], [1, 0, 0], [0, 0.6, 0.8], [0, 0, -1]]


@given(st.integers(4, 40), st.booleans(), st.integers(0, 99))
def test_either_layout_and_any_length_give_unit_rows(count, transposed, seed):
    rng = np.random.default_rng(seed)
    polar, azimuth = rng.uniform(0, 6, (2, count))
    units = np.column_stack([np.sin(polar) * np.cos(azimuth), np.sin(polar) * np.sin(azimuth), np.cos(polar)])
    bvals, vectors = rng.uniform(0, 3000, count), units * rng.uniform(0.1, 10, (count, 1))
    gradients = Gradients(bvals[:, None], vectors.T if transposed else vectors)
    np.testing.assert_allclose(gradients.bvecs, units, atol=1e-12)
    np.testing.assert_array_equal(gradients.bvals, bvals)


def test_a_reference_may_have_a_row_of_nan_and_the_input_is_left_alone():
    bvals, bvecs = np.array(BVALS, float), 2 * np.array(BVECS)
    bvecs[0] = np.nan
    gradients = pickle.loads(pickle.dumps(Gradients(bvals, bvecs)))
    np.testing.assert_allclose(gradients.bvecs, BVECS)
    assert np.isnan(bvecs[0]).all() and bvecs[1, 0] == 2 and bvals.flags.writeable


@pytest.mark.parametrize(
    ("bvals", "bvecs", "message"),
    [
        (BVALS[:2], BVECS, "2 b-values but 4 vectors"),
        ([], BVECS, "one row or one column"),
        (BVECS, BVALS, "one row or one column"),
        (BVALS, np.ones((4, 4)), "3 rows or 3 columns"),
        ([0, -5, 1000, 1000], BVECS, "volume 1 .* is -5"),
        ([0, 1000, np.nan, 1000], BVECS, "volume 2 .* is nan"),
        ([1000] * 4, BVECS, "Volume 0 .* no gradient direction"),
        (BVALS, [*BVECS[:3], [np.inf, 0, 0]], "Volume 3 .* no gradient direction"),
        (BVALS, [*BVECS[:3], [1, 0]], "array of numbers"),
        ("dwi.bval", "dwi.bvec", "use read_gradients"),
        (None, None, "array of numbers"),
    ],
)
def test_a_faulty_table_is_refused(bvals, bvecs, message):
    with pytest.raises(MedGPUError, match=message):
        Gradients(bvals, bvecs)


def test_scanner_axes_match_the_same_table_in_mrtrix_form(data):
    scan, world = mg.load(data("dmri/wholebrain/2axis.nii.gz")), np.loadtxt(data("dmri/wholebrain/2axis_world.b"))
    np.testing.assert_allclose(scan.gradients.bvecs @ fsl_to_scanner(scan.affine).T, world[:, :3], atol=1e-4)
