"""Where each volume shows each point of the head, and resampling between the two.

A point p of the head, as it lay in the reference volume, moves to y = pose p. The scan shows it displaced along the
phase-encoding axis: by the volume's eddy field at y, and by the susceptibility field at p, which moves with the head.
Points are in mm along the scanner's axes, from the middle of the image.
"""

import copy
from typing import NamedTuple

import numpy as np

from napari_medgpu.compute import Array, Backend
from napari_medgpu.core.volume import Volume
from napari_medgpu.filters import affine, quadratic
from napari_medgpu.filters.head_size import head_scale
from napari_medgpu.filters.separable import along_axes
from napari_medgpu.register.rigid.poses import index_to_mm

EDDY_TERMS = ("x", "y", "z", "xx", "yy", "zz", "xy", "xz", "yz")
"""The field's constant cannot be told from a movement, and is part of the pose."""
BYTES_PER_VALUE = 24
"""The most that resampling takes."""

_LOST_HALFWAY = 0.244  # of white noise's variance, by a cubic spline halfway between two voxels
_UNIT_MM = 100.0  # of the field's coordinates, for a human head


class Distortion(NamedTuple):
    """A susceptibility field. Each is (2, z, y, x) on the device: shifts in voxels, and the stretch that they make."""

    undoing: Array
    doing: Array


class Warps:
    """The poses and the eddy fields of a scan's volumes. They begin at rest."""

    def __init__(self, backend: Backend, scan: Volume, axis: int, distortion: Distortion | None) -> None:
        self._backend = backend
        self._distortion = distortion
        self._to_splines = [backend.upload(affine.spline_matrix(length)) for length in scan.grid_shape]
        self.shape = scan.grid_shape
        self.to_mm = index_to_mm(scan.affine[:3, 2::-1], self.shape)
        self.unit_mm = _UNIT_MM * head_scale(scan)
        self.axis = axis
        """The phase-encoding axis, of (z, y, x)."""
        self.poses = np.tile(np.eye(4), (scan.n_frames, 1, 1))
        self.eddy = np.zeros((scan.n_frames, len(EDDY_TERMS)))
        """In mm, towards higher indices."""

    @property
    def step_mm(self) -> float:
        return float(np.linalg.norm(self.to_mm[:3, self.axis]))

    @property
    def direction(self) -> np.ndarray:
        """The phase-encoding axis as a unit vector."""
        return np.asarray(self.to_mm[:3, self.axis] / self.step_mm)

    def terms(self, points: np.ndarray) -> np.ndarray:
        """The `EDDY_TERMS` at (3, ...) points, as (terms, ...)."""
        return np.array(quadratic.monomials(points / self.unit_mm)[1:])

    def slopes(self, points: np.ndarray) -> np.ndarray:
        """Their derivatives along the phase-encoding axis."""
        x, y, z = points / self.unit_mm
        a, b, c = (self.direction / self.unit_mm).tolist()
        linear = [np.full_like(x, slope) for slope in (a, b, c)]
        return np.array([*linear, 2 * a * x, 2 * b * y, 2 * c * z, a * y + b * x, a * z + c * x, b * z + c * y])

    def corrected(self, acquired: Array, part: slice, *, reach: float, where: Array | None = None) -> Array:
        """The volumes `part`, as the reference would show them undistorted. NaN marks what they did not see."""
        jobs = self._correcting(part)
        field = None if self._distortion is None else self._distortion.undoing
        return quadratic.sample(self._backend, self._splines(acquired), jobs, field=field, where=where, reach=reach)

    def as_acquired(self, corrected: Array, part: slice, *, reach: float) -> Array:
        """The reverse."""
        backend = self._backend
        if self._distortion is not None:
            at_rest = np.tile(np.eye(4), (len(corrected), 1, 1))
            jobs = quadratic.jobs_of(self.shape, at_rest, np.eye(3)[self.axis], lambda _: 0, lambda _: 1)
            corrected = quadratic.sample(backend, self._splines(corrected), jobs, field=self._distortion.doing)
        return quadratic.sample(backend, self._splines(corrected), self._distorting(part), reach=reach)

    def mask_as_acquired(self, mask: Array, part: slice) -> Array:
        """Where the movement alone takes a float32 mask of the reference, in each of the volumes `part`."""
        matrices = np.linalg.inv(self.poses[part] @ self.to_mm) @ self.to_mm
        sources = np.zeros(len(matrices), int)
        return affine.sample(self._backend, mask[None], matrices, self.shape, order=0, sources=sources) > 0

    def without_distortion(self) -> "Warps":
        other = copy.copy(self)
        other._distortion = None
        return other

    def variance_left(self, indices: np.ndarray) -> float:
        """The mean share of white noise's variance that resampling leaves at (3, n) indices, without any distortion."""
        points = _moved(self.poses @ self.to_mm, indices)
        points += np.multiply.outer(self.direction, self._field(slice(None), self.terms(points)))
        places = np.tensordot(np.linalg.inv(self.to_mm[:3, :3]), points - self.to_mm[:3, 3, None, None], 1)
        return float(np.prod(1 - _LOST_HALFWAY * np.sin(np.pi * places) ** 2, axis=0).mean())

    def _splines(self, volumes: Array) -> Array:
        return along_axes(volumes, self._to_splines)

    def _correcting(self, part: slice) -> np.ndarray:
        moving = self.poses[part] @ self.to_mm
        return quadratic.jobs_of(
            self.shape,
            np.linalg.solve(self.to_mm, moving),
            np.eye(3)[self.axis],
            lambda indices: self._field(part, self.terms(_moved(moving, indices))) / self.step_mm,
            lambda indices: 1 + self._field(part, self.slopes(_moved(moving, indices))),
        )

    def _distorting(self, part: slice) -> np.ndarray:
        back = np.linalg.inv(self.poses[part] @ self.to_mm) @ self.to_mm

        def sources(indices: np.ndarray) -> np.ndarray:
            shown = _moved(np.broadcast_to(self.to_mm, back.shape), indices)
            points = shown
            for _ in range(2):
                points = shown - np.multiply.outer(self.direction, self._field(part, self.terms(points)))
            return points

        return quadratic.jobs_of(
            self.shape,
            back,
            back[:, :3, self.axis],
            lambda indices: -self._field(part, self.terms(sources(indices))) / self.step_mm,
            lambda indices: 1 / (1 + self._field(part, self.slopes(sources(indices)))),
        )

    def _field(self, part: slice, terms: np.ndarray) -> np.ndarray:
        """Each volume's own, from (terms, volumes, points)."""
        return np.asarray(np.einsum("nt,tnp->np", self.eddy[part], terms))


def _moved(matrices: np.ndarray, points: np.ndarray) -> np.ndarray:
    """(3, m) points under each of n matrices, as (3, n, m)."""
    return np.moveaxis(matrices[:, :3, :3] @ points + matrices[:, :3, 3:], 1, 0)
