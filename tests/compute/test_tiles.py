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


@given(shape=shapes, halo=st.integers(1, 3))
def test_tiles_wrap_around_and_fill_several_outputs_of_an_array_in_a_file(shape, halo):
    backend, image = compute.Backend(), np.random.default_rng(0).random(shape, np.float32)
    tiles = compute.plan_tiles(shape, [halo] * len(shape), backend, 1, image.size // 3, wrapped=range(len(shape)))
    out = np.full((2, *shape), np.nan, np.float32)

    class InFile:
        shape = out.shape
        __setitem__ = staticmethod(out.__setitem__)

    def work(tile, padded, core):
        core[0], core[1] = ndimage.maximum_filter(padded, 2 * halo + 1, mode="wrap")[tile.inner], padded[tile.inner]

    compute.process_tiles(backend, image, InFile(), tiles, work)
    np.testing.assert_array_equal(out, [ndimage.maximum_filter(image, 2 * halo + 1, mode="wrap"), image])


@pytest.mark.parametrize("fixture", ["gpu", "emulated"])
@pytest.mark.parametrize("dtype", ["u1", ">i2"])
def test_short_integers_reach_the_gpu_as_they_are(request, monkeypatch, fixture, dtype):
    image, sizes = np.arange(240).reshape(12, 20).astype(dtype), set()
    out = np.empty(image.shape, np.float32)
    with compute.on(request.getfixturevalue(fixture)) as backend:
        copy = backend.copy
        monkeypatch.setattr(backend, "copy", lambda source, to: (sizes.add(to.itemsize), copy(source, to)))
        tiles = compute.plan_tiles(image.shape, (1, 1), backend, 4, 100)
        compute.process_tiles(backend, image, out, tiles, lambda tile, a, core: np.multiply(a[tile.inner], 300, core))
    assert sizes == {image.itemsize, 4}
    np.testing.assert_array_equal(out, 300.0 * image)
