"""The smooth field that multiplies an MR image, estimated as N4 does (Tustison et al. 2010)."""

from dataclasses import dataclass
from itertools import islice

import numpy as np

from napari_medgpu.anatomy import sharpening
from napari_medgpu.anatomy.extraction.intensities import is_hounsfield
from napari_medgpu.compute import Array, Backend, Progress, to_host
from napari_medgpu.core.volume import Volume
from napari_medgpu.filters import separable
from napari_medgpu.filters.gaussian import bounding_box
from napari_medgpu.filters.separable import Separable, along_axes
from napari_medgpu.filters.values import LARGEST_VALUE

LEVELS = 4
_ITERATIONS = 50  # at most, on each level
_TOLERANCE = 1e-4  # the standard deviation of an update of the log field
_CHECK_EVERY = 5
_FIRST_SPAN_MM = 200.0
_SAMPLES_ACROSS = 45  # along the mask's longest side: 4 mm in a human brain
_SAMPLES_ACROSS_SLICE = 128
_OUTLIERS = 0.001  # the share of the samples at each end that may not stretch the histogram
_LEAST_SAMPLES = 32
_CT_SAMPLES_ACROSS = 32


@dataclass(frozen=True)
class BiasField:
    """The log of the field: a sum of cubic B-splines, with mean 0 in the mask."""

    coefficients: list[np.ndarray]
    """For each level, (z, y, x)."""
    box: tuple[slice, ...]
    """The voxels that the splines span. Beyond them the field stays as it is on the box's faces."""

    def on_grid(self, backend: Backend, shape: tuple[int, ...]) -> Array:
        """The field itself, by which the image is to be divided."""
        # A spline is also one of the next finer level, so one product at full size gives the sum of all.
        total = self.coefficients[0]
        for finer in self.coefficients[1:]:
            total = finer + along_axes(total[None], [_subdivision(count) for count in total.shape])[0]
        axes = zip(shape, self.box, total.shape, strict=True)
        bases = [backend.upload(_basis(np.arange(length), part, count), np.float32) for length, part, count in axes]
        field = along_axes(backend.upload(total[None], np.float32), bases)[0]
        return backend.xp.exp(field, out=field)


