"""How a `Volume` is laid out as a layer, and the way back.

napari's world is (t, Inferior, Posterior, Left): RAS, negated and reversed. With napari's own camera the first view
is then axial, anterior up, with the patient's right on the left. Arrays are flipped and transposed to fit, as views.
An oblique scan is laid out along its own axes, with its centre in the right place. `space` then fits it to a viewer.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from napari.layers import Layer
from nibabel.orientations import io_orientation
from numpy.typing import ArrayLike

from napari_medgpu.compute import Array
from napari_medgpu.core.gradients import with_directions
from napari_medgpu.core.volume import Volume
from napari_medgpu.plugin.layers.geometry import FrameAxis, Geometry

METADATA_KEY = "medgpu placement"
KIND_KEY = "medgpu kind"
"""In the metadata of a layer that shows a result: the kind of its map."""
BESIDE_KEY = "medgpu beside"
"""In the metadata of lines and points: the placement of the grid that they are drawn on."""
LINES_KEY = "medgpu streamlines"
"""In the metadata of streamlines: all of them, and the sample that is drawn."""
AXIS_LABELS = ("S-I", "A-P", "R-L")

WORLD_TO_RAS = np.array([[0, 0, -1, 0], [0, -1, 0, 0], [-1, 0, 0, 0], [0, 0, 0, 1.0]])  # its own inverse


@dataclass(frozen=True, eq=False)
class Placement:
    """A scan's grid and how a layer shows it. It holds no voxels, so results can keep it after the scan is closed."""

    scan: Volume
    """The affine, TR, gradients and header, with a single voxel."""
    shape: tuple[int, ...]
    """Of the whole scan."""
    axes: tuple[int, ...]
    """For each spatial axis of the layer, which of the scan's spatial axes it is."""
    flipped: tuple[bool, ...]
    """For each spatial axis of the layer, whether it runs against the scan's."""
    geometry: Geometry

    @classmethod
    def of(cls, volume: Volume) -> "Placement":
        """The standard view of a volume, or napari's own if it has no place."""
        if not volume.placed:
            n = len(volume.grid_shape)
            plain = Geometry.plain(volume.grid_shape)
            return cls(volume, volume.shape, tuple(range(n)), (False,) * n, plain).carrying(volume)
        size = (*volume.grid_shape[::-1], 1)[:3]
        spacing = np.linalg.norm(volume.affine[:3, :3], axis=0)
        nearest, sign = io_orientation(volume.affine).T
        voxel_axes = np.argsort(-nearest)  # of i, j and k, those nearest to z, y and x
        shape = tuple(size[axis] for axis in voxel_axes)
        matrix = np.diag([*spacing[voxel_axes], 1])
        matrix[:, 3] += WORLD_TO_RAS @ volume.affine @ _centre(size) - matrix @ _centre(shape)
        geometry = Geometry(shape, exact(matrix), ("millimeter",) * 3, (1.0,) * 3, AXIS_LABELS)
        axes = tuple((2 - voxel_axes).tolist())
        flipped = tuple((sign[voxel_axes] > 0).tolist())
        return cls(volume, volume.shape, axes, flipped, geometry).carrying(volume)

    @property
    def reorders(self) -> bool:
        return any(self.flipped) or self.axes != tuple(sorted(self.axes))

    @property
    def tilt(self) -> np.ndarray:
        """What the view leaves out: it takes directions as they are shown to the true ones."""
        return self.scan.affine[:3, :3] @ np.linalg.inv(self._affine_as_shown()[:3, :3])

    @property
    def tilt_degrees(self) -> float:
        """The largest angle between a voxel axis and the scanner's axis that is nearest to it."""
        return float(np.degrees(np.arccos(np.clip(np.diag(self.upright().tilt).min(), -1, 1))))

    @property
    def world_to_ras(self) -> np.ndarray:
        """Takes a point of napari's world, in mm, to the point in the scanner that this layer shows there."""
        return self.scan.affine @ np.linalg.inv(self._affine_as_shown()) @ WORLD_TO_RAS

    @property
    def index_to_ras(self) -> np.ndarray:
        """Takes an index along the layer's spatial axes, after a 0 if there are two, to the point in the scanner."""
        return self.world_to_ras @ self.geometry.matrix_mm

    @property
    def is_anatomical(self) -> bool:
        """Whether it is laid out in our world, unlike a plain array or a layer from another reader."""
        return self.scan.placed and self.geometry.labels == AXIS_LABELS

    @property
    def blank(self) -> Volume:
        """The scan at its full size, without values."""
        return self.scan.with_data(np.broadcast_to(False, self.shape))

    def upright(self) -> "Placement":
        """The standard view of this grid, along its own axes."""
        return Placement.of(self.blank)

    def holds(self, volume: Volume) -> bool:
        """Whether `volume` is on this very grid, in the same voxel order."""
        same_shape = (1, *self.shape)[-3:] == (1, *volume.shape)[-3:]
        return same_shape and self.scan.placed == volume.placed and np.allclose(self.scan.affine, volume.affine, 1e-9)

    def carrying(self, volume: Volume) -> "Placement":
        """This place, for another volume on the same grid."""
        frames = self.geometry.frames
        if volume.ndim < 4:
            frames = None
        elif frames is None or (volume.shape, volume.tr) != (self.shape, self.scan.tr):
            frames = _frame_axis(volume, in_pixels=self.geometry.units[-1] == "pixel")
        scan = replace(volume, data=np.zeros((1, 1, 1), np.uint8))
        return replace(self, scan=scan, shape=volume.shape, geometry=replace(self.geometry, frames=frames))

    def moved_to(self, geometry: Geometry, n_frames: int) -> "Placement":
        """The placement of this layer as it is now: it may have been moved, scaled or cropped since it was made."""
        scan = self.scan
        before = self.geometry
        grid = tuple(geometry.shape[axis] for axis in np.argsort(self.axes))
        if geometry.frames is not None:
            shape = (n_frames, *(1, *grid)[-3:])
        else:
            shape = self.shape[-3:] if geometry.shape == before.shape else grid
        now = replace(self, shape=shape, geometry=geometry)
        if shape[:-3] != self.shape[:-3]:
            scan = replace(scan, gradients=None, slice_times=None)
        if geometry.frames is None:
            scan = replace(scan, tr=None)
        elif before.frames is None or not np.isclose(geometry.frames.seconds or 0, before.frames.seconds or 0):
            scan = replace(scan, tr=geometry.frames.seconds)
        if geometry.shape != before.shape:
            scan = replace(scan, slice_times=None)
        if scan.placed and not geometry.coincides_with(before):
            scan = _with_affine(scan, scan.affine @ np.linalg.solve(self._affine_as_shown(), now._affine_as_shown()))
        elif not scan.placed and not geometry.is_plain:
            scan = replace(scan, affine=now._affine_as_shown(), placed=True)
        return replace(now, scan=scan)

    def to_layer(self, data: Array) -> Array:
        """A view of an array on this grid, with or without frames, in the layer's order."""
        lead = len(data.shape[:-3])
        stored = tuple(self.geometry.shape[axis] for axis in np.argsort(self.axes))
        data = data.reshape(data.shape[:lead] + stored).transpose(*range(lead), *(lead + axis for axis in self.axes))
        return data[self._flips()]

    def to_volume(self, data: Array) -> Volume:
        """The reverse of `to_layer`."""
        lead = data.ndim - len(self.axes)
        data = data[self._flips()].transpose(*range(lead), *(lead + np.argsort(self.axes)).tolist())
        grid = (1, *self.shape)[-3:] if lead else self.shape[-3:]
        return self.scan.with_data(data.reshape(data.shape[:lead] + grid))

    def index_of(self, point_mm: Sequence[float]) -> list[int]:
        """The index in the layer of the voxel at a point in RAS millimetres."""
        voxel = np.rint(np.linalg.solve(self.scan.affine, [*point_mm, 1])[len(self.axes) - 1 :: -1]).astype(int)
        steps = zip(voxel[list(self.axes)].tolist(), self.geometry.shape, self.flipped, strict=True)
        return [length - 1 - index if flip else index for index, length, flip in steps]

    def voxel_at(self, index: Sequence[int]) -> tuple[int, ...]:
        """The scan's (k, j, i) for an index along the layer's spatial axes."""
        steps = zip(index, self.geometry.shape, self.flipped, strict=True)
        unflipped = [length - 1 - place if flip else place for place, length, flip in steps]
        return (0, *(unflipped[axis] for axis in np.argsort(self.axes)))[-len(self.shape[-3:]) :]

    def steps_along(self, directions: np.ndarray) -> np.ndarray:
        """For (n, 3) vectors in RAS mm, the steps along the layer's spatial axes. They follow the tilt of the view."""
        steps = (directions @ np.linalg.inv(self.scan.affine[:3, :3]).T)[:, len(self.axes) - 1 :: -1]
        return steps[:, list(self.axes)] * np.where(self.flipped, -1, 1)

    def _flips(self) -> tuple[object, ...]:
        return (..., *(slice(None, None, -1 if flip else 1) for flip in self.flipped))

    def _affine_as_shown(self) -> np.ndarray:
        missing = 3 - len(self.axes)
        axes = (0,) * missing + tuple(axis + missing for axis in self.axes)
        lengths = (1, *self.geometry.shape)[-3:]
        flipped = (False, *self.flipped)[-3:]
        voxel_to_index = np.diag([0, 0, 0, 1.0])
        for row, (axis, length, flip) in enumerate(zip(axes, lengths, flipped, strict=True)):
            voxel_to_index[row, [2 - axis, 3]] = (-1, length - 1) if flip else (1, 0)
        return WORLD_TO_RAS @ self.geometry.matrix_mm @ voxel_to_index


