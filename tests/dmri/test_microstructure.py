"""The free-water tensor and the models of shell means, against simulations with a known truth and against DIPY."""

from functools import partial

import numpy as np
import pytest
from dmri import microstructure_truth as brute
from dmri.truth import as_scan, degrees_between, flat, shells, tensor_signals, unit_vectors
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import optimize, special
from scipy.spatial.transform import Rotation
from support.nvrtc import compile_for

import napari_medgpu as mg
from napari_medgpu.dmri import Gradients, catalogue
from napari_medgpu.dmri.solvers import problem

THREE = brute.protocol([1000, 2000, 3000])
TIMED = brute.protocol([500, 1000, 2000, 3000, 6000, 10_000], 60, big_delta=0.022, small_delta=0.012)
MIXED = brute.protocol([1000, 2000, 4000, 1000, 2000, 1500], [45, 60, 60, 45, 60, 10], shapes=[1, 1, 1, -0.5, -0.5, 0])
PLUS = {"f": 0.55, "da": 2.3e-3, "de_par": 1.6e-3, "de_perp": 5e-4, "fiso": 0.05}


def fit(signals, model, gradients, **options):
    return mg.dmri.fit(as_scan(signals), model, gradients=gradients, **{"device": "cpu", **options})


def fibres(count, highest_kappa=12, seed=0):
    return brute.watson(np.random.default_rng(seed).uniform(0, highest_kappa, count), unit_vectors(count, seed))


def smt_tissue(gradients, count):
    intra, d = np.random.default_rng(1).uniform((0.2, 1.2e-3), (0.8, 2.6e-3), (count, 2)).T
    return brute.smt(gradients, intra, d, fibres(count)[0]), intra, d


def white_matter(gradients, count, **kernel):
    density, p2 = brute.watson(np.full(count, 8), unit_vectors(count))
    return brute.standard(gradients, *(np.full(count, value) for value in (PLUS | kernel).values()), density), p2


def test_free_water_and_its_tensor_are_recovered(any_device):
    table = shells((500, 1000, 3000))
    rng = np.random.default_rng(0)
    eigenvalues = rng.uniform((1e-3, 5e-4, 1e-4), (2e-3, 8e-4, 4e-4), (30, 3))
    tissue, axes = tensor_signals(table, eigenvalues)
    fiso = rng.uniform(0, 0.8, (30, 1))
    result = fit((1 - fiso) * tissue + fiso * np.exp(-3e-3 * table.bvals), "free-water", table, device=any_device)
    assert result.summary["shells"] == "0, 500, 1000"
    np.testing.assert_allclose(flat(result, "fiso"), fiso[:, 0], atol=2e-3)
    np.testing.assert_allclose(flat(result, "md"), eigenvalues.mean(axis=1), rtol=5e-3)
    assert degrees_between(flat(result, "direction"), axes).max() < 0.1


def test_pure_water_is_flagged_and_has_no_tissue():
    table = shells((500, 1000), 30, 6)
    result = fit(brute.magnitudes(np.tile(np.exp(-3e-3 * table.bvals), (40, 1)), 0.01), "free-water", table)
    assert flat(result, "fiso").min() > 0.9
    assert result["fa"].covered.mean() < 0.1


def test_free_water_matches_dipy(real_device, data, two_shells):
    dipy = np.load(data("tracts/reference/dipy_fwdti.npz"))
    result = fit(
        two_shells.signals[dipy["index"]], "free-water", two_shells.gradients, noise="gaussian", device=real_device
    )
    is_free = (dipy["evals"].min(axis=1) > 1e-5) & (dipy["f"] < 0.9)  # DIPY lets an eigenvalue go below 0
    assert is_free.mean() > 0.85
    for ours, theirs, limit in (("fiso", "f", 1e-3), ("fa", "fa", 1e-3), ("md", "md", 1e-6)):
        assert np.quantile(np.abs(flat(result, ours) - dipy[theirs])[is_free], 0.99) < limit


@pytest.mark.parametrize("table", [THREE, MIXED], ids=["linear", "mixed"])
def test_smt_is_recovered_whatever_the_dispersion(any_device, table):
    signals, intra, d = smt_tissue(table, 20)
    result = fit(signals, "smt", table, noise="gaussian", device=any_device)
    np.testing.assert_allclose(flat(result, "intra"), intra, atol=0.005)
    np.testing.assert_allclose(flat(result, "d"), d, rtol=0.01)


