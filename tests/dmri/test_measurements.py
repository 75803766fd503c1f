"""Which volumes a fit uses, at which b-values and on which scale, and whether they can determine its model."""

import numpy as np
import pytest
import sympy
from dmri.truth import (
    as_scan,
    bingham_signals,
    degrees_between,
    flat,
    frames,
    shells,
    stick_signals,
    tensor_signals,
    tissue,
    unit_vectors,
)
from hypothesis import given
from hypothesis import strategies as st

import napari_medgpu as mg
from napari_medgpu.dmri import Gradients

EIGENVALUES = np.tile([1.5e-3, 5e-4, 4e-4], (200, 1))
MD = 8e-4


def table(*blocks):
    """From pairs of a b-value and a count."""
    bvals = np.concatenate([np.full(count, b) for b, count in blocks])
    return Gradients(bvals, unit_vectors(len(bvals), seed=1))


def noisy(signals, sigma=0.02):
    real, imaginary = np.random.default_rng(0).normal(0, sigma, (2, *signals.shape))
    return np.hypot(signals + real, imaginary)


def fit(signals, gradients, model="tensor", device="cpu", **options):
    return mg.dmri.fit(as_scan(signals), model, gradients=gradients, device=device, **options)


@pytest.mark.parametrize(
    ("model", "blocks", "used"),
    [
        ("tensor", [(0, 2), (700, 10), (1510, 10), (2000, 20)], [0, 700, 1510]),
        ("tensor", [(0, 2), (2000, 20), (3000, 20)], [0, 2000]),
        ("tensor", [(0, 2), (200, 8), (2000, 20), (3000, 20)], [0, 200, 2000]),
        ("tensor", [(0, 2), (1000, 3), (2000, 20), (3000, 20)], [0, 1000, 2000]),
        ("kurtosis", [(0, 2), (1000, 20), (3000, 20), (10_000, 20)], [0, 1000, 3000]),
        ("kurtosis", [(0, 2), (1000, 20), (3500, 20), (10_000, 20)], [0, 1000, 3500]),
        ("kurtosis", [(0, 2), (1000, 20), (2500, 20), (3750, 20)], [0, 1000, 2500]),
        ("kurtosis", [(0, 2), (1000, 15), (2500, 15), (3750, 15), (4500, 15)], [0, 1000, 2500, 3750]),
        ("kurtosis", [(0, 2), (1000, 15), (2500, 15), (10_000, 15)], [0, 1000, 2500]),
        ("noddi", [(0, 2), (1000, 20), (3000, 20), (30_000, 20)], [0, 1000, 3000]),
    ],
)
def test_each_model_uses_the_shells_where_it_holds_and_says_which(model, blocks, used):
    gradients = table(*blocks)
    signals = tissue(gradients, 3)[0]
    is_used = np.isin(gradients.bvals, used)
    result = fit(signals, gradients, model, keep="predicted")
    alone = fit(signals[:, is_used], Gradients(gradients.bvals[is_used], gradients.bvecs[is_used]), model, shells="all")
    np.testing.assert_allclose(flat(result, next(iter(alone))), flat(alone, next(iter(alone))), atol=1e-4)
    assert result.settings["shells"] == used and result.summary["shells"] == ", ".join(map(str, used))
    assert result.summary["measurements"] == is_used.sum() and result["predicted"].n_frames == len(gradients)
    np.testing.assert_array_equal(result.gradients.bvals, gradients.bvals[is_used])


def test_white_matter_has_its_diffusivity_in_a_scan_that_goes_up_to_6000(data):
    scan, mask = data("dmri/b6k/dwi.nii.gz"), data("dmri/b6k/mask.nii.gz")
    default, everything = (mg.dmri.fit(scan, "tensor", mask=mask, shells=chosen) for chosen in ("auto", "all"))
    white = default["fa"].data > 0.5
    assert 0.62e-3 < np.median(default["md"].data[white]) < 0.8e-3 and np.median(everything["md"].data[white]) < 0.45e-3
    assert np.array_equal(default.mask.data, mg.load(mask).data > 0)


def test_few_low_volumes_do_not_lower_the_kurtosis_of_white_matter(data):
    scan, mask = data("dmri/b6k/dwi.nii.gz"), data("dmri/b6k/mask.nii.gz")
    tensor = mg.dmri.fit(scan, "tensor", mask=mask)
    white = (tensor["fa"].data > 0.4) & (tensor["md"].data < 1e-3) & (tensor["s0"].data > 100)  # no fluid or dark rim
    mk = mg.dmri.fit(scan, "kurtosis", mask=white)["mk"]
    assert np.median(mk.data[white]) > 0.7 and mk.covered[white].mean() > 0.97


def test_the_low_b_values_of_a_perfusion_scan_are_each_named():
    gradients = table((0, 2), (30, 3), (60, 3), (1000, 20))
    assert fit(tensor_signals(gradients, EIGENVALUES[:3])[0], gradients).summary["shells"] == "0, 30, 60, 1000"


