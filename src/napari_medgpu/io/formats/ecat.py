"""ECAT 7 images, from Siemens and CTI PET scanners. nibabel interprets the headers, and scales and turns the frames."""

from pathlib import Path
from typing import IO, Any

import numpy as np
from nibabel import ecat

from napari_medgpu.compute import Array
from napari_medgpu.core.volume import Header, Volume
from napari_medgpu.errors import MedGPUError
from napari_medgpu.io.formats import voxels
from napari_medgpu.io.formats.faults import AGAIN, parsing, too_short
from napari_medgpu.io.formats.headers import LONGEST_TR
from napari_medgpu.io.formats.parts import Contents, split
from napari_medgpu.io.names import stem

_IMAGES = (2, 6, 7, 10)  # of the file types. The others are sinograms, polar maps and corrections
_TYPES = {1: "u1", 5: "f4", 6: "i2", 7: "i4"}  # the others are a VAX's
_EXISTS = (1, 2)  # of a matrix's states
_BED_AND_PLANE = 0x00FFF600  # the bits of a matrix's number that are not its frame or gate
_HEAD_FIRST_SUPINE = 3
_MOST_LIST_BLOCKS = 2000  # each lists 31 frames


def read(path: Path, allocator: voxels.Allocator) -> Contents:
    with parsing(path, "ECAT 7"), path.open("rb") as file:
        start = file.read(ecat.BLOCK_SIZE)
        if not start.startswith(b"MATRIX7"):
            raise MedGPUError(f"{path} is not an ECAT 7 image. If it is ECAT 6, convert it to NIfTI first. {AGAIN}")
        header = ecat.EcatHeader(start, ">" if start[46] == 0 else "<")  # by its version, which is below 256
        if header["file_type"] not in _IMAGES:
            raise MedGPUError(f"{path} holds a sinogram or other ECAT data that are no image. Reconstruct it first.")
        header["ecat_calibration_factor"] = header["ecat_calibration_factor"] or 1  # 0 where it is not calibrated
        frames = _frames(header, file, path)
        values = allocator.take((len(frames.subheaders), *frames.get_shape()[::-1]), np.dtype(np.float32), path)
        for number, frame in enumerate(values):
            frame[:] = frames.data_from_fileobj(number).T
        affine = frames.get_frame_affine()
    starts, durations = (
        [int(about[name]) / 1000 for about in frames.subheaders] for name in ("frame_start_time", "frame_duration")
    )
    steps = np.diff(starts)
    is_even = len(steps) and 0 < steps[0] <= LONGEST_TR and np.allclose([*steps, *durations], steps[0], rtol=1e-3)
    oriented = header["patient_orientation"] == _HEAD_FIRST_SUPINE
    acquisition = {"Modality": "PT", "FrameTimesStart": starts, "FrameDuration": durations}
    kept = Header(sform_code=int(oriented), acquisition=acquisition)

    def make(data: Array, name: str) -> Volume:
        guess = f"The header of {name} does not say head first and supine, so its axes, left and right are a guess."
        tr = round(float(steps[0]), 3) if is_even else None
        return Volume(data, affine, tr=tr, name=name, header=kept, notes=[] if oriented else [guess])

    patient = [header[name].item().partition(b"\0")[0].decode("latin-1") for name in ("patient_name", "patient_id")]
    return Contents(split(values, stem(path), make, allocator), patient)


def _frames(header: Any, file: IO[bytes], path: Path) -> Any:
    """nibabel's reader of the frames, in the order of their numbers. All lie on one grid and within the file."""
    listed = ecat.read_mlist(_FewReads(file), header.endianness)
    listed = listed[(listed[:, 0] > 0) & np.isin(listed[:, 3], _EXISTS)].astype(np.int64)
    listed = listed[listed[:, 0].argsort()]
    frames = ecat.EcatSubHeader(header, listed, file)
    shape = voxels.checked_shape(frames.get_shape()[::-1], path)
    for number, (about, row) in enumerate(zip(frames.subheaders, listed, strict=True)):
        if int(about["data_type"]) not in _TYPES:
            raise MedGPUError(f"{path} holds VAX or unknown numbers, which are not read. Convert it to NIfTI first.")
        dtype = np.dtype(_TYPES[int(about["data_type"])])
        if row[1] * ecat.BLOCK_SIZE + np.prod(shape) * dtype.itemsize > path.stat().st_size:
            raise too_short(path, (len(listed), *shape), dtype)
        is_elsewhere = (row[0] ^ listed[0, 0]) & _BED_AND_PLANE or frames.get_shape(number) != frames.get_shape()
        if is_elsewhere or not np.allclose(frames.get_frame_affine(number), frames.get_frame_affine()):
            raise MedGPUError(f"{path} holds several bed positions, planes or grids. Join them into one volume first.")
    return frames


class _FewReads:
    """A file that ends after some reads, since a damaged list of frames may lead back to itself."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self._left = _MOST_LIST_BLOCKS
        self.seek = file.seek

    def read(self, size: int) -> bytes:
        self._left -= 1
        return self._file.read(size if self._left >= 0 else 0)