@pytest.mark.parametrize("counts", [[30, 30, 30], [6, 12, 18]])
def test_the_anisotropy_of_parallel_fibres_is_not_taken_for_noise(real_device, counts):
    table = brute.protocol([1000, 2000, 3000], counts)
    along = table.bvals * 2e-3 * (unit_vectors(4096) @ table.bvecs.T) ** 2
    clean = 0.6 * np.exp(-along) + 0.4 * np.exp(-0.6 * along - 0.4 * 2e-3 * table.bvals)
    real, imaginary = np.random.default_rng(0).normal(0, 0.02, (2, *clean.shape))
    scan = 1000 * np.hypot(clean + real, imaginary).T.reshape(-1, 16, 16, 16)
    found, known = (mg.dmri.fit(scan, "smt", gradients=table, sigma=own, device=real_device) for own in (None, 20.0))
    assert np.median(found["intra"].data) == pytest.approx(np.median(known["intra"].data), abs=0.04)


def test_the_tracts_of_a_real_scan_with_few_directions_keep_their_neurites(data, real_device):
    fit_b6k = partial(mg.dmri.fit, data("dmri/b6k/dwi.nii.gz"), mask=data("dmri/b6k/mask.nii.gz"), device=real_device)
    tracts = fit_b6k("tensor")["fa"].data > 0.7
    assert np.median(fit_b6k("smt")["intra"].data[tracts]) > 0.55
    sandi = fit_b6k("sandi", mask=tracts, big_delta=0.042, small_delta=0.0317)
    assert sandi["fneurite"].data[tracts].min() > 0 and "fneurite_sd" in sandi


def test_uneven_directions_do_not_bias_a_mean():
    vectors = unit_vectors(64) * [1.6, 1, 1]
    table = Gradients(np.repeat([0, 700, 1500], [4, 30, 30]), vectors / np.linalg.norm(vectors, axis=1, keepdims=True))
    signals = brute.smt(table, np.full(2, 0.5), np.full(2, 2e-3), brute.watson([4, 4], np.eye(3)[:2])[0])
    assert np.ptp(signals[:, 34:].mean(axis=1)) > 0.05
    np.testing.assert_allclose(flat(fit(signals, "smt", table, noise="gaussian"), "intra"), 0.5, atol=0.03)


def test_shell_means_are_weighted_by_their_counts():
    counts = np.array([2, 60, 5, 20])
    bvals = np.array([0, 500, 1500, 2500])
    table = Gradients(np.repeat(bvals, counts), np.zeros((counts.sum(), 3)))
    means = np.array([1, 0.62, 0.4, 0.2])

    def smt(s0, v, d):
        stick = lambda x: np.sqrt(np.pi / 4 / (x + 1e-12)) * special.erf(np.sqrt(x + 1e-12))  # noqa: E731
        x = bvals * d / 1000
        return s0 * (v * stick(x) + (1 - v) * np.exp(-x * (1 - v)) * stick(x * v))

    weighted, plain = (
        optimize.least_squares(lambda p, w=w: w * (smt(*p) - means), [1, 0.4, 1.5], xtol=1e-12).x
        for w in (counts**0.5, 1)
    )
    result = fit(np.repeat(means, counts)[None], "smt", table, noise="gaussian", match_gains=False)
    assert abs(weighted[1] - plain[1]) > 0.02
    assert result["intra"].data.item() == pytest.approx(weighted[1], abs=1e-3)


@pytest.mark.parametrize("snr", [15, 50])
def test_the_floor_is_taken_from_shell_means(real_device, snr):
    signals, intra, _ = smt_tissue(THREE, 200)
    noisy = brute.magnitudes(np.tile(signals, (5, 1)), 1 / snr)
    found, plain = (fit(noisy, "smt", THREE, noise=noise, device=real_device) for noise in ("auto", "gaussian"))
    assert abs(np.median(flat(found, "intra") - np.tile(intra, 5))) < 0.5 / snr / 2
    assert np.median(flat(plain, "intra") - np.tile(intra, 5)) > 0.5 / snr
    assert np.median(found["sigma"].data) == pytest.approx(1 / snr, rel=0.06)


@settings(max_examples=5, deadline=None, derandomize=True)
@given(st.integers(0, 1000), st.floats(1e-3, 1e6))
def test_shell_models_ignore_the_order_of_volumes_the_frame_and_the_scale(seed, scale):
    noisy = brute.magnitudes(smt_tissue(THREE, 6)[0], 0.02)
    order = np.random.default_rng(seed).permutation(len(THREE))
    turned = Gradients(THREE.bvals[order], Rotation.random(random_state=seed).apply(THREE.bvecs[order]))
    first = fit(noisy, "smt", THREE)
    second = fit(scale * noisy[:, order], "smt", turned)
    np.testing.assert_allclose(second["intra"].data, first["intra"].data, atol=1e-3)


