import itertools

import numpy as np
import pytest
from dmri.truth import as_scan, degrees_between, flat, frames, shells, unit_vectors
from scipy import special, stats
from scipy.optimize import least_squares

import napari_medgpu as mg
from napari_medgpu.core import harmonics

THREE_SHELLS = shells((1000, 2000, 3000), directions=30, references=6)
WATER = np.tile(2 * np.exp(-THREE_SHELLS.bvals * 3e-3), (60, 1))
MD, MKT = 0.8, 0.6


def fit(signals, gradients, device, **options):
    return mg.dmri.fit(as_scan(signals), "kurtosis", gradients=gradients, device=device, **options)


def fibres(count, mkt=MKT):
    """Their diffusivities are 1.4, 0.5 and 0.5, and their quartic form is the same along every direction."""
    b = THREE_SHELLS.bvals / 1000
    along = 0.5 + 0.9 * (unit_vectors(count, seed=1) @ THREE_SHELLS.bvecs.T) ** 2
    return np.exp(-b * along + b**2 / 6 * mkt * MD**2)


def sticks(count):
    """Dense fibres: two thirds of the water lies in sticks, and there is next to no kurtosis along them."""
    b = THREE_SHELLS.bvals / 1000
    along = (unit_vectors(count, seed=1) @ THREE_SHELLS.bvecs.T) ** 2
    return 0.65 * np.exp(-1.5 * b * along) + 0.35 * np.exp(-b * (0.5 + 1.1 * along))


def magnitudes(signals, sigma):
    real, imaginary = np.random.default_rng(0).normal(0, sigma, (2, *signals.shape))
    return np.hypot(signals + real, imaginary)


def median(result, name, count):
    return np.median(flat(result, name)[:count])


def test_recovers_the_kurtosis_of_two_compartments_as_summed_over_directions(device):
    gradients, rng = shells(directions=30), np.random.default_rng(0)
    turned = frames(40).reshape(2, 20, 3, 3)
    tensors = np.einsum("cvei,cve,cvej->cvij", turned, rng.uniform((1, 0.3, 0.1), (2.2, 0.8, 0.4), (2, 20, 3)), turned)

    def cumulants(n):
        """The diffusivity and the quartic form along (voxels, directions, 3), for equal shares."""
        along = np.einsum("vni,cvij,vnj->cvn", n, tensors, n)
        return along.mean(axis=0), 3 * along.var(axis=0)

    def kurtosis(n):
        diffusivity, form = cumulants(n)
        return form / diffusivity**2

    b, (diffusivity, form) = gradients.bvals / 1000, cumulants(np.tile(gradients.bvecs, (20, 1, 1)))
    result = fit(80 * np.exp(-b * diffusivity + b**2 / 6 * form), gradients, device)
    values, axes = np.linalg.eigh(tensors.mean(axis=0))
    z, angles = (np.arange(20_000) + 0.5) / 20_000, np.arange(20_000) * np.pi * (3 - np.sqrt(5))
    sphere = np.tile(np.c_[np.sqrt(1 - z**2) * np.cos(angles), np.sqrt(1 - z**2) * np.sin(angles), z], (20, 1, 1))
    circle = np.einsum("vie,en->vni", axes[:, :, :2], [f(np.arange(90) * np.pi / 90) for f in (np.cos, np.sin)])
    expected = {
        "mk": kurtosis(sphere).mean(axis=1),
        "ak": kurtosis(axes[:, None, :, 2])[:, 0],
        "rk": kurtosis(circle).mean(axis=1),
        "mkt": cumulants(sphere)[1].mean(axis=1) / values.mean(axis=1) ** 2,
        "ad": values[:, 2] / 1000,
        "s0": 80,
    }
    for name, truth in expected.items():
        np.testing.assert_allclose(flat(result, name), truth, rtol=2e-4, atol=2e-6 * (name != "ad"), err_msg=name)
    assert degrees_between(flat(result, "direction"), axes[:, :, 2]).max() < 0.01


