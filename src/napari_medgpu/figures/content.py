"""What to draw for a result or a map: which maps, how coloured, and on what."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace

import numpy as np
from scipy import ndimage

from napari_medgpu.core.result import Map, Result
from napari_medgpu.core.streamlines import Streamlines
from napari_medgpu.core.volume import Volume
from napari_medgpu.errors import MedGPUError, check_count
from napari_medgpu.figures import colours, significance, streamlines, underlays
from napari_medgpu.figures.layers import Colours, Directions, Edges, Labels, Layer, Outline, Scale, Values, window_of
from napari_medgpu.figures.picture import Picture
from napari_medgpu.figures.planes import is_cut_aslant, single_frame, slab_axis
from napari_medgpu.figures.segments import Segments
from napari_medgpu.io.formats.intents import holds_colour
from napari_medgpu.io.metadata import recognition
from napari_medgpu.stats.inference import ALPHA
from napari_medgpu.stats.reporting.inferences import first_shown, inferences_in

_OF_A_FIT = ("fa", "md", "mk", "ndi", "odi", "fiso", "f1", "direction")
_ACRONYMS = {"fa", "md", "ad", "rd", "mk", "ak", "rk", "mkt", "ndi", "odi", "fiso", "aic", "bic", "tfce", "s0"}
_AIR = 0.06  # of a scan's window
_LONGEST_SYMBOL = 4
_LABEL_OPACITY = 0.7
_SMALL_SHARE = 0.05  # of a grid; a brain fills a fifth or more
_SILHOUETTE = (0, 2.4)  # limits that make a mask mid-grey


@dataclass(frozen=True, eq=False)
class Choices:
    """The options of `figure` that decide what is drawn."""

    maps: Sequence[str] = ()
    contrast: str | None = None
    inference: str | None = None
    alpha: float | None = None
    threshold: float | None = None
    limits: tuple[float, float] | None = None
    underlay: Volume | None = None
    is_bare: bool = False
    """Whether no anatomy is wanted."""
    frame: int | None = None
    is_sliced: bool = False
    """Whether streamlines are cut to each slice, and not shown whole."""


def pictures_of(source: Result | Volume | Streamlines, choices: Choices | None = None) -> list[Picture]:
    """A picture for each contrast of a test, or for each main map of another result."""
    choices = choices or Choices()
    if isinstance(source, Result) and not choices.maps and inferences_in(source):
        return [_of_contrast(source, prefix, choices) for prefix in chosen_contrasts(source, choices.contrast)]
    for option in ("contrast", "inference"):
        if getattr(choices, option) is not None:
            raise MedGPUError(f"{option} applies only to the corrected maps of a permutation test. Leave it out.")
    if isinstance(source, Streamlines):
        return [_of_streamlines(source, choices)]
    if isinstance(source, Result) and not choices.maps and isinstance(source.outputs.get("tracks"), Streamlines):
        return [_of_streamlines(source.outputs["tracks"], choices)]
    if isinstance(source, Volume):
        if choices.maps:
            raise MedGPUError(f"{source.name} is one image, so it has no maps to choose from. Leave maps out.")
        return _of_map(_recognised(source), None, choices)
    return [
        picture for name in _chosen_maps(source, choices) for picture in _of_map(source.maps[name], source, choices)
    ]


def chosen_contrasts(result: Result, wanted: str | None) -> list[str]:
    """The prefixes of all contrasts, or of the one with that name or folder."""
    contrasts = {item.prefix: item.contrast for item in inferences_in(result)}
    chosen = [prefix for prefix, name in contrasts.items() if wanted in (None, name, prefix.removesuffix("/"))]
    if not chosen:
        raise MedGPUError(f"The result has no contrast {wanted!r}. Choose from {', '.join(contrasts.values())}.")
    return chosen


def _chosen_maps(result: Result, choices: Choices) -> list[str]:
    if missing := [name for name in choices.maps if name not in result]:
        raise MedGPUError(f"The result has no map {missing[0]!r}. Choose from {', '.join(result)}.")
    if choices.maps:
        return list(choices.maps)
    primary = [name for name, item in result.maps.items() if item.primary] or list(result)[:1]
    if result.operator == "dmri.fit":
        return list(dict.fromkeys([*primary, *(name for name in _OF_A_FIT if name in result)]))
    if result.maps[primary[0]].kind == "statistic":
        return [name for name, item in result.maps.items() if item.kind == "statistic"]
    return primary


def _recognised(volume: Volume) -> Map:
    """What a lone image is, by what is known of it, or else its header, name and values."""
    meaning = volume.known.meaning
    if meaning is not None and (meaning.kind != "direction" or volume.n_frames == 3):
        return Map(volume, **asdict(meaning))
    if recognition.is_one_minus_p(volume):
        return Map(volume, **asdict(recognition.ONE_MINUS_P))
    if recognition.is_p(volume):
        return Map(volume, "p", "")
    if recognition.is_statistic(volume):
        return Map(volume, "statistic", "")
    is_labels = volume.data.dtype == bool or bool(volume.known.label_names) or recognition.is_labels(volume)
    return Map(volume, "labels" if is_labels else "image", "")


def _of_contrast(result: Result, prefix: str, choices: Choices) -> Picture:
    own = [item for item in inferences_in(result) if item.prefix == prefix]
    kinds = [item.kind for item in own]
    if choices.inference not in (None, *kinds):
        raise MedGPUError(f"The test was not corrected by {choices.inference}. Choose from {', '.join(kinds)}.")
    inference = first_shown(own, prefix, choices.inference)
    item = inference.statistic
    if choices.threshold is None:
        found = significance.corrected(inference, choices.alpha or ALPHA)
    else:
        letter = inference.figure("statistic")
        volume = single_frame(item.volume)
        found = significance.cut_statistic(replace(item, threshold=0), volume, letter, choices.threshold)
    return _over_anatomy(found, item, result, f"Contrast: {inference.contrast}", choices)


def _of_map(item: Map, result: Result | None, choices: Choices) -> list[Picture]:
    name = item.volume.name
    title = item.description or name
    if item.volume.known.covered is not None and not item.volume.known.covered.any():
        raise MedGPUError(f"The map {name} has no data in any voxel, as its result's warnings explain. Choose another.")
    if item.kind == "direction":
        return [_of_direction(item, result, choices)]
    if holds_colour(item.volume) and item.volume.data.dtype == np.uint8 and choices.frame is None:
        return [_of_colours(item.volume, title)]
    frame = _frame_of(item, choices)
    volume = single_frame(item.volume, frame)
    if item.volume.n_frames > 1:
        title += f" (frame {frame})"
    if item.kind == "p":
        return [_over_anatomy(significance.cut_p(item, volume, choices.alpha), item, result, title, choices)]
    if item.kind == "statistic" or (choices.threshold is not None and item.kind != "labels"):
        found = significance.cut_statistic(item, volume, _label_of(item), choices.threshold)
        return [_over_anatomy(found, item, result, title, choices)]
    if item.kind == "labels":
        return [_of_labels(volume, result, title, frame, choices)]
    if item.kind == "image":
        return _of_scan(volume, result, title, frame, choices)
    return [_of_quantity(item, volume, result, title, choices)]


def _frame_of(item: Map, choices: Choices) -> int:
    """By default the first that has labels, or the least diffusion-weighted."""
    volume = item.volume
    if volume.ndim < 4:
        return 0
    if choices.frame is not None:
        return check_count("frame", choices.frame, 0, volume.n_frames - 1)
    if item.kind == "labels":
        return next((frame for frame in range(volume.n_frames) if volume.data[frame].any()), 0)
    return 0 if volume.gradients is None else int(np.argmin(volume.gradients.bvals))


def _label_of(item: Map) -> str:
    if item.description == recognition.ONE_MINUS_P.description:
        return item.description
    name = item.volume.name.rpartition("/")[2]
    if item.kind == "statistic" and (
        letter := re.search(r"(?i)([ztf])[ _-]?stat|(?:spm|stat[-_])([ztf])(?![a-z])", name)
    ):
        name = (letter[1] or letter[2]).lower().replace("f", "F")
    elif not item.description and len(name) > _LONGEST_SYMBOL:  # a file's name, which the title gives
        name = "value"
    name = name.upper() if name in _ACRONYMS else name
    return f"{name} ({item.unit.replace('^2', '²').replace('^3', '³')})" if item.unit else name


def _anatomy(volume: Volume, result: Result | None, choices: Choices, frame: int = 0) -> Volume | None:
    if choices.underlay is not None:
        return underlays.checked_underlay(choices.underlay, volume, frame)
    return None if choices.is_bare else underlays.anatomy_for(volume, result)


def _over_anatomy(
    found: significance.Thresholded, item: Map, result: Result | None, title: str, choices: Choices
) -> Picture:
    """Without an anatomy, the voxels that were analysed stand in for it."""
    layer = found.layer
    if choices.limits is not None:
        low, high = choices.limits
        scales = [
            replace(scale, limits=(-high, -low) if scale.colormap == "cold" else (low, high)) for scale in layer.scales
        ]
        layer = replace(layer, scales=tuple(scales))
    if (beneath := _anatomy(item.volume, result, choices)) is not None:
        base = Values.underlay(beneath)
        ground = f"Shown on {_name_of(beneath)}."
    else:
        beneath = _analysed(item, result)
        base = Values(beneath, (Scale("gray", _SILHOUETTE),))
        ground = "Grey marks the voxels with data."
    return Picture((base, layer), found.interest, title, f"{found.note}.", beneath, found.peak, ground)


def _name_of(anatomy: Volume) -> str:
    if anatomy.name == "anatomy" and anatomy.known.steps("analysed"):
        return "the run's mean"
    return "the MNI template (ICBM 2009a)" if anatomy.name == "MNI template" else anatomy.name


def _analysed(item: Map, result: Result | None) -> Volume:
    if result is not None and result.mask is not None:
        return single_frame(result.mask)
    volume = single_frame(item.volume)
    inside = item.volume.covered
    if inside is None:
        inside = np.isfinite(volume.data) & (volume.data != 0) & ((volume.data != 1) | (item.kind != "p"))
    return volume.map_of(inside.reshape(volume.shape).astype(np.uint8), "analysed")


def _of_streamlines(lines: Streamlines, choices: Choices) -> Picture:
    if choices.maps or choices.threshold is not None or choices.limits is not None:
        raise MedGPUError("Streamlines take no maps, threshold or limits. For a result's density, give maps=density.")
    segments = Segments.of(lines)
    interest = streamlines.visited(lines, segments)
    beneath = _anatomy(interest, None, choices)
    picture = streamlines.picture_of(lines, segments, interest, beneath, is_sliced=choices.is_sliced)
    return picture if beneath is None else replace(picture, ground=f"Shown on {_name_of(beneath)}.")


def _of_labels(volume: Volume, result: Result | None, title: str, frame: int, choices: Choices) -> Picture:
    inside = np.nan_to_num(volume.data) != 0
    beneath = _anatomy(volume, result, choices, frame)
    layers: tuple[Layer, ...] = (
        Labels(volume, 1.0 if beneath is None else _LABEL_OPACITY, _label_names(volume, result)),
    )
    if beneath is not None:
        is_mask = bool((volume.data[inside] == 1).all())
        layers = (Values.underlay(beneath), Outline(volume) if is_mask else layers[0])
    return Picture(layers, volume.map_of(inside, "interest"), title, beneath=beneath)


def _label_names(volume: Volume, result: Result | None) -> Mapping[int, str]:
    if volume.known.label_names:
        return volume.known.label_names
    for table in result.tables.values() if result else ():
        for column in ("name", "tissue"):
            if "label" in table and column in table:
                return {int(label): str(name) for label, name in zip(table["label"], table[column], strict=True)}
    return {}


def _of_scan(volume: Volume, result: Result | None, title: str, frame: int, choices: Choices) -> list[Picture]:
    """An aligned scan bears the edges of its target. Any other is set below the one to compare it with."""
    limits = choices.limits or window_of(volume)
    colormap = "gray_r" if volume.header.acquisition.get("PhotometricInterpretation") == "MONOCHROME1" else "gray"
    layer = Values(volume, (Scale(colormap, limits),), "intensity", smooth=True)
    inside = content_of(volume) if slab_axis(volume) is None else np.ones(volume.shape, bool)
    picture = Picture((layer,), volume.map_of(inside, "interest"), title)
    other = None if choices.underlay is None else underlays.checked_underlay(choices.underlay, volume, frame)
    is_aligned = volume.name == "aligned" or (volume.filtered or ("",))[0].startswith("register.a")
    if is_aligned and not choices.is_bare and (fixed := other or underlays.fixed_image_of(volume, result)) is not None:
        layers = (replace(layer, label=None), Edges.of(fixed))
        return [replace(picture, layers=layers, note=f"Red: the edges of {_name_of(fixed)}.", beneath=fixed)]
    if other is None:
        return [picture]
    own = window_of(other)
    is_alike = abs(own[1] - limits[1]) < 0.5 * max(abs(own[1]), abs(limits[1]))
    before = replace(layer, volume=other, scales=(Scale(colormap, limits if is_alike or choices.limits else own),))
    return [replace(picture, layers=(before,), title=other.name), picture]


def _of_colours(volume: Volume, title: str) -> Picture:
    channels = tuple(single_frame(volume, channel) for channel in range(volume.n_frames))
    inside = np.any([channel.data > 0 for channel in channels[:3]], axis=0)
    return Picture((Colours(channels),), channels[0].map_of(inside, "interest"), title)


def content_of(volume: Volume) -> np.ndarray:
    """Where a scan is brighter than air, without the specks that noise makes."""
    low, high = window_of(volume)
    bright = volume.data > low + _AIR * (high - low)
    if min(bright.shape[1:]) < 32:
        return np.asarray(bright)
    return np.asarray(ndimage.minimum_filter(bright, (1, 3, 3)))


def _of_quantity(item: Map, volume: Volume, result: Result | None, title: str, choices: Choices) -> Picture:
    covered = item.volume.covered
    inside = np.isfinite(volume.data) & (volume.data != 0 if covered is None else covered.reshape(volume.shape))
    if item.threshold is not None:
        inside &= volume.data > item.threshold
    shown = volume.map_of(np.where(inside, volume.data.astype(np.float32), np.nan), volume.name)
    low, high = window_of(shown)
    if item.kind == "fraction":
        scale = Scale(colours.fraction_colours(volume.name, item.description), (0, 1))
    elif low < -0.1 * high:
        scale = Scale("signed", (-max(-low, high), max(-low, high)))
    else:
        scale = Scale("gray", (0 if 0 < low < 0.5 * high else low, high))
    layer = Values(
        shown, (replace(scale, limits=choices.limits or scale.limits),), _label_of(item), is_cut_aslant(volume)
    )
    return _with_anatomy_if_small(layer, volume.map_of(inside, "interest"), result, title, choices)


def _of_direction(item: Map, result: Result | None, choices: Choices) -> Picture:
    channels = [single_frame(item.volume, axis) for axis in range(3)]
    brightness: np.ndarray | float = 1.0
    note = ""
    if result is not None and item.weight is not None and item.weight in result:
        weight = single_frame(result[item.weight])
        brightness = np.clip(weight.data / max(window_of(weight)[1], 1e-30), 0, 1)
        note = f"Brightness follows {_label_of(result.maps[item.weight])}."
    channels = [channel.map_of(np.nan_to_num(np.abs(channel.data) * brightness), "colour") for channel in channels]
    inside = np.any([channel.data > 0 for channel in channels], axis=0)
    title = (item.description or item.volume.name).removesuffix(", in RAS axes")
    picture = _with_anatomy_if_small(
        Directions(tuple(channels), is_cut_aslant(channels[0])),
        channels[0].map_of(inside, "interest"),
        result,
        title,
        choices,
    )
    return replace(picture, note=note)


def _with_anatomy_if_small(
    layer: Layer, interest: Volume, result: Result | None, title: str, choices: Choices
) -> Picture:
    """A map of the whole brain would leave only a rim of the template to be seen."""
    is_small = np.count_nonzero(interest.data) < _SMALL_SHARE * interest.data.size
    beneath = _anatomy(interest, result, choices) if is_small or choices.underlay is not None else None
    if beneath is not None and isinstance(layer, Values) and layer.scales[0].colormap == "gray":
        layer = replace(layer, scales=(replace(layer.scales[0], colormap="inferno"),))  # grey on grey would mislead
    layers = (layer,) if beneath is None else (Values.underlay(beneath), layer)
    return Picture(layers, interest, title, beneath=beneath)