def test_sandi_is_recovered(any_device):
    truth = {"fneurite": [0.3, 0.45], "fsoma": [0.4, 0.25], "radius": [6, 5], "d_neurite": [2e-3, 2.3e-3]}
    truth = {name: np.array(values) for name, values in (truth | {"d_extra": [1.5e-3, 1.2e-3]}).items()}
    result = fit(
        brute.sandi(TIMED, *truth.values(), fibres(2, 3)[0]),
        "sandi",
        TIMED,
        noise="gaussian",
        search=("grid", "lm"),
        device=any_device,
    )
    for name, values in truth.items():
        np.testing.assert_allclose(flat(result, name), values, rtol=0.03, err_msg=name)


def test_the_standard_model_is_recovered_from_several_shapes_by_least_squares(any_device):
    signals, p2 = white_matter(MIXED, 3)
    result = fit(signals, "standard", MIXED, search="lm", noise="gaussian", device=any_device)
    for name, value in (PLUS | {"p2": p2}).items():
        np.testing.assert_allclose(flat(result, name), value, rtol=0.03, atol=3e-3 * (name == "fiso"), err_msg=name)
    assert flat(result, "p_plus").all()


def test_ordinary_shells_leave_both_solutions_and_planar_encoding_rules_one_out(real_device):
    probabilities = []
    for table in (brute.protocol([1000, 2000], 60), MIXED):
        result = fit(brute.magnitudes(white_matter(table, 24)[0], 0.005), "standard", table, device=real_device)
        probabilities.append(np.mean(flat(result, "p_plus")))
        if table is not MIXED:
            assert np.median(flat(result, "f_plus") - flat(result, "f_minus")) > 0.05
            assert (flat(result, "da_minus") < flat(result, "de_par_minus"))[result["f_minus"].covered.ravel()].all()
    assert np.median(flat(result, "f_plus")) == pytest.approx(PLUS["f"], abs=0.04)
    assert 0.15 < probabilities[0] < 0.85
    assert probabilities[1] > 0.95
    assert result["f_minus"].covered.mean() < 0.25


def test_the_population_gives_the_posterior_of_quadrature_with_each_modes_weight(device):
    """x and -x give one signal, and the prior prefers one of them."""
    model = mg.dmri.Model("two modes", data="shell means")
    x = model.parameter("x", -1, 1, start=0.3, prior=("gaussian", 0.5, 0.8))
    y = model.parameter("y", 0, 1)
    model.signal = model.s0 * (y + (1 - y) * model.ball(4e-3 * x**2))
    model.require(y < 0.6)
    model.solutions(x > 0, "right", "left")
    table = Gradients(np.repeat([0, 1000, 3000], 20), np.zeros((60, 3)))
    values = 0.3 + 0.7 * np.exp(-table.bvals * 1e-3) + np.tile([0.04, -0.04], 30)
    result = fit(
        np.tile(values, (24, 1)), model, table, sampler="mcmc", noise="gaussian", match_gains=False, device=device
    )

    sigma = 0.04 * np.sqrt(20 / 19)
    xs, ys, s0 = np.ix_(np.linspace(-1, 1, 400), np.linspace(0, 0.6, 120), np.linspace(0.95, 1.05, 21))
    squares = sum(
        20 * (s0 * (ys + (1 - ys) * np.exp(-b * 4e-3 * xs**2)) - values[table.bvals == b].mean()) ** 2
        for b in (0, 1000, 3000)
    )
    density = np.exp(-squares / (2 * sigma**2) - (xs - 0.5) ** 2 / (2 * 0.8**2))
    density /= density.sum()
    right = (density * (xs > 0)).sum()
    assert flat(result, "p_right").mean() == pytest.approx(right, abs=0.04)
    assert flat(result, "x_right").mean() == pytest.approx((density * xs * (xs > 0)).sum() / right, abs=2e-3)
    for name, grid in (("y", ys), ("s0", s0)):
        mean = (density * grid).sum()
        assert flat(result, name).mean() == pytest.approx(mean, abs=2e-3)
        assert flat(result, f"{name}_sd").mean() == pytest.approx(
            np.sqrt((density * (grid - mean) ** 2).sum()), rel=0.06
        )


def test_a_posterior_does_not_depend_on_the_mask_and_skips_bad_voxels(any_device):
    scan = as_scan(brute.magnitudes(smt_tissue(THREE, 5)[0], 0.03))
    scan[7, ..., 1] = np.nan
    scan[..., 2] = 0
    options = {"gradients": THREE, "sampler": "mcmc", "burn_in": 200, "keep": "samples", "device": any_device}
    whole = mg.dmri.fit(scan, "smt", **options)
    alone = mg.dmri.fit(scan, "smt", mask=np.arange(5).reshape(1, 1, 5) == 3, **options)
    np.testing.assert_array_equal(alone["intra_samples"].data[..., 3], whole["intra_samples"].data[..., 3])
    assert flat(whole, "status").tolist() == [1, 3, 0, 1, 1]


