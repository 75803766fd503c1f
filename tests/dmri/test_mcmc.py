"""The sampler, against quadrature and against truths drawn from its priors."""

import numpy as np
import pytest
import sympy
from dmri.truth import as_scan, bingham_signals, degrees_between, flat, frames, shells, stick_signals
from scipy import signal, special, stats

import napari_medgpu as mg
from napari_medgpu.dmri.models import primitives
from napari_medgpu.dmri.nonlinear import posterior
from napari_medgpu.dmri.solvers import mcmc, problem

TE = np.linspace(10, 150, 15)
GRADIENTS = shells(directions=30, references=4)


@pytest.fixture
def sampling_device(any_device, request, monkeypatch):
    """The emulation gets a thread a voxel, since its shuffles are slow."""
    if request.node.callspec.params["device"] == "emulated":
        monkeypatch.setattr(mcmc, "MEASUREMENTS_PER_LANE", 128)
    return any_device


def sample_decay(signals, device, **options):
    model = mg.dmri.Model("decay")
    t2 = model.parameter("t2", 1, 3000, start=80, grid=[20, 40, 80, 160])
    model.signal = model.s0 * sympy.exp(-model.per_measurement("te") / t2)
    options = {"noise": "gaussian"} | options
    return mg.dmri.fit(as_scan(signals), model, constants={"te": TE}, sampler="mcmc", device=device, **options)


def sample_sticks(signals, device, **options):
    options = {"gamma": False, "noise": "gaussian"} | options
    return mg.dmri.fit(as_scan(signals), "ball-sticks", gradients=GRADIENTS, sampler="mcmc", device=device, **options)


def noisy(clean, sigma, rician=False):
    real, imaginary = np.random.default_rng(1).normal(0, sigma, (2, *clean.shape))
    return np.hypot(clean + real, imaginary) if rician else clean + real


def coverage(samples, truth):
    low, high = np.quantile(samples.reshape(len(samples), -1), [0.05, 0.95], axis=0)
    return np.mean((low <= truth) & (truth <= high))


def test_the_bessel_function_is_scipys():
    x, values = sympy.Symbol("x"), np.r_[0, np.geomspace(1e-3, 1e9, 200)]
    names = {"Select": lambda test, a, b: np.where(test > 0, a, b), "InverseRoot": lambda x: 1 / np.sqrt(x + 1e-30)}
    ours = sympy.lambdify(x, primitives.log_scaled_bessel(x), [names, "numpy"])(values)
    np.testing.assert_allclose(ours, np.log(special.i0e(values)), atol=6e-7)


@pytest.mark.parametrize("noise", ["gaussian", "rician"])
@pytest.mark.parametrize(
    ("prior", "density"),
    [
        (("gaussian", 70, 8), stats.norm(70, 8).pdf),
        (("gamma", 6, 0.1), stats.gamma(6, scale=10).pdf),
        (("ard", 3), lambda t2: t2**-3),
    ],
)
def test_the_posterior_is_the_one_that_quadrature_gives(sampling_device, noise, prior, density):
    measured = noisy(100 * np.exp(-TE / 50), 6, rician=True)  # noisier, and 'all is noise' is a second mode
    s0, t2, sigma = np.meshgrid(np.linspace(50, 190, 60), np.linspace(15, 110, 60), np.geomspace(1.5, 30, 40))
    clean, scale = s0[..., None] * np.exp(-TE / t2[..., None]), sigma[..., None]
    logs = -((measured - clean) ** 2) / (2 * scale**2) - np.log(scale)
    if noise == "rician":
        logs += np.log(special.i0e(measured * clean / scale**2)) - np.log(scale)
    weights = np.exp(logs.sum(axis=-1)) * density(t2)  # an even grid in log(sigma) is Jeffreys' prior
    options = {"noise": noise, "priors": {"t2": prior}, "burn_in": 300, "length": 2000, "thin": 10}
    result = sample_decay(np.tile(measured, (32, 1)), sampling_device, **options)
    for name, values in {"s0": s0, "t2": t2, "sigma": sigma}.items():
        mean = np.average(values, weights=weights)
        sd = np.sqrt(np.average((values - mean) ** 2, weights=weights))
        assert flat(result, name).mean() == pytest.approx(mean, abs=0.06 * sd)
        assert name == "sigma" or np.sqrt(np.mean(flat(result, f"{name}_sd") ** 2)) == pytest.approx(sd, rel=0.05)


