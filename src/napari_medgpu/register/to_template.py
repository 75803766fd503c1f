"""What `register.align` does for a template: name its space, and match brain with brain."""

import math
import os
import re
from dataclasses import replace
from typing import Any

import numpy as np

from napari_medgpu.anatomy import bias
from napari_medgpu.anatomy.brain import find_brain
from napari_medgpu.anatomy.templates import NAMES, is_template_name, template
from napari_medgpu.compute import Backend, Progress, to_host
from napari_medgpu.core.grid import is_own_space
from napari_medgpu.core.volume import Volume
from napari_medgpu.errors import MedGPUError
from napari_medgpu.filters.values import LARGEST_VALUE
from napari_medgpu.io import as_volume
from napari_medgpu.io.metadata.spaces import lies_in_mni_space

_BRAIN_LITRES = (0.7, 2.6)  # templates are larger than most brains, and heads larger still
_SAMPLE = 100_000


def as_fixed(given: Any, space: str | None) -> Volume:
    """The fixed image from a template's name or any form of image. A template knows its space."""
    is_word = isinstance(given, str) and given.isalnum()
    if is_word and not is_template_name(given) and not os.path.exists(given):  # noqa: PTH110 - it never raises
        raise MedGPUError(f"{given} is neither a file nor a template. Give a file, or one of {', '.join(NAMES)}.")
    if space is not None and not re.fullmatch("[A-Za-z0-9]+", space):
        raise MedGPUError(f"space is {space!r}, but BIDS allows only letters and digits in it. Leave out the rest.")
    fixed = template(given) if is_template_name(given) else as_volume(given, "fixed")
    space = space or fixed.known.space or fixed.known.entities.get("tpl")
    if space is None and fixed.known.identity("sub") is None and fixed.origin and lies_in_mni_space(fixed):
        space = re.sub("[^A-Za-z0-9]", "", fixed.name)  # the variants of MNI space differ by millimetres
    return fixed.knowing(entities={**fixed.known.entities, "space": space}) if space else fixed


def is_template(fixed: Volume) -> bool:
    """Whether it lies in a standard space and is nobody's own scan."""
    space = fixed.known.space
    return space is not None and not is_own_space(space) and fixed.known.identity("sub") is None


def is_bare_brain(image: Volume) -> bool:
    """Whether the voxels that are not 0 fill as much as a human brain does."""
    stride = math.ceil((math.prod(image.grid_shape) / _SAMPLE) ** (1 / 3))
    sample = to_host(image.data[(slice(None, None, stride),) * image.ndim])
    litres = np.count_nonzero(np.abs(sample) > 0) * stride**3 * image.voxel_mm3 / 1e6
    return image.ndim == 3 and _BRAIN_LITRES[0] < litres < _BRAIN_LITRES[1] and (sample == 0).mean() > 0.3


def brain_of(backend: Backend, head: Volume, counter: Progress) -> np.ndarray:
    """The mask of the brain. An image that shows nothing else needs no search."""
    if is_bare_brain(head):
        return np.asarray(np.abs(to_host(head.data)) > 0)
    return find_brain(backend, head, method="template", counter=counter).mask


def even_brain(
    backend: Backend, head: Volume, brain: np.ndarray, counts: np.ndarray | None, *, is_shaded: bool
) -> Volume:
    """The brain of a head without the coils' shading, 0 elsewhere, on the device.

    Only the voxels that `counts` marks show the shading.
    """
    xp = backend.xp
    values = backend.upload(head.data, np.float32)
    is_finite = xp.abs(values) <= LARGEST_VALUE
    values = xp.where(is_finite, values, np.float32(0))
    if is_shaded:
        values = bias.corrected(backend, values, brain if counts is None else brain & counts, head.spacing_mm)
    values = xp.where(backend.upload(brain), xp.where(is_finite, values, np.float32(np.nan)), np.float32(0))
    return replace(head, data=values)
