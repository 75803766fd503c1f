"""`medgpu fit`."""

from pathlib import Path
from typing import Annotated, Any

import typer

import napari_medgpu as mg
from napari_medgpu.cli.running import Device, Folder, Mask, Seed, check_destination, read, run, save_folder
from napari_medgpu.errors import MedGPUError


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
