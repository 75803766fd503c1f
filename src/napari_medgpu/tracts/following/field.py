"""A source on a device, and the launch that follows fibres in it."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from napari_medgpu.compute import Array, Backend, blocks, read_source, spans
from napari_medgpu.core import harmonics
from napari_medgpu.core.grid import Grid
from napari_medgpu.core.storage_order import in_ras_order
from napari_medgpu.tracts.following.rules import ARCS, HEADROOM_PERCENT, ROUNDNESS_PERMILLE, TRIALS, Stepping
from napari_medgpu.tracts.frames import frame_of
from napari_medgpu.tracts.places import Region
from napari_medgpu.tracts.sources import Source
from napari_medgpu.tracts.tissue import tissue_of
from napari_medgpu.tracts.visits.lines import Lines

_THREADS = 128
_LEAST_DEGREE = 8  # lower orders share its kernels
_VOXELS_AT_ONCE = 1 << 16


class Field:
    """A row of values for each voxel that has any, and an image of the rows' numbers (steps.cuh)."""

    def __init__(self, backend: Backend, source: Source) -> None:
        self.source = source
        self.device = backend.description.split()[0]
        has_values = source.has_values.reshape(Grid.of(source.image).shape_3d)
        self._support: Region | None = None
        voxels = int(np.count_nonzero(has_values))
        rows = np.zeros(has_values.shape, np.int32)
        rows[has_values] = np.arange(1, voxels + 1)
        rows, affine = in_ras_order(rows, source.image.affine)
        self.degree = _LEAST_DEGREE
        if source.kind == "fod":
            order = harmonics.order_of(len(source.values)) or 0
            self.degree = max(order, _LEAST_DEGREE)
            to_terms = harmonics.to_polynomial(order, self.degree)
            to_terms = backend.upload(np.pad(to_terms, ((0, 0), (0, -to_terms.shape[1] % 16))))
            values = backend.xp.zeros((voxels + 1, to_terms.shape[1]), np.float32)
            for part in spans(voxels, _VOXELS_AT_ONCE):
                values[1:][part] = backend.upload(source.values[:, part]).T @ to_terms
        else:
            values = backend.xp.zeros((voxels + 1, *source.values.shape[1:]), np.float32)
            backend.synchronise()
            backend.copy(source.values, values[1:])
        index = backend.upload(np.pad(rows, 1, mode="edge").ravel())
        self.arrays = backend.upload(frame_of(affine, rows.shape)), index, values.ravel()
        self.nbytes = index.nbytes + values.nbytes

    def support(self, backend: Backend) -> Region:
        """The mask, if none is given. It is found once."""
        if self._support is None:
            image = self.source.image
            voxels = tissue_of(self.source, backend).reshape(Grid.of(image).shape_3d)
            self._support = Region.of_voxels(image.name, voxels, image.affine)
        return self._support


@dataclass(frozen=True, eq=False)
class Follower:
    backend: Backend
    field: Field
    stepping: Stepping
    rules: np.ndarray
    arrays: tuple[Array, ...]
    """The arcs, the mask's and the stopping region's frames and voxels, and the seeds' places and their cell."""

    @property
    def points_per_seed(self) -> int:
        return 2 * int(self.rules["reach"][0]) + 1

    def __call__(self, seeds: slice) -> tuple[Lines, Array]:
        """The lines from the seeds of these numbers, and the `Outcome` of each."""
        backend = self.backend
        count = seeds.stop - seeds.start
        rules = self.rules.copy()
        rules["first"] = seeds.start
        points = backend.empty((count * self.points_per_seed, 3))
        lines = Lines(
            backend, points, backend.empty(count, np.int64), backend.empty(count, np.int32), backend.empty(count)
        )
        outcomes = backend.empty(count, np.uint8)
        arguments = rules, *self.field.arrays, *self.arrays, *lines.arrays, lines.lengths_mm, outcomes
        if backend.is_gpu:
            kernels = backend.load(
                read_source(Path(__file__).with_name("follow.cu")),
                METHOD=self.stepping,
                DEGREE=self.field.degree,
                ARCS=ARCS,
                TRIALS=TRIALS,
                HEADROOM_PERCENT=HEADROOM_PERCENT,
                ROUNDNESS_PERMILLE=ROUNDNESS_PERMILLE,
            )
            lanes = 32 if self.stepping == Stepping.ALONG_ARCS else 1
            kernels.launch("follow", blocks(count * lanes, _THREADS), _THREADS, *arguments, count)
        else:
            from napari_medgpu.tracts.following.follow_cpu import follow

            follow(*arguments, *((0,) * self.field.degree if own == self.stepping else None for own in Stepping))
        return lines, outcomes
