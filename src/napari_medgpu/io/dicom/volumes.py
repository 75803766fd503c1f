"""From a stack of planes to a `Volume`."""

from dataclasses import replace

import pydicom

from napari_medgpu.io.dicom import timing
from napari_medgpu.io.dicom.pixels import voxels
from napari_medgpu.io.dicom.stacks import Stack
from napari_medgpu.volume import Header, Volume

_SCANNER = 1  # NIfTI's code for the scanner's own coordinates


def volume_of(stack: Stack, dataset: pydicom.FileDataset | None = None) -> Volume:
    data, notes = voxels(stack, dataset), list(stack.notes)
    tr = timing.frame_time(stack)
    slice_times = timing.slice_times(stack, tr)
    if missing := timing.missing_frames(stack):
        tr = None
        notes.append(
            f"{stack.name} is missing {missing} volume{'s' * (missing > 1)} between its first and its last, so it has "
            "no TR. Copy or export it again before analysing it."
        )
    header = Header(sform_code=0 if stack.first.plane.corner is None else _SCANNER).with_slice_axis(2)
    volume = Volume(data, stack.affine, tr=tr, slice_times=slice_times, name=stack.name, header=header, notes=notes)
    return volume if len(data) > 1 else replace(volume, data=data[0])
