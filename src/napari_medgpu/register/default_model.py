"""Which kind of transform joins two images, where the user has not said."""

from contextlib import suppress
from typing import Literal

import numpy as np

from napari_medgpu.compute import Backend
from napari_medgpu.core.volume import Volume
from napari_medgpu.errors import MedGPUError
from napari_medgpu.register import to_template
from napari_medgpu.register.linear import find_linear
from napari_medgpu.register.linear.boundary import Epi, fit_boundary

_EPI_VOXEL_MM = 2.2  # an image with larger voxels may be an EPI though nothing says so
_T1_VOXEL_MM = 2.05  # larger ones do not show the cortex


def usual_model(moving: Volume, fixed: Volume) -> Literal["rigid", "affine", "deformable"]:
    if to_template.is_template(fixed):
        return "deformable"
    subjects = {image.known.identity("sub") for image in (moving, fixed)}
    is_same_head = _is_run(moving) if None in subjects else len(subjects) == 1
    return "rigid" if is_same_head else "affine"


def may_be_epi_on_t1(moving: Volume, fixed: Volume) -> bool:
    """By what is known and by the voxel sizes. The boundary fit itself checks the contrasts."""
    is_epi = _is_run(moving) or bool(moving.known.steps("unwarped")) or moving.voxel_mm3 >= _EPI_VOXEL_MM**3
    return is_epi and fixed.voxel_mm3 <= _T1_VOXEL_MM**3


def are_unnamed(moving: Volume, fixed: Volume) -> bool:
    """Whether nothing says if the two show one head."""
    return None in {image.known.identity("sub") for image in (moving, fixed)}


def is_epi_on_t1(
    backend: Backend,
    epi: Volume,
    t1: Volume,
    epi_mask: np.ndarray | None,
    t1_mask: np.ndarray | None,
    start: np.ndarray | None,
    search: bool,
) -> bool:
    """Whether a rigid fit shows the contrasts of the two. Nobody aligns an EPI image with another person's T1."""
    with suppress(MedGPUError):
        fit = find_linear(
            backend, epi, t1, model="rigid", moving_mask=epi_mask, fixed_mask=t1_mask, start=start, search=search
        )
        return fit_boundary(backend, Epi.of(epi, epi_mask), t1, fit.matrix, t1_mask) is not None
    return False


def _is_run(image: Volume) -> bool:
    return image.tr is not None or image.gradients is not None or image.known.frames in ("time", "diffusion")
