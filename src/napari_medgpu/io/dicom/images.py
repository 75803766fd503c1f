"""One file's header, as the planes that it holds: a classic slice, a mosaic's tiles or an enhanced file's frames."""

import math
import re
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import pydicom
from pydicom.dataelem import RawDataElement
from pydicom.uid import UID, ExplicitVRLittleEndian, ImplicitVRLittleEndian, MediaStorageDirectoryStorage

from napari_medgpu.compute.memory import format_size
from napari_medgpu.io.dicom import frames, siemens
from napari_medgpu.io.dicom.planes import Damaged, Plane, as_list, as_number, normal_of, plane_of
from napari_medgpu.io.privacy import IDENTIFYING, identifiers, reveals

_PIXEL_TAGS = (0x7FE00010, 0x7FE00008, 0x7FE00009)
_LARGEST_READ = 1 << 16  # bytes; longer values are passed over until they are asked for
_BEST_COMPRESSION = 10_000  # an empty CT slice shrinks about 3,000-fold in JPEG 2000
_GE_COMPONENTS = {1: "phase", 2: "real", 3: "imaginary"}


@dataclass(eq=False)
class Image:
    """What a file's header says. Of its free text, only a description that names nobody is kept for use."""

    path: Path
    uid: str
    series: str
    series_number: int | None
    study: tuple[str, str]
    modality: str
    description: str
    private: frozenset[str] = field(repr=False)
    instance: int | None
    acquisition: int | None
    derived: bool = False
    is_diffusion: bool = False
    is_localiser: bool = False
    shape: tuple[int, int] = (0, 0)
    tiles_across: int = 0
    """Of a mosaic; otherwise 0."""
    planes: list[Plane] = field(default_factory=list)
    fault: str | None = None
    colour: bool = False


def open_dataset(path: Path) -> pydicom.FileDataset:
    try:
        with path.open("rb") as file:
            dataset = frames.read_file(file, _LARGEST_READ)
        if "TransferSyntaxUID" not in dataset.file_meta:  # an old file, with no preamble
            implicit = dataset.original_encoding[0]
            dataset.file_meta.TransferSyntaxUID = ImplicitVRLittleEndian if implicit else ExplicitVRLittleEndian
    except PermissionError:
        raise Damaged("may not be read") from None
    except Exception:  # pydicom reports damage in many ways
        raise Damaged("is truncated or corrupt") from None
    return dataset


def describe(dataset: pydicom.FileDataset, path: Path) -> Image | None:
    """None for a report, an index or another object without pixels. A fault that leaves the series known is `fault`."""
    try:
        kind = UID(str(dataset.get("SOPClassUID") or dataset.file_meta.get("MediaStorageSOPClassUID") or ""))
        has_pixels = any(tag in dataset for tag in _PIXEL_TAGS)
        is_image = has_pixels or "Image Storage" in kind.name or "BitsAllocated" in dataset
        if not is_image and ("SOPInstanceUID" in dataset or kind == MediaStorageDirectoryStorage):
            return None
        if not has_pixels and "InstanceNumber" not in dataset:  # its series, which comes before, may be cut short
            raise ValueError
        image = _identity(dataset, path)
    except Exception:
        raise Damaged("is truncated or corrupt") from None
    try:
        _add_planes(image, dataset)
    except Damaged as error:
        image.fault = str(error)
    except Exception:
        image.fault = "has a damaged header"
    return image


def _identity(dataset: pydicom.FileDataset, path: Path) -> Image:
    others = [item.get("PatientID") for item in dataset.get("OtherPatientIDsSequence") or ()]
    private = identifiers(filter(None, [*map(dataset.get, IDENTIFYING), *others]))
    description = str(dataset.get("SeriesDescription") or dataset.get("ProtocolName") or "")
    modality = str(dataset.get("Modality") or "")
    return Image(
        path=path,
        uid=str(dataset.get("SOPInstanceUID") or ""),
        series=str(dataset.get("SeriesInstanceUID") or ""),
        series_number=_whole(dataset.get("SeriesNumber")),
        study=(str(dataset.get("StudyInstanceUID") or ""), str(dataset.get("FrameOfReferenceUID") or "")),
        modality=modality if re.fullmatch("[A-Z]{2}|RTDOSE", modality) else "DICOM",
        description="" if reveals(description, private) else description[:64],
        private=private,
        instance=_whole(dataset.get("InstanceNumber")),
        acquisition=_whole(dataset.get("AcquisitionNumber")),
    )


