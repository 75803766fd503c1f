"""The field from a field map, which is aligned with the scan and checked against it by its magnitude image."""

import math

import numpy as np

from napari_medgpu.compute import Array, Backend, Progress
from napari_medgpu.core.volume import Volume
from napari_medgpu.errors import MedGPUError
from napari_medgpu.filters.affine import sample, spline_matrix
from napari_medgpu.filters.separable import along_axes
from napari_medgpu.register.distortion.correction import Correction
from napari_medgpu.register.distortion.encoding import Encoding, Warn
from napari_medgpu.register.distortion.estimate import Estimate, correlation, head_in, mean_movement_mm, weighted_mean
from napari_medgpu.register.distortion.fieldmaps import FieldMap, filled
from napari_medgpu.register.distortion.grid import ColumnGrid
from napari_medgpu.register.distortion.scans import typical_frame
from napari_medgpu.register.linear.fit import find_linear

STEPS = 2
"""By which `estimate` advances the progress."""

_BYTES_PER_VOXEL = 80
_LEAST_COVERED = 0.5
_WELL_COVERED = 0.9
_MOST_FOLDED = 0.05  # of the head
_CLEARLY_BETTER = 0.03  # in correlation
_FAILED_BELOW = 0.15


class FromFieldMap:
    """Puts a field map on the grid of a scan."""

    def __init__(self, scan: Volume, encoding: Encoding, fieldmap: FieldMap, *, align: bool, warn: Warn) -> None:
        if not (scan.placed and fieldmap.volume.placed):
            fieldmap = _placed_as(scan, fieldmap)
        self._scan = scan
        self._encoding = encoding
        self._fieldmap = fieldmap
        self._align = align
        self._warn = warn
        self._grid = ColumnGrid.of(scan.grid_shape, scan.affine, encoding.axis)
        self._map_grid = ColumnGrid.of(fieldmap.volume.shape, fieldmap.volume.affine)

    def estimate(self, backend: Backend, progress: Progress) -> Estimate:
        backend.how_many_fit(_BYTES_PER_VOXEL * max(math.prod(self._grid.shape), math.prod(self._map_grid.shape)))
        image = typical_frame(backend, self._scan, self._encoding.axis)[None]
        field = filled(backend, self._fieldmap) * self._encoding.voxels_per_hz
        head = head_in(backend, image[0], self._grid)
        self._check_coverage(weighted_mean(self._covered(backend, np.eye(4)), head))
        shifts = self._on_scan(backend, field, np.eye(4))
        self._check_folding(backend, shifts, head)
        progress.advance()
        summary: dict[str, float] = {}
        if (magnitude := self._fieldmap.magnitude) is not None:
            movement = np.eye(4)
            if self._align:
                movement = self._movement(backend, magnitude, Correction(backend, shifts)(image)[0], head)
                shifts = self._on_scan(backend, field, movement)
            reference = self._on_scan(backend, backend.upload(magnitude.data), movement)
            region = self._covered(backend, movement) * head_in(backend, reference, self._grid)
            before = correlation(image[0], reference, region)
            after = correlation(Correction(backend, shifts)(image)[0], reference, region)
            opposite = correlation(Correction(backend, -shifts)(image)[0], reference, region)
            self._judge(magnitude.name, before, after, opposite)
            summary = {"correlation_before": before, "correlation": after}
            summary["movement_mm"] = mean_movement_mm(backend, movement, head, self._grid)
        progress.advance()
        return Estimate(shifts, head, summary)

    def _on_scan(self, backend: Backend, values: Array, movement: np.ndarray) -> Array:
        """Values of the field map's grid on the scan's. Beyond its faces they stay as at the faces."""
        splines = along_axes(values[None], [backend.upload(spline_matrix(length)) for length in values.shape])
        matrix = self._grid.reading(self._map_grid, movement)
        return sample(backend, splines, matrix, self._grid.shape, order=3, reach=np.inf)[0]

    def _covered(self, backend: Backend, movement: np.ndarray) -> Array:
        ones = backend.xp.ones((1, *self._map_grid.shape), np.float32)
        return sample(backend, ones, self._grid.reading(self._map_grid, movement), self._grid.shape, order=0)[0]

    def _movement(self, backend: Backend, magnitude: Volume, corrected: Array, head: Array) -> np.ndarray:
        """The rigid movement from the corrected scan to the magnitude image, or none unless it clearly helps.

        A magnitude image has little contrast, so a fit can be millimetres off where the headers are right.
        """
        values = np.ascontiguousarray(np.moveaxis(backend.download(corrected), 0, self._encoding.axis))
        fixed = self._scan.map_of(values, self._scan.name)
        try:
            movement = find_linear(backend, magnitude, fixed, model="rigid", start=np.eye(4), search=False).matrix
        except MedGPUError:
            self._warn(f"{magnitude.name} cannot be aligned with {fixed.name}, so the headers place the field map.")
            return np.eye(4)
        region = head * self._covered(backend, np.eye(4)) * self._covered(backend, movement)
        reference = backend.upload(magnitude.data)
        unmoved = correlation(corrected, self._on_scan(backend, reference, np.eye(4)), region)
        moved = correlation(corrected, self._on_scan(backend, reference, movement), region)
        return movement if moved > unmoved + _CLEARLY_BETTER else np.eye(4)

    def _judge(self, magnitude: str, before: float, after: float, opposite: float) -> None:
        """Go by the scan's correlations with the magnitude: as it is, corrected, and with the opposite sign."""
        pair = f"{self._scan.name} correlates with {magnitude} at {after:.2f} once corrected"
        if opposite > after + _CLEARLY_BETTER:
            problem = f"{pair}, but at {opposite:.2f} with the opposite sign. Check phase_direction and the map's sign."
        elif after < _FAILED_BELOW:
            problem = f"{pair}. Check that they are of one head and one session."
        else:
            if after < before - _CLEARLY_BETTER / 2:
                self._warn(f"{pair}, and at {before:.2f} before. Check the phase direction and the readout time.")
            return
        if self._align:
            raise MedGPUError(f"The correction failed: {problem} To apply it as it is, turn align_fieldmap off.")
        self._warn(problem)

    def _check_coverage(self, share: float) -> None:
        problem = f"The field map {self._fieldmap.volume.name} covers {share:.0%} of the head in {self._scan.name}."
        if share < _LEAST_COVERED:
            raise MedGPUError(f"{problem} Give one of the same session and the same slices.")
        if share < _WELL_COVERED:
            self._warn(f"{problem} Elsewhere the field is taken from its nearest edge.")

    def _check_folding(self, backend: Backend, shifts: Array, head: Array) -> None:
        folded = weighted_mean((backend.xp.gradient(shifts, axis=0) <= -1).astype(np.float32), head)
        if folded > _MOST_FOLDED:
            raise MedGPUError(
                f"The field map {self._fieldmap.volume.name} would fold {folded:.0%} of the head in {self._scan.name}. "
                "Check fieldmap_unit and the readout time, and give a magnitude image, by which noise is left out."
            )


def _placed_as(scan: Volume, fieldmap: FieldMap) -> FieldMap:
    """Without a place in the scanner, a field map must have the scan's voxels."""
    volume = fieldmap.volume.with_data(fieldmap.volume.data_on_grid_of(scan), affine=scan.affine)
    magnitude = fieldmap.magnitude
    if magnitude is not None:
        magnitude = magnitude.with_data(magnitude.data, affine=scan.affine)
    return fieldmap._replace(volume=volume, magnitude=magnitude)
