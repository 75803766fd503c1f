import numpy as np
import pytest
from scipy import optimize, stats

from napari_medgpu.dmri.preprocessing.motion.scoring import likeliest

SQUARES = np.subtract.outer(*[np.linspace(0, 3, 15)] * 2) ** 2
BOUNDS = np.log([(0.1, 10), (0.3, 3), (1e-3, 1)])


def covariance(settings):
    variance, reach, noise = np.exp(settings)
    return variance * np.exp(-SQUARES / reach**2) + noise * np.eye(len(SQUARES))


@pytest.mark.parametrize("seed", range(6))
def test_it_finds_the_likeliest_settings_within_their_bounds(seed):
    rng = np.random.default_rng(seed)
    truth = rng.uniform(BOUNDS[:, 0] - 1, BOUNDS[:, 1] + 1)
    values = rng.multivariate_normal(np.zeros(len(SQUARES)), covariance(truth), 300)

    def cost(settings):
        return -stats.multivariate_normal(cov=covariance(settings)).logpdf(values).mean()

    start = BOUNDS.mean(axis=1)
    found = likeliest(covariance, values.T @ values / len(values), start, BOUNDS)
    assert ((BOUNDS[:, 0] <= found) & (found <= BOUNDS[:, 1])).all()
    assert cost(found) <= optimize.minimize(cost, start, bounds=BOUNDS).fun + 1e-3