def test_matches_dipy_on_a_real_scan(device, data, two_shells):
    reference = np.load(data("dmri/reference/dipy_dki_wls.npz"))
    result = fit(two_shells.signals, two_shells.gradients, device, noise="gaussian")
    alike = (two_shells.signals > 0).all(axis=1) & (flat(result, "status") == 1)
    assert alike.mean() > 0.9
    for name, limit in {"fa": 1e-5, "md": 1e-8, "ak": 1e-5, "mkt": 1e-5, "rk": 5e-3, "mk": 0.03}.items():
        differences = np.abs(flat(result, name) - reference[name])[alike]
        assert differences.max() < limit and np.median(differences) < 1e-4


def test_a_floor_that_denoising_left_is_found_and_allowed_for(device):
    clean = np.vstack([fibres(100), WATER])
    denoised = stats.rice.mean(clean / 0.07, scale=0.07) + np.random.default_rng(0).normal(0, 0.007, clean.shape)
    result = fit(denoised, THREE_SHELLS, device, noise="rician")  # the default's fit; it refuses this SNR of 14
    assert result.settings["floor_sigma"] == pytest.approx(0.07, rel=0.05)
    assert median(result, "mkt", 100) == pytest.approx(MKT, abs=0.03)
    assert median(result, "md", 100) == pytest.approx(MD / 1000, rel=0.01)
    assert median(result, "residual", 100) == pytest.approx(0.007, rel=0.15)
    assert median(fit(denoised, THREE_SHELLS, device, noise="gaussian"), "mkt", 100) > MKT + 0.2


def test_a_floor_that_was_removed_is_not_removed_again():
    scan = mg.Volume(as_scan(fibres(20)), gradients=THREE_SHELLS)
    result = mg.dmri.fit(scan.after("denoised", "denoise.adaptive", sigma=0.06, floor_removed=True), "kurtosis")
    np.testing.assert_allclose(flat(result, "mkt"), MKT, atol=1e-4)


def test_a_noise_map_sets_each_voxels_floor(device):
    sigmas = np.linspace(0.03, 0.06, 12)
    means = stats.rice.mean(fibres(12) / sigmas[:, None]) * sigmas[:, None]
    inside = np.arange(12).reshape(1, 1, 12) > 1
    result = fit(means, THREE_SHELLS, device, sigma=sigmas.reshape(1, 1, 12), mask=inside)
    np.testing.assert_allclose(flat(result, "mkt")[2:], MKT, atol=0.01)


@pytest.mark.parametrize("signals", [fibres(3), sticks(3)], ids=["free", "held at 0"])
def test_the_fit_is_scipys_penalised_least_squares_of_the_rician_mean(signals):
    measured = magnitudes(signals, 0.02)
    result = fit(measured, THREE_SHELLS, "cpu", sigma=0.02, noise="rician", keep="predicted")
    b = THREE_SHELLS.bvals[:, None] / 1000
    powers = [list(itertools.combinations_with_replacement(range(3), order)) for order in (2, 4)]
    squares, quartics = (THREE_SHELLS.bvecs[:, own].prod(axis=2) for own in powers)
    design = np.column_stack([np.ones(len(b)), b * squares, b**2 * quartics])
    added_at_2000 = 4 * harmonics.axes(45)[:, powers[1]].prod(axis=2)

    def misfit(unknowns, values):
        x = np.exp(2 * design @ unknowns) / (4 * 0.02**2)
        means = 0.02 * np.sqrt(np.pi / 2) * ((1 + 2 * x) * special.i0e(x) + 2 * x * special.i1e(x))
        return np.r_[means - values, values.max() * np.minimum(added_at_2000 @ unknowns[7:], 0)]

    for voxel, values in enumerate(measured):
        start = np.linalg.lstsq(design, np.log(signals[voxel]))[0]
        best = least_squares(misfit, start, args=(values,))
        np.testing.assert_allclose(result["predicted"].data[:, 0, 0, voxel], np.exp(design @ best.x), atol=0.004)
        rms = np.sqrt(np.mean(best.fun[: len(b)] ** 2))
        assert flat(result, "residual")[voxel] == pytest.approx(rms, rel=0.01)


