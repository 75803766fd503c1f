"""An image with its place in the scanner."""

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from napari_medgpu.compute import Array, in_threads, is_cupy, spans, to_host
from napari_medgpu.core.gradients import Gradients
from napari_medgpu.core.known import Action, Known, Step
from napari_medgpu.errors import MedGPUError, check_amount

_GRID_TOLERANCE = 0.02  # voxels; headers hold float32, and tools round them differently
_VALUES_PER_TASK = 1 << 20
_ALWAYS_FRESH_BYTES = 1 << 25


class SliceFields(NamedTuple):
    """NIfTI's slice_code, slice_start, slice_end and slice_duration."""

    code: int
    first: int
    last: int
    seconds: float


@dataclass(frozen=True, eq=False)
class Header:
    """What a NIfTI header said beyond the affine and the TR, kept so that saving gives it back."""

    sform_code: int = 2
    qform_code: int = 0
    qform: np.ndarray | None = None
    intent_code: int = 0
    intent_parameters: tuple[float, float, float] = (0.0, 0.0, 0.0)
    dim_info: int = 0
    frame_step: float = 1.0
    """pixdim[4] as it stood, in `frame_unit`, for when it is no believable TR."""
    frame_unit: str = "unknown"
    acquisition: Mapping[str, Any] = field(default_factory=dict)
    """What DICOM files said of how the scan was made, in BIDS's terms. It names nobody."""
    time_offset: float = 0.0
    """NIfTI's toffset in seconds, where it is no `Volume.start_time`."""
    slice_fields: SliceFields | None = None

    @property
    def has_orientation(self) -> bool:
        return bool(self.sform_code or self.qform_code)

    @property
    def slice_axis(self) -> int | None:
        """0, 1 or 2 if the slices are known to be stacked along i, j or k."""
        code = self.dim_info >> 4 & 3
        return code - 1 if code else None

    def with_slice_axis(self, axis: int) -> "Header":
        return replace(self, dim_info=self.dim_info & 15 | (axis + 1) << 4)