@pytest.mark.parametrize("architecture", ["sm_75", "sm_90"])
@pytest.mark.parametrize("name", ["sandi", "standard"])
def test_the_population_compiles_for_real_gpus(name, architecture):
    assert compile_for(problem.cuda_source(catalogue.of_shells(name, 3e-3).code, "population"), architecture)


def test_a_model_of_linear_encoding_leaves_the_other_volumes_out():
    signals = white_matter(MIXED, 4)[0]
    is_linear = MIXED.b_delta == 1
    result = fit(signals, "kurtosis", MIXED)
    alone = fit(signals[:, is_linear], "kurtosis", Gradients(MIXED.bvals[is_linear], MIXED.bvecs[is_linear]))
    np.testing.assert_allclose(result["mk"].data, alone["mk"].data, rtol=1e-5)
    assert "115 volumes were left out" in result.warnings[0]


def test_a_model_with_an_axis_takes_every_shape():
    model = mg.dmri.Model("zeppelin")
    along = model.parameter("along", 0, 3e-3)
    model.signal = model.s0 * model.zeppelin(along, model.parameter("across", 0, 3e-3, start=5e-4), model.axis())
    axis = np.array([2, 3, 6]) / 7
    signal = np.exp(-np.einsum("mij,ij->m", brute.b_tensors(MIXED), 4e-4 * np.eye(3) + 1.3e-3 * np.outer(axis, axis)))
    result = fit(signal[None], model, MIXED)
    assert result.summary["measurements"] == len(MIXED)
    assert result["along"].data.item() == pytest.approx(1.7e-3, rel=1e-4)


def test_averaged_shells_are_fitted_and_say_that_their_floor_is_unknown():
    table = Gradients([0, 1000, 2000, 3000], np.zeros((4, 3)))
    signals = brute.smt(brute.protocol([1000, 2000, 3000], 1, 1), np.array([0.6]), np.array([2e-3]), fibres(1, 0)[0])
    result = fit(signals, "smt", table)
    assert result["intra"].data.item() == pytest.approx(0.6, abs=1e-3)
    assert "floor is not allowed for" in result.warnings[0]
    with pytest.raises(mg.MedGPUError, match="which a posterior needs"):
        fit(signals, "smt", table, sampler="mcmc")


ONE = brute.protocol([1000], 60)
TWO = brute.protocol([1000, 2000])


@pytest.mark.parametrize(
    ("model", "table", "options", "message"),
    [
        ("free-water", ONE, {}, "single shell.*needs two"),
        ("smt", ONE, {}, "1 shell .*cannot determine smt: it needs 2"),
        ("standard", ONE, {}, "1 shell .*cannot determine standard"),
        ("standard", TWO, {"search": "lm"}, "invariants of dwi cannot determine"),
        ("sandi", THREE, {"big_delta": 0.02, "small_delta": 0.01}, "3 shells.*it needs 5"),
        ("sandi", brute.protocol([300, 600, 1000, 1500, 2000]), {}, "highest b-value.*only beyond 3000"),
        ("sandi", Gradients(TIMED.bvals, TIMED.bvecs), {}, "separation.*big_delta.*DiffusionGradientSeparation"),
        ("sandi", TIMED, {"big_delta": 22}, "big_delta holds 22.*in seconds"),
        ("smt", brute.protocol([1000, 2000], [30, 1]), {}, "the 1 at b = 2000.*do not give"),
        ("smt", Gradients([0, *range(500, 1500, 20), *[3000] * 9], unit_vectors(60)), {}, "without a gap"),
        ("smt", Gradients(TWO.bvals * 1e6, TWO.bvecs), {}, r"no diffusion weighting in s/mm\^2"),
        ("noddi", brute.protocol([1000, 2000], shapes=0), {}, "needs linear encoding"),
        ("smt", TWO, {"keep": "tensor"}, "keep=tensor needs a model that has one"),
    ],
)
def test_a_protocol_that_cannot_determine_the_model_is_refused(model, table, options, message):
    signals = brute.magnitudes(np.tile(np.exp(-np.sqrt(table.bvals / table.bvals.max())), (10, 1)), 0.02)
    with pytest.raises(mg.MedGPUError, match=message):
        fit(signals, model, table, match_gains=False, **options)
