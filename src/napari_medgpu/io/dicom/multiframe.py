"""Files whose frames have no descriptions of their own: ultrasound, SPECT, angiography and dose grids."""

from dataclasses import replace
from typing import Any

import numpy as np
import pydicom

from napari_medgpu.io.dicom.planes import Damaged, Plane, as_list, as_number, normal_of

_CENTIMETRES = 3  # as an ultrasound region's unit
_PLACE = ("ImagePositionPatient", "ImageOrientationPatient")


def nested_fields(dataset: pydicom.Dataset) -> dict[str, Any]:
    """The place that SPECT gives with its detector, and the pixel size that ultrasound gives with its regions."""
    fields: dict[str, Any] = {}
    for detector in (dataset.get("DetectorInformationSequence") or ())[:1]:
        if all(map(detector.get, _PLACE)) and not all(map(dataset.get, _PLACE)):
            fields |= {keyword: detector.get(keyword) for keyword in _PLACE}
    sizes = {
        tuple(round(10 * abs(region.get(keyword) or 0), 9) for keyword in ("PhysicalDeltaY", "PhysicalDeltaX"))
        for region in dataset.get("SequenceOfUltrasoundRegions") or ()
        if region.get("PhysicalUnitsXDirection") == region.get("PhysicalUnitsYDirection") == _CENTIMETRES
    }
    if len(sizes) == 1:  # two pictures side by side may each have a scale
        fields["PixelSpacing"] = sizes.pop()
    return fields


def planes_of(first: Plane, count: int, dataset: pydicom.Dataset) -> list[Plane]:
    """The frames as a film if they are timed, and otherwise as slices."""
    if (times := _film_times(count, dataset)) is not None:
        return [replace(first, index=index, trigger_time=time / 1000) for index, time in enumerate(times.tolist())]
    if (
        dataset.get("Modality") == "NM"
        and "RECON" not in str(dataset.get("ImageType"))
        and "SliceVector" not in dataset
    ):
        return [replace(first, index=index, corner=None, time_index=index + 1) for index in range(count)]  # projections
    offsets = _offsets(first, count, dataset)
    slots = _vector(dataset, "TimeSlotVector", count)
    normal = normal_of(first)
    return [
        replace(
            first,
            index=index,
            corner=None if first.corner is None else first.corner + offsets[index] * normal,
            time_index=first.time_index if slots is None else float(slots[index]),
        )
        for index in range(count)
    ]


def _film_times(count: int, dataset: pydicom.Dataset) -> np.ndarray | None:
    """Milliseconds from the first frame."""
    duration = as_number(dataset.get("FrameTime"))
    is_by_duration = duration and dataset.get("FrameIncrementPointer") != "FrameTimeVector"
    if not is_by_duration and (steps := _vector(dataset, "FrameTimeVector", count)) is not None and steps.any():
        return np.cumsum(steps) - steps[0]
    if not duration and (rate := as_number(dataset.get("CineRate"))):
        duration = 1000 / rate
    return np.arange(count) * duration if duration else None


def _offsets(first: Plane, count: int, dataset: pydicom.Dataset) -> np.ndarray:
    """Millimetres from the first frame, along the normal. In SPECT, a negative spacing runs against it."""
    if (offsets := _vector(dataset, "GridFrameOffsetVector", count)) is not None:
        return offsets - offsets[0]
    numbers = _vector(dataset, "SliceVector", count)
    is_reversed = dataset.get("Modality") == "NM" and (as_number(dataset.get("SpacingBetweenSlices")) or 0) < 0
    step = -first.thickness if is_reversed else first.thickness
    return step * (np.arange(count) if numbers is None else numbers - numbers.min())


def _vector(dataset: pydicom.Dataset, keyword: str, count: int) -> np.ndarray | None:
    """A field with a number for each frame."""
    if not dataset.get(keyword):
        return None
    numbers = np.array(as_list(dataset.get(keyword)), float)
    if len(numbers) != count or not np.isfinite(numbers).all():
        raise Damaged(f"has {count} frames, which its {keyword} does not fit")
    return numbers
