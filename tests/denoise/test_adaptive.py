"""The contract of `denoise.adaptive`, on every device."""

import itertools
import math

import dask.array
import nibabel
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage

import napari_medgpu as mg
from napari_medgpu.denoise import scales
from napari_medgpu.denoise.operator import adaptive_result


def psnr(estimate, truth):
    return -10 * math.log10(np.mean((estimate - truth) ** 2))


def ball(shape, noise=0.1, seed=0):
    grid = np.meshgrid(*(np.linspace(-1, 1, n) for n in shape), indexing="ij")
    clean = (sum((axis - 0.1 * i) ** 2 for i, axis in enumerate(grid)) < 0.6).astype(np.float32)
    return clean, (clean + np.random.default_rng(seed).normal(0, noise, shape)).astype(np.float32)


def by_the_formulas(image, sigma, rates, cyclic=False):
    """The method as docs/methods/denoising.md states it, in float64 with SciPy's filters and NumPy's matrix inverse."""
    image, axes = image.astype(float), range(image.ndim)
    modes = ["wrap" if cyclic and axis == 0 else "reflect" for axis in axes]

    def blur(field, scale, modes=modes):
        return ndimage.gaussian_filter(field, [scale * r * (scale * r > 0.2) for r in rates], mode=modes, truncate=3)

    def along(field, axis, taps):
        return ndimage.correlate1d(field, np.array(taps, float), axis, mode=modes[axis])

    def d(field, axis):
        return rates[axis] / 12 * along(field, axis, [1, -8, 0, 8, -1])

    def d_of_flux(field, axis):
        period = field if modes[axis] == "wrap" else np.concatenate([field, -np.flip(field, axis)], axis)
        slope = rates[axis] / 12 * ndimage.correlate1d(period, [1.0, -8, 0, 8, -1], axis, mode="wrap")
        return slope.take(range(field.shape[axis]), axis)

    def derivatives(p):
        second = [[-d(d(p, i), j) for j in axes] for i in axes]
        for i in axes:
            second[i][i] = rates[i] ** 2 * along(p, i, [-1, 2, -1])
        return np.array([d(p, i) for i in axes]), np.array(second)

    impulse = np.pad(np.ones((1,) * image.ndim), 8)
    out = image.copy()
    for scale, weight in zip((0, 0.5, 1, 2), scales.band_weights(tuple(rates)), strict=True):
        g, h = derivatives(blur(impulse, max(scale, 0.5)))
        v1, v2 = (sigma**2 * (response**2).reshape(image.ndim, -1).sum(1) for response in (g, h))
        a, b = 0.4 / v1.mean(), 0.6 / v2.mean()
        floor, finest = a * v1 + b * v2, max(i for i in axes if rates[i] == 1)
        floor = [floor[i] if rates[i] == 1 else max(floor[i], floor[finest]) for i in axes]
        g, h = derivatives(blur(image, max(scale, 0.5)))
        tensor = a * np.einsum("i...,j...->...ij", g, g) + b * np.einsum("ik...,kj...->...ij", h, h)
        for i, j in itertools.product(axes, axes):
            tensor[..., i, j] = blur(tensor[..., i, j], 1)
        excess = (tensor - np.diag(floor)) / (3.4 * np.sqrt(np.outer(floor, floor)))
        m = np.linalg.inv(np.eye(image.ndim) + excess @ excess)
        p = blur(image, scale)
        for i in axes:
            for side in ([1, 0, 0], [0, 0, 1]):
                out += (
                    weight * rates[i] ** 2 * (m[..., i, i] + along(m[..., i, i], i, side)) / 2 * (along(p, i, side) - p)
                )
            out += weight * d_of_flux(sum(m[..., i, j] * d(p, j) for j in axes if j != i), i)
    return out


@pytest.mark.parametrize(
    ("shape", "spacing", "fourth_axis"),
    [
        ((70, 135), (1, 1), "auto"),
        ((11, 9, 13), (3, 1, 1.2), "auto"),
        ((5, 10, 7, 9), (1, 1, 1), "time"),
        ((4, 6, 5, 7), (6, 1, 1), "cyclic"),
        ((2, 3, 2, 5), (1, 1, 1), "time"),
    ],
)
def test_follows_the_formulas(device, shape, spacing, fourth_axis):
    _, noisy = ball(shape)
    volume = mg.Volume(noisy, np.diag([*(1, *spacing)[-3:][::-1], 1]))
    rates = [1.0] * (len(shape) == 4) + [min(spacing) / size for size in spacing]
    filtered = mg.denoise.adaptive(volume, sigma=0.1, refine=False, fourth_axis=fourth_axis, device=device)
    expected = by_the_formulas(noisy, 0.1, rates, cyclic=fourth_axis == "cyclic")
    np.testing.assert_allclose(filtered.data, expected, atol=5e-5)
    assert filtered.data.mean(dtype=float) == pytest.approx(noisy.mean(dtype=float), abs=1e-6)


