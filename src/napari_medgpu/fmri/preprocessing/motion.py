"""Rigid motion correction from local phase (Eklund, Andersson and Knutsson 2010, doi 10.1109/ICASSP.2010.5495134)."""

import numpy as np

from napari_medgpu.compute import Array, Backend, array_module
from napari_medgpu.errors import MedGPUError
from napari_medgpu.filters.affine import sample, spline_matrix
from napari_medgpu.filters.separable import along_axes
from napari_medgpu.fmri.preprocessing.phase import Scale
from napari_medgpu.fmri.preprocessing.rigid import index_to_mm, small_movements

FEWEST_SLICES = 5
"""With fewer, only movement within their plane is found."""

_COARSEST = 16  # voxels along the longest axis; a smaller image leaves the filters too little to see
_SHORTEST_COARSE = 12  # no axis is made shorter than this
_MOST_ITERATIONS = 12
# In voxels of the scale: a volume is done after a step this small, and no step is longer.
_COARSE_TOLERANCE, _FINE_TOLERANCE, _LONGEST_STEP = 0.05, 0.005, 1.5
_LEAST_AGREEMENT = 0.85
_SAMPLE, _BRIGHTEST = 4096, 8  # a spike is more than twice the 8th brightest of so many voxels


class MotionCorrector:
    """Made once from a reference; then aligns any number of volumes with it, in batches or one at a time.

    `reference` is a finite (z, y, x) NumPy array, and `affine` its `Volume`'s. Volumes are finite (n, z, y, x) float32
    arrays on the device. Each is treated alone, so batches do not matter, and threads may share a corrector.
    """

    def __init__(
        self, backend: Backend, reference: np.ndarray, affine: np.ndarray, name: str = "The reference"
    ) -> None:
        check_alignable(reference.shape, name)
        sampled = np.random.default_rng(0).integers(0, reference.size, _SAMPLE)
        self._sampled = backend.upload(sampled)
        reference = _without_spikes(np.asarray(reference, np.float32)[None], sampled)[0]
        if reference.min() == reference.max():
            raise MedGPUError(f"{name} is blank, so nothing can be aligned with it. Choose another reference.")
        self._backend, self._shape = backend, reference.shape
        axes_mm, flat = affine[:3, 2::-1], np.array(self._shape) < FEWEST_SLICES
        self.in_plane = bool(flat.any())
        self._to_mm = index_to_mm(axes_mm, self._shape)
        extent_mm = np.linalg.norm(axes_mm, axis=0) * self._shape
        self._radius_mm = extent_mm.max() / 3
        # The movements that are looked for, each scaled to shift the head's surface by about 1 mm.
        self._freedom = _freedom(axes_mm, flat) / np.repeat([1, self._radius_mm], 3)[:, None]
        self._scales = [Scale(backend, reference, axes_mm, shape, flat) for shape in _pyramid(self._shape, extent_mm)]
        self._to_splines = [backend.upload(spline_matrix(length)) for length in self._shape]
        self._ones = backend.xp.ones((1, *self._shape), np.float32)
        self.nbytes = sum(scale.nbytes for scale in self._scales) + self._ones.nbytes
        self.bytes_per_volume = 2 * reference.nbytes + max(scale.bytes_per_volume for scale in self._scales)

    def estimate(self, volumes: Array) -> tuple[np.ndarray, np.ndarray]:
        """The (n, 4, 4) poses (see `rigid`), and whether to trust each: it settled, and the phases then agreed."""
        poses = np.tile(np.eye(4), (len(volumes), 1, 1))
        agreement, last_step = np.zeros((2, len(volumes)))
        volumes = _without_spikes(volumes, self._sampled)
        for scale in self._scales:
            splines, moving = scale.splines(volumes), np.arange(len(volumes))
            tolerance = _FINE_TOLERANCE if scale is self._scales[-1] else _COARSE_TOLERANCE
            for _ in range(_MOST_ITERATIONS):
                normal, right, agreement[moving] = scale.equations(splines, moving, poses[moving])
                steps = self._solve(normal, right)
                last_step[moving] = length = np.linalg.norm(steps, axis=1) / scale.voxel_mm
                steps /= np.maximum(length / _LONGEST_STEP, 1)[:, None]
                poses[moving] = poses[moving] @ small_movements(steps @ self._freedom.T)
                moving = moving[length > tolerance]
                if not len(moving):
                    break
            del splines
        return poses, (agreement >= _LEAST_AGREEMENT) & (last_step <= _COARSE_TOLERANCE)

    def _solve(self, normal: np.ndarray, right: np.ndarray) -> np.ndarray:
        """Slightly damped, so that what the image says nothing about, such as the turning of a ball, stays still."""
        normal = self._freedom.T @ normal @ self._freedom
        damping = 1e-4 * np.trace(normal, axis1=1, axis2=2) + 1e-100
        normal += damping[:, None, None] * np.eye(normal.shape[1])
        return np.linalg.solve(normal, (right @ self._freedom)[..., None])[..., 0]

    def undo(self, volumes: Array, poses: np.ndarray) -> Array:
        """The volumes with the head where it is in the reference. What was out of view gets the value at the edge."""
        splines = along_axes(volumes, self._to_splines)
        return sample(self._backend, splines, self._in_voxels(poses), self._shape, order=3, reach=np.inf)

    def always_in_view(self, poses: np.ndarray) -> np.ndarray:
        """The voxels of the reference that lie within the image at all of these poses."""
        first = np.zeros(len(poses), int)
        seen = sample(self._backend, self._ones, self._in_voxels(poses), self._shape, order=0, sources=first)
        return self._backend.download(seen.all(axis=0))

    def _in_voxels(self, poses: np.ndarray) -> np.ndarray:
        return np.linalg.inv(self._to_mm) @ poses @ self._to_mm


