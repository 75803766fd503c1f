"""Aligns a run with a reference from another visit, whose grid it then takes."""

import math
from dataclasses import replace

import numpy as np

from napari_medgpu.compute import Array, Backend
from napari_medgpu.core.volume import Volume
from napari_medgpu.errors import MedGPUError
from napari_medgpu.filters.affine import sample, spline_matrix
from napari_medgpu.filters.separable import Separable
from napari_medgpu.fmri.preprocessing.history import OPERATOR
from napari_medgpu.fmri.preprocessing.series import Series
from napari_medgpu.register.linear.fit import GOOD_QUALITY, find_linear
from napari_medgpu.register.rigid.poses import index_to_mm
from napari_medgpu.register.spaces import moved

_MOST_VOXELS_PER_VOXEL = 5
_LEAST_COSINE = 0.9  # between two stacks of slices that still share their timing
_MOST_DEGREES = 15
_REVERSED = [2, 1, 0, 3]


def check_reference(run: Volume, reference: Volume) -> None:
    """Refuse a reference on another grid that the run cannot be put on."""
    if not (run.placed and reference.placed):
        reference.data_on_grid_of(run)
    if run.voxel_mm3 > _MOST_VOXELS_PER_VOXEL * reference.voxel_mm3:
        raise MedGPUError(
            f"The reference {reference.name} has far smaller voxels than {run.name}, which would take its grid. "
            "Give an EPI image. To reach an anatomical image, use register and apply."
        )


def is_near(pose: np.ndarray) -> bool:
    """Whether motion correction can be trusted with a pose. It tries one start, and may settle far from the truth."""
    return bool((np.trace(pose[:3, :3]) - 1) / 2 > math.cos(math.radians(_MOST_DEGREES)))


class Visit:
    """The rigid fit of one volume of a run, `still`, to the reference."""

    def __init__(self, backend: Backend, run: Volume, still: np.ndarray, reference: Volume) -> None:
        self._backend = backend
        self._run = run
        self._reference = reference
        try:
            matrix, self.quality = find_linear(backend, run.map_of(still, run.name), reference, model="rigid")
        except MedGPUError as error:
            cause = str(error).partition(". Check")[0]
            raise MedGPUError(
                f"No volume could be aligned with the reference. {cause}. Give an EPI image of the same head."
            ) from None
        self.is_doubtful = self.quality < GOOD_QUALITY
        self._to_run = np.linalg.solve(run.affine[:, _REVERSED], matrix @ reference.affine[:, _REVERSED])
        self._shape = (1, *reference.grid_shape)[-3:]

    def undo_motion(self, series: Series, poses: np.ndarray, target: Array) -> np.ndarray:
        """Resample each volume once, onto the reference's grid. Returns the voxels that were always in view."""
        backend = self._backend
        to_mm = index_to_mm(self._run.affine[:3, 2::-1], series.grid_shape)
        matrices = np.linalg.inv(to_mm) @ poses @ to_mm @ self._to_run
        to_splines = Separable(backend, [spline_matrix(length) for length in series.grid_shape])
        ones = backend.xp.ones((1, *series.grid_shape), np.float32)
        in_view = np.ones(self._shape, bool)

        def work(volumes: Array, numbers: slice) -> Array:
            seen = sample(backend, ones, matrices[numbers], self._shape, order=0, sources=np.zeros(len(volumes), int))
            in_view[~backend.download(seen.all(axis=0))] = False
            return sample(
                backend, to_splines(volumes), matrices[numbers], self._shape, order=3, reach=np.inf, where=shown
            )

        # Where the run has no data it is 0, and not its edge drawn out.
        shown = backend.upload(self.carried(np.ones(series.grid_shape, bool)))
        series.regrid(target, work, 16 * series.voxels + 8 * math.prod(self._shape))
        return np.asarray(in_view & backend.download(shown))

    def carried(self, mask: np.ndarray) -> np.ndarray:
        """A mask of the run on the reference's grid."""
        values = self._backend.upload(mask[None], np.float32)
        return self._backend.download(sample(self._backend, values, self._to_run[None], self._shape, order=1)[0] > 0.5)

    def placed(self, processed: Volume) -> Volume:
        """The processed run, whose data are on the reference's grid, with that grid's place and space."""
        reference = self._reference
        place = {name: getattr(reference.header, name) for name in ("sform_code", "qform_code", "qform")}
        processed = replace(processed, affine=reference.affine, header=replace(processed.header, **place))
        if self._shape != self._run.grid_shape or (np.diag(self._to_run)[:3] < _LEAST_COSINE).any():
            header = replace(processed.header, dim_info=0, slice_fields=None)
            processed = replace(processed, slice_times=None, header=header)
        entities = moved(processed.known.entities, reference.known.space)
        return processed.after("registered", OPERATOR, linear=True).knowing(entities=entities, covered=None)
