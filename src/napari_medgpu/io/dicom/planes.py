"""A slice at one moment: where and when it was taken, and what its values mean."""

import math
import re
from collections.abc import Callable, Mapping, MutableSequence
from dataclasses import dataclass
from datetime import date
from functools import lru_cache
from typing import Any

import numpy as np

from napari_medgpu.io.dicom.frames import SIEMENS_TIME

_COMPONENTS = {"P": "phase", "PHASE": "phase", "R": "real", "REAL": "real", "I": "imaginary", "IMAGINARY": "imaginary"}
_MOMENT = re.compile(r"(\d{8})?(\d\d):?(\d\d):?(\d\d(?:\.\d+)?)")
PERCENTAGE = re.compile(r"(\d{1,3}(?:\.\d+)?) ?%")


class Damaged(Exception):
    """A file that cannot be used. The text completes "the file ...", and quotes nothing from it."""


@dataclass(eq=False, slots=True)
class Plane:
    """Lengths are in mm along DICOM's LPS axes, and times in seconds."""

    index: int
    """Which frame of its file it is, or which tile of its mosaic."""
    corner: np.ndarray | None
    """The centre of its first pixel."""
    steps: np.ndarray
    """(2, 3): to the next column, and to the next row."""
    has_size: bool
    """Whether the file gives the size of its pixels. If not, they are 1 mm."""
    thickness: float
    slope: float
    intercept: float
    repetition_time: float | None
    echo_time: float | None
    component: str
    """For MR images other than magnitudes: "phase", "real" or "imaginary"."""
    time_index: float | None
    reference_time: float | None
    """For PET: the moment that a frame stands for."""
    cardiac_percent: float | None
    trigger_time: float | None
    clock: float | None
    inversion_time: float | None
    b_value: float | None
    gradient: tuple[float, ...] | None
    slice_time: float | None


def plane_of(index: int, own: Mapping[str, Any], overall: Callable[[str], Any], modality: str) -> Plane:
    """Each field comes from the frame's `own`, or else from its file's."""

    def value(keyword: str, other: str | None = None) -> Any:
        found = own[keyword] if keyword in own else overall(keyword)
        if found is not None and found != "":
            return found
        return None if other is None else value(other)

    def seconds(keyword: str, other: str | None = None) -> float | None:
        return None if (milliseconds := as_number(value(keyword, other))) is None else milliseconds / 1000

    corner = value("ImagePositionPatient")
    directions = value("ImageOrientationPatient")
    spacing = _pixel_size(value("PixelSpacing")) or _pixel_size(value("ImagerPixelSpacing"))
    steps = _steps(tuple(directions or (1, 0, 0, 0, 1, 0)), spacing or (1, 1))
    corner = tuple(map(float, corner)) if corner and directions else None
    if steps is None or (corner is not None and not (len(corner) == 3 and math.hypot(*corner) < 1e6)):
        raise Damaged("gives an impossible orientation, position or pixel size")
    slope = float(value("RescaleSlope", "DoseGridScaling") or 1)
    intercept = float(value("RescaleIntercept") or 0)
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
        corner=None if corner is None else np.array(corner),
        steps=steps,
        has_size=spacing is not None,
        thickness=abs(as_number(value("SpacingBetweenSlices")) or as_number(value("SliceThickness")) or 1),
        slope=slope or 1,
        intercept=intercept,
        repetition_time=seconds("RepetitionTime"),
        echo_time=seconds("EffectiveEchoTime", "EchoTime"),
        component=next((_COMPONENTS[kind] for kind in kinds if kind in _COMPONENTS), ""),
        time_index=as_number(value("TemporalPositionIndex", "TemporalPositionIdentifier")),
        reference_time=seconds("FrameReferenceTime") if modality == "PT" else None,
        cardiac_percent=percent,
        trigger_time=seconds("NominalCardiacTriggerDelayTime", "TriggerTime"),
        clock=_moment(value("FrameAcquisitionDateTime") or f"{value('AcquisitionDate')}{value('AcquisitionTime')}"),
        inversion_time=seconds("InversionTimes", "InversionTime"),
        b_value=as_number(value("DiffusionBValue")),
        gradient=tuple(np.array(gradient, float).reshape(3).tolist()) if gradient else None,
        slice_time=as_number(own.get(SIEMENS_TIME)),
    )


def _pixel_size(stated: Any) -> tuple[float, ...] | None:
    """Scanners write 0 where they do not know it."""
    size = tuple(map(float, stated or ()))
    return size if size and all(size) else None


@lru_cache(maxsize=256)
def _steps(directions: tuple[Any, ...], spacing: tuple[float, ...]) -> np.ndarray | None:
    """None if no picture can lie so. The planes of a series share the array."""
    axes = np.array(directions, float).reshape(2, 3)
    sizes = np.array(spacing).reshape(2)
    is_sound = np.abs(axes @ axes.T - np.eye(2)).max() < 0.02 and 0 < sizes.min() <= sizes.max() < 1e6
    return axes * sizes[::-1, None] if is_sound else None


def normal_of(plane: Plane) -> np.ndarray:
    normal = np.cross(*plane.steps)
    return normal / np.linalg.norm(normal)


def as_list(value: Any) -> list[Any]:
    return list(value) if isinstance(value, (tuple, MutableSequence)) else [value]


def as_number(value: Any) -> float | None:
    if value is None:
        return None
    try:
        return number if math.isfinite(number := float(value)) else None
    except (TypeError, ValueError):
        return None


@lru_cache(maxsize=256)
def _moment(text: str) -> float | None:
    if not (found := _MOMENT.search(str(text))):
        return None
    try:
        day = date.fromisoformat(found[1]).toordinal() - date(2000, 1, 1).toordinal() if found[1] else 0
    except ValueError:
        day = 0
    return ((day * 24 + int(found[2])) * 60 + int(found[3])) * 60 + float(found[4])
