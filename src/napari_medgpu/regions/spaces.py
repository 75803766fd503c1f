"""Whether an atlas lies in the space of an image (docs/methods/regions.md)."""

import re
from collections.abc import Callable

from napari_medgpu.core.grid import Grid, is_own_space
from napari_medgpu.core.volume import Volume
from napari_medgpu.errors import MedGPUError
from napari_medgpu.io.metadata import spaces

_MNI = "MNI space"
_OWN = "a subject's own space"
_ADULT_MNI = re.compile(r"mni(?!infant|pediatric)|icbm|ixi549", re.IGNORECASE)
_OF_THE_ANATOMY = {"anat", "t1", "t1w", "fsnative", "orig", "individual", "native", "subject"}


def check_same_space(atlas: Volume, image: Volume, warn: Callable[[str], object]) -> None:
    """Refuse an atlas that something shows to lie in another space. The variants of MNI space count as one."""
    if not (atlas.placed and image.placed):
        return
    if conflict := _conflict(atlas, image):
        raise MedGPUError(
            f"{atlas.name} is not in the space of {image.name}: {conflict}. Register them, and carry one over with "
            "register.apply. If they do lie in one space, say check_space=False or --no-check-space."
        )
    if _space_of(atlas) == _MNI and _space_of(image) is None and not Grid.of(atlas).has_voxels_of(Grid.of(image)):
        warn(
            f"{atlas.name} lies in MNI space, and nothing says whether {image.name} does. "
            "The regions are right only if it was registered to that."
        )


def _conflict(atlas: Volume, image: Volume) -> str | None:
    grid = Grid.of(atlas)
    other = Grid.of(image)
    mine = _space_of(atlas)
    theirs = _space_of(image)
    # A shared grid outweighs a guess from a header, but not the names.
    is_telling = bool(grid.space and other.space) or not grid.has_voxels_of(other) or _was_only_resampled(image)
    is_telling = is_telling or (_MNI in (mine, theirs) and bool(grid.space or other.space))
    if mine and theirs and mine.casefold() != theirs.casefold() and is_telling:
        return f"it lies in {mine}, and the other in {theirs}"
    if mine == theirs == _OWN:
        if grid.subject and other.subject and grid.subject != other.subject:
            return "they are of different subjects"
        named = {space.casefold() for space in (grid.space, other.space) if space}
        if len(named) > 1 and not named <= _OF_THE_ANATOMY:
            return f"it lies in the space {grid.space}, and the other in {other.space}"
    if mine == _MNI and theirs is None and spaces.is_far_from_mni_space(image):
        return "it lies in MNI space, and the other far from where that has a brain"
    if mine != _MNI and not grid.meets_box_of(other.lattice(2)):
        return "their fields of view do not overlap"
    return None


def _space_of(volume: Volume) -> str | None:
    """The space in words, or None where nothing tells."""
    known = volume.known
    if known.space:
        return _OWN if is_own_space(known.space) else _MNI if _ADULT_MNI.match(known.space) else f"{known.space} space"
    if _was_only_resampled(volume):
        return _OWN
    if spaces.is_talairach_coded(volume):
        return "Talairach space"
    if spaces.lies_in_mni_space(volume) or spaces.fits_mni_space(volume):
        return _MNI
    is_raw = known.identity("sub") is not None and not known.steps("registered") and not spaces.names_a_template(volume)
    return _OWN if is_raw or spaces.is_scanner_coded(volume) else None


def _was_only_resampled(volume: Volume) -> bool:
    """Whether it was put from a scanner's grid on a template's, which aligns nothing."""
    is_from_scanner = any(step.details.get("scanner_grid") for step in volume.known.steps("resampled"))
    return is_from_scanner and not volume.known.steps("registered")
