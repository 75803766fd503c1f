"""Users' models: what can be written, how it is fitted, and what is refused."""

import doctest
import re
from pathlib import Path

import numpy as np
import pytest
import sympy
from dmri.truth import as_scan, degrees_between, flat, frames, shells, unit_vectors
from scipy import stats
from scipy.optimize import least_squares, minimize

import napari_medgpu as mg
from napari_medgpu.dmri import Model, fit
from napari_medgpu.dmri.generation import code_cache
from napari_medgpu.dmri.models import model as model_module

EXAMPLES = re.findall(r"```python\n(.*?)```", (Path(__file__).parents[2] / "docs/models.md").read_text(), re.DOTALL)
TE = np.linspace(10, 200, 12)
B = np.array([0, 10, 20, 40, 60, 100, 150, 200, 400, 600, 800, 1000.0])


def decay():
    model = Model("decay")
    t2 = model.parameter("t2", 1, 3000, start=80, grid=[20, 40, 80, 160])
    model.signal = model.s0 * sympy.exp(-model.per_measurement("te") / t2)
    return model


def decays(t2, s0=700, noise=0.0):
    clean = s0 * np.exp(-TE / np.reshape(t2, (-1, 1)))
    return clean + np.random.default_rng(0).normal(0, noise, clean.shape)


def fit_decay(signals, **options):
    return fit(as_scan(signals), decay(), **{"constants": {"te": TE}, "noise": "gaussian", "device": "cpu", **options})


def test_the_examples_in_the_docstrings_run():
    outcome = doctest.testmod(model_module)
    assert outcome.attempted and not outcome.failed


def test_the_ivim_file_in_the_docs_recovers_the_truth(any_device, tmp_path):
    (tmp_path / "ivim.py").write_text(EXAMPLES[0])
    f, d, d_star = np.random.default_rng(0).uniform((0.03, 4e-4, 0.01), (0.4, 2e-3, 0.1), (100, 3)).T[:, :, None]
    scan = as_scan(300 * (f * np.exp(-B * d_star) + (1 - f) * np.exp(-B * d)))
    # Trace-weighted scans have no directions, and their low b-values must not be taken for references.
    gradients = mg.dmri.Gradients(B, unit_vectors(len(B)) * (B > 100)[:, None])
    for options in ({"constants": {"b": B}}, {"gradients": gradients}):
        result = fit(scan, tmp_path / "ivim.py", device=any_device, **options)
        for name, truth in {"f": f, "d": d, "d_star": d_star, "flow": f * d_star}.items():
            np.testing.assert_allclose(flat(result, name), truth.ravel(), rtol=2e-3, err_msg=name)
    mg.save(result, tmp_path / "out")
    with pytest.raises(mg.MedGPUError, match=r"cannot determine .*d_star"):
        fit(scan, tmp_path / "ivim.py", constants={"b": np.r_[0, 0, np.linspace(990, 1010, 10)]})


def test_the_t2_script_in_the_docs_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    mg.save(as_scan(900 * np.exp(-np.arange(10, 90, 10) / np.array([[45], [300]]))), "echoes.nii.gz")
    exec(EXAMPLES[1], names := {})
    np.testing.assert_allclose(flat(names["result"], "t2"), [45, 300], rtol=1e-4)


def test_the_fit_its_prediction_and_its_criteria_are_scipys(device):
    signals = decays([30, 90, 400], noise=10)
    result = fit_decay(signals, keep="predicted", device=device)
    for voxel, measured in enumerate(signals):
        best = least_squares(lambda x, y=measured: x[0] * np.exp(-TE / x[1]) - y, [700, 80])
        deviance = len(TE) * (np.log(2 * np.pi * np.mean(best.fun**2)) + 1)
        expected = {"s0": best.x[0], "t2": best.x[1], "aic": deviance + 6, "bic": deviance + 3 * np.log(len(TE))}
        assert {name: flat(result, name)[voxel] for name in expected} == pytest.approx(expected, rel=2e-4)
        np.testing.assert_allclose(result["predicted"].data[:, 0, 0, voxel], measured + best.fun, atol=0.05)


def test_a_grid_search_alone_gives_the_nearest_point_and_its_s0(device):
    result = fit_decay(decays([20, 42, 80, 1000]), search="grid", device=device)
    assert flat(result, "t2").tolist() == [20, 40, 80, 160] and result.settings["method"] == "grid search"
    np.testing.assert_allclose(flat(result, "s0")[[0, 2]], 700, rtol=1e-5)


