"""`medgpu cluster`."""

from pathlib import Path
from typing import Annotated, Any

import typer

import napari_medgpu as mg
from napari_medgpu.cli.running import Device, Folder, Mask, Seed, check_destination, read, run, save_folder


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
