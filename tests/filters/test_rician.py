import numpy as np
from scipy import stats

from napari_medgpu.filters import rician


def test_the_mean_and_the_variance_are_those_of_the_rice_distribution():
    signals = np.linspace(0.05, 30, 200)
    means, variances = stats.rice.stats(signals)
    np.testing.assert_allclose(rician.mean(signals), means, rtol=1e-5)
    np.testing.assert_allclose(rician.variance(means), variances, atol=1e-3)


def test_a_strong_signal_is_raised_by_half_its_inverse():
    signals = np.array([40.0, 70, 100])
    np.testing.assert_allclose(rician._exact_mean(signals), signals + 1 / (2 * signals) + 1 / (8 * signals**3), 1e-9)
