"""A NIfTI header's `toffset` and its order of slices."""

import math
from contextlib import suppress
from dataclasses import replace
from typing import Any

import nibabel
import numpy as np
from nibabel.spatialimages import HeaderDataError

from napari_medgpu.core.volume import SliceFields, Volume

SECONDS = {"sec": 1.0, "msec": 1e-3, "usec": 1e-6}
"""By NIfTI's name for a unit of time."""


def with_header_timing(volume: Volume, header: Any) -> Volume:
    """Add the slice times and the offset that a NIfTI header states. Faulty ones become a note."""
    unit = SECONDS.get(volume.header.frame_unit, 1.0)
    code, first, last = (int(header[name]) for name in ("slice_code", "slice_start", "slice_end"))
    if code and volume.ndim > 2:
        fields = SliceFields(code, first, last, _rounded(float(header["slice_duration"]) * unit))
        volume = replace(volume, header=replace(volume.header, slice_fields=fields))
        times = _times(fields, volume)
        if times is not None and max(times) < (volume.tr or math.inf):
            volume = replace(volume, slice_times=times)
        elif fields.seconds and volume.ndim == 4:  # many converters name an order and leave its duration at 0
            note = f"The slice timing in the header of {volume.name} is ignored: it does not fit its slices or its TR."
            volume = replace(volume, notes=(*volume.notes, note))
    return with_offset(volume, float(header["toffset"]) * unit)


def with_offset(volume: Volume, seconds: float) -> Volume:
    """Add the time of the first frame.

    Where the slices have no times of their own, one within the TR is the moment to which they were shifted.
    """
    if not (seconds := _rounded(seconds)):
        return volume
    volume = replace(volume, header=replace(volume.header, time_offset=seconds))
    if volume.tr is None:
        return volume
    if not volume.offset_in_frame:
        note = (
            f"The header of {volume.name} puts its first volume at {seconds:g} s, which is not within its TR. "
            "Onsets count from the start of that volume, as in BIDS."
        )
        return replace(volume, notes=(*volume.notes, note))
    if volume.slice_times or volume.header.slice_fields:
        return volume
    return replace(volume, start_time=seconds, header=replace(volume.header, time_offset=0.0))


def set_timing(header: Any, volume: Volume) -> None:
    """Write the offset and the order of slices into a header that has its unit of time."""
    unit = SECONDS.get(header.get_xyzt_units()[1], 1.0)
    if volume.start_time is not None and not volume.slice_times:
        header["toffset"] = volume.start_time / unit
        return
    header["toffset"] = volume.header.time_offset / unit
    if (fields := _fields_for(volume)) is None:
        return
    header["slice_code"] = fields.code
    header["slice_start"] = fields.first
    header["slice_end"] = fields.last
    header["slice_duration"] = fields.seconds / unit
    if volume.slice_times:
        header["dim_info"] = volume.header.with_slice_axis(_slice_axis(volume)).dim_info


def _fields_for(volume: Volume) -> SliceFields | None:
    """The source's fields while they hold, or else those that give the slice times exactly, if any do."""
    kept = volume.header.slice_fields
    times = volume.slice_times
    if times:
        candidates = [
            SliceFields(code, 0, len(times) - 1, _rounded(max(times) / max(len(times) - 1, 1))) for code in range(1, 7)
        ]
        for fields in [kept, *candidates] if kept else candidates:
            stated = _times(fields, volume) or ()
            if len(stated) == len(times) and np.allclose(stated, times, rtol=0, atol=1e-5):
                return fields
    if kept and not kept.seconds and not volume.known.steps("resampled", "slice-time-corrected"):
        return kept
    return None


def _times(fields: SliceFields, volume: Volume) -> tuple[float, ...] | None:
    """A slice that only pads the volume gets the time of the nearest acquired one."""
    count = (*volume.grid_shape[::-1], 1)[_slice_axis(volume)]
    if not (fields.seconds > 0 and 0 <= fields.first < (fields.last or count - 1) < count):
        return None
    header = nibabel.Nifti2Header()
    header.set_data_shape((1, 1, count))
    header.set_dim_info(slice=2)
    header["slice_code"], header["slice_start"], header["slice_end"], header["slice_duration"] = fields
    with suppress(HeaderDataError, KeyError):  # an order that NIfTI does not name
        acquired = [_rounded(time) for time in header.get_slice_times() if time is not None]
        return tuple(np.pad(acquired, (fields.first, count - fields.first - len(acquired)), "edge").tolist())
    return None


def _slice_axis(volume: Volume) -> int:
    return 2 if volume.header.slice_axis is None else volume.header.slice_axis


def _rounded(seconds: float) -> float:
    """0.72 rather than float32's 0.7200000286, and 0 for what is no number."""
    return float(f"{seconds:.7g}") if math.isfinite(seconds) else 0.0
