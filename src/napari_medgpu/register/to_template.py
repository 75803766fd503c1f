"""What `register.align` does for a template: name its space, and match brain with brain."""

import math
import os
import re
from dataclasses import replace
from typing import Any

import numpy as np

from napari_medgpu.anatomy import bias
from napari_medgpu.anatomy.brain import by_template, find_brain, obstacle_to_template
from napari_medgpu.anatomy.templates import NAMES, is_template_name, template
from napari_medgpu.compute import Backend, Progress, to_host
from napari_medgpu.core.grid import is_own_space
from napari_medgpu.core.volume import Volume
from napari_medgpu.errors import MedGPUError
from napari_medgpu.filters.values import LARGEST_VALUE
from napari_medgpu.io import as_volume
from napari_medgpu.io.metadata.spaces import has_standard_box, lies_in_mni_space

_BRAIN_LITRES = (0.7, 2.6)  # templates are larger than most brains, and heads larger still
_SAMPLE = 100_000
_TEMPLATE_WORDS = re.compile("mni|icbm|template|atlas|av(era)?g|colin|ch2", re.IGNORECASE)
_SAME_REGION = 0.85  # Dice


def as_fixed(given: Any, space: str | None) -> Volume:
    """The fixed image from a template's name or any form of image. A template knows its space."""
    is_word = isinstance(given, str) and given.isalnum()
    if is_word and not is_template_name(given) and not os.path.exists(given):  # noqa: PTH110 - it never raises
        raise MedGPUError(f"{given} is neither a file nor a template. Give a file, or one of {', '.join(NAMES)}.")
    if space is not None and not re.fullmatch("[A-Za-z0-9]+", space):
        raise MedGPUError(f"space is {space!r}, but BIDS allows only letters and digits in it. Leave out the rest.")
    fixed = template(given) if is_template_name(given) else as_volume(given, "fixed")
    space = space or fixed.known.space or fixed.known.entities.get("tpl")
    if space is None and fixed.known.identity("sub") is None and fixed.origin and _looks_like_template(fixed):
        space = re.sub("[^A-Za-z0-9]", "", fixed.name)  # the variants of MNI space differ by millimetres
    return fixed.knowing(entities={**fixed.known.entities, "space": space}) if space else fixed


def _looks_like_template(image: Volume) -> bool:
    """A person's own head may carry the MNI code too, once its header has been aligned."""
    is_telling = has_standard_box(image) or bool(_TEMPLATE_WORDS.search(image.name))
    return lies_in_mni_space(image) and (is_telling or is_bare_brain(image))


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


def brain_if_head(backend: Backend, image: Volume, counter: Progress | None = None) -> np.ndarray | None:
    """The mask of the brain, or None if the image shows no human head."""
    brain = None if obstacle_to_template(image) else by_template(backend, image.data, image, counter)
    return None if brain is None else brain.mask


def _is_same_region(first: np.ndarray, second: np.ndarray) -> bool:
    return bool(
        2 * np.count_nonzero(first & second) > _SAME_REGION * (np.count_nonzero(first) + np.count_nonzero(second))
    )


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


def extracted(
    backend: Backend,
    values: Volume,
    head: Volume,
    brain: np.ndarray,
    region: np.ndarray | None,
    spared: np.ndarray | None,
) -> tuple[Volume, np.ndarray | None]:
    """The brain alone, and the voxels that count. Were those only the brain's, its outline could not hold the fit."""
    if region is not None and _is_same_region(region, brain):
        brain = region
        region = None
    counts = both(region, spared)
    return even_brain(backend, values, brain, counts, is_shaded=bias.may_be_shaded(head)), counts


def both(first: np.ndarray | None, second: np.ndarray | None) -> np.ndarray | None:
    return second if first is None else first if second is None else first & second
