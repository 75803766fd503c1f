"""A quick look at the header of a file that holds one grey picture, or an enhanced MR volume.

pydicom takes five to ten times as long over such a header as dcm2niix takes to convert the file. So the few wanted
fields are picked out here, and any file that is unusual or damaged is left to pydicom.
"""

import os
import re
import struct
from functools import lru_cache
from pathlib import Path
from typing import IO, Any, NamedTuple

from pydicom.charset import convert_encodings
from pydicom.datadict import dictionary_VR
from pydicom.dataelem import RawDataElement
from pydicom.tag import Tag
from pydicom.uid import DeflatedExplicitVRLittleEndian, ExplicitVRBigEndian, ImplicitVRLittleEndian
from pydicom.valuerep import EXPLICIT_VR_LENGTH_16
from pydicom.values import convert_value

from napari_medgpu.io.dicom.frames import LONG_TYPES, UNDEFINED_LENGTH, after_untyped, pick, plain_value
from napari_medgpu.io.dicom.signature import MARK_END
from napari_medgpu.io.metadata.privacy import IDENTIFYING

PIXELS_AT = "PixelDataOffset"
"""The key for where uncompressed pixels begin in the file."""
GE_COMPONENT = "GEImageType"
JPEG_END = b"\xff\xd9"
FIRST_FRAME = "FirstFrame"
"""The key for the fields of an enhanced file's first frame."""

_KEYWORDS = """
    ImageType SpecificCharacterSet SOPInstanceUID AcquisitionDate AcquisitionTime Modality
    Manufacturer SeriesDescription ManufacturerModelName OtherPatientIDsSequence ScanningSequence SliceThickness KVP
    RepetitionTime EchoTime InversionTime MagneticFieldStrength SpacingBetweenSlices ProtocolName TriggerTime
    CardiacNumberOfImages GantryDetectorTilt ImagerPixelSpacing ConvolutionKernel FlipAngle PatientPosition
    DiffusionBValue DiffusionGradientOrientation StudyInstanceUID SeriesInstanceUID SeriesNumber AcquisitionNumber
    InstanceNumber ImagePositionPatient ImageOrientationPatient FrameOfReferenceUID TemporalPositionIdentifier
    ImageComments NominalPercentageOfCardiacPhase NominalCardiacTriggerDelayTime ComplexImageComponent SamplesPerPixel
    PhotometricInterpretation NumberOfFrames Rows Columns PixelSpacing BitsAllocated BitsStored PixelRepresentation
    RescaleIntercept RescaleSlope FrameReferenceTime
"""
_UNUSUAL = ("SequenceOfUltrasoundRegions", "ModalityLUTSequence", "DetectorInformationSequence")


def _as_stored(tag: int) -> int:
    """A tag's four bytes as one little-endian number, or the reverse."""
    return (tag & 0xFFFF) << 16 | tag >> 16


_WANTED = {
    _as_stored(Tag(name)): (name, dictionary_VR(name).encode())
    for name in (*_KEYWORDS.split(), *IDENTIFYING, *_UNUSUAL)
}
_WANTED |= {_as_stored(0x00430010): ("GEOwner", b"CS"), _as_stored(0x0043102F): (GE_COMPONENT, b"US")}
_CHARACTER_SET = _as_stored(Tag("SpecificCharacterSet"))
_AFTER_WANTED = max(map(_as_stored, _WANTED)) + 1
_SHARED = int(Tag("SharedFunctionalGroupsSequence"))
_PER_FRAME = int(Tag("PerFrameFunctionalGroupsSequence"))
_PIXELS = int(Tag("PixelData"))
_SHORT_TYPES = frozenset(name.value.encode() for name in EXPLICIT_VR_LENGTH_16)
_FREE_TEXT = (b"LO", b"SH", b"PN", b"LT", b"SQ")
_META_LENGTH = b"DICM\2\0\0\0UL\4\0"
_SYNTAX = re.compile(rb"\x02\0\x10\0UI..([\d.]+)", re.DOTALL)
_ELEMENT = struct.Struct("<I2sH").unpack_from
_DELIMITERS = 0xFFFE
_ITEM = 0xE000
_SEQUENCE_END = struct.pack("<HHI", 0xFFFE, 0xE0DD, 0)
_EXPLICIT = struct.Struct("<HH2sH").unpack_from
_LENGTH = struct.Struct("<I").unpack_from
_PIXELS_MARK = struct.pack("<HH", 0x7FE0, 0x0010)
_USUAL_HEADER = 1 << 15  # bytes
_LONGEST_HEADER = 1 << 20
_USUAL_COMPRESSION = 100
_PADDING = 8  # bytes that may follow the end of a JPEG