def test_a_scan_as_acquired_is_fitted_as_rician(device):
    measured = magnitudes(np.vstack([fibres(300), WATER]), 0.04)
    assert median(fit(measured, THREE_SHELLS, device, noise="gaussian"), "mkt", 300) > MKT + 0.1
    result = fit(measured, THREE_SHELLS, device, keep="predicted")
    assert not any("floor" in warning for warning in result.warnings)
    assert median(result, "mkt", 300) == pytest.approx(MKT, abs=0.05)
    predicted, sigmas = result["predicted"].data[:, 0, 0, :20].T[..., None], np.linspace(0.024, 0.056, 80)
    deviances = -2 * stats.rice.logpdf(measured[:20, :, None], predicted / sigmas, scale=sigmas).sum(axis=1)
    np.testing.assert_allclose(flat(result, "aic")[:20], deviances.min(axis=1) + 2 * 23, atol=0.5)


def test_noise_leaves_few_black_voxels_in_dense_fibres(device):
    truth = median(fit(sticks(20), THREE_SHELLS, device), "mk", 20)
    measured = magnitudes(sticks(300), 0.03)
    plain, held = (flat(fit(measured, THREE_SHELLS, device, noise=noise), "mk") for noise in ("gaussian", "rician"))
    assert np.mean(plain < truth / 2) > 0.05 and np.mean(held < truth / 2) < 0.02
    assert np.median(held) == pytest.approx(truth, rel=0.1)


@pytest.mark.parametrize("options", [{}, {"sigma": 0.1}], ids=str)
@pytest.mark.parametrize("brightness", [1, 4], ids=["usual water", "water that outshines the tissue"])
def test_a_scan_that_is_too_noisy_is_refused_with_the_remedy(brightness, options):
    measured = magnitudes(np.vstack([fibres(300), brightness * WATER]), 0.1)
    with pytest.raises(mg.MedGPUError, match=r"SNR of 1[0-2], .*with or without denoising.*noise='rician'"):
        fit(measured, THREE_SHELLS, "cpu", **options)
    assert fit(measured, THREE_SHELLS, "cpu", noise="rician", **options).summary["voxels"] == 360


def test_a_scan_that_denoising_would_mend_is_told_to_and_one_that_it_did_not_is_not():
    signals = np.vstack([fibres(300, mkt=0.05), WATER])
    with pytest.raises(mg.MedGPUError, match="Fit the output of medgpu denoise"):
        fit(magnitudes(signals, 0.055), THREE_SHELLS, "cpu")
    scan = mg.Volume(as_scan(signals), gradients=THREE_SHELLS)
    with pytest.raises(mg.MedGPUError, match=r"acquired at an SNR of 5, .*with or without denoising"):
        mg.dmri.fit(scan.after("denoised", "denoise.adaptive", sigma=0.2, floor_removed=True), "kurtosis")


def test_tissue_that_diffuses_as_fast_as_a_newborns_is_checked_too():
    with pytest.raises(mg.MedGPUError, match="kurtosis cannot be measured"):
        fit(magnitudes(fibres(300, mkt=0) ** 2, 0.05), THREE_SHELLS, "cpu")


def test_a_denoised_scan_that_was_acquired_at_an_snr_of_12_is_refused():
    scan = mg.Volume(as_scan(fibres(20)), gradients=THREE_SHELLS)
    with pytest.raises(mg.MedGPUError, match=r"acquired at an SNR of 12, .*with or without denoising"):
        mg.dmri.fit(scan.after("denoised", "denoise.adaptive", sigma=1 / 12, floor_removed=True), "kurtosis")


def denoised(signals, sigma):
    scan = mg.Volume(as_scan(signals), gradients=THREE_SHELLS)
    return scan.after("denoised", "denoise.adaptive", sigma=sigma, floor_removed=True)


