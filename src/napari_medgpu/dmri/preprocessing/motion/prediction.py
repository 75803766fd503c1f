"""Predicting each volume from the others, by a Gaussian process over the direction and the strength of the weighting.

A prediction is a (volumes, volumes) matrix with 0 on its diagonal. A volume that has no peers is its own prediction.
"""

from functools import partial

import numpy as np

from napari_medgpu.core.gradients import HIGHEST_REFERENCE_B, Gradients
from napari_medgpu.dmri.preprocessing.motion.scoring import likeliest
from napari_medgpu.dmri.scan.shells import shells_of

_BAND_RATIO = 1.3  # of b-values
_FEWEST_IN_A_BAND = 3
_SAME_B = 0.05  # in log b
_DIM = 0.8  # of the brightness that the b-value leads one to expect
_CONSTANT = 3.0  # the variance of a voxel's level, which holds at any distance in b
_MOST_FITTED = 120  # volumes; the few hyperparameters need no more
# The logarithms of: the isotropic variance and its range in log b; the anisotropic variance and its range;
# the sharpness in angle; the power by which anisotropy rises with b; the noise in the dimmest volume, and in all.
_START = np.log([1, 2, 0.05, 1.5, 1, 0.7, 3e-3, 1e-3])
_BOUNDS = np.log([(0.1, 10), (0.3, 10), (1e-5, 3), (0.3, 10), (0.05, 6), (0.1, 1.5), (1e-6, 1), (1e-5, 1)])


def bands_of(bvals: np.ndarray) -> list[np.ndarray]:
    """The references, and then groups of volumes of much the same contrast: as a rule, the shells."""
    references, *shells = shells_of(bvals)
    bands = shells[:1]
    for shell in shells[1:]:
        if len(bands[-1]) >= _FEWEST_IN_A_BAND and bvals[shell].min() > _BAND_RATIO * bvals[bands[-1]].min():
            bands.append(shell)
        else:
            bands[-1] = np.r_[bands[-1], shell]
    if len(bands) > 1 and len(bands[-1]) < _FEWEST_IN_A_BAND:
        bands[-2:] = [np.concatenate(bands[-2:])]
    return [np.sort(band) for band in (references, *bands)]


def _runs_of(bands: list[np.ndarray], bvals: np.ndarray) -> list[np.ndarray]:
    """Join the weighted bands between whose b-values there is no gap, as in a scan without shells."""
    runs = bands[:2]
    for band in bands[2:]:
        if bvals[band].min() < _BAND_RATIO * bvals[runs[-1]].max():
            runs[-1] = np.r_[runs[-1], band]
        else:
            runs.append(band)
    return runs


class Predictor:
    """`brightness` is each volume's mean in the brain."""

    def __init__(self, gradients: Gradients, directions: np.ndarray, brightness: np.ndarray) -> None:
        self.bands = bands_of(gradients.bvals)
        self.runs = _runs_of(self.bands, gradients.bvals)
        """The groups of volumes that the process can align with one another."""
        self.weighted = np.flatnonzero(gradients.bvals > HIGHEST_REFERENCE_B)
        self._directions = directions[self.weighted]
        self._shapes = gradients.b_delta[self.weighted]
        self._log_b = np.log(gradients.bvals[self.weighted] / gradients.bvals.max())
        self._settings = _START
        alike = np.exp(-0.5 * (np.subtract.outer(self._log_b, self._log_b) / _SAME_B) ** 2)
        self.scales = np.full(len(gradients), np.median(brightness[self.bands[0]]))
        """The brightness that is usual at each volume's b-value."""
        self.scales[self.weighted] = alike @ _without_dim(brightness[self.weighted], self._log_b) / alike.sum(axis=1)

    def by_means(self) -> np.ndarray:
        """Each volume as the mean of the others in its band. It ignores anisotropy, and needs no good alignment."""
        matrix = np.eye(len(self.scales))
        for band in self.bands:
            if len(band) > 1:
                matrix[np.ix_(band, band)] = (1 - np.eye(len(band))) / (len(band) - 1)
        return self._scaled(matrix)

    def by_process(self, poses: np.ndarray) -> np.ndarray:
        """The weighted volumes by the Gaussian process, for a head in these poses. The references by their mean."""
        precision = np.linalg.inv(self._covariance(self._settings, self._distances(poses), slice(None)))
        matrix = np.zeros((len(self.scales),) * 2)
        matrix[np.ix_(self.weighted, self.weighted)] = np.eye(len(precision)) - precision / np.diag(precision)[:, None]
        matrix = self._scaled(matrix)
        matrix[self.bands[0]] = self.by_means()[self.bands[0]]
        return matrix

    def learn(self, products: np.ndarray, poses: np.ndarray) -> None:
        """Choose the likeliest process, given the mean products of all the volumes over the brain."""
        some = np.linspace(0, len(self.weighted) - 1, min(len(self.weighted), _MOST_FITTED)).round().astype(int)
        volumes = self.weighted[some]
        moments = (products / np.outer(self.scales, self.scales))[np.ix_(volumes, volumes)]
        distances = self._distances(poses)[np.ix_(some, some)]
        covariance = partial(self._covariance, distances=distances, some=some)
        self._settings = likeliest(covariance, moments, self._settings, _BOUNDS)

    def _scaled(self, matrix: np.ndarray) -> np.ndarray:
        return np.asarray(self.scales[:, None] * matrix / self.scales)

    def _distances(self, poses: np.ndarray) -> np.ndarray:
        """Half the squared distances between the b-tensors' shapes. For linear encoding, the squared sine."""
        in_head = turned(self._directions, poses[self.weighted])
        products = np.outer(self._shapes, self._shapes) * ((in_head @ in_head.T) ** 2 - 1 / 3)
        return np.asarray(np.add.outer(self._shapes**2, self._shapes**2) / 3 - products)

    def _covariance(self, settings: np.ndarray, distances: np.ndarray, some: np.ndarray | slice) -> np.ndarray:
        isotropic, reach, anisotropic, own_reach, sharpness, power, noise, misfit = np.exp(settings)
        log_b = self._log_b[some]
        scales = self.scales[self.weighted]
        squares = np.subtract.outer(log_b, log_b) ** 2 / 2
        angular = np.exp(power * np.add.outer(log_b, log_b) - squares / own_reach**2 - sharpness * distances)
        own = noise * (scales.min() / scales[some]) ** 2 + misfit
        return np.asarray(_CONSTANT + isotropic * np.exp(-squares / reach**2) + anisotropic * angular + np.diag(own))


def _without_dim(brightness: np.ndarray, log_b: np.ndarray) -> np.ndarray:
    """Give volumes that lost much of their signal the brightness of a smooth curve through the others."""
    powers = np.vander(np.exp(log_b / 2), 3)
    expected = brightness
    for _ in range(3):
        weights = np.minimum(brightness / expected, 1) ** 4 * np.sqrt(brightness)
        expected = np.exp(powers @ np.linalg.lstsq(powers * weights[:, None], np.log(brightness) * weights, 1e-3)[0])
    return np.where(brightness < _DIM * expected, expected, brightness)


def turned(directions: np.ndarray, poses: np.ndarray) -> np.ndarray:
    """Each of the scanner's directions, in the head as it lay in the reference."""
    return np.asarray(np.einsum("na,nab->nb", directions, poses[:, :3, :3]))
