"""An anatomy that stays on its device, so that new light and new pictures are cheap."""

import math
import threading
from dataclasses import replace

import numpy as np

from napari_medgpu import compute
from napari_medgpu.compute import Progress, ProgressCallback, any_true, count_true
from napari_medgpu.core.volume import Volume
from napari_medgpu.errors import MedGPUError, check_amount
from napari_medgpu.filters.gaussian import bounding_box
from napari_medgpu.filters.upright import corners_mm, resampled
from napari_medgpu.render import gather
from napari_medgpu.render.blocks import any_in_block, grown
from napari_medgpu.render.camera import Camera
from napari_medgpu.render.cast import STRIDE, Look, cast, develop_into
from napari_medgpu.render.tissue import MARGIN, REACH, affine_of, finite_values, prepare

_SKY = gather.Sphere(radius=REACH, rays=32, steps=6, passed=0.55)
_GLOW = gather.Sphere(radius=REACH, rays=48, steps=6, passed=0.93)
_REACH_MM = 12.0
_OWN_LIGHT = 0.12
_DIMMEST = 0.25  # a voxel at the threshold, against one at the peak
_THRESHOLD_SHARE = 0.4
_SOFTNESS = 0.1  # of white matter's value: the range over which a voxel goes from empty to solid
_BYTES_PER_RAY = 64


def default_threshold(peak: float) -> float:
    return _THRESHOLD_SHARE * peak


def own_threshold(activity: Volume) -> float | None:
    """The value from which a test's map is significant, if it says so."""
    meaning = activity.known.meaning
    return meaning.threshold if meaning is not None and meaning.kind == "statistic" else None


def _check_activity(activity: Volume, anatomy: Volume) -> None:
    if activity.known.kind == "p":
        raise MedGPUError(
            f"{activity.name} is a map of p values, so the least significant voxels would shine brightest. "
            "Give the test's t, F or z map."
        )
    spaces = activity.known.space, anatomy.known.space
    if None not in spaces and len({str(space).startswith("MNI") for space in spaces}) > 1:
        raise MedGPUError(
            f"{activity.name} is in {spaces[0]} space, but {anatomy.name} is in {spaces[1]} space. "
            "Give the anatomy that the map is registered to."
        )


def emission(values: np.ndarray, threshold: float | None, peak: float | None) -> np.ndarray:
    """How strongly each voxel of a map shines, from -1 to 1."""
    size = np.abs(values)
    peak = float(size.max()) if peak is None else check_amount("peak", peak, zero=False)
    threshold = default_threshold(peak) if threshold is None else check_amount("threshold", threshold)
    shining = size >= np.float64(threshold)
    above = (size[shining].astype(float) - threshold) / (peak - threshold) if peak > threshold else 1.0
    strength = np.zeros(values.shape, np.float32)
    strength[shining] = np.sign(values[shining]) * (_DIMMEST + (1 - _DIMMEST) * np.minimum(above, 1))
    return strength


