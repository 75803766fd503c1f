"""Whether the slices that make up a frame belong together. A frame is never guessed."""

from collections.abc import Callable
from operator import attrgetter
from typing import NoReturn

import numpy as np

from napari_medgpu.errors import MedGPUError
from napari_medgpu.io.dicom.planes import Plane
from napari_medgpu.io.dicom.stacks import AGAIN, Stack

_B_ROUNDING = 0.02  # of the b-value
_DIRECTION_ROUNDING = 0.02
_WIDEST_PHASE = 15.0  # percent; a reconstruction at a fixed delay lies at another phase in each beat
_LONGEST_BEAT_RATIO = 2.0


def check_contents(stack: Stack) -> None:
    """Refuse a stack whose slices do not all have the same moments and weightings, in whatever order."""
    bvals = np.sort(_table(stack, lambda plane: plane.b_value), axis=0)
    if (np.ptp(bvals, axis=1) > 1 + _B_ROUNDING * bvals.max(axis=1)).any():
        _refuse(stack, "diffusion weighting")
    if len(stack.frames) > 1:
        numbers = np.sort(_table(stack, lambda plane: plane.time_index), axis=0)
        if (np.ptp(numbers, axis=1) > 0).any():
            _refuse(stack, "time")


def check_weightings(stack: Stack) -> None:
    """Refuse a stack unless the slices of each frame, as they are ordered, agree in their diffusion weighting."""
    bvals = _table(stack, lambda plane: plane.b_value)
    directions = np.array([[item.plane.gradient or (0, 0, 0) for item in frame] for frame in stack.frames])
    is_turned = np.ptp(directions, axis=1).max(axis=1) > _DIRECTION_ROUNDING
    if ((np.ptp(bvals, axis=1) > 1 + _B_ROUNDING * bvals.max(axis=1)) | (is_turned & (bvals[:, 0] != 0))).any():
        _refuse(stack, "diffusion weighting")


def check_frames(stack: Stack) -> None:
    """Refuse a stack unless the slices of each frame, as they are ordered, agree in time and weighting."""
    if len(stack.frames[0]) == 1:
        return
    check_weightings(stack)
    percents = _table(stack, lambda plane: plane.cardiac_percent)
    if len(stack.frames) == 1:
        if np.ptp(percents) > _WIDEST_PHASE:
            _refuse(stack, "cardiac phase")
        return
    if (np.ptp(_table(stack, lambda plane: plane.inversion_time), axis=1) > 0).any() and not _are_apart(percents):
        triggers = _table(stack, lambda plane: plane.trigger_time)
        if not _is_ordered(triggers):  # in a gated scan it follows each slice's own heartbeats
            _refuse(stack, "inversion time")
    if not _agree_in_time(stack, percents):
        _refuse(stack, "time")


def is_numbered_in_no_order(stack: Stack) -> bool:
    """Whether the files' numbers run through the frames in another order from one slice to the next."""
    numbers = np.array([[item.image.instance or 0 for item in frame] for frame in stack.frames])
    return bool(np.ptp(np.argsort(numbers, axis=0, kind="stable"), axis=1).any())


def are_frames_told_apart(stack: Stack) -> bool:
    """Whether a standard field leaves no doubt which slices make each frame."""
    fields = map(attrgetter, ("time_index", "reference_time", "clock"))
    return any(_are_apart(_table(stack, field)) for field in fields) or _are_apart(_acquisitions(stack))


def _acquisitions(stack: Stack) -> np.ndarray:
    return np.array([[item.image.acquisition for item in frame] for frame in stack.frames], float)


def _agree_in_time(stack: Stack, percents: np.ndarray) -> bool:
    """Judged by the first field that tells the frames apart."""
    numbers = _table(stack, lambda plane: plane.time_index)
    references = _table(stack, lambda plane: plane.reference_time)
    for stated in (numbers, references, percents):
        if np.ptp(stated, axis=0).max() > 0:
            return _are_apart(stated) or (stated is numbers and not np.ptp(stated, axis=1).any())
    triggers = _table(stack, lambda plane: plane.trigger_time)
    if np.ptp(triggers, axis=0).max() > 0:
        return _is_ordered(triggers) and _are_same_phases(triggers)
    clocks = _table(stack, lambda plane: plane.clock)
    if np.ptp(clocks, axis=0).max() > 0:
        return bool((clocks[:-1].max(axis=1) <= clocks[1:].min(axis=1)).all())
    if _are_apart(_acquisitions(stack)) or _is_ordered(_table(stack, lambda plane: plane.b_value)):
        return True
    places = [[(item.image.instance or 0, item.plane.index) for item in frame] for frame in stack.frames]
    steps = np.diff(places, axis=0)  # nothing is left but the files' numbers, which must then follow a rule
    return bool(steps.any(axis=2).all() and not np.ptp(steps, axis=1).any())


def _table(stack: Stack, field: Callable[[Plane], float | None]) -> np.ndarray:
    """(frames, slices), with NaN where a plane lacks the field."""
    return np.array([[field(item.plane) for item in frame] for frame in stack.frames], float)


def _is_ordered(table: np.ndarray) -> bool:
    return bool((np.diff(table, axis=0) > 0).all())


def _are_apart(table: np.ndarray) -> bool:
    """Whether all the slices of each frame come before all those of the next."""
    return bool((table[:-1].max(axis=1) < table[1:].min(axis=1)).all())


def _are_same_phases(triggers: np.ndarray) -> bool:
    """Each slice of a cine has heartbeats of its own, so its times are compared as shares of their span."""
    spans = triggers[-1] - triggers[0]
    steps = len(triggers) - 1
    shares = (triggers - triggers[0]) / spans
    return bool(
        spans.max() < _LONGEST_BEAT_RATIO * spans.min()
        and np.ptp(shares, axis=1).max() * steps < 0.3
        and np.ptp(triggers[0]) * steps < 0.95 * spans.min()
    )


def _refuse(stack: Stack, what: str) -> NoReturn:
    raise MedGPUError(
        f"The slices of DICOM series {stack.name} disagree in {what}, so its volumes cannot be put together. {AGAIN}"
    )
