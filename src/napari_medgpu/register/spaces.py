"""Whether images lie in the spaces that a transform joins."""

from collections.abc import Callable, Mapping

import numpy as np

from napari_medgpu.core.displacement import Field
from napari_medgpu.core.grid import Grid
from napari_medgpu.core.transform import Transform
from napari_medgpu.core.volume import Volume
from napari_medgpu.errors import MedGPUError
from napari_medgpu.io.metadata.spaces import fits_mni_space, lies_in_mni_space

_SAMPLES_PER_AXIS = 12
_OF_RUNS = ("fmri.", "dmri.")
_ALONG_ONE_LINE = 1e-8  # of the shifts' power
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
        conflict = grid.conflict_with(end) or grid.conflict_of_kind(end)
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


def check_unproven(transform: Transform, image: Volume, warn: Callable[[str], object]) -> None:
    """For an image that neither a space nor its field of view ties to the transform's moving one."""
    grid = Grid.of(image)
    end = transform.moving
    if end is None or (grid.space and end.space):
        return
    corners = np.linalg.norm(grid.lattice(2)[:, None] - end.lattice(2), axis=-1).min(axis=1)
    if corners.max() <= max(np.linalg.norm(own.affine[:3, :3]) for own in (grid, end)):
        return
    if not grid.space and not grid.subject and (lies_in_mni_space(image) or fits_mni_space(image)):
        if _is_mni(end):
            return
        if transform.fixed and _is_mni(transform.fixed):
            raise MedGPUError(
                f"{image.name} lies in MNI space already, which the transform leads to. To carry it from there, give "
                f"inverse or --inverse. {_OVERRULE}"
            )
    if _is_of_a_run(image) and not grid.space and not image.known.steps("registered"):
        raise MedGPUError(
            f"{image.name} lies as its run was scanned, and the transform was found for another image. Register the "
            f"run to that image, and give both transforms, the run's first. {_OVERRULE}"
        )
    warn(
        f"{image.name} has another field of view than the image that the transform was found for. "
        "The result is right only if the two are aligned by their headers, as scans of one visit are."
    )


def _is_mni(grid: Grid) -> bool:
    return (grid.space or "").upper().startswith("MNI")


def _is_of_a_run(image: Volume) -> bool:
    """A head moves between scans, and echo-planar ones are shifted too, so their headers are not enough."""
    is_series = image.gradients is not None or "task" in image.known.entities
    return is_series or any(step.by.startswith(_OF_RUNS) for step in image.history)


def check_distortion(transform: Transform, image: Volume) -> None:
    """Refuse to correct distortion twice. Its field lies on the scan's grid, and moves all voxels along one line."""
    first = next((part for part in transform.parts[::-1] if isinstance(part, Field) or (part != np.eye(4)).any()), None)
    if not (image.known.steps("unwarped") and isinstance(first, Field)) or first.inverted:
        return
    if not Grid(first.displacement.shape[1:], first.affine).has_voxels_of(Grid.of(image)):
        return
    vectors = first.displacement.reshape(3, -1).astype(np.float64)
    powers = np.linalg.eigvalsh(vectors @ vectors.T)
    if powers[1] < _ALONG_ONE_LINE * powers[2]:
        raise MedGPUError(
            f"The distortion of {image.name} has been corrected already, and the transform would do that again. "
            f"Leave out that of unwarp, or give the scan as it was acquired. {_OVERRULE}"
        )


def check_overlap(
    transform: Transform, image: Volume, reference: Volume, points: Callable[[np.ndarray], np.ndarray]
) -> None:
    """Refuse a transform that would give an empty image. `points` is a quicker way to those of the transform."""
    source = Grid.of(image)
    target = Grid.of(reference)
    if source.contains(points(target.lattice(_SAMPLES_PER_AXIS))).any():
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
