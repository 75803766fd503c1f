"""A scan's voxels as deconvolution sees them: in shells, with gradients in scanner axes, and in batches."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from napari_medgpu.compute import Array, Backend, Progress, is_cupy, spans
from napari_medgpu.core.gradients import HIGHEST_REFERENCE_B, Gradients
from napari_medgpu.dmri.scan.shells import listed, shells_of
from napari_medgpu.errors import MedGPUError

_LEAST_DIRECTIONS = 12
_SAME_AXIS = np.cos(np.radians(3))
_WIDEST_SHELL = 1.25  # its highest b-value over its lowest
_CPU_VOXELS = 1024  # in a task; fewer leave more lanes idle at its end, and pass the GIL more often
_VOXELS_PER_MULTIPROCESSOR = 2048  # keeps a launch well under a second on any card


@dataclass(frozen=True, eq=False)
class Shells:
    members: list[np.ndarray]
    """The measurements of each shell, lowest first. The references make one."""
    bvals: np.ndarray
    """Of each shell."""
    vectors: np.ndarray
    """Of each measurement, in scanner axes."""
    main: int
    """The highest shell that has directions enough for an FOD."""

    @classmethod
    def of(cls, gradients: Gradients, to_scanner: np.ndarray, scan: str) -> "Shells":
        members = shells_of(gradients.bvals)
        bvals = np.array([np.median(gradients.bvals[own]) for own in members])
        vectors = gradients.bvecs @ to_scanner.T
        vectors[~vectors.any(axis=1)] = 0, 0, 1  # references, whose direction has no effect
        vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
        weighted = np.flatnonzero(bvals > HIGHEST_REFERENCE_B)
        counts = [_distinct_axes(vectors[members[shell]]) for shell in weighted]
        if any(np.ptp(np.log(gradients.bvals[members[shell]])) > np.log(_WIDEST_SHELL) for shell in weighted):
            raise MedGPUError(
                f"The b-values of {scan} do not lie on shells, which deconvolution needs. Choose a narrow range of "
                "them with shells (--shells), or fit ball-sticks."
            )
        if max(counts) < _LEAST_DIRECTIONS:
            raise MedGPUError(
                f"Deconvolution needs a shell of at least {_LEAST_DIRECTIONS} directions, and the fullest of {scan} "
                f"(b = {listed(gradients.bvals)}) has {max(counts)}. Fit the tensor, and track that."
            )
        is_full = np.array(counts) >= max(_LEAST_DIRECTIONS, max(counts) / 2)
        return cls(members, bvals, vectors, int(weighted[is_full][-1]))

    @property
    def of_measurements(self) -> np.ndarray:
        """The shell of each measurement."""
        shells = np.empty(len(self.vectors), int)
        for shell, own in enumerate(self.members):
            shells[own] = shell
        return shells


def _distinct_axes(vectors: np.ndarray) -> int:
    is_repeat = np.tril(np.abs(vectors @ vectors.T) > _SAME_AXIS, -1).any(axis=1)
    return int(np.count_nonzero(~is_repeat))


def per_voxel(
    backend: Backend, job: Callable[[Array], Array], signals: Array, rows: int, bytes_per_voxel: int, progress: Progress
) -> np.ndarray:
    """Collect `job`, which takes (measurements, voxels) on the device to (rows, voxels), over all the signals."""
    measurements, voxels = signals.shape
    each = backend.workers * (bytes_per_voxel + 16 * (measurements + rows))
    most = _VOXELS_PER_MULTIPROCESSOR * backend.multiprocessors if backend.is_gpu else _CPU_VOXELS
    size = backend.how_many_fit(each, reserved=signals.nbytes * is_cupy(signals), most=most)
    out = np.empty((rows, voxels), np.float32)

    def run(part: slice) -> None:
        with np.errstate(all="ignore"):  # voxels that cannot be fitted may hold anything
            found = backend.xp.ascontiguousarray(job(backend.upload(signals[:, part])))
        backend.synchronise()
        backend.copy(found, out[:, part])

    backend.each(run, spans(voxels, size), lambda part: progress.advance(part.stop - part.start))
    return out
