"""The monomial method as users call it, and the maps of its structure tensor."""

import numpy as np
import pytest
from scipy.spatial.transform import Rotation

import napari_medgpu as mg
from napari_medgpu.denoise.monomial.structure import structure_tensor


def denoise(image, device, **options):
    return mg.denoise.adaptive(image, method="monomial", refine=False, device=device, **options)


def ball(shape, sigma=0.1):
    radius = np.sqrt(sum(np.ix_(*(np.linspace(-1, 1, n) ** 2 for n in shape))))
    clean = 1 / (1 + np.exp((radius - 0.7) * max(shape)))
    return clean, clean + np.random.default_rng(0).normal(0, sigma, shape)


def rms(values):
    return np.sqrt(np.mean(np.square(values)))


def test_the_heart_reaches_33_db_with_no_knowledge_of_the_truth(real_device, data):
    scan = mg.load(data("denoise/heart_clean.nii.gz"))
    noisy = scan.with_data(scan.data + np.random.default_rng(0).normal(0, 0.1, scan.shape))
    score = -20 * np.log10(rms(denoise(noisy, real_device).data - scan.data))
    print(f"{score:.2f} dB")
    assert score >= 33.0


@pytest.mark.parametrize("shape", [(90, 80), (25, 30, 31), (8, 14, 15, 16)])
def test_noise_goes_and_the_mean_stays_with_either_convolution(real_device, shape):
    clean, noisy = ball(shape)
    spatial, fft = (denoise(1000 + noisy, real_device, convolution=way) - 1000 for way in ("spatial", "fft"))
    np.testing.assert_allclose(spatial, fft, atol=3e-4)
    assert rms(fft - clean) < 0.06
    assert fft.mean(dtype=float) == pytest.approx(noisy.mean(), abs=1e-5)


@pytest.mark.parametrize(
    ("shape", "limit", "options"),
    [((150, 170), "600kB", {}), ((50, 45, 60), "6MB", {}), ((3, 40, 30, 50), "10MB", {"fourth_axis": "cyclic"})],
)
def test_tiled_equals_whole(real_device, monkeypatch, shape, limit, options):
    noisy, totals = ball(shape)[1], set()
    whole = denoise(noisy, real_device, **options)
    monkeypatch.setenv("MEDGPU_MEMORY_LIMIT", limit)
    tiled = denoise(noisy, real_device, progress=lambda done, total: totals.add(total), **options)
    assert max(totals) >= 8
    np.testing.assert_allclose(tiled, whole, atol=2e-5)


@pytest.mark.parametrize("sigma", [1e-2, 1e-4])
def test_a_scan_with_little_noise_is_not_made_worse(real_device, sigma):
    clean, noisy = ball((30, 30, 30), sigma)
    assert rms(denoise(noisy, real_device, sigma=sigma) - clean) < 1.05 * sigma


@pytest.mark.parametrize("bright", [1e4, 1e9, 1e25])
def test_extreme_contrast_does_not_reach_the_dark_part(real_device, bright):
    image = np.random.default_rng(0).normal(size=(20, 30, 60))
    expected = denoise(image, real_device, sigma=1)[..., 20:]
    image[..., :10] += bright
    found = denoise(image, real_device, sigma=1)
    np.testing.assert_allclose(found[..., 20:], expected, atol=0.02)
    assert np.isfinite(found).all()


def test_missing_voxels_stay_and_do_not_spread(device):
    clean, noisy = ball((30, 40))
    noisy[3, 4], noisy[15:18, 20] = np.inf, np.nan
    found, usable = denoise(noisy, device, convolution="fft"), np.isfinite(noisy)
    np.testing.assert_array_equal(found[~usable], noisy[~usable])
    assert rms(found[usable] - clean[usable]) < 0.06


@pytest.mark.parametrize("shape", [(2, 2), (2, 3, 2), (2, 1, 3, 40), (2, 2, 2, 2)])
def test_a_constant_is_kept_on_axes_shorter_than_the_filters(real_device, shape):
    np.testing.assert_array_equal(denoise(np.full(shape, 1234.5), real_device, sigma=3), 1234.5)


def wave(shape, affine, normal):
    """A plane wave of 1 radian a millimetre along `normal`, which is in RAS axes."""
    voxels = np.indices((1, *shape)[-3:])[::-1]
    return np.cos(np.tensordot(normal @ affine[:3, :3], voxels, 1)).reshape(shape)


def test_the_orientation_is_in_ras_axes_and_the_magnitude_ignores_phase(device):
    affine, normal = np.eye(4), np.array([2, -1, 2]) / 3
    affine[:3, :3] = Rotation.from_rotvec([0.3, 1.1, -0.5]).as_matrix() @ np.diag([-1.2, 1.2, 1.6])
    result = structure_tensor(mg.Volume(50 * wave((12, 13, 14), affine, normal), affine), device=device)
    inside = (..., *[slice(5, -5)] * 3)
    assert np.abs(np.tensordot(normal, result["tensor_orientation"].data[inside], 1)).min() > np.cos(np.radians(5))
    np.testing.assert_allclose(result["tensor_magnitude"].data[inside], 50 * 0.83, rtol=0.12)  # the band-pass at 1.2


@pytest.mark.parametrize("shape", [(30, 32), (5, 1, 30, 32), (4, 9, 30, 32)])
def test_maps_of_slices_and_series_with_a_gap_in_tiles(real_device, monkeypatch, shape):
    normal = np.array([0.6, 0.8, 0])
    image = np.broadcast_to(wave(shape[-2:], np.eye(4), normal), shape).copy()
    image[..., 0, 0] = np.nan
    monkeypatch.setenv("MEDGPU_MEMORY_LIMIT", str(200 * image.size))
    result = structure_tensor(image, device=real_device)
    np.testing.assert_array_equal(np.isnan(result["tensor_magnitude"].data), np.isnan(image))
    direction = result["tensor_orientation"].data
    assert np.abs(np.tensordot(normal, direction[..., 6:-6, 6:-6], 1)).min() > 0.99
    assert result[result.maps["tensor_orientation"].weight].shape[-2:] == direction.shape[-2:]
