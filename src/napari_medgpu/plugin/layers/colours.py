"""Contrast and colours for each kind of map."""

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import numpy as np
from napari.utils.colormaps import Colormap

from napari_medgpu.compute import to_host
from napari_medgpu.core.result import Map
from napari_medgpu.core.volume import Volume
from napari_medgpu.figures.colours import COLD, HOT, fraction_colours, usual_cut, window

THRESHOLD_KEY = "medgpu threshold"

OVERLAY = {"blending": "translucent_no_depth", "interpolation3d": "nearest"}
"""In the 3D view the anatomy would bury an overlay, and interpolating with NaN would eat its edges."""

_WELL_LABELLED = (1, 1.2, 1.5, 2, 2.5, 3, 4, 5, 6, 7)
_SAMPLES = 1 << 20
_HUGE = 1 << 28
_CLEAR = (0, 0, 0, 0)
_FAINT = ((1, 0.55, 0.1, 0.12), (1, 1, 0.6, 0.9))
_EDGE = 1e-6
_numbers = itertools.count(1)


@dataclass(frozen=True)
class Threshold:
    """The values at which a colour map turns transparent or opaque."""

    cuts: tuple[float, ...]
    colormap: str
    hides_small: bool = True
    """False for p values."""

    def controls(self, limits: tuple[float, float], gamma: float = 1.0) -> list[float]:
        places = [((cut - limits[0]) / (limits[1] - limits[0])) ** gamma for cut in self.cuts]
        return [0, *(place + side * _EDGE for place in places for side in (-1, 1)), 1]


