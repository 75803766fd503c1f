"""`medgpu compile`."""

import time
from typing import Annotated

import typer

from napari_medgpu.cli.running import Device, run
from napari_medgpu.core import catalogue
from napari_medgpu.errors import check_choice


def compile(
    commands: Annotated[
        list[str] | None, typer.Argument(metavar="[COMMAND]...", help="Such as fit or group. By default all.")
    ] = None,
    device: Device = "auto",
) -> None:
    """Compile the operators ahead, so that no first run waits.

    It runs each on a tiny phantom, in as many processes as there are cores. Run it once on each kind of machine, or
    while building a container. Your own models, rare options and loops that depend on a scan's size still compile
    at first use.
    """
    from napari_medgpu.pipeline.rehearsal import rehearse_all

    for command in commands or ():
        check_choice("Each command", command, catalogue.COMMANDS)
    names = [name for command in commands or catalogue.COMMANDS for name in catalogue.COMMANDS[command][1]]
    started = time.perf_counter()
    description = run(rehearse_all, names, device=device)  # type: ignore[arg-type]
    print(f"Compiled for {description} in {time.perf_counter() - started:.1f} s.")