def _add_planes(image: Image, dataset: pydicom.FileDataset) -> None:
    count = _checked_frame_count(dataset, image.path)
    kinds = as_list(dataset.get("ImageType"))
    image.shape, image.derived = (dataset.Rows, dataset.Columns), "DERIVED" in kinds
    image.is_diffusion = "DIFFUSION" in kinds and not image.derived
    image.is_localiser = "LOCALIZER" in kinds
    overall = cache(dataset.get)
    if dataset.get("SamplesPerPixel", 1) != 1 or dataset.get("PhotometricInterpretation") == "PALETTE COLOR":
        image.colour = True
    elif described := frames.fields_of(dataset, "PerFrameFunctionalGroupsSequence"):
        if len(described) != count:
            raise Damaged(f"describes {len(described)} frames but claims {count}")
        shared = next(iter(frames.fields_of(dataset, "SharedFunctionalGroupsSequence")), {})
        image.planes = [plane_of(index, shared | own, overall, image.modality) for index, own in enumerate(described)]
    else:
        plane = plane_of(0, {}, overall, image.modality)
        if image.modality == "MR" and (kind := siemens.private_numbers(dataset, 0x0043, "GEMS_PARM_01", 0x2F, "<i2")):
            plane = replace(plane, component=_GE_COMPONENTS.get(int(kind[0]), plane.component))
        if "GRID" in kinds:
            raise Damaged("is a grid of slices from a UIH scanner, which dcm2niix can convert")
        if "MOSAIC" in kinds:
            _add_tiles(image, plane, dataset)
        else:
            image.planes = [plane] if count == 1 else _plain_frames(plane, count, dataset)


def _checked_frame_count(dataset: pydicom.FileDataset, path: Path) -> int:
    """The number of frames, once it is known that the file can hold them."""
    tag = next((tag for tag in _PIXEL_TAGS if tag in dataset), None)
    if tag is None:
        raise Damaged("is truncated: it has no pixels")
    pixels, size = dataset.get_item(tag, keep_deferred=True), path.stat().st_size
    assert isinstance(pixels, RawDataElement)
    count = int(dataset.get("NumberOfFrames") or 1)
    needed = count * dataset.Rows * dataset.Columns * dataset.BitsAllocated // 8
    if needed <= 0:
        raise Damaged("has a damaged header")
    if pixels.length == frames.UNDEFINED_LENGTH:
        held = size * _BEST_COMPRESSION if count * 8 < size else 0  # each compressed frame has a tag of 8 bytes
    elif dataset.file_meta.TransferSyntaxUID.is_deflated:
        held = pixels.length
    else:
        held = min(pixels.length, size - pixels.value_tell)
    if needed > held:
        claim = f"{dataset.Columns}x{dataset.Rows}x{count} pixels ({format_size(needed)})"
        raise Damaged(f"is truncated or damaged: its header claims {claim}, more than it holds")
    return count


def _add_tiles(image: Image, whole: Plane, dataset: pydicom.FileDataset) -> None:
    """A mosaic's position is that of a slice as large as the whole picture, centred on its first tile."""
    count, normal, times = siemens.mosaic_layout(dataset)
    across = math.isqrt(max(count, 1) - 1) + 1
    if count < 1 or whole.corner is None or dataset.Rows % across or dataset.Columns % across:
        raise Damaged(
            "is a mosaic that does not say how many slices it holds, as happens when private fields are removed"
        )
    image.tiles_across, image.shape = across, (dataset.Rows // across, dataset.Columns // across)
    margin = (np.array([dataset.Columns, dataset.Rows]) - image.shape[::-1]) / 2
    through = normal_of(whole)
    if normal is None and np.abs(through).argmax() == 0:
        raise Damaged("is a sagittal mosaic that does not say on which side it begins, as its CSA header was removed")
    step = through * whole.thickness * (-1 if normal is not None and through @ normal < 0 else 1)
    first = whole.corner + margin @ whole.steps
    image.planes = [
        replace(whole, index=index, corner=first + index * step, slice_time=times[index] if times else None)
        for index in range(count)
    ]


def _plain_frames(first: Plane, count: int, dataset: pydicom.FileDataset) -> list[Plane]:
    """Frames without descriptions of their own: a film if they have a duration, and otherwise slices."""
    if duration := as_number(dataset.get("FrameTime")):
        return [replace(first, index=index, trigger_time=index * duration / 1000) for index in range(count)]
    offsets = np.array(dataset.get("GridFrameOffsetVector") or np.arange(count) * first.thickness, float)
    moves = (offsets.reshape(count, 1) - offsets[0]) * normal_of(first)
    return [
        replace(first, index=index, corner=None if first.corner is None else first.corner + move)
        for index, move in enumerate(moves)
    ]


def _whole(value: Any) -> int | None:
    return None if (number := as_number(value)) is None else int(number)
