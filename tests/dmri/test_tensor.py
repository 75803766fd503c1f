import numpy as np
import pytest
from dmri.truth import as_scan, degrees_between, flat, shells, tensor_signals, tissue
from hypothesis import given
from hypothesis import strategies as st

import napari_medgpu as mg


def anisotropy(eigenvalues):
    return np.sqrt(1.5 * 3 * eigenvalues.var(axis=1) / (eigenvalues**2).sum(axis=1))


def plain_weighted_fit(signals, gradients):
    """Eigenvalues and s0 by a float64 least-squares solver, a voxel at a time."""
    outer = np.einsum("m,mi,mj->mij", -gradients.bvals, gradients.bvecs, gradients.bvecs).reshape(-1, 9)
    design = np.column_stack([outer, np.ones(len(outer))])
    fits = []
    for logs in np.log(signals):
        weights = np.exp(design @ np.linalg.lstsq(design, logs)[0])
        fits.append(np.linalg.lstsq(design * weights[:, None], logs * weights)[0])
    fits = np.array(fits)
    return np.linalg.eigvalsh(fits[:, :9].reshape(-1, 3, 3))[:, ::-1], np.exp(fits[:, 9])


@given(st.lists(st.sampled_from([0.1, 0.3, 0.31, 1.0, 1.7, 3.0]), min_size=3, max_size=3), st.integers(0, 99))
def test_recovers_any_tensor_including_equal_eigenvalues(device, values, seed):
    gradients, eigenvalues = shells((1000,), directions=14), np.tile(sorted(values, reverse=True), (5, 1)) * 1e-3
    signals, axes = tensor_signals(gradients, eigenvalues, seed)
    result = mg.dmri.fit(as_scan(700 * signals), "tensor", gradients=gradients, device=device)
    np.testing.assert_allclose(flat(result, "fa"), anisotropy(eigenvalues), atol=2e-5)
    np.testing.assert_allclose(flat(result, "md"), eigenvalues.mean(axis=1), rtol=1e-4)
    np.testing.assert_allclose(flat(result, "ad"), eigenvalues[:, 0], rtol=1e-4)
    np.testing.assert_allclose(flat(result, "rd"), eigenvalues[:, 1:].mean(axis=1), rtol=1e-4)
    np.testing.assert_allclose(flat(result, "s0"), 700, rtol=1e-5)
    if eigenvalues[0, 0] > eigenvalues[0, 1]:
        assert degrees_between(flat(result, "direction"), axes).max() < 0.05


@pytest.mark.parametrize("gradients", [shells(), shells((3000,), 12, 1), shells((700, 1500), references=0)], ids=str)
def test_noisy_fit_matches_float64_with_values_below_zero_raised(device, gradients):
    signals = tissue(gradients, 150, noise=0.03)[0]
    signals[::3, -1] = -0.01
    raised = np.maximum(signals, np.where(signals > 0, signals, np.inf).min(axis=1, keepdims=True))
    eigenvalues, s0 = plain_weighted_fit(raised, gradients)
    result = mg.dmri.fit(as_scan(signals), "tensor", gradients=gradients, shells="all", device=device)
    np.testing.assert_allclose(flat(result, "fa"), anisotropy(eigenvalues.clip(0)), atol=2e-4)
    np.testing.assert_allclose(flat(result, "s0"), s0, rtol=2e-4)


def test_negative_eigenvalues_are_set_to_zero_and_flagged(device):
    gradients = shells((1000,))
    signals, _ = tensor_signals(gradients, np.array([[1, 0.5, 0.2], [1, 0.5, -0.2], [-0.1, -0.2, -0.3]]) * 1e-3)
    result = mg.dmri.fit(as_scan(signals), "tensor", gradients=gradients, device=device)
    assert flat(result, "status").tolist() == [1, 2, 2]
    np.testing.assert_allclose(flat(result, "rd"), [0.35e-3, 0.25e-3, 0], atol=1e-8)
    assert flat(result, "fa")[2] == 0


@pytest.mark.parametrize(("highest_b", "suffix"), [(1000, ""), (2000, "_all_shells")])
def test_matches_dipy_on_a_real_scan(device, data, two_shells, highest_b, suffix):
    reference = np.load(data("dmri/reference/dipy_dti_wls.npz"))
    kept = two_shells.gradients.bvals <= highest_b
    options = {"gradients": two_shells.gradients, "shells": "all" if suffix else "auto", "device": device}
    result = mg.dmri.fit(as_scan(two_shells.signals), "tensor", **options)
    positive = (two_shells.signals[:, kept] > 0).all(axis=1)
    assert positive.sum() > 8000
    assert np.abs(flat(result, "fa") - reference["fa" + suffix])[positive].max() < 1e-3
    assert np.abs(flat(result, "md") - reference["md" + suffix])[positive].max() < 1e-7
    if not suffix:
        assert (
            degrees_between(flat(result, "direction"), reference["v1"])[positive & (reference["fa"] > 0.2)].max() < 0.1
        )
