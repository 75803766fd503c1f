import numpy as np
import pytest
from dmri.truth import as_scan, degrees_between, flat, kappa_of, noddi_signals, shells, tissue, unit_vectors
from hypothesis import given
from hypothesis import strategies as st
from scipy.optimize import least_squares

import napari_medgpu as mg
from napari_medgpu.dmri.solvers import levenberg

FRACTIONS = ("ndi", "odi", "fiso")


def fit(signals, gradients, device, **options):
    return mg.dmri.fit(as_scan(signals), "noddi", gradients=gradients, device=device, **options)


def assert_recovered(result, truth, tolerance=1e-3):
    for name in FRACTIONS:
        np.testing.assert_allclose(flat(result, name), truth[name], atol=tolerance, err_msg=name)
    assert degrees_between(flat(result, "direction"), truth["direction"]).max() < 0.1


def test_recovers_simulated_tissue(any_device):
    gradients = shells()
    signals, truth = tissue(gradients, 300)
    result = fit(420 * signals, gradients, any_device)
    assert_recovered(result, truth)
    np.testing.assert_allclose(flat(result, "s0"), 420, rtol=1e-4)
    assert flat(result, "residual").max() < 420 * 1e-5
    assert set(flat(result, "status")) == {1} and not result.warnings


@given(st.floats(0.05, 0.95), st.floats(0.01, 0.9), st.floats(0, 0.85), st.integers(0, 5))
def test_recovers_any_truth_along_any_axis(any_device, ndi, odi, fiso, axis):
    gradients, axes = shells(), np.vstack([np.eye(3), unit_vectors(3)])[[axis]]
    result = fit(noddi_signals(gradients, ndi, kappa_of(odi), fiso, axes), gradients, any_device)
    assert_recovered(result, {"ndi": ndi, "odi": odi, "fiso": fiso, "direction": axes}, 2e-3)


@pytest.mark.parametrize("lanes", [1, 2, 4, 8, 16, 32])
@pytest.mark.parametrize("where", ["gpu", "emulated"])
def test_any_number_of_lanes_gives_the_truth(request, monkeypatch, where, lanes):
    monkeypatch.setattr(levenberg, "lanes_for", lambda measurements: lanes)
    gradients = shells(directions=13)  # fewer measurements than a warp has lanes, and an odd number
    signals, truth = tissue(gradients, 1 + 32 // lanes)
    assert_recovered(fit(signals, gradients, request.getfixturevalue(where)), truth)


def test_high_b_values_get_a_longer_series(device):
    gradients = shells((1000, 4000, 10_000))
    signals, truth = tissue(gradients, 4)
    assert_recovered(fit(signals, gradients, device), truth, 1e-4)


def test_jittering_b_values_and_a_weighted_reference_are_kept_in_the_model(any_device):
    nominal = shells((1000, 3000), reference_b=60)
    gradients = mg.dmri.Gradients(
        nominal.bvals + np.random.default_rng(0).uniform(-10, 10, len(nominal)), nominal.bvecs
    )
    signals, truth = tissue(gradients, 40)
    result = fit(signals, gradients, any_device)
    assert_recovered(result, truth)
    np.testing.assert_allclose(flat(result, "s0"), 1, rtol=1e-4)
    assert "No volume has b = 0" in result.warnings[0]


def test_noisy_fits_are_the_minima_that_scipy_finds_from_the_truth(any_device):
    gradients = shells(directions=10)
    signals, truth = tissue(gradients, 3, noise=0.02)
    result = fit(signals, gradients, any_device, noise="gaussian")
    for voxel, measured in enumerate(signals):

        def residuals(x, measured=measured):
            axis = x[None, 4:] / np.linalg.norm(x[4:])
            return x[3] * noddi_signals(gradients, x[0], kappa_of(x[1]), x[2], axis)[0] - measured

        start = [*(truth[name][voxel] for name in FRACTIONS), 1, *truth["direction"][voxel]]
        best = least_squares(residuals, start, bounds=([0, 0.00995, 0, 0, -2, -2, -2], [1, 1, 1, 2, 2, 2, 2]))
        assert flat(result, "residual")[voxel] == pytest.approx(np.sqrt(np.mean(best.fun**2)), rel=1e-4)
        assert [flat(result, name)[voxel] for name in FRACTIONS] == pytest.approx(best.x[:3], abs=2e-3)


def test_bounds_are_reached_exactly_and_free_water_is_flagged(device):
    gradients = shells()
    signals = noddi_signals(gradients, [0.5] * 3, [4] * 3, [0.2, -0.05, 1], unit_vectors(3))
    result = fit(signals, gradients, device)
    assert flat(result, "status").tolist() == [1, 2, 5]
    assert flat(result, "fiso")[1] == 0


def test_a_fit_that_runs_out_of_steps_says_so(device, monkeypatch):
    monkeypatch.setattr(levenberg, "RULES", levenberg.Rules(most_steps=2.0))
    result = fit(tissue(shells(), 5)[0], shells(), device, noise="gaussian")
    assert set(flat(result, "status")) == {4} and "5 voxels had not converged" in result.warnings[0]


def test_reaches_the_reference_cost_on_a_real_scan(any_device, data, two_shells):
    reference, gradients = np.load(data("dmri/reference/lsq_noddi_f64.npz")), two_shells.gradients
    signals = two_shells.signals[reference["index"]]
    result = fit(signals, gradients, any_device, noise="gaussian")
    # The cost is that of the maps as a user gets them, under the independent model.
    ndi, odi, fiso, s0, axes = (flat(result, name).astype(float) for name in (*FRACTIONS, "s0", "direction"))
    squares = (s0[:, None] * noddi_signals(gradients, ndi, kappa_of(odi), fiso, axes) - signals) ** 2
    costs = squares.sum(axis=1) / signals[:, gradients.bvals == 0].mean(axis=1) ** 2
    assert np.mean(costs <= 1.001 * reference["sse"]) >= 0.98
    np.testing.assert_allclose(flat(result, "residual"), np.sqrt(squares.mean(axis=1)), rtol=1e-4)


@pytest.mark.parametrize("where", ["gpu", "emulated"])
def test_the_devices_agree_on_a_real_scan(request, monkeypatch, two_shells, where):
    device, signals = request.getfixturevalue(where), two_shells.signals
    if where == "emulated":
        monkeypatch.setattr(levenberg, "lanes_for", lambda measurements: 1)
        signals = signals[::8]
    cpu, gpu = (fit(signals, two_shells.gradients, name) for name in ("cpu", device))
    assert np.mean(np.abs(flat(gpu, "residual") / flat(cpu, "residual") - 1) < 1e-4) > 0.995
    in_tissue = flat(cpu, "status") != 5
    for name in FRACTIONS:
        assert np.percentile(np.abs(flat(gpu, name) - flat(cpu, name))[in_tissue], 99) < 1e-3


def test_a_shell_on_another_scale_is_noticed(two_shells):
    signals, gradients = two_shells.signals[::10].copy(), two_shells.gradients
    assert not fit(signals, gradients, "cpu").warnings
    signals[:, gradients.bvals == 2000] *= 0.2
    with pytest.raises(mg.MedGPUError, match="different gains"):
        fit(signals, gradients, "cpu")
    assert "ended at a bound" in fit(signals, gradients, "cpu", match_gains=False, noise="gaussian").warnings[0]
