"""AFNI's HEAD/BRIK pairs. nibabel parses the header; its images take neither mixed types nor old headers."""

import io
import re
from pathlib import Path

import numpy as np
from nibabel.brikhead import parse_AFNI_header

from napari_medgpu.compute import Array
from napari_medgpu.core.volume import Header, Volume
from napari_medgpu.errors import MedGPUError
from napari_medgpu.io.formats import intents, voxels
from napari_medgpu.io.formats.faults import damaged, parsing
from napari_medgpu.io.formats.headers import repetition_time
from napari_medgpu.io.formats.nifti_timing import SECONDS, with_offset
from napari_medgpu.io.formats.parts import Contents, split
from napari_medgpu.io.formats.text_headers import LPS_TO_RAS, whole_text
from napari_medgpu.io.names import halves, stem

_ATTRIBUTE_START = re.compile(r"\n(?=type\s*=\s*\w+-attribute)")
_COUNT = re.compile(r"name\s*=\s*(\w+)\s+count\s*=\s*(\d+)")
_TYPES = {0: "u1", 1: "i2", 2: "i4", 3: "f4", 4: "f8", 5: "c8"}
_RGB = 6
_TIME_UNITS = {77001: "msec", 77002: "sec"}
_TALAIRACH_VIEW = 2


def read(path: Path, allocator: voxels.Allocator) -> Contents:
    header_path, data_path = halves(path)
    with parsing(header_path, "AFNI"):
        numbers, texts = _attributes(header_path)
        count = int(numbers["DATASET_RANK"][1])
        shape = voxels.checked_shape((count, *numbers["DATASET_DIMENSIONS"][2::-1]), header_path)
        order = ">" if texts.get("BYTEORDER_STRING") == "MSB_FIRST" else "<"
        codes = [int(code) for code in numbers.get("BRICK_TYPES", [1])]
        if colour := set(codes) == {_RGB}:
            values = voxels.stored(data_path, (*shape, 3), np.dtype("u1"), allocator, voxels.packing_of(data_path))[0]
            data = np.moveaxis(values, -1, 0)
        else:
            values = _bricks(data_path, shape, [np.dtype(order + _TYPES[code]) for code in codes], allocator)
            factors = numbers.get("BRICK_FLOAT_FACS", np.zeros(1))[:count]
            data = voxels.scaled(values, allocator, np.where(factors == 0, 1, factors).reshape(-1, 1, 1, 1))
        affine = _affine(numbers)
        header = _header(numbers, texts, count)
        first = step = 0.0
        unit = "sec"
        slice_times = None
        if count > 1 and "TAXIS_FLOATS" in numbers and (code := int(numbers["TAXIS_NUMS"][2])) in _TIME_UNITS:
            first, step = numbers["TAXIS_FLOATS"][:2].tolist()
            unit = _TIME_UNITS[code]
            offsets = numbers.get("TAXIS_OFFSETS", np.zeros(0))
            if numbers["TAXIS_NUMS"][1] == len(offsets) == shape[1] and np.isfinite(offsets).all():
                slice_times = (offsets / (1000 if unit == "msec" else 1)).tolist()
                header = header.with_slice_axis(2)

    def make(part: Array, name: str) -> Volume:
        tr, notes = repetition_time(step, unit, name)
        volume = Volume(part, affine, tr=tr, slice_times=slice_times, name=name, header=header, notes=notes)
        return with_offset(volume, first * SECONDS[unit])

    return Contents(split(data, stem(path), make, allocator, colour=colour))


def _attributes(path: Path) -> tuple[dict[str, np.ndarray], dict[str, str]]:
    text = whole_text(path).strip()
    if text.startswith("<"):
        raise MedGPUError(f"{path} is in AFNI's XML form, which is not read. Convert it with 3dAFNItoNIFTI.")
    # nibabel wants an empty line between two attributes, and nowhere else.
    text = _ATTRIBUTE_START.sub("\n\n", re.sub(r"\n\s*", "\n", text))
    attributes = parse_AFNI_header(io.StringIO(text))
    texts = {name: value for name, value in attributes.items() if isinstance(value, str)}
    numbers = {name: np.array(attributes[name], np.float64, ndmin=1) for name in attributes.keys() - texts}
    for name, count in _COUNT.findall(text):
        if name in numbers and len(numbers[name]) != int(count):
            raise damaged(path, "an attribute has not as many numbers as it says")
    return numbers, texts


def _bricks(path: Path, shape: tuple[int, ...], dtypes: list[np.dtype], allocator: voxels.Allocator) -> np.ndarray:
    packing = voxels.packing_of(path)
    if len(set(dtypes)) == 1:
        return voxels.stored(path, shape, dtypes[0], allocator, packing)[0]
    widths = np.array([dtype.itemsize for dtype in dtypes])
    content = voxels.stored(path, (widths.sum(), *shape[1:]), np.dtype("u1"), allocator, packing)[0]
    values = allocator.take(shape, np.result_type(*set(dtypes)), path)
    for frame, brick, dtype in zip(values, np.split(content, widths.cumsum()[:-1]), dtypes, strict=True):
        frame[:] = brick.reshape(-1).view(dtype).reshape(shape[1:])
    return values


def _affine(numbers: dict[str, np.ndarray]) -> np.ndarray:
    affine = np.diag([0.0, 0, 0, 1])
    if "IJK_TO_DICOM_REAL" in numbers:  # the true place, with any tilt
        affine[:3] = numbers["IJK_TO_DICOM_REAL"].reshape(3, 4)
    else:
        rows = numbers["ORIENT_SPECIFIC"][:3].astype(int) // 2
        affine[rows, range(3)] = numbers["DELTA"][:3]
        affine[rows, 3] = numbers["ORIGIN"][:3]
    return LPS_TO_RAS @ affine


def _header(numbers: dict[str, np.ndarray], texts: dict[str, str], count: int) -> Header:
    space = 1
    if numbers.get("SCENE_DATA", [0])[0] == _TALAIRACH_VIEW:
        space = 4 if texts.get("TEMPLATE_SPACE", "").startswith("MNI") else 3
    if texts.keys() & {"VALUE_LABEL_DTABLE", "ATLAS_LABEL_TABLE"}:
        return Header(space, intent_code=intents.LABELS)
    statistic = numbers.get(
        "BRICK_STATAUX", np.zeros(0)
    )  # the brick, NIfTI's code, and the parameters after their count
    if count == 1 and len(statistic) >= 3 and statistic[1] in intents.STATISTICS:
        first, second, third = [*statistic[3:].tolist(), 0.0, 0.0, 0.0][:3]
        return Header(space, intent_code=int(statistic[1]), intent_parameters=(first, second, third))
    return Header(space)
