"""The time between a stack's frames, and between its slices."""

import numpy as np

from napari_medgpu.io.dicom.stacks import Stack
from napari_medgpu.io.headers import LONGEST_TR

_JITTER = 0.05  # of a step
_CLOCK_ROUNDING = 1.0  # s
_SHORTEST_VOLUME_TR = 0.05  # s; below it, the repetition is of one line of k-space


def missing_frames(stack: Stack) -> int:
    """How many whole frames are absent between the first and the last, going by their numbers."""
    firsts = [frame[0] for frame in stack.frames]
    numberings = [[item.plane.time_index for item in firsts]]
    if len(stack.images) == len(firsts) and len(stack.frames[0]) > 1:  # a file a volume
        numberings += [[item.image.acquisition for item in firsts], [item.image.instance for item in firsts]]
    for numbers in numberings:
        if len(numbers) > 2 and None not in numbers and (steps := np.diff(np.array(numbers, float))).min() > 0:
            return int((np.round(steps / steps.min()) - 1).sum())
    return 0


def frame_time(stack: Stack) -> float | None:
    """Seconds from one frame to the next, if that is known and always the same."""
    planes = [frame[0].plane for frame in stack.frames]
    stated = planes[0].repetition_time
    stated = stated if stated and _SHORTEST_VOLUME_TR <= stated <= LONGEST_TR else None
    if len(planes) == 1:
        return stated
    triggers, clocks = np.array([(plane.trigger_time, plane.clock) for plane in planes], float).T
    if stated and np.ptp(clocks) > 0:
        expected = stated * (len(planes) - 1)
        if abs(clocks[-1] - clocks[0] - expected) <= min(_CLOCK_ROUNDING, 0.4 * stated) + 1e-3 * expected:
            return stated
    if np.ptp(triggers) > 0:
        step = _even_step(triggers)
        return stated if stated and step and abs(step / stated - 1) < 1e-2 else step
    if len({plane.cardiac_percent for plane in planes}) > 1:
        return None
    return _even_step(clocks) if np.ptp(clocks) > 0 else stated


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
