"""One file's header, as the planes that it holds: a classic slice, a mosaic's tiles or an enhanced file's frames."""

import math
import re
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cache, lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pydicom
from pydicom.dataelem import RawDataElement
from pydicom.uid import UID, ExplicitVRLittleEndian, ImplicitVRLittleEndian, MediaStorageDirectoryStorage

from napari_medgpu.compute.memory import format_size
from napari_medgpu.io.dicom import frames, headers, multiframe, siemens
from napari_medgpu.io.dicom.planes import Damaged, Plane, as_list, as_number, normal_of, plane_of
from napari_medgpu.io.metadata.privacy import IDENTIFYING, identifiers, reveals

_PIXEL_TAGS = (0x7FE00010, 0x7FE00008, 0x7FE00009)
_LARGEST_READ = 1 << 16  # bytes; longer values are passed over until they are asked for
_BEST_COMPRESSION = 10_000  # an empty CT slice shrinks about 3,000-fold in JPEG 2000
_JPEG_PADDING = 1024  # bytes
_GE_COMPONENTS = {1: "phase", 2: "real", 3: "imaginary"}
_WORDS = {
    "Manufacturer": "Manufacturer",
    "ManufacturersModelName": "ManufacturerModelName",
    "PatientPosition": "PatientPosition",
    "ConvolutionKernel": "ConvolutionKernel",
    "ScanningSequence": "ScanningSequence",
}
_NUMBERS = ("SliceThickness", "KVP", "GantryDetectorTilt", "MagneticFieldStrength", "FlipAngle")
_NOTED = (*_WORDS.values(), *_NUMBERS, "CardiacNumberOfImages", "PhotometricInterpretation")


class Stored(NamedTuple):
    """Where a file keeps the uncompressed pixels of its one picture."""

    offset: int
    dtype: str
    unused_bits: int


@dataclass(eq=False, slots=True)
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
    is_grid: bool = False
    """Whether it is UIH's kind of mosaic, which only dcm2niix takes apart."""
    is_outline: bool = False
    """Whether it holds several planes, of which only the first has been looked at. See `in_full`."""
    shape: tuple[int, int] = (0, 0)
    tiles_across: int = 0
    """Of a mosaic; otherwise 0."""
    planes: list[Plane] = field(default_factory=list)
    fault: str | None = None
    colour: bool = False
    has_lookup_table: bool = False
    is_clip: bool = False
    """Whether its frames are a scan of their own, whatever else its series holds."""
    stored: Stored | None = None
    noted: tuple[Any, ...] = field(default=(), repr=False)

    @property
    def fields(self) -> dict[str, Any]:
        """What the standard's fields say of the acquisition, in BIDS's terms. Words may still name the patient."""
        noted = dict(zip(_NOTED, self.noted, strict=True))
        fields: dict[str, Any] = {"Modality": self.modality, "SeriesNumber": self.series_number}
        fields |= {key: "\\".join(map(str, as_list(noted[name]))) for key, name in _WORDS.items() if noted[name]}
        fields |= {key: number for key in _NUMBERS if (number := as_number(noted[key]))}
        if (phases := _whole(noted["CardiacNumberOfImages"]) or 0) > 1:
            fields["CardiacNumberOfImages"] = phases
        if noted["PhotometricInterpretation"] == "MONOCHROME1":
            fields["PhotometricInterpretation"] = "MONOCHROME1"
        return fields


def image_in(path: Path) -> Image | None:
    """As `describe`, but quickly. Of a mosaic or an enhanced MR file it gives an outline."""
    if (fields := headers.quick_fields(path)) is not None:
        with suppress(Exception):  # `describe` tells what is wrong
            return _quickly(fields, path)
    return describe(open_dataset(path), path)


def in_full(image: Image) -> Image:
    """The image with all its planes, or with its `fault`."""
    if not image.is_outline:
        return image
    try:
        return describe(open_dataset(image.path), image.path) or replace(image, fault="has no pixels")
    except Damaged as error:
        return replace(image, fault=str(error))


def _quickly(fields: dict[str, Any], path: Path) -> Image:
    image = _identity(fields, path)
    kinds = _add_kind(image, fields)
    plane = plane_of(0, fields.get(headers.FIRST_FRAME, {}), fields.get, image.modality)
    plane.component = _GE_COMPONENTS.get(fields.get(headers.GE_COMPONENT, 0), plane.component)
    image.planes = [plane]
    image.is_outline = "MOSAIC" in kinds or headers.FIRST_FRAME in fields
    bits = fields["BitsAllocated"]
    if headers.PIXELS_AT in fields and bits in (8, 16, 32) and 0 < fields["BitsStored"] <= bits:
        dtype = f"<{'ui'[fields['PixelRepresentation']]}{bits // 8}"
        image.stored = Stored(fields[headers.PIXELS_AT], dtype, bits - fields["BitsStored"])
    return image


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


