"""Noise as real scans have it. The truth is a phantom that the estimates never see."""

import json
import math
import warnings

import nibabel
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import ndimage, stats

import napari_medgpu as mg
from napari_medgpu.denoise import rician
from napari_medgpu.denoise.operator import adaptive_result

SHAPES = [(160, 170), (36, 44, 48), (7, 24, 30, 32)]


def phantom(shape):
    """A ball of 0.8 in a background of 0.2, with a soft rim. It drifts over time."""
    axes = [np.linspace(-1, 1, n) for n in shape[-3:]]
    frames = [sum((axis - shift) ** 2 for axis in np.ix_(*axes)) for shift in np.linspace(0, 0.1, shape[0])]
    radius = np.sqrt(np.stack(frames) if len(shape) == 4 else frames[0])
    return 0.2 + 0.6 * np.clip((0.7 - radius) * 12, 0, 1)


def normal(shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape)


def blurred_noise(shape, width):
    noise = ndimage.gaussian_filter(normal(shape), width, mode="wrap", axes=range(len(shape))[-3:])
    return noise / noise.std()


def shading(shape):
    return np.linspace(0.4, 1.6, shape[-1]) * np.ones(shape)


def error(estimate, truth):
    return math.sqrt(np.mean((np.asarray(estimate) - truth) ** 2))


def assert_keeps_the_mean(noisy, result, device):
    """The first stage does so to rounding. The second loses a little over the border."""
    first = adaptive_result(noisy, estimate=result.estimate, refine=False, device=device)
    assert first["denoised"].data.mean(dtype=float) == pytest.approx(noisy.mean(), rel=1e-6)
    assert result["denoised"].data.mean(dtype=float) == pytest.approx(noisy.mean(), rel=1e-4)


def channels(count=12, shape=(10, 24, 26)):
    signatures = np.random.default_rng(1).uniform(0, 1, (2, count, 1, 1, 1))
    return signatures[0] * phantom(shape) + signatures[1] * shading(shape) / 2


@pytest.mark.parametrize("shape", SHAPES)
def test_white_noise_is_taken_for_nothing_else(shape):
    result = adaptive_result(phantom(shape) + 0.05 * normal(shape), device="cpu")
    assert result.summary["noise"] == "Gaussian" and not result.warnings
    assert result.summary["sigma"] == pytest.approx(0.05, rel=0.04)


@pytest.mark.parametrize("shape", SHAPES)
def test_correlated_noise_is_noticed_and_removed(real_device, shape):
    clean = phantom(shape)
    noisy = clean + 0.07 * blurred_noise(shape, 0.7)
    result = adaptive_result(noisy, device=real_device)
    assert result.summary["noise"] == "Gaussian, correlated"
    assert result.summary["sigma"] == pytest.approx(0.07, rel=0.15)
    assert 0 not in result.estimate.correlation
    for row in result.estimate.correlation.values():
        assert row[0] == pytest.approx(math.exp(-1 / (4 * 0.7**2)), abs=0.07)
    assert error(result["denoised"], clean) < 0.03
    assert_keeps_the_mean(noisy, result, real_device)
    assert error(mg.denoise.adaptive(noisy, correlated=False, device=real_device), clean) > 0.06


def test_the_noise_of_filtered_back_projection_is_removed():
    """Its spectrum rises with frequency and then falls, and is no product over the axes."""
    shape = (6, 8, 96, 96)
    frequency = np.hypot(*np.ix_(np.fft.fftfreq(96), np.fft.rfftfreq(96)))
    gain = np.sqrt(frequency) * np.cos(np.pi * np.minimum(frequency, 0.5)) ** 2
    noise, clean = np.fft.irfft2(np.fft.rfft2(normal(shape)) * gain), 1000 * phantom(shape) - 500
    result = adaptive_result((clean + 40 * noise / noise.std()).round().astype(np.int16), device="cpu")
    assert set(result.estimate.correlation) == {2, 3}
    assert result.summary["sigma"] == pytest.approx(40, rel=0.2)
    assert error(result["denoised"], clean) < 40 / 3


