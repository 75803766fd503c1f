"""Rigid motion correction from local phase (Eklund, Andersson and Knutsson 2010, doi 10.1109/ICASSP.2010.5495134)."""

from collections.abc import Sequence

import numpy as np

from napari_medgpu.compute import Array, Backend, array_module
from napari_medgpu.errors import MedGPUError
from napari_medgpu.filters.affine import sample, spline_matrix
from napari_medgpu.filters.separable import Separable
from napari_medgpu.register.rigid.phase import Scale
from napari_medgpu.register.rigid.poses import index_to_mm
from napari_medgpu.register.rigid.search_cpu import CpuSearch
from napari_medgpu.register.rigid.search_cuda import CudaSearch

FEWEST_SLICES = 5
"""With fewer, only movement within their plane is found."""

_COARSEST = 16  # voxels along the longest axis; a smaller image leaves the filters too little to see
_SHORTEST_COARSE = 12  # no axis is made shorter than this
_COARSE_TOLERANCE, _FINE_TOLERANCE = 0.05, 0.005  # in voxels of the scale
_LEAST_AGREEMENT = (
    0.85  # it is 1 where all phases equal the reference's, 0.5 where they are unrelated, and 0 for a blank
)
_HARD_EDGE = 0.2  # of the brightness within
_STRAY_ZEROS = 0.02  # of the edge's voxels
_SAMPLE, _BRIGHTEST = 4096, 8  # a spike is more than twice the 8th brightest of so many voxels


class MotionCorrector:
    """Made once from a reference; then aligns any number of volumes with it, in batches or one at a time.

    `reference` is a finite (z, y, x) NumPy array, and `affine` its `Volume`'s. Volumes are finite (n, z, y, x) float32
    arrays on the device. Each is treated alone, so batches do not matter, and threads may share a corrector.
    `cleared` marks the voxels that a mask has set to 0 in every volume.
    """

    def __init__(
        self,
        backend: Backend,
        reference: np.ndarray,
        affine: np.ndarray,
        name: str = "The reference",
        cleared: np.ndarray | None = None,
    ) -> None:
        check_alignable(reference.shape, name)
        self._sampled = np.random.default_rng(0).integers(0, reference.size, _SAMPLE)
        volumes = np.asarray(reference, np.float32)[None]
        reference = _clipped(volumes, self.spike_limits(volumes))[0]
        if reference.min() == reference.max():
            raise MedGPUError(f"{name} is blank, so nothing can be aligned with it. Choose another reference.")
        self._backend = backend
        self._shape = reference.shape
        axes_mm = affine[:3, 2::-1]
        flat = np.array(self._shape) < FEWEST_SLICES
        self.in_plane = bool(flat.any())
        self._to_mm = index_to_mm(axes_mm, self._shape)
        extent_mm = np.linalg.norm(axes_mm, axis=0) * self._shape
        # The movements that are looked for, each scaled to shift the head's surface by about 1 mm.
        freedom = _freedom(axes_mm, flat) / np.repeat([1, extent_mm.max() / 3], 3)[:, None]
        shapes = _pyramid(self._shape, extent_mm)
        tolerances = [_COARSE_TOLERANCE] * (len(shapes) - 1) + [_FINE_TOLERANCE]
        scales = [
            Scale(backend, reference, axes_mm, shape, flat, freedom, tolerance, cleared)
            for shape, tolerance in zip(shapes, tolerances, strict=True)
        ]
        self._search = CudaSearch(backend, scales) if backend.is_gpu else CpuSearch(backend, scales)
        self._to_splines = Separable(backend, [spline_matrix(length) for length in self._shape])
        self._ones = backend.xp.ones((1, *self._shape), np.float32)
        self.nbytes = sum(scale.nbytes for scale in scales) + self._search.nbytes + self._ones.nbytes
        self.bytes_per_volume = 2 * reference.nbytes + max(scale.bytes_per_volume for scale in scales)

    def estimate(self, volumes: Array) -> tuple[np.ndarray, np.ndarray]:
        """The (n, 4, 4) poses (see `rigid`), and whether to trust each: it settled, and the phases then agreed."""
        return self.poses_and_validity(self._search(_clipped(volumes, self.spike_limits(volumes))))

    def spike_limits(self, volumes: Array) -> Array:
        """Certainty grows with contrast, so one wild voxel would outweigh the whole head. NumPy arrays will do too."""
        xp = array_module(volumes)
        samples = volumes.reshape(len(volumes), -1).take(xp.asarray(self._sampled), axis=1)
        bright = xp.sort(abs(samples))[:, -_BRIGHTEST]
        return xp.where(bright > 0, 2 * bright, np.float32(np.inf)).reshape(-1, 1, 1, 1)

    def align(self, volumes: Array, limits: Array) -> tuple[Array, Array]:
        """`estimate` and `undo` in one, with no transfer. Takes `spike_limits`; also gives the raw estimates."""
        if isinstance(self._search, CudaSearch):
            found = self._search(_clipped(volumes, limits), watch=False)
            return self._search.undo(self._to_splines(volumes), found), found
        found = self._search(_clipped(volumes, limits))
        return self.undo(volumes, self.poses_and_validity(found)[0]), found

    def poses_and_validity(self, found: Array) -> tuple[np.ndarray, np.ndarray]:
        """What a search has found, as `estimate` returns it."""
        rows = self._backend.download(found)
        return rows[:, :16].reshape(-1, 4, 4), (rows[:, 16] >= _LEAST_AGREEMENT) & (rows[:, 17] <= _COARSE_TOLERANCE)

    def undo(self, volumes: Array, poses: np.ndarray) -> Array:
        """The volumes with the head where it is in the reference. What was out of view gets the value at the edge."""
        splines = self._to_splines(volumes)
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


