import dask.array
import numpy as np
import pytest

from napari_medgpu.denoise import scales
from napari_medgpu.denoise.operator import adaptive_result


def estimate(image, **options):
    """The estimate for the whole image, of which only one voxel is filtered."""
    return adaptive_result(image, part=(slice(1),) * len(image.shape), device="cpu", **options).estimate


def ramp_with_noise(shape, sigma):
    slope = sum(np.ix_(*(np.arange(n, dtype=np.float32) for n in shape)))
    return slope + sigma * np.random.default_rng(1).standard_normal(shape, np.float32)


@pytest.mark.parametrize("shape", [(300, 300), (40, 50, 60), (10, 20, 30, 40), (3, 100, 150, 150), (2200, 2200)])
def test_finds_the_level_of_white_noise(shape):
    assert estimate(ramp_with_noise(shape, 3)).sigma == pytest.approx(3, rel=0.02)


def test_a_sampled_dask_array_gives_the_same_level():
    image = ramp_with_noise((200, 150, 150), 3)
    assert estimate(dask.array.from_array(image, 100)).sigma == estimate(image).sigma


@pytest.mark.parametrize("background", [0, -1024.5, np.nan])
def test_a_large_empty_background_is_left_out(background):
    image = np.full((3000, 3000), background, np.float32)
    image[100:250, 200:350] = 3 * np.random.default_rng(0).normal(size=(150, 150))
    assert estimate(image).sigma == pytest.approx(3, rel=0.08)


@pytest.mark.parametrize("rates", [(1, 1), (1, 1, 0.3), (1, 1, 1, 1)])
def test_the_bands_together_remove_high_frequencies(rates):
    """With M = I the filter is linear; its response follows from the weights, at frequencies that the fit never saw."""
    frequencies = np.random.default_rng(0).uniform(0, np.pi, (2000, len(rates)))
    laplacian = (4 * (np.array(rates) * np.sin(frequencies / 2)) ** 2).sum(axis=1)
    unblurred, *weights = scales.band_weights(rates)
    removed = unblurred * laplacian
    for scale, weight in zip(scales.SCALES, weights, strict=True):
        taps = scales.gaussian_taps(scale, rates)
        offsets = np.arange(taps.shape[1]) - taps.shape[1] // 2
        removed += weight * laplacian * (taps * np.cos(frequencies[..., None] * offsets)).sum(axis=2).prod(axis=1)
    assert np.sqrt(np.mean((1 - removed[laplacian > 0.25]) ** 2)) < 0.1


@pytest.mark.parametrize("dimensions", [2, 3, 4])
def test_the_edges_of_a_noise_free_image_are_not_noise(dimensions):
    ball = 100 * (sum(np.ix_(*[np.linspace(-1, 1, 30) ** 2] * dimensions)) < 0.5)
    assert estimate(ball).sigma == 0


def test_weak_noise_in_an_integer_image_is_found():
    image = ramp_with_noise((200, 200), 1).round().astype(np.int16)
    assert estimate(image).sigma == pytest.approx(1, rel=0.3)