def check_alignable(shape: tuple[int, ...], name: str) -> None:
    if sorted(shape)[1] < _COARSEST:
        raise MedGPUError(
            f"{name} has {'x'.join(map(str, shape[::-1]))} voxels, but motion correction needs {_COARSEST} or "
            "more along two axes. Leave that step out."
        )


def _without_spikes(volumes: Array, sampled: Array) -> Array:
    """Certainty grows with contrast, so one wild voxel would outweigh the whole head."""
    xp = array_module(volumes)
    bright = xp.sort(abs(volumes.reshape(len(volumes), -1).take(sampled, axis=1)))[:, -_BRIGHTEST]
    limit = xp.where(bright > 0, 2 * bright, np.float32(np.inf)).reshape(-1, 1, 1, 1)
    return xp.clip(volumes, -limit, limit)


def _freedom(axes_mm: np.ndarray, flat: np.ndarray) -> np.ndarray:
    """As columns: all six movements, or two shifts within the slices and the turn about their normal."""
    if not flat.any():
        return np.eye(6)
    directions = np.linalg.qr(axes_mm[:, ~flat], mode="complete")[0]
    freedom = np.zeros((6, 3))
    freedom[:3, :2], freedom[3:, 2] = directions[:, :2], directions[:, 2]
    return freedom


def _pyramid(shape: tuple[int, ...], extent_mm: np.ndarray) -> list[tuple[int, ...]]:
    """Grids from coarse to fine. Each has voxels half the size of the last one's, as far as its axes allow."""
    shapes, voxel_mm = [shape], (extent_mm / shape)[np.argmax(shape)]
    while max(shapes[0]) >= 1.5 * _COARSEST:
        voxel_mm *= 2
        lengths = np.minimum(np.maximum(np.rint(extent_mm / voxel_mm), _SHORTEST_COARSE), shape)
        if (coarser := tuple(lengths.astype(int).tolist())) != shapes[0]:
            shapes.insert(0, coarser)
    return shapes
