import numpy as np
import pytest
from dmri.truth import as_scan, degrees_between, flat, frames, shells

import napari_medgpu as mg


def fit(signals, gradients, device):
    return mg.dmri.fit(as_scan(signals), "kurtosis", gradients=gradients, device=device)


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
    result = fit(two_shells.signals, two_shells.gradients, device)
    alike = (two_shells.signals > 0).all(axis=1) & (flat(result, "status") == 1)
    assert alike.mean() > 0.9
    for name, limit in {"fa": 1e-5, "md": 1e-8, "ak": 1e-5, "mkt": 1e-5, "rk": 5e-3, "mk": 0.03}.items():
        differences = np.abs(flat(result, name) - reference[name])[alike]
        assert differences.max() < limit and np.median(differences) < 1e-4


@pytest.mark.filterwarnings("error")
def test_noise_and_unusable_voxels_give_finite_maps(device):
    gradients = shells()
    signals = np.random.default_rng(0).normal(size=(200, len(gradients))) * np.geomspace(1e-30, 1e30, 200)[:, None]
    signals[0, 0], signals[1], signals[2], signals[3] = np.nan, 5, 0, np.geomspace(1e-30, 1e30, len(gradients))
    result = fit(signals, gradients, device)
    assert flat(result, "status")[:3].tolist() == [3, 3, 0]
    assert all(np.isfinite(result[name].data).all() for name in result)


@pytest.mark.parametrize("gradients", [shells((1000,), 60), shells((990, 1010), 30), shells(directions=7)])
def test_a_protocol_that_cannot_determine_it_is_refused(gradients):
    with pytest.raises(mg.MedGPUError, match="cannot determine kurtosis"):
        fit(np.ones((1, len(gradients))), gradients, "cpu")
