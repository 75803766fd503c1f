"""`medgpu subject`."""

import os
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import napari_medgpu as mg
from napari_medgpu.cli.group import split_name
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
    RepetitionTime,
    Scheduler,
    Seed,
    Workers,
    read,
    run,
    save_folder,
)
from napari_medgpu.errors import MedGPUError

if TYPE_CHECKING:
    from napari_medgpu.result import Result
    from napari_medgpu.volume import Volume


def subject(
    bold: Annotated[list[Path], typer.Argument(metavar="BOLD...", help="Runs, corrected for motion.")],
    output: Folder,
    events: Annotated[
        list[str] | None,
        model("A BIDS table, NAME=FILE in FSL's 3 columns, or blocks: 'rest 20, task 20'. May be repeated.", "FILE"),
    ] = None,
    contrast: Annotated[
        list[str] | None,
        model("'faces - houses', or 'faces; houses' for F; NAME= before it names its folder. May be repeated.", "EXPR"),
    ] = None,
    mask: Annotated[
        str | None,
        typer.Option(
            metavar="FILE|auto|all", help="Test where this image is not 0, or all voxels. By default the brain."
        ),
    ] = None,
    tr: RepetitionTime = None,
    preprocess: Annotated[
        bool, typer.Option("--preprocess", help="Correct slice timing and motion first, and align the runs.")
    ] = False,
    fwhm: Annotated[
        float | None, model("The smoothing, with any earlier. By default 6; for a small head, two voxels.", "MM")
    ] = None,
    noise_model: Annotated[str | None, model("ar prewhitens the fit. By default ols.", "ols|ar")] = None,
    hrf: Annotated[str | None, model("The haemodynamic response. By default spm.", "spm|glover|none")] = None,
    derivative: Annotated[bool, model("Add each response's derivative.", None, "--derivative")] = False,
    drift: Annotated[
        str | None, model("The slow change that is removed. By default cubic.", "cubic|cosine|none")
    ] = None,
    high_pass: Annotated[float | None, model("The cosine drift's highest frequency. By default 0.01.", "HZ")] = None,
    confounds: Annotated[
        list[str] | None,
        model("A motion table or fMRIPrep's, for each run; or 'motion' for what --preprocess finds.", "FILE"),
    ] = None,
    confound_columns: Annotated[
        str | None, model("Such as 'trans_*,rot_*,csf'. By default the six of motion, or else all.", "NAMES")
    ] = None,
    design: Annotated[Path | None, model("A ready design matrix, in place of the events.", "FILE")] = None,
    scaling: Annotated[
        str | None, model("none keeps each run's gain, and the data's units. By default percent.", "percent|none")
    ] = None,
    null_model: Annotated[
        str | None, model("ar4 fixes the noise model's order. By default it follows the TR.", "adaptive|ar4")
    ] = None,
    as_is: Annotated[
        bool, model("Take no account of earlier smoothing, filtering or cleaning, or of outliers.", None, "--as-is")
    ] = False,
    statistic: Annotated[str | None, inference("rcca is restricted CCA. By default t.", "t|rcca")] = None,
    basis: Annotated[str | None, inference("The filters of restricted CCA. By default 2d.", "2d|3d")] = None,
    n_permutations: Shuffles = None,
    two_sided: TwoSided = False,
    tfce: Tfce = False,
    clusters: Clusters = False,
    cluster_threshold: ClusterThreshold = None,
    connectivity: Connectivity = None,
    seed: Seed = None,
    device: Device = "auto",
    workers: Workers = None,
    scheduler: Scheduler = None,
) -> None:
    """Find task activity in one subject's fMRI, by permutation.

    The test allows for the noise's autocorrelation. Writes t (or F, or correlation), p_fwe (the family-wise p itself,
    not 1 - p) and the null distribution, in a folder for each contrast if there are several. The linear model adds the
    effect in percent, its variance, and z and parametric p maps from a prewhitened fit.

    Eklund et al. 2011, doi 10.1155/2011/627947; Friman et al. 2003, doi 10.1016/S1053-8119(03)00077-6.
    """
    import numpy as np

    from napari_medgpu.io.result_folder import check_result_folder

    kinds = kinds_of_inference(clusters, tfce, cluster_threshold)
    for flag, given, needed, present in [
        ("--basis", basis is not None, "--statistic rcca", statistic == "rcca"),
        ("--high-pass", high_pass is not None, "--drift cosine", drift == "cosine"),
        ("--confounds motion", confounds == ["motion"], "--preprocess", preprocess),
    ]:
        if given and not present:
            raise MedGPUError(f"{flag} needs {needed}. Add that, or leave it out.")
    if not events and design is None:
        raise MedGPUError("The task's timing is missing. Give --events, or a ready matrix as --design.")
    sources, contrasts = [split_name(text) for text in events or ()], [split_name(text) for text in contrast or ()]
    timing = _by_run(sources, len(bold)) if sources else None
    named = [mask or "", *(confounds or ()), *(text for _, text in sources + contrasts)]
    inputs = [*bold, design, *map(Path, filter(os.path.isfile, named))]
    motion_tables = [f"motion_run{n + 1}" if len(bold) > 1 else "motion" for n in range(len(bold)) if preprocess]
    check_result_folder(output, ["mask"], ["design", *motion_tables], inputs)  # the test names the rest
    runs = [read(path) for path in bold]
    inside = mask if mask in (None, "auto", "all") else read(Path(str(mask)))
    corrected: list[Result] = []
    if preprocess:
        corrected = _corrected(runs, None if isinstance(inside, str) else inside, tr, device)
        runs = [replace(item["bold"], name=raw.name) for item, raw in zip(corrected, runs, strict=True)]
        if mask != "all":
            masks = [item["mask"] for item in corrected]
            inside = masks[0].with_data(np.all([own.data_on_grid_of(masks[0]) for own in masks], axis=0))
    motion = [item.tables["motion"] for item in corrected]
    result = run(
        mg.fmri.subject_test,
        runs,
        timing,
        [{name: text} if name else text for name, text in contrasts] or None,
        tr=tr,
        mask=inside,
        fwhm=fwhm,
        statistic=statistic,
        n_permutations=n_permutations,
        inference=kinds,
        two_sided=two_sided,
        noise_model=noise_model,
        hrf=hrf,
        derivative=derivative,
        drift=drift,
        high_pass=high_pass,
        confounds=motion if confounds == ["motion"] else confounds or None,
        confound_columns=confound_columns or None,
        design=design,
        basis=basis,
        cluster_threshold=cluster_threshold,
        connectivity=connectivity,
        scaling=scaling,
        null_model=null_model,
        as_is=as_is,
        seed=seed,
        device=device,
        workers=workers,
        scheduler=scheduler,
        into=(output, inputs),
    )
    if motion:
        more = dict(zip(motion_tables, motion, strict=True))
        earlier = [text for item in corrected for text in item.warnings]
        result = replace(result, tables={**result.tables, **more}, warnings=(*earlier, *result.warnings))
    save_folder(result, output, inputs)


