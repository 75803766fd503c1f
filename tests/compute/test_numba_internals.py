"""Each use of Numba's internals, alone, so that an upgrade that breaks one says so here."""

import gc
from contextlib import contextmanager

import numba
import numpy as np
import pytest

from napari_medgpu.compute import jit
from napari_medgpu.compute.numba_internals import integer_scores, linking, stack, traced
from napari_medgpu.compute.random_cpu import uniforms


@contextmanager
def relying_on(module):
    try:
        yield
    except Exception as error:
        pytest.fail(f"Numba {numba.__version__} breaks {module.__name__}, which uses its internals: {error!r}")


def test_traced_code_compiles():
    with relying_on(traced):
        function = traced.traced(lambda x: traced.exp(x) + traced.log(x) * traced.call("sqrt", x))
        assert numba.njit(lambda x: function(x))(np.float32(2)) == pytest.approx(np.exp(2) + np.log(2) * 2**0.5, 1e-5)


def test_scratch_on_the_stack_compiles():
    scratch, packed = stack.scratch, stack.packed

    def last_of_a_triangle():
        values = scratch(6)
        for place in range(6):
            values[place] = 10 * place
        return values[packed(2, 1)]

    with relying_on(stack):
        assert numba.njit(last_of_a_triangle)() == 40


def test_the_vector_products_compile():
    with relying_on(integer_scores):
        if not integer_scores.has_avx2():
            pytest.skip("needs AVX2")
        lanes, group, score = integer_scores.LANES, integer_scores.GROUP, integer_scores.score_strip
        points = np.arange(2 * lanes, dtype=np.int16).reshape(1, lanes, 2)
        centres = np.arange(2 * group, dtype=np.int16).reshape(1, 1, group, 2)
        point_terms, centre_terms = np.zeros((3, lanes), np.float32), np.zeros((1, 3, group), np.float32)
        point_terms[integer_scores.STEP] = centre_terms[:, integer_scores.STEP] = 1
        scores, ranks = np.empty((group, lanes), np.float32), np.empty((3, lanes), np.float32)
        numba.njit(lambda a, b, c, d, e, f: score(a, b, c, d, e, f))(
            points, point_terms, centres, centre_terms, scores, ranks
        )
        np.testing.assert_array_equal(scores, -centres[0, 0] @ points[0].T)


def test_the_random_numbers_are_those_of_philox():
    """The known answer for a counter and key of zeros, from Salmon et al. 2011."""
    words = np.array([0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8])
    np.testing.assert_array_equal(numba.njit(lambda: uniforms(0, 0, 0, 0))(), ((words >> 9) + 0.5) * 2.0**-23)


def test_a_kernel_holds_all_the_code_that_it_runs():
    """A weak symbol could be bound to another kernel's copy, which rounds differently."""

    def sums(values, power):
        total = 0.0
        for value in values:
            total += np.sin(value) ** power + np.cos(value) ** power
        return total

    with relying_on(linking):
        callee = jit.part(sums)
        options = {"pipeline_class": linking.KernelCompiler}
        caller = numba.njit(**options)(lambda values: callee(values, 2) + callee(values.copy(), 0))
        assert caller(np.arange(5.0)) == pytest.approx(5 + 10)
        assert len(callee.signatures) == 1
        code = caller.inspect_llvm(caller.signatures[0])
        assert "define internal" in code
        assert "define linkonce_odr" not in code
    assert gc.isenabled()
