"""`medgpu group`."""

import os
import re
from pathlib import Path
from typing import Annotated

import typer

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

_MODEL, _INFERENCE = "Model", "Inference"


def group(
    maps: Annotated[list[Path], typer.Argument(metavar="MAPS...", help="One 4D file, or a 3D file for each subject.")],
    output: Folder,
    mask: Mask = None,
    design: Annotated[
        Path | None,
        typer.Option(
            help="A participants table, FSL's .mat or a CSV matrix. By default the mean.", rich_help_panel=_MODEL
        ),
    ] = None,
    formula: Annotated[
        str | None, typer.Option(help="The table's columns to fit, such as 'group + age'.", rich_help_panel=_MODEL)
    ] = None,
    contrast: Annotated[
        list[str] | None,
        typer.Option(
            help="'patients - controls', '1 -1 0' or a file; NAME= before it names its folder. May be repeated.",
            rich_help_panel=_MODEL,
        ),
    ] = None,
    f_tests: Annotated[
        Path | None, typer.Option(help="FSL's .fts: which t contrasts to test together.", rich_help_panel=_MODEL)
    ] = None,
    blocks: Annotated[
        str | None,
        typer.Option(
            metavar="COLUMN|FILE", help="Shuffle only within these, such as subjects.", rich_help_panel=_MODEL
        ),
    ] = None,
    whole_blocks: Annotated[
        bool, typer.Option("--whole-blocks", help="Shuffle the blocks as units instead.", rich_help_panel=_MODEL)
    ] = False,
    shuffle: Annotated[
        str | None,
        typer.Option(metavar="auto|permute|flip", help="auto: as each contrast needs.", rich_help_panel=_MODEL),
    ] = None,
    n_permutations: Annotated[
        int | None,
        typer.Option(
            "--n-permutations", "-n", help="The number of shuffles. By default 5000.", rich_help_panel=_INFERENCE
        ),
    ] = None,
    two_sided: Annotated[
        bool, typer.Option("--two-sided", help="Test for effects above or below zero.", rich_help_panel=_INFERENCE)
    ] = False,
    tfce: Annotated[
        bool, typer.Option("--tfce", help="Add threshold-free cluster enhancement.", rich_help_panel=_INFERENCE)
    ] = False,
    clusters: Annotated[
        bool, typer.Option("--clusters", help="Add cluster extent and mass.", rich_help_panel=_INFERENCE)
    ] = False,
    cluster_threshold: Annotated[
        float | None,
        typer.Option(help="The t or F that forms clusters. By default that of p = 0.001.", rich_help_panel=_INFERENCE),
    ] = None,
    connectivity: Annotated[
        int | None,
        typer.Option(
            metavar="6|18|26",
            help="Neighbours: 26 for clusters and 6 for TFCE unless given.",
            rich_help_panel=_INFERENCE,
        ),
    ] = None,
    variance_fwhm: Annotated[
        float | None,
        typer.Option(metavar="MM", help="Smooth the variance of t, for small groups.", rich_help_panel=_INFERENCE),
    ] = None,
    tfce_convention: Annotated[
        str | None,
        typer.Option(metavar="exact|palm|randomise", help="Whose TFCE values to give.", rich_help_panel=_INFERENCE),
    ] = None,
    seed: Seed = None,
    device: Device = "auto",
    workers: Workers = None,
    scheduler: Scheduler = None,
) -> None:
    """Test contrasts of a linear model over subjects, by permutation, with family-wise error control.

    With no design, tests whether the mean is above zero. Writes t or F, effect, p_fwe (p itself, not 1 - p) and the
    null distribution, in a folder for each contrast if there are several. Sign flips assume symmetric errors, and
    permutations equal variances.

    Nichols and Holmes 2002, doi 10.1002/hbm.1058; Winkler et al. 2014, doi 10.1016/j.neuroimage.2014.01.060.
    """
    check_destination(output, [], is_folder=True)
    if cluster_threshold is not None and not clusters:
        raise MedGPUError("--cluster-threshold is for cluster inference. Add --clusters, or leave it out.")
    if tfce_convention is not None and not tfce:
        raise MedGPUError("--tfce-convention is for TFCE. Add --tfce, or leave it out.")
    contrasts = [split_name(text) for text in contrast or ()]
    result = run(
        mg.fmri.group_test,
        [read(path) for path in maps],
        design,
        [{name: text} if name else text for name, text in contrasts] or None,
        formula=formula,
        f_tests=f_tests,
        blocks=blocks,
        whole_blocks=whole_blocks,
        mask=read(mask),
        inference=("voxel", *(("extent", "mass") if clusters else ()), *(("tfce",) if tfce else ())),
        n_permutations=n_permutations,
        two_sided=two_sided,
        shuffle=shuffle,
        cluster_threshold=cluster_threshold,
        connectivity=connectivity,
        variance_fwhm=variance_fwhm,
        tfce_convention=tfce_convention,
        seed=seed,
        device=device,
        workers=workers,
        scheduler=scheduler,
    )
    files = map(Path, filter(os.path.isfile, [blocks or "", *(text for _, text in contrasts)]))
    save_folder(result, output, [*maps, mask, design, f_tests, *files])


def split_name(text: str) -> tuple[str, str]:
    named = re.fullmatch(r"(\w[\w -]*)=(.+)", text)
    return (named[1], named[2]) if named and not os.path.isfile(text) else ("", text)  # noqa: PTH113 - never raises
