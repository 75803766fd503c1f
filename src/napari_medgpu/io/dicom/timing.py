"""The time between a stack's frames, and between its slices."""

import numpy as np

from napari_medgpu.io.dicom.stacks import Slice, Stack
from napari_medgpu.io.formats.headers import LONGEST_TR

_JITTER = 0.05  # of a step
_CLOCK_ROUNDING = 1.0  # s
_CLOCK_NOISE = 0.05  # s
_CLOCK_DRIFT = 1e-4
_SHORTEST_VOLUME_TR = 0.05  # s; below it, the repetition is of one line of k-space


def missing_frames(stack: Stack) -> int:
    """How many whole frames are absent between the first and the last, going by their numbers."""
    firsts = [frame[0] for frame in stack.frames]
    numberings = [[item.plane.time_index for item in firsts]]
    image = stack.first.image
    if len(stack.frames[0]) > 1 or image.is_outline or image.is_grid:
        if len(stack.images) == len(firsts):  # a file a volume
            numberings += [[item.image.acquisition for item in firsts], [item.image.instance for item in firsts]]
        else:
            numberings.append([_first_of_block(frame) for frame in stack.frames])
    for numbers in numberings:
        if len(numbers) > 2 and None not in numbers and (steps := np.diff(np.array(numbers, float))).min() > 0:
            return int((np.round(steps / steps.min()) - 1).sum())
    return 0


def _first_of_block(frame: list[Slice]) -> int | None:
    """The lowest instance number of a frame's files, if they are numbered in a row."""
    numbers = {item.image.instance or 0 for item in frame}
    return min(numbers) if len(numbers) == len(frame) == max(numbers) - min(numbers) + 1 else None


def volume_tr(stated: float | None) -> float | None:
    """A repetition time, if it can be that of whole volumes."""
    return stated if stated and _SHORTEST_VOLUME_TR <= stated <= LONGEST_TR else None


def frame_time(stack: Stack, stated: float | None) -> float | None:
    """Seconds from one frame to the next, if that is known and always the same. `stated` is the nominal TR.

    The frames' own times overrule it, as a scanner may take longer over a volume than it was asked to.
    """
    planes = [frame[0].plane for frame in stack.frames]
    stated = volume_tr(stated)
    if len(planes) == 1:
        return stated
    listed = [(plane.reference_time, plane.trigger_time, plane.clock) for plane in planes]
    references, triggers, clocks = np.sort(np.array(listed, float).T)
    if np.ptp(references) > 0:
        return _even_step(references)
    if stated and np.ptp(clocks) > 0:
        expected = stated * (len(planes) - 1)
        is_as_long = abs(clocks[-1] - clocks[0] - expected) <= min(_CLOCK_ROUNDING, 0.4 * stated) + 1e-3 * expected
        if is_as_long and _scatter(clocks) <= max(_CLOCK_ROUNDING, 0.25 * stated):
            return _measured(clocks, stated)
    if np.ptp(triggers) > 0:
        step = _even_step(triggers)
        return _measured(triggers, stated) if stated and step and abs(step / stated - 1) < 1e-2 else step
    if len({plane.cardiac_percent for plane in planes}) > 1:
        return None
    return _even_step(clocks) if np.ptp(clocks) > 0 else stated


def has_frame_times(stack: Stack) -> bool:
    """Whether each frame has a time of its own, by the clock or, in a numbered run, by its trigger time."""
    planes = [frame[0].plane for frame in stack.frames]
    listed = [(plane.reference_time, plane.clock, plane.trigger_time, plane.time_index) for plane in planes]
    steps = np.diff(np.sort(np.array(listed, float).T))
    references, clocks, triggers, numbers = ((row > 0).all() for row in steps)
    is_epi = "EP" in stack.first.image.fields.get("ScanningSequence", "")  # where GE keeps slice times in the field
    return bool(references or clocks or (triggers and numbers and not is_epi))


def _measured(times: np.ndarray, stated: float) -> float:
    """The step of `times` if they drift from the `stated` one by more than their own scatter explains."""
    span = times[-1] - times[0]
    is_precise = len(times) > 2 and (times % 1).any()
    drift = abs(span - stated * (len(times) - 1))
    if is_precise and drift > max(_CLOCK_NOISE, 4 * _scatter(times)) + _CLOCK_DRIFT * span:
        return float(f"{span / (len(times) - 1):.6g}")
    return stated


def _scatter(times: np.ndarray) -> float:
    return float(np.abs(times - np.linspace(times[0], times[-1], len(times))).max())


def _even_step(times: np.ndarray) -> float | None:
    step = (times[-1] - times[0]) / (len(times) - 1)
    is_even = 0 < step <= LONGEST_TR and np.abs(np.diff(times) - step).max() <= max(_JITTER * step, 0.003)
    return float(f"{step:.6g}") if is_even else None


def slice_times(stack: Stack, tr: float | None) -> tuple[float, ...] | None:
    """Seconds from the start of a frame to each slice of an MR series.

    They come from the second frame where there is one, as some multiband sequences misreport the first.
    """
    if not tr or stack.first.image.modality != "MR":
        return None
    planes = [item.plane for item in stack.frames[:2][-1]]
    for times in np.array([(plane.slice_time, plane.clock) for plane in planes], float).T:
        if 0 < np.ptp(times) < tr and (times % 1).any():  # a clock that tells only whole seconds is of no use
            return tuple(np.round(times - times.min(), 5).tolist())
    return None
