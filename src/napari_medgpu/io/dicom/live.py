"""One file that holds one whole volume, as a scanner exports them during a run."""

from dataclasses import dataclass
from pathlib import Path

from napari_medgpu.core.volume import Volume
from napari_medgpu.errors import MedGPUError
from napari_medgpu.io.dicom.agreement import check_frames
from napari_medgpu.io.dicom.images import describe, open_dataset
from napari_medgpu.io.dicom.planes import Damaged
from napari_medgpu.io.dicom.quiet import silenced
from napari_medgpu.io.dicom.signature import MARK_END, is_dicom_file, start_of
from napari_medgpu.io.dicom.stacks import name_of, parts_of, stacks_of
from napari_medgpu.io.dicom.volumes import volume_of


class Unfinished(MedGPUError):
    """The file may still be being written. If it stays as it is, it is damaged."""


class Foreign(MedGPUError):
    """The file is no DICOM volume, and waiting will not make it one."""


@dataclass(frozen=True, eq=False)
class Exported:
    volume: Volume
    """3D, with its run's TR and slice times."""
    series: str
    """The series' UID. It can be traced to the patient, so it is for comparing, and not for saving or showing."""
    series_number: int | None
    instance: int | None
    acquisition: int | None
    kind: tuple[float | None, str]
    """Its echo time, and "phase" or the like for other than magnitudes: these may differ within a series."""


def read_exported(path: Path) -> Exported:
    """A Siemens mosaic or an enhanced multi-frame file, with the voxels and the affine that `read_all` gives."""
    _check_start(path)
    with silenced():
        try:
            dataset = open_dataset(path)
            image = describe(dataset, path)
            if image is not None and image.fault:
                raise Damaged(image.fault)
        except Damaged as error:
            raise Unfinished(f"The DICOM file {error}.") from None
        if image is None or image.colour:
            raise Foreign("The DICOM file holds no scan.")
        if image.is_grid:
            raise Foreign("The DICOM file is a UIH grid, which cannot be followed live. Export NIfTI files.")
        if len(image.planes) == 1:
            raise Foreign("The DICOM file holds one slice. Export mosaics or enhanced DICOM, with a volume a file.")
        try:
            stacks = [stack for _, slices in parts_of([image]) for stack in stacks_of(slices, name_of(image))]
        except MedGPUError as error:
            raise Foreign(str(error)) from None
        if len(stacks) > 1 or len(stacks[0].frames) > 1:
            raise Foreign("The DICOM file holds several volumes. Export a volume a file.")
        try:
            check_frames(stacks[0])
        except MedGPUError as error:
            raise Foreign(str(error)) from None
        try:
            volume = volume_of(stacks[0], dataset)
        except MedGPUError as error:
            raise Unfinished(str(error)) from None
    kind = (image.planes[0].echo_time, image.planes[0].component)
    return Exported(volume, image.series, image.series_number, image.instance, image.acquisition, kind)


def _check_start(path: Path) -> None:
    """Some network shares give a file its full size, in zeros, before its content."""
    try:
        start = start_of(path)
    except OSError as error:  # Windows keeps others out of a file that is being written
        raise Unfinished(f"The file cannot be read: {error.strerror}.") from None
    if len(start) < MARK_END or not any(start):
        raise Unfinished("The file is empty or cut short.")
    if not is_dicom_file(path):
        raise Foreign("The file is not a DICOM file.")
