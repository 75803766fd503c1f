"""What the formats of streamlines share: the reference grid, and the error for a damaged file."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from napari_medgpu.core.grid import Grid
from napari_medgpu.core.streamlines import Streamlines
from napari_medgpu.errors import MedGPUError

LINES_PER_BLOCK = 1 << 16

_LONGEST_AXIS = 32767  # voxels, as .trk can hold
_BOX_VOXELS = 512


def damaged(path: Path, cause: str) -> MedGPUError:
    return MedGPUError(f"{path} is truncated or damaged: {cause}. Copy or write it again.")


def miscount(path: Path, claimed: int, held: int) -> list[str]:
    """Refuse a file that holds fewer streamlines than its header claims. Returns a warning if it holds more."""
    if claimed > held:
        raise damaged(path, f"its header claims {claimed:,} streamlines, and it holds {held:,}")
    if claimed < held:
        return [f"The header of {path} counts {claimed:,} streamlines, but it holds {held:,}. All were read."]
    return []


def grid_from(dimensions: Any, affine: Any, facts: Any = None) -> Grid | None:
    """The grid that a header tells of, or None if it makes no sense. The points do not depend on it."""
    facts = facts if isinstance(facts, dict) else {}
    try:
        shape = tuple(int(length) for length in reversed(dimensions))
        matrix = np.array(affine, np.float64).reshape(4, 4)
    except (TypeError, ValueError, OverflowError):
        return None
    is_affine = np.isfinite(matrix).all() and np.allclose(matrix[3], (0, 0, 0, 1))
    if len(shape) != 3 or not all(0 < length <= _LONGEST_AXIS for length in shape) or not is_affine:
        return None
    if max(shape) == 1 or np.linalg.matrix_rank(matrix[:3, :3]) < 3:
        return None
    space, subject = (text if isinstance(text := facts.get(key), str) else None for key in ("space", "subject"))
    code = facts.get("code")
    return Grid(shape, matrix, space, subject, code if code in range(6) else 2)


def facts_of(grid: Grid) -> Mapping[str, Any]:
    """What a grid knows beyond its voxels. The subject is a digest, which names nobody."""
    return {"space": grid.space, "subject": grid.subject, "code": int(grid.code)}


def reference_of(lines: Streamlines) -> Grid:
    """The lines' own grid, or else one along RAS axes that holds them all, which viewers of .trk and .trx need."""
    if lines.grid is not None:
        return lines.grid
    points = lines.points if len(lines.points) else np.zeros((1, 3))
    least = np.floor(points.min(axis=0).astype(np.float64)) - 1
    extent = np.ceil(points.max(axis=0)) + 1 - least
    voxel_mm = np.ceil(extent.max() / _BOX_VOXELS)
    affine = np.diag([voxel_mm, voxel_mm, voxel_mm, 1])
    affine[:3, 3] = least
    return Grid(tuple((np.ceil(extent / voxel_mm) + 1).astype(int).tolist()[::-1]), affine)