@pytest.mark.parametrize("noise", ["gaussian", "rician"])
def test_credible_intervals_cover_truths_drawn_from_the_prior(real_device, noise):
    rng, count = np.random.default_rng(0), 1000
    f, d, axes = rng.uniform(0, 1, count), rng.gamma(16, 1e-4, count), frames(count)[:, :1]
    signals = noisy(stick_signals(GRADIENTS, f[:, None], axes, d), 0.05, noise == "rician")
    options = {"priors": {"d": ("gamma", 16, 1e4)}, "burn_in": 300, "length": 1500, "thin": 3, "keep": "samples"}
    result = sample_sticks(signals, real_device, sticks=1, noise=noise, **options)
    shares = [coverage(result[f"{name}_samples"].data, truth) for name, truth in (("f1", f), ("d", d))]
    mean, samples = flat(result, "direction"), result["direction_samples"].data.reshape(500, 3, count)
    cone = np.quantile(degrees_between(samples.transpose(0, 2, 1), mean), 0.9, axis=0)
    shares.append(np.mean(degrees_between(axes[:, 0], mean) <= cone))
    assert min(shares) >= 0.87 and max(shares) <= 0.93
    assert np.median(flat(result, "sigma")) == pytest.approx(0.05, rel=0.03)


def test_credible_intervals_cover_crossing_sticks_drawn_from_the_prior(real_device):
    rng, count = np.random.default_rng(0), 1000
    fractions = rng.normal(0.3, 0.06, (count, 2))
    d, axes = rng.gamma(16, 1e-4, count), frames(2 * count)[:, 0].reshape(count, 2, 3)
    priors = {"f1": ("gaussian", 0.3, 0.06), "f2": ("gaussian", 0.3, 0.06), "d": ("gamma", 16, 1e4)}
    signals = noisy(stick_signals(GRADIENTS, fractions, axes, d), 0.04)
    result = sample_sticks(signals, real_device, priors=priors, burn_in=300, length=1500, thin=3, keep="samples")
    found = np.stack([flat(result, "direction"), flat(result, "direction2")], axis=1)
    straight, crossed = (degrees_between(found, order).sum(axis=1) for order in (axes, axes[:, ::-1]))
    for values in (fractions, axes):  # the sticks are alike in the prior, so each is known only by its axis
        values[crossed < straight] = values[crossed < straight, ::-1]
    truths = {"f1": fractions[:, 0], "f2": fractions[:, 1], "f_sum": fractions.sum(axis=1), "d": d}
    shares = [coverage(result[f"{name}_samples"].data, truth) for name, truth in truths.items()]
    for index, name in enumerate(["direction", "direction2"]):
        mean, samples = flat(result, name), result[f"{name}_samples"].data.reshape(500, 3, count)
        cone = np.quantile(degrees_between(samples.transpose(0, 2, 1), mean), 0.9, axis=0)
        shares.append(np.mean(degrees_between(axes[:, index], mean) <= cone))
    assert min(shares) >= 0.87 and max(shares) <= 0.93


def test_ard_removes_a_stick_that_is_not_there_and_keeps_one_that_is(real_device):
    fractions, axes = np.repeat([[0.6, 0], [0.4, 0.25]], 50, axis=0), frames(100)[:, :2]
    signals = noisy(stick_signals(GRADIENTS, fractions, axes, [1.2e-3] * 100), 1 / 30)
    result, without = (sample_sticks(signals, real_device, priors=x) for x in (None, {"f2": "uniform"}))
    absent, present = flat(result, "f2").reshape(2, 50)
    assert np.mean(absent < 0.05) >= 0.9 and np.median(absent) < 0.1 * np.median(flat(without, "f2")[:50])
    np.testing.assert_allclose(present, 0.25, atol=0.07)
    assert degrees_between(flat(result, "direction2"), axes[:, 1])[50:].max() < 10
    unsure, sure = np.median(flat(result, "direction2_dispersion").reshape(2, 50), axis=1)
    assert unsure > 0.4 and sure < 0.01