@dataclass(frozen=True, eq=False, init=False, repr=False)
class Volume:
    """An array, its voxel-to-RAS affine, and what its file knew.

    Parameters
    ----------
    data : NumPy, CuPy or Dask array
        In a file's own voxel order reversed: ``(t, k, j, i)``, ``(k, j, i)`` or ``(j, i)``. It is not copied.
    affine : (4, 4) array, optional
        Takes ``(i, j, k, 1)`` to RAS millimetres, as in nibabel. Without one, voxels are 1 mm and the image has no
        place: it matches any image of its shape, and is shown as the plain array would be.
    tr : float, optional
        Seconds between frames.
    slice_times : sequence of float, optional
        Seconds from the start of a frame to each slice.
    start_time : float, optional
        For a run whose slice timing has been corrected: seconds from the start of a frame to the moment that all its
        slices now stand for. It is BIDS's StartTime.
    gradients : Gradients, optional
        The diffusion weighting of each frame.
    name : str, optional
        Used in messages and layer names.
    """

    data: Array
    affine: np.ndarray
    _: KW_ONLY
    tr: float | None
    slice_times: tuple[float, ...] | None
    start_time: float | None
    gradients: Gradients | None
    name: str
    # The rest is private to the package.
    placed: bool = field(default=True)
    """Whether the affine was given, rather than assumed."""
    header: Header = field(default_factory=Header)
    known: Known = field(default_factory=Known)
    path: Path | None = None
    """The file that holds exactly these data."""
    files: frozenset[Path] = frozenset()
    """For a DICOM series: the absolute names of its files."""
    origin: Path | None = None
    """The file that this image descends from, which tells apart scans of one name."""
    filtered: tuple[str, str] | None = None
    """For the output of a filter: the operator, and the name of its input."""
    notes: tuple[str, ...] = ()
    """Warnings that arose when the file was read."""
    secondary: bool = False
    """Whether it only accompanies the main image of its file, as a phase does a magnitude."""

    def __init__(
        self,
        data: Array,
        affine: ArrayLike | None = None,
        *,
        tr: float | None = None,
        slice_times: Sequence[float] | None = None,
        start_time: float | None = None,
        gradients: Gradients | None = None,
        name: str = "image",
        placed: bool = True,
        header: Header | None = None,
        known: Known | None = None,
        path: Path | None = None,
        files: frozenset[Path] = frozenset(),
        origin: Path | None = None,
        filtered: tuple[str, str] | None = None,
        notes: Sequence[str] = (),
        secondary: bool = False,
    ) -> None:
        self.__dict__.update(
            data=_checked_data(data, name),
            affine=_read_only(np.eye(4) if affine is None else _checked_affine(affine, name)),
            tr=None if tr is None else check_amount("tr", tr, zero=False),
            slice_times=None if slice_times is None else tuple(map(float, slice_times)),
            start_time=None if start_time is None else check_amount("start_time", start_time),
            gradients=gradients,
            name=name,
            placed=placed and affine is not None,
            header=header or Header(),
            known=known or Known(),
            path=path,
            files=files,
            origin=origin,
            filtered=filtered,
            notes=tuple(notes),
            secondary=secondary,
        )

    def __repr__(self) -> str:
        spacing = " x ".join(f"{size:.3g}" for size in self.spacing_mm)
        return f"<Volume {self.name!r}: shape {self.shape}, {self.data.dtype}, {spacing} mm>"

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> np.ndarray:
        return np.array(to_host(self.data), dtype=dtype, copy=copy)

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.data.shape)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def grid_shape(self) -> tuple[int, ...]:
        """The shape of one frame."""
        return self.shape[-3:]

    @property
    def n_frames(self) -> int:
        return self.shape[0] if self.ndim == 4 else 1

    @property
    def spacing_mm(self) -> np.ndarray:
        """The size of a voxel along each axis of a frame, in the array's order."""
        return np.linalg.norm(self.affine[:3, : len(self.grid_shape)], axis=0)[::-1]

    @property
    def voxel_mm3(self) -> float:
        return float(f"{abs(np.linalg.det(self.affine)):.12g}")  # 8 rather than 7.999999999999998

    @property
    def offset_in_frame(self) -> float:
        """Seconds by which all slices are later than `slice_times` say. An offset outside the TR does not count."""
        return self.header.time_offset if 0 < self.header.time_offset <= (self.tr or 0) else 0.0

    @property
    def history(self) -> tuple[Step, ...]:
        """What is known to have been done to the image, in order."""
        return self.known.history

    @property
    def covered(self) -> np.ndarray | None:
        """Where a frame has data, or None if that is not known."""
        covered = self.known.covered
        if covered is None or _three(covered.shape) != _three(self.grid_shape):  # as after a layer was cropped
            return None
        if self._values_in(covered) < self.known.n_values:  # voxels have been cleared since, as by a mask
            return None
        return covered.reshape(self.grid_shape)

    @property
    def remembered_mask(self) -> np.ndarray | None:
        """The mask of an earlier step, as far as it has data. A later step takes it in place of finding the brain."""
        mask = self.known.mask
        covered = self.covered
        if mask is None or mask.shape != self.grid_shape:
            return covered if self.known.has_mask else None
        return mask if covered is None else mask & covered

    def _values_in(self, covered: np.ndarray) -> float:
        """How many covered voxels of a map are not 0. Other images are not counted, and give infinity."""
        if not isinstance(self.data, np.ndarray) or self.data.size != covered.size:
            return math.inf
        return int(np.count_nonzero((self.data != 0) & covered.reshape(self.shape)))

    def knowing(self, **facts: Any) -> "Volume":
        """The same image, with these fields of what is `known` replaced."""
        if "covered" in facts:
            count = math.inf if facts["covered"] is None else self._values_in(facts["covered"])
            facts["n_values"] = count if math.isfinite(count) else 0
            if facts["covered"] is None:
                facts["is_in_mask"] = False
        return replace(self, known=replace(self.known, **facts))

    def after(self, action: Action, by: str, **details: Any) -> "Volume":
        """The same image, with one more step in its history."""
        return replace(self, known=self.known.after(action, by, **details))

    def with_data(self, data: Array, **changes: Any) -> "Volume":
        """The same scan with other values, as from a filter."""
        changes = {"path": None, "files": frozenset(), "filtered": None} | changes
        return replace(self, data=data, **changes)

    def map_of(self, data: Array, name: str) -> "Volume":
        """A new quantity on this grid: it keeps the place, whose it is and the history, and drops the rest."""
        place = Header(self.header.sform_code, self.header.qform_code, self.header.qform)
        known = self.known.of_new_quantity()
        return Volume(data, self.affine, name=name, placed=self.placed, header=place, known=known, origin=self.origin)

    def require_frames(self, least: int, purpose: str, remedy: str) -> None:
        """Refuse an image that is not 4D with at least `least` frames."""
        if self.ndim < 4:
            raise MedGPUError(f"{self.name} is {self.ndim}D, but {purpose} needs a 4D image. {remedy}")
        if self.n_frames < least:
            raise MedGPUError(f"{self.name} has {self.n_frames} frames, but {purpose} needs {least} or more. {remedy}")

    def data_on_grid_of(self, other: "Volume") -> Array:
        """These data in the voxel order of `other`, which must have the same voxels, stored in any order."""
        problem = f"{_size(self)} voxels against {_size(other)}"
        if not (self.placed and other.placed):
            if _three(self.grid_shape) == _three(other.grid_shape):
                return self.data.reshape(self.shape[:-3] + other.grid_shape)
        elif (aligned := self._reordered_like(other)) is not None:
            return aligned.reshape(self.shape[:-3] + other.grid_shape)
        elif self.grid_shape == other.grid_shape:
            problem = "the same shape, but another position or voxel size"
        raise MedGPUError(f"{self.name} is not on the grid of {other.name} ({problem}). Resample it to that grid.")

    def _reordered_like(self, other: "Volume") -> Array | None:
        mine = np.array(_three(self.grid_shape)[::-1])
        theirs = np.array(_three(other.grid_shape)[::-1])
        to_mine = np.linalg.solve(self.affine, other.affine)[:3]
        axes = np.abs(to_mine[:, :3]).argmax(axis=0)  # my axis for each of their i, j and k
        if sorted(axes) != [0, 1, 2] or (mine[axes] != theirs).any():
            return None
        backwards = to_mine[axes, range(3)] < 0
        corners = np.array(list(itertools.product(*((0, n - 1) for n in theirs))))
        expected = np.where(backwards, theirs - 1 - corners, corners)
        if np.abs((corners @ to_mine[:, :3].T + to_mine[:, 3])[:, axes] - expected).max() > _GRID_TOLERANCE:
            return None
        data = self.data.reshape(self.n_frames, *mine[::-1].tolist()).transpose(0, *(3 - axes[::-1]).tolist())
        return data[(slice(None), *(slice(None, None, -1 if flip else 1) for flip in backwards[::-1]))]

    def mask_from(self, mask: "Volume | None") -> np.ndarray | None:
        """A mask as booleans on this grid: true where it is neither 0 nor NaN. None stands for every voxel."""
        if mask is None:
            return None
        values = to_host(mask.data_on_grid_of(self))
        inside: Any = values.astype(bool)
        if values.dtype.kind == "f":
            inside &= ~np.isnan(values)
        if mask.ndim == 4:
            # napari's new Labels layer on a 4D scan is 4D too, and people paint one of its frames.
            painted = inside[inside.reshape(len(inside), -1).any(axis=1)]
            if (painted != painted[:1]).any():
                raise MedGPUError(f"The mask {mask.name} differs from frame to frame. Use a 3D mask.")
            inside = inside.any(axis=0)
        if not inside.any():
            raise MedGPUError(f"The mask {mask.name} is empty. Mark some voxels, or leave the mask out.")
        return inside

    def gather(self, mask: np.ndarray | None, dtype: DTypeLike = np.float32) -> Array:
        """The voxels inside `mask` as a contiguous (frames, voxels) array, which may be a view: never write to it.

        It is a CuPy array if the data are, and otherwise a NumPy array.
        """
        if is_cupy(self.data):
            with self.data.device:
                rows = self.data.reshape(self.n_frames, -1)
                rows = rows if mask is None else rows.take(np.flatnonzero(mask), axis=1)
                return rows.astype(dtype, order="C", copy=False)
        frames = self.data if self.ndim == 4 else self.data[None]
        if mask is None and isinstance(frames, np.ndarray) and frames.flags.c_contiguous and frames.dtype == dtype:
            return np.asarray(frames).reshape(self.n_frames, -1)
        index = None if mask is None else np.flatnonzero(mask)
        voxels = math.prod(self.grid_shape)
        rows = np.empty((self.n_frames, voxels if index is None else len(index)), dtype)

        def fill(part: slice) -> None:
            values = np.asarray(frames[part]).reshape(-1, voxels)
            with np.errstate(over="ignore"):
                if index is not None and values.dtype == rows.dtype:
                    values.take(index, axis=1, mode="clip", out=rows[part])
                else:
                    rows[part] = values if index is None else values.take(index, axis=1, mode="clip")

        in_threads(fill, spans(self.n_frames, max(1, _VALUES_PER_TASK // voxels)))
        return rows

    def scatter(self, values: np.ndarray, mask: np.ndarray | None, name: str, *, outside: float = 0) -> "Volume":
        """The reverse of `gather`: (voxels,) or (frames, voxels) values as a map that covers `mask`."""
        shape = values.shape[:-1] + self.grid_shape
        if mask is None:
            return self.map_of(values.reshape(shape), name).knowing(covered=np.broadcast_to(True, self.grid_shape))
        # Zeros cost nothing in fresh memory. In used memory NumPy clears them under the GIL, which holds up threads.
        is_fresh = not outside and math.prod(shape) * values.itemsize >= _ALWAYS_FRESH_BYTES
        data = np.zeros(shape, values.dtype) if is_fresh else np.full(shape, outside, values.dtype)
        frames = data.reshape(-1, *self.grid_shape)
        rows = np.atleast_2d(values)

        def fill(part: slice) -> None:
            for frame, row in zip(frames[part], rows[part], strict=True):
                frame[mask] = row

        in_threads(fill, spans(len(rows), max(1, _VALUES_PER_TASK // mask.size)))
        image = self.map_of(data, name)
        count = int(np.count_nonzero(values != 0)) if len(rows) == 1 else 0
        return replace(image, known=replace(image.known, covered=mask, n_values=count))


def _three(shape: tuple[int, ...]) -> tuple[int, ...]:
    return (1, *shape)[-3:]


def _size(volume: Volume) -> str:
    return "x".join(map(str, volume.grid_shape[::-1]))


def _checked_data(data: Array, name: str) -> Array:
    if not (hasattr(data, "shape") and hasattr(data, "dtype")):
        raise MedGPUError(f"{name} must be a Volume, a nibabel image or an array, not {type(data).__name__}.")
    if not isinstance(data.dtype, np.dtype) or data.dtype.kind not in "biuf":
        raise MedGPUError(f"{name} holds {data.dtype} values. Convert it to real numbers, such as its magnitude.")
    if not 2 <= len(data.shape) <= 4 or 0 in data.shape:
        raise MedGPUError(f"{name} has shape {tuple(data.shape)}. Give an image with 2, 3 or 4 axes, none empty.")
    if isinstance(data, np.ma.MaskedArray):
        return np.ma.filled(data.astype(np.result_type(data.dtype, np.float32)), np.nan)
    return data


def _checked_affine(affine: ArrayLike, name: str) -> np.ndarray:
    try:
        matrix = np.array(affine, dtype=np.float64)
    except (TypeError, ValueError):
        matrix = np.empty(0)
    if matrix.shape == (4, 4) and _is_sound(matrix.tobytes()):
        return matrix
    if matrix.shape != (4, 4) or not _is_affine(matrix):
        raise MedGPUError(f"The affine of {name} must be a finite 4x4 matrix whose last row is 0, 0, 0, 1.")
    raise MedGPUError(f"The affine of {name} is singular, so its voxels have no size. Correct it or convert anew.")


def _is_affine(matrix: np.ndarray) -> bool:
    return bool(np.isfinite(matrix).all() and np.allclose(matrix[3], (0, 0, 0, 1)))


@lru_cache(maxsize=16)
def _is_sound(content: bytes) -> bool:
    """Whether these bytes are an affine that is not singular. Every copy of a volume asks, so the answer is kept."""
    matrix = np.frombuffer(content).reshape(4, 4)
    return _is_affine(matrix) and bool(np.linalg.matrix_rank(matrix[:3, :3]) == 3)


def _read_only(matrix: np.ndarray) -> np.ndarray:
    matrix.flags.writeable = False
    return matrix
