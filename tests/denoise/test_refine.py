"""The second stage."""

import itertools

import numpy as np
import pytest
from scipy import fft, ndimage

import napari_medgpu as mg
from napari_medgpu.denoise import dct


def blob(shape, seed=0):
    radius = sum(np.ix_(*(np.linspace(-1, 1.3, n) ** 2 for n in shape)))
    return (1 + (radius < 0.9) + np.random.default_rng(seed).normal(0, 0.2, shape)).astype(np.float32)


def by_the_formulas(image, first, variance, cyclic=False):
    """Block by block in float64, with SciPy's transform."""

    def padded(field):
        for axis in range(image.ndim):
            margins = [(4 * (axis == other),) * 2 for other in range(image.ndim)]
            field = np.pad(field, margins, "wrap" if cyclic and axis == 0 else "symmetric")
        return field.astype(float)

    noisy, smooth, power = padded(image), padded(first), padded(np.broadcast_to(variance, image.shape))
    change = np.zeros(noisy.shape)
    for offsets in dct.grid_offsets(image.ndim):
        for corner in itertools.product(*(range(4 - o, n + 4, 4) for o, n in zip(offsets, image.shape, strict=True))):
            box = tuple(slice(at, at + 4) for at in corner)
            f, p = fft.dctn(noisy[box], norm="ortho"), fft.dctn(smooth[box], norm="ortho")
            q = (p**2 / power[box].mean()) ** 2
            shrunk = p * q / (q + 0.7**2) + (f - p) * q / (q + 4**2)
            shrunk.flat[0] = p.flat[0]
            change[box] += fft.idctn(shrunk - p, norm="ortho") / 16
    return first + change[(slice(4, -4),) * image.ndim]


@pytest.mark.parametrize(
    ("shape", "options"),
    [((13, 38), {}), ((2, 7, 9), {}), ((5, 3, 6, 5), {"fourth_axis": "cyclic"}), ((6, 7, 9), {"noise": "poisson"})],
)
def test_follows_the_formulas(device, shape, options):
    image = blob(shape)
    first = mg.denoise.adaptive(image, sigma=0.2, refine=False, device=device, **options)
    variance = 0.2**2 * (ndimage.gaussian_filter(image, 1, truncate=3) if "noise" in options else 1)
    expected = by_the_formulas(image, first, variance, cyclic="fourth_axis" in options)
    assert np.abs(expected - first).max() > 0.01
    refined = mg.denoise.adaptive(image, sigma=0.2, device=device, **options)
    np.testing.assert_allclose(refined, expected, atol=2e-5)


def test_the_grids_cover_every_pair_of_offsets():
    offsets = np.array(dct.grid_offsets(4))
    for pair in itertools.combinations(range(4), 2):
        assert len(np.unique(offsets[:, pair], axis=0)) == 16


def test_slices_are_refined_one_by_one(device):
    image = blob((2, 3, 9, 10))
    together = mg.denoise.adaptive(image, sigma=0.2, refine=True, dimensions=2, device=device)
    alone = mg.denoise.adaptive(image[1, 2], sigma=0.2, refine=True, device=device)
    np.testing.assert_allclose(together[1, 2], alone, atol=1e-6)


@pytest.mark.parametrize(("gain", "sigma"), [(1e-20, 0.2), (1e20, 0.2), (1, 1e-9), (1e20, 1e-50)])
def test_float32_copes_with_any_unit_and_contrast(device, gain, sigma):
    image = blob((6, 7, 8))
    expected = mg.denoise.adaptive(image, sigma=sigma, refine=True, device="cpu") if sigma > 0.1 else image
    refined = mg.denoise.adaptive(gain * image, sigma=gain * sigma, refine=True, device=device)
    np.testing.assert_allclose(refined / gain, expected, atol=1e-4)
