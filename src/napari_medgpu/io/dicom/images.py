"""One file's header, as the planes that it holds: a classic slice, a mosaic's tiles or an enhanced file's frames."""

import math
import re
from collections.abc import MutableSequence
from dataclasses import dataclass, field, replace
from datetime import date
from pathlib import Path
from typing import Any

import numpy as np
import pydicom
from pydicom.dataelem import RawDataElement
from pydicom.uid import UID, ExplicitVRLittleEndian, ImplicitVRLittleEndian

from napari_medgpu.compute.memory import format_size
from napari_medgpu.io.dicom import siemens
from napari_medgpu.io.dicom.privacy import IDENTIFYING, identifiers, reveals

_PIXEL_TAGS = (0x7FE00010, 0x7FE00008, 0x7FE00009)
_UNDEFINED_LENGTH = 0xFFFFFFFF
_LARGEST_READ = 1 << 16  # bytes; longer values are passed over until they are asked for
_BEST_COMPRESSION = 10_000  # an empty CT slice shrinks about 3,000-fold in JPEG 2000
_FUNCTIONAL_GROUPS = (
    "PlanePositionSequence",
    "PlaneOrientationSequence",
    "PixelMeasuresSequence",
    "PixelValueTransformationSequence",
    "FrameContentSequence",
    "CardiacSynchronizationSequence",
    "MREchoSequence",
    "MRImageFrameTypeSequence",
    "MRTimingAndRelatedParametersSequence",
)
_GROUP_TAGS = [pydicom.tag.Tag(keyword) for keyword in _FUNCTIONAL_GROUPS]
_COMPONENTS = {"P": "phase", "PHASE": "phase", "R": "real", "REAL": "real", "I": "imaginary", "IMAGINARY": "imaginary"}
_GE_COMPONENTS = {1: "phase", 2: "real", 3: "imaginary"}
_MOMENT = re.compile(r"(\d{8})?(\d\d):?(\d\d):?(\d\d(?:\.\d+)?)")
PERCENTAGE = re.compile(r"(\d{1,3}(?:\.\d+)?) ?%")


class Damaged(Exception):
    """A file that cannot be used. The text completes "the file ...", and quotes nothing from it."""


@dataclass(frozen=True, eq=False)
class Plane:
    """A slice at one moment. Lengths are in mm along DICOM's LPS axes, and times in seconds."""

    index: int
    """Which frame of its file it is, or which tile of its mosaic."""
    corner: np.ndarray | None
    """The centre of its first pixel."""
    steps: np.ndarray
    """(2, 3): to the next column, and to the next row."""
    thickness: float
    slope: float
    intercept: float
    repetition_time: float | None
    echo_time: float | None
    component: str
    """For MR images other than magnitudes: "phase", "real" or "imaginary"."""
    time_index: float | None
    cardiac_percent: float | None
    trigger_time: float | None
    clock: float | None
    slice_time: float | None = None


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
    shape: tuple[int, int] = (0, 0)
    tiles_across: int = 0
    """Of a mosaic; otherwise 0."""
    planes: list[Plane] = field(default_factory=list)
    fault: str | None = None
    colour: bool = False


def open_dataset(path: Path) -> pydicom.FileDataset:
    try:
        dataset = pydicom.dcmread(path, defer_size=_LARGEST_READ, force=True)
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
        if not has_pixels and "Image Storage" not in kind.name and len(dataset) and kind:
            return None
        if not has_pixels and "SeriesNumber" not in dataset:  # which follows the series' UID, so that may be cut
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
    kinds = _listed(dataset.get("ImageType"))
    image.shape, image.derived = (dataset.Rows, dataset.Columns), "DERIVED" in kinds
    if dataset.get("SamplesPerPixel", 1) != 1 or dataset.get("PhotometricInterpretation") == "PALETTE COLOR":
        image.colour = True
    elif frames := dataset.get("PerFrameFunctionalGroupsSequence"):
        if len(frames) != count:
            raise Damaged(f"describes {len(frames)} frames but claims {count}")
        shared = [item for groups in dataset.get("SharedFunctionalGroupsSequence") or () for item in _items(groups)]
        for index, groups in enumerate(frames):
            plane = _plane(index, [*_items(groups), *shared, dataset], image.modality)
            image.planes.append(replace(plane, slice_time=siemens.frame_time(groups)))
    else:
        plane = _plane(0, [dataset], image.modality)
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
    if pixels.length == _UNDEFINED_LENGTH:
        held = size * _BEST_COMPRESSION if count * 8 < size else 0  # each compressed frame has a tag of 8 bytes
    elif dataset.file_meta.TransferSyntaxUID.is_deflated:
        held = pixels.length
    else:
        held = min(pixels.length, size - pixels.value_tell)
    if needed > held:
        claim = f"{dataset.Columns}x{dataset.Rows}x{count} pixels ({format_size(needed)})"
        raise Damaged(f"is truncated or damaged: its header claims {claim}, more than it holds")
    return count