def origin_of(layer: Layer) -> Path | None:
    return layer.metadata[METADATA_KEY].scan.origin if METADATA_KEY in layer.metadata else None


def has_gradients(layer: Layer) -> bool:
    return METADATA_KEY in layer.metadata and layer.metadata[METADATA_KEY].scan.gradients is not None


def exact(values: ArrayLike) -> np.ndarray:
    """Rounded so that sums and multiples are exact. napari counts a slider's steps by dividing the extent by the step
    and rounding down, so the least error would put the last slice or frame out of reach."""
    return np.asarray(np.round(np.multiply(values, 2.0**36)) / 2.0**36)


def _centre(size: tuple[int, ...]) -> np.ndarray:
    return np.array([*((length - 1) / 2 for length in size), 1])


def _frame_axis(volume: Volume, *, in_pixels: bool) -> FrameAxis:
    if in_pixels:
        return FrameAxis(1.0, 0.0, "pixel", "-4", None)
    # Subjects and gradients are counted in seconds too: napari drops all units if layers disagree about an axis.
    if volume.tr is None or volume.gradients is not None:
        return FrameAxis(1.0, 0.0, "second", "volume", None)
    return FrameAxis(float(exact(volume.tr)), 0.0, "second", "t", volume.tr)


def _with_affine(scan: Volume, affine: np.ndarray) -> Volume:
    gradients = scan.gradients
    old = scan.header
    if gradients is not None and gradients.frame == "fsl" and np.linalg.det(affine) * np.linalg.det(scan.affine) < 0:
        gradients = with_directions(gradients, gradients.bvecs * (-1, 1, 1))  # FSL's frame depends on the handedness
    header = replace(old, sform_code=old.sform_code or old.qform_code, qform_code=0, qform=None)
    return replace(scan, affine=affine, gradients=gradients, header=header)