def test_a_cine_slice_is_filtered_over_time_rows_and_columns(device):
    _, noisy = ball((6, 9, 11))
    filtered = mg.denoise.adaptive(noisy[:, None], sigma=0.1, refine=False, fourth_axis="cyclic", device=device)
    np.testing.assert_allclose(filtered[:, 0], by_the_formulas(noisy, 0.1, [1.0] * 3, cyclic=True), atol=5e-5)


@pytest.mark.parametrize("dimensions", [2, 3])
def test_fewer_dimensions_filter_each_slice_or_frame_alone(device, dimensions):
    _, noisy = ball((2, 3, 8, 9))
    filtered = mg.denoise.adaptive(noisy, sigma=0.1, refine=False, dimensions=dimensions, device=device)
    for index in np.ndindex(noisy.shape[: 4 - dimensions]):
        np.testing.assert_allclose(filtered[index], by_the_formulas(noisy[index], 0.1, [1.0] * dimensions), atol=5e-5)


@pytest.mark.parametrize(
    ("shape", "limit", "missing"),
    [((90, 100), "160kB", False), ((3, 60, 4, 45), "2.1MB", False), ((110, 90), "250kB", True)],
)
def test_tiles_give_what_the_whole_image_gives(device, monkeypatch, shape, limit, missing):
    _, noisy = ball(shape)
    if missing:
        noisy[30:70, 35:50] = np.nan
    options = {"sigma": 0.1, "fourth_axis": "cyclic" if len(shape) == 4 else "auto", "device": device}
    whole = adaptive_result(noisy, **options)
    monkeypatch.setenv("MEDGPU_MEMORY_LIMIT", limit)
    totals = []
    tiled = adaptive_result(noisy, **options, progress=lambda done, total: totals.append(total))
    assert totals[-1] >= 4 * len(scales.SCALES), "the limit should force several tiles"
    np.testing.assert_allclose(tiled["denoised"].data, whole["denoised"].data, atol=1e-6)
    assert tiled.warnings == whole.warnings


def test_too_little_memory_is_explained(device, monkeypatch):
    monkeypatch.setenv("MEDGPU_MEMORY_LIMIT", "10kB")
    with pytest.raises(mg.MedGPUError, match=r"needs at least .* has 10 kB.*MEDGPU_MEMORY_LIMIT"):
        mg.denoise.adaptive(ball((40, 40))[1], device=device)


def test_missing_voxels_stay_and_do_not_spread(device):
    clean, noisy = ball((40, 44))
    clean, noisy = clean + 100, noisy + 100
    holed = noisy.copy()
    holed[20, 20], holed[3, 3], holed[10, 30], holed[:, 38:] = np.nan, np.inf, -3e38, np.nan
    usable = np.abs(holed) < 1e30
    with pytest.warns(mg.MedGPUWarning, match="243 voxels"):
        filtered = mg.denoise.adaptive(holed, device=device)
    np.testing.assert_array_equal(filtered[~usable], holed[~usable])
    intact = mg.denoise.adaptive(noisy, device=device)
    assert psnr(filtered[usable], clean[usable]) > psnr(intact[usable], clean[usable]) - 0.3


def test_an_image_without_noise_is_returned_with_a_warning(device):
    with pytest.warns(mg.MedGPUWarning, match="No noise"):
        assert (mg.denoise.adaptive(np.full((9, 9), 7, np.int16), device=device) == 7).all()
    assert (mg.denoise.adaptive(np.full((9, 9), 7.1, np.float32), sigma=1, device=device) == np.float32(7.1)).all()


@pytest.mark.parametrize("sigma", [0, 1e-6, 1e-60])
def test_a_vanishing_sigma_returns_the_input(device, sigma):
    _, noisy = ball((7, 8, 9))
    np.testing.assert_allclose(mg.denoise.adaptive(noisy, sigma=sigma, device=device), noisy, atol=1e-6)


@pytest.mark.parametrize("contrast", [1e2, 1e4, 1e6])
def test_float32_copes_with_a_very_strong_oblique_edge(device, contrast):
    z, y, x = np.indices((10, 12, 14))
    clean = contrast * (x + y + z > 16)
    noisy = (clean + np.random.default_rng(0).normal(size=clean.shape)).astype(np.float32)
    error = mg.denoise.adaptive(noisy, sigma=1, device=device) - clean
    assert error.std() < 1
    assert np.abs(error).max() < 5


@given(
    shape=st.lists(st.integers(2, 7), min_size=2, max_size=4),
    gain=st.sampled_from([1e-6, 1.0, 1e6]),
    baseline=st.sampled_from([0, -1000]),
    seed=st.integers(0, 99),
)
def test_commutes_with_flips_transposes_and_changes_of_unit(real_device, shape, gain, baseline, seed):
    _, noisy = ball(shape, seed=seed)
    order = np.random.default_rng(seed).permutation(len(shape))
    options = {"refine": False, "device": real_device}  # the second stage's grids are fixed to a corner
    if len(shape) == 4:
        options["fourth_axis"] = "time"
    plain = mg.denoise.adaptive(noisy, sigma=0.1, **options)
    changed = (gain * (noisy + baseline)).transpose(order)[::-1]
    filtered = mg.denoise.adaptive(changed, sigma=0.1 * gain, **options)
    np.testing.assert_allclose(
        filtered / gain - baseline, plain.transpose(order)[::-1], atol=1e-2 if baseline else 2e-5
    )