class Scene:
    """Dark until `relight` is called. Threads that share it hold its `lock`. The options are those of `light`."""

    def __init__(
        self,
        anatomy: Volume,
        *,
        mask: np.ndarray | None = None,
        strip_skull: bool = True,
        surface: float | None = None,
        device: str = "auto",
        progress: ProgressCallback | None = None,
    ) -> None:
        self.anatomy = anatomy
        self.lock = threading.Lock()
        self.lit_by: tuple[Volume, float | None, float | None] | None = None
        """The activity, threshold and peak."""
        self.shining = 0
        """How many of the activity's voxels shine."""
        surface = None if surface is None else check_amount("surface", surface, zero=False)
        counter = Progress(progress, 1)
        with compute.on(device) as backend:
            self.description = backend.description
            self.is_gpu = backend.is_gpu
            self._device = backend.description.split()[0]
            self.tissue = tissue = prepare(backend, anatomy, mask, strip_skull, surface)
            counter.advance(0)
            solid = ((tissue.values - np.float32(tissue.level)) / np.float32(min(_SOFTNESS, tissue.level)) + 0.5).clip(
                0, 1
            )
            self._density = (solid * gather.SOLID).astype(np.uint8)
            inside = tissue.values >= tissue.level
            self._near_surface = any_in_block(grown(inside, STRIDE) & grown(~inside, STRIDE))
            self._ambient = gather.ambient(backend, self._density, self._near_surface, self._sphere(_SKY), counter)
            self._light = backend.xp.zeros((*tissue.shape, 2), np.float32)
            self._lit = backend.xp.zeros_like(self._near_surface)

    def relight(
        self,
        activity: Volume,
        *,
        threshold: float | None = None,
        peak: float | None = None,
        progress: ProgressCallback | None = None,
    ) -> None:
        """Replace the light."""
        _check_activity(activity, self.anatomy)
        least = own_threshold(activity) if threshold is None else threshold
        strength = emission(finite_values(activity, "activity"), least, peak)
        affine = activity.affine
        if not (activity.placed and self.anatomy.placed):
            strength = activity.with_data(strength).data_on_grid_of(self.anatomy).reshape(self.anatomy.grid_shape)
            affine = affine_of(self.anatomy)
        if self._box_of(strength.shape, affine) is None:
            raise MedGPUError(f"{activity.name} lies outside {self.anatomy.name}. Register the two to one space.")
        tissue = self.tissue
        shining = strength != 0
        self.lit_by = None
        with compute.on(self._device) as backend:
            source = backend.xp.zeros(tissue.shape, np.float32)
            if any_true(shining):
                active = bounding_box(shining)
                shift = np.eye(4)
                shift[:3, 3] = [part.start - 0.5 for part in active[::-1]]
                if box := self._box_of(tuple(part.stop - part.start + 1 for part in active), affine @ shift):
                    origin = tissue.origin_mm + tissue.voxel_mm * np.array([part.start for part in box[::-1]])
                    there = backend.upload(strength)
                    source[box] = resampled(backend, there, affine, origin, tissue.voxel_mm, source[box].shape)
            counter = Progress(progress, 1)
            sphere = self._sphere(_GLOW)
            self._lit = gather.emitted(backend, self._density, source, sphere, _OWN_LIGHT, self._light, counter)
            del source  # before the job's memory is given back
        self.lit_by = (activity, threshold, peak)
        self.shining = count_true(shining)

    def picture(
        self,
        camera: Camera,
        look: Look,
        *,
        background: str | None = None,
        samples: int = 1,
        progress: ProgressCallback | None = None,
    ) -> np.ndarray:
        """(rows, columns, 4) RGBA bytes, from `samples` x `samples` rays a pixel."""
        rows, columns = camera.shape
        counter = Progress(progress, 1)
        picture = np.empty((rows, columns, 4), np.uint8)
        volumes = self._ambient, self._light, self._near_surface, self._lit
        with compute.on(self._device) as backend:
            at_once = max(1, (1 << 21) // (columns * samples**2))
            backend.how_many_fit(_BYTES_PER_RAY * min(rows, at_once) * columns * samples**2)
            for part in compute.spans(rows, at_once):
                strip = replace(
                    camera,
                    centre=camera.centre + camera.up * camera.pixel_mm * (rows - part.start - part.stop) / 2,
                    pixel_mm=camera.pixel_mm / samples,
                    shape=((part.stop - part.start) * samples, columns * samples),
                )
                rays = cast(backend, self.tissue, volumes, strip, look, counter)
                develop_into(picture[part], backend, rays, look.glow, background)
        return picture

    def _sphere(self, sphere: gather.Sphere) -> gather.Sphere:
        return replace(sphere, radius=float(np.clip(_REACH_MM / self.tissue.voxel_mm, sphere.steps, sphere.radius)))

    def _box_of(self, shape: tuple[int, ...], affine: np.ndarray) -> tuple[slice, ...] | None:
        """The part of the grid, short of its margin, that holds another grid."""
        places = ((corners_mm(shape, affine) - self.tissue.origin_mm) / self.tissue.voxel_mm)[:, ::-1]
        ends = zip(places.min(axis=0), places.max(axis=0), self.tissue.shape, strict=True)
        box = tuple(slice(max(math.floor(a), MARGIN), min(math.ceil(b) + 1, n - MARGIN)) for a, b, n in ends)
        return box if all(part.start < part.stop for part in box) else None