def test_two_shells_ex_vivo_give_the_axes_and_cover_no_neurite_density():
    gradients = shells((3000, 6000), directions=45, references=8)
    axes, fans = frames(20)[:, :2].transpose(1, 0, 2)
    signals = noisy(bingham_signals(gradients, 0.6, 0.2, 0.2, 0.1, axes, fans, 0.6e-3, 2e-3, 0.1), 1 / 40)
    result = fit(signals, gradients, "noddi", preset="ex-vivo")
    assert not any(result[name].covered.any() for name in ("ndi", "neurite_fraction"))
    assert "cannot determine ndi" in result.warnings[0]
    assert result["direction"].covered.all() and degrees_between(flat(result, "direction"), axes).max() < 6
    held = fit(signals, gradients, "noddi", preset="ex-vivo", fixed={"fdot": 0.1})
    assert held["ndi"].covered.all() and np.median(flat(held, "ndi")) == pytest.approx(0.6, abs=0.03)
    poor = table((0, 6), (200, 1), (3000, 60))
    with pytest.raises(mg.MedGPUError, match="cannot determine ndi"):
        fit(noisy(tensor_signals(poor, EIGENVALUES / 3)[0], 1 / 40), poor, "noddi", preset="ex-vivo")


def test_kurtosis_is_refused_far_beyond_its_shells_unless_the_tissue_diffuses_slowly():
    gradients = table((0, 2), (3000, 20), (7000, 20))
    with pytest.raises(mg.MedGPUError, match=r"Kurtosis holds up to b = 3000.*shells='all'"):
        fit(tensor_signals(gradients, EIGENVALUES[:3])[0], gradients, "kurtosis")
    fixed = fit(tensor_signals(gradients, EIGENVALUES[:3] / 4)[0], gradients, "kurtosis")
    assert flat(fixed, "md") == pytest.approx(MD / 4, rel=1e-3)


@pytest.mark.parametrize(
    "options", [{"drop": [4, 23, 24, 25]}, {"drop": "4, 23 - 25"}, {"shells": "1500-2500", "drop": np.arange(23, 26)}]
)
def test_volumes_that_are_left_out_play_no_part(device, options):
    gradients = shells((1000, 2000))
    clean = tensor_signals(gradients, EIGENVALUES[:4])[0]
    signals = clean.copy()
    signals[:, [4, 23, 24, 25]] = [np.nan, 0, 9, 0.9]
    result = fit(signals, gradients, device=device, keep="predicted", **{"shells": [1000, 2000]} | options)
    assert flat(result, "md") == pytest.approx(MD, rel=1e-4)
    np.testing.assert_allclose(result["predicted"].data[:, 0, 0].T, clean, atol=1e-4)


@pytest.mark.parametrize("case", ["held", "held and long", "counted already", "not normalised"])
def test_the_signal_tells_whether_the_lengths_hold_the_b_values(case):
    true = shells((500, 1000))
    is_weighted = true.bvals > 0
    bvals, lengths = {
        "held": (1000 * is_weighted, np.sqrt(true.bvals / 1000)),
        "held and long": (500 * is_weighted, np.sqrt(true.bvals / 500)),
        "counted already": (true.bvals, np.sqrt(true.bvals / 1000)),
        "not normalised": (true.bvals, np.resize([1, 2**0.5, 3**0.5], len(true))),
    }[case]
    signals, stated = noisy(tensor_signals(true, EIGENVALUES)[0]), Gradients(bvals, true.bvecs * lengths[:, None])
    result = fit(signals, stated)
    assert np.median(flat(result, "md")) == pytest.approx(MD, rel=0.01)
    np.testing.assert_allclose(result.gradients.bvals, true.bvals)
    np.testing.assert_array_equal(fit(signals, stated, b_scaling=False).gradients.bvals, bvals)


@pytest.mark.parametrize(
    ("blocks", "gains"),
    [
        ([(0, 1), (700, 20), (0, 1), (1400, 20)], [1, 1, 1.1, 1.1]),
        ([(0, 3), (700, 20), (0, 3), (1400, 20), (0, 2), (700, 20)], [1, 1, 0.2, 0.2, 3, 3]),
        ([(700, 20), (0, 1), (1400, 20), (0, 1)], [1, 1, 0.7, 0.7]),
        ([(0, 2), (1000, 20), (1000, 20)], [1, 1, 1.3]),
        ([(0, 2), (1000, 20), (0, 2)], [1, 1, 0.6]),
    ],
)
def test_series_that_were_joined_are_brought_to_one_gain(real_device, blocks, gains):
    gradients, factors = table(*blocks), np.repeat(gains, [count for _, count in blocks])
    clean = tensor_signals(gradients, EIGENVALUES)[0]
    result = fit(noisy(clean) * factors, gradients, device=real_device, keep="predicted")
    assert np.median(flat(result, "md")) == pytest.approx(MD, rel=0.015)
    np.testing.assert_allclose(result.settings["gains"], factors, rtol=0.015)
    np.testing.assert_allclose(result["predicted"].data.mean(axis=(1, 2, 3)), clean.mean(axis=0) * factors, rtol=0.03)
    assert "gains" not in fit(noisy(clean) * factors, gradients, match_gains=False).settings


