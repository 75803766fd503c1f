import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage

from napari_medgpu import MedGPUError, compute
from napari_medgpu.compute.tiles import pieces

shapes = st.lists(st.integers(1, 30), min_size=1, max_size=4).map(tuple)


@given(shape=shapes, most=st.integers(20, 5000))
def test_pieces_cover_an_array_in_order(shape, most):
    array = np.arange(math.prod(shape)).reshape(shape)
    parts = [array[index] for index in pieces(shape, most)]
    assert all(part.flags.c_contiguous and part.size <= most for part in parts)
    np.testing.assert_array_equal(np.concatenate([part.ravel() for part in parts]), array.ravel())


@given(shape=shapes, halo=st.integers(0, 3), share=st.floats(0.05, 1.5))
def test_a_filter_over_tiles_within_the_budget_equals_the_whole(shape, halo, share):
    backend, image = compute.Backend(), np.random.default_rng(0).random(shape, np.float32)
    backend.budget = max(int(image.size * share), math.prod(min(n, 2 * halo + 8) for n in shape))
    tiles = compute.plan_tiles(shape, [halo] * len(shape), backend, 1, 10**9)
    assert max(math.prod(tile.shape) for tile in tiles) <= backend.budget
    assert sum(math.prod(tile.core_shape) for tile in tiles) == image.size
    assert len(tiles) == 1 or image.size > backend.budget

    def work(tile, padded, core):
        core[...] = ndimage.maximum_filter(padded, 2 * halo + 1)[tile.inner]

    out = np.full_like(image, np.nan)
    compute.process_tiles(backend, image, out, tiles, work)
    np.testing.assert_array_equal(out, ndimage.maximum_filter(image, 2 * halo + 1))


def test_a_budget_below_the_smallest_tile_is_refused():
    backend = compute.Backend()
    backend.budget = 100
    with pytest.raises(MedGPUError, match="needs at least"):
        compute.plan_tiles((100, 100), (10, 10), backend, 4, 10**9)
