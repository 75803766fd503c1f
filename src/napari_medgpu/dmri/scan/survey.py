"""A sample of a scan's voxels, from which its scale and its noise are judged before any model is fitted.

The sample does not depend on a mask, so a slice or a voxel that is fitted alone gets the values of the whole run.
"""

import itertools
import math
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from napari_medgpu.compute import is_cupy, to_host
from napari_medgpu.core.gradients import HIGHEST_REFERENCE_B, Gradients, of_volumes
from napari_medgpu.core.volume import Volume
from napari_medgpu.dmri.scan.shells import encodings_of, split_by

_CANDIDATES = 30_000
_VOXELS = 1500
_DARK = 0.2  # of the brightest voxels' unweighted signal
_DARKEST = 0.05  # the same, where most of the object is far darker than those
_ABOVE_FLOOR = 4  # times the weakest mean signals; next to no single value in air is as high
_DARK_TISSUE = 0.4  # of the median of the voxels whose signal decays, as air's does not
_SAME_B = 10  # s/mm^2, or 2%: a step up to this does not part two groups of volumes
_ORDERS = {30: 4, 12: 2}  # from so many directions on, the order of the polynomial that follows a shell's signal
_LEAST_FREEDOM = 4


def sample_of(volume: Volume, frame: int) -> np.ndarray:
    """(volumes, voxels) in float64: finite voxels that vary, spread evenly over those that are not 0 in `frame`."""
    count = math.prod(volume.grid_shape)
    places = spread(count, _CANDIDATES)
    places = places[read_voxels(volume, [frame], places)[0] != 0]
    values = read_voxels(volume, list(range(volume.n_frames)), places[spread(len(places), _VOXELS)])
    with np.errstate(invalid="ignore"):
        is_usable = (np.abs(values) < np.finfo(np.float32).max).all(axis=0) & (np.ptp(values, axis=0) > 0)
    return values[:, is_usable]


def spread(count: int, most: int) -> np.ndarray:
    """Up to `most` of so many indices. Steps of the golden ratio never fall in line with a grid's rows."""
    if count <= most:
        return np.arange(count)
    turns = np.arange(most) * (math.sqrt(5) - 1) / 2
    turns -= np.floor(turns)
    return np.sort((turns * count).astype(np.intp))


def read_voxels(volume: Volume, frames: list[int], places: np.ndarray) -> np.ndarray:
    """(frames, places) in float64 on the host. `places` are indices into a flat frame."""
    data = volume.data
    if isinstance(data, np.ndarray) and data.flags.c_contiguous:
        rows = data.reshape(len(data), -1)
        return np.array([rows[frame].take(places) for frame in frames], np.float64)
    where = np.unravel_index(places, volume.grid_shape)
    if is_cupy(data):
        with data.device:
            return to_host(data[(np.array(frames)[:, None], *where)]).astype(np.float64)
    return np.array([np.asarray(data[frame])[where] for frame in frames], np.float64)