def test_returns_what_it_was_given_and_leaves_that_alone(real_device):
    noisy = (100 * ball((4, 8, 9, 10))[1]).astype(">i2")
    noisy.flags.writeable = False
    expected = mg.denoise.adaptive(noisy, device=real_device)
    assert type(expected) is np.ndarray and expected.dtype == np.float32

    volume = mg.denoise.adaptive(mg.Volume(noisy, np.diag([2, 2, 2, 1]), tr=0.5), device=real_device)
    assert volume.tr == 0.5 and volume.affine[0, 0] == 2
    image = mg.denoise.adaptive(nibabel.Nifti1Image(noisy.T, np.eye(4)), device=real_device)
    assert isinstance(image, nibabel.Nifti1Image) and image.get_data_dtype() == np.float32
    lazy = mg.denoise.adaptive(dask.array.from_array(noisy, chunks=(1, 8, 9, 10)), device=real_device)
    assert isinstance(lazy, dask.array.Array)
    for other in (volume.data, image.get_fdata().T, lazy.compute()):
        np.testing.assert_array_equal(other, expected)


@pytest.mark.parametrize("where", ["cpu", "cuda"])
def test_a_cupy_array_gives_a_cupy_array(gpu, where):
    import cupy

    _, noisy = ball((4, 20, 21, 22))
    filtered = mg.denoise.adaptive(cupy.asarray(noisy), device=where)
    assert isinstance(filtered, cupy.ndarray)
    np.testing.assert_allclose(filtered.get(), mg.denoise.adaptive(noisy, device="cpu"), atol=5e-5)


def test_the_gpu_agrees_with_the_cpu_through_staged_transfers_and_tiles(gpu, monkeypatch):
    noisy = (1000 * ball((6, 90, 130, 150))[1]).astype(np.int16)
    expected = mg.denoise.adaptive(noisy, device="cpu")
    monkeypatch.setenv("MEDGPU_MEMORY_LIMIT", "600MB")
    np.testing.assert_allclose(mg.denoise.adaptive(noisy, device=gpu), expected, atol=0.05)


def test_progress_ends_complete_and_can_cancel(device):
    _, noisy = ball((12, 12))
    calls = []
    mg.denoise.adaptive(noisy, device=device, progress=lambda *call: calls.append(call))
    assert calls == sorted(calls) and calls[0][0] == 0 and calls[-1][0] == calls[-1][1]

    def cancel(done, total):
        if done:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        mg.denoise.adaptive(noisy, device=device, progress=cancel)


@pytest.mark.parametrize(
    ("shape", "options", "message"),
    [
        ((5, 5, 5), {"dimensions": 4}, "is 3D, but filtering in 4D needs a 4D image"),
        ((5, 5, 5), {"fourth_axis": "cyclic"}, "is 3D"),
        ((5, 5), {"dimensions": 3}, "is 2D"),
        ((5, 5, 5, 5), {"fourth_axis": "cyclic", "dimensions": 3}, "Drop one"),
        ((1, 9), {}, "two axes"),
        ((2, 2), {}, "Give sigma"),
        ((9,), {}, "2, 3 or 4 axes"),
        ((5, 5), {"sigma": -1}, "sigma must be"),
        ((5, 5), {"sigma": math.nan}, "sigma must be"),
        ((5, 5), {"method": "median"}, "method must be one of 'auto', 'multiscale'"),
    ],
)
def test_bad_input_is_explained(shape, options, message):
    with pytest.raises(mg.MedGPUError, match=message):
        mg.denoise.adaptive(np.zeros(shape), **options)


def test_an_image_that_is_mostly_nan_is_explained(device):
    _, noisy = ball((3, 5, 5, 5))
    noisy[1] = np.nan
    with pytest.raises(mg.MedGPUError, match="give sigma"):
        mg.denoise.adaptive(noisy, device=device)
    with pytest.raises(mg.MedGPUError, match="Every voxel"):
        mg.denoise.adaptive(noisy[1], sigma=1, device=device)


def test_an_image_with_nan_is_filtered_within_a_gpu_budget_that_it_fills(gpu, monkeypatch):
    _, noisy = ball((6, 90, 130, 150))
    noisy[3, 40:50, 60, 70] = np.nan
    whole = mg.denoise.adaptive(noisy, device=gpu)
    monkeypatch.setenv("MEDGPU_MEMORY_LIMIT", "400MB")
    np.testing.assert_allclose(mg.denoise.adaptive(noisy, device=gpu), whole, atol=1e-5)
