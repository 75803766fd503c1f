"""One command for each operator."""

from pathlib import Path
from typing import Annotated, Any

import typer

import napari_medgpu as mg
from napari_medgpu.cli.running import Device, Folder, Mask, Seed, check_destination, read, report, run, save_folder
from napari_medgpu.errors import MedGPUError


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


def fit(
    model: Annotated[
        str, typer.Argument(metavar="MODEL", help="tensor, kurtosis, noddi, noddi-bingham, ball-sticks, or a FILE.py.")
    ],
    dwi: Annotated[Path, typer.Argument(metavar="DWI", help="A 4D diffusion scan.")],
    output: Folder,
    mask: Mask = None,
    bvals: Annotated[Path | None, typer.Option(help="FSL's b-values. By default the .bval file beside DWI.")] = None,
    bvecs: Annotated[Path | None, typer.Option(help="FSL's vectors. By default the .bvec file beside DWI.")] = None,
    mcmc: Annotated[bool, typer.Option("--mcmc", help="Sample the posterior, and write its means and SDs.")] = False,
    seed: Seed = None,
    device: Device = "auto",
) -> None:
    """Fit a diffusion model in each voxel.

    The tensor gives fa and md, NODDI gives ndi, odi and fiso, and both give a direction in scanner (RAS) axes. NODDI
    needs two shells or more. A model file is run as Python, so use only one that you trust.

    Zhang et al. 2012, doi 10.1016/j.neuroimage.2012.03.072.
    """
    check_destination(output, [], is_folder=True)
    if (bvals is None) != (bvecs is None):
        raise MedGPUError("--bvals and --bvecs go together. Give both, or neither to use the files beside the scan.")
    gradients = mg.dmri.read_gradients(bvals, bvecs) if bvals and bvecs else None
    options: dict[str, Any] = {
        "gradients": gradients,
        "sampler": "mcmc" if mcmc else None,
        "seed": seed,
        "device": device,
    }
    result = run(mg.dmri.fit, read(dwi), model, mask=read(mask), **options)
    save_folder(result, output, [dwi, mask])


def cluster(
    images: Annotated[list[Path], typer.Argument(metavar="IN...", help="Images on one grid; each frame is a feature.")],
    k: Annotated[int, typer.Option("-k", help="The number of clusters.")],
    output: Folder,
    mask: Mask = None,
    restarts: Annotated[int | None, typer.Option(help="Starts, of which the best is kept. By default 1.")] = None,
    max_iter: Annotated[int | None, typer.Option(help="The most iterations of a start. By default 300.")] = None,
    tol: Annotated[float | None, typer.Option(help="Stop once the centres move less. By default 0.0001.")] = None,
    seed: Seed = None,
    device: Device = "auto",
) -> None:
    """Group voxels by k-means, from k-means++ starts.

    Writes labels (1 to k, and 0 outside the mask) and a table of the clusters. Features are not rescaled.
    """
    check_destination(output, [], is_folder=True)
    options: dict[str, Any] = {"restarts": restarts, "max_iter": max_iter, "tol": tol, "seed": seed, "device": device}
    result = run(mg.cluster.kmeans, [read(path) for path in images], k, mask=read(mask), **options)
    save_folder(result, output, [*images, mask])
