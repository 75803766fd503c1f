import numba
import numpy as np
import pytest

from napari_medgpu.compute.numba_internals.polynomials import polynomial
from napari_medgpu.compute.numba_internals.stack import scratch


@numba.njit
def evaluated(coefficients, degree, point):
    terms = scratch(160)
    for term in range(160):
        terms[term] = coefficients[term] if term < len(coefficients) else 0
    return polynomial(terms, degree, point[0], point[1], point[2])


@pytest.mark.parametrize("degree", [2, 8, 10, 16])
def test_a_polynomial_is_the_sum_of_its_terms(degree):
    random = np.random.default_rng(degree)
    powers = [(x, y, degree - x - y) for x in range(degree, -1, -1) for y in range(degree - x, -1, -1)]
    coefficients = random.normal(size=len(powers)).astype(np.float32)
    for point in random.uniform(0.7, 1.1, (5, 3)).astype(np.float32) * np.float32([1, -1, 1]):
        expected = coefficients @ np.prod(point.astype(float) ** powers, axis=1)
        assert evaluated(coefficients, (0,) * degree, point) == pytest.approx(expected, abs=1e-4)