@pytest.mark.parametrize("where", ["gpu", "emulated"])
@pytest.mark.parametrize("model", ["ball-sticks", "noddi-bingham"])
def test_the_devices_agree(request, monkeypatch, where, model):
    device, axes = request.getfixturevalue(where), frames(16)
    if where == "emulated":
        monkeypatch.setattr(mcmc, "MEASUREMENTS_PER_LANE", 128)
    if model == "ball-sticks":
        clean = stick_signals(GRADIENTS, np.tile([0.4, 0.25], (16, 1)), axes[:, :2], [1.2e-3] * 16, [8e-4] * 16)
        options, names = {"gamma": True}, ["f1", "f2", "d", "d_std"]
    else:
        clean = bingham_signals(GRADIENTS, 0.6, 0.1, 0.35, 0.1, axes[:, 0], axes[:, 1])
        options, names = {}, ["ndi", "odi_s", "odi_p", "fiso"]
    options |= {"gradients": GRADIENTS, "sampler": "mcmc", "burn_in": 200, "length": 1000, "thin": 5}
    cpu, gpu = (mg.dmri.fit(as_scan(noisy(clean, 0.02)), model, device=name, **options) for name in ("cpu", device))
    for name in names:
        assert np.median(np.abs(flat(gpu, name) - flat(cpu, name)) / flat(cpu, f"{name}_sd")) < 0.3
        assert np.median(flat(gpu, f"{name}_sd") / flat(cpu, f"{name}_sd")) == pytest.approx(1, abs=0.15)
    second = "direction2" if model == "ball-sticks" else "fan_direction"
    assert np.median(degrees_between(flat(gpu, second), axes[:, 1])) < 10
    assert np.median(flat(gpu, f"{second}_dispersion") / flat(cpu, f"{second}_dispersion")) == pytest.approx(1, abs=0.2)


def test_samples_depend_on_the_seed_but_not_on_batches_launches_or_the_mask(device, monkeypatch):
    signals, options = noisy(100 * np.exp(-TE / np.full((6, 1), 50)), 3), {"burn_in": 20, "length": 20, "thin": 2}

    def samples(**changes):
        return sample_decay(signals, device, keep="samples", **options, **changes)["t2_samples"].data[:, 0, 0]

    whole = samples()
    assert (samples(seed=1) != whole).mean() > 0.9
    np.testing.assert_array_equal(samples(mask=np.arange(6).reshape(1, 1, 6) > 2)[:, 3:], whole[:, 3:])
    monkeypatch.setenv("MEDGPU_THREADS", "2")
    monkeypatch.setenv("MEDGPU_MEMORY_LIMIT", "12kB")
    monkeypatch.setattr(problem, "OPERATIONS_PER_LAUNCH", 1)
    np.testing.assert_array_equal(samples(), whole)


@pytest.mark.parametrize("where", ["gpu", "emulated"])
@pytest.mark.parametrize("per_lane", [1, 4, 64])
def test_any_number_of_lanes_makes_the_cpus_moves(request, monkeypatch, where, per_lane):
    monkeypatch.setattr(mcmc, "MEASUREMENTS_PER_LANE", per_lane)
    signals = noisy(100 * np.exp(-TE / np.full((5, 1), 50)), 3)
    signals[1] = np.nan
    options = {"burn_in": 10, "length": 10, "thin": 1, "keep": "samples", "seed": 2**40 + 1, "search": ()}
    cpu, gpu = (sample_decay(signals, name, **options) for name in ("cpu", request.getfixturevalue(where)))
    np.testing.assert_allclose(gpu["t2_samples"].data, cpu["t2_samples"].data, rtol=1e-4)


@pytest.mark.parametrize("noise", ["gaussian", "rician"])
def test_values_of_zero_or_less_give_finite_maps(sampling_device, noise):
    signals = noisy(100 * np.exp(-TE / np.full((20, 1), 20)), 10).round(-1)
    result = sample_decay(signals, sampling_device, noise=noise, burn_in=50, length=50, thin=5)
    assert signals.min() < 0 and result.summary["converged"] == 20
    assert all(np.isfinite(result[name].data).all() for name in result)


@pytest.mark.parametrize("memory", [0.5, 0.9])
def test_the_effective_sample_size_of_an_autoregression_is_its_known_one(memory):
    chains = signal.lfilter([1], [1, -memory], np.random.default_rng(0).normal(size=(2000, 100)), axis=0)
    assert np.median(posterior.spread(chains)[1]) == pytest.approx(2000 * (1 - memory) / (1 + memory), rel=0.1)


def test_the_mean_axis_is_the_main_eigenvector():
    samples = np.random.default_rng(0).normal(size=(40, 3, 50)) * [[1], [1.5], [0.5]]
    samples /= np.linalg.norm(samples, axis=1, keepdims=True)
    values, vectors = np.linalg.eigh(np.einsum("siv,sjv->vij", samples, samples) / 40)
    axis, dispersion = posterior.mean_axis(samples)
    assert degrees_between(axis.T, vectors[:, :, 2]).max() < 0.01
    np.testing.assert_allclose(dispersion, 1 - values[:, 2], atol=1e-6)
