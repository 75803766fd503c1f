"""A slice at one moment: where and when it was taken, and what its values mean."""

import math
import re
from collections.abc import Callable, Mapping, MutableSequence
from dataclasses import dataclass
from datetime import date
from typing import Any

import numpy as np

from napari_medgpu.io.dicom.frames import SIEMENS_TIME

_COMPONENTS = {"P": "phase", "PHASE": "phase", "R": "real", "REAL": "real", "I": "imaginary", "IMAGINARY": "imaginary"}
_MOMENT = re.compile(r"(\d{8})?(\d\d):?(\d\d):?(\d\d(?:\.\d+)?)")
PERCENTAGE = re.compile(r"(\d{1,3}(?:\.\d+)?) ?%")


class Damaged(Exception):
    """A file that cannot be used. The text completes "the file ...", and quotes nothing from it."""


@dataclass(frozen=True, eq=False)
class Plane:
    """Lengths are in mm along DICOM's LPS axes, and times in seconds."""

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
    b_value: float | None
    gradient: tuple[float, ...] | None
    slice_time: float | None


def plane_of(index: int, own: Mapping[str, Any], overall: Callable[[str], Any], modality: str) -> Plane:
    """Each field comes from the frame's `own`, or else from its file's."""

    def value(*keywords: str) -> Any:
        found = (own[keyword] if keyword in own else overall(keyword) for keyword in keywords)
        return next((item for item in found if item is not None and item != ""), None)

    def seconds(*keywords: str) -> float | None:
        return None if (milliseconds := as_number(value(*keywords))) is None else milliseconds / 1000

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
    percent = as_number(value("NominalPercentageOfCardiacPhase"))
    if percent is None and modality == "CT":  # where makers put the phase before it had a field
        found = PERCENTAGE.search(f"{value('ImageComments')} {value('SeriesDescription')}")
        percent = float(found[1]) if found else None
    kinds = [value("ComplexImageComponent"), *as_list(value("FrameType", "ImageType"))[2:]] if modality == "MR" else []
    gradient = value("DiffusionGradientOrientation")
    return Plane(
        index=index,
        corner=corner,
        steps=axes * spacing[::-1, None],
        thickness=abs(as_number(value("SpacingBetweenSlices")) or as_number(value("SliceThickness")) or 1),
        slope=slope or 1,
        intercept=intercept,
        repetition_time=seconds("RepetitionTime"),
        echo_time=seconds("EffectiveEchoTime", "EchoTime"),
        component=next((_COMPONENTS[kind] for kind in kinds if kind in _COMPONENTS), ""),
        time_index=as_number(value("TemporalPositionIndex", "TemporalPositionIdentifier")),
        cardiac_percent=percent,
        trigger_time=seconds("NominalCardiacTriggerDelayTime", "TriggerTime"),
        clock=_moment(value("FrameAcquisitionDateTime") or f"{value('AcquisitionDate')}{value('AcquisitionTime')}"),
        b_value=as_number(value("DiffusionBValue")),
        gradient=tuple(np.array(gradient, float).reshape(3)) if gradient else None,
        slice_time=as_number(own.get(SIEMENS_TIME)),
    )


def normal_of(plane: Plane) -> np.ndarray:
    normal = np.cross(*plane.steps)
    return normal / np.linalg.norm(normal)


def as_list(value: Any) -> list[Any]:
    return list(value) if isinstance(value, MutableSequence | tuple) else [value]


def as_number(value: Any) -> float | None:
    try:
        return number if math.isfinite(number := float(value)) else None
    except (TypeError, ValueError):
        return None


def _moment(text: str) -> float | None:
    if not (found := _MOMENT.search(str(text))):
        return None
    try:
        day = date.fromisoformat(found[1]).toordinal() - date(2000, 1, 1).toordinal() if found[1] else 0
    except ValueError:
        day = 0
    return ((day * 24 + int(found[2])) * 60 + int(found[3])) * 60 + float(found[4])