def is_ct(volume: Volume, values: Array) -> bool:
    """Whether its DICOM files say so, or its `values`, on either device, look like Hounsfield units."""
    if volume.header.acquisition.get("Modality") == "CT":
        return True
    some = tuple(slice(None, None, 1 + length // _CT_SAMPLES_ACROSS) for length in values.shape)
    return is_hounsfield(to_host(values[some]).astype(np.float64).ravel())


def may_be_shaded(volume: Volume) -> bool:
    """Whether it is one MR scan that is not known to be corrected, rather than a CT, a PET or a map."""
    if volume.n_frames > 1 or volume.known.kind not in (None, "image") or volume.known.steps("bias-corrected"):
        return False
    return volume.header.acquisition.get("Modality") not in ("PT", "NM") and not is_ct(volume, volume.data)


def load_kernels(backend: Backend) -> None:
    sharpening.load_kernels(backend)
    separable.load_kernels(backend)


def corrected(backend: Backend, values: Array, inside: np.ndarray, spacing_mm: np.ndarray) -> Array:
    """A (z, y, x) float32 image on the device, divided by the field that the voxels `inside` show."""
    field = find_field(backend, values, inside, spacing_mm)
    return values if field is None else values / field.on_grid(backend, values.shape)


def find_field(
    backend: Backend,
    values: Array,
    inside: np.ndarray,
    spacing_mm: np.ndarray,
    *,
    levels: int = LEVELS,
    counter: Progress | None = None,
) -> BiasField | None:
    """Estimate the field from the positive voxels `inside`, or return None if there are too few.

    `values` is a (z, y, x) float32 image on the device. The counter advances once a level.
    """
    if not inside.any():
        return None
    xp = backend.xp
    box = bounding_box(inside)
    extent_mm = np.array([part.stop - part.start for part in box]) * spacing_mm
    lattice = _lattice(box, extent_mm, spacing_mm)
    samples = backend.download(xp.ascontiguousarray(values[lattice]))
    usable = inside[lattice] & (samples > 0) & (samples < LARGEST_VALUE)
    if np.count_nonzero(usable) < _LEAST_SAMPLES:
        return None
    logs = np.log(samples[usable])
    low, high = np.quantile(logs, [_OUTLIERS, 1 - _OUTLIERS])
    logs = backend.upload(logs.clip(low, high) - logs.mean(), np.float32)
    start = logs.copy()

    positions = [np.arange(part.start, part.stop, part.step) for part in lattice]
    spans = np.maximum(np.rint(extent_mm / _FIRST_SPAN_MM), 1).astype(int)
    coefficients = []
    for level in range(levels):
        axes = zip(positions, box, spans * 2**level + 3, strict=True)
        spline = _Spline(backend, [_basis(*axis) for axis in axes], usable)
        coefficients.append(_take_out(backend, spline, logs))
        if counter is not None:
            counter.advance()
    coefficients[0] -= float((start - logs).mean())
    return BiasField(coefficients, box)


def _take_out(backend: Backend, spline: "_Spline", logs: Array) -> np.ndarray:
    """Take one level's field out of `logs`, in place, and return its coefficients."""
    total = backend.xp.zeros(spline.shape, np.float32)

    def step() -> Array:
        nonlocal total, logs
        update = spline.fit(sharpening.excess(backend, logs))
        change = spline.at_samples(update)
        total += update
        logs -= change
        return change

    for iteration, change in enumerate(islice(backend.iterations(step), _ITERATIONS), 1):
        if iteration % _CHECK_EVERY == 0 and float(change.std()) < _TOLERANCE:
            break
    return backend.download(total).astype(np.float64)


def _lattice(box: tuple[slice, ...], extent_mm: np.ndarray, spacing_mm: np.ndarray) -> tuple[slice, ...]:
    """Every few voxels of the box. They are not averaged, which would blur the histogram."""
    is_slice = any(part.stop - part.start == 1 for part in box)
    step_mm = extent_mm.max() / (_SAMPLES_ACROSS_SLICE if is_slice else _SAMPLES_ACROSS)
    steps = np.maximum(np.rint(step_mm / spacing_mm), 1).astype(int).tolist()
    return tuple(
        slice(part.start + (part.stop - part.start - 1) % step // 2, part.stop, step)
        for part, step in zip(box, steps, strict=True)
    )


class _Spline:
    """The local B-spline approximation of Lee, Wolberg and Shin (1997), which is separable on a lattice."""

    def __init__(self, backend: Backend, bases: list[np.ndarray], usable: np.ndarray) -> None:
        self.shape = tuple(basis.shape[1] for basis in bases)
        self._places = backend.upload(np.flatnonzero(usable))
        self._grid = backend.xp.zeros((1, *usable.shape), np.float32)
        self._evaluate = Separable(backend, bases)
        self._gather = Separable(backend, [(basis**3 / (basis**2).sum(axis=1, keepdims=True)).T for basis in bases])
        weight = along_axes(usable[None].astype(float), [basis.T**2 for basis in bases])[0]
        self._per_weight = backend.upload(np.where(weight > 1e-20, 1 / np.maximum(weight, 1e-20), 0), np.float32)

    def fit(self, samples: Array) -> Array:
        self._grid.reshape(-1)[self._places] = samples
        return self._gather(self._grid)[0] * self._per_weight

    def at_samples(self, coefficients: Array) -> Array:
        return self._evaluate(coefficients[None]).reshape(-1).take(self._places)


def _basis(positions: np.ndarray, part: slice, count: int) -> np.ndarray:
    """(positions, count): the cubic B-splines that span the voxels `part` of an axis."""
    along = np.clip((positions - part.start + 0.5) / (part.stop - part.start), 0, 1) * (count - 3)
    distance = np.abs(along[:, None] + 1 - np.arange(count))
    return np.asarray((np.maximum(2 - distance, 0) ** 3 - 4 * np.maximum(1 - distance, 0) ** 3) / 6)


def _subdivision(count: int) -> np.ndarray:
    """Turns `count` coefficients into those of the same curve with knots half as far apart."""
    offset = np.abs(np.arange(2 * count - 3)[:, None] + 1 - 2 * np.arange(count))
    return np.array([6, 4, 1, 0])[np.minimum(offset, 3)] / 8
