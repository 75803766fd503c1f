"""The fields of each frame of an enhanced file.

pydicom makes objects of all their thousands of elements, which for one fMRI volume takes longer than a live analysis
may. So the sequence is kept as bytes, and only the wanted elements are picked out.
"""

import struct
from functools import lru_cache
from typing import IO, Any

import pydicom
from pydicom.dataelem import RawDataElement
from pydicom.filebase import DicomBytesIO
from pydicom.filereader import read_dataset, read_partial
from pydicom.filewriter import write_sequence
from pydicom.tag import Tag
from pydicom.valuerep import EXPLICIT_VR_LENGTH_32

UNDEFINED_LENGTH = 0xFFFFFFFF
GROUPS = {
    "PlanePositionSequence": ("ImagePositionPatient",),
    "PlaneOrientationSequence": ("ImageOrientationPatient",),
    "PixelMeasuresSequence": ("PixelSpacing", "SliceThickness", "SpacingBetweenSlices"),
    "PixelValueTransformationSequence": ("RescaleSlope", "RescaleIntercept"),
    "FrameContentSequence": ("TemporalPositionIndex", "FrameAcquisitionDateTime"),
    "CardiacSynchronizationSequence": ("NominalPercentageOfCardiacPhase", "NominalCardiacTriggerDelayTime"),
    "MREchoSequence": ("EffectiveEchoTime",),
    "MRModifierSequence": ("InversionTimes",),
    "MRDiffusionSequence": ("DiffusionBValue", "DiffusionGradientOrientation"),
    "MRImageFrameTypeSequence": ("FrameType", "ComplexImageComponent"),
    "MRTimingAndRelatedParametersSequence": ("RepetitionTime",),
}
SIEMENS_TIME = "TimeAfterStart"

_WANTED = {(int(Tag(group)), int(Tag(keyword))): keyword for group in GROUPS for keyword in GROUPS[group]}
_WANTED |= {(0x002111FE, 0x00211104): SIEMENS_TIME, (0x002111FE, 0x00210011): "creator"}
_PER_FRAME = Tag("PerFrameFunctionalGroupsSequence")
_PIXELS = Tag("PixelData")
_ITEM = 0xFFFEE000
_ITEM_END = 0xFFFEE00D
_SEQUENCE_END = 0xFFFEE0DD
_END_BEFORE_PIXELS = struct.pack("<HHIHH", 0xFFFE, 0xE0DD, 0, 0x7FE0, 0x0010)
LONG_TYPES = {str(name.value).encode() for name in EXPLICIT_VR_LENGTH_32}
_BINARY = {b"FD": "d", b"FL": "f", b"UL": "I", b"US": "H"}
_ELEMENT = struct.Struct("<HH2sH").unpack_from
_LENGTH = struct.Struct("<I").unpack_from
_CHUNK = 1 << 19
_MOST_SEARCHED = 1 << 26


def read_file(file: IO[bytes], defer_size: int) -> pydicom.FileDataset:
    """As `pydicom.dcmread`, but the frames' sequence is left unparsed even where its length is not stated."""
    met = []

    def is_frames(tag: int, kind: str | None, length: int) -> bool:
        if length == UNDEFINED_LENGTH and kind == "SQ" and tag == _PER_FRAME:
            met.append(True)
        return bool(met)

    dataset = read_partial(file, is_frames, defer_size, force=True)  # type: ignore[arg-type]
    if not met:
        stored = dataset.get_item(_PER_FRAME, keep_deferred=True)
        if isinstance(stored, RawDataElement) and stored.value is None and dataset.buffer is None:
            # It was deferred, and pydicom would parse it on fetching it.
            file.seek(stored.value_tell)
            dataset[_PER_FRAME] = stored._replace(value=file.read(stored.length))
        return dataset
    start = file.tell() + 12
    text = b""
    file.seek(start)
    while (end := text.find(_END_BEFORE_PIXELS)) < 0 and len(text) < _MOST_SEARCHED:
        if not (more := file.read(len(text) + _CHUNK)):
            break
        text += more
    if end < 0 or dataset.file_meta.TransferSyntaxUID.is_deflated:
        file.seek(0)
        return pydicom.dcmread(file, defer_size=defer_size, force=True)
    file.seek(start + end + 8)
    rest = read_dataset(file, False, True, defer_size=defer_size)  # type: ignore[arg-type]
    dataset[_PER_FRAME] = RawDataElement(_PER_FRAME, "SQ", end, text[:end], start, False, True)
    dataset[_PIXELS] = rest.get_item(_PIXELS, keep_deferred=True)
    return dataset


