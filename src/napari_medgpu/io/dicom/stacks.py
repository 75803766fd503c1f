"""Sorting planes into grids of frames and slices, by where and when the scanner says that each was taken."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from napari_medgpu.errors import MedGPUError
from napari_medgpu.io.dicom.images import Image
from napari_medgpu.io.dicom.planes import Plane, normal_of
from napari_medgpu.io.formats.text_headers import LPS_TO_RAS

AGAIN = "Copy or export the series again."

_SAME_PLACE_MM = 0.02
_SAME_DIRECTION = 1e-3
_OFF_GRID = 0.05  # of the distance between slices; scanners round positions
_ROUNDING_MM = 0.1
_MOST_SLABS = 4
_THICKEST_LOCALISER_MM = 10.0  # a CT scout claims the whole body's width


class Slice(NamedTuple):
    image: Image
    plane: Plane


@dataclass(eq=False)
class Stack:
    """The planes of one volume."""

    frames: list[list[Slice]]
    affine: np.ndarray
    """For pixels whose rows are reversed, as dcm2niix stores them."""
    name: str
    notes: list[str] = field(default_factory=list)
    is_slab: bool = False

    @property
    def first(self) -> Slice:
        return self.frames[0][0]

    @property
    def images(self) -> list[Image]:
        return list(dict.fromkeys(item.image for frame in self.frames for item in frame))


def name_of(image: Image) -> str:
    """Such as "CT 5 Thorax". It can be part of a file's name on any system."""
    number = "" if image.series_number is None else str(image.series_number)
    description = re.sub(r"[^-+.%\w]", " ", image.description)
    return " ".join(f"{image.modality} {number} {description}".split()).rstrip(". ")


def parts_of(images: Sequence[Image]) -> list[tuple[str, list[Slice]]]:
    """A series may mix orientations, echoes and phase images. Each kind is a part, with the words that set it apart."""
    kinds: list[Slice] = []
    parts: dict[tuple[int, int, float, str, bool], list[Slice]] = defaultdict(list)
    for place, image in enumerate(images, 1):
        clip = place if image.is_clip and len(images) > 1 else 0
        for plane in image.planes:
            item = Slice(image, plane)
            kind = next((number for number, other in enumerate(kinds) if are_parallel(item, other)), len(kinds))
            if kind == len(kinds):
                kinds.append(item)
            parts[clip, kind, round(plane.echo_time or 0, 5), plane.component, image.derived].append(item)
    echoes = sorted({key[2] for key in parts})
    named = []
    for (clip, kind, echo, component, derived), slices in sorted(parts.items(), key=lambda part: part[0]):
        words = [f"clip {clip}"] if clip else ([f"view {kind + 1}"] if len(kinds) > 1 else [])
        words += [f"echo {echoes.index(echo) + 1}"] if len(echoes) > 1 else []
        words += ([component] if component else []) + ["derived"] * (derived and not all(key[4] for key in parts))
        named.append((" ".join(words), slices))
    return named


def are_parallel(one: Slice, other: Slice) -> bool:
    """Whether two planes have the same size, pixels and orientation."""
    if one.image.shape != other.image.shape or (one.plane.corner is None) != (other.plane.corner is None):
        return False
    if one.image.colour != other.image.colour:
        return False
    if one.plane.steps is other.plane.steps:
        return True
    return np.abs(one.plane.steps - other.plane.steps).max() <= _SAME_DIRECTION * np.abs(one.plane.steps).max()


def stacks_of(slices: list[Slice], name: str) -> list[Stack]:
    """One stack, or one for each evenly spaced slab. No slice is ever invented or moved."""
    first = slices[0]
    normal = normal_of(first.plane)
    if first.plane.corner is None:
        return [_unplaced(slices, normal * first.plane.thickness, name)]
    if first.image.tiles_across and len(first.image.planes) > 1:  # the tiles keep their order
        normal *= np.sign(normal @ (_corners(first.image.planes)[1] - _corners(first.image.planes)[0]))
    places = _by_place(slices, normal)
    if len(counts := Counter(map(len, places))) > 1:
        raise MedGPUError(
            f"DICOM series {name} is incomplete: some of its {len(places)} slices have {max(counts)} images, and "
            f"others only {min(counts)}. {AGAIN}"
        )
    corners = _corners([item.plane for place in places for item in place]).reshape(len(places), -1, 3)
    if np.abs(corners - corners[:, :1]).max() > max(_ROUNDING_MM, _OFF_GRID * np.abs(first.plane.steps).max()):
        raise MedGPUError(f"The slices of DICOM series {name} move from one image to the next. Open them separately.")
    slabs = _slabs(corners[:, 0], normal, name)
    stacks = []
    thickness = min(first.plane.thickness, _THICKEST_LOCALISER_MM if first.image.is_localiser else np.inf)
    for number, slab in enumerate(slabs, 1):
        own = corners[slab, 0]
        step = (own[-1] - own[0]) / (len(own) - 1) if len(own) > 1 else normal * thickness
        frames = [list(frame) for frame in zip(*places[slab], strict=True)]
        own_name = f"{name} slab {number}" if slabs[1:] else name
        stacks.append(Stack(frames, _affine(first, own[0], step), own_name, is_slab=len(slabs) > 1))
    if slabs[1:]:
        stacks[0].notes.append(f"The slices of {name} are unevenly spaced, so it opens as {len(slabs)} even slabs.")
    elif _skips_slices(stacks[0]):
        stacks[0].notes.append(f"Slices of {name} seem to be missing, going by their numbers and distance. {AGAIN}")
    return stacks


