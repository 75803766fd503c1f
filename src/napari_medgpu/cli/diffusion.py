"""`medgpu fit`."""

from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Option

import napari_medgpu as mg
from napari_medgpu.cli.running import (
    Device,
    Folder,
    Mask,
    Scheduler,
    Seed,
    Workers,
    check_destination,
    options_under,
    read,
    run,
    save_folder,
)
from napari_medgpu.errors import MedGPUError

_volumes, _model, _fitting, _sampling = map(options_under, ("Volumes", "Model", "Fitting", "Sampling"))


def fit(
    model: Annotated[
        str, typer.Argument(metavar="MODEL", help="tensor, kurtosis, noddi, noddi-bingham, ball-sticks, or a FILE.py.")
    ],
    dwi: Annotated[Path, typer.Argument(metavar="DWI", help="A 4D diffusion scan.")],
    output: Folder,
    mask: Mask = None,
    bvals: Annotated[
        Path | None, Option(help="FSL's b-values. By default DWI's .bval file, or bvals beside it.")
    ] = None,
    bvecs: Annotated[
        Path | None, Option(help="FSL's vectors. By default DWI's .bvec file, or bvecs beside it.")
    ] = None,
    gradients: Annotated[Path | None, Option(help="In place of those, MRtrix's .b file or a Camino scheme.")] = None,
    keep: Annotated[list[str] | None, Option(metavar="samples|predicted", help="A large map to write too.")] = None,
    device: Device = "auto",
    workers: Workers = None,
    scheduler: Scheduler = None,
    shells: Annotated[
        str | None,
        _volumes("Such as 1000,2000 or 0-1500, or all. By default those where the model holds.", "B,B|all"),
    ] = None,
    drop: Annotated[str | None, _volumes("Volumes to leave out, counting from 0, such as 3,7,10-12.", "N,N")] = None,
    b_scaling: Annotated[
        bool | None,
        _volumes(
            "Multiply each b-value by its vector's squared length. By default the signal tells.",
            None,
            "--b-scaling/--no-b-scaling",
        ),
    ] = None,
    match_gains: Annotated[
        bool, _volumes("Bring series that were joined to one scale.", None, "--match-gains/--no-match-gains")
    ] = True,
    sticks: Annotated[int | None, _model("In ball-sticks. By default 2.", "1|2|3")] = None,
    gamma: Annotated[
        bool | None,
        _model("In ball-sticks, a range of diffusivities. By default for several shells.", None, "--gamma/--no-gamma"),
    ] = None,
    preset: Annotated[str | None, _model("NODDI's fixed diffusivities. By default in-vivo.", "in-vivo|ex-vivo")] = None,
    constant: Annotated[
        list[str] | None,
        _model("One that the model needs: a number, a list such as te=10,20,30, a text file or a map.", "NAME=VALUE"),
    ] = None,
    fix: Annotated[list[str] | None, _fitting("Hold a parameter at a number, x,y,z or a map.", "NAME=VALUE")] = None,
    bound: Annotated[list[str] | None, _fitting("Narrow a parameter's bounds.", "NAME=LOW,HIGH")] = None,
    start: Annotated[list[str] | None, _fitting("Begin at a number, x,y,z or a map.", "NAME=VALUE")] = None,
    search: Annotated[
        str | None, _fitting("A grid, Levenberg-Marquardt, or both, as by default.", "grid|lm|grid,lm|none")
    ] = None,
    noise: Annotated[
        str | None,
        _fitting("By default auto: a nonlinear fit allows for the scan's noise floor.", "auto|gaussian|rician"),
    ] = None,
    sigma: Annotated[
        float | None, _fitting("For a denoised scan, the noise's SD before. By default it is found.", "SD")
    ] = None,
    force: Annotated[bool, _fitting("Fit a model that the scan determines too poorly.", None, "--force")] = False,
    mcmc: Annotated[bool, _sampling("Sample the posterior, and write its means and SDs.", None, "--mcmc")] = False,
    burn_in: Annotated[int | None, _sampling("Sweeps that are discarded. By default 1000.", "N")] = None,
    length: Annotated[int | None, _sampling("Sweeps after those. By default 1250.", "N")] = None,
    thin: Annotated[int | None, _sampling("Sweeps for each sample. By default 25.", "N")] = None,
    prior: Annotated[
        list[str] | None,
        _sampling("A parameter's prior: uniform, ard, gaussian,MEAN,SD or gamma,SHAPE,RATE.", "NAME=KIND"),
    ] = None,
    seed: Seed = None,
) -> None:
    """Fit a diffusion model in each voxel.

    The tensor gives fa and md, NODDI gives ndi, odi and fiso, and both give a direction in scanner (RAS) axes. NODDI
    needs two shells or more. A model file is run as Python, so use only one that you trust. Options that take a NAME
    may be repeated.

    Zhang et al. 2012, doi 10.1016/j.neuroimage.2012.03.072.
    """
    check_destination(output, [], is_folder=True)
    if (bvals is None) != (bvecs is None):
        raise MedGPUError("--bvals and --bvecs go together. Give both, or neither to use the files beside the scan.")
    if gradients and bvals:
        raise MedGPUError("--gradients takes the place of --bvals and --bvecs. Give one or the other.")
    inputs = [dwi, mask]

    def value(text: str) -> Any:
        from napari_medgpu.io.names import image_suffix
        from napari_medgpu.io.text import read_numbers

        if all(isinstance(part, float) for part in parts_of(text)):
            return parts_of(text) if "," in text else float(text)
        inputs.append(path := Path(text))
        return read(path) if image_suffix(path) else read_numbers(path).squeeze()

    options: dict[str, Any] = {
        "gradients": (bvals, bvecs) if bvals else gradients,
        "constants": by_name("--constant", constant, value),
        "fixed": by_name("--fix", fix, value),
        "bounds": by_name(
            "--bound", bound, lambda text: tuple(part if part != "" else None for part in parts_of(text))
        ),
        "start": by_name("--start", start, value),
        "priors": by_name("--prior", prior, parts_of),
        "search": search and [part for part in parts_of(search) if part != "none"],
        "sampler": "mcmc" if mcmc else None,
    }
    options |= {"sticks": sticks, "gamma": gamma, "preset": preset, "noise": noise, "keep": keep}
    options |= {"shells": shells, "drop": drop, "b_scaling": b_scaling, "match_gains": match_gains}
    options |= {"sigma": sigma, "force": force}
    options |= {"burn_in": burn_in, "length": length, "thin": thin, "seed": seed}
    options |= {"device": device, "workers": workers, "scheduler": scheduler}
    save_folder(run(mg.dmri.fit, read(dwi), model, mask=read(mask), **options, into=(output, inputs)), output, inputs)


def by_name(flag: str, texts: list[str] | None, value: Callable[[str], Any]) -> dict[str, Any] | None:
    """A repeated NAME=VALUE option, with each VALUE read by `value`."""
    values = {}
    for text in texts or ():
        name, _, given = (part.strip() for part in text.partition("="))
        if not given or name in values:
            raise MedGPUError(f"{flag} is given {text!r}. Write NAME=VALUE, once for each name.")
        values[name] = value(given)
    return values or None


def parts_of(text: str) -> tuple[float | str, ...]:
    """The numbers and words between commas."""

    def number_or_word(part: str) -> float | str:
        try:
            return float(part)
        except ValueError:
            return part.strip()

    return tuple(map(number_or_word, text.split(",")))