def fields_of(dataset: pydicom.Dataset, keyword: str) -> list[dict[str, Any]]:
    """The wanted fields of each item of the shared or the per-frame functional groups."""
    if keyword not in dataset:
        return []
    element = dataset.get_item(keyword)
    if isinstance(element, RawDataElement) and element.VR == "SQ" and element.is_little_endian:
        return pick(element.value or b"")
    encoded = DicomBytesIO()
    encoded.is_little_endian = True
    encoded.is_implicit_VR = False
    write_sequence(encoded, dataset[keyword], ["UTF8"])
    return pick(encoded.getvalue())


def pick(sequence: bytes, *, only_first: bool = False) -> list[dict[str, Any]]:
    """One pass over a sequence's items, which are in explicit little-endian form. Damage raises a ValueError."""
    items: list[dict[str, Any]] = []
    ends: list[int] = []  # of the items and sequences that are open; -1 where a delimiter will tell
    place = 0
    group = 0
    size = len(sequence)
    try:
        while place < size:
            high, low, kind, length = _ELEMENT(sequence, place)
            tag = high << 16 | low
            place = place + 8
            if tag in (_ITEM_END, _SEQUENCE_END):
                ends.pop()
            elif tag == _ITEM:
                if not ends:
                    items.append({})
                (length,) = _LENGTH(sequence, place - 4)
                ends.append(-1 if length == UNDEFINED_LENGTH else place + length)
            else:
                if kind in LONG_TYPES:
                    (length,) = _LENGTH(sequence, place)
                    place = place + 4
                if len(ends) == 1:
                    group = tag
                if length == UNDEFINED_LENGTH and kind == b"UN":  # a private sequence, whose content has no types
                    place = after_untyped(sequence, place)
                elif kind == b"SQ":
                    ends.append(-1 if length == UNDEFINED_LENGTH else place + length)
                else:
                    if length and (keyword := _WANTED.get((group, tag))):
                        items[-1].setdefault(keyword, plain_value(kind, sequence[place : place + length]))
                    place += length
            while ends and ends[-1] == place:
                ends.pop()
            if only_first and not ends:
                size = place
    except (struct.error, IndexError):
        raise ValueError("a damaged sequence") from None
    if ends or place != size:
        raise ValueError("a damaged sequence")
    for fields in items:
        if fields.pop("creator", None) != "SIEMENS MR SDI 02":
            fields.pop(SIEMENS_TIME, None)
    return items


def after_untyped(sequence: bytes, place: int) -> int:
    """Where a sequence of unstated length ends, if its elements state no types."""
    depth = 1
    while depth:
        high, low, length = struct.unpack_from("<HHI", sequence, place)
        depth += (length == UNDEFINED_LENGTH) - (high << 16 | low in (_ITEM_END, _SEQUENCE_END))
        place += 8 if length == UNDEFINED_LENGTH else 8 + length
    return place


@lru_cache(maxsize=1024)
def plain_value(kind: bytes, stored: bytes) -> Any:
    """A binary number or a text, or a tuple of several."""
    values: tuple[Any, ...]
    if code := _BINARY.get(kind):
        values = struct.unpack(f"<{len(stored) // struct.calcsize(code)}{code}", stored)
    else:
        values = tuple(text.strip(" \0") for text in stored.decode("latin-1").split("\\"))
    return values if len(values) > 1 else values[0]
