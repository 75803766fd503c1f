"""Which axes of a scan are filtered together, and what its frames are."""

import re
from dataclasses import dataclass
from typing import Literal, TypeAlias

import numpy as np

from napari_medgpu.compute import Array
from napari_medgpu.core.volume import Volume
from napari_medgpu.denoise.frame_order import are_channels, bright_voxels, has_bolus
from napari_medgpu.errors import MedGPUError
from napari_medgpu.io.metadata.gradient_files import gradient_fault
from napari_medgpu.io.metadata.sidecars import sidecar_fields
from napari_medgpu.io.names import beside

FourthAxis: TypeAlias = Literal["auto", "time", "cyclic", "channels"]

_SPECTRAL_UNITS = {"hz", "ppm", "rads"}
_VECTOR_INTENTS = {1004, 1005, 1006, 1007, 2003, 2004}  # NIfTI's matrices, vectors and colours
_CHANNEL_FIELDS = ("EchoTime", "InversionTime", "FlipAngle")
_GATING_FIELDS = ("CardiacNumberOfImages", "CardiacRRIntervalSpecified", "NominalPercentageOfCardiacPhase")
_FMRI_NAME = re.compile(r"(?<![a-z])(bold|fmri|func)")
_FMRI_TR = (0.3, 6.0)
_FMRI_FRAMES = 20
_ROUNDING = 1e-5  # by which a header may make equal voxel sizes differ


@dataclass(frozen=True)
class Frames:
    kind: str
    """One of "time", "cyclic" and "channels"."""
    is_fmri: bool = False


@dataclass(frozen=True)
class Axes:
    """Numbered as in (t, z, y, x), whatever the image has of them."""

    filtered: list[int]
    """One of length 1 is left out, so a cine slice is filtered in (t, y, x)."""
    rates: list[float]
    """For each, the finest voxel size over its own; 1 for time."""
    fourth: str | None
    """None if there are no frames, or each is filtered alone."""
    frames: Frames | None = None
    """What the scan itself tells of its frames. None if they are not looked at."""

    @property
    def spares_fmri(self) -> bool:
        """Whether each frame is filtered alone because the scan looks like fMRI."""
        return self.frames is not None and self.fourth is None

    @property
    def measured(self) -> list[int]:
        """Those along which the noise is measured. Time, which removes the anatomy, is safe to use for that."""
        return [0, *self.filtered] if self.spares_fmri else self.filtered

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
        self._array = array
        self._order = order
        self._back = np.argsort(order)
        self.shape = tuple((1, 1, *array.shape)[axis - 4] for axis in order)
        self.dtype = array.dtype

    def _own(self, box: tuple[slice, ...]) -> tuple[slice, ...]:
        return tuple(box[axis] for axis in self._back)[-len(self._array.shape) :]

    def __getitem__(self, box: tuple[slice, ...]) -> np.ndarray:
        block = np.asarray(self._array[self._own(box)])
        return block[(None,) * (4 - block.ndim)].transpose(self._order)

    def __setitem__(self, box: tuple[slice, ...], block: np.ndarray) -> None:
        self._array[self._own(box)] = block.transpose(self._back)[(0,) * (4 - len(self._array.shape))]


