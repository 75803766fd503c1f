"""FreeSurfer's .lta: a matrix from the source (moving) to the destination (fixed), with the grids of both."""

import re

import numpy as np

from napari_medgpu.core.grid import Grid
from napari_medgpu.core.transform import Transform
from napari_medgpu.errors import MedGPUError

_VOXEL_TO_VOXEL = 0
_RAS_TO_RAS = 1
_AXES = ("xras", "yras", "zras")


def parse(text: str) -> Transform:
    head, *infos = re.split(r"(?m)^\s*(?:src|dst) volume info", re.sub("#.*", "", text))
    kind = _numbers(head, "type")[0]
    if kind not in (_VOXEL_TO_VOXEL, _RAS_TO_RAS) or _numbers(head, "nxforms")[0] != 1:
        raise MedGPUError("Only an .lta with one matrix of type 0 or 1 is read. Convert it with lta_convert --outlta.")
    matrix = np.array(re.split(r"(?m)^\s*1\s+4\s+4\s*$", head)[1].split()[:16], np.float64).reshape(4, 4)
    moving, fixed = map(_grid, infos) if infos else (None, None)
    if kind == _VOXEL_TO_VOXEL:
        if moving is None or fixed is None:
            raise MedGPUError("Its matrix is in voxels, but it lacks a grid. Convert it with lta_convert --src --trg.")
        matrix = fixed.affine @ matrix @ np.linalg.inv(moving.affine)
    return Transform.linear(matrix, fixed=moving, moving=fixed).inverse


def text_of(transform: Transform) -> str:
    assert transform.fixed is not None
    assert transform.moving is not None
    lines = [
        "type      = 1 # LINEAR_RAS_TO_RAS",
        "nxforms   = 1",
        "mean      = 0.0000 0.0000 0.0000",
        "sigma     = 1.0000",
    ]
    lines += ["1 4 4", *map(_row, transform.inverse.matrix)]
    for role, grid in (("src", transform.moving), ("dst", transform.fixed)):
        shape = np.array(grid.shape_3d[::-1])
        spacing = np.linalg.norm(grid.affine[:3, :3], axis=0)
        lines += [f"{role} volume info", "valid = 1  # volume info valid", "filename = unknown"]
        lines += [f"volume = {' '.join(map(str, shape))}", f"voxelsize = {_row(spacing)}"]
        lines += [f"{key}   = {_row(axis)}" for key, axis in zip(_AXES, (grid.affine[:3, :3] / spacing).T, strict=True)]
        lines.append(f"cras   = {_row(grid.affine[:3] @ [*shape / 2, 1])}")
    return "\n".join(lines) + "\n"


def _grid(info: str) -> Grid | None:
    if not _numbers(info, "valid")[0]:
        return None
    shape = _numbers(info, "volume")
    affine = np.eye(4)
    affine[:3, :3] = np.column_stack([_numbers(info, key) for key in _AXES]) * _numbers(info, "voxelsize")
    affine[:3, 3] = _numbers(info, "cras").reshape(3) - affine[:3, :3] @ shape / 2
    if not (np.isfinite(affine).all() and np.linalg.matrix_rank(affine) == 4 and shape.min() >= 1):
        raise ValueError("one of its grids has no size")
    return Grid(tuple(int(length) for length in shape[::-1]), affine, code=1)


def _numbers(text: str, key: str) -> np.ndarray:
    if (line := re.search(rf"(?m)^\s*{key}\s*=(.*)", text)) is None:
        raise ValueError(f"its line of {key} is missing")
    return np.array(line[1].split(), np.float64)


def _row(values: np.ndarray) -> str:
    return " ".join(f"{value:.15e}" for value in values)
