"""What a picture is painted from: scans, coloured maps, directions, labels, outlines and edges.

Each layer holds 3D NumPy volumes, as `planes.single_frame` gives them, on any grid. Only the plane in view is cut.
"""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np
from scipy import ndimage

from napari_medgpu.core.volume import Volume
from napari_medgpu.figures import colours
from napari_medgpu.figures.planes import Plane

Colour = tuple[float, float, float]

_SAMPLES = 1 << 20
_DIMMED = 1.2  # an underlay's white lies this far up its range, which lets colours stand out
_LINE = 1 / 300  # of a picture's longer side
_EDGE_SHARE = 0.5  # of the ridges of the gradient within the head, the strongest are drawn
_AIR = 0.05
_MOST_IN_LEGEND = 12


@dataclass(frozen=True)
class Scale:
    """A colour map over a range of values."""

    colormap: str
    limits: tuple[float, float]
    span: tuple[float, float] | None = None
    """The values that are painted, if not all. Its colour bar covers just these."""

    def colours(self, values: np.ndarray) -> np.ndarray:
        low, high = self.limits
        return colours.ramp(self.colormap, (values - low) / (high - low) if high > low else np.ones_like(values))


@dataclass(frozen=True)
class Key:
    """What explains a layer's colours: colour bars from the lowest up, or named swatches."""

    label: str = ""
    scales: tuple[Scale, ...] = ()
    swatches: tuple[tuple[str, Colour], ...] = ()


class Layer(Protocol):
    @property
    def key(self) -> Key | None: ...

    def paint(self, canvas: np.ndarray, plane: Plane) -> None:
        """Draw onto (rows, columns, 3) colours from 0 to 1."""


def painted(layers: Iterable[Layer], plane: Plane, pixel_mm: float, *, background: float = 0) -> np.ndarray:
    """(rows, columns, 3) bytes of the layers on a plane, the first at the bottom."""
    canvas = np.full((*plane.shape_for(pixel_mm), 3), background, np.float32)
    for layer in layers:
        layer.paint(canvas, plane)
    return np.rint(255 * canvas).astype(np.uint8)


def direction_key(*, is_placed: bool) -> Key:
    names = ("left-right", "front-back", "head-foot") if is_placed else ("x", "y", "z")
    return Key(swatches=tuple(zip(names, ((1, 0, 0), (0, 1, 0), (0, 0, 1)), strict=True)))


def window_of(volume: Volume) -> tuple[float, float]:
    """Contrast limits, from up to a million voxels."""
    low, high = colours.window(_sample_of(volume), volume.name)
    return 0.0 if 0 < low < 0.02 * high else low, high


def _sample_of(volume: Volume) -> np.ndarray:
    step = slice(None, None, math.ceil((volume.data.size / _SAMPLES) ** (1 / 3)))
    return np.asarray(volume.data[step, step, step])


@dataclass(frozen=True, eq=False)
class Values:
    """A scan or a map through colour maps. NaN, and values beyond every scale's span, are clear."""

    volume: Volume
    scales: tuple[Scale, ...]
    label: str | None = None
    """Of its colour bar. With None it has none."""
    smooth: bool = False

    @classmethod
    def underlay(cls, volume: Volume) -> "Values":
        """A scan in dimmed greys. A stripped brain has no dark voxels, so its black begins above 0."""
        low, high = window_of(volume)
        values = _sample_of(volume)
        if low == 0 and len(tissue := values[values > 0]) and (darkest := np.percentile(tissue, 5)) < 0.9 * high:
            low = 0.6 * float(darkest)
        return cls(volume, (Scale("gray", (low, low + _DIMMED * (high - low))),), smooth=True)

    @property
    def key(self) -> Key | None:
        return None if self.label is None or not self.scales else Key(self.label, self.scales)

    def paint(self, canvas: np.ndarray, plane: Plane) -> None:
        values = plane.sample(self.volume, canvas.shape[:2], smooth=self.smooth)
        for scale in self.scales:
            low, high = scale.span or (-np.inf, np.inf)
            shown = (values >= low) & (values <= high)
            canvas[shown] = scale.colours(values[shown])