@pytest.mark.parametrize("form", ["file", "Hounsfield units", "stored values"])
def test_the_noise_of_real_ct_is_removed(real_device, data, form):
    scan = mg.load(data("files/dicom/single/CT_small.dcm"))
    offset = 1024 if form == "stored values" else 0
    aorta = np.s_[0, 112:128, 82:98]
    result = adaptive_result(scan if form == "file" else scan.data + offset, device=real_device)
    filtered = result["denoised"].data - offset
    assert scan.data[aorta].std() > 15
    assert filtered[aorta].std() < 5.3 and not result.warnings
    assert filtered[aorta].mean() == pytest.approx(scan.data[aorta].mean(), abs=1)


def test_white_noise_in_hounsfield_units_is_white():
    clean = 1700 * phantom(SHAPES[1]) - 1340
    result = adaptive_result(clean + 20 * normal(clean.shape), device="cpu")
    assert result.summary["noise"] == "Gaussian"
    assert result.summary["sigma"] == pytest.approx(20, rel=0.04)


@pytest.mark.parametrize("dimensions", [2, 3])
@pytest.mark.parametrize("name", ["labelled/1000_t1", "labelled/1128_t1", "contrasts/demo_t1_neck"])
def test_the_folds_of_a_cortex_are_not_taken_for_correlated_noise(data, name, dimensions):
    scan = mg.load(data(f"anatomy/{name}.nii.gz"))
    middle = scan.shape[0] * 6 // 10
    part = np.s_[middle : middle + 1, :, :]
    filtered = adaptive_result(scan, dimensions=dimensions, part=part, device="cpu")["denoised"].data
    white_matter = np.percentile(scan.data[part], 99)
    head = scan.data[part] > white_matter / 4
    assert error(filtered[head], scan.data[part][head]) < 0.03 * white_matter


@pytest.mark.parametrize("dimensions", [None, 3])
def test_smooth_anatomy_that_stands_still_is_not_taken_for_noise(data, dimensions):
    run = data("fmri/task_av/bold.nii.gz")
    first = mg.load(run).data[:1]
    brain = first > first.mean()
    filtered = adaptive_result(run, dimensions=dimensions, part=np.s_[:1, :, :, :], device="cpu")["denoised"].data
    assert error(filtered[brain], first[brain]) < 0.02 * first[brain].mean()


def test_the_texture_of_anatomy_is_not_taken_for_correlated_noise(data):
    for name in ("anatomical.nii", "mniLR.nii.gz", "someones_epi.nii.gz", "aniso_vox.nii.gz"):
        result = adaptive_result(data(f"files/nifti/{name}"), part=(slice(1),) * 3, device="cpu")
        assert not result.estimate.correlation, name


def test_texture_beside_air_with_white_noise_is_not_taken_for_correlated_noise():
    shape = (200, 210)
    tissue = (phantom(shape) - 0.2) * (1 + 0.1 * blurred_noise(shape, 0.8))
    clean = np.maximum(tissue, np.roll(tissue, 70, -1))
    result = adaptive_result(clean + 0.004 * normal(shape, 1), device="cpu")
    assert result.summary["noise"] == "Gaussian" and error(result["denoised"], clean) < 0.004


def test_a_real_slice_that_is_filtered_alone_comes_closer_to_what_all_channels_show(data):
    scan = mg.load(data("dmri/wholebrain/ortho.nii.gz"))
    scan = scan.with_data(scan.data[:, 12:24])
    best, frame = mg.denoise.adaptive(scan, device="cpu").data[10], scan.data[10]
    assert error(adaptive_result(frame, dimensions=2, device="cpu")["denoised"], best) < error(frame, best)


def test_thick_slices_do_not_blur_a_strong_slanted_edge():
    z, y, x = np.ogrid[:60, :64, :64]
    tube = ndimage.gaussian_filter(1000.0 * (np.hypot(y - 32, x - 22 - z / 3) < 12), 0.8)
    clean = tube.reshape(12, 5, 64, 64).mean(axis=1)
    scan = mg.Volume(clean + 5 * normal(clean.shape), np.diag([1, 1, 5, 1]))
    assert error(mg.denoise.adaptive(scan, sigma=5, device="cpu"), clean) < 0.45 * 5


def test_motion_without_noise_is_not_taken_for_correlated_noise(data):
    clean = mg.load(data("denoise/heart_clean.nii.gz")).data[:8, 8:32]
    assert error(adaptive_result(clean, device="cpu")["denoised"], clean) < 5e-4


