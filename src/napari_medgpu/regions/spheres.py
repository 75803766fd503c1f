"""Spheres about coordinates, as regions."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from napari_medgpu.core.grid import Grid
from napari_medgpu.core.volume import Volume
from napari_medgpu.errors import MedGPUError
from napari_medgpu.io.tables.table import Table, read_table, table_from_frame
from napari_medgpu.io.tables.text import as_path, read_numbers
from napari_medgpu.regions.options import COORDINATES
from napari_medgpu.regions.placing import Placed

LARGEST_RADIUS_MM = 100

_TABLES = (".tsv", ".csv", ".txt", ".xlsx", ".xls", ".ods")
_SUMMARY = re.compile(r"(?i)(grand |sub-?)?totals?:?|sum:?|mean:?|average:?")
_MOST_VOXELS = 1 << 25
_HOW = "Give x, y and z in mm for each, as in [(-42, 20, 8)] or a table with those columns."


@dataclass(frozen=True, eq=False)
class Spheres:
    centres_mm: np.ndarray
    radii_mm: np.ndarray
    names: list[str]

    def placed(self, image: Volume) -> Placed:
        """Each sphere holds the voxels whose centres lie within it, and at least the one at its own centre."""
        if not image.placed:
            raise MedGPUError(f"{image.name} has no affine, so spheres have no place. Pass mg.Volume(array, affine).")
        shape = Grid.of(image).shape_3d
        counts = []
        places = []
        for centre, radius in zip(self.centres_mm, self.radii_mm, strict=True):
            voxels = _voxels_within(centre, radius, image.affine)[:, ::-1]
            counts.append(len(voxels))
            places.append(np.ravel_multi_index(voxels[((voxels >= 0) & (voxels < shape)).all(axis=1)].T, shape))
        sizes = np.array([len(own) for own in places])
        labels = np.arange(1, len(sizes) + 1)
        volumes = np.array(counts) * image.voxel_mm3
        return Placed(labels, self.names, volumes, sizes / counts, np.concatenate(places), sizes)


def spheres_in(given: Any, radius_mm: float) -> Spheres | None:
    """The spheres that an option gives, or None if it gives something else."""
    if isinstance(given, str) and COORDINATES.fullmatch(given):
        given = [re.split(r"[,\s]+", centre.strip()) for centre in given.split(";") if centre.strip()]
    if isinstance(given, str | os.PathLike):
        if (path := as_path(given)).suffix.lower() not in _TABLES:
            return None
        table = read_table(path)
        return _from_numbers(read_numbers(path, 3), radius_mm) if table is None else _from_table(table, radius_mm)
    if hasattr(given, "columns"):
        return _from_table(table_from_frame(given, "the spheres' table"), radius_mm)
    if isinstance(given, dict):
        return _from_numbers(list(given.values()), radius_mm, list(map(str, given)))
    is_list = isinstance(given, list | tuple) or (isinstance(given, np.ndarray) and given.shape[1:] in ((), (3,)))
    return _from_numbers(given, radius_mm) if is_list else None


def _from_table(table: Table, radius_mm: float) -> Spheres:
    columns: Mapping[str, str] = {re.sub(r"[\W_]|mm|mni", "", name.lower()): name for name in table.columns}
    if not {"x", "y", "z"} <= columns.keys():
        raise MedGPUError(f"{table.name} has no columns x, y and z, so it lists no spheres. {_HOW}")
    for cells in table.columns.values():
        if _SUMMARY.fullmatch(cells[-1]) and len(table) > 1:
            raise MedGPUError(
                f"{table.name} ends with {cells[-1]!r}, in {table.places[-1]}, which sums up the rows "
                "and is no sphere. Remove that row."
            )
    centres = np.column_stack([table.numbers(columns[axis], _HOW) for axis in "xyz"])
    radii = table.numbers(columns["radius"], "Give each a radius.") if "radius" in columns else radius_mm
    if np.min(radii) < 0 or np.max(radii) > LARGEST_RADIUS_MM:
        raise MedGPUError(f"Each radius in {table.name} must be from 0 to {LARGEST_RADIUS_MM} mm. Correct it.")
    names = next((table.columns[columns[name]] for name in ("name", "region", "label", "roi") if name in columns), None)
    return _from_numbers(centres, radii, names)


def _from_numbers(given: Any, radii_mm: Any, names: list[str] | None = None) -> Spheres:
    try:
        centres = np.atleast_2d(np.array(given, np.float64))
    except (TypeError, ValueError):
        centres = np.empty((0, 0))
    if centres.shape[1:] != (3,) or not len(centres) or not (np.abs(centres) < 1e6).all():
        raise MedGPUError(f"The spheres' centres are not three numbers each. {_HOW}")
    places = ["({:zg}, {:zg}, {:zg})".format(*centre) for centre in centres]
    names = [name or place for name, place in zip(names or places, places, strict=True)]
    return Spheres(centres, np.broadcast_to(radii_mm, len(centres)), names)


def _voxels_within(centre_mm: np.ndarray, radius_mm: float, affine: np.ndarray) -> np.ndarray:
    """The (i, j, k) of a grid without end."""
    to_voxels = np.linalg.inv(affine)
    middle = np.rint(to_voxels[:3] @ [*centre_mm, 1]).astype(np.intp)
    reach = np.ceil(radius_mm * np.linalg.norm(to_voxels[:3, :3], axis=1) + 0.5).astype(np.intp)
    if np.prod(2.0 * reach + 1) > _MOST_VOXELS:
        raise MedGPUError(f"A sphere of {radius_mm:g} mm holds too many of these voxels. Give a smaller radius.")
    voxels = np.indices(2 * reach + 1).reshape(3, -1).T + (middle - reach)
    distances = np.linalg.norm(voxels @ affine[:3, :3].T + affine[:3, 3] - centre_mm, axis=1)
    return np.asarray(voxels[(distances <= radius_mm + 1e-9) | (voxels == middle).all(axis=1)])
