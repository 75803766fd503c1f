"""`medgpu denoise`."""

from pathlib import Path
from typing import Annotated, Any

import typer

import napari_medgpu as mg
from napari_medgpu.cli.running import Device, check_destination, read, report, run


def denoise(
    source: Annotated[Path, typer.Argument(metavar="IN", help="A 2D, 3D or 4D scan.")],
    destination: Annotated[Path, typer.Argument(metavar="OUT", help="A .nii or .nii.gz file.")],
    method: Annotated[str | None, typer.Option(metavar="multiscale", help="The adaptive filter.")] = None,
    sigma: Annotated[float | None, typer.Option(help="The noise's standard deviation. By default estimated.")] = None,
    dimensions: Annotated[
        int | None, typer.Option(metavar="2|3|4", help="2 filters each slice alone, 3 each frame. By default all axes.")
    ] = None,
    fourth_axis: Annotated[
        str | None, typer.Option(metavar="auto|time|cyclic", help="cyclic: the first frame follows the last.")
    ] = None,
    device: Device = "auto",
) -> None:
    """Remove noise, keeping edges, vessels and motion.

    Assumes noise that is independent from voxel to voxel. Filtering over time invalidates later fMRI statistics.

    Eklund, Andersson and Knutsson 2011, doi 10.1155/2011/952819.
    """
    from napari_medgpu.denoise.operator import adaptive_result

    check_destination(destination, [source], is_folder=False)
    options: dict[str, Any] = {"method": method, "sigma": sigma, "dimensions": dimensions, "fourth_axis": fourth_axis}
    result = run(adaptive_result, read(source), **options, device=device)
    mg.save(result["denoised"], destination)
    report(result, destination)
