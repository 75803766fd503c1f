"""The brain that the task, group, diffusion and clustering samples share: ICBM 2009a, in its own MNI coordinates."""

from dataclasses import replace
from functools import cache

import numpy as np

from napari_medgpu.anatomy.templates import bundled
from napari_medgpu.core.volume import Volume
from napari_medgpu.samples.grid import Grid

CENTRE_MM = (0.0, -17.0, 8.0)
"""Of every sample's grid. The slice through it shows the deep nuclei, and some of each sample's activity."""
GRID = Grid((101, 117, 95), 1.6, CENTRE_MM)

_TEMPLATE_GRID = Grid((161, 187, 151), 1.0, CENTRE_MM)


def tissues(grid: Grid = GRID) -> np.ndarray:
    """The fractions of fluid, grey matter and white matter in each voxel, as (3, k, j, i)."""
    return _tissues().copy() if grid == GRID else _averaged(_tissues(), GRID, grid)


def anatomy() -> Volume:
    """The T1-weighted template at 1 mm, with its brightest voxel at 255."""
    return in_mni(_t1().copy(), _TEMPLATE_GRID, "anatomy")


def in_mni(data: np.ndarray, grid: Grid, name: str) -> Volume:
    """An image that says that it lies in the template's space."""
    template = bundled("t1")
    header = replace(Volume(data).header, sform_code=template.header.sform_code)
    return Volume(data, grid.affine, name=name, header=header).knowing(entities=template.known.entities)


@cache
def _t1() -> np.ndarray:
    return np.rint(255 * _part(bundled("t1"))).astype(np.uint8)


@cache
def _tissues() -> np.ndarray:
    """The template is an average of many brains. Its probabilities are sharpened, to look like one person's."""
    inside = _t1() > 0
    brain, grey, white = (
        _averaged(values, _TEMPLATE_GRID, GRID)
        for values in (inside.astype(np.float32), _part(bundled("gm")) * inside, _part(bundled("wm")) * inside)
    )
    sharpened = np.stack([np.maximum(brain - grey - white, 0), grey, white])
    for _ in range(3):
        np.square(sharpened, out=sharpened)
    return np.asarray(sharpened * (brain / np.maximum(sharpened.sum(axis=0), np.float32(1e-30))))


def _part(volume: Volume) -> np.ndarray:
    """One of the template's images, cropped to the brain and scaled to end at 1."""
    first = np.rint(np.linalg.solve(volume.affine, _TEMPLATE_GRID.affine[:, 3])[2::-1]).astype(int)
    box = tuple(slice(start, start + length) for start, length in zip(first, _TEMPLATE_GRID.shape, strict=True))
    values = volume.data[box].astype(np.float32)
    return np.asarray(values / values.max())


def _averaged(values: np.ndarray, source: Grid, target: Grid) -> np.ndarray:
    """The mean of (..., k, j, i) values within each voxel of another grid."""
    z, y, x = (
        _overlaps(new.ravel(), target.spacing_mm, old.ravel(), source.spacing_mm)
        for new, old in zip(target.position[::-1], source.position[::-1], strict=True)
    )
    slices = z @ values.reshape(*values.shape[:-2], -1)
    return np.asarray(y @ slices.reshape(*slices.shape[:-1], *values.shape[-2:]) @ x.T)


def _overlaps(new: np.ndarray, new_mm: float, old: np.ndarray, old_mm: float) -> np.ndarray:
    """(new, old): the share of each new voxel that each old one fills, along one axis."""
    shared = (new_mm + old_mm) / 2 - np.abs(new[:, None] - old)
    return np.asarray(np.clip(shared, 0, min(new_mm, old_mm)) / new_mm, np.float32)
