"""`medgpu convert`."""

import os
import re
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from napari_medgpu.cli.running import protect, warn
from napari_medgpu.errors import MedGPUError

if TYPE_CHECKING:
    from napari_medgpu.core.volume import Volume

_COMPRESSED = ".nii.gz"


def convert(
    source: Annotated[
        Path, typer.Argument(metavar="IN", help="Any scan that can be read, or a folder of DICOM files.")
    ],
    destination: Annotated[
        str, typer.Argument(metavar="OUT", help="A .nii, .nii.gz, .mgz, .nrrd, .mif or .mif.gz file, or a folder.")
    ],
    series: Annotated[
        str | None, typer.Option(metavar="NUMBER|NAME", help="Convert only this one of several series or parts.")
    ] = None,
    device: Annotated[
        str, typer.Option(metavar="auto|cpu|cuda|cuda:N", help="As in every command. Converting always uses the CPU.")
    ] = "auto",
) -> None:
    """Write a scan as NIfTI, with its .json, .bval and .bvec files.

    Several series or parts get a file each. Patients' names and IDs are left out, but a face is not removed.
    Streamlines go between .tck, .trk and .trx, and transforms between the formats of ITK, FSL and FreeSurfer.
    """
    from napari_medgpu.compute import choose
    from napari_medgpu.io import scripting
    from napari_medgpu.io.atomic import check_writable, writing
    from napari_medgpu.io.files import load, load_all
    from napari_medgpu.io.images import check_image_name, write_volume
    from napari_medgpu.io.metadata.companions import holds
    from napari_medgpu.io.names import image_suffix, safe_names
    from napari_medgpu.io.streamlines.files import is_streamlines, streamlines_file
    from napari_medgpu.io.transforms.files import is_transform

    if device != "auto":
        choose(device)
    target = Path(destination)
    if is_streamlines(source) or is_streamlines(target):
        _convert_streamlines(streamlines_file(source) or source, target)
        return
    if is_transform(source):
        protect([source], [target])
        frame = int(series) if series and series.isdecimal() else series
        scripting.save(scripting.load(source, series=frame), target)
        print(f"wrote {target}")
        return
    is_folder = destination.endswith(("/", os.sep)) or os.path.isdir(target) or not _has_suffix(target)  # noqa: PTH112
    if not is_folder:
        check_image_name(target)
    check_writable(target, is_folder=is_folder)
    volumes = load_all(source) if series is None else [load(source, series=series)]
    names = safe_names((volume.name for volume in volumes), "image")
    if is_folder:
        paths = [target / f"{name}{_COMPRESSED}" for name in names]
    elif len(volumes) == 1:
        paths = [target]
    else:
        cut = len(target.name) - len(image_suffix(target))
        paths = [target.with_name(f"{target.name[:cut]}_{name}{target.name[cut:]}") for name in names]
    protect([source], paths)
    for volume, path in zip(volumes, paths, strict=True):
        if path != target and path.exists() and not holds(path, volume, load_all):  # two patients' series share names
            raise MedGPUError(f"{path} exists and holds another image. Move it, or choose another place.")
    with writing(target) as stage:
        for volume, path in zip(volumes, paths, strict=True):
            write_volume(volume, path, stage, _description(volume, source, path))
    warn(dict.fromkeys(note for volume in volumes for note in volume.notes))
    for volume, path in zip(volumes, paths, strict=True):
        print(f"wrote {path.name}: {'x'.join(map(str, volume.shape[::-1]))}, {volume.data.dtype}")


def _convert_streamlines(source: Path, target: Path) -> None:
    from napari_medgpu.cli.operator_run import save_streamlines
    from napari_medgpu.io.streamlines.files import check_streamlines_name, read_streamlines

    check_streamlines_name(target)
    protect([source], [target])
    lines = read_streamlines(source)
    warn(lines.notes)
    save_streamlines(lines, target)


def _has_suffix(path: Path) -> bool:
    """A folder's name may end in a date or a version."""
    return bool(re.fullmatch(r"\.[a-zA-Z][a-zA-Z0-9]{0,3}", path.suffix))


def _description(volume: "Volume", source: Path, path: Path) -> dict[str, Any]:
    """The BIDS fields for the sidecar of `path`."""
    from napari_medgpu.io.dicom.bids import harmless
    from napari_medgpu.io.metadata.sidecars import inherited, sidecar_fields
    from napari_medgpu.io.names import beside, image_suffix
    from napari_medgpu.version import __version__

    sidecar = beside(path, ".json")
    given = dict[str, Any]()
    for file in (*inherited(source, "bold.json"), beside(source, ".json")) if image_suffix(source) else ():
        if file.exists() and sidecar.exists() and file.samefile(sidecar):
            return {}  # scan.mgz and scan.nii.gz share it, and it is an input
        with suppress(MedGPUError):  # loading has made a note of it
            given |= sidecar_fields(file)
    fields = harmless(given) | dict(volume.header.acquisition)
    if volume.ndim == 4:  # where it is the time between frames
        stated = fields.pop("RepetitionTime", None)
        if volume.tr:
            fields["RepetitionTime"] = volume.tr
        if volume.header.acquisition and stated and volume.tr and stated < 0.9 * volume.tr:
            fields.setdefault("RepetitionTimeExcitation", stated)
    if volume.slice_times:
        fields["SliceTiming"] = list(volume.slice_times)
        if volume.header.slice_axis is not None:
            fields["SliceEncodingDirection"] = "ijk"[volume.header.slice_axis]
    if volume.start_time is not None:
        fields |= {"StartTime": volume.start_time, "SliceTimingCorrected": volume.slice_times is None}
    elif given.get("SliceTimingCorrected") is True:
        fields["SliceTimingCorrected"] = True
    return fields | {"ConversionSoftware": "napari-medgpu", "ConversionSoftwareVersion": __version__}
