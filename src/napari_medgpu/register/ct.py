"""Makes a CT comparable with an MR or PET image."""

from dataclasses import replace

import numpy as np

from napari_medgpu.anatomy.bias import is_ct
from napari_medgpu.compute import Backend
from napari_medgpu.core.volume import Volume
from napari_medgpu.filters.values import LARGEST_VALUE

# Each ramp: from and to which Hounsfield units, and by how much the value rises.
_RAMPS = ((-700, -200, 0.4), (0, 50, 0.6), (100, 400, -1.0))


def comparable(backend: Backend, moving: Volume, fixed: Volume) -> tuple[Volume, Volume]:
    """The two images. If only one is a CT, it is replaced by its `soft_tissue`."""
    moving_is_ct = is_ct(moving, moving.data)
    fixed_is_ct = is_ct(fixed, fixed.data)
    if moving_is_ct == fixed_is_ct:
        return moving, fixed
    return (soft_tissue(backend, moving), fixed) if moving_is_ct else (moving, soft_tissue(backend, fixed))


def soft_tissue(backend: Backend, ct: Volume) -> Volume:
    """A CT on the device in which air and bone are dark, and soft tissue spans the rest of the range.

    As it is, a CT shows a bright skull between flat tissues, which matches a T1's bright scalp better than its bone.
    """
    xp = backend.xp
    units = backend.upload(ct.data, np.float32)
    values = xp.zeros_like(units)
    for low, high, rise in _RAMPS:
        values += (xp.clip(units, low, high) - low) * (rise / (high - low))
    values = xp.where(abs(units) <= LARGEST_VALUE, xp.maximum(values, 0), np.float32(np.nan))
    return replace(ct, data=values)
