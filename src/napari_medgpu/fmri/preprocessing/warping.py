"""Carries a run into another space while its motion is undone, so that each volume is interpolated once."""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from napari_medgpu.compute import Array, Backend
from napari_medgpu.core.grid import Grid
from napari_medgpu.core.transform import Transform
from napari_medgpu.core.volume import Volume
from napari_medgpu.errors import MedGPUError
from napari_medgpu.filters.affine import spline_matrix
from napari_medgpu.filters.separable import Separable
from napari_medgpu.fmri.preprocessing.history import OPERATOR
from napari_medgpu.fmri.preprocessing.series import Series
from napari_medgpu.io import as_volume
from napari_medgpu.io.transforms.chains import as_transforms
from napari_medgpu.register import spaces
from napari_medgpu.register.rigid.poses import index_to_mm
from napari_medgpu.register.sampling import Mapping, sample_at

_REVERSED = [2, 1, 0, 3]
_BYTES_PER_PLACE = 48


def checked_target(run: Volume, given: Any, like: Any) -> tuple[Transform, Volume]:
    """The one transform that `given` stands for, and the image whose grid the run will take."""
    target = None if like is None else as_volume(like, "like")
    transform, *others = as_transforms(given, run, target, inverse=False)
    if others:
        raise MedGPUError("The transform has a matrix for each frame. Give one that was found for a single volume.")
    target = spaces.reference_for(transform, target)
    spaces.check_ends(transform, run, target)
    spaces.check_distortion(transform, run)
    return transform, target


class Warp:
    """Where the voxels of `target` lie in the run's reference volume. Only those of `wanted` get values."""

    def __init__(
        self, backend: Backend, run: Volume, transform: Transform, target: Volume, wanted: np.ndarray | None
    ) -> None:
        self._backend = backend
        self._run = run
        self._transform = transform
        self._target = target
        self._shape = Grid.of(target).shape_3d
        self._lengths = backend.upload(np.array(run.grid_shape[::-1])[:, None], np.float32)
        xp = backend.xp
        mapping = Mapping(backend, transform, Grid.of(target))
        spaces.check_overlap(transform, run, target, mapping.points)
        to_voxels = np.linalg.inv(run.affine)
        places = xp.concatenate([mapping.places(slab, to_voxels) for slab in mapping.slabs(_BYTES_PER_PLACE)], axis=1)
        shown = backend.download(self._is_in_view(places))
        self._shown = shown if wanted is None else shown & wanted.ravel()
        if not self._shown.any():
            raise MedGPUError(f"The transform carries {run.name} wholly outside the mask. Check the registration.")
        self._index = backend.upload(np.flatnonzero(self._shown))
        self._places = xp.ascontiguousarray(places.take(self._index, axis=1))

    def undo_motion(self, series: Series, poses: np.ndarray, target: Array) -> np.ndarray:
        """Resample each volume by cubic splines. Returns the voxels that were always in view."""
        backend = self._backend
        xp = backend.xp
        to_mm = index_to_mm(self._run.affine[:3, 2::-1], series.grid_shape)[:, _REVERSED]
        matrices = backend.upload(np.linalg.inv(to_mm) @ poses @ to_mm, np.float32)
        to_splines = Separable(backend, [spline_matrix(length) for length in series.grid_shape])
        left_view = np.zeros(self._places.shape[1], bool)

        def work(volumes: Array, numbers: slice) -> Array:
            splines = xp.ascontiguousarray(to_splines(volumes))
            out = xp.zeros((len(volumes), math.prod(self._shape)), np.float32)
            seen = xp.ones(len(left_view), bool)
            for frame, matrix in enumerate(matrices[numbers]):
                places = matrix[:3, :3] @ self._places + matrix[:3, 3:]
                seen &= self._is_in_view(places)
                places = xp.minimum(xp.maximum(places, np.float32(-0.499)), self._lengths - np.float32(0.501))
                out[frame][self._index] = sample_at(backend, splines[frame : frame + 1], places, 3, 0.0)[0]
            left_view[~backend.download(seen)] = True
            return out.reshape(len(volumes), *self._shape)

        series.reserved += _BYTES_PER_PLACE * len(left_view)
        series.regrid(target, work, 16 * series.voxels + 8 * math.prod(self._shape))
        return self._on_grid(~left_view)

    def carried(self, mask: np.ndarray) -> np.ndarray:
        """A mask of the run on the target's grid."""
        values = self._backend.upload(mask[None], np.float32)
        return self._on_grid(self._backend.download(sample_at(self._backend, values, self._places, 1, 0.0)[0] > 0.5))

    def placed(self, processed: Volume) -> Volume:
        """The processed run, whose data are on the target's grid, with that grid's place and space."""
        target = self._target
        place = {name: getattr(target.header, name) for name in ("sform_code", "qform_code", "qform")}
        header = replace(processed.header, **place, dim_info=0, slice_fields=None)
        processed = replace(processed, affine=target.affine, header=header, slice_times=None)
        fixed = self._transform.fixed
        entities = spaces.moved(processed.known.entities, target.known.space or (fixed.space if fixed else None))
        processed = processed.after("registered", OPERATOR, linear=self._transform.is_linear)
        return processed.knowing(entities=entities, covered=None)

    def _is_in_view(self, places: Array) -> Array:
        return ((places >= -0.5) & (places <= self._lengths - 0.5)).all(axis=0)

    def _on_grid(self, marks: np.ndarray) -> np.ndarray:
        whole = np.zeros(self._shown.shape, bool)
        whole[self._shown] = marks
        return whole.reshape(self._shape)