def test_a_signal_below_the_floor_that_was_removed_has_no_kurtosis(device):
    """A denoiser that finds sigma a tenth too low leaves water at room temperature with a kurtosis of 0.4."""
    cool_water = np.hypot(np.tile(np.exp(-2.1e-3 * THREE_SHELLS.bvals), (40, 1)), 0.025)
    with pytest.raises(mg.MedGPUError, match="below the noise floor in its highest shell"):
        mg.dmri.fit(denoised(cool_water, 0.04), "kurtosis", device=device)
    result = mg.dmri.fit(denoised(np.vstack([fibres(100), cool_water]), 0.04), "kurtosis", device=device)
    assert result["mkt"].known.covered.ravel().tolist() == [True] * 100 + [False] * 40
    assert result["md"].known.covered.all()


def test_a_newborns_white_matter_on_the_floor_is_refused_though_its_cortex_is_not():
    cortex, white = (np.exp(-md * 1e-3 * THREE_SHELLS.bvals) for md in (1.0, 1.6))
    scan = denoised(np.vstack([np.tile(cortex, (75, 1)), np.tile(white, (25, 1))]), 0.03)
    with pytest.raises(mg.MedGPUError, match=r"below the noise floor .* Leave that shell out"):
        mg.dmri.fit(scan, "kurtosis")
    assert mg.dmri.fit(scan, "kurtosis", shells="0-2000")["mkt"].known.covered.all()


def test_ak_and_rk_are_withheld_where_denoising_would_have_lowered_rk(device):
    result = mg.dmri.fit(denoised(fibres(20), 1 / 17), "kurtosis", device=device)
    assert any("ak and rk are left at 0" in text for text in result.warnings)
    assert not any(result[name].data.any() or result[name].known.covered.any() for name in ("ak", "rk"))
    assert median(result, "mkt", 20) == pytest.approx(MKT, abs=1e-3)
    for scan, noise in (denoised(fibres(20), 1 / 17), "rician"), (denoised(fibres(20), 1 / 30), "auto"):
        result = mg.dmri.fit(scan, "kurtosis", noise=noise, device=device)
        assert median(result, "rk", 20) == pytest.approx(MKT * MD**2 / 0.5**2, rel=1e-3)


@pytest.mark.parametrize("history", [None, {"sigma": 0.004, "floor_removed": True}, {"sigma": 0.05}], ids=str)
def test_the_floor_in_air_counts_though_another_tools_denoising_left_values_below_0(history):
    means = stats.rice.mean(np.vstack([fibres(300), np.zeros((200, len(THREE_SHELLS)))]) / 0.05, scale=0.05)
    means += np.random.default_rng(0).normal(0, 0.004, means.shape) * np.repeat([1, 0.3], [300, 200])[:, None]
    means[:4, -1] = -0.001
    scan = mg.Volume(as_scan(means), gradients=THREE_SHELLS)
    scan = scan.after("denoised", "denoise.adaptive", **history) if history else scan
    result = mg.dmri.fit(scan, "kurtosis")
    assert result.settings["floor_sigma"] == pytest.approx(0.05, rel=0.05)
    assert median(result, "mkt", 300) == pytest.approx(MKT, abs=0.03)


@pytest.mark.parametrize("is_denoised", [True, False], ids=["denoised", "real-valued"])
def test_fat_is_not_taken_for_a_floor_in_air(is_denoised):
    signals = np.vstack([sticks(300), np.full((200, len(THREE_SHELLS)), 0.12)])
    signals += np.random.default_rng(0).normal(0, 0.002 if is_denoised else 0.01, signals.shape)
    scan = denoised(signals, 0.02) if is_denoised else mg.Volume(as_scan(signals), gradients=THREE_SHELLS)
    assert "floor_sigma" not in mg.dmri.fit(scan, "kurtosis", noise="rician").settings