@given(st.sampled_from([6, 12, 20, 40]), st.sampled_from([0.002, 0.03, 0.1]), st.integers(0, 999))
def test_one_bundle_with_drift_and_a_spoilt_volume_is_one_series(directions, sigma, seed):
    gradients = table((0, 2), (1000, directions), (0, 1), (2500, directions), (0, 1))
    axes = np.tile(frames(1, seed)[:, :1], (100, 1, 1))
    signals = stick_signals(gradients, np.full((100, 1), 0.6), axes, [1.5e-3] * 100)
    signals *= np.linspace(1, 0.95, len(gradients))
    signals[:, 2 + seed % directions] *= 0.6
    assert "gains" not in fit(noisy(signals, sigma), gradients).settings


def test_joins_that_no_gain_undoes_are_refused():
    gradients = table((0, 2), (700, 20), (1400, 20), (0, 2))
    signals = noisy(tensor_signals(gradients, EIGENVALUES)[0]) * np.repeat([1, 1.3], 22)
    with pytest.raises(mg.MedGPUError, match="may be at volume 2 or 22 or 42"):
        fit(signals, gradients)
    gradients = table((0, 2), (700, 20), (0, 2), (1400, 20))
    t2 = np.resize([60, 80, 1000], (200, 1))
    signals = tensor_signals(gradients, EIGENVALUES)[0] * np.exp(-np.repeat([60, 100], 22) / t2)
    with pytest.raises(mg.MedGPUError, match=r"From volume 22 on.*another echo time"):
        fit(noisy(signals, 0.01), gradients)


@pytest.mark.parametrize("name", ["dmri/b1k_b2k/dwi", "tracts/motion/dwi", "files/dwi/small_101D"])
@pytest.mark.filterwarnings("ignore::napari_medgpu.MedGPUWarning")
def test_real_scans_are_taken_as_they_are(data, name):
    scan = mg.load(data(f"{name}.nii.gz"))
    one = np.zeros(scan.grid_shape, bool)
    one[tuple(size // 2 for size in scan.grid_shape)] = True
    settings = mg.dmri.fit(scan, "ball-sticks", sticks=1, mask=one, device="cpu").settings
    assert settings["noise"] == "rician" and "gains" not in settings and not settings["b_scaling"]


def free_water_model():
    model = mg.dmri.Model("free-water")
    f = model.parameter("f", 0, 1, start=0.2)
    along, across = model.parameter("ad", 0, 3e-3, start=1.5e-3), model.parameter("rd", 0, 3e-3, start=5e-4)
    zeppelin = sympy.exp(-model.b * (across + (along - across) * model.axis() ** 2))
    model.signal = model.s0 * (f * sympy.exp(-model.b * 3e-3) + (1 - f) * zeppelin)
    return model


def test_a_protocol_is_judged_at_the_scans_noise():
    poor, sound = table((0, 6), (200, 1), (1000, 60)), table((0, 6), (1000, 30), (2000, 30))
    signals, truth = tissue(poor, 40)
    with pytest.raises(mg.MedGPUError, match=r"SNR of \d\d, .* cannot determine ndi .*force=True"):
        fit(noisy(signals, 1 / 40), poor, "noddi")
    assert fit(noisy(signals, 1 / 40), poor, "noddi", force=True).summary["voxels"] == 40
    assert fit(noisy(signals, 1 / 40), poor, "noddi", bounds={"fiso": (0, 0.05)}).summary["voxels"] == 40
    assert np.median(np.abs(flat(fit(noisy(signals, 1e-3), poor, "noddi"), "ndi") - truth["ndi"])) < 0.02
    assert fit(noisy(tissue(sound, 40)[0], 1 / 8), sound, "noddi").summary["voxels"] == 40

    one = table((0, 6), (1000, 60))
    with pytest.raises(mg.MedGPUError, match=r"SNR of .* cannot determine f "):
        fit(noisy(tissue(one, 40)[0], 1 / 40), one, free_water_model())


def test_several_shells_give_no_false_second_stick():
    gradients = shells((1000, 3000), 30)
    signals = stick_signals(gradients, np.full((60, 1), 0.5), frames(60)[:, :1], [1.2e-3] * 60, [9e-4] * 60)
    default, plain = (fit(noisy(signals, 0.01), gradients, "ball-sticks", gamma=gamma) for gamma in (None, False))
    assert np.median(flat(default, "f2")) < 0.025 and np.median(flat(plain, "f2")) > 0.05
