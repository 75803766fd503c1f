"""Which axes of a scan are filtered together, and what its fourth axis is."""

import re
from dataclasses import dataclass
from typing import Literal, TypeAlias

import numpy as np

from napari_medgpu.compute import Array
from napari_medgpu.errors import MedGPUError, check_choice
from napari_medgpu.io.gradient_files import gradient_fault
from napari_medgpu.io.names import beside
from napari_medgpu.io.sidecars import sidecar_fields
from napari_medgpu.volume import Volume

FourthAxis: TypeAlias = Literal["auto", "time", "cyclic", "channels"]

_SPECTRAL_UNITS = {"hz", "ppm", "rads"}
_VECTOR_INTENTS = {1004, 1005, 1006, 1007, 2003, 2004}  # NIfTI's matrices, vectors and colours
_CHANNEL_FIELDS = ("EchoTime", "InversionTime", "FlipAngle")
_GATING_FIELDS = ("CardiacNumberOfImages", "CardiacRRIntervalSpecified", "NominalPercentageOfCardiacPhase")
_FMRI_TR, _FMRI_FRAMES = (0.3, 6.0), 20


@dataclass(frozen=True)
class Axes:
    """Numbered as in (t, z, y, x), whatever the image has of them."""

    filtered: list[int]
    """One of length 1 is left out, so a cine slice is filtered in (t, y, x)."""
    rates: list[float]
    """For each, the finest voxel size over its own; 1 for time."""
    fourth: str | None
    """None if there are no frames, or each is filtered alone."""

    @property
    def order(self) -> list[int]:
        """The filtered axes last. Channels stay first."""
        return [axis for axis in range(4) if axis not in self.filtered] + self.filtered

    def arrange(self, array: Array) -> Array:
        """A 4D view in that order."""
        if not hasattr(array, "transpose"):
            return _Arranged(array, self.order)
        return array[(None,) * (4 - array.ndim)].transpose(self.order)


class _Arranged:
    """`Axes.arrange` for an array that can only be sliced, such as one of Zarr or HDF5."""

    def __init__(self, array: Array, order: list[int]) -> None:
        self._array, self._order, self._back = array, order, np.argsort(order)
        self.shape, self.dtype = tuple((1, 1, *array.shape)[axis - 4] for axis in order), array.dtype

    def _own(self, box: tuple[slice, ...]) -> tuple[slice, ...]:
        return tuple(box[axis] for axis in self._back)[-len(self._array.shape) :]

    def __getitem__(self, box: tuple[slice, ...]) -> np.ndarray:
        block = np.asarray(self._array[self._own(box)])
        return block[(None,) * (4 - block.ndim)].transpose(self._order)

    def __setitem__(self, box: tuple[slice, ...], block: np.ndarray) -> None:
        self._array[self._own(box)] = block.transpose(self._back)[(0,) * (4 - len(self._array.shape))]


def choose_axes(volume: Volume, dimensions: int | None, fourth_axis: str) -> Axes:
    check_choice("dimensions", dimensions, [2, 3, 4, None])
    check_choice("fourth_axis", fourth_axis, ["auto", "time", "cyclic", "channels"])
    if dimensions == 4 or fourth_axis != "auto":
        purpose = "filtering in 4D" if fourth_axis == "auto" else f"fourth_axis={fourth_axis!r}"
        volume.require_frames(2, purpose, "Choose a series, or leave that option at its default.")
        if dimensions not in (4, None):
            raise MedGPUError(f"{purpose} filters across frames, but dimensions={dimensions} does not. Drop one.")
    if (dimensions or 0) > volume.ndim:
        raise MedGPUError(f"{volume.name} is {volume.ndim}D, so it cannot be filtered in {dimensions}D.")
    count, fourth = dimensions or volume.ndim, None
    if count == 4 and volume.n_frames > 1:
        fourth = told_by_file(volume) if fourth_axis == "auto" else fourth_axis
    first = 1 if fourth == "channels" else 4 - count
    filtered = [axis for axis in range(first, 4) if volume.shape[axis - 4] > 1]
    if len(filtered) < 2:
        raise MedGPUError(f"{volume.name} has shape {volume.shape}, but the filter needs two axes longer than 1.")
    spacing = {axis: float(volume.spacing_mm[axis - 4]) for axis in filtered if axis}
    return Axes(filtered, [min(spacing.values()) / spacing[axis] if axis else 1.0 for axis in filtered], fourth)


def told_by_file(volume: Volume) -> str:
    """What the frames are; time, unless the gradients, the header or the sidecar say otherwise."""
    try:
        fields = sidecar_fields(beside(volume.path, ".json")) if volume.path else {}
    except MedGPUError:  # loading has already made a note of it
        fields = {}
    fields = {**volume.header.acquisition, **fields}
    listed = [value for name in _CHANNEL_FIELDS if isinstance(value := fields.get(name), list)]
    if (
        volume.gradients is not None
        or gradient_fault(volume)
        or volume.header.frame_unit in _SPECTRAL_UNITS
        or volume.header.intent_code in _VECTOR_INTENTS
        or any(len(values) == volume.n_frames and values.count(values[0]) < len(values) for values in listed)
    ):
        return "channels"
    return "cyclic" if any(fields.get(name) for name in _GATING_FIELDS) else "time"


def fmri_caution(volume: Volume, dimensions: int | None = None, fourth_axis: str = "auto") -> str | None:
    """What to tell the user before a scan that looks like fMRI is filtered with these options."""
    if choose_axes(volume, dimensions, fourth_axis).fourth is None or told_by_file(volume) != "time":
        return None
    named = re.search(r"(?<![a-z])(bold|fmri|func)", volume.name.lower())
    timed = _FMRI_TR[0] <= (volume.tr or 0) <= _FMRI_TR[1] and volume.n_frames >= _FMRI_FRAMES
    if not (named or timed or volume.slice_times):
        return None
    return (
        f"{volume.name} looks like fMRI. Filtering across its frames weakens activations and makes later p values "
        "wrong. For statistics, use the scan as it was, or filter each frame alone (3 dimensions)."
    )