def test_a_grid_or_an_earlier_fit_leads_least_squares_out_of_a_local_minimum(device):
    model, time = Model(), np.linspace(0, 1, 40)
    rate = model.parameter("rate", 0, 60, start=2, grid=range(0, 60, 2))
    model.signal = model.s0 * (2 + sympy.cos(rate * model.per_measurement("time")))
    scan, truth = as_scan(2 + np.cos(np.array([[33.3], [47.1]]) * time)), [33.3, 47.1]
    options = {"constants": {"time": time}, "device": device}
    assert np.abs(flat(fit(scan, model, search="lm", **options), "rate") - truth).min() > 10
    cascade = fit(scan, model, search="lm", start=fit(scan, model, search="grid", **options), **options)
    for result in (cascade, fit(scan, model, **options)):
        np.testing.assert_allclose(flat(result, "rate"), truth, rtol=1e-5)


def test_a_parameter_can_be_fixed_to_a_value_or_a_map(device, monkeypatch):
    monkeypatch.setenv("MEDGPU_THREADS", "2")
    signals, t2 = decays([30, 90, 400, 50]), np.array([[[35, 90, np.nan, 5000]]])
    result = fit_decay(signals, fixed={"t2": t2}, device=device)
    assert flat(result, "t2").tolist() == [35, 90, 0, 0] and flat(result, "status").tolist() == [1, 1, 3, 3]
    shape = np.exp(-TE / 35)
    assert flat(result, "s0")[0] == pytest.approx(shape @ signals[0] / (shape @ shape), rel=1e-4)
    assert "map of t2 is NaN or out of bounds" in result.warnings[0]
    result = fit_decay(signals, fixed={"s0": 650}, device=device)
    np.testing.assert_allclose(flat(result, "s0"), 650, rtol=1e-6)
    assert (flat(result, "t2") > [30, 90, 400, 50]).all() and result.settings["fixed"] == {"s0": 650}


def test_narrowed_bounds_hold_in_the_fit_and_in_the_samples(device):
    signals, options = decays([30, 70, 200], noise=2), {"bounds": {"t2": (50, 100)}, "device": device}
    result = fit_decay(signals, **options)
    assert flat(result, "t2") == pytest.approx([50, 70, 100], rel=0.01) and flat(result, "status").tolist() == [2, 1, 2]
    samples = fit_decay(signals, sampler="mcmc", burn_in=20, length=20, thin=1, keep="samples", **options)["t2_samples"]
    assert samples.data.min() >= 50 and samples.data.max() <= 100
    assert flat(fit_decay(signals, bounds={"t2": (None, 100)}), "t2")[0] == pytest.approx(30, rel=0.02)


def test_a_rician_fit_is_the_maximum_of_scipys_likelihood(any_device):
    real, imaginary = np.random.default_rng(0).normal(0, 1, (2, 6, len(TE))) * np.repeat([50, 2], 3)[:, None]
    signals = np.hypot(decays([45] * 6) + real, imaginary)
    result = fit_decay(signals, noise="rician", device=any_device)
    for measured, *ours, aic in zip(signals, *(flat(result, x) for x in ("s0", "t2", "sigma", "aic")), strict=True):

        def deviance(p, measured=measured):
            return -2 * stats.rice.logpdf(measured, p[0] * np.exp(-TE / p[1]) / p[2], scale=p[2]).sum()

        best = minimize(deviance, [700, 45, 20], method="Nelder-Mead", bounds=[(1, None)] * 2 + [(0.1, None)])
        assert ours == pytest.approx(best.x, rel=3e-3) and aic == pytest.approx(best.fun + 6, abs=0.01)


def test_a_rician_fit_is_free_of_the_noise_floors_bias_and_of_the_batch(real_device, monkeypatch):
    real, imaginary = np.random.default_rng(0).normal(0, 60, (2, 400, len(TE)))
    signals = np.hypot(decays(45) + real, imaginary)
    signals[0, -1], signals[1, -1], signals[2] = 0, -3, np.nan
    gaussian, rician = (fit_decay(signals, noise=noise, device=real_device) for noise in ("gaussian", "rician"))
    assert np.median(flat(gaussian, "t2")) > 52 and np.median(flat(rician, "t2")) == pytest.approx(45, rel=0.06)
    assert all(np.isfinite(rician[name].data).all() for name in rician) and rician.summary["not_fitted"] == 1
    monkeypatch.setenv("MEDGPU_MEMORY_LIMIT", "100kB")
    again = fit_decay(signals, noise="rician", device=real_device)
    np.testing.assert_array_equal(again["t2"].data, rician["t2"].data)