def test_water_outside_a_denoisers_mask_shows_no_floor_that_it_left():
    result = mg.dmri.fit(denoised(np.vstack([fibres(100), magnitudes(WATER, 0.04)]), 0.04), "kurtosis")
    assert median(result, "rk", 100) == pytest.approx(MKT * MD**2 / 0.5**2, rel=1e-3)


def test_stripping_a_real_scan_of_its_air_leaves_its_neurite_density(data):
    scan = mg.load(data("tracts/multishell/dwi.nii.gz"))
    inside = mg.anatomy.brain_mask(scan).data > 0
    white = inside & (mg.dmri.fit(scan, "tensor", mask=inside)["fa"].data > 0.5)
    whole, stripped = (mg.dmri.fit(own, "noddi", mask=white) for own in (scan, scan.with_data(scan.data * inside)))
    assert np.median((stripped["ndi"].data - whole["ndi"].data)[white]) == pytest.approx(0, abs=0.01)


def test_a_withheld_map_is_neither_drawn_nor_tested():
    good, withheld = (mg.dmri.fit(denoised(fibres(20), 1 / snr), "kurtosis")["rk"] for snr in (30, 17))
    with pytest.raises(mg.MedGPUError, match=r"1 of the maps have no data in any voxel .* Leave them out"):
        mg.fmri.group_test([good, good, withheld], uncovered="keep")
    with pytest.raises(mg.MedGPUError, match="no data in any voxel"):
        mg.figure(withheld)


def test_ak_and_rk_are_withheld_where_noise_would_choose_the_main_axis():
    decays = MD * THREE_SHELLS.bvals / 1000
    grey = np.tile(np.exp(-decays + MKT / 6 * decays**2), (400, 1))
    noisy, quiet = (magnitudes(grey, sigma) for sigma in (0.03, 0.004))
    assert median(fit(noisy, THREE_SHELLS, "cpu", noise="rician"), "ak", 400) > MKT + 0.075
    result = fit(noisy, THREE_SHELLS, "cpu")
    assert any("would raise ak" in text and "medgpu denoise" in text for text in result.warnings)
    assert not result["ak"].known.covered.any() and median(result, "mkt", 400) == pytest.approx(MKT, abs=0.03)
    for name in "ak", "rk":
        assert median(fit(quiet, THREE_SHELLS, "cpu"), name, 400) == pytest.approx(MKT, abs=0.05)


def test_a_liquid_is_refused_where_noise_would_give_it_a_kurtosis():
    slow = np.tile(np.exp(-0.6e-3 * THREE_SHELLS.bvals), (300, 1))
    with pytest.raises(mg.MedGPUError, match="noise biases its kurtosis"):
        fit(magnitudes(slow, 0.02), THREE_SHELLS, "cpu")
    assert median(fit(magnitudes(slow, 0.003), THREE_SHELLS, "cpu"), "mkt", 300) == pytest.approx(0, abs=0.05)


def test_noise_that_interpolation_hid_from_the_denoiser_counts_as_acquired():
    signals = np.hypot(np.vstack([fibres(100), WATER]), 0.07)
    with pytest.raises(mg.MedGPUError, match=r"acquired at an SNR of 1[23], "):
        mg.dmri.fit(denoised(signals, 0.055), "kurtosis")


def test_the_floor_of_two_coils_is_allowed_for(device):
    signals = np.vstack([fibres(300), WATER])
    other_coil = np.linalg.norm(np.random.default_rng(1).normal(0, 0.03, (2, *signals.shape)), axis=0)
    result = fit(np.hypot(magnitudes(signals, 0.03), other_coil), THREE_SHELLS, device)
    assert median(result, "mkt", 300) == pytest.approx(MKT, abs=0.04)


def test_the_kurtosis_of_free_water_is_no_data(device):
    result = fit(magnitudes(np.vstack([fibres(300), WATER]), 0.03), THREE_SHELLS, device, noise="rician")
    for name in "mk", "ak", "rk", "mkt":
        covered = result[name].covered.ravel()
        assert covered[:300].all() and not covered[300:].any()
    assert result["md"].covered.all()


