"""MINC 1, which is NetCDF, and MINC 2, which is HDF5. nibabel places and scales the voxels."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from nibabel.minc2 import Minc2File

from napari_medgpu.compute import Array
from napari_medgpu.core.volume import Volume
from napari_medgpu.errors import MedGPUError
from napari_medgpu.io.formats import voxels
from napari_medgpu.io.formats.faults import AGAIN, parsing
from napari_medgpu.io.formats.headers import repetition_time
from napari_medgpu.io.formats.parts import Contents, split
from napari_medgpu.io.names import stem

_SPACE = ("xspace", "yspace", "zspace")
_RANGES = ("image-min", "image-max")
_PLACE = ("direction_cosines", "step", "start")
_PATIENT = ("full_name", "other_names", "identification", "other_ids", "birthdate")
_TIME_UNITS = {"ms": "msec", "msec": "msec", "milliseconds": "msec"}


class _Variable(np.ndarray):
    """Values with their attributes, as h5py has them."""

    attrs: dict[str, Any]


def _variable(values: Any, attributes: Mapping[str, Any]) -> _Variable:
    variable = np.asarray(values).view(_Variable)
    variable.attrs = dict(attributes)
    return variable


def read(path: Path, allocator: voxels.Allocator) -> Contents:
    with parsing(path, "MINC"):
        with voxels.opened(path, packing := voxels.packing_of(path)) as file:
            magic = file.read(4)
        if magic == b"\x89HDF" and packing:
            raise MedGPUError(f"{path} is a MINC 2 file that has been compressed as a whole. Unpack it.")
        variables = _from_hdf5(path, allocator) if magic == b"\x89HDF" else _from_netcdf(path, packing)
        is_slice = variables["image"].ndim == 2
        image = variables["image"] = _with_three_axes(variables["image"], path)
        axes = _axes(image)
        minc = _interpreter(variables, path)
        affine = minc.get_affine()[:, [2, 1, 0, 3]]
        if _is_scaled(variables):
            data = voxels.converted(
                image.shape, np.result_type(image.dtype, np.float32), minc.get_scaled_data, allocator
            )
        else:
            data = voxels.scaled(np.asarray(image), allocator)
        order = sorted(axes, key=lambda axis: (axis in _SPACE, axis == "time"))
        data = data.transpose([axes.index(axis) for axis in order])
        if "time" not in axes and len(axes) > 3:
            data = data[..., None, :, :, :]
        data = data[0] if is_slice else data
        step, unit = _time_step(variables.get("time")) if "time" in axes else (0.0, "sec")

    def make(values: Array, name: str) -> Volume:
        tr, notes = repetition_time(step, unit, name) if values.ndim == 4 else (None, [])
        return Volume(values, affine, tr=tr, name=name, notes=notes)

    colour = "vector_dimension" in axes and image.dtype == data.dtype == np.uint8
    about = variables["patient"].attrs if "patient" in variables else {}
    patient = [_text(about.get(key, "")) for key in _PATIENT]
    return Contents(split(data, stem(path), make, allocator, colour=colour), patient)


def _from_hdf5(path: Path, allocator: voxels.Allocator) -> dict[str, _Variable]:
    import h5py

    variables = {}
    with h5py.File(path, "r") as file:
        for group in (file["minc-2.0/dimensions"], file["minc-2.0/image/0"]):
            for name in group.keys() & {*_SPACE, *_RANGES, "time", "image"}:
                item = group[name]
                if item.dtype.kind not in "iuf":
                    raise TypeError
                values = allocator.take(item.shape, item.dtype, path)
                item.read_direct(values)
                variables[name] = _variable(values, item.attrs)
        if (patient := file.get("minc-2.0/info/patient")) is not None:
            variables["patient"] = _variable(0, patient.attrs)
    return variables


def _from_netcdf(path: Path, packing: voxels.Packing) -> dict[str, _Variable]:
    from scipy.io import netcdf_file

    with voxels.opened(path, packing) as file:
        found = netcdf_file(_Checked(file, path, packing), mmap=False).variables
        variables = {
            name: _variable(item.data, item._attributes | {"dimorder": ",".join(item.dimensions).encode()})
            for name, item in found.items()
        }
        if packing:  # reaching the end checks the checksum
            file.seek(sum(item.nbytes for item in variables.values()) + voxels.CHUNK_BYTES)
    image = variables["image"]
    sign = _text(image.attrs.get("signtype", "unsigned" if image.itemsize == 1 else "signed__"))
    if image.dtype.kind == "i" and sign == "unsigned":  # NetCDF has only signed integers
        variables["image"] = _variable(image.view(f">u{image.itemsize}"), image.attrs)
    return variables


class _Checked:
    """A file that refuses a read of more than it or the memory can hold."""

    closed = True  # or SciPy would close it

    def __init__(self, file: Any, path: Path, packing: voxels.Packing) -> None:
        self._file = file
        self._path = path
        self.seek = file.seek
        self.tell = file.tell
        self._most = path.stat().st_size * voxels.BEST_COMPRESSION[packing]

    def read(self, size: int) -> bytes:
        if 0 <= (size := int(size)) <= self._most:
            if size > voxels.CHUNK_BYTES:
                voxels.check_fits((size,), np.dtype(np.uint8), self._path)
            if len(content := self._file.read(size)) == size:
                return content
        raise MedGPUError(f"{self._path} is truncated or damaged: its header claims more than the file holds. {AGAIN}")


def _with_three_axes(image: _Variable, path: Path) -> _Variable:
    axes = _axes(image)
    missing = [axis for axis in _SPACE if axis not in axes]
    if len(missing) > 1:
        raise MedGPUError(f"{path} has fewer than two spatial axes, so it is no image.")
    first = min(axes.index(axis) for axis in _SPACE if axis in axes)
    values = np.expand_dims(image, first) if missing else image
    return _variable(values, image.attrs | {"dimorder": ",".join([*axes[:first], *missing, *axes[first:]]).encode()})


def _interpreter(variables: Mapping[str, _Variable], path: Path) -> Any:
    """nibabel's reader, given MINC's defaults. By itself it refuses uneven frames and files that leave those out."""
    dimensions = {}
    for axis in _axes(variables["image"]):
        about = variables[axis].attrs if axis in _SPACE and axis in variables else {}
        if _text(about.get("spacing", "")) == "irregular":
            raise MedGPUError(f"The slices of {path} are unevenly spaced. Put them on a grid with mincresample.")
        dimensions[axis] = _variable(0, {key: np.squeeze(about[key]) for key in _PLACE if key in about})
    image = variables["image"]
    if image.dtype.kind != "f":
        limits = np.iinfo(image.dtype)
        ends = image.attrs.get("valid_min", limits.min), image.attrs.get("valid_max", limits.max)
        image.attrs["valid_range"] = sorted(map(_number, image.attrs.get("valid_range", ends)))
    ranges = {name: variables.get(name, _variable(0, {})) for name in _RANGES}
    for name, item in ranges.items():
        if item.ndim > 2 and image.dtype.kind != "f":
            raise MedGPUError(f"{path} has five axes and a scale for each slice. Convert it with mincreshape -float.")
        ranges[name] = _variable(item.astype(np.float64), {"dimorder": ",".join(_axes(item)).encode()})
    return Minc2File({"minc-2.0": {"dimensions": dimensions, "image": {"0": {"image": image, **ranges}}}})


def _is_scaled(variables: Mapping[str, _Variable]) -> bool:
    """Whether integers stand for other values than their own."""
    image = variables["image"]
    if image.dtype.kind == "f" or not all(name in variables for name in _RANGES):
        return False
    return any(np.any(variables[name] != end) for name, end in zip(_RANGES, image.attrs["valid_range"], strict=True))


def _axes(variable: _Variable) -> list[str]:
    return _text(variable.attrs.get("dimorder", "")).split(",")[: variable.ndim]


def _time_step(time: _Variable | None) -> tuple[float, str]:
    if time is None:
        return 0.0, "sec"
    unit = _TIME_UNITS.get(_text(time.attrs.get("units", "")), "sec")
    if _text(time.attrs.get("spacing", "")) != "irregular":
        return _number(time.attrs.get("step", 0)), unit
    steps = np.diff(np.asarray(time).ravel())
    return float(steps[0]) if len(steps) and np.allclose(steps, steps[0], rtol=1e-3) else 0.0, unit


def _text(value: object) -> str:
    return value.decode("latin-1") if isinstance(value, bytes) else str(value)


def _number(value: Any) -> float:
    return float(np.asarray(value).item())
