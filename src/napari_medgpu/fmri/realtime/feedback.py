"""Percent signal change in regions, against the rest that came before."""

import math

import numpy as np

from napari_medgpu.compute import Array, Backend, to_host
from napari_medgpu.core.types import Image
from napari_medgpu.core.volume import Volume
from napari_medgpu.errors import MedGPUError
from napari_medgpu.fmri.realtime.paradigm import BASELINE_SECONDS, Paradigm
from napari_medgpu.io import as_volume

MOST_REGIONS = 1000


def labels_in(region: Image | None, reference: Volume, mask: np.ndarray, warnings: list[str]) -> np.ndarray:
    """The label of each of the mask's voxels, with 0 for none."""
    if region is None:
        return np.zeros(mask.sum(), np.int64)
    given = as_volume(region, "region")
    frames = np.nan_to_num(to_host(given.data_on_grid_of(reference)), posinf=0, neginf=0).reshape(-1, *mask.shape)
    painted = frames[frames.any(axis=(1, 2, 3))]  # a new Labels layer on a 4D scan is 4D too
    if not len(painted):
        raise MedGPUError(f"The region {given.name} is empty. Paint some voxels, or leave it out.")
    labels = painted.max(axis=0).astype(np.float64)
    if ((painted != 0) & (painted != labels)).any():
        raise MedGPUError(f"The region {given.name} gives a voxel other labels in other frames. Use a 3D image.")
    names = np.unique(labels[labels != 0])
    if names[0] < 0 or (names != names.round()).any() or len(names) > MOST_REGIONS:
        raise MedGPUError(
            f"The region {given.name} must hold up to {MOST_REGIONS:,} labels, which are whole numbers above 0. "
            "Threshold it, or paint it as a Labels layer."
        )
    if len(lost := np.setdiff1d(names, labels[mask])):
        raise MedGPUError(f"Label {lost[0]:.0f} of the region {given.name} lies outside the mask. Paint it inside.")
    if outside := np.count_nonzero(labels[~mask]):
        warnings.append(f"{outside:,} voxels of the region {given.name} lie outside the mask, and were left out.")
    return np.asarray(labels[mask].astype(np.int64))


class Regions:
    """`labels` and `level`, which was taken off the values, are given for the mask's voxels."""

    def __init__(self, backend: Backend, labels: np.ndarray, level: np.ndarray, paradigm: Paradigm) -> None:
        places = np.flatnonzero(labels)
        names, self._owners, self._sizes = np.unique(labels[places], return_inverse=True, return_counts=True)
        self.names = tuple(map(str, names))
        self._backend = backend
        self._places = backend.upload(places)
        self._level = level[places].astype(np.float64)
        self._at_rest = paradigm.at_rest
        self._span = math.ceil(BASELINE_SECONDS / paradigm.timing.tr)
        self._means = np.full((len(self._at_rest), len(names)), np.nan)
        self._in_baseline = np.zeros(len(self._at_rest), bool)

    def means(self, smoothed: Array) -> np.ndarray:
        if not self.names:
            return np.empty(0)
        values = self._backend.download(smoothed.take(self._places)) + self._level
        return np.asarray(np.bincount(self._owners, values) / self._sizes)

    def percent_change(self, index: int, smoothed: Array) -> np.ndarray:
        """From the mean of the latest rest before this volume. NaN if there is none, or if that is not above 0."""
        self._means[index], self._in_baseline[index] = self.means(smoothed), self._at_rest[index]
        earlier = np.flatnonzero(self._in_baseline[:index])[-self._span :]
        baseline = self._means[earlier].sum(axis=0) / max(len(earlier), 1)
        return np.asarray(100 * (self._means[index] / np.where(baseline > 0, baseline, np.nan) - 1))