class _Element(NamedTuple):
    tag: int
    kind: bytes
    start: int
    length: int


def quick_fields(path: Path) -> dict[str, Any] | None:
    """The fields by their keywords, if the file is whole, little-endian and grey."""
    try:
        with path.open("rb", buffering=0) as file:
            size = os.fstat(file.fileno()).st_size
            content = file.read(_USUAL_HEADER)
            if not content.startswith(_META_LENGTH, MARK_END - 4):
                return None
            try:
                fields = _fields(content, file, size)
            except (struct.error, ValueError):  # the header may go on
                fields = _fields(content + file.read(_LONGEST_HEADER), file, size)
        is_grey = fields["SamplesPerPixel"] == 1 and fields["PhotometricInterpretation"].startswith("MONOCHROME")
        is_known = fields["Modality"] == "MR" if FIRST_FRAME in fields else int(fields.get("NumberOfFrames", 1)) == 1
        return fields if is_grey and is_known and fields["Modality"] != "RTDOSE" else None
    except Exception:  # pydicom will tell what is wrong
        return None


def _fields(content: bytes, file: IO[bytes], size: int) -> dict[str, Any]:
    """The wanted fields in `content`, which is the start of `file`. Raises a LookupError if the file is unusual."""
    place = MARK_END + 12 + _LENGTH(content, MARK_END + 8)[0]
    syntax = _SYNTAX.findall(content, MARK_END, place)[0].decode()
    if syntax in (ExplicitVRBigEndian, DeflatedExplicitVRLittleEndian):
        raise LookupError("another encoding")
    is_implicit = syntax == ImplicitVRLittleEndian
    found: dict[int, tuple[bytes, bytes]] = {}
    element = _walk(content, place, is_implicit, _AFTER_WANTED, found)
    character_set = found.get(_CHARACTER_SET, (b"", b""))[1]
    fields = dict([_field(key, stored, character_set) for key, stored in found.items()])
    if fields.get("GEOwner") != "GEMS_PARM_01":
        fields.pop(GE_COMPONENT, None)
    if "NumberOfFrames" in fields:
        shared: dict[str, Any] = {}
        element = _onward(content, element, is_implicit, _SHARED)
        if element.tag == _SHARED and element.kind == b"SQ":
            shared = pick(content[element.start :], only_first=True)[0] if element.length else {}
            element = _onward(content, element, is_implicit, _PER_FRAME)
        if element.tag == _PER_FRAME and element.kind == b"SQ":
            fields[FIRST_FRAME] = shared | pick(content[element.start :], only_first=True)[0]
        elif element.tag < _PIXELS:
            raise LookupError("frames that are described in another way")
    if element.tag < _PIXELS and _ends_in_pixels(fields, file, size):
        return fields | {PIXELS_AT: size - _pixel_bytes(fields)}
    element = _onward(content, element, is_implicit, _PIXELS)
    if element.tag != _PIXELS:
        raise LookupError("no pixels")
    return _with_pixels(fields, file, size, element.start, element.length)


