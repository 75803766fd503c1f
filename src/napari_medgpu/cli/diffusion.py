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
    read,
    run,
    save_folder,
)
from napari_medgpu.errors import MedGPUError


def _option(group: str, metavar: str, text: str) -> Any:
    return Option(metavar=metavar, help=text, rich_help_panel=group)


def _flag(group: str, name: str, text: str) -> Any:
    return Option(name, help=text, rich_help_panel=group)


def fit(
    model: Annotated[
        str, typer.Argument(metavar="MODEL", help="tensor, kurtosis, noddi, noddi-bingham, ball-sticks, or a FILE.py.")
    ],
    dwi: Annotated[Path, typer.Argument(metavar="DWI", help="A 4D diffusion scan.")],
    output: Folder,
    mask: Mask = None,
    bvals: Annotated[Path | None, Option(help="FSL's b-values. By default the .bval file beside DWI.")] = None,
    bvecs: Annotated[Path | None, Option(help="FSL's vectors. By default the .bvec file beside DWI.")] = None,
    gradients: Annotated[Path | None, Option(help="In their place, MRtrix's .b file or a Camino scheme.")] = None,
    keep: Annotated[list[str] | None, Option(metavar="samples|predicted", help="A large map to write too.")] = None,
    device: Device = "auto",
    workers: Workers = None,
    scheduler: Scheduler = None,
    sticks: Annotated[int | None, _option("The model", "1|2|3", "In ball-sticks. By default 2.")] = None,
    gamma: Annotated[bool, _flag("The model", "--gamma", "In ball-sticks, a range of diffusivities.")] = False,
    preset: Annotated[str | None, _option("The model", "in-vivo|ex-vivo", "NODDI's fixed diffusivities.")] = None,
    constant: Annotated[
        list[str] | None,
        _option("The model", "NAME=VALUE", "A number, a list such as te=10,20,30, a text file or a map."),
    ] = None,
    fix: Annotated[list[str] | None, _option("Fitting", "NAME=VALUE", "Hold at a number, x,y,z or a map.")] = None,
    bound: Annotated[list[str] | None, _option("Fitting", "NAME=LOW,HIGH", "Narrow a parameter's bounds.")] = None,
    start: Annotated[list[str] | None, _option("Fitting", "NAME=VALUE", "Begin at a number, x,y,z or a map.")] = None,
    search: Annotated[str | None, _option("Fitting", "grid|lm|grid,lm|none", "By default both.")] = None,
    noise: Annotated[str | None, _option("Fitting", "gaussian|rician", "The likelihood.")] = None,
    mcmc: Annotated[bool, _flag("Sampling", "--mcmc", "Sample the posterior, and write its means and SDs.")] = False,
    burn_in: Annotated[int | None, _option("Sampling", "N", "Sweeps that are discarded. By default 1000.")] = None,
    length: Annotated[int | None, _option("Sampling", "N", "Sweeps after those. By default 1250.")] = None,
    thin: Annotated[int | None, _option("Sampling", "N", "Sweeps for each sample. By default 25.")] = None,
    prior: Annotated[
        list[str] | None, _option("Sampling", "NAME=KIND", "uniform, ard, gaussian,MEAN,SD or gamma,SHAPE,RATE.")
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
    options |= {"burn_in": burn_in, "length": length, "thin": thin, "seed": seed}
    options |= {"device": device, "workers": workers, "scheduler": scheduler}
    save_folder(run(mg.dmri.fit, read(dwi), model, mask=read(mask), **options), output, inputs)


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
