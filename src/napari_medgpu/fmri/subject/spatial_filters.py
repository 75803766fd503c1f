"""The spatial filters that every permutation goes through: one Gaussian, or the basis of restricted CCA."""

import math
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from napari_medgpu.compute import Array
from napari_medgpu.errors import MedGPUError
from napari_medgpu.filters.gaussian import FWHM_PER_SIGMA, bounding_box, gaussian_taps

WIDEST_FWHM = 20
"""In voxels."""
_CENTRE_WIDTH = 1 / 3  # of the widest filter's; wider ones found less of thin activity, and no more of round
_SHARPNESS = {2: 2, 3: 4}  # the power of the cosine; either sums to a constant over the orientations
_TYPICAL_WIDTH = 0.65  # of the widest filter's: it averages half as many voxels as an oriented one
_BASIS_REACH = 3.0  # in standard deviations of the widest filter
_GOLDEN = (1 + math.sqrt(5)) / 2


@dataclass(frozen=True, eq=False)
class Box:
    """The tested voxels in their bounding box. An axis of one voxel comes first, so a single slice is a plane."""

    mask: np.ndarray
    spacing_mm: np.ndarray
    size_of_head: float = 1.0
    """Against a human's."""

    @classmethod
    def around(cls, mask: np.ndarray, spacing_mm: np.ndarray, size_of_head: float = 1.0) -> "Box":
        box = mask[bounding_box(mask)]
        axes = np.argsort(np.array(box.shape) > 1, kind="stable")
        return cls(np.ascontiguousarray(box.transpose(axes)), spacing_mm[axes], size_of_head)

    def sigma_voxels(self, fwhm: float) -> np.ndarray:
        return np.asarray(fwhm / FWHM_PER_SIGMA / self.spacing_mm * (np.array(self.mask.shape) > 1))


class Smoother(Protocol):
    """Smooths (maps, voxels) arrays."""

    bytes_per_map: int

    def __call__(self, maps: Array) -> Array: ...


@dataclass
class NoSmoothing:
    bytes_per_map: int

    def __call__(self, maps: Array) -> Array:
        return maps


@dataclass(frozen=True, eq=False)
class Gaussian:
    sigma_voxels: np.ndarray
    taps: tuple[np.ndarray, ...]
    """For each axis, from the centre outwards."""
    count = 1

    @classmethod
    def of(cls, box: Box, fwhm: float) -> "Gaussian":
        sigmas = box.sigma_voxels(fwhm)
        return cls(sigmas, tuple(map(gaussian_taps, sigmas, box.mask.shape)))

    @property
    def reach(self) -> tuple[int, ...]:
        return tuple(len(taps) - 1 for taps in self.taps)


@dataclass(frozen=True, eq=False)
class Basis:
    """A small central filter, and oriented ones that add up to the Gaussian (Friman et al. 2003).

    Each oriented filter holds its share of the centre, so that no mixture with non-negative weights is hollow: a voxel
    is never judged by its neighbours alone.
    """

    sigma_voxels: np.ndarray
    """Of a Gaussian that lets the same noise through as a typical mixture."""
    steps: np.ndarray
    """(pairs, 3). The filters are even, so each step stands for itself and its mirror image."""
    weights: np.ndarray
    """(pairs, filters)"""

    @classmethod
    def of(cls, box: Box, fwhm: float, dimensions: int) -> "Basis":
        sigmas = box.sigma_voxels(fwhm) * ((1, 1, 1) if dimensions == 3 else (0, 1, 1))
        if (sigmas > 0).sum() < dimensions and fwhm > 0:
            remedy = "Use the 2D basis" if dimensions == 3 else "Use the t statistic"
            raise MedGPUError(f"The tested voxels do not extend along {dimensions} axes, as the filters do. {remedy}.")
        least = cls.narrowest(box, dimensions)
        if fwhm <= least:
            raise MedGPUError(
                f"With an fwhm of {fwhm:g} mm, the filters of restricted CCA do not reach a voxel's neighbours. "
                f"Give more than {least:.2g} mm; twice the voxel size is usual."
            )
        reach = np.minimum((_BASIS_REACH * sigmas).astype(int), np.subtract(box.mask.shape, 1))
        steps = np.indices(2 * reach + 1).reshape(3, -1).T - reach
        steps = steps[len(steps) // 2 :]
        places = steps * box.spacing_mm / (fwhm / FWHM_PER_SIGMA)
        near = (places**2).sum(axis=1) <= _BASIS_REACH**2
        steps = steps[near]
        places = places[near]
        squared = (places**2).sum(axis=1, keepdims=True)
        wide = np.exp(-squared / 2)
        small = np.exp(-squared / 2 / _CENTRE_WIDTH**2)
        axes = _orientations(dimensions)
        shares = (places @ axes.T) ** _SHARPNESS[dimensions]
        shares /= np.maximum(shares.sum(axis=1, keepdims=True), 1e-30)
        weights = wide * np.hstack([small, small / len(axes) + (1 - small) * shares])
        weights[0] /= 2  # the centre is its own mirror image
        return cls(_TYPICAL_WIDTH * sigmas, steps, (weights / (2 * weights.sum(axis=0))).astype(np.float32))

    @staticmethod
    def narrowest(box: Box, dimensions: int) -> float:
        """The FWHM in mm above which the filters reach a voxel's neighbours."""
        return float(box.spacing_mm[-dimensions:].max() * FWHM_PER_SIGMA / _BASIS_REACH)

    @property
    def central_sigma_voxels(self) -> np.ndarray:
        return self.sigma_voxels * (_CENTRE_WIDTH / _TYPICAL_WIDTH)

    @property
    def count(self) -> int:
        return int(self.weights.shape[1])

    @property
    def reach(self) -> tuple[int, ...]:
        return tuple(np.abs(self.steps).max(axis=0).tolist())


def _orientations(dimensions: int) -> np.ndarray:
    """Evenly spread unit vectors: 60 degrees apart in the plane, or through the corners of an icosahedron."""
    if dimensions == 2:
        angles = np.radians([0, 60, 120])
        return np.column_stack([np.zeros(3), np.sin(angles), np.cos(angles)])
    corners = [np.roll((0, side, _GOLDEN), turn) for turn in range(3) for side in (1, -1)]
    return np.array(corners) / math.hypot(1, _GOLDEN)