def sampled_values(volume: Volume) -> np.ndarray:
    """Up to a million of the finite values. Only some frames are read, since the data may be on disk."""
    frames = [volume.data]
    if volume.ndim == 4:
        frames = [volume.data[index] for index in np.unique(np.linspace(0, volume.n_frames - 1, 4).astype(int))]
    if math.prod(volume.shape) > _HUGE and volume.ndim > 2:  # reading more would hold up the first slice
        middle = frames[len(frames) // 2]
        frames = [middle[index] for index in np.unique(np.linspace(0, len(middle), 7)[1:-1].astype(int))]
    step = math.ceil((len(frames) * math.prod(frames[0].shape) / _SAMPLES) ** (1 / frames[0].ndim))
    thinned = (slice(None, None, step),) * frames[0].ndim
    values = np.concatenate([to_host(frame[thinned]).ravel() for frame in frames]).astype(np.float64)
    return values[np.isfinite(values)]


def extremes(volume: Volume) -> tuple[float, float]:
    """The least and the greatest of 0 and the finite values. For a 4D or a huge image, those of a sample."""
    values = sampled_values(volume) if volume.ndim == 4 or math.prod(volume.shape) > _HUGE else to_host(volume.data)
    values = values[np.isfinite(values)]
    return float(values.min(initial=0)), float(values.max(initial=0))


def contrast_limits(volume: Volume) -> tuple[float, float]:
    """Limits that ignore NaN and a few outliers."""
    return window(sampled_values(volume), volume.name)


def first_threshold(volume: Volume) -> float:
    """Where to cut a statistic that names no threshold."""
    return usual_cut(max(map(abs, extremes(volume))))


def appearance(item: Map) -> tuple[dict[str, Any], Threshold | None]:
    """The contrast and colour map of a map that is shown as an Image layer."""
    if item.kind == "statistic":
        return _statistic(item)
    if item.kind == "p" and item.threshold:
        cut = 1.002 * item.threshold  # permutation p values often equal the threshold, and then they count
        return _thresholded((0.0, 1.25 * item.threshold), (cut,), [*HOT[::-1], _CLEAR, _CLEAR], hides_small=False)
    if item.kind in ("p", "fraction"):
        colormap = "gray_r" if item.kind == "p" else fraction_colours(item.volume.name, item.description)
        return {"contrast_limits": (0.0, 1.0), "colormap": colormap}, None
    if item.kind == "scalar" and item.threshold:
        settings, threshold = _thresholded(count_limits(item), (item.threshold,), [_CLEAR, _CLEAR, *_FAINT])
        return settings | OVERLAY, threshold  # faint, so that the streamlines that it counts stand out
    low, high = contrast_limits(item.volume)
    if item.kind == "scalar" and item.volume.name == "fod":  # its first frame is the amount of fibres
        return {"contrast_limits": (0.0, high), "colormap": "gray"}, None
    if item.kind == "scalar" and low < -0.1 * high:
        return _signed(max(-low, high)), None
    return {"contrast_limits": (low, high), "colormap": "gray"}, None


def count_limits(item: Map) -> tuple[float, float]:
    """Contrast limits for counts that are 0 in most voxels."""
    values = to_host(item.volume.data)
    counted = values[values > 0]
    return 0.0, _two_digits(max(float(np.percentile(counted, 99)) if len(counted) else 0, 2), math.ceil)


def significant_appearance(values: np.ndarray) -> dict[str, Any]:
    """For a statistic that is NaN, and so clear, where it is not significant. The colours span the rest."""
    shown = values[np.isfinite(values)]
    sizes = np.abs(shown) if shown.any() else np.array([0.0, 1.0])
    least = _two_digits(float(sizes.min()), math.floor)
    most = _two_digits(float(sizes.max()), math.ceil)
    least = min(least, _two_digits(0.95 * most, math.floor))
    if not (shown < 0).any():
        return {"contrast_limits": (least, most), "colormap": Colormap(HOT, name="significant")}
    if not (shown > 0).any():
        return {"contrast_limits": (-most, -least), "colormap": Colormap(COLD, name="significant < 0")}
    top = _rounded_up(most)
    steps = np.clip([most / top, least / top, 0], [6 * _EDGE, 4 * _EDGE, 2 * _EDGE], 1 - _EDGE * np.arange(2, 7, 2)) / 2
    controls = [0, *(0.5 - steps), *(0.5 + steps[::-1]), 1]
    colours = [COLD[0], *COLD, COLD[1], HOT[0], *HOT, HOT[1]]
    name = _signed_name(least, most)
    return {"contrast_limits": (-top, top), "colormap": Colormap(colours, controls=controls, name=name)}


def growing_appearance(top: float) -> dict[str, Any]:
    """For a statistic that is clear where it is not significant, and whose values are yet to come."""
    colormap = Colormap([*COLD, *HOT], controls=[0, 0.5 - _EDGE, 0.5 + _EDGE, 1], name="significant ±")
    return {"contrast_limits": (-top, top), "colormap": colormap}


def threshold_of(layer: Any) -> Threshold | None:
    """None too if the user has chosen another colour map since."""
    threshold = layer.metadata.get(THRESHOLD_KEY)
    return threshold if threshold is not None and layer.colormap.name == threshold.colormap else None


def cut_of(layer: Any) -> float | None:
    """The size below which a layer hides its values."""
    threshold = threshold_of(layer)
    return threshold.cuts[-1] if threshold and threshold.hides_small and threshold.cuts[-1] > 0 else None


def own_copy(colormap: Colormap, threshold: Threshold) -> tuple[Colormap, Threshold]:
    """For another layer, whose threshold must move by itself."""
    threshold = replace(threshold, colormap=_new_name())
    return Colormap(colormap.colors, controls=colormap.controls.copy(), name=threshold.colormap), threshold


def move_threshold(layer: Any, cut: float) -> None:
    """On both sides, if the layer's threshold has two."""
    threshold = layer.metadata[THRESHOLD_KEY]
    layer.metadata[THRESHOLD_KEY] = replace(threshold, cuts=(-cut, cut)[-len(threshold.cuts) :])
    _place_threshold(layer)


def hold_threshold(event: Any) -> None:
    """Keep a threshold at its value when contrast or gamma changes; a colour map alone would slide along with it."""
    _place_threshold(event.source)


def _place_threshold(layer: Any) -> None:
    if (threshold := threshold_of(layer)) is None:
        return
    low, high = layer.contrast_limits
    margin = 0.02 * (max(map(abs, threshold.cuts)) or 1.0)
    limits = min(low, threshold.cuts[0] - margin), max(high, threshold.cuts[-1] + margin)
    if limits != (low, high):
        with layer.events.contrast_limits.blocker(hold_threshold):
            layer.contrast_limits = limits
    layer.colormap.controls = np.clip(threshold.controls(limits, layer.gamma), 0, 1)
    layer.events.colormap()


def direction_colours(direction: Volume, weight: Volume | None) -> np.ndarray:
    """(3, k, j, i) bytes: red for left-right, green for front-back and blue for head-foot."""
    colours = np.abs(to_host(direction.data))
    if weight is not None:
        colours = colours * np.clip(to_host(weight.data) / max(contrast_limits(weight)[1], 1e-30), 0, 1)
    return np.rint(255 * np.clip(np.nan_to_num(colours), 0, 1)).astype(np.uint8)


def _statistic(item: Map) -> tuple[dict[str, Any], Threshold | None]:
    low, high = extremes(item.volume)
    if item.threshold is None:
        return _signed(max(high, -low)), None
    cut = item.threshold
    top = max(high, -low * item.two_sided, 1.25 * abs(cut))
    top = _two_digits(top, math.ceil) if cut > 0 and not item.two_sided else _rounded_up(top)
    if item.two_sided and cut > 0:
        return _thresholded((-top, top), (-cut, cut), [*COLD, _CLEAR, _CLEAR, *HOT])
    return _thresholded((0.0 if cut > 0 else -top, top), (cut,), [_CLEAR, _CLEAR, *HOT])


def _rounded_up(top: float) -> float:
    """Between most other limits of opposite sign, napari's colour bar labels nothing but 0."""
    if not top:
        return 1.0
    power = 10.0 ** math.floor(math.log10(top))
    return next((step * power for step in _WELL_LABELLED if step * power >= top), 10 * power)


def _two_digits(size: float, rounding: Callable[[float], int]) -> float:
    if not size:
        return 0.0
    step = 10.0 ** (math.floor(math.log10(size)) - 1)
    return float(f"{rounding(size / step) * step:.2g}")


def _signed(top: float) -> dict[str, Any]:
    top = _rounded_up(top)
    return {"contrast_limits": (-top, top), "colormap": Colormap([*COLD, (0, 0, 0, 1), *HOT], name="signed")}


def _thresholded(
    limits: tuple[float, float], cuts: tuple[float, ...], colours: list[Any], *, hides_small: bool = True
) -> tuple[dict[str, Any], Threshold]:
    threshold = Threshold(cuts, _new_name(), hides_small)
    colormap = Colormap(colours, controls=threshold.controls(limits), name=threshold.colormap)
    return {"contrast_limits": limits, "colormap": colormap}, threshold


@cache
def _signed_name(least: float, most: float) -> str:
    """One for each span, since napari shares colour maps by name. A long name would widen the layer controls."""
    return f"significant #{next(_numbers)}"


def _new_name() -> str:
    """napari shares colour maps by name, and a threshold's is changed in place."""
    return f"threshold #{next(_numbers)}"
