"""`medgpu cluster`."""

import inspect
import re
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import napari_medgpu as mg
from napari_medgpu.cli.running import (
    Device,
    Folder,
    Mask,
    Seed,
    check_destination,
    options_under,
    read,
    run,
    save_folder,
)
from napari_medgpu.errors import MedGPUError, check_choice

if TYPE_CHECKING:
    from napari_medgpu.volume import Volume

METHODS = ("kmeans", "tissues", "parcels", "directions", "compress", "sweep")


def _for(methods: str, text: str, metavar: str | None = None, *flags: str) -> Any:
    return options_under(f"For {methods}")(text, metavar, *flags)


def cluster(
    images: Annotated[list[Path], typer.Argument(metavar="IN...", help="Images on one grid; each frame is a feature.")],
    output: Folder,
    k: Annotated[
        str | None,
        typer.Option("-k", metavar="K", help="The number of clusters (tissues: 3). A sweep takes 2-12 or 4,8,16."),
    ] = None,
    method: Annotated[str, typer.Option(metavar="NAME", help=f"One of {', '.join(METHODS)}.")] = "kmeans",
    mask: Mask = None,
    mask_above: Annotated[
        float | None, typer.Option(help="Use only the voxels where --mask, such as an FA map, exceeds this.")
    ] = None,
    auto_mask: Annotated[
        bool | None,
        typer.Option(help="By default, voxels that an input does not cover and the air around a run are left out."),
    ] = None,
    position_weight: Annotated[
        float | None, typer.Option(help="Per mm: how much nearness counts. Parcels choose their own; elsewhere 0.")
    ] = None,
    components: Annotated[
        int | None, typer.Option(help="Principal components of each cluster, for compress or the subspace metric.")
    ] = None,
    restarts: Annotated[int | None, typer.Option(help="Starts, of which the best is kept. By default 1.")] = None,
    max_iter: Annotated[int | None, typer.Option(help="The most iterations of a start. By default 300.")] = None,
    tol: Annotated[
        float | None, typer.Option(help="Stop once the centres move less. By default 0.0001 or less; tissues: 0.001.")
    ] = None,
    metric: Annotated[
        str | None, _for("kmeans and sweep", "euclidean, correlation, axial or subspace. By default euclidean.", "NAME")
    ] = None,
    init: Annotated[str | None, _for("kmeans", "How the centres start. By default k-means++.", "k-means++|lbg")] = None,
    assignment: Annotated[
        str | None, _for("kmeans", "brute-force or kd-tree; the labels are the same. By default the faster.", "NAME")
    ] = None,
    centres: Annotated[
        Path | None, _for("kmeans", "Fit nothing: label IN with the clusters saved in this folder.", "DIR")
    ] = None,
    smoothness: Annotated[
        float | None, _for("tissues", "The strength of the spatial prior, or 0 for none. By default 0.7.")
    ] = None,
    connected: Annotated[bool, _for("parcels", "Make each parcel one piece.", None, "--connected")] = False,
    detrend: Annotated[
        bool | None,
        _for(
            "parcels", "Ignore cubic trends. By default for fMRI that still has them.", None, "--detrend/--no-detrend"
        ),
    ] = None,
    split: Annotated[
        str | None, _for("sweep", "What is halved to measure stability. By default voxels.", "voxels|frames")
    ] = None,
    samples: Annotated[int | None, _for("sweep", "Voxels for the silhouette. By default 2000.")] = None,
    seed: Seed = None,
    device: Device = "auto",
) -> None:
    """Cluster voxels: tissues, parcels, fibre directions or k-means.

    Writes labels (1 to k, and 0 outside) and a table of the clusters. The methods are:

    \b
    kmeans      plain k-means, on features that are not rescaled
    tissues     soft classes with a spatial prior, from a T1 or several maps
    parcels     regions whose time courses correlate, and the mean of each
    directions  groups of fibre directions, from a fit's direction map
    compress    the data rebuilt from cluster means and principal components
    sweep       the error, silhouette and stability for several k
    """
    from napari_medgpu.cluster import presets

    check_choice("--method", method, METHODS)
    options: dict[str, Any] = {"k": k if k is None else cluster_counts(k, method), "connected": connected or None}
    options |= {"metric": metric, "components": components, "position_weight": position_weight, "init": init}
    options |= {"assignment": assignment, "smoothness": smoothness, "split": split, "samples": samples}
    options |= {"restarts": restarts, "max_iter": max_iter, "tol": tol, "seed": seed, "fitted": centres}
    options |= {"auto_mask": auto_mask, "detrend": detrend}
    engine = mg.cluster.kmeans if centres is None else mg.cluster.predict
    operator: Any = engine if method == "kmeans" else getattr(presets, method)
    taken = inspect.signature(operator).parameters
    for name in (name for name, value in options.items() if value is not None and name not in taken):
        flag = {"k": "-k", "fitted": "--centres"}.get(name, f"--{name.replace('_', '-')}")
        other = "--centres" if "fitted" in taken else f"--method {method}"
        raise MedGPUError(f"{flag} does not go with {other}. Leave one of them out.")
    if k is None and "k" in taken and taken["k"].default is inspect.Parameter.empty:
        raise MedGPUError("The number of clusters is missing. Give it with -k.")
    if mask_above is not None and mask is None:
        raise MedGPUError("--mask-above needs an image to compare with. Add --mask.")
    check_destination(output, [], is_folder=True)
    if centres is not None and centres.exists() and output.exists() and centres.samefile(output):
        raise MedGPUError(f"{centres} is an input, and would be overwritten. Choose another name for the output.")
    into = output, [*images, mask]
    scans = [read(path) for path in images]
    result = run(operator, scans, mask=_above(read(mask), mask_above), **options, device=device, into=into)
    save_folder(result, *into)
    if "sweep" in result.tables:
        print(result.tables["sweep"].to_string(index=False, float_format="{:.4g}".format))


def cluster_counts(text: str, method: str) -> int | list[int]:
    """What -k says: one number or, for a sweep, ranges and lists."""
    if re.fullmatch(r"\s*[-+]?\d{1,12}\s*", text):
        return int(text)
    ranges = [re.fullmatch(r"\s*(\d{1,5})\s*(?:-\s*(\d{1,5})\s*)?", piece) for piece in text.split(",")]
    ends = [(int(match[1]), int(match[2] or match[1])) for match in ranges if match]
    if method != "sweep":
        raise MedGPUError(f"-k must be one whole number, not {text!r}. To try several, add --method sweep.")
    if len(ends) < len(ranges) or any(last < first for first, last in ends):
        raise MedGPUError(f"-k must be a number, a rising range such as 2-12, or a list such as 4,8,16, not {text!r}.")
    return sorted({number for first, last in ends for number in range(first, last + 1)})


def _above(mask: "Volume | None", level: float | None) -> "Volume | None":
    if mask is None or level is None:
        return mask
    return mask.map_of(mask.data > level, f"{mask.name} above {level:g}")