@pytest.mark.parametrize("depth", [1, 6])
def test_a_marked_region_gives_the_level_and_the_correlation(depth):
    shape = (20, 90, 90)
    clean, region = phantom(shape), np.zeros(shape, np.uint8)
    region[2 : 2 + depth, :30, :40] = 3
    result = adaptive_result(clean + 0.07 * blurred_noise(shape, 1.0), noise_region=region, device="cpu")
    assert result.summary["sigma"] == pytest.approx(0.07, rel=0.15)
    assert [row[0] for row in result.estimate.correlation.values()] == pytest.approx([math.exp(-1 / 4)] * 3, abs=0.08)
    assert error(result["denoised"], clean) < 0.035


def test_a_region_of_air_gives_the_rician_level():
    shape = (12, 60, 60)
    clean = phantom(shape) - 0.2
    noisy = np.hypot(clean + 0.05 * normal(shape), 0.05 * normal(shape, 1))
    result = adaptive_result(noisy, noise="rician", noise_region=clean == 0, device="cpu")
    assert result.summary["sigma"] == pytest.approx(0.05, rel=0.05) and result.summary["noise"] == "Rician"


@pytest.mark.parametrize("shape", SHAPES)
def test_rician_noise_is_removed_without_its_bias(real_device, shape):
    clean = phantom(shape) - 0.1  # 1 and 7 times sigma
    noisy = np.hypot(clean + 0.1 * normal(shape), 0.1 * normal(shape, 1))
    result = adaptive_result(noisy, noise="rician", device=real_device)
    weak = ndimage.maximum_filter(clean, 3) < 0.11
    assert result.summary["sigma"] == pytest.approx(0.1, rel=0.04)
    assert noisy[weak].mean() > 0.15
    assert result["denoised"].data[weak].mean() == pytest.approx(0.1, abs=0.01)


def test_the_rician_signal_is_recovered_from_its_mean():
    signal = np.array([0.3, 0.5, 1, 2, 3, 5, 10, 30])
    means = np.float32([*(7 * stats.rice.mean(signal)), 0, -3, 7e20])
    np.testing.assert_allclose(rician.variance(means[:8] / 7), stats.rice.var(signal), atol=2e-3)
    rician.remove_bias(means, 7.0, np.empty((2, len(means)), np.float32))
    np.testing.assert_allclose(means / 7, [*signal, 0, 0, 1e20], atol=5e-3, rtol=1e-6)


@pytest.mark.parametrize(("peak", "unit"), [(40, 1), (40, 0.03), (2, 1.0)])
@pytest.mark.parametrize("noise", ["poisson", "auto"])
def test_counts_are_filtered_by_their_own_noise_and_all_kept(real_device, noise, peak, unit):
    clean = peak * phantom(SHAPES[1]) ** 2
    counts = np.random.default_rng(0).poisson(clean)
    result = adaptive_result(counts * unit, noise=noise, device=real_device)
    filtered = result["denoised"].data / unit
    if noise == "poisson":
        assert result.summary["sigma"] == pytest.approx(math.sqrt(unit), rel=0.05)
    assert error(filtered, clean) < 0.27 * error(counts, clean)
    assert noise == "auto" or result.summary["noise"] == "Poisson"
    assert_keeps_the_mean(counts * unit, result, real_device)


@pytest.mark.parametrize("noise", ["poisson", "auto"])
@pytest.mark.parametrize("rate", [0.004, 0.02])
def test_rare_counts_around_a_bright_object_are_no_filled_background(noise, rate):
    bright = phantom(SHAPES[1]) > 0.2
    counts, far = np.random.default_rng(0).poisson(np.where(bright, 30, rate)), ~ndimage.maximum_filter(bright, 7)
    filtered = mg.denoise.adaptive(counts, noise=noise, device="cpu")
    assert filtered.sum(dtype=float) == pytest.approx(counts.sum(), rel=1e-6)
    assert filtered[far].std() < 0.5 * counts[far].std()


