"""ITK's composite transform as an HDF5 file. An attribute that ITK passes over records the two images' grids."""

import io
import json
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from napari_medgpu.core.grid import Grid
from napari_medgpu.core.transform import Transform
from napari_medgpu.core.volume import Volume
from napari_medgpu.io.transforms import itk
from napari_medgpu.io.transforms.tabulating import without_inverses

_GROUP = "TransformGroup"
_GRIDS = "medgpu_grids"
_ENDS = ("fixed", "moving")


def read(path: Path) -> list[Transform]:
    import h5py

    with h5py.File(path, "r") as file:
        groups = [file[_GROUP][str(number)] for number in range(len(file[_GROUP]))]
        entries = [
            itk.Entry(own["TransformType"].asstr()[0], _numbers(own, "Parameters"), _numbers(own, "FixedParameters"))
            for own in groups
        ]
        grids = json.loads(file.attrs.get(_GRIDS, "{}"))
    ends: dict[str, Any] = {end: _grid(grids[end]) for end in _ENDS if end in grids}
    return [replace(transform, **ends) for transform in itk.transforms_of(entries)]


def write(transform: Transform, path: Path) -> None:
    import h5py

    text = h5py.string_dtype("ascii")
    ends = {end: grid for end in _ENDS if (grid := getattr(transform, end))}
    content = io.BytesIO()  # HDF5 ends the process when a write of its own fails
    with h5py.File(content, "w") as file:
        file.attrs[_GRIDS] = json.dumps(
            {end: vars(grid) | {"affine": grid.affine.tolist()} for end, grid in ends.items()}
        )
        file.create_dataset(f"{_GROUP}/0/TransformType", data=[f"{itk.COMPOSITE}_double_3_3"], dtype=text)
        for number, part in enumerate(reversed(without_inverses(transform)), 1):
            entry = itk.entry_of(part)
            group = file.create_group(f"{_GROUP}/{number}")
            group.create_dataset("TransformType", data=[entry.kind], dtype=text)
            group.create_dataset("TransformFixedParameters", data=entry.fixed_parameters)
            group.create_dataset("TransformParameters", data=entry.parameters)
    path.write_bytes(content.getbuffer())


def _numbers(group: Any, name: str) -> np.ndarray:
    """ITK before version 5 misspelt the names."""
    key = next((key for key in (f"Transform{name}", f"Tranform{name}") if key in group), None)
    return np.empty(0) if key is None else np.asarray(group[key])


def _grid(fields: dict[str, Any]) -> Grid:
    blank = Volume(np.broadcast_to(False, fields["shape"]), fields["affine"], name="its grid")
    space, subject = (fields[key] and str(fields[key]) for key in ("space", "subject"))
    return Grid(blank.grid_shape, blank.affine, space, subject, int(fields["code"]), bool(fields["placed"]))