def _corrected(runs: list["Volume"], mask: Any, tr: float | None, device: str) -> list["Result"]:
    """Each run after slice timing, aligned with the middle of the first. Its mask is what stayed in view."""
    for later in runs[1:]:
        later.data_on_grid_of(runs[0])  # refused before the work is done
    options = {"tr": tr, "steps": ("slice-timing", "motion"), "mask": mask, "device": device}
    return [run(mg.fmri.preprocess, raw, reference=runs[0] if n else None, **options) for n, raw in enumerate(runs)]


def _by_run(sources: list[tuple[str, str]], runs: int) -> list[Any]:
    """Each run's events. Of several runs, tables and each named condition are given once for all, or once for each."""
    if runs == 1:
        return [{name: text} if name else text for name, text in sources]
    each: list[list[Any]] = [[] for _ in range(runs)]
    for name in dict.fromkeys(name for name, _ in sources):
        own = [{name: text} if name else text for other, text in sources if other == name]
        if len(own) not in (1, runs):
            raise MedGPUError(
                f"There are {runs} runs, but {len(own)} of --events{f' for {name}' * bool(name)}. "
                "Give one for all runs or one for each, and FSL's files as NAME=FILE."
            )
        for number, listed in enumerate(each):
            listed.append(own[number % len(own)])
    return each
