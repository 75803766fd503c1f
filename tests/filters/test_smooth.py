"""`filters.smooth`, against SciPy and the meaning of FWHM."""

import doctest

import dask.array
import nibabel
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage

import napari_medgpu as mg
from napari_medgpu.filters import smoothing

AFFINE = np.diag([2.0, 3.0, 5.0, 1.0])


def by_scipy(values, inside, fwhm):
    sigma = np.r_[0, fwhm / 2.354820045 / np.array([5, 3, 2])][-values.ndim :]
    inside = np.broadcast_to(inside, values.shape)
    total, weight = (ndimage.gaussian_filter(np.where(inside, v, 0.0), sigma, mode="constant") for v in (values, 1))
    return np.where(inside, total / np.maximum(weight, 1e-30), 0)


@given(shape=st.lists(st.integers(1, 12), min_size=2, max_size=4), fwhm=st.floats(0, 40), masked=st.booleans())
def test_it_equals_a_normalised_convolution_by_scipy(real_device, shape, fwhm, masked):
    random = np.random.default_rng(0)
    values, inside = random.normal(5, 1, shape), random.random(shape[-3:]) < (0.6 if masked else 1)
    inside.flat[0] = True
    found = mg.filters.smooth(mg.Volume(values, AFFINE), fwhm, mask=inside if masked else None, device=real_device)
    np.testing.assert_allclose(found.data, by_scipy(values, inside, fwhm), atol=1e-5)


@pytest.mark.parametrize("limit", ["", "1MB"])
def test_missing_values_stay_and_do_not_spread_whatever_the_budget(real_device, monkeypatch, limit):
    monkeypatch.setenv("MEDGPU_MEMORY_LIMIT", limit)
    monkeypatch.setenv("MEDGPU_THREADS", "2")
    values = np.random.default_rng(0).normal(5, 1, (3, 30, 40, 50)).astype(np.float32)
    values[1, 4, 5, 6], values[2, 20, 20, 25] = np.nan, np.inf
    before, finite = values.copy(), np.isfinite(values)
    found = mg.filters.smooth(mg.Volume(values, AFFINE), 6, device=real_device).data
    np.testing.assert_allclose(found, np.where(finite, by_scipy(values, finite, 6), values), atol=1e-5)
    np.testing.assert_array_equal(values, before)


def test_it_returns_what_it_was_given():
    values = np.random.default_rng(0).integers(0, 99, (2, 4, 5, 6), np.int16)
    plain = mg.filters.smooth(values, 3, device="cpu")
    lazy = mg.filters.smooth(dask.array.from_array(values), 3, device="cpu")
    image = mg.filters.smooth(nibabel.Nifti1Image(values.T, np.eye(4)), 3, device="cpu")
    assert type(plain) is np.ndarray and plain.dtype == np.float32
    np.testing.assert_allclose(lazy.compute(), plain)
    np.testing.assert_allclose(image.get_fdata().T, plain, rtol=1e-6)


def test_a_cupy_array_stays_on_its_gpu(gpu):
    import cupy

    values = np.random.default_rng(0).normal(size=(2, 4, 5, 6))
    found = mg.filters.smooth(cupy.asarray(values), 3, device=gpu)
    np.testing.assert_allclose(found.get(), mg.filters.smooth(values, 3, device="cpu"), atol=1e-5)


@pytest.mark.parametrize("fwhm", [-1, np.nan, "6", None])
def test_a_width_that_is_none_is_refused(fwhm):
    with pytest.raises(mg.MedGPUError, match="fwhm must be a number"):
        mg.filters.smooth(np.ones((3, 3)), fwhm)


def test_the_example_runs():
    outcome = doctest.testmod(smoothing)
    assert outcome.attempted and not outcome.failed
