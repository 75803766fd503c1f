"""The maps that say how well a model fits."""

import math

import numpy as np

from napari_medgpu.compute import Array, array_module
from napari_medgpu.dmri.solvers.estimator import Quantity

QUANTITIES = (
    Quantity("residual", "scalar", "The root mean square of measured minus fitted signal, in the scan's units"),
    Quantity("aic", "scalar", "Akaike's information criterion; lower is better"),
    Quantity("bic", "scalar", "The Bayesian information criterion; lower is better"),
)
LEAST_VARIANCE = 1e-14  # float32's rounding, for a signal of 1


def predicted(measurements: int) -> Quantity:
    return Quantity("predicted", "image", "The signal that the maps predict", frames=measurements)


def gaussian_deviance(cost: Array, measurements: int) -> Array:
    """-2 log likelihood at the best noise level, from a sum of squares."""
    xp = array_module(cost)
    log_variance = xp.log(xp.maximum(cost / np.float32(measurements), LEAST_VARIANCE))
    return (log_variance + (1 + math.log(2 * math.pi))) * np.float32(measurements)


def maps(cost: Array, peak: Array, measurements: int, unknowns: int, deviance: Array | None = None) -> dict[str, Array]:
    """From a sum of squares and a deviance in units of the peak. The noise level counts as one more unknown."""
    xp = array_module(cost)
    deviance = gaussian_deviance(cost, measurements) if deviance is None else deviance
    deviance = deviance + xp.log(abs(peak)) * np.float32(2 * measurements)
    return {
        "residual": xp.sqrt(cost / np.float32(measurements)) * peak,
        "aic": deviance + 2.0 * (unknowns + 1),
        "bic": deviance + math.log(measurements) * (unknowns + 1),
    }
