"""Carrying streamlines through a transform, for `register.apply`."""

import os
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from napari_medgpu.core.grid import Grid
from napari_medgpu.core.streamlines import Streamlines
from napari_medgpu.core.volume import Volume
from napari_medgpu.errors import MedGPUError
from napari_medgpu.io.results.folder import read_result
from napari_medgpu.io.streamlines.files import read_streamlines, streamlines_file
from napari_medgpu.io.tables.text import as_path
from napari_medgpu.io.transforms.chains import as_transforms
from napari_medgpu.register import spaces

_SAMPLED_POINTS = 10_000
_LEAST_INSIDE = 0.5


def streamlines_in(given: Any, warn: Callable[[str], object]) -> Streamlines | None:
    """None if `given` is neither streamlines, nor their file, nor the folder of a tracking."""
    if isinstance(given, str | os.PathLike) and (file := streamlines_file(as_path(given))):
        given = read_streamlines(file) if file == as_path(given) else read_result(file.parent).outputs[file.stem]
        for note in given.notes:
            warn(note)
    return given if isinstance(given, Streamlines) else None


def carried_streamlines(
    lines: Streamlines,
    given: Any,
    reference: Volume | None,
    warn: Callable[[str], object],
    *,
    inverse: bool,
    check_space: bool,
) -> Streamlines:
    """They go where an image of their space would. `reference` becomes their grid."""
    image = None if lines.grid is None else lines.grid.blank(lines.name)
    if image and lines.grid and lines.grid.subject:
        image = image.knowing(entities={**image.known.entities, "sub": lines.grid.subject})
    transform, *others = as_transforms(given, image, reference, inverse=inverse)
    if others:
        raise MedGPUError(f"The transform has a matrix for each of {len(others) + 1} frames. Give one for streamlines.")
    if check_space and (reference or transform.fixed):
        spaces.check_ends(transform, image, spaces.reference_for(transform, reference))
    if check_space and image:
        spaces.check_unproven(transform, image, warn)
    elif check_space and transform.moving and len(lines.points):
        inside = transform.moving.contains(lines.points[:: 1 + len(lines.points) // _SAMPLED_POINTS]).mean()
        if inside < _LEAST_INSIDE:
            raise MedGPUError(
                f"{1 - inside:.0%} of {lines.name} lies outside the image that the transform starts from. Check "
                "whether it needs inverse or --inverse, or say check_space=False or --no-check-space."
            )
    return lines.transformed(replace(transform, fixed=Grid.of(reference)) if reference else transform)