def _identity(dataset: pydicom.FileDataset | dict[str, Any], path: Path) -> Image:
    others = [item.get("PatientID") for item in dataset.get("OtherPatientIDsSequence") or ()]
    patient = tuple(map(str, filter(None, [*map(dataset.get, IDENTIFYING), *others])))
    private, description = _screened(
        patient, str(dataset.get("SeriesDescription") or dataset.get("ProtocolName") or "")
    )
    modality = str(dataset.get("Modality") or "")
    return Image(
        path=path,
        uid=str(dataset.get("SOPInstanceUID") or ""),
        series=str(dataset.get("SeriesInstanceUID") or ""),
        series_number=_whole(dataset.get("SeriesNumber")),
        study=(str(dataset.get("StudyInstanceUID") or ""), str(dataset.get("FrameOfReferenceUID") or "")),
        modality=modality if re.fullmatch("[A-Z]{2}|RTDOSE", modality) else "DICOM",
        description=description,
        private=private,
        instance=_whole(dataset.get("InstanceNumber")),
        acquisition=_whole(dataset.get("AcquisitionNumber")),
    )


@lru_cache(maxsize=16)
def _screened(patient: tuple[str, ...], description: str) -> tuple[frozenset[str], str]:
    """The patient's words, and the description unless it holds one."""
    private = identifiers(patient)
    return private, "" if reveals(description, private) else description[:64]


def _add_kind(image: Image, dataset: pydicom.FileDataset | dict[str, Any]) -> list[str]:
    """Note what kind of image it is, and return its ImageType."""
    kinds = as_list(dataset.get("ImageType"))
    image.shape = (int(dataset.get("Rows", 0)), int(dataset.get("Columns", 0)))
    image.derived = "DERIVED" in kinds
    image.is_diffusion = "DIFFUSION" in kinds and not image.derived
    image.is_localiser = "LOCALIZER" in kinds
    image.is_grid = "GRID" in kinds or "VFRAME" in kinds
    image.noted = tuple(map(dataset.get, _NOTED))
    return kinds


def _add_planes(image: Image, dataset: pydicom.FileDataset) -> None:
    count = _checked_frame_count(dataset, image.path)
    kinds = _add_kind(image, dataset)
    overall = cache(dataset.get)
    image.colour = overall("SamplesPerPixel", 1) != 1 or overall("PhotometricInterpretation") == "PALETTE COLOR"
    image.has_lookup_table = bool(overall("ModalityLUTSequence"))
    if described := frames.fields_of(dataset, "PerFrameFunctionalGroupsSequence"):
        if len(described) != count:
            raise Damaged(f"describes {len(described)} frames but claims {count}")
        shared = next(iter(frames.fields_of(dataset, "SharedFunctionalGroupsSequence")), {})
        image.planes = [plane_of(index, shared | own, overall, image.modality) for index, own in enumerate(described)]
    else:
        plane = plane_of(0, multiframe.nested_fields(dataset), overall, image.modality)
        if image.modality == "MR" and (kind := siemens.private_numbers(dataset, 0x0043, "GEMS_PARM_01", 0x2F, "<i2")):
            plane = replace(plane, component=_GE_COMPONENTS.get(int(kind[0]), plane.component))
        if "MOSAIC" in kinds:
            _add_tiles(image, plane, dataset)
        elif count == 1:
            image.planes = [plane]
        else:
            image.planes = multiframe.planes_of(plane, count, dataset)
            image.is_clip = True


def _checked_frame_count(dataset: pydicom.FileDataset, path: Path) -> int:
    """The number of frames, once it is known that the file can hold them."""
    tag = next((tag for tag in _PIXEL_TAGS if tag in dataset), None)
    if tag is None:
        raise Damaged("is truncated: it has no pixels")
    pixels = dataset.get_item(tag, keep_deferred=True)
    size = path.stat().st_size
    assert isinstance(pixels, RawDataElement)
    count = int(dataset.get("NumberOfFrames") or 1)
    needed = count * dataset.Rows * dataset.Columns * dataset.BitsAllocated // 8  # at least, if it has colours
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
    is_jpeg = "JPEG" in dataset.file_meta.TransferSyntaxUID.name
    if is_jpeg and headers.JPEG_END not in dataset[tag].value[-_JPEG_PADDING:]:  # dcm2niix would fill in the rest
        raise Damaged("is truncated: its compressed pixels have no end")
    return count


def _add_tiles(image: Image, whole: Plane, dataset: pydicom.FileDataset) -> None:
    """A mosaic's position is that of a slice as large as the whole picture, centred on its first tile."""
    count, normal, times = siemens.mosaic_layout(dataset)
    across = math.isqrt(max(count, 1) - 1) + 1
    if count < 1 or whole.corner is None or dataset.Rows % across or dataset.Columns % across:
        raise Damaged(
            "is a mosaic that does not say how many slices it holds, as happens when private fields are removed"
        )
    image.tiles_across = across
    image.shape = (dataset.Rows // across, dataset.Columns // across)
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


def _whole(value: Any) -> int | None:
    return None if (number := as_number(value)) is None else int(number)
