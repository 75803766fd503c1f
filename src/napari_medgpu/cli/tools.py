"""The commands that help with getting started."""

import platform
from pathlib import Path
from typing import Annotated, Literal

import typer

import napari_medgpu as mg
from napari_medgpu.cli.running import Device
from napari_medgpu.errors import MedGPUError

_PACKAGES = ("napari", "numpy", "numba", "nibabel", "cupy-cuda12x", "cupy-cuda13x")
_QT_BINDINGS = ("PyQt6", "PySide6", "PyQt5")


def demo(
    name: Annotated[
        str | None,
        typer.Argument(
            metavar="[NAME]",
            help="denoise, subject, group, diffusion or cluster, and by default all five; "
            "or realtime, light, study or tracts.",
        ),
    ] = None,
    screenshot: Annotated[
        Path | None, typer.Option(metavar="PNG", help="Save the window as a picture and exit.")
    ] = None,
    device: Device = "auto",
) -> None:
    """Open napari and run the operators on generated samples."""
    from napari_medgpu.plugin.demo import run_demo

    run_demo(name, screenshot=screenshot, device=device)


def sample(
    name: Annotated[
        Literal["fmri", "diffusion", "heart"],
        typer.Argument(metavar="NAME", help="fmri or diffusion, which are raw BIDS studies, or heart."),
    ],
    folder: Annotated[Path, typer.Argument(metavar="FOLDER", help="A new or empty folder.")],
) -> None:
    """Write the generated scans of a tutorial."""
    from napari_medgpu.samples.diffusion_study import write_diffusion_study
    from napari_medgpu.samples.heart import write_heart
    from napari_medgpu.samples.study import write_study

    try:
        folder.mkdir(parents=True, exist_ok=True)
        if any(folder.iterdir()):
            raise MedGPUError(f"{folder} is not empty. Give a new folder, so that no scan is mixed with the sample's.")
        match name:
            case "fmri":
                write_study(folder)
            case "diffusion":
                write_diffusion_study(folder)
            case "heart":
                write_heart(folder)
    except OSError as error:
        raise MedGPUError(f"{folder} cannot be written: {error.strerror}.") from error
    print(f"Wrote {folder}")


def doctor(device: Device = "auto") -> None:
    """Say which device will be used, and why."""
    from napari_medgpu import compute
    from napari_medgpu.compute.memory import format_size, memory_limit

    choice = compute.choose(device)
    source = "from MEDGPU_MEMORY_LIMIT" if memory_limit() == choice.backend.budget else "from the memory that is free"
    print(f"Device: {choice.backend.description}, because {choice.reason}")
    print(f"Memory budget: {format_size(choice.backend.budget)}, {source}")
    print(f"Qt: {_installed(_QT_BINDINGS) or 'none, so no window can open (install the qt extra)'}")
    print(f"Versions: napari-medgpu {mg.__version__}, Python {platform.python_version()}, {_installed(_PACKAGES)}")


def _installed(names: tuple[str, ...]) -> str:
    from importlib import metadata

    return ", ".join(f"{name} {found.version}" for name in names for found in [*metadata.distributions(name=name)][:1])