@pytest.mark.parametrize("paired", [False, True])
def test_an_axis_written_by_its_components_fits_as_its_cosine_does(any_device, paired):
    gradients, axes = shells(), frames(8)
    model = Model("components")
    cosines = model.frame("first", "second") if paired else [model.axis("first")]
    squares = [sum(v * g for v, g in zip(model.vector(x), model.gradient, strict=True)) ** 2 for x in cosines]
    model.signal = model.s0 * sympy.exp(-model.b * 1e-3 * (squares[0] + 0.4 * sum(squares[1:])))
    model.add_start(**{"first": (1, 0.3, 0.3)} | ({"second": (0, 1, 0.5)} if paired else {}))
    along = (axes @ gradients.bvecs.T) ** 2
    signals = np.exp(-gradients.bvals * 1e-3 * (along[:, 0] + 0.4 * paired * along[:, 1]))
    result = fit(as_scan(signals), model, gradients=gradients, device=any_device)
    for index, name in enumerate(["first", "second"][: 1 + paired]):
        assert degrees_between(flat(result, name), axes[:, index]).max() < 0.01


def test_compiling_is_announced_once(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(code_cache, "folder", lambda: tmp_path)
    notes = []

    def progress(done, total):
        assert total > 0

    fit_decay(decays(50))
    assert caplog.messages == [code_cache.COMPILING]
    progress.note = notes.append
    fit_decay(decays(50), progress=progress)
    assert notes == []
    next(tmp_path.glob("*.json")).unlink()
    fit_decay(decays(50), progress=progress)
    assert notes == [code_cache.COMPILING, ""] and len(caplog.messages) == 1


def test_a_constraint_is_kept_and_slid_along(device):
    model, x = Model(), np.linspace(0, 1, 20)
    a, c, position = (
        model.parameter("a", 0, 1, start=0.1),
        model.parameter("c", 0, 1, start=0.1),
        model.per_measurement("x"),
    )
    model.signal = model.s0 * (1 + a * position + c * sympy.cos(5 * position))
    model.require(a + c <= 0.8)
    signals = 1 + np.array([[0.2], [0.7]]) * x + np.array([[0.3], [0.2]]) * np.cos(5 * x)
    result = fit(as_scan(signals), model, constants={"x": x}, device=device)
    wall = least_squares(lambda p: p[0] * (1 + p[1] * x + (0.8 - p[1]) * np.cos(5 * x)) - signals[1], [1, 0.4])
    np.testing.assert_allclose(flat(result, "a"), [0.2, wall.x[1]], atol=1e-3)
    assert (flat(result, "a") + flat(result, "c")).max() <= 0.8 and flat(result, "status").tolist() == [1, 2]


def test_awkward_names_branches_and_numerical_derivatives(device):
    """The gamma function has no derivative that can be printed, and (b d)^alpha has none by formula at b = 0."""
    model = Model("*/ '''\n")
    alpha, d = model.parameter("lambda", 0.2, 1), model.parameter("float", 0, 4e-3)
    shape, floor = model.parameter("state", 1.5, 4), model.per_voxel("row")
    late = sympy.Piecewise((sympy.gamma(shape) / 50, (model.b >= 400) & (model.b < 1000)), (0, True))
    model.signal = model.s0 * (sympy.exp(-((model.b * d) ** alpha)) + late + sympy.Max(abs(floor), 0.02))
    signals = np.exp(-((B * 1e-3) ** 0.7)) + ((B >= 400) & (B < 1000)) * 2 / 50 + np.array([[0.1], [0.02]])
    result = fit(as_scan(signals), model, constants={"b": B, "row": np.array([[[-0.1, 0.0]]])}, device=device)
    for name, truth in {"lambda": 0.7, "float": 1e-3, "state": 3}.items():
        np.testing.assert_allclose(flat(result, name), truth, rtol=1e-3)


def test_an_axis_can_be_fixed_in_scanner_axes(device):
    model, gradients, axes = Model(), shells(), unit_vectors(3)
    model.signal = model.s0 * sympy.exp(-model.b * model.parameter("d", 0, 4e-3) * model.axis() ** 2)
    affine = np.array([[0, -2, 0, 0], [2, 0, 0, 0], [0, 0, 2, 0], [0, 0, 0, 1.0]])
    signals = np.exp(-gradients.bvals * 1e-3 * (axes @ gradients.bvecs.T) ** 2)
    scan = mg.Volume(as_scan(signals), affine, gradients=gradients)
    free = fit(scan, model, device=device)
    again, wrong = (fit(scan, model, fixed={"direction": x}, device=device) for x in (free["direction"], (3, 4, 0)))
    np.testing.assert_allclose(flat(again, "d"), 1e-3, rtol=1e-4)
    assert degrees_between(flat(wrong, "direction"), np.array([0.6, 0.8, 0])).max() < 1e-3


def test_voxels_that_cannot_be_fitted_are_flagged_without_a_tensor(device):
    signals = decays([50] * 5)
    signals[0, 3], signals[1], signals[2], signals[3, 0] = np.nan, 4, 0, -np.inf
    assert flat(fit_decay(signals, device=device), "status").tolist() == [3, 3, 0, 3, 1]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("model.signal = model.s0 * (", "Line 4 .*SyntaxError"),
        ("model.signal = model.s0 * exp(d)", "Line 4 .*NameError"),
        ("model.signal = model.s0 * math.exp(d)", "Line 4 .*from sympy, not from numpy or math"),
        ("model.signal = model.s0 * max(d, 0.001)", "Line 4 .*Max, Min and Piecewise"),
        ("model.signal = model.s0 * d^2", "Line 4 .*Write a power with"),
        ("model.parameter('x', 0, 1e300)", "Line 4 .*too large for float32"),
        ("model.singal = model.s0 * d", "Line 4 .*singal"),
        ("model.signal = sympy.exp(-model.b * d)", "Line 4 .*model.s0 times"),
        ("model.signal = model.s0 * sympy.besselk(0, d)", "Line 4 .*holds besselk"),
        ("model.signal = model.s0 * sympy.Symbol('q')", "Line 4 .*cannot use q"),
        ("model.parameter('D', 0, 1)", "Line 4 .*is taken"),
        ("model.parameter('../x', 0, 1)", "Line 4 .*cannot name a map"),
        ("model.parameter('x', 1, 0)", "Line 4 .*the lower first"),
        ("model.parameter('x', 0)", "Line 4 .*start="),
        ("model.parameter('x', -1, 1, prior='ard')", "Line 4 .*lower bound of 0"),
        ("model.require(d < model.b)", "Line 4 .*cannot use b"),
        ("model.signal = model.s0 * sympy.exp(-model.b)", "does not use d"),
        ("model.signal = model.s0 * sympy.erf(model.b * d) / (model.b * d)", "not finite in volume 0"),
        ("model.signal = model.s0 * d * sympy.exp(-model.b / 500)", "cannot determine s0, d"),
        ("", "has no signal"),
        ("del model", "defines no models"),
    ],
)
def test_a_mistake_in_a_file_is_named(tmp_path, line, message):
    head = "import math, sympy, napari_medgpu as mg\nmodel = mg.dmri.Model()\nd = model.parameter('d', 0, 0.004)\n"
    (tmp_path / "mine.py").write_text(head + line)
    with pytest.raises(mg.MedGPUError, match=message) as refusal:
        fit(as_scan(decays(50)), str(tmp_path / "mine.py"), constants={"b": B})
    assert "\n" not in str(refusal.value)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"constants": {}}, "needs the values of te"),
        ({"constants": {"te": TE[1:]}}, "each of the 12 volumes"),
        ({"constants": {"te": TE, "tr": 1}}, "no constant 'tr'"),
        ({"constants": {"te": 0 * TE + 30}}, "cannot determine s0, t2"),
        ({"fixed": {"T2": 4}}, "must be one of 's0', 't2'"),
        ({"fixed": {"t2": 0.08}}, "from 1 to 3000"),
        ({"fixed": {"t2": np.full((1, 1, 1), 0.08)}}, "nowhere a number from 1 to 3000"),
        ({"fixed": {"t2": 4, "s0": 1}}, "Leave at least one"),
        ({"fixed": {"s0": 0}}, "value of s0 holds 0"),
        ({"sampler": "mcmc", "priors": {"t2": ("gaussian", 0.08, 0.02)}}, "the parameter's own unit"),
        ({"sampler": "mcmc", "priors": {"t2": ("gaussian", 80, 1e-200)}}, "the parameter's own unit"),
        ({"search": "newton"}, "must be one of 'grid', 'lm'"),
        ({"search": ()}, "needs sampler"),
        ({"keep": "samples"}, "needs sampler"),
        ({"burn_in": 5}, "needs sampler='mcmc'"),
        ({"noise": "rician", "search": "grid"}, "by least squares"),
        ({"bounds": {"t2": (0, 100)}}, "within the model's own: 1 to 3000"),
        ({"bounds": {"t2": (90, 80)}}, "must rise"),
        ({"bounds": {"t2": 80}}, "Give two numbers"),
        ({"bounds": {"t2": (60, 80)}, "fixed": {"t2": 50}}, "from 60 to 80"),
        ({"sticks": 3}, "needs model='ball-sticks'"),
        ({"sampler": "mcmc", "length": 30}, "under two samples"),
        ({"sampler": "mcmc", "priors": {"t2": ("gaussian", 80, 0)}}, "The prior of t2"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(mg.MedGPUError, match=message):
        fit_decay(decays(50), **options)
