"""Saving a result's outputs that are neither maps nor tables. Each type has one `Saver`."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from napari_medgpu.core.streamlines import Streamlines
from napari_medgpu.core.transform import Transform
from napari_medgpu.core.voxel_values import VoxelValues
from napari_medgpu.errors import MedGPUError
from napari_medgpu.io.results import voxel_values
from napari_medgpu.io.streamlines import tck
from napari_medgpu.io.streamlines.files import read_streamlines
from napari_medgpu.io.transforms import itk_hdf5
from napari_medgpu.io.transforms.files import read_transforms


@dataclass(frozen=True)
class Saver:
    kind: type
    suffix: str
    write: Callable[[Any, Path], object]
    """The path is a temporary one, whose name tells nothing of the format."""
    read: Callable[[Path], Any]


SAVERS: dict[str, Saver] = {
    "transform": Saver(Transform, ".h5", itk_hdf5.write, lambda path: read_transforms(path)[0]),
    "streamlines": Saver(Streamlines, ".tck", tck.write, read_streamlines),
    "voxel values": Saver(VoxelValues, ".npz", voxel_values.write, voxel_values.read),
}
"""By the name that result.json gives the type."""


def described(outputs: Mapping[str, Any]) -> dict[str, dict[str, str]]:
    """For each output, its type and its file."""
    types = {name: _type_of(output) for name, output in outputs.items()}
    return {name: {"type": own, "file": name + SAVERS[own].suffix} for name, own in types.items()}


def files_in(description: Mapping[str, Mapping[str, str]]) -> list[str]:
    return [entry["file"] for entry in description.values()]


def read_output(folder: Path, entry: Mapping[str, str]) -> Any:
    file = folder / entry["file"]
    if entry["type"] not in SAVERS:
        raise MedGPUError(
            f"{file} is of the type {entry['type']!r}, which this napari-medgpu lacks. Upgrade to read it."
        )
    if not file.is_file():
        raise MedGPUError(f"{file} is missing from the result. Copy the whole folder again.")
    return SAVERS[entry["type"]].read(file)


def _type_of(output: Any) -> str:
    for name, saver in SAVERS.items():
        if isinstance(output, saver.kind):
            return name
    raise TypeError(f"{type(output).__name__} has no saver")
