"""From a stack of planes to a `Volume`."""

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
    return Volume(
        data if len(data) > 1 else data[0],
        stack.affine,
        tr=tr,
        slice_times=slice_times,
        name=stack.name,
        header=header,
        notes=notes,
        files=frozenset(image.path.absolute() for image in stack.images),
        secondary=stack.first.image.is_localiser or stack.first.plane.component == "phase",
    )
