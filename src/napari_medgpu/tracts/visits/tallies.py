"""Densities and connectomes, summed over batches of lines on their device. Both are exact in any order."""

import itertools
import math
import threading
from dataclasses import dataclass

import numpy as np

from napari_medgpu.compute import Backend, to_host
from napari_medgpu.core.grid import Grid
from napari_medgpu.core.storage_order import in_ras_order
from napari_medgpu.core.volume import Volume
from napari_medgpu.errors import MedGPUError
from napari_medgpu.tracts.frames import frame_of
from napari_medgpu.tracts.visits.lines import Lines

_MOST_NODES = 2500
_UNITS_PER_MM = 1024  # lengths are summed as whole numbers


@dataclass(eq=False)
class _Counts:
    """What one thread of the CPU counts into."""

    density: np.ndarray
    visitors: np.ndarray
    lines: int = 0


class Density:
    """How many lines pass through each voxel of a grid."""

    needs_lengths = False

    def __init__(self, backend: Backend, grid: Grid) -> None:
        self._backend = backend
        self._grid = grid
        self._frame = backend.upload(frame_of(grid.affine, grid.shape_3d))
        self._voxels = math.prod(grid.shape)
        self._total = backend.xp.zeros(self._voxels, np.int32)
        self._idle: list[_Counts] = []

    def add(self, lines: Lines) -> None:
        if not self._backend.is_gpu:
            self._add_on_cpu(lines)
            return
        xp = self._backend.xp
        visits = self._backend.empty(len(lines), np.int64)
        lines.launch("count_visits", self._frame, visits)
        so_far = xp.cumsum(visits)
        tables = xp.zeros(2 * int(so_far[-1]) + 1, np.int32)
        lines.launch("add_density", self._frame, visits, so_far, tables, self._total)

    def _add_on_cpu(self, lines: Lines) -> None:
        from napari_medgpu.tracts.visits.visits_cpu import walk

        try:
            own = self._idle.pop()
        except IndexError:
            own = _Counts(np.zeros(self._voxels, np.int32), np.zeros(self._voxels, np.int32))
        no_region = np.empty(0, np.uint8)
        walk(*lines.arrays, self._frame, no_region, np.empty(0, bool), own.density, own.visitors, own.lines + 1)
        own.lines += len(lines)
        self._idle.append(own)

    def counts(self) -> np.ndarray:
        total = sum((own.density for own in self._idle), self._backend.download(self._total))
        return np.asarray(total).reshape(self._grid.shape)


class Connectome:
    """How many lines join each two labels, and their lengths."""

    needs_lengths = True

    def __init__(self, backend: Backend, atlas: Volume, radius_mm: float) -> None:
        if atlas.ndim > 3:
            raise MedGPUError(f"{atlas.name} has {atlas.n_frames} frames. Give 3D labels for a connectome.")
        self._backend = backend
        values, affine = in_ras_order(to_host(atlas.data).reshape(Grid.of(atlas).shape_3d), atlas.affine)
        is_labelled = values != 0
        found, which = np.unique(values[is_labelled], return_inverse=True)
        if not 2 <= len(found) <= _MOST_NODES:
            raise MedGPUError(f"A connectome needs 2 to {_MOST_NODES:,} regions, and {atlas.name} has {len(found):,}.")
        self.labels = found.astype(np.int64)
        nodes = np.zeros(values.shape, np.int32)
        nodes[is_labelled] = which + 1
        offsets = _offsets_within(radius_mm, affine)
        self._arguments = (
            backend.upload(frame_of(affine, nodes.shape)),
            backend.upload(nodes.ravel()),
            backend.upload(offsets, np.int32),
            len(offsets),
            backend.upload(affine[:3, :3], np.float32),
            np.float32(radius_mm),
        )
        self._side = len(found) + 1
        self._sums = np.zeros((2, self._side**2), np.int64)
        self._lock = threading.Lock()

    def add(self, lines: Lines) -> None:
        backend = self._backend
        ends = backend.empty((2, len(lines)), np.int32)
        if backend.is_gpu:
            lines.launch("label_ends", *self._arguments, ends)
        else:
            from napari_medgpu.tracts.visits.visits_cpu import label_ends

            label_ends(*lines.arrays, *self._arguments, ends)
        is_line = lines.counts > 0
        pairs = backend.download((ends.min(axis=0) * self._side + ends.max(axis=0))[is_line])
        lengths = backend.download(backend.xp.rint(lines.lengths_mm[is_line] * _UNITS_PER_MM).astype(np.int64))
        with self._lock:
            np.add.at(self._sums[0], pairs, 1)
            np.add.at(self._sums[1], pairs, lengths)

    @property
    def lines(self) -> int:
        """All that were counted, with those that have an end without a label."""
        return int(self._sums[0].sum())

    def matrices(self) -> tuple[np.ndarray, np.ndarray]:
        """The counts, and the sums of the lengths in mm, as upper triangles."""
        counts, lengths = self._sums.reshape(2, self._side, self._side)[:, 1:, 1:]
        return counts, lengths / _UNITS_PER_MM


def _offsets_within(radius_mm: float, affine: np.ndarray) -> np.ndarray:
    """The steps of i, j and k to each voxel whose centre may lie so near a point, with the point's own first."""
    cell = affine[:3, :3]
    reach = np.ceil(radius_mm * np.linalg.norm(np.linalg.inv(cell), axis=1) + 0.5).astype(int)
    if np.prod(2.0 * reach + 1) > 1e6:
        raise MedGPUError(f"A search within {radius_mm:g} mm spans too many voxels of the labels. Lower the radius.")
    steps = np.mgrid[tuple(slice(-own, own + 1) for own in reach)].reshape(3, -1).T
    distances = np.linalg.norm(steps @ cell.T, axis=1)
    corner = np.linalg.norm(np.array([*itertools.product((-0.5, 0.5), repeat=3)]) @ cell.T, axis=1).max()
    order = np.argsort(distances, kind="stable")
    return np.asarray(steps[order[distances[order] <= (radius_mm + corner if radius_mm else 0)]])
