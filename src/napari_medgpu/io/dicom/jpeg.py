"""Lossless JPEG and JPEG-LS, which archives often use and pydicom cannot unpack alone.

Each frame is wrapped as a slice of a made-up series, so dcm2niix only decodes, and no header is ever copied.
"""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pydicom
from pydicom import uid
from pydicom.encaps import encapsulate, generate_frames

from napari_medgpu.errors import MedGPUError
from napari_medgpu.io.dicom import converter
from napari_medgpu.io.files import load

SYNTAXES = (uid.JPEGLossless, uid.JPEGLosslessSV1, uid.JPEGLSLossless, uid.JPEGLSNearLossless)

_END = b"\xff\xd9"


@dataclass(frozen=True, eq=False)
class Packed:
    """The frames of one file."""

    frames: list[bytes]
    syntax: uid.UID
    shape: tuple[int, int]
    bits_allocated: int
    bits_stored: int
    signed: bool


def frames_of(dataset: pydicom.FileDataset) -> Packed:
    count = int(dataset.get("NumberOfFrames") or 1)
    frames = list(generate_frames(dataset.PixelData, number_of_frames=count))
    if len(frames) != count or any(_END not in frame[-8:] for frame in frames) or dataset.BitsAllocated not in (8, 16):
        raise ValueError("incomplete frames")
    syntax, shape = dataset.file_meta.TransferSyntaxUID, (dataset.Rows, dataset.Columns)
    bits = min(dataset.BitsStored, dataset.BitsAllocated)
    return Packed(frames, syntax, shape, dataset.BitsAllocated, bits, bool(dataset.PixelRepresentation))


def unpack(files: list[Packed], name: str) -> list[np.ndarray]:
    """The (frames, rows, columns) values of each file."""
    frames = [(file, frame) for file in files for frame in file.frames]
    try:
        with converter.workspace() as folder:
            for number, (file, frame) in enumerate(frames):
                _write_slice(file, frame, number, folder / "in" / f"{number}.dcm")
            (output,) = converter.convert(folder)
            values = np.array(load(output).data).reshape(len(frames), *files[0].shape)[:, ::-1]
    except OSError as error:
        raise MedGPUError(
            f"DICOM series {name} cannot be unpacked in the temporary folder: {error.strerror}."
        ) from None
    except (ValueError, MedGPUError):
        raise MedGPUError(f"The compressed pixels of DICOM series {name} are damaged. Export it again.") from None
    ends = np.cumsum([len(file.frames) for file in files])
    return [_stored_bits(part, file) for part, file in zip(np.split(values, ends[:-1]), files, strict=True)]


def _stored_bits(values: np.ndarray, file: Packed) -> np.ndarray:
    unused = file.bits_allocated - file.bits_stored
    return values.astype(f"{'i' if file.signed else 'u'}{file.bits_allocated // 8}") << unused >> unused


def _write_slice(file: Packed, frame: bytes, number: int, path: Path) -> None:
    dataset = pydicom.Dataset()
    dataset.file_meta = pydicom.FileMetaDataset()
    dataset.file_meta.TransferSyntaxUID = file.syntax
    dataset.SOPClassUID, dataset.SOPInstanceUID, dataset.Modality = uid.CTImageStorage, f"2.25.{number + 2}", "CT"
    dataset.SeriesInstanceUID, dataset.SeriesNumber, dataset.InstanceNumber = "2.25.1", 1, number + 1
    dataset.ImagePositionPatient, dataset.ImageOrientationPatient = [0, 0, number], [1, 0, 0, 0, 1, 0]
    dataset.PixelSpacing, dataset.SliceThickness = [1, 1], 1
    dataset.SamplesPerPixel, dataset.PhotometricInterpretation, dataset.PixelRepresentation = 1, "MONOCHROME2", 0
    dataset.Rows, dataset.Columns = file.shape
    dataset.BitsAllocated = dataset.BitsStored = file.bits_allocated
    dataset.HighBit = file.bits_allocated - 1
    dataset.add_new("PixelData", "OB", encapsulate([frame]))
    dataset.save_as(path, enforce_file_format=True)
