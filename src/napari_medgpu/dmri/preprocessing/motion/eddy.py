"""What is known of eddy currents beforehand: their field is nearly linear in the gradient that causes them."""

import itertools

import numpy as np

from napari_medgpu.dmri.preprocessing.motion.level import EDDY

_LEAST_SCATTER_MM = 0.03  # about the linear model
_FIELD_CONSTANTS_MM = (0.0, 0.125, 0.25, 0.5, 1.0)  # for a human head; larger ones are found too, if the data insist
_MOVEMENTS_MM = np.geomspace(0.02, 5, 9)


def drawn_to_model(fields: np.ndarray, steps: np.ndarray, curvatures: np.ndarray, causes: np.ndarray) -> np.ndarray:
    """Change the weighted volumes' `steps`, so that each field follows the linear model as far as it is uncertain.

    `causes` are the (volumes, 3) gradients. How far true fields stray from the model is judged from the scatter.
    """
    design = np.column_stack([causes, np.ones(len(causes))])
    found = fields + steps[:, EDDY]
    excess = found - design @ np.linalg.lstsq(design, found)[0]
    covariances = np.linalg.inv(curvatures)
    uncertain = covariances[:, EDDY, EDDY]
    scatter = (excess**2).sum(axis=0) / (len(design) - design.shape[1])
    own = np.maximum(scatter - np.median(np.diagonal(uncertain, axis1=1, axis2=2), axis=0), _LEAST_SCATTER_MM**2)
    pulls = np.linalg.solve(uncertain + np.diag(own), excess[..., None])
    return np.asarray(steps - (covariances[:, :, EDDY] @ pulls)[..., 0])


def without_offsets(fields: np.ndarray, causes: np.ndarray, bands: list[np.ndarray]) -> np.ndarray:
    """Remove from each band the field that no gradient explains. Comparing its volumes cannot show that one."""
    members = np.array([np.isin(np.arange(len(fields)), band) for band in bands], float).T
    offsets = np.linalg.lstsq(np.column_stack([causes, members]), fields)[0][3:]
    return np.asarray(fields - members @ offsets)


def constant_of_field(shifts_mm: np.ndarray, causes: np.ndarray, scale: float) -> np.ndarray:
    """The part of each volume's shift along the phase-encoding axis that is due to eddy currents, and is no movement.

    Movement is taken for jitter plus a random walk, and the field for linear in the gradient. The answer is the mean
    over the sizes that the three may have, each weighted by its likelihood. The likeliest sizes alone would take a
    chance likeness between large movements and the gradients for a field.
    """
    times = np.arange(len(shifts_mm))
    walk = np.minimum.outer(times, times)
    costs = []
    fields = []
    for size, jitter, stride in itertools.product(_FIELD_CONSTANTS_MM, _MOVEMENTS_MM, [0, *_MOVEMENTS_MM[:-2:2]]):
        of_field = size**2 * causes @ causes.T
        covariance = scale**2 * (of_field + jitter**2 * np.eye(len(times)) + stride**2 * walk + 100)
        weights = np.linalg.solve(covariance, shifts_mm)
        costs.append(shifts_mm @ weights + np.linalg.slogdet(covariance)[1])
        fields.append(scale**2 * of_field @ weights)
    return np.asarray(np.average(fields, axis=0, weights=np.exp((min(costs) - np.array(costs)) / 2)))
