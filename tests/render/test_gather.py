"""The light that a voxel gathers, against formulas."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from napari_medgpu import compute
from napari_medgpu.render import gather

SHAPE, MIDDLE = (36, 40, 44), (18, 20, 22)
INNER = (slice(9, -9),) * 3
Z, Y, X = np.indices(SHAPE) - np.reshape(MIDDLE, (3, 1, 1, 1))


def inner(values, dtype):
    """With the empty margin that a radius of 8 needs."""
    kept = np.zeros(SHAPE, dtype)
    kept[INNER] = np.broadcast_to(values, SHAPE)[INNER]
    return kept


def emitted(device, density, source, sphere, own=0.0):
    with compute.on(device) as backend:
        out, progress = backend.empty((*SHAPE, 2)), compute.Progress(None, 1)
        there = backend.upload(inner(density * gather.SOLID, np.uint8)), backend.upload(inner(source, np.float32))
        gather.emitted(backend, *there, sphere, own, out, progress)
        return backend.download(out)


def ambient(device, density, sphere):
    with compute.on(device) as backend:
        there = backend.upload(inner(density * gather.SOLID, np.uint8))
        needed = backend.upload(np.ones(np.array(SHAPE) // 4, bool))
        return backend.download(gather.ambient(backend, there, needed, sphere, compute.Progress(None, 1)))[..., 0]


def test_an_unoccluded_ball_lights_its_surroundings_by_the_inverse_square(device):
    source = X**2 + Y**2 + Z**2 <= 9
    light = emitted(device, 0, source, gather.Sphere(8, 64, 8, 0.5))
    assert not light[..., 1].any()
    for distance in (4, 5, 6, 7):
        # The mean over directions and distances up to R weighs a volume element by 1 / (4 pi r^2 R).
        shell = np.abs(np.sqrt(X**2 + Y**2 + Z**2) - distance) < 0.3
        squares = sum((axis[shell][:, None] - axis[source]) ** 2 for axis in (Z, Y, X))
        expected = ((squares <= 64) / (4 * np.pi * squares * 8)).sum(axis=1)
        assert light[shell, 0].mean() == pytest.approx(expected.mean(), rel=0.06)
    assert not light[X**2 + Y**2 + Z**2 > 12**2].any()


def test_an_opaque_wall_casts_a_full_shadow_and_leaves_the_near_side_alone(device):
    source, wall, sphere = -1.0 * (X == -2), (X == 0) | (X == 1), gather.Sphere(8, 16, 8, 0)
    free, walled = (emitted(device, density, source, sphere)[..., 1] for density in (0, wall))
    behind = (X >= 2) & (np.abs(Y) < 3) & (np.abs(Z) < 2)
    assert free[behind & (X == 2)].min() > 0.01
    assert walled[behind].max() < 1e-6
    np.testing.assert_allclose(walled[X < 0], free[X < 0], atol=1e-6)


def test_light_in_uniform_tissue_falls_off_as_beer_and_lambert_say(device):
    light = emitted(device, 1, 2.0, gather.Sphere(8, 8, 4, 0.9), own=0.25)[MIDDLE]
    assert light[0] == pytest.approx(2 * (0.25 + np.mean(0.9 ** np.arange(0, 8, 2))), rel=1e-5)


def test_warm_and_cool_light_do_not_cancel(device):
    warm, cool = emitted(device, 0, np.sign(X), gather.Sphere(8, 16, 4, 1))[MIDDLE]
    assert warm == pytest.approx(cool) and warm > 0.35


def test_a_floor_hides_half_of_the_sky_and_a_corner_three_quarters(device):
    sphere = gather.Sphere(8, 96, 8, 0)
    floor, corner = (ambient(device, solid, sphere) for solid in (Z < 0, (Z < 0) | (X < 0)))
    # A ray that sinks less than half a voxel in its whole length escapes: a band of 0.5 / 7.5 of a half sphere.
    assert floor[MIDDLE] == pytest.approx(0.5 + 0.5 / 15, abs=0.02)
    assert corner[MIDDLE] == pytest.approx((0.5 + 0.5 / 15) ** 2, abs=0.03)
    assert floor[27, 20, 22] == 1 and floor[15, 20, 22] < 1e-6


@given(st.integers(0, 1000), st.floats(0, 1))
def test_tissue_only_takes_light_away_and_a_change_of_sign_swaps_the_colours(seed, passed):
    rng, sphere = np.random.default_rng(seed), gather.Sphere(8, 8, 4, passed)
    density, source = rng.random(SHAPE), rng.normal(size=SHAPE) * (rng.random(SHAPE) < 0.002)
    light = emitted("cpu", density, source, sphere)
    assert (light >= -1e-6).all() and (light <= emitted("cpu", 0, source, sphere) + 1e-6).all()
    np.testing.assert_allclose(emitted("cpu", density, -source, sphere), light[..., ::-1], atol=1e-6)
