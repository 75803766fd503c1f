"""A fit's maps say where they have data."""

import numpy as np
from dmri.truth import as_scan, flat, frames, noddi_signals, shells, stick_signals, tensor_signals, unit_vectors

import napari_medgpu as mg

GRADIENTS = shells(directions=30)


def fit(signals, model, device, **options):
    return mg.dmri.fit(as_scan(signals), model, gradients=GRADIENTS, device=device, **options)


def covered(result, name):
    return result[name].covered.ravel().tolist()


def test_undetermined_values_are_not_covered_and_a_true_0_is(any_device, tmp_path):
    # Tissue, no free water, pure water, no neurites, no alignment, NaN, and outside the mask.
    ndi, kappa, fiso = [0.5, 0.5, 0.5, 0, 0.5, 0.5, 0.5], [4, 4, 4, 4, 0, 4, 4], [0.2, -0.02, 1, 0.2, 0.2, np.nan, 0]
    signals = noddi_signals(GRADIENTS, ndi, kappa, fiso, unit_vectors(7))
    result = fit(signals, "noddi", any_device, mask=np.arange(7)[None, None] < 6)
    assert flat(result, "fiso")[1] == 0
    mg.save(result, tmp_path)
    for name, expected in {
        "fiso": [1, 1, 1, 1, 1, 0, 0],
        "neurite_fraction": [1, 1, 1, 1, 1, 0, 0],
        "ndi": [1, 1, 0, 1, 1, 0, 0],
        "odi": [1, 1, 0, 0, 1, 0, 0],
        "direction": [1, 1, 0, 0, 0, 0, 0],
        "status": [1, 1, 1, 1, 1, 1, 0],
    }.items():
        assert covered(result, name) == expected == mg.load(tmp_path / f"{name}.nii.gz").covered.ravel().tolist(), name


def test_noise_hides_the_tissue_in_nearly_pure_water(real_device):
    fiso = np.repeat([0.2, 0.93], 100)
    clean = noddi_signals(GRADIENTS, [0.5] * 200, [4] * 200, fiso, unit_vectors(200))
    real, imaginary = np.random.default_rng(0).normal(0, 0.05, (2, *clean.shape))
    result = fit(np.hypot(clean + real, imaginary), "noddi", real_device)
    assert all(covered(result, "ndi")[:100]) and np.mean(covered(result, "ndi")[100:]) < 0.1
    assert all(covered(result, "fiso"))


def test_a_stick_without_weight_has_no_direction(real_device):
    signals = stick_signals(GRADIENTS, np.repeat([[0.4, 0.25], [0.6, 0]], 50, axis=0), frames(100)[:, :2], [1e-3] * 100)
    result = fit(signals + np.random.default_rng(0).normal(0, 0.02, signals.shape), "ball-sticks", real_device)
    assert all(covered(result, "f_sum")) and all(covered(result, "direction"))
    assert all(covered(result, "direction2")[:50]) and np.mean(covered(result, "direction2")[50:]) < 0.15
    is_weightless = flat(result, "f2") < 0.02
    assert is_weightless.sum() > 10 and result["f2"].covered.ravel()[is_weightless].all()
    assert not result["direction2"].covered.ravel()[is_weightless].any()
    # Least squares may split one fibre between both sticks.
    is_split = np.abs(flat(result, "f1") - np.repeat([0.4, 0.6], 50)) > 0.13
    assert is_split.sum() >= 3 and result["f1"].covered.ravel()[is_split].mean() < 0.4
    assert all(covered(result, "f1")[:50])


def test_a_sphere_has_no_axis_and_a_kurtosis_that_was_held_is_no_data(device):
    signals = tensor_signals(GRADIENTS, np.array([[1.5, 0.5, 0.4], [1, 1, 1], [1, 1, 1]]) * 1e-3)[0]
    signals[2] *= np.exp(-((GRADIENTS.bvals * 1e-3) ** 2) / 6)  # a kurtosis of -1
    tensor, kurtosis = (fit(signals, model, device, noise="gaussian") for model in ("tensor", "kurtosis"))
    assert covered(tensor, "direction") == [1, 0, 0] and all(covered(tensor, "fa"))
    assert covered(kurtosis, "mk") == [1, 1, 0] and all(covered(kurtosis, "md"))
