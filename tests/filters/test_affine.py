"""Affine resampling, against SciPy."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage

from napari_medgpu import compute
from napari_medgpu.filters.affine import sample, spline_matrix
from napari_medgpu.filters.separable import along_axes

lengths = st.tuples(*[st.integers(1, 7)] * 3)


@pytest.mark.parametrize("order", [0, 1, 3])
@given(shape=lengths, new_shape=lengths, seed=st.integers(0, 99))
def test_it_equals_scipy_inside_and_is_filled_outside(device, order, shape, new_shape, seed):
    random = np.random.default_rng(seed)
    volumes = random.normal(size=(2, *shape))
    matrices, sources = np.eye(4)[:3] + random.normal(0, 0.3, (3, 3, 4)), np.array([1, 0, 1])
    where, reach = random.random(new_shape) < 0.9, np.array([0.5, 2, -0.25])
    with compute.on(device) as backend:
        values = backend.upload(volumes, np.float32)
        if order == 3:
            values = along_axes(values, [backend.upload(spline_matrix(length)) for length in shape])
        options = {"sources": sources, "fill": 7, "reach": reach, "where": backend.upload(where)}
        found = backend.download(sample(backend, values, matrices, new_shape, order=order, **options))
    last = np.array(shape) - 1
    for matrix, source, volume in zip(matrices, sources, found, strict=True):
        places = np.moveaxis(np.indices(new_shape), 0, -1) @ matrix[:, :3].T + matrix[:, 3]
        inside = where & ((places >= -reach) & (places <= last + reach)).all(axis=-1)
        padded = np.pad(volumes[source], 12, "symmetric")  # SciPy's own reflection is inexact on short axes
        expected = ndimage.map_coordinates(padded, np.moveaxis(np.clip(places, 0, last) + 12, -1, 0), order=order)
        np.testing.assert_allclose(volume, np.where(inside, expected, 7), atol=2e-5)


@pytest.mark.parametrize("shape", [(1, 5, 6, 7), (3, 1, 6, 7), (2, 4, 1, 1), (3, 90, 91, 92)])
def test_each_axis_is_multiplied_by_its_own_matrix(real_device, shape):
    random = np.random.default_rng(0)
    volumes = random.normal(size=shape).astype(np.float32)
    matrices = [
        random.normal(size=(new, old)).astype(np.float32) for new, old in zip((4, 3, 9), shape[1:], strict=True)
    ]
    with compute.on(real_device) as backend:
        found = along_axes(backend.upload(volumes), [backend.upload(matrix) for matrix in matrices])
        assert found.flags.c_contiguous
        found = backend.download(found)
    expected = np.einsum("nzyx,az,by,cx->nabc", volumes.astype(float), *matrices, optimize=True)
    np.testing.assert_allclose(found, expected, atol=1e-5 * abs(expected).max())
