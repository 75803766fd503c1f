"""FreeSurfer's MGH and MGZ files. nibabel interprets the header."""

from pathlib import Path

import numpy as np
from nibabel.affines import apply_affine
from nibabel.freesurfer.mghformat import DATA_OFFSET, MGHHeader, footer_dtype, header_dtype

from napari_medgpu.compute import Array
from napari_medgpu.core.volume import Header, Volume
from napari_medgpu.errors import MedGPUError
from napari_medgpu.io.atomic import Stage
from napari_medgpu.io.formats import intents, voxels
from napari_medgpu.io.formats.faults import AGAIN, parsing
from napari_medgpu.io.formats.headers import no_orientation, repetition_time
from napari_medgpu.io.formats.parts import Contents, split
from napari_medgpu.io.names import image_suffix, stem

_LABELS_VERSION = 0x101  # FreeSurfer keeps an intent in the version's second byte
_SHORTEST_TR_MS = 10
_TYPES = tuple(map(np.dtype, (np.uint8, np.int16, np.int32, np.float32)))  # those that every version reads


def read(path: Path, allocator: voxels.Allocator) -> Contents:
    packing = voxels.packing_of(path)
    with voxels.opened(path, packing) as file:
        start = file.read(DATA_OFFSET)
    if len(start) < DATA_OFFSET or start[:2] + start[3:4] != b"\0\0\1":
        raise MedGPUError(f"{path} is not an MGH image, or its header is cut short. {AGAIN}")
    with parsing(path, "MGH"):
        fields = np.frombuffer(start, header_dtype, 1)[0]
        header = MGHHeader(start[: header_dtype.itemsize], check=False)
        dtype = header.get_data_dtype()
        affine = header.get_affine()
    values, footer = voxels.stored(path, fields["dims"][::-1], dtype, allocator, packing, skip=DATA_OFFSET)
    step = float(np.frombuffer(footer, ">f4", 1)[0]) if len(footer) >= 4 and len(values) > 1 else 0.0
    oriented = fields["goodRASFlag"] > 0
    kept = Header(sform_code=int(oriented), intent_code=intents.LABELS * int(fields["version"] == _LABELS_VERSION))

    def make(data: Array, name: str) -> Volume:
        tr, notes = repetition_time(step, "msec", name)
        if 0 < step < _SHORTEST_TR_MS:
            tr = None
            notes = [f"The header of {name} gives a TR of {step:g} ms, which is ignored: is it in s?"]
        return Volume(
            data, affine, tr=tr, name=name, header=kept, notes=notes + [no_orientation(name)] * int(not oriented)
        )

    return Contents(split(voxels.scaled(values, allocator), stem(path), make, allocator))


def write(volume: Volume, path: Path, stage: Stage) -> None:
    header = MGHHeader()
    dtype = _exact_type(volume, path)
    header.set_data_shape(volume.shape[::-1])
    header.set_data_dtype(dtype)
    header["delta"] = spacing = np.linalg.norm(volume.affine[:3, :3], axis=0)
    header["Mdc"] = (volume.affine[:3, :3] / spacing).T
    header["Pxyz_c"] = apply_affine(volume.affine, header["dims"][:3] / 2)
    header["tr"] = 1000 * (volume.tr or 0)
    with voxels.created(stage(path), volume.data.nbytes, compress=image_suffix(path) == ".mgz") as file:
        file.write(header.binaryblock[: header_dtype.itemsize].ljust(DATA_OFFSET, b"\0"))
        voxels.write_values(file, volume.data, dtype.newbyteorder(">"))
        file.write(header.binaryblock[-footer_dtype.itemsize :])


def _exact_type(volume: Volume, path: Path) -> np.dtype:
    own = volume.data.dtype
    if (wider := next((dtype for dtype in _TYPES if np.can_cast(own, dtype)), None)) is not None:
        return wider
    for dtype in _TYPES[2:] if own.kind in "iu" else _TYPES[:1:-1]:
        with np.errstate(all="ignore"):
            if all(_survives(part, dtype) for part in voxels.in_pieces(volume.data)):
                return dtype
    raise MedGPUError(
        f"Cannot write {path}: MGH has no type that holds the {own.name} values of {volume.name} exactly. "
        "Save it as .nii.gz or .nrrd, or convert it to float32 first."
    )


def _survives(values: np.ndarray, dtype: np.dtype) -> bool:
    narrow = values.astype(dtype)
    return all(np.array_equal(kept, values, equal_nan=True) for kept in (narrow, narrow.astype(values.dtype)))