@pytest.mark.parametrize("gaps", ["a thin mask", "every other frame", "scattered", "scattered in channels"])
def test_noise_is_measured_where_few_usable_voxels_lie_together(gaps):
    shape = (8, 12, 30, 32)
    noisy, options = 5 + 0.1 * normal(shape), {"fourth_axis": "channels" if "channels" in gaps else "time"}
    if gaps == "a thin mask":
        options["mask"] = np.broadcast_to(np.arange(32) // 2 == 7, shape[1:])
    elif gaps == "every other frame":
        noisy[1::2] = np.nan
    else:
        noisy[normal(shape, 1) > 1.3] = np.nan
    result = adaptive_result(noisy, device="cpu", **options)
    assert result.summary["sigma"] == pytest.approx(0.1, rel=0.1)
    assert "along fewer axes" in result.warnings[0]


def test_a_mask_with_no_room_for_an_estimate_is_named_as_the_cause():
    with pytest.raises(mg.MedGPUError, match="outside the mask"):
        mg.denoise.adaptive(normal((20, 20)), mask=np.eye(20), device="cpu")


@pytest.mark.parametrize("shape", SHAPES)
def test_noise_that_varies_over_the_image_is_noticed(real_device, shape):
    clean = phantom(shape)
    noisy = clean + 0.05 * shading(shape) * normal(shape)
    result = adaptive_result(noisy, device=real_device)
    levels = result.estimate.levels
    assert result.summary["noise"] == "Gaussian, varying over the image"
    expected = 0.05 * np.interp(levels.centres[2], np.arange(shape[-1]), shading(shape[-1:]))
    np.testing.assert_allclose(result.estimate.sigma * levels.factors.mean(axis=(0, 1)), expected, rtol=0.15)
    even = mg.denoise.adaptive(noisy, varying=False, device=real_device)
    assert error(result["denoised"], clean) < 0.9 * error(even, clean)
    assert_keeps_the_mean(noisy, result, real_device)


@pytest.mark.parametrize("refine", [False, True])
def test_thick_slices_gain_from_their_known_size(data, refine):
    clean = mg.load(data("denoise/heart_clean.nii.gz")).data[3, :39].reshape(13, 3, 48, 48).mean(axis=1)
    noisy = clean + 0.1 * normal(clean.shape)
    told = mg.denoise.adaptive(mg.Volume(noisy, np.diag([1, 1, 3, 1])), refine=refine, device="cpu")
    assert error(told, clean) < error(mg.denoise.adaptive(noisy, dimensions=2, refine=refine, device="cpu"), clean)
    assert error(told, clean) < error(mg.denoise.adaptive(noisy, refine=refine, device="cpu"), clean)


@pytest.mark.parametrize(("filling", "kind"), [(0, np.float32), (-2000, np.int16), (0, np.int16)])
def test_a_filled_background_stays_and_plays_no_part(real_device, filling, kind):
    shape = (20, 50, 52)
    inside = np.broadcast_to(np.hypot(*np.ix_(np.arange(50) - 25, np.arange(52) - 26)) < 22, shape)
    clean = 100 * phantom(shape)
    whole = (clean + 10 * normal(shape)).astype(kind)
    noisy = np.where(inside, whole, kind(filling))
    result = adaptive_result(noisy, device=real_device)
    filtered = result["denoised"].data
    assert (filtered[~inside] == filling).all() and not result.warnings
    assert np.count_nonzero(filtered[inside] == filling) < 0.002 * inside.sum(), "zeros by chance are no background"
    assert result.summary["sigma"] == pytest.approx(10, rel=0.04)
    unmasked = mg.denoise.adaptive(whole, device=real_device)
    assert error(filtered[inside], clean[inside]) < 1.1 * error(unmasked[inside], clean[inside])
    assert filtered[inside].mean() == pytest.approx(noisy[inside].mean(), abs=0.05)


def test_what_lies_outside_a_mask_stays_and_plays_no_part(device):
    shape = (4, 6, 20, 22)
    noisy, mask = (phantom(shape) + 0.1 * normal(shape)).astype(np.float32), np.zeros(shape[1:], bool)
    mask[1:, 3:, :16] = True
    other = np.where(mask, noisy, -50 * noisy)
    one, two = (mg.denoise.adaptive(image, mask=mask, device=device) for image in (noisy, other))
    np.testing.assert_array_equal(one[:, mask], two[:, mask])
    np.testing.assert_array_equal(two[:, ~mask], other[:, ~mask])
    assert error(one[:, mask], phantom(shape)[:, mask]) < 0.06


def test_channels_are_filtered_as_principal_components(device):
    noisy = (channels(4, (5, 9, 10)) + 0.05 * normal((4, 5, 9, 10))).astype(np.float32)
    rotation = np.linalg.eigh(np.cov(noisy.reshape(4, -1)))[1]
    components = mg.denoise.adaptive(np.tensordot(rotation.T, noisy, 1), sigma=0.05, dimensions=3, device="cpu")
    filtered = mg.denoise.adaptive(noisy, sigma=0.05, fourth_axis="channels", device=device)
    np.testing.assert_allclose(filtered, np.tensordot(rotation, components, 1), atol=1e-4)


def test_channels_have_no_order_and_keep_their_means(real_device):
    clean = channels()
    noisy, order = clean + 0.05 * normal(clean.shape), np.random.default_rng(0).permutation(len(clean))
    result = adaptive_result(noisy, fourth_axis="channels", device=real_device)
    filtered = result["denoised"].data
    assert result.summary["sigma"] == pytest.approx(0.05, rel=0.04)
    assert error(filtered, clean) < 0.7 * error(mg.denoise.adaptive(noisy, dimensions=3, device=real_device), clean)
    np.testing.assert_allclose(filtered.mean(axis=(1, 2, 3)), noisy.mean(axis=(1, 2, 3)), atol=0.05 / 100)
    shuffled = mg.denoise.adaptive(noisy[order], fourth_axis="channels", device=real_device)
    np.testing.assert_allclose(shuffled, filtered[order], atol=1e-3)


@pytest.mark.parametrize("fault", [0, np.nan, "repeated"])
def test_a_dead_or_repeated_channel_does_not_harm_the_others(fault):
    clean = channels()
    noisy = clean + 0.05 * normal(clean.shape)
    intact = mg.denoise.adaptive(noisy[1:], fourth_axis="channels", device="cpu")
    noisy[0] = noisy[1] if fault == "repeated" else fault
    result = adaptive_result(noisy, fourth_axis="channels", device="cpu")
    assert result.summary["sigma"] == pytest.approx(0.05, rel=0.04)
    assert error(result["denoised"].data[2:], clean[2:]) < 1.3 * error(intact[1:], clean[2:])


def test_a_small_lesion_unlike_any_other_tissue_survives_among_channels():
    clean = channels(16, (20, 50, 50))
    signature = np.linalg.svd(clean.reshape(16, -1)[:, ::97], full_matrices=False)[0][:, 5, None, None, None]
    lesion = np.s_[:, 9:12, 20:23, 20:23]
    noisy = clean + 0.05 * normal(clean.shape)
    noisy[lesion] += 0.25 * signature
    result = adaptive_result(noisy, fourth_axis="channels", device="cpu")
    assert result.estimate.components.n_signal == 2, "the lesion should be too small to make a component"
    assert ((result["denoised"].data - clean)[lesion] * signature).sum(axis=0)[1, 1, 1] > 0.5 * 0.25


@pytest.mark.parametrize(
    ("files", "unit", "expected"),
    [
        ({}, "sec", "time"),
        ({}, "ppm", "channels"),
        ({"bval": "0 1000 1000 1000", "bvec": "0 1 0 0\n0 0 1 0\n0 0 0 1"}, "sec", "channels"),
        ({"bval": "0 1000", "bvec": "0 1\n0 0\n0 0"}, "sec", "channels"),  # faulty, but it tells what the scan is
        ({"json": json.dumps({"EchoTime": [0.01, 0.02, 0.03, 0.04]})}, "sec", "channels"),
        ({"json": json.dumps({"EchoTime": 0.03})}, "sec", "time"),
        ({"json": json.dumps({"CardiacNumberOfImages": 4})}, "sec", "cyclic"),
        ({"json": "{"}, "sec", "time"),
    ],
)
@pytest.mark.filterwarnings("ignore::napari_medgpu.MedGPUWarning")
def test_the_file_tells_what_the_frames_are(tmp_path, files, unit, expected):
    image = nibabel.Nifti1Image(normal((8, 8, 8, 4)), np.eye(4))
    image.header.set_xyzt_units("mm", unit)
    image.to_filename(tmp_path / "scan.nii")
    for suffix, text in files.items():
        (tmp_path / f"scan.{suffix}").write_text(text)
    result = adaptive_result(tmp_path / "scan.nii", device="cpu")
    assert result.summary["fourth_axis"] == expected
    named = mg.denoise.adaptive(image.get_fdata().T, fourth_axis=expected, device="cpu")
    np.testing.assert_allclose(result["denoised"].data, named, atol=1e-6)


@pytest.mark.parametrize("traits", [{"tr": 2}, {"name": "sub-01_task-rest_bold"}, {"slice_times": [0, 0.1, 0.2]}])
def test_fmri_is_filtered_frame_by_frame_and_warned_of_before_any_other_way(traits):
    scan = mg.Volume(100 + normal((30, 3, 8, 8)), **traits)
    calls = []
    with warnings.catch_warnings():
        warnings.simplefilter("error", mg.MedGPUWarning)
        for options in ({"dimensions": 4}, {"fourth_axis": "time"}):
            with pytest.raises(mg.MedGPUWarning, match="looks like fMRI"):
                mg.denoise.adaptive(scan, device="cpu", progress=lambda *call: calls.append(call), **options)
        assert not calls
        filtered = mg.denoise.adaptive(scan, sigma=1, device="cpu")
        np.testing.assert_allclose(filtered.data[7], mg.denoise.adaptive(scan.data[7], sigma=1, device="cpu"))
        assert adaptive_result(mg.Volume(scan.data, tr=0.04), device="cpu").summary["dimensions"] == 4


def test_strength_scales_the_noise_that_is_assumed():
    noisy = (phantom((40, 44)) + 0.1 * normal((40, 44))).astype(np.float32)
    result = adaptive_result(noisy, strength=1.5, device="cpu")
    expected = mg.denoise.adaptive(noisy, sigma=1.5 * result.summary["sigma"], device="cpu")
    np.testing.assert_array_equal(result["denoised"].data, expected)
    np.testing.assert_array_equal(mg.denoise.adaptive(noisy, strength=0, refine=True, device="cpu"), noisy)


@pytest.mark.parametrize("name", ["multishell/b0_pa", "fsl/dti_FA"])
def test_coarse_anatomy_is_not_taken_for_correlated_noise(data, name):
    scan = mg.load(data(f"tracts/{name}.nii.gz"))
    removed = scan.data - adaptive_result(scan, device="cpu")["denoised"].data
    assert removed.std() < 0.07 * scan.data.std()


def awkward_scan(shape):
    """With varying and correlated Rician noise, a zero-filled corner and a NaN."""
    noise = 0.05 * shading(shape) * blurred_noise(shape, 0.6)
    if len(shape) == 4:
        noise[1] *= 2
    scan = np.hypot(phantom(shape) + noise, noise[..., ::-1, :]).astype(np.float32)
    scan[..., : shape[-2] // 3, : shape[-1] // 3] = 0
    scan.flat[-scan.size // 3] = np.nan
    return scan


EVERYTHING = {"noise": "rician", "refine": True, "varying": True, "correlated": True, "per_frame": True}


@pytest.mark.parametrize("fourth_axis", ["cyclic", "channels"])
def test_every_device_gives_what_the_cpu_gives(device, fourth_axis):
    scan, options = awkward_scan((3, 7, 20, 30)), {"fourth_axis": fourth_axis, **EVERYTHING}
    expected = adaptive_result(scan, device="cpu", **options)
    assert expected.estimate.frame_levels is not None
    assert expected.estimate.levels and expected.estimate.correlation and expected.estimate.background
    filtered = adaptive_result(scan, device=device, **options)["denoised"].data
    np.testing.assert_allclose(filtered, expected["denoised"].data, atol=1e-4)
    np.testing.assert_array_equal(np.isnan(filtered), np.isnan(scan))


@pytest.mark.parametrize(
    ("shape", "fourth_axis", "limit"),
    [((130, 141), "auto", "600kB"), ((3, 1, 90, 101), "cyclic", "1.6MB"), ((4, 3, 90, 101), "channels", "8MB")],
)
def test_tiles_give_what_the_whole_image_gives(real_device, monkeypatch, shape, fourth_axis, limit):
    scan, totals = awkward_scan(shape), []
    options = {"fourth_axis": fourth_axis, "device": real_device, **EVERYTHING}
    whole = adaptive_result(scan, **options)
    monkeypatch.setenv("MEDGPU_MEMORY_LIMIT", limit)
    tiled = adaptive_result(scan, **options, progress=lambda done, total: totals.append(total))
    assert totals[-1] >= 3 * 4, "the limit should force several tiles"
    np.testing.assert_allclose(tiled["denoised"].data, whole["denoised"].data, atol=2e-5)


@pytest.fixture(scope="module", params=[{}, {"fourth_axis": "cyclic"}, {"fourth_axis": "channels"}, {"dimensions": 2}])
def filtered_scan(request):
    scan = mg.Volume(awkward_scan((4, 44, 10, 46)), np.diag([2, 2, 3, 1]))
    return scan, request.param, adaptive_result(scan, device="cpu", **request.param, **EVERYTHING)


@settings(max_examples=5)
@given(corner=st.tuples(*(st.integers(0, n - 1) for n in (4, 44, 10, 46))), size=st.integers(1, 9))
def test_a_part_is_filtered_as_within_the_whole(real_device, filtered_scan, corner, size):
    scan, options, whole = filtered_scan
    part = tuple(slice(at, at + size) for at in corner)
    result = adaptive_result(scan, part=part, estimate=whole.estimate, refine=True, device=real_device, **options)
    np.testing.assert_allclose(result["denoised"].data, whole["denoised"].data[part], atol=1e-4)
    np.testing.assert_allclose(result["denoised"].affine[:3, 3], np.multiply(corner[:0:-1], (2, 2, 3)))


def test_the_result_can_go_into_anything_that_takes_slices(tmp_path):
    class OnlySlices:
        def __init__(self, values):
            self.values, self.shape, self.dtype = values, values.shape, values.dtype

        def __getitem__(self, box):
            return self.values[box].copy()

        def __setitem__(self, box, block):
            self.values[box] = block

    noisy = normal((9, 1, 10))
    mapped, plain = np.memmap(tmp_path / "out", np.float32, "w+", shape=noisy.shape), np.empty(noisy.shape, np.float32)
    assert adaptive_result(noisy, out=mapped, device="cpu")["denoised"].data is mapped
    adaptive_result(OnlySlices(noisy), out=OnlySlices(plain), device="cpu")
    for filtered in (mapped, plain):
        np.testing.assert_array_equal(filtered, mg.denoise.adaptive(noisy, device="cpu"))


@settings(max_examples=40)
@given(
    shape=st.lists(st.sampled_from([2, 3, 5, 12]), min_size=2, max_size=4),
    values=st.sampled_from(["noise", "constant", "zero", "sparse", "step", "huge", "tiny"]),
    noise=st.sampled_from(["auto", "gaussian", "rician", "poisson"]),
    flags=st.tuples(*[st.sampled_from([None, True, False])] * 4),
)
@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_small_and_odd_images_give_finite_values_or_a_message(shape, values, noise, flags):
    draws = np.abs(normal(shape))
    step = np.broadcast_to(np.arange(shape[-1]) > 1, shape)
    images = {"constant": 0 * draws + 3, "zero": 0 * draws, "sparse": draws > 2, "step": step}
    image = (images | {"noise": draws, "huge": 1e25 * draws, "tiny": 1e-25 * draws})[values]
    options = {"correlated": flags[0], "varying": flags[1], "refine": bool(flags[2])}
    options["fourth_axis"] = "channels" if flags[3] and len(shape) == 4 else "auto"
    try:
        filtered = adaptive_result(image, noise=noise, device="cpu", **options)["denoised"].data
    except mg.MedGPUError as refusal:
        assert "too small" in str(refusal)
    else:
        assert np.abs(filtered).max() <= 1.5 * image.max()
        if values in ("constant", "zero", "step"):
            np.testing.assert_array_equal(filtered, image)


def test_negative_counts_are_refused_wherever_they_are(device):
    counts = np.random.default_rng(0).poisson(9, (20, 22))
    counts[19, 21] = -1
    with pytest.raises(mg.MedGPUError, match=r"negative values, which counts cannot have.*automatic"):
        mg.denoise.adaptive(counts, noise="poisson", device=device)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"noise": "speckle"}, "noise must be one of"),
        ({"noise": "rician"}, "no magnitude image"),
        ({"strength": -1}, "strength must be"),
        ({"refine": "yes"}, "refine must be"),
        ({"correlated": "auto"}, "correlated must be"),
        ({"convolution": "fft"}, "convolution needs method='monomial'"),
        ({"fourth_axis": "channels"}, "is 2D"),
        ({"noise_region": np.zeros((30, 30))}, "is empty"),
        ({"noise_region": np.ones((9, 9))}, "not on the grid"),
        ({"noise_region": np.eye(30)}, "too few usable voxels"),
        ({"noise_region": np.arange(900).reshape(30, 30) < 300}, "is constant"),
        ({"part": (slice(3, 3), slice(None))}, "part must have"),
        ({"out": np.empty((3, 3))}, "out must have the shape"),
    ],
)
def test_bad_options_are_explained(options, message):
    image = normal((30, 30))
    image[:10] = 5
    with pytest.raises(mg.MedGPUError, match=message):
        adaptive_result(image, device="cpu", **options)
