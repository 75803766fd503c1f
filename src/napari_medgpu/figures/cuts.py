"""Where a picture is cut: three planes through a point, or parallel slices."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from napari_medgpu.core.volume import Volume
from napari_medgpu.errors import MedGPUError
from napari_medgpu.figures.content import content_of
from napari_medgpu.figures.picture import Picture
from napari_medgpu.figures.planes import Plane, Space, points_mm, slab_axis

_MARGIN = 0.05  # of the longest side
_CONTEXT_MM = 25  # how much anatomy is shown beyond a map's field of view
_LEAST_VIEW_MM = 200
_ON_GRID = 1e-3


@dataclass(frozen=True, eq=False)
class Cut:
    plane: Plane
    caption: str
    mark: tuple[float, float] | None = None
    """The place of a crosshair."""


def view_box(picture: Picture, space: Space) -> np.ndarray:
    """(2, 3): the coordinates that hold the anatomy and all that is shown on it, with a margin."""
    interest = picture.interest
    inside = interest.data > 0
    whole = space.box(interest)
    box = space.box(interest, inside)
    if picture.beneath is not None:
        anatomy = space.box(picture.beneath, content_of(picture.beneath))
        reach = np.maximum(_CONTEXT_MM, (_LEAST_VIEW_MM - (whole[1] - whole[0])))
        anatomy = np.clip(anatomy, whole[0] - reach, whole[1] + reach)
        box = np.array([np.minimum(anatomy[0], box[0]), np.maximum(anatomy[1], box[1])]) if inside.any() else anatomy
    margin = _MARGIN * (box[1] - box[0]).max()
    box = box + np.array([[-margin], [margin]])
    return np.clip(box, whole[0], whole[1]) if picture.beneath is None and slab_axis(interest) is not None else box


def three_planes(picture: Picture, space: Space, box: np.ndarray, point: np.ndarray, *, marked: bool) -> list[Cut]:
    """Sagittal, coronal and axial, through a point in RAS mm."""
    place = space.basis @ point
    if ((place < box[0]) | (place > box[1])).any():
        where = ", ".join(f"{value:g}" for value in point)
        raise MedGPUError(f"The point ({where}) lies outside the image. Give x, y and z in RAS millimetres.")
    cuts = []
    for normal in range(3):
        plane = space.plane(normal, place[normal], box)
        mark = (float(place[plane.in_plane[0]]), float(place[plane.in_plane[1]]))
        cuts.append(Cut(plane, _caption(plane, picture.interest), mark if marked else None))
    return cuts


def parallel_slices(
    picture: Picture, space: Space, box: np.ndarray, normal: int, slices: int | Sequence[float], *, at_peaks: bool
) -> list[Cut]:
    """At the given positions, or so many: spread evenly over what there is to see, or else `at_peaks`."""
    if isinstance(slices, int):
        positions = _chosen_positions(picture, space, box, normal, slices, at_peaks)
    else:
        positions = list(slices)
        low, high = box[:, normal]
        if outside := [position for position in positions if not low <= position <= high]:
            raise MedGPUError(
                f"The slice at {outside[0]:g} mm lies outside the image, from {low:.0f} to {high:.0f} mm."
            )
    planes = [space.plane(normal, position, box) for position in positions]
    return [Cut(plane, _caption(plane, picture.interest)) for plane in planes]


def _chosen_positions(
    picture: Picture, space: Space, box: np.ndarray, normal: int, count: int, at_peaks: bool
) -> list[float]:
    """They lie on the map's own slices, if it is not tilted, and one passes through a peak."""
    interest = picture.interest
    step = 1 / np.abs(np.linalg.inv(interest.affine)[:3, :3] @ space.basis[normal]).max()
    origin = float(space.basis[normal] @ picture.focus)
    places = np.flatnonzero(interest.data)
    places = places[:: (len(places) >> 20) | 1] if picture.peak is None else places
    points = points_mm(interest, np.transpose(np.unravel_index(places, interest.shape)))
    numbers = np.rint((points @ space.basis[normal] - origin) / step).astype(int)  # of slices, from the focus
    if not len(numbers):
        whole = space.box(interest)[:, normal]
        ends = np.clip(box[:, normal], whole[0] + step / 2, whole[1] - step / 2)
        numbers = np.rint((ends - origin) / step).astype(int)
    elif picture.peak is None and slab_axis(interest) is None:  # a brain's outermost slices hold only scraps
        numbers = np.quantile(numbers, [0.005, 0.995], method="nearest")
    elif at_peaks and picture.peak is not None:
        return [origin + step * number for number in _strongest(numbers, interest.data.flat[places], count)]
    spread = numbers.min() - 0.5 + (np.arange(count) + 0.5) * (np.ptp(numbers) + 1) / count
    chosen = np.unique(np.rint(spread).astype(int))
    if picture.peak is not None:
        chosen[np.abs(chosen).argmin()] = 0
    return [origin + step * number for number in chosen.tolist()]


def _strongest(numbers: np.ndarray, scores: np.ndarray, count: int) -> list[int]:
    """The slices with the highest peaks that lie well apart, and then others as far from them as can be."""
    present, inverse = np.unique(numbers, return_inverse=True)
    best = np.zeros(len(present))
    np.maximum.at(best, inverse, scores)
    apart = max(len(present) / (1.5 * count), 1)
    chosen = [0]
    while len(chosen) < min(count, len(present)):
        distance = np.abs(present[:, None] - np.array(chosen)).min(axis=1)
        free = distance >= apart
        chosen.append(int(present[np.where(free, best, -1).argmax() if free.any() else distance.argmax()]))
    return sorted(chosen)


def _caption(plane: Plane, volume: Volume) -> str:
    """The coordinate, or the slice's number where the plane has no single one."""
    space = plane.space
    if space.is_scanners:
        digits = max(0, int(np.ceil(-np.log10(volume.spacing_mm.min()) - 0.2)))
        number = f"{round(plane.position, digits) + 0.0:.{digits}f}".replace("-", "\N{MINUS SIGN}")
        return f"{'xyz'[plane.normal]} = {number} mm"
    to_index = np.linalg.inv(volume.affine)[:3]
    steps = to_index[:, :3] @ space.basis.T
    along = np.flatnonzero(np.abs(steps[:, plane.in_plane]).max(axis=1) < _ON_GRID)
    if not len(along) or volume.shape[2 - along[0]] == 1:
        return ""
    return f"slice {round(steps[along[0], plane.normal] * plane.position + to_index[along[0], 3])}"
