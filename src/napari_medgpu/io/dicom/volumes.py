"""From a stack of planes to a `Volume`, by the standard's fields alone."""

from dataclasses import replace

import numpy as np
import pydicom

from napari_medgpu.core.volume import Header, Volume
from napari_medgpu.io.dicom import timing
from napari_medgpu.io.dicom.pixels import voxels
from napari_medgpu.io.dicom.stacks import Stack
from napari_medgpu.io.formats import intents
from napari_medgpu.io.formats.parts import CHANNELS

_SCANNER = 1  # NIfTI's code for the scanner's own coordinates


def volume_of(stack: Stack, dataset: pydicom.FileDataset | None = None) -> Volume:
    """A grey scan. `dataset` is the stack's only file, if it is open."""
    return _timed(voxels(stack, dataset), stack)


def colour_volumes(stack: Stack) -> list[Volume]:
    """A still whose frames are its channels, or for a film an image for each channel, as from a NIfTI file."""
    channels = np.ascontiguousarray(np.moveaxis(voxels(stack), -1, 0))
    if len(stack.frames) == 1:
        still = replace(_timed(channels[:, 0], stack), tr=None, slice_times=None)
        volumes = [intents.marked(still, intents.COLOURS[len(channels)])]
    else:
        named = zip(channels, CHANNELS, strict=False)
        volumes = [replace(_timed(data, stack), name=f"{stack.name}_{channel}") for data, channel in named]
    is_scan = stack.first.image.modality == "US"  # others are mostly screenshots
    return [replace(volume, secondary=not is_scan) for volume in volumes]


def _timed(data: np.ndarray, stack: Stack) -> Volume:
    tr = timing.frame_time(stack, stack.first.plane.repetition_time)
    return volume_from(data, stack.affine, stack, tr, timing.slice_times(stack, tr))


def volume_from(
    data: np.ndarray, affine: np.ndarray, stack: Stack, tr: float | None, slice_times: tuple[float, ...] | None
) -> Volume:
    """4D `data` with the name, the files and the warnings of their stack."""
    image, plane = stack.first
    notes = list(stack.notes)
    if not (plane.has_size or image.is_grid):
        notes.append(f"{stack.name} does not give the size of its pixels, so 1 mm is a guess.")
    if missing := timing.missing_frames(stack):
        tr = None
        notes.append(
            f"{stack.name} is missing {missing} volume{'s' * (missing > 1)} between its first and its last, so it has "
            "no TR. Copy or export it again before analysing it."
        )
    return Volume(
        data if len(data) > 1 else data[0],
        affine,
        tr=tr,
        slice_times=slice_times,
        name=stack.name,
        header=Header(sform_code=_SCANNER if plane.corner is not None or image.is_grid else 0).with_slice_axis(2),
        notes=notes,
        files=frozenset(image.path.absolute() for image in stack.images),
        secondary=image.is_localiser or plane.component == "phase",
    )