def test_air_around_a_small_object_with_one_reference_is_not_taken_for_tissue():
    signals = np.vstack([fibres(60), np.zeros((1400, len(THREE_SHELLS)))])[:, 5:]
    gradients = mg.dmri.Gradients(THREE_SHELLS.bvals[5:], THREE_SHELLS.bvecs[5:])
    assert median(fit(magnitudes(signals, 0.03), gradients, "cpu"), "mkt", 60) == pytest.approx(MKT, abs=0.05)


def test_a_floor_is_allowed_for_in_values_cut_to_coarse_whole_numbers():
    measured = np.floor(magnitudes(50 * np.vstack([fibres(300), WATER]), 2.5))
    assert fit(measured, THREE_SHELLS, "cpu", noise="rician").settings["noise"] == "rician"


def test_a_floor_that_the_denoiser_removed_only_in_part_is_allowed_for(device):
    """Interpolation lowers the scatter from which a denoiser finds sigma, and leaves the floor as it was."""
    means = stats.rice.mean(np.vstack([fibres(100), WATER]) / 0.064, scale=0.064)
    left = np.sqrt(means**2 - np.pi / 2 * 0.046**2) + np.random.default_rng(0).normal(0, 0.005, means.shape)
    scan = mg.Volume(as_scan(left), gradients=THREE_SHELLS)
    scan = scan.after("denoised", "denoise.adaptive", sigma=0.046, floor_removed=True)
    assert median(mg.dmri.fit(scan, "kurtosis", device=device), "mkt", 100) == pytest.approx(MKT, abs=0.04)
    assert median(mg.dmri.fit(scan, "kurtosis", noise="gaussian", device=device), "mkt", 100) > MKT + 0.1


def test_a_real_scan_keeps_its_kurtosis_when_noise_is_added(data):
    scan = mg.load(data("dmri/b6k/dwi.nii.gz"))
    white = mg.dmri.fit(scan, "tensor", device="cpu")["fa"].data > 0.4
    noisier = scan.with_data(magnitudes(np.asarray(scan.data), 15).astype(np.float32))
    before = mg.dmri.fit(scan, "kurtosis", mask=white, noise="rician", device="cpu")
    after = mg.dmri.fit(noisier, "kurtosis", mask=white, noise="rician", device="cpu")
    for name in "mk", "mkt", "ak":
        assert np.median(after[name].data[white]) == pytest.approx(np.median(before[name].data[white]), abs=0.05)


def test_a_scan_whose_floor_shows_only_in_free_water_is_fitted_as_acquired(device):
    result = fit(magnitudes(np.vstack([fibres(50), WATER]), 0.005), THREE_SHELLS, device)
    assert not any("floor" in warning for warning in result.warnings)
    assert median(result, "mkt", 50) == pytest.approx(MKT, abs=0.02)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("options", [{"noise": "gaussian"}, {}, {"sigma": 1.0}], ids=str)
@pytest.mark.parametrize("form", [np.abs, np.positive])
def test_noise_and_unusable_voxels_give_finite_maps(device, options, form):
    gradients = shells()
    signals = np.random.default_rng(0).normal(size=(200, len(gradients))) * np.geomspace(1e-30, 1e30, 200)[:, None]
    signals[0, 0], signals[1], signals[2], signals[3] = np.nan, 5, 0, np.geomspace(1e-30, 1e30, len(gradients))
    result = fit(form(signals), gradients, device, **{"noise": "rician"} | options)
    assert flat(result, "status")[:3].tolist() == [3, 3, 0]
    assert all(np.isfinite(result[name].data).all() for name in result)


@pytest.mark.parametrize("gradients", [shells((1000,), 60), shells((990, 1010), 30), shells(directions=7)])
def test_a_protocol_that_cannot_determine_it_is_refused(gradients):
    with pytest.raises(mg.MedGPUError, match="cannot determine kurtosis"):
        fit(np.ones((1, len(gradients))), gradients, "cpu")