def _skips_slices(stack: Stack) -> bool:
    """Losing every other slice, or the middle one of three, leaves the rest evenly spaced."""
    numbers = np.array([item.image.instance for item in stack.frames[0]], float)
    if len(stack.frames) > 1 or len(numbers) < 2 or not (step := np.abs(np.diff(numbers)).min()) > 1:
        return False
    return bool(abs(np.linalg.norm(stack.affine[:3, 2]) / stack.first.plane.thickness / step - 1) < 0.1)


def _corners(planes: Sequence[Plane]) -> np.ndarray:
    return np.array([plane.corner for plane in planes], float)


def _when(item: Slice) -> tuple[float, ...]:
    image, plane = item
    stated = (plane.time_index, plane.reference_time, plane.cardiac_percent)
    keys = (*stated, image.acquisition, plane.trigger_time, plane.clock, image.instance, plane.index)
    return tuple([key or 0 for key in keys])


def _by_place(slices: list[Slice], normal: np.ndarray) -> list[list[Slice]]:
    """For each position along `normal`, its planes in the order of time."""
    depths = _corners([item.plane for item in slices]) @ normal
    order = np.argsort(depths, kind="stable")
    groups = np.split(order, np.flatnonzero(np.diff(depths[order]) > _SAME_PLACE_MM) + 1)
    return [sorted((slices[index] for index in group), key=_when) for group in groups]


def _is_even(corners: np.ndarray) -> bool:
    if len(corners) < 3:
        return True
    gap = np.linalg.norm(corners[-1] - corners[0]) / (len(corners) - 1)
    error = np.linalg.norm(corners - np.linspace(corners[0], corners[-1], len(corners)), axis=1).max()
    return bool(error <= max(_OFF_GRID * gap, min(_ROUNDING_MM, 0.2 * gap)))


def _slabs(corners: np.ndarray, normal: np.ndarray, name: str) -> list[slice]:
    if _is_even(corners):
        return [slice(0, len(corners))]
    starts = [0]
    for stop in range(1, len(corners)):
        if not _is_even(corners[starts[-1] : stop + 1]):
            starts.append(stop)
    gaps = np.diff(corners @ normal)
    slabs = [slice(*ends) for ends in pairwise([*starts, len(corners)])]
    own_gaps = [gaps[slab.start] for slab in slabs if slab.stop - slab.start >= 3]
    if len(slabs) == len(own_gaps) <= _MOST_SLABS and all(abs(a / b - 1) > 0.2 for a, b in pairwise(own_gaps)):
        return slabs
    usual = np.sort(gaps)[(len(gaps) - 1) // 2]
    multiples = np.round(gaps / usual)
    if np.abs(gaps / usual - multiples).max() < 0.1 and multiples.min() == 1 and multiples.max() > 1:
        missing = int((multiples - 1).sum())
        after = int(np.argmax(multiples > 1))
        raise MedGPUError(
            f"DICOM series {name} is missing {missing} slice{'s' * (missing > 1)}: its slices are {usual:.3g} mm "
            f"apart, but a gap of {gaps[after]:.3g} mm follows slice {after + 1}. {AGAIN}"
        )
    cause = f"are unevenly spaced, from {gaps.min():.3g} to {gaps.max():.3g} mm apart"
    if np.ptp(gaps) < _OFF_GRID * usual:
        cause = "do not lie evenly along one line"
    raise MedGPUError(f"The slices of DICOM series {name} {cause}, so no grid holds them. Export an even series.")


def _unplaced(slices: list[Slice], step: np.ndarray, name: str) -> Stack:
    slices = sorted(slices, key=lambda item: (item.image.instance or 0, item.image.path, item.plane.index))
    if slices[0].image.is_grid:  # its place is in private fields
        return Stack([[item] for item in slices], np.eye(4), name)
    is_film = len({(item.plane.trigger_time, item.plane.time_index) for item in slices}) > 1
    frames = [[item] for item in slices] if is_film else [slices]
    note = f"{name} gives no position in the scanner, so left and right are a guess."
    return Stack(frames, _affine(slices[0], np.zeros(3), step), name, [note])


def _affine(first: Slice, corner: np.ndarray, step: np.ndarray) -> np.ndarray:
    """With a tilted gantry, `step` is not square to the slices, and the affine is sheared."""
    across, down = first.plane.steps
    affine = np.eye(4)
    affine[:3] = np.column_stack([across, -down, step, corner + (first.image.shape[0] - 1) * down])
    return LPS_TO_RAS @ affine