def _items(groups: pydicom.Dataset) -> list[pydicom.Dataset]:
    return [item for tag in _GROUP_TAGS if tag in groups for item in groups[tag].value[:1]]


def _plane(index: int, sources: list[pydicom.Dataset], modality: str) -> Plane:
    """Each field comes from the first of `sources` that has it."""
    owners = {int(tag): source for source in sources[::-1] for tag in source.keys()}  # noqa: SIM118 - not its values

    def value(*keywords: str) -> Any:
        tags = map(pydicom.datadict.tag_for_keyword, keywords)
        found = (owners[tag][tag].value for tag in tags if tag in owners)
        return next((item for item in found if item is not None and item != ""), None)

    def seconds(*keywords: str) -> float | None:
        return None if (milliseconds := _number(value(*keywords))) is None else milliseconds / 1000

    corner, directions = value("ImagePositionPatient"), value("ImageOrientationPatient")
    spacing = np.array(value("PixelSpacing", "ImagerPixelSpacing") or (1, 1), float).reshape(2)
    axes = np.array(directions or (1, 0, 0, 0, 1, 0), float).reshape(2, 3)
    corner = np.array(corner, float).reshape(3) if corner and directions else None
    is_sound = np.abs(axes @ axes.T - np.eye(2)).max() < 0.02 and 0 < spacing.min() <= spacing.max() < 1e6
    if not is_sound or (corner is not None and not np.abs(corner).max() < 1e6):
        raise Damaged("gives an impossible orientation, position or pixel size")
    slope, intercept = float(value("RescaleSlope", "DoseGridScaling") or 1), float(value("RescaleIntercept") or 0)
    if not math.isfinite(slope + intercept):
        raise Damaged("gives an impossible scale for its values")
    percent = _number(value("NominalPercentageOfCardiacPhase"))
    if percent is None and modality == "CT":  # where makers put the phase before it had a field
        found = PERCENTAGE.search(f"{value('ImageComments')} {value('SeriesDescription')}")
        percent = float(found[1]) if found else None
    kinds = [value("ComplexImageComponent"), *_listed(value("FrameType", "ImageType"))[2:]] if modality == "MR" else []
    component = next((_COMPONENTS[kind] for kind in kinds if kind in _COMPONENTS), "")
    return Plane(
        index=index,
        corner=corner,
        steps=axes * spacing[::-1, None],
        thickness=abs(_number(value("SpacingBetweenSlices")) or _number(value("SliceThickness")) or 1),
        slope=slope or 1,
        intercept=intercept,
        repetition_time=seconds("RepetitionTime"),
        echo_time=seconds("EffectiveEchoTime", "EchoTime"),
        component=component or (_ge_component(sources[-1]) if modality == "MR" else ""),
        time_index=_number(value("TemporalPositionIndex", "TemporalPositionIdentifier")),
        cardiac_percent=percent,
        trigger_time=seconds("NominalCardiacTriggerDelayTime", "TriggerTime"),
        clock=_moment(value("FrameAcquisitionDateTime") or f"{value('AcquisitionDate')}{value('AcquisitionTime')}"),
    )


def _ge_component(dataset: pydicom.Dataset) -> str:
    kind = siemens.private_numbers(dataset, 0x0043, "GEMS_PARM_01", 0x2F, "<i2")
    return _GE_COMPONENTS.get(int(kind[0]), "") if kind else ""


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
    through = _normal(whole)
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
    if duration := _number(dataset.get("FrameTime")):
        return [replace(first, index=index, trigger_time=index * duration / 1000) for index in range(count)]
    offsets = np.array(dataset.get("GridFrameOffsetVector") or np.arange(count) * first.thickness, float)
    moves = (offsets.reshape(count, 1) - offsets[0]) * _normal(first)
    return [
        replace(first, index=index, corner=None if first.corner is None else first.corner + move)
        for index, move in enumerate(moves)
    ]


def _normal(plane: Plane) -> np.ndarray:
    normal = np.cross(*plane.steps)
    return normal / np.linalg.norm(normal)


def _listed(value: Any) -> list[Any]:
    return list(value) if isinstance(value, MutableSequence) else [value]


def _number(value: Any) -> float | None:
    try:
        return number if math.isfinite(number := float(value)) else None
    except (TypeError, ValueError):
        return None


def _whole(value: Any) -> int | None:
    return None if (number := _number(value)) is None else int(number)


def _moment(text: str) -> float | None:
    if not (found := _MOMENT.search(str(text))):
        return None
    try:
        day = date.fromisoformat(found[1]).toordinal() - date(2000, 1, 1).toordinal() if found[1] else 0
    except ValueError:
        day = 0
    return ((day * 24 + int(found[2])) * 60 + int(found[3])) * 60 + float(found[4])
