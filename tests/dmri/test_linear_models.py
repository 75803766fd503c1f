"""What the tensor and kurtosis share with the general engine: predictions, criteria and some options."""

import numpy as np
import pytest
from dmri.truth import as_scan, degrees_between, flat, shells, tensor_signals
from scipy import stats
from scipy.optimize import least_squares
from scipy.spatial.transform import Rotation

import napari_medgpu as mg

GRADIENTS = shells((700, 1500), directions=20)
EIGENVALUES = np.tile([1.6e-3, 6e-4, 3e-4], (12, 1))
CLEAN, AXES = tensor_signals(GRADIENTS, EIGENVALUES)
NOISY = 500 * CLEAN + np.random.default_rng(0).normal(0, 8, CLEAN.shape)


def fit(model, device, **options):
    return mg.dmri.fit(as_scan(NOISY), model, gradients=GRADIENTS, device=device, **options)


@pytest.mark.parametrize(("model", "unknowns"), [("tensor", 7), ("kurtosis", 22)])
def test_the_prediction_is_dipys_and_the_criteria_follow_from_it(device, model, unknowns):
    table = pytest.importorskip("dipy.core.gradients").gradient_table(GRADIENTS.bvals, bvecs=GRADIENTS.bvecs)
    from dipy.reconst.dki import DiffusionKurtosisModel
    from dipy.reconst.dti import TensorModel

    theirs = (TensorModel if model == "tensor" else DiffusionKurtosisModel)(table, return_S0_hat=True).fit(NOISY)
    result = fit(model, device, keep="predicted", noise="gaussian")
    predicted = result["predicted"].data[:, 0, 0].T
    np.testing.assert_allclose(predicted, theirs.predict(table, S0=theirs.S0_hat), rtol=1e-4)
    rms = np.sqrt(np.mean((NOISY - predicted) ** 2, axis=1))
    deviance = -2 * stats.norm.logpdf(NOISY, predicted, rms[:, None]).sum(axis=1)
    np.testing.assert_allclose(flat(result, "residual"), rms, rtol=1e-4)
    np.testing.assert_allclose(flat(result, "bic"), deviance + np.log(len(GRADIENTS)) * (unknowns + 1), atol=0.01)


def test_the_tensor_by_levenberg_marquardt_is_scipys_nonlinear_fit(any_device):
    result, (rows, columns) = fit("tensor", any_device, search="lm", noise="gaussian"), np.triu_indices(3)
    assert result.settings["method"] == "Levenberg-Marquardt least squares" and result.maps["fa"].primary

    def tensor_of(p):
        upper = np.zeros((3, 3))
        upper[rows, columns] = p[1:] * 1e-3
        return upper + np.triu(upper, 1).T

    def signal_of(p):
        return 500 * p[0] * np.exp(-GRADIENTS.bvals * ((GRADIENTS.bvecs @ tensor_of(p)) * GRADIENTS.bvecs).sum(axis=1))

    for voxel, measured in enumerate(NOISY):
        best = least_squares(lambda p, measured=measured: signal_of(p) - measured, [1, 1, 0, 0, 1, 0, 1]).x
        values, vectors = np.linalg.eigh(tensor_of(best))
        fa = np.sqrt(1.5 * np.sum((values - values.mean()) ** 2) / np.sum(values**2))
        ours = [flat(result, name)[voxel] for name in ("l3", "l2", "ad", "md", "fa")]
        assert ours == pytest.approx([*values, values.mean(), fa], rel=2e-4)
        assert degrees_between(flat(result, "direction")[voxel], vectors[:, 2]) < 0.02


def test_the_tensors_posterior_has_the_spread_of_repeated_scans(real_device):
    repeats = 500 * CLEAN[0] + np.random.default_rng(1).normal(0, 8, (200, len(GRADIENTS)))
    options = {"sampler": "mcmc", "burn_in": 200, "length": 500, "thin": 5, "device": real_device}
    result = mg.dmri.fit(as_scan(repeats), "tensor", gradients=GRADIENTS, **options)
    for name in ("fa", "md"):
        assert np.median(flat(result, f"{name}_sd")) == pytest.approx(flat(result, name).std(), rel=0.15)


@pytest.mark.parametrize("noise", ["gaussian", "rician"])
def test_constraints_hold_however_hard_the_data_pull(any_device, noise):
    result = fit("tensor", any_device, fixed={"ad": 1.5e-4}, noise=noise)
    assert (flat(result, "ad") >= flat(result, "l2")).all() and (flat(result, "l2") >= flat(result, "l3")).all()
    assert flat(result, "l2") == pytest.approx(1.5e-4, abs=3e-6) and set(flat(result, "status")) == {2}


def test_a_fit_that_presses_on_its_constraints_ends_at_scipys_least_residual(any_device):
    """Where all three eigenvalues meet the fixed one, the axes have no slope to follow."""

    def residuals(p, measured):
        eigenvalues = 1.5e-4 * np.cumprod([1, *p[:2]])
        along = GRADIENTS.bvecs @ Rotation.from_rotvec(p[2:]).as_matrix()
        signal = np.exp(-GRADIENTS.bvals * (along**2 @ eigenvalues))
        return measured - signal * (signal @ measured) / (signal @ signal)

    bounds = [0, 0, *[-np.inf] * 3], [1, 1, *[np.inf] * 3]
    starts = [[0.8, 0.5, *turn] for turn in np.random.default_rng(0).normal(size=(4, 3))]
    least = [min(least_squares(residuals, p, bounds=bounds, args=(own,)).cost for p in starts) for own in NOISY]
    result = fit("tensor", any_device, fixed={"ad": 1.5e-4}, noise="gaussian")
    np.testing.assert_allclose(flat(result, "residual"), np.sqrt(2 * np.array(least) / len(GRADIENTS)), rtol=1e-3)


def test_the_sampler_gets_a_start_that_meets_the_constraints():
    result = fit("tensor", "cpu", fixed={"ad": 1.5e-4}, sampler="mcmc", burn_in=0, length=2, thin=1)
    assert set(flat(result, "status")) == {1}


def test_an_axis_takes_three_numbers_in_any_sequence():
    result = fit("tensor", "cpu", fixed={"direction": np.array([0, 3, 4])})
    assert degrees_between(flat(result, "direction"), np.array([0, 0.6, 0.8])).max() < 1e-3
    with pytest.raises(mg.MedGPUError, match="takes three numbers"):
        fit("tensor", "cpu", fixed={"direction": (1, 0)})


def test_kurtosis_refuses_the_general_engines_options():
    with pytest.raises(mg.MedGPUError, match="sampler does not go with model='kurtosis'"):
        fit("kurtosis", "cpu", sampler="mcmc")