@dataclass(frozen=True, eq=False)
class Directions:
    """Red for left-right, green for front-back and blue for head-foot."""

    channels: tuple[Volume, ...]
    """The size of each component, times the brightness."""
    smooth: bool = False

    @property
    def key(self) -> Key:
        return direction_key(is_placed=self.channels[0].placed)

    def paint(self, canvas: np.ndarray, plane: Plane) -> None:
        values = np.dstack([plane.sample(channel, canvas.shape[:2], smooth=self.smooth) for channel in self.channels])
        shown = (values > 0).any(axis=-1)
        canvas[shown] = np.clip(np.nan_to_num(values[shown]), 0, 1)


@dataclass(frozen=True, eq=False)
class Colours:
    """An image in its own colours."""

    channels: tuple[Volume, ...]
    """Red, green, blue and perhaps opacity, from 0 to 255."""
    key: Key | None = None

    def paint(self, canvas: np.ndarray, plane: Plane) -> None:
        values = np.dstack([plane.sample(channel, canvas.shape[:2]) for channel in self.channels]) / 255
        shown = np.isfinite(values).all(axis=-1)
        opacity = values[shown][:, 3:] if len(self.channels) == 4 else 1
        canvas[shown] += opacity * (values[shown][:, :3] - canvas[shown])


@dataclass(frozen=True, eq=False)
class Labels:
    """Filled regions. 0 is clear."""

    volume: Volume
    opacity: float = 1.0
    names: Mapping[int, str] = field(default_factory=dict)

    @property
    def key(self) -> Key:
        data = self.volume.data
        present = [int(label) for label in np.unique(data[(data != 0) & np.isfinite(data)])]
        if len(present) > _MOST_IN_LEGEND:
            return Key(f"{len(present):,} labels")
        swatches = colours.label_colours(np.array(present)).tolist()
        names = [self.names.get(label, str(label)) for label in present]
        return Key(swatches=tuple((name, tuple(colour)) for name, colour in zip(names, swatches, strict=True)))

    def paint(self, canvas: np.ndarray, plane: Plane) -> None:
        labels = np.nan_to_num(plane.sample(self.volume, canvas.shape[:2]), posinf=0, neginf=0)
        shown = labels != 0
        canvas[shown] += self.opacity * (colours.label_colours(labels[shown]) - canvas[shown])


@dataclass(frozen=True, eq=False)
class Outline:
    """A line just inside the border of a mask."""

    mask: Volume
    colour: Colour = (1, 0.2, 0.1)
    key: Key | None = None

    def paint(self, canvas: np.ndarray, plane: Plane) -> None:
        inside = np.nan_to_num(plane.sample(self.mask, canvas.shape[:2])) != 0
        canvas[inside & ~ndimage.minimum_filter(inside, 2 * _line_pixels(canvas) + 1, mode="constant")] = self.colour


@dataclass(frozen=True, eq=False)
class Edges:
    """The strong edges of a scan, by which another's alignment with it is judged."""

    volume: Volume
    limits: tuple[float, float]
    colour: Colour = (1, 0.2, 0.1)
    key: Key | None = None

    @classmethod
    def of(cls, volume: Volume, key: Key | None = None) -> "Edges":
        return cls(volume, window_of(volume), key=key)

    def paint(self, canvas: np.ndarray, plane: Plane) -> None:
        low, high = self.limits
        values = plane.sample(self.volume, canvas.shape[:2], smooth=True)
        inside = np.isfinite(values)
        values = np.clip(np.nan_to_num((values - low) / ((high - low) or 1)), 0, 1).astype(np.float32)
        sigma = max(float(np.median(self.volume.spacing_mm)) * canvas.shape[1] / plane.size_mm[0], 1.0)
        slopes = np.array([ndimage.gaussian_filter(values, sigma, order) for order in ((1, 0), (0, 1))])
        strength = np.hypot(*slopes)
        ridge = inside & (strength > 0) & (values > _AIR)
        ridge &= ndimage.minimum_filter(inside, 2 * round(sigma) + 1)  # the end of the field of view is no edge
        places = np.array(np.nonzero(ridge))
        uphill = 0.7 * _line_pixels(canvas) * slopes[:, ridge] / strength[ridge]
        beside = [ndimage.map_coordinates(strength, places + side * uphill, order=1) for side in (-1.5, 1.5)]
        ridge[tuple(places)] = strength[ridge] >= np.maximum(*beside)
        if ridge.any():
            canvas[ridge & (strength >= np.quantile(strength[ridge], 1 - _EDGE_SHARE))] = self.colour


def _line_pixels(canvas: np.ndarray) -> int:
    return max(round(_LINE * max(canvas.shape)), 1)