def cleared_by_mask(volumes: Sequence[np.ndarray]) -> np.ndarray | None:
    """The background that a mask has cleared in all these volumes of a run, if its edge cuts through bright voxels.

    Such an edge does not move with the head, and would draw the estimate towards zero.
    """
    cleared = volumes[0] == 0
    if not cleared.any() or cleared.all():
        return None
    framed = np.pad(cleared, 1)
    beside = [np.roll(framed, step, axis) for axis in range(cleared.ndim) for step in (-1, 1)]
    edge = np.any(beside, axis=0)[(slice(1, -1),) * cleared.ndim] & ~cleared  # SciPy would take longer to import
    brightness = np.abs(volumes[0])
    is_hard = np.median(brightness[edge]) > _HARD_EDGE * np.median(brightness[~cleared])
    is_air = np.median(brightness[~cleared]) < _HARD_EDGE * np.percentile(brightness[~cleared], 90)
    moved = max(np.count_nonzero((volume == 0) != cleared) for volume in volumes)
    return cleared if is_hard and not is_air and moved <= _STRAY_ZEROS * np.count_nonzero(edge) else None


def _clipped(volumes: Array, limits: Array) -> Array:
    return array_module(volumes).clip(volumes, -limits, limits)


def _freedom(axes_mm: np.ndarray, flat: np.ndarray) -> np.ndarray:
    """As columns: all six movements, or two shifts within the slices and the turn about their normal, and zeros."""
    if not flat.any():
        return np.eye(6)
    directions = np.linalg.qr(axes_mm[:, ~flat], mode="complete")[0]
    freedom = np.zeros((6, 6))
    freedom[:3, :2] = directions[:, :2]
    freedom[3:, 2] = directions[:, 2]
    return freedom


def _pyramid(shape: tuple[int, ...], extent_mm: np.ndarray) -> list[tuple[int, ...]]:
    """Grids from coarse to fine. Each has voxels half the size of the last one's, as far as its axes allow."""
    shapes = [shape]
    voxel_mm = (extent_mm / shape)[np.argmax(shape)]
    while max(shapes[0]) >= 1.5 * _COARSEST:
        voxel_mm *= 2
        lengths = np.minimum(np.maximum(np.rint(extent_mm / voxel_mm), _SHORTEST_COARSE), shape)
        if (coarser := tuple(lengths.astype(int).tolist())) != shapes[0]:
            shapes.insert(0, coarser)
    return shapes
