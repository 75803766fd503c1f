"""MINC 1, which is NetCDF, and MINC 2, which is HDF5."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from napari_medgpu.compute import Array
from napari_medgpu.errors import MedGPUError
from napari_medgpu.io import voxels
from napari_medgpu.io.faults import AGAIN, parsing
from napari_medgpu.io.headers import repetition_time
from napari_medgpu.io.names import stem
from napari_medgpu.io.parts import Contents, split
from napari_medgpu.volume import Volume

_SPACE = ("xspace", "yspace", "zspace")
_RANGES = ("image-min", "image-max")
_PATIENT = ("full_name", "other_names", "identification", "other_ids", "birthdate")
_TIME_UNITS = {"ms": "msec", "msec": "msec", "milliseconds": "msec"}


class _Variable(NamedTuple):
    values: np.ndarray
    axes: tuple[str, ...]
    attributes: Mapping[str, Any]


def read(path: Path, room: voxels.Room) -> Contents:
    with parsing(path, "MINC"):
        with voxels.opened(path, packing := voxels.packing_of(path)) as file:
            magic = file.read(4)
        if magic == b"\x89HDF" and packing:
            raise MedGPUError(f"{path} is a MINC 2 file that has been compressed as a whole. Unpack it.")
        variables = _from_hdf5(path, room) if magic == b"\x89HDF" else _from_netcdf(path, packing)
        axes = variables["image"].axes
        space = [axis for axis in axes if axis in _SPACE]
        if len(space) < 2:
            raise MedGPUError(f"{path} has fewer than two spatial axes, so it is no image.")
        affine, data = _affine(space, variables, path), _real_values(variables, room)
        order = [axis for axis in axes if axis not in (*space, "time")] + [axis for axis in axes if axis == "time"]
        data = data.transpose([axes.index(axis) for axis in order + space])
        if order:
            data = data[(..., *[None] * (("time" not in axes) + 3 - len(space)), *[slice(None)] * len(space))]
        step, unit = _time_step(variables.get("time")) if "time" in axes else (0.0, "sec")

    def make(values: Array, name: str) -> Volume:
        tr, notes = repetition_time(step, unit, name) if values.ndim == 4 else (None, [])
        return Volume(values, affine, tr=tr, name=name, notes=notes)

    colour = "vector_dimension" in axes and variables["image"].values.dtype == data.dtype == np.uint8
    about = variables["patient"].attributes if "patient" in variables else {}
    patient = [_text(about.get(key, "")) for key in _PATIENT]
    return Contents(split(data, stem(path), make, room, colour=colour), patient)


def _from_hdf5(path: Path, room: voxels.Room) -> dict[str, _Variable]:
    import h5py

    variables = {}
    with h5py.File(path, "r") as file:
        for group in (file["minc-2.0/dimensions"], file["minc-2.0/image/0"]):
            for name in group.keys() & {*_SPACE, *_RANGES, "time", "image"}:
                item = group[name]
                if item.dtype.kind not in "iuf":
                    raise TypeError
                values = room.take(item.shape, item.dtype, path)
                item.read_direct(values)
                axes = _text(item.attrs.get("dimorder", "")).split(",")[: item.ndim]
                variables[name] = _Variable(values, tuple(axes), dict(item.attrs))
        if (patient := file.get("minc-2.0/info/patient")) is not None:
            variables["patient"] = _Variable(np.empty(0), (), dict(patient.attrs))
    return variables


def _from_netcdf(path: Path, packing: voxels.Packing) -> dict[str, _Variable]:
    from scipy.io import netcdf_file

    with voxels.opened(path, packing) as file:
        found = netcdf_file(_Checked(file, path, packing), mmap=False).variables
        variables = {name: _Variable(item.data, item.dimensions, item._attributes) for name, item in found.items()}
        if packing:  # reaching the end checks the checksum
            file.seek(sum(item.values.nbytes for item in variables.values()) + voxels.CHUNK_BYTES)
    values, axes, attributes = variables["image"]
    sign = _text(attributes.get("signtype", "unsigned" if values.itemsize == 1 else "signed__"))
    if values.dtype.kind == "i" and sign == "unsigned":  # NetCDF has only signed integers
        variables["image"] = _Variable(values.view(f">u{values.itemsize}"), axes, attributes)
    return variables


class _Checked:
    """A file that refuses a read of more than it or the memory can hold."""

    closed = True  # or SciPy would close it

    def __init__(self, file: Any, path: Path, packing: voxels.Packing) -> None:
        self._file, self._path, self.seek, self.tell = file, path, file.seek, file.tell
        self._most = path.stat().st_size * voxels.BEST_COMPRESSION[packing]

    def read(self, size: int) -> bytes:
        if 0 <= (size := int(size)) <= self._most:
            if size > voxels.CHUNK_BYTES:
                voxels.check_fits((size,), np.dtype(np.uint8), self._path)
            if len(content := self._file.read(size)) == size:
                return content
        raise MedGPUError(f"{self._path} is truncated or damaged: its header claims more than the file holds. {AGAIN}")


def _affine(space: list[str], variables: Mapping[str, _Variable], path: Path) -> np.ndarray:
    affine = np.eye(4)
    for column, axis in enumerate([*space[::-1], *(axis for axis in _SPACE if axis not in space)]):
        about = variables[axis].attributes if axis in variables else {}
        if _text(about.get("spacing", "")) == "irregular":
            raise MedGPUError(f"The slices of {path} are unevenly spaced. Put them on a grid with mincresample.")
        direction = np.asarray(about.get("direction_cosines", np.eye(3)[_SPACE.index(axis)]), np.float64)
        affine[:3, column] = direction * _number(about.get("step", 1))
        affine[:3, 3] += direction * _number(about.get("start", 0))
    return affine


def _real_values(variables: Mapping[str, _Variable], room: voxels.Room) -> Array:
    """Integers span their valid range, which stands for a real range that may differ from slice to slice."""
    values, axes, about = variables["image"]
    if values.dtype.kind == "f" or not all(name in variables for name in _RANGES):
        return voxels.scaled(values, room)
    limits = np.iinfo(values.dtype)
    valid = about.get("valid_range", (about.get("valid_min", limits.min), about.get("valid_max", limits.max)))
    first, last = sorted(map(_number, valid))
    low, high = (
        item.values.reshape(
            [length if axis in item.axes else 1 for axis, length in zip(axes, values.shape, strict=True)]
        )
        for item in (variables[name] for name in _RANGES)
    )
    slope = (high.astype(np.float64) - low) / (last - first or 1)
    return voxels.scaled(values, room, slope, low - first * slope)


def _time_step(time: _Variable | None) -> tuple[float, str]:
    if time is None:
        return 0.0, "sec"
    unit = _TIME_UNITS.get(_text(time.attributes.get("units", "")), "sec")
    if _text(time.attributes.get("spacing", "")) != "irregular":
        return _number(time.attributes.get("step", 0)), unit
    steps = np.diff(time.values.ravel())
    return float(steps[0]) if len(steps) and np.allclose(steps, steps[0], rtol=1e-3) else 0.0, unit


def _text(value: object) -> str:
    return value.decode("latin-1") if isinstance(value, bytes) else str(value)


def _number(value: Any) -> float:
    return float(np.asarray(value).item())
