"""A series' volumes: dcm2niix's for MR and PET, and otherwise those that the standard's fields give.

Either way the slices' positions are checked first, since dcm2niix converts a series with gaps all the same.
"""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace

import numpy as np

from napari_medgpu.core.volume import Volume
from napari_medgpu.errors import MedGPUError
from napari_medgpu.io.dicom.acquisition import standard_gradients, standard_timing, with_fields, with_gradients
from napari_medgpu.io.dicom.agreement import (
    are_frames_told_apart,
    check_contents,
    check_frames,
    check_weightings,
    is_numbered_in_no_order,
)
from napari_medgpu.io.dicom.cardiac import is_in_phases
from napari_medgpu.io.dicom.converted import converted, lacks_gradients
from napari_medgpu.io.dicom.converter import Conversion
from napari_medgpu.io.dicom.following import held_still
from napari_medgpu.io.dicom.images import Image, in_full
from napari_medgpu.io.dicom.pixels import file_of
from napari_medgpu.io.dicom.planes import PERCENTAGE
from napari_medgpu.io.dicom.stacks import AGAIN, Slice, Stack, are_parallel, name_of, parts_of, stacks_of
from napari_medgpu.io.dicom.volumes import colour_volumes, volume_of

_ROUNDING_MM = 0.01
_NUMBERING_PRIVATELY = ("GE", "PH")  # GE and Philips number their volumes in fields that dcm2niix reads


def series_name(images: list[Image]) -> str:
    first = images[0]
    if len({plane.cardiac_percent for image in images for plane in image.planes}) > 1:
        return name_of(replace(first, description=PERCENTAGE.sub("", first.description)))
    return name_of(first)


def volumes_of(images: list[Image], chosen: Image | None, started: Conversion | None) -> tuple[list[Volume], list[str]]:
    """The volumes of a series, or those that hold the `chosen` file, and why any is left out."""
    if (sample := _sample_of_run(images)) is None:
        images = list(map(in_full, images))
    name = series_name(images)
    if (refusal := _fault_in(images, name)) is not None:
        return [], [refusal]
    refusals: list[str] = []
    images, moved = held_still(images)
    parts = parts_of(images)
    by_files: dict[frozenset[Image], list[Stack]] = defaultdict(list)  # an enhanced file may hold several parts
    for words, slices in parts:
        own = frozenset(item.image for item in slices)
        if chosen is None or any((image.uid, image.instance) == (chosen.uid, chosen.instance) for image in own):
            with _noting(refusals, name):
                stacks = stacks_of(slices, f"{name} {words}".strip())
                by_files[own] += stacks
    volumes: list[Volume] = []
    for stacks in by_files.values():
        with _noting(refusals, name):
            volumes += _volumes(stacks, sample, started, is_alone=len(parts) == 1)
    if moved and volumes:
        note = f"The slices of {name} follow the head by up to {moved:.2g} mm. All have the first volume's position."
        volumes[0] = replace(volumes[0], notes=(*volumes[0].notes, note))
    return volumes, refusals


@contextmanager
def _noting(refusals: list[str], name: str) -> Iterator[None]:
    try:
        yield
    except MedGPUError as error:
        refusals.append(str(error))
    except MemoryError:
        refusals.append(f"DICOM series {name} does not fit in memory. Close other images.")


def _fault_in(images: list[Image], name: str) -> str | None:
    broken = next((image for image in images if image.fault), None)
    return None if broken is None else f"{file_of(broken)} of DICOM series {name} {broken.fault}. {AGAIN}"


def _sample_of_run(images: list[Image]) -> Stack | None:
    """One frame in full, if the images are outlines of files that each hold a volume at the same place."""
    if len(images) < 2 or not all(image.is_outline and image.planes[0].corner is not None for image in images):
        return None
    firsts = [Slice(image, image.planes[0]) for image in images]
    corners = np.array([item.plane.corner for item in firsts])
    if np.ptp(corners, axis=0).max() > _ROUNDING_MM or not all(are_parallel(item, firsts[0]) for item in firsts):
        return None
    with suppress(MedGPUError):  # it is said again when all the files are looked at
        stacks = [stack for _, slices in parts_of([in_full(images[1])]) for stack in stacks_of(slices, "")]
        if len(stacks) == 1 and len(stacks[0].frames) == 1 and not stacks[0].first.image.fault:
            return stacks[0]
    return None


def _volumes(stacks: list[Stack], sample: Stack | None, started: Conversion | None, *, is_alone: bool) -> list[Volume]:
    first = stacks[0]
    if _is_for_dcm2niix(stacks, is_alone=is_alone):
        for stack in stacks:
            check_contents(stack)
        volumes = converted(stacks, sample, started)
        if volumes and not lacks_gradients(volumes, first) and not _are_mixed(volumes, first):
            return volumes
        if first.first.image.is_grid or (volumes == [] and _needs_dcm2niix(first)):
            raise MedGPUError(
                f"DICOM series {first.name} cannot be put together, as dcm2niix does not convert it. "
                f"Check that dcm2niix runs and that the temporary folder has room. {AGAIN}"
            )
    if sample is not None:
        images = list(map(in_full, first.images))
        if (refusal := _fault_in(images, first.name)) is not None:
            raise MedGPUError(refusal)
        stacks = [stack for _, slices in parts_of(images) for stack in stacks_of(slices, first.name)]
    return [volume for stack in stacks for volume in _by_standard(stack)]


def _is_for_dcm2niix(stacks: list[Stack], *, is_alone: bool) -> bool:
    image, plane = stacks[0].first
    if image.modality not in ("MR", "PT") or image.colour or image.has_lookup_table or image.is_clip:
        return False
    if image.is_grid:
        return True
    is_view = not is_alone and len(stacks[0].images) == len(image.planes) == 1  # one of a localiser's many
    is_placed = plane.corner is not None and plane.has_size
    return is_placed and not is_view and not any(stack.is_slab or is_in_phases(stack) for stack in stacks)


def _needs_dcm2niix(stack: Stack) -> bool:
    """Whether only a maker's private fields tell for sure which slices make a volume."""
    is_file_a_slice = len(stack.frames) > 1 and len({item.image for item in stack.frames[0]}) > 1
    return is_file_a_slice and stack.first.image.modality == "MR"


def _are_mixed(volumes: list[Volume], stack: Stack) -> bool:
    """Whether dcm2niix has followed the files' numbers, although the standard's fields put other slices together."""
    if not _needs_dcm2niix(stack):
        return False
    if not is_numbered_in_no_order(stack):
        if not stack.first.image.fields.get("Manufacturer", "").upper().startswith(_NUMBERING_PRIVATELY):
            check_weightings(stack)
        return False
    if not are_frames_told_apart(stack):
        return False
    theirs = [total for volume in volumes for total in _frame_totals(volume)]
    return not np.allclose(sorted(theirs), sorted(_frame_totals(volume_of(stack))), rtol=1e-6)


def _frame_totals(volume: Volume) -> np.ndarray:
    return volume.data.reshape(volume.n_frames, -1).sum(axis=1, dtype=float)


def _by_standard(stack: Stack) -> list[Volume]:
    check_frames(stack)
    if stack.first.image.colour:
        return [with_fields(volume, stack, {}) for volume in colour_volumes(stack)]
    volume = with_fields(volume_of(stack), stack, standard_timing(stack))
    return with_gradients(volume, stack, standard_gradients(stack))
