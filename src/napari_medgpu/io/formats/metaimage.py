"""ITK's MetaImage files: .mha, and .mhd with its data files."""

from pathlib import Path

import numpy as np

from napari_medgpu.compute import Array
from napari_medgpu.core.volume import Header, Volume
from napari_medgpu.errors import MedGPUError
from napari_medgpu.io.formats import voxels
from napari_medgpu.io.formats.faults import AGAIN, damaged, parsing
from napari_medgpu.io.formats.headers import no_orientation, repetition_time
from napari_medgpu.io.formats.parts import Contents, split
from napari_medgpu.io.formats.text_headers import (
    LPS_TO_RAS,
    completed,
    data_files,
    intent_in,
    lines_of,
    numbers,
    values_in,
)
from napari_medgpu.io.metadata.privacy import patient_in
from napari_medgpu.io.names import stem

_TYPES = {
    **{"CHAR": "i1", "SHORT": "i2", "INT": "i4", "LONG": "i4", "LONG_LONG": "i8", "FLOAT": "f4", "DOUBLE": "f8"},
    **{"UCHAR": "u1", "USHORT": "u2", "UINT": "u4", "ULONG": "u4", "ULONG_LONG": "u8"},
}
_SYNONYMS = {
    **{"position": "offset", "origin": "offset", "orientation": "transformmatrix", "rotation": "transformmatrix"},
    "elementbyteordermsb": "binarydatabyteordermsb",
}


def read(path: Path, allocator: voxels.Allocator) -> Contents:
    with parsing(path, "MetaImage"):
        fields, files, start = _header(path)
        count = int(fields["ndims"])
        sizes = voxels.checked_shape([int(size) for size in fields["dimsize"].split()], path)
        if not 2 <= count == len(sizes):
            raise damaged(path, "DimSize must have a number for each of two or more axes")
        channels = int(fields.get("elementnumberofchannels", 1))
        kind = _TYPES[fields["elementtype"].upper().removeprefix("MET_").removesuffix("_ARRAY")]
        dtype = np.dtype((">" if _is_true(fields, "binarydatabyteordermsb") else "<") + kind)
        spacing = numbers(fields.get("elementspacing", fields.get("elementsize", "1 " * count)), count)
        origin = numbers(fields.get("offset", "0 " * count), count)
        oriented = "transformmatrix" in fields
        axes = numbers(fields["transformmatrix"], count**2).reshape(count, count) if oriented else np.eye(count)
        affine = LPS_TO_RAS @ completed((axes.T * spacing)[:3, :3], origin[:3])
        skip = int(fields.get("headersize", 0))
        values = values_in(
            files,
            (*sizes[::-1], channels),
            dtype,
            allocator,
            "zlib" if _is_true(fields, "compresseddata") else None,
            starts=[skip if skip > 0 else start] * len(files),
            skip=min(skip, 0),
            is_text=not _is_true(fields, "binarydata", "true"),
        )
    values = values[..., 0] if channels == 1 else np.moveaxis(values[(None,) * (4 - count)], -1, 0)
    code, parameters = intent_in(fields)
    header = Header(sform_code=int(oriented), intent_code=code, intent_parameters=parameters)

    def make(data: Array, name: str) -> Volume:
        tr, notes = repetition_time(spacing[3], "unknown", name) if data.ndim == 4 and count > 3 else (None, [])
        return Volume(
            data,
            affine,
            tr=tr,
            name=name,
            header=header,
            notes=notes + ([no_orientation(name)] if not oriented else []),
        )

    volumes = split(voxels.scaled(values, allocator), stem(path), make, allocator, colour=channels > 1 and kind == "u1")
    return Contents(volumes, patient_in(fields))


def _header(path: Path) -> tuple[dict[str, str], list[Path], int]:
    """The fields, the files that hold the voxels, and the byte at which they start."""
    fields = {}
    with path.open("rb") as file:
        for line in (lines := lines_of(file, path)):
            key, _, value = (part.strip() for part in line.partition("="))
            fields[_SYNONYMS.get(key.lower(), key.lower())] = value
            if key.lower() == "elementdatafile":  # always the last
                if value.upper() == "LOCAL":
                    return fields, [path], file.tell()
                files = data_files(value, lines, path)
                if len(files) == 1 and any(line.partition("=")[2] for line in lines):
                    raise damaged(path, "ElementDataFile must be its last line")
                return fields, files, 0
    raise MedGPUError(f"{path} is not a MetaImage, or its header is cut short. {AGAIN}")


def _is_true(fields: dict[str, str], key: str, default: str = "false") -> bool:
    return {"true": True, "t": True, "1": True, "false": False, "f": False, "0": False}[
        fields.get(key, default).lower()
    ]