@dataclass(frozen=True, eq=False)
class Survey:
    values: np.ndarray
    """(volumes, voxels)"""
    gradients: Gradients | None
    """None where the volumes differ by more than their gradients, or have none."""

    def of_volumes(self, chosen: np.ndarray) -> "Survey":
        return Survey(self.values[chosen], self.gradients and of_volumes(self.gradients, chosen))

    def scaled(self, gains: np.ndarray) -> "Survey":
        return replace(self, values=self.values / gains[:, None])

    @cached_property
    def groups(self) -> list[np.ndarray]:
        """The volumes of each b-value and encoding, lowest first."""
        if self.gradients is None:
            return list(np.arange(len(self.values))[:, None])
        order = np.argsort(self.gradients.bvals, kind="stable")
        rising = self.gradients.bvals[order]
        gaps = np.diff(rising) > np.maximum(_SAME_B, 0.02 * rising[1:])
        return split_by(map(np.sort, np.split(order, 1 + np.flatnonzero(gaps))), encodings_of(self.gradients))

    @cached_property
    def unweighted(self) -> np.ndarray:
        """Each voxel's mean at the lowest b-value or, without gradients, its largest magnitude."""
        return np.abs(self.values).max(axis=0) if self.gradients is None else self.values[self.groups[0]].mean(axis=0)

    @cached_property
    def is_bright(self) -> np.ndarray:
        """Whether a voxel lies in the object, and not in the air around it."""
        if not len(self.unweighted):
            return np.zeros(0, bool)
        top = max(np.quantile(self.unweighted, 0.98), 0)
        level = _DARK * top
        if self.gradients is not None:  # at a long echo time, fluid outshines white matter by more than that
            weighted = self.values[self.groups[-1]].mean(axis=0)
            darkest = max(_DARKEST * top, _ABOVE_FLOOR * np.quantile(weighted, 0.1))
            if (tissue := self.unweighted[self.unweighted > np.maximum(2 * weighted, darkest)]).size:
                level = min(level, max(_DARK_TISSUE * np.median(tissue), darkest))
        return self.unweighted > level

    @cached_property
    def bright(self) -> np.ndarray:
        """(volumes, voxels) of the object."""
        return self.values[:, self.is_bright]

    @cached_property
    def levels(self) -> np.ndarray:
        """Each volume's mean over the object, in which every voxel counts alike."""
        return (self.bright / np.abs(self.bright).mean(axis=0)).mean(axis=1)

    @cached_property
    def bases(self) -> list[np.ndarray]:
        """For each group, orthonormal columns that follow the signal of any tissue over its volumes."""
        return [self._basis(group) for group in self.groups]

    @cached_property
    def smooth(self) -> np.ndarray:
        """`bright` as the bases follow it."""
        fitted = np.empty_like(self.bright)
        for group, basis in zip(self.groups, self.bases, strict=True):
            fitted[group] = basis @ (basis.T @ self.bright[group])
        return fitted

    @cached_property
    def freedoms(self) -> np.ndarray:
        """For each volume, the share of the noise's variance that `smooth` leaves out."""
        shares = np.empty(len(self.values))
        for group, basis in zip(self.groups, self.bases, strict=True):
            shares[group] = 1 - basis.shape[1] / len(group)
        return shares

    @cached_property
    def sigma(self) -> float | None:
        """The noise's typical standard deviation in the object, or None if too few volumes are alike to tell.

        Anisotropy and motion only add to a group's scatter, so the least is taken.
        """
        scatters = []
        for group, basis in zip(self.groups, self.bases, strict=True):
            if (freedom := len(group) - basis.shape[1]) >= _LEAST_FREEDOM and self.bright.size:
                squares = np.square(self.bright[group] - self.smooth[group]).sum(axis=0)
                median_chi_square = freedom * (1 - 2 / (9 * freedom)) ** 3
                scatters.append(math.sqrt(np.median(squares) / median_chi_square))
        return min(scatters, default=None)

    @property
    def relative_sigma(self) -> float | None:
        """`sigma` over the typical unweighted signal."""
        return None if self.sigma is None else self.sigma / float(np.median(self.unweighted[self.is_bright]))

    def _basis(self, group: np.ndarray) -> np.ndarray:
        columns = [np.ones(len(group))]
        if self.gradients is not None:
            bvals = self.gradients.bvals[group]
            if np.ptp(bvals) > _SAME_B:
                columns.append((bvals - bvals.mean()) / np.ptp(bvals))
            order = next((order for least, order in _ORDERS.items() if len(group) >= least), 0)
            if order and bvals.min() > HIGHEST_REFERENCE_B:
                powers = list(itertools.combinations_with_replacement(range(3), order))
                columns += list(self.gradients.bvecs[group][:, powers].prod(axis=2).T)
        vectors, sizes, _ = np.linalg.svd(np.column_stack(columns), full_matrices=False)
        return vectors[:, sizes > 1e-6 * sizes[0]]
