"""Where a layer's voxels lie in napari's world."""

import itertools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from napari.utils.transforms import Affine

from napari_medgpu.errors import MedGPUError

_SAME_PLACE = 1e-6  # of a voxel; napari takes transforms apart and puts them together again


class FrameAxis(NamedTuple):
    """The first axis of a 4D layer, or of a slice in time."""

    step: float
    start: float
    unit: str
    label: str
    seconds: float | None
    """The step, if it is a time between frames."""


@dataclass(frozen=True, eq=False)
class Geometry:
    """A layer's two or three spatial axes, and its frame axis if it has one."""

    shape: tuple[int, ...]
    matrix: np.ndarray
    """Takes an index, with a 1 appended, to the world."""
    units: tuple[str, ...]
    mm_per_unit: tuple[float, ...]
    labels: tuple[str, ...]
    frames: FrameAxis | None = None

    @classmethod
    def plain(cls, shape: tuple[int, ...]) -> "Geometry":
        """What napari gives a bare array."""
        n = len(shape)
        return cls(shape, np.eye(n + 1), ("pixel",) * n, (1.0,) * n, tuple(map(str, range(-n, 0))))

    @classmethod
    def of_layer(cls, shape: tuple[int, ...], state: Mapping[str, Any]) -> "Geometry":
        """From the shape and the settings of a layer, as napari hands them to a writer."""
        own = Affine(state["scale"], state["translate"], rotate=np.array(state["rotate"]), shear=state["shear"])
        matrix = np.asarray(state["affine"]) @ own.affine_matrix
        units = state["units"]
        labels = state["axis_labels"]
        frames = None
        second = _size_of(units[0], "s")
        if len(shape) == 4 or (len(shape) == 3 and second):
            if not (np.allclose(matrix[0, 1:-1], 0) and np.allclose(matrix[1:, 0], 0)):
                raise MedGPUError(f"The transform of {state['name']} mixes its frames with space. Reset its transform.")
            step = float(matrix[0, 0])
            seconds = abs(step) * second if second and labels[0] != "volume" else None
            frames = FrameAxis(step, float(matrix[0, -1]), str(units[0]), labels[0], seconds)
            shape = shape[1:]
            matrix = matrix[1:, 1:]
            units = units[1:]
            labels = labels[1:]
        mm_per_unit = tuple(_size_of(unit, "mm") or 1.0 for unit in units)
        return cls(tuple(shape), matrix, tuple(map(str, units)), mm_per_unit, tuple(labels), frames)

    @property
    def is_plain(self) -> bool:
        return set(self.units) == {"pixel"} and self.coincides_with(Geometry.plain(self.shape))

    @property
    def matrix_mm(self) -> np.ndarray:
        """`matrix` in millimetres, for three axes. A pixel counts as 1 mm."""
        matrix = np.eye(4)
        n = len(self.matrix)
        matrix[-n:, -n:] = np.diag([*self.mm_per_unit, 1]) @ self.matrix
        return matrix

    @property
    def box_mm(self) -> np.ndarray:
        """The least and the greatest coordinates of the voxels' faces."""
        points = corners(np.full(3, -0.5), np.array((1, *self.shape)[-3:]) - 0.5) @ self.matrix_mm[:3].T
        return np.array([points.min(axis=0), points.max(axis=0)])

    def coincides_with(self, other: "Geometry") -> bool:
        """Whether the two show each voxel in the same place."""
        tolerance = _SAME_PLACE * np.abs(self.matrix_mm[-len(self.matrix) : 3, :3]).max()
        return self.shape == other.shape and np.allclose(self.matrix_mm, other.matrix_mm, 1e-9, tolerance)

    def settings(self) -> dict[str, Any]:
        """The keyword arguments that put a layer here."""
        matrix = self.matrix
        units = self.units
        labels = self.labels
        if self.frames is not None:
            matrix = np.pad(matrix, (1, 0))
            matrix[0, [0, -1]] = self.frames.step, self.frames.start
            units = (self.frames.unit, *units)
            labels = (self.frames.label, *labels)
        linear = matrix[:-1, :-1]
        if np.array_equal(linear, np.diag(np.diag(linear))):
            scale = np.diag(linear)
            translate = matrix[:-1, -1]
            affine = np.eye(len(matrix))
        else:
            scale = np.linalg.norm(linear, axis=0)
            translate = np.zeros(len(linear))
            affine = matrix / [*scale, 1]
        return dict(scale=tuple(scale), translate=tuple(translate), affine=affine, units=units, axis_labels=labels)


def corners(low: np.ndarray, high: np.ndarray) -> np.ndarray:
    """The eight corners of a box, each with a 1 appended."""
    return np.array(list(itertools.product(*zip(low, high, strict=True), [1])), float)


def _size_of(unit: Any, reference: str) -> float | None:
    return float((1 * unit).to(reference).magnitude) if unit.is_compatible_with(reference) else None