def choose_axes(
    volume: Volume,
    dimensions: int | None,
    fourth_axis: str,
    mask: np.ndarray | None = None,
    frames: Frames | None = None,
) -> Axes:
    """Check the options, and fill in their defaults. `frames`, if they are known, saves looking at the scan."""
    if dimensions == 4 or fourth_axis != "auto":
        purpose = "filtering in 4D" if fourth_axis == "auto" else f"fourth_axis={fourth_axis!r}"
        volume.require_frames(2, purpose, "Choose a series, or leave that option at its default.")
        if dimensions not in (4, None):
            raise MedGPUError(f"{purpose} filters across frames, but dimensions={dimensions} does not. Drop one.")
    if (dimensions or 0) > volume.ndim:
        raise MedGPUError(f"{volume.name} is {volume.ndim}D, so it cannot be filtered in {dimensions}D.")
    count = dimensions or volume.ndim
    fourth = None
    if count == 4 and volume.n_frames > 1:
        frames = frames or identify_frames(volume, mask)
        if fourth_axis != "auto":
            fourth = fourth_axis
        elif frames.is_fmri and dimensions is None:
            count = 3
        else:
            fourth = frames.kind
    else:
        frames = None
    first = 1 if fourth == "channels" else 4 - count
    filtered = [axis for axis in range(first, 4) if volume.shape[axis - 4] > 1]
    if len(filtered) < 2:
        raise MedGPUError(f"{volume.name} has shape {volume.shape}, but the filter needs two axes longer than 1.")
    spacing = {axis: float(volume.spacing_mm[axis - 4]) for axis in filtered if axis}
    rates = [min(spacing.values()) / spacing[axis] if axis else 1.0 for axis in filtered]
    rates = [1.0 if rate > 1 - _ROUNDING else rate for rate in rates]
    return Axes(filtered, rates, fourth, frames)


def identify_frames(volume: Volume, mask: np.ndarray | None = None) -> Frames:
    """Tell what the frames are from the file, or else from the values inside `mask`."""
    if (told := frames_without_reading(volume)) is not None:
        return told
    series = bright_voxels(volume, mask)
    if series is not None and volume.known.frames is None and are_channels(series):
        return Frames("channels")
    is_perfusion = series is not None and has_bolus(series)
    return Frames("time", is_fmri=_is_timed_like_fmri(volume) and not is_perfusion)


def frames_without_reading(volume: Volume) -> Frames | None:
    """What the frames are, or None if only the values can tell."""
    if (kind := told_by_file(volume)) != "time":
        return Frames(kind)
    if _FMRI_NAME.search(volume.name.lower()):
        return Frames("time", is_fmri=True)
    if volume.known.frames == "time" and not _is_timed_like_fmri(volume):
        return Frames("time")
    return None


def told_by_file(volume: Volume) -> str:
    """What the frames are; time, unless the gradients, the header, the sidecar or the history say otherwise."""
    fields = acquisition_fields(volume)
    listed = [value for name in _CHANNEL_FIELDS if isinstance(value := fields.get(name), list)]
    if (
        volume.gradients is not None
        or gradient_fault(volume)
        or volume.known.frames in ("diffusion", "channels")
        or volume.header.frame_unit in _SPECTRAL_UNITS
        or volume.header.intent_code in _VECTOR_INTENTS
        or fields.get("ArterialSpinLabelingType")
        or any(len(values) == volume.n_frames and values.count(values[0]) < len(values) for values in listed)
    ):
        return "channels"
    return "cyclic" if any(fields.get(name) for name in _GATING_FIELDS) else "time"


def acquisition_fields(volume: Volume) -> dict[str, object]:
    """How the scan was made, in BIDS's terms, from its DICOM files or its sidecar."""
    try:
        fields = sidecar_fields(beside(volume.path, ".json")) if volume.path else {}
    except MedGPUError:  # loading has already made a note of it
        fields = {}
    return {**volume.header.acquisition, **fields}


def _is_timed_like_fmri(volume: Volume) -> bool:
    """So are most diffusion and perfusion scans, which only their values tell apart."""
    has_tr = _FMRI_TR[0] <= (volume.tr or 0) <= _FMRI_TR[1]
    return bool(volume.slice_times) or (has_tr and volume.n_frames >= _FMRI_FRAMES)


def fmri_caution(volume: Volume, axes: Axes) -> str | None:
    """The warning to give before a scan that looks like fMRI is filtered across its frames."""
    if axes.fourth is None or axes.frames is None or not axes.frames.is_fmri:
        return None
    return (
        f"{volume.name} looks like fMRI. Filtering across its frames weakens activations and makes later p values "
        "wrong. For statistics, use the scan as it was, or filter each frame alone (3 dimensions)."
    )
