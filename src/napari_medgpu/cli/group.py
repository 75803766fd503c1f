"""`medgpu group`."""

import os
import re
from pathlib import Path
from typing import Annotated

import typer

import napari_medgpu as mg
from napari_medgpu.cli.inference import (
    Clusters,
    ClusterThreshold,
    Connectivity,
    Shuffles,
    Tfce,
    TwoSided,
    inference,
    kinds_of_inference,
    model,
)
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


def group(
    maps: Annotated[
        list[Path], typer.Argument(metavar="MAPS...", help="One 4D file, or a 3D file for each subject or run.")
    ],
    output: Folder,
    mask: Mask = None,
    design: Annotated[
        Path | None, model("A participants table, FSL's .mat or a CSV matrix. By default the mean is tested.")
    ] = None,
    formula: Annotated[str | None, model("The table's columns to fit, such as 'group + age'.", "TERMS")] = None,
    contrast: Annotated[
        list[str] | None,
        model("'patients - controls', '1 -1 0' or a file; NAME= before it names its folder. May be repeated.", "EXPR"),
    ] = None,
    f_tests: Annotated[Path | None, model("FSL's .fts: which t contrasts to test together.")] = None,
    blocks: Annotated[str | None, model("Shuffle only within these, such as subjects.", "COLUMN|FILE")] = None,
    whole_blocks: Annotated[bool, model("Shuffle the blocks as units instead.", None, "--whole-blocks")] = False,
    subjects: Annotated[
        str | None,
        model("Whose each map is. By default from the table's IDs or the maps' names.", "independent|COLUMN|FILE"),
    ] = None,
    variance_groups: Annotated[
        str | None,
        model("Maps that may differ in variance. By default the groups that are compared.", "pooled|COLUMN|FILE"),
    ] = None,
    uncovered: Annotated[
        str | None, model("Voxels where some map has no data. By default they are omitted.", "omit|keep")
    ] = None,
    registered: Annotated[
        bool, model("The maps lie in one space, whatever their names and outlines say.", None, "--registered")
    ] = False,
    shuffle: Annotated[
        str | None,
        model("Permute the maps, or flip their signs. By default as each contrast needs.", "auto|permute|flip"),
    ] = None,
    n_permutations: Shuffles = None,
    two_sided: TwoSided = False,
    tfce: Tfce = False,
    clusters: Clusters = False,
    cluster_threshold: ClusterThreshold = None,
    connectivity: Connectivity = None,
    variance_fwhm: Annotated[float | None, inference("Smooth the variance of t, for small groups.", "MM")] = None,
    tfce_convention: Annotated[
        str | None, inference("Whose TFCE values to give. By default exact.", "exact|palm|randomise")
    ] = None,
    seed: Seed = None,
    device: Device = "auto",
    workers: Workers = None,
    scheduler: Scheduler = None,
) -> None:
    """Test a linear model over subjects, by permutation.

    With no design, tests whether the mean is above zero. Writes t or F, effect, p_fwe (the family-wise p itself,
    not 1 - p) and the null distribution, in a folder for each contrast if there are several. Groups may differ
    in variance, and a subject's several maps count as one person's. The maps must be registered to one template.

    Nichols and Holmes 2002, doi 10.1002/hbm.1058; Winkler et al. 2014, doi 10.1016/j.neuroimage.2014.01.060.
    """
    check_destination(output, [], is_folder=True)
    kinds = kinds_of_inference(clusters, tfce, cluster_threshold)
    if tfce_convention is not None and not tfce:
        raise MedGPUError("--tfce-convention needs --tfce. Add that, or leave it out.")
    contrasts = [split_name(text) for text in contrast or ()]
    named = [blocks or "", subjects or "", variance_groups or "", *(text for _, text in contrasts)]
    into = output, [*maps, mask, design, f_tests, *map(Path, filter(os.path.isfile, named))]
    result = run(
        mg.fmri.group_test,
        [read(path) for path in maps],
        design,
        [{name: text} if name else text for name, text in contrasts] or None,
        formula=formula,
        f_tests=f_tests,
        blocks=blocks,
        whole_blocks=whole_blocks,
        subjects=subjects,
        variance_groups=variance_groups,
        mask=read(mask),
        uncovered=uncovered,
        registered=registered,
        inference=kinds,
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
        into=into,
    )
    save_folder(result, *into)


def split_name(text: str) -> tuple[str, str]:
    named = re.fullmatch(r"(\w[\w -]*)=(.+)", text)
    return (named[1], named[2]) if named and not os.path.isfile(text) else ("", text)  # noqa: PTH113 - never raises
