"""`medgpu preprocess`."""

import re
from pathlib import Path
from typing import Annotated, Any

import typer

import napari_medgpu as mg
from napari_medgpu.cli.running import Device, Folder, RepetitionTime, check_destination, read, run, save_folder

_STEPS = "Some of slice-timing,motion,smooth,detrend. By default all that the run has not had."
_FWHM = "The width of the smoothing. By default what the run lacks of 6 mm, or of two voxels for a small animal."
HEAD_RADIUS = "For the framewise displacement. By default 50, or less for a small animal."
_REFERENCE = "The volume to align with, from 0, or an image such as the first run. By default the middle volume."
_ORDERS = (
    "ascending, descending, interleaved, interleaved-descending, interleaved-from-second or interleaved-siemens. "
    "By default the sidecar's SliceTiming."
)


def preprocess(
    bold: Annotated[Path, typer.Argument(metavar="BOLD", help="A 4D fMRI run.")],
    output: Folder,
    steps: Annotated[str | None, typer.Option(metavar="LIST", help=_STEPS)] = None,
    reference: Annotated[str | None, typer.Option(metavar="N|FILE", help=_REFERENCE)] = None,
    tr: RepetitionTime = None,
    slice_order: Annotated[str | None, typer.Option(metavar="ORDER", help=_ORDERS)] = None,
    multiband: Annotated[
        int | None, typer.Option(help="With --slice-order: slices acquired at once. By default 1.")
    ] = None,
    fwhm: Annotated[float | None, typer.Option(metavar="MM", help=_FWHM)] = None,
    head_radius: Annotated[float | None, typer.Option(metavar="MM", help=HEAD_RADIUS)] = None,
    mask: Annotated[Path | None, typer.Option(help="Smooth only inside it, and keep it as the mask.")] = None,
    device: Device = "auto",
) -> None:
    """Correct fMRI for slice timing and motion; smooth and detrend.

    Writes bold, a brain mask, and motion.tsv with fMRIPrep's column names. The run remembers its steps, so
    `medgpu subject` does not repeat them.
    """
    check_destination(output, [], is_folder=True)
    number = int(reference) if reference and re.fullmatch(r"[-+]?\d{1,9}", reference) else None
    other = Path(reference) if reference and number is None else None
    scan, inside, still = read(bold), read(mask), number if other is None else read(other)
    into = output, [bold, mask, other]
    options: dict[str, Any] = {"steps": steps, "reference": still, "tr": tr, "fwhm": fwhm, "device": device}
    options |= {"head_radius": head_radius, "into": into}
    result = run(mg.fmri.preprocess, scan, slice_order=slice_order, multiband=multiband, mask=inside, **options)
    save_folder(result, *into)
