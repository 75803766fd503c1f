"""Ball and sticks, NODDI-Bingham and NODDI's variants, on simulations."""

import numpy as np
import pytest
from dmri.truth import as_scan, bingham_signals, degrees_between, flat, frames, shells, stick_signals, tissue

import napari_medgpu as mg


def fit(signals, model, gradients, device, **options):
    return mg.dmri.fit(as_scan(signals), model, gradients=gradients, device=device, **options)


@pytest.mark.parametrize(("sticks", "gamma"), [(1, False), (2, False), (2, True), (3, True)])
def test_crossing_sticks_are_recovered_in_order(any_device, sticks, gamma):
    gradients, rng, count = shells(directions=30), np.random.default_rng(0), 100
    fractions = rng.uniform((0.33, 0.2, 0.08), (0.5, 0.3, 0.17), (count, 3))[:, :sticks]
    axes, angles = frames(count), np.radians(rng.uniform(30, 90, (count, 2, 1)))
    axes[:, 1:] = np.cos(angles) * axes[:, :1] + np.sin(angles) * axes[:, 1:]
    truth = {"d": rng.uniform(6e-4, 2.2e-3, count)}
    truth |= {"d_std": truth["d"] * rng.uniform(0.2, 0.9, count)} if gamma else {}
    signals = stick_signals(gradients, fractions, axes[:, :sticks], **truth)
    result = fit(signals, "ball-sticks", gradients, any_device, sticks=sticks, gamma=gamma)
    is_right = np.all([np.abs(flat(result, name) / values - 1) < 0.01 for name, values in truth.items()], axis=0)
    for n, name in enumerate(["direction", "direction2", "direction3"][:sticks]):
        is_right &= np.abs(flat(result, f"f{n + 1}") - fractions[:, n]) < 2e-3
        is_right &= degrees_between(flat(result, name), axes[:, n]) < 0.3
    assert is_right.mean() >= (1 if sticks < 3 else 0.95)


def test_sticks_are_sorted_only_within_their_bounds(any_device):
    gradients, truth = shells(), np.array([[0.5, 0.15], [0.18, 0.1]])
    signals = stick_signals(gradients, truth, frames(2)[:, :2], [1.5e-3] * 2)
    result = fit(signals, "ball-sticks", gradients, any_device, gamma=False, bounds={"f1": (0, 0.2)})
    assert flat(result, "f1") == pytest.approx([0.15, 0.18], abs=1e-3)
    assert flat(result, "f2") == pytest.approx([0.5, 0.1], abs=1e-3)


def test_samples_stay_within_bounds_that_are_narrower_than_the_samplers_start():
    gradients, options = shells(), {"sampler": "mcmc", "burn_in": 0, "length": 4, "thin": 1, "keep": "samples"}
    signals = stick_signals(gradients, np.array([[0.5, 0.15]] * 5), frames(5)[:, :2], [1.5e-3] * 5)
    result = fit(signals, "ball-sticks", gradients, "cpu", bounds={"f2": (0, 1e-4)}, **options)
    assert 0 < result["f2_samples"].data.max() <= np.float32(1e-4)


def test_sticks_never_add_up_to_more_than_the_voxel(any_device):
    gradients, axes = shells(), frames(20)[:, :2]
    signals = stick_signals(gradients, np.tile([0.7, 0.35], (20, 1)), axes, [1e-3] * 20)
    result = fit(signals, "ball-sticks", gradients, any_device)
    total = flat(result, "f1") + flat(result, "f2")
    assert total.min() > 0.999 and total.max() <= 1 and set(flat(result, "status")) == {2}


def test_gamma_on_one_shell_runs_with_a_warning():
    gradients = shells((1000,), 40)
    signals = stick_signals(gradients, np.array([[0.4, 0.2]]), frames(1)[:, :2], [1e-3])
    assert "poorly determined" in fit(signals, "ball-sticks", gradients, "cpu", gamma=True).warnings[0]


def test_bingham_recovers_fans(any_device):
    gradients, axes = shells(directions=30), frames(100, seed=5)
    ndi, odi_s, fanning, fiso = (
        np.random.default_rng(5).uniform((0.15, 0.02, 0.05, 0), (0.9, 0.5, 0.8, 0.6), (100, 4)).T
    )
    odi_p = odi_s + fanning * (1 - odi_s)
    signals = bingham_signals(gradients, ndi, odi_s, odi_p, fiso, axes[:, 0], axes[:, 1])
    result = fit(signals, "noddi-bingham", gradients, any_device)
    total = 2 / np.pi * np.arctan(np.sqrt(np.tan(np.pi / 2 * odi_s) * np.tan(np.pi / 2 * odi_p)))
    for name, truth in {"ndi": ndi, "odi_s": odi_s, "odi_p": odi_p, "odi": total, "fiso": fiso}.items():
        np.testing.assert_allclose(flat(result, name), truth, atol=2e-3, err_msg=name)
    for index, name in enumerate(["direction", "fan_direction"]):
        assert degrees_between(flat(result, name), axes[:, index]).max() < 0.3


def test_bingham_fits_a_real_scan_no_worse_than_watson_which_it_contains(real_device, two_shells):
    watson, bingham = (
        flat(fit(two_shells.signals[::8], model, two_shells.gradients, real_device), "residual")
        for model in ("noddi", "noddi-bingham")
    )
    assert np.mean(bingham <= 1.001 * watson) > 0.99 and np.median(bingham / watson) < 0.995


def test_the_ex_vivo_preset_recovers_fixed_tissue(any_device):
    gradients, axes = shells((1000, 3000, 6000, 9000)), frames(50)
    ndi, odi, fiso, dot = np.random.default_rng(0).uniform((0.2, 0.03, 0, 0), (0.9, 0.6, 0.5, 0.3), (50, 4)).T
    signals = bingham_signals(gradients, ndi, odi, odi, fiso, axes[:, 0], axes[:, 1], 0.6e-3, 2e-3, dot)
    result = fit(signals, "noddi", gradients, any_device, preset="ex-vivo")
    for name, truth in {"ndi": ndi, "odi": odi, "fiso": fiso, "fdot": dot}.items():
        np.testing.assert_allclose(flat(result, name), truth, atol=2e-3, err_msg=name)


def test_noddi_runs_on_one_shell_with_a_fixed_fiso(any_device):
    gradients = shells((2000,), 30)
    signals, truth = tissue(gradients, 50)
    result = fit(signals, "noddi", gradients, any_device, fixed={"fiso": truth["fiso"].reshape(1, 1, -1)})
    for name in ("ndi", "odi", "fiso"):
        np.testing.assert_allclose(flat(result, name), truth[name], atol=1e-3, err_msg=name)
    assert "single shell" in result.warnings[0]
