"""Heart scans in phases. Scanners may store them as many series: CT as one a phase, and cine MRI as one a slice."""

from collections import defaultdict

import numpy as np

from napari_medgpu.errors import MedGPUError
from napari_medgpu.io.dicom.images import Image, in_full
from napari_medgpu.io.dicom.planes import PERCENTAGE
from napari_medgpu.io.dicom.stacks import Stack, parts_of, stacks_of

_FEWEST_CINE_SLICES = 3  # any two parallel views would make an even stack
_LONGEST_BEAT = 3.0  # s
_LONGEST_CINE_TR = 0.15  # s


def is_in_phases(stack: Stack) -> bool:
    """Whether the frames run through a heartbeat. dcm2niix makes an image of each, or does not order them."""
    planes = [frame[0].plane for frame in stack.frames]
    if len({plane.cardiac_percent for plane in planes}) > 1 or len({image.series for image in stack.images}) > 1:
        return True
    triggers = {plane.trigger_time for plane in planes if plane.trigger_time is not None}
    if not 1 < len(triggers) == len(planes) or max(triggers) > _LONGEST_BEAT:
        return False
    fields = stack.first.image.fields
    is_cine = (planes[0].repetition_time or 0) < _LONGEST_CINE_TR and "EP" not in fields.get("ScanningSequence", "")
    return is_cine or "CardiacNumberOfImages" in fields


def joined(series: list[list[Image]]) -> list[list[Image]]:
    """The same images, with the series of each heart scan as one. Series that do not fit exactly stay apart."""
    families: dict[object, list[list[Image]]] = defaultdict(list)
    for number, images in enumerate(series):
        families[_family(images) or number].append(images)
    listed = []
    for members in families.values():
        fits = len(members) > 1 and _is_one_scan(members)
        listed += [[image for images in members for image in images]] if fits else members
    return listed


def _family(images: list[Image]) -> tuple[object, ...] | None:
    """What the series of one scan have in common, or None if this one is no part of any."""
    if len(images) == 1:  # an enhanced file may hold a slice's cine, or one phase
        images[0] = in_full(images[0])
    first = images[0]
    planes = [plane for image in images for plane in image.planes]
    if (
        not planes
        or any(image.fault or image.is_outline or image.is_clip or image.is_grid for image in images)
        or any(plane.corner is None for plane in planes)
    ):
        return None
    percents = {plane.cardiac_percent for plane in planes}
    triggers = {plane.trigger_time for plane in planes}
    if None in percents and len(triggers) < len(planes):
        return None
    places = frozenset(map(tuple, np.round(np.array([plane.corner for plane in planes]), 2).tolist()))
    shared = (first.study, first.private, first.modality, first.shape, PERCENTAGE.sub("", first.description))
    if len(percents) == 1 and None not in percents and len(places) == len(planes):
        return *shared, places
    if first.modality == "MR" and len(places) == 1 and len(triggers) == len(planes) > 1:
        return *shared, len(planes), tuple(np.round(planes[0].steps, 2).ravel()), planes[0].component
    return None


def _is_one_scan(members: list[list[Image]]) -> bool:
    parts = parts_of([image for images in members for image in images])
    try:
        stacks = [stack for _, slices in parts for stack in stacks_of(slices, "")]
    except MedGPUError:
        return False
    if len(stacks) > 1:
        return False
    frames = stacks[0].frames
    is_phases = len({frame[0].plane.cardiac_percent for frame in frames} - {None}) == len(frames) == len(members)
    return is_phases or len(frames[0]) == len(members) >= _FEWEST_CINE_SLICES
