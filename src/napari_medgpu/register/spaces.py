"""Whether images lie in the spaces that a transform joins."""

from collections.abc import Callable, Mapping

import numpy as np

from napari_medgpu.core.grid import Grid, is_own_space
from napari_medgpu.core.transform import Transform
from napari_medgpu.core.volume import Volume
from napari_medgpu.errors import MedGPUError

_SAMPLES_PER_AXIS = 12
_OVERRULE = "If it is right all the same, say check_space=False or --no-check-space."


def reference_for(transform: Transform, given: Volume | None) -> Volume:
    """The image whose grid the output takes."""
    if given is not None:
        return given
    if transform.fixed is None:
        raise MedGPUError(
            "The transform does not record the grid that it leads to. Give an image on it as like or --like."
        )
    return transform.fixed.blank("the fixed image")


def check_ends(transform: Transform, image: Volume | None, reference: Volume) -> None:
    """Refuse an image that is not in the transform's moving space, or a reference that is not in its fixed one."""
    for volume, end, other, role in (
        (image, transform.moving, transform.fixed, "starts from"),
        (reference, transform.fixed, transform.moving, "leads to"),
    ):
        if volume is None or end is None:
            continue
        grid = Grid.of(volume)
        conflict = grid.conflict_with(end) or _template_conflict(grid, end)
        is_at_other_end = other is not None and grid.has_voxels_of(other) and not grid.has_voxels_of(end)
        if is_at_other_end and (conflict or not (grid.space and end.space)):
            raise MedGPUError(
                f"{volume.name} is not in the space that the transform {role}: it lies on the grid of the other end. "
                f"Use the transform the other way round, with inverse or --inverse. {_OVERRULE}"
            )
        if conflict:
            raise MedGPUError(
                f"{volume.name} is not in the space that the transform {role}: {conflict}. "
                f"Give the transform that was found for this image. {_OVERRULE}"
            )


def warn_if_unproven(transform: Transform, image: Volume, warn: Callable[[str], object]) -> None:
    """Warn of an image that nothing ties to the transform's moving one: no space, subject or field of view."""
    grid = Grid.of(image)
    end = transform.moving
    if end is None or (grid.space and end.space) or (grid.subject and end.subject):
        return
    corners = np.linalg.norm(grid.lattice(2)[:, None] - end.lattice(2), axis=-1).min(axis=1)
    if corners.max() > max(np.linalg.norm(own.affine[:3, :3]) for own in (grid, end)):
        warn(
            f"{image.name} has another field of view than the image that the transform was found for. "
            "The result is right only if the two are aligned by their headers, as scans of one visit are."
        )


def _template_conflict(a: Grid, b: Grid) -> str | None:
    """BIDS names no space for a subject's raw scans, so a subject without a space lies in a scanner."""
    for one, other in ((a, b), (b, a)):
        if one.space and not is_own_space(one.space) and other.subject and not other.space:
            return (
                None
                if one.has_voxels_of(other)
                else f"one is in the space {one.space} and the other in a subject's own"
            )
    return None


def check_overlap(transform: Transform, image: Volume, reference: Volume) -> None:
    """Refuse a transform that would give an empty image."""
    source = Grid.of(image)
    target = Grid.of(reference)
    if source.contains(transform.points(target.lattice(_SAMPLES_PER_AXIS))).any():
        return
    # A small or thin image can slip between the points, so their boxes decide.
    for grid, other, mapping in ((source, target, transform.inverse), (target, source, transform)):
        if other.meets_box_of(mapping.points(grid.lattice(_SAMPLES_PER_AXIS))):
            continue
        if lost := next((item for item in (image, reference) if not item.placed), None):
            raise MedGPUError(f"{lost.name} has no affine, so its place is unknown. Pass mg.Volume(array, affine).")
        raise MedGPUError(
            f"The transform carries {image.name} wholly outside {reference.name}. "
            "Check that it was found for these images, and whether it needs inverse or --inverse."
        )


def moved(entities: Mapping[str, str], space: str | None) -> dict[str, str]:
    """BIDS's entities, once the image lies in `space`."""
    kept = {key: label for key, label in entities.items() if key not in ("space", "res", "cohort")}
    return kept | {"space": space} if space else kept