def _walk(content: bytes, place: int, is_implicit: bool, stop: int, found: dict[int, tuple[bytes, bytes]]) -> _Element:
    """The first element from the tag `stop` on that may be long. The wanted ones before it go to `found`."""
    short_types = frozenset() if is_implicit else _SHORT_TYPES
    while True:
        key, kind, length = _ELEMENT(content, place)
        start = place + 8
        if kind in short_types:  # as nearly all are
            place = start + length
        else:
            if is_implicit:
                kind = b"UN"
            elif kind in LONG_TYPES:
                start += 4
            else:
                raise LookupError("an unknown type")
            (length,) = _LENGTH(content, start - 4)
            if (tag := _as_stored(key)) >= stop:
                return _Element(tag, kind, start, length)
            place = start + length if length != UNDEFINED_LENGTH else _end_of(content, kind, start)
        if key in _WANTED and length:
            found[key] = (kind, content[start:place])


def _onward(content: bytes, element: _Element, is_implicit: bool, stop: int) -> _Element:
    """As `_walk`, from `element`."""
    if element.tag >= stop:
        return element
    return _walk(content, element.start - (8 if is_implicit else 12), is_implicit, stop, {})


@lru_cache(maxsize=1024)
def _field(key: int, element: tuple[bytes, bytes], character_set: bytes) -> tuple[str, Any]:
    """An element's keyword and value. Most are the same throughout a series."""
    keyword, usual = _WANTED[key]
    kind, stored = element
    if keyword in _UNUSUAL:
        raise LookupError("an unusual file")
    if usual not in _FREE_TEXT:
        return keyword, plain_value(usual if kind in (b"UN", b"SS") else kind, stored)
    raw = RawDataElement(Tag(_as_stored(key)), usual.decode(), len(stored), stored, 0, kind == b"UN", True)
    encodings = convert_encodings(character_set.decode().strip().split("\\"))
    return keyword, convert_value(usual.decode(), raw, encodings)


def _pixel_bytes(fields: dict[str, Any]) -> int:
    return int(fields.get("NumberOfFrames", 1)) * fields["Rows"] * fields["Columns"] * fields["BitsAllocated"] // 8


def _ends_in_pixels(fields: dict[str, Any], file: IO[bytes], size: int) -> bool:
    """Whether the file's last element is its uncompressed pixels, so that the rest of the header can be skipped."""
    needed = _pixel_bytes(fields)
    if not 0 < needed < size - MARK_END:
        return False
    position = file.tell()
    file.seek(size - needed - 12)
    opening = file.read(12)
    file.seek(position)
    return _PIXELS_MARK in (opening[:4], opening[4:8]) and _LENGTH(opening, 8) == (needed,)


def _with_pixels(fields: dict[str, Any], file: IO[bytes], size: int, start: int, length: int) -> dict[str, Any]:
    if length != UNDEFINED_LENGTH and 0 < _pixel_bytes(fields) <= min(length, size - start):
        return fields | {PIXELS_AT: start}
    file.seek(-len(_SEQUENCE_END) - _PADDING, os.SEEK_END)
    is_ended = (ending := file.read()).endswith(_SEQUENCE_END) and JPEG_END in ending
    if length != UNDEFINED_LENGTH or not is_ended or _pixel_bytes(fields) > size * _USUAL_COMPRESSION:
        raise LookupError("the pixels may be cut short")
    return fields


def _end_of(content: bytes, kind: bytes, place: int) -> int:
    """Where a sequence of unstated length ends."""
    if kind == b"UN":
        return after_untyped(content, place)
    depth = 1
    while depth:
        group, element, kind, length = _EXPLICIT(content, place)
        place += 8
        if group == _DELIMITERS:
            (length,) = _LENGTH(content, place - 4)
            depth -= element != _ITEM
        elif kind in LONG_TYPES:
            (length,) = _LENGTH(content, place)
            place += 4
        if length != UNDEFINED_LENGTH:
            place += length
        elif kind == b"UN":
            place = after_untyped(content, place)
        else:
            depth += 1
    return place
