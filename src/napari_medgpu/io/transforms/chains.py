"""The forms in which operators take a transform: an object, a result, a file, or several in a row."""

import operator
import os
from functools import reduce
from pathlib import Path
from typing import Any

from napari_medgpu.core.grid import Grid
from napari_medgpu.core.result import Result
from napari_medgpu.core.transform import Transform
from napari_medgpu.core.volume import Volume
from napari_medgpu.errors import MedGPUError
from napari_medgpu.io.results.folder import is_result, read_result
from napari_medgpu.io.tables.text import as_path
from napari_medgpu.io.transforms.files import read_transforms


def as_transforms(given: Any, image: Volume | None, reference: Volume | None, *, inverse: bool) -> list[Transform]:
    """The transform that carries `image` onto `reference`, or one for each frame. FSL's files take their grids."""
    links = _in_order(list(given)) if isinstance(given, list | tuple) else [given]
    if given is None or not links:
        raise MedGPUError("No transform was given. Give a registration's result, or a transform's file.")
    ends = [None if volume is None else Grid.of(volume) for volume in (image, reference)]
    moving, fixed = reversed(ends) if inverse else ends
    chain = []
    for place, link in enumerate(links, 1):
        chain.append(_read(link, moving, fixed if place == len(links) else None))
        moving = chain[-1][0].fixed
    frames = max(map(len, chain))
    if any(len(link) not in (1, frames) for link in chain):
        raise MedGPUError("The transforms are for runs of different lengths. Give those of one run.")
    wholes = [reduce(operator.matmul, [link[frame % len(link)] for link in chain]) for frame in range(frames)]
    return [whole.inverse for whole in wholes] if inverse else wholes


def _read(link: Any, moving: Grid | None, fixed: Grid | None) -> list[Transform]:
    if isinstance(link, str | os.PathLike):
        path = as_path(link)
        if not is_result(path):
            return read_transforms(path, moving, fixed)
        link = read_result(path, only=["transform"])
    if isinstance(link, Result):
        if "transform" not in link.outputs:
            raise MedGPUError(f"A result of {link.operator} has no transform. Give that of a registration.")
        link = link.transform
    if not isinstance(link, Transform):
        raise MedGPUError(f"transform must be a Transform or a file, not {type(link).__name__}. See Transform.linear.")
    return [link]


def _in_order(links: list[Any]) -> list[Any]:
    """ANTs's command takes a warp before its own affine, though the image passes through the affine first."""
    for place in range(len(links) - 1):
        warp, affine = (
            Path(link).name if isinstance(link, str | os.PathLike) else "" for link in links[place : place + 2]
        )
        prefix, found, _ = warp.rpartition("1Warp.nii")
        if found and affine == f"{prefix}0GenericAffine.mat":
            links[place : place + 2] = reversed(links[place : place + 2])
    return links
