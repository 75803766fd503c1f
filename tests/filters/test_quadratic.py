"""The sampler of eddy currents, against SciPy's splines."""

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import ndimage

from napari_medgpu import compute
from napari_medgpu.filters import quadratic

SHAPE = (5, 8, 7)


@settings(max_examples=8)
@given(seed=st.integers(0, 1000), has_field=st.booleans(), reach=st.sampled_from([0.25, np.inf]))
def test_samples_where_the_matrix_the_shift_and_the_field_say(device, seed, has_field, reach):
    random = np.random.default_rng(seed)
    splines = random.random((1, *SHAPE), np.float32)
    matrix = np.eye(4) + random.normal(0, 0.05, (4, 4))
    direction = random.normal(size=3)
    curvature = random.normal(0, 0.01, (3, 3))
    slope = random.normal(0, 0.03, 3)
    field = random.random((2, *SHAPE), np.float32) if has_field else None
    where = random.random(SHAPE) < 0.8

    def shift(x):
        return 0.2 + slope @ x + np.einsum("an,ab,bn->n", x, curvature, x)

    def gain(x):
        return 1 - slope @ x

    jobs = quadratic.jobs_of(SHAPE, matrix[None], direction, shift, gain)
    with compute.on(device) as backend:
        options = {"field": None if field is None else backend.upload(field), "where": backend.upload(where)}
        found = backend.download(quadratic.sample(backend, backend.upload(splines), jobs, **options, reach=reach))

    x = np.indices(SHAPE).reshape(3, -1)
    more_shift, more_gain = field.reshape(2, -1) if has_field else (0, 1)
    places = matrix[:3, :3] @ x + matrix[:3, 3:] + direction[:, None] * (shift(x) + more_shift)
    inside = places.clip(0, np.array(SHAPE)[:, None] - 1)
    expected = ndimage.map_coordinates(splines[0], inside, prefilter=False, mode="nearest") * gain(x) * more_gain
    expected[abs(places - inside).max(axis=0) > reach] = np.nan
    np.testing.assert_allclose(found.ravel(), np.where(where.ravel(), expected, 0), atol=1e-4)
