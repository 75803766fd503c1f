"""What randomise's flags ask for: the design, and an analysis of each contrast."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Literal

import numpy as np

from napari_medgpu.cli.fsl.randomise.flags import Flags
from napari_medgpu.errors import MedGPUError, check_amount, check_count
from napari_medgpu.filters.gaussian import FWHM_PER_SIGMA
from napari_medgpu.io.tables.fsl_design import read_matrix
from napari_medgpu.stats.analysis import Analysis, Contrast, Design, Tfce
from napari_medgpu.stats.designs.design import NO_MEAN, build_design
from napari_medgpu.stats.options import MOST_PERMUTATIONS
from napari_medgpu.stats.permutation.shuffles import shuffles_for

_SKELETON = Tfce("randomise", connectivity=26, height_power=2.0, extent_power=1.0)


def check_flags(flags: Flags) -> list[str]:
    """Refuse flags that cannot be followed, and return a warning for each that has no effect."""
    if not flags.one_sample and not (flags.design and flags.contrasts):
        raise MedGPUError("Give a design with -d and its contrasts with -t, or -1 to test the mean.")
    if flags.demean and not flags.design:
        raise MedGPUError("-D removes the mean, which is what -1 tests. Leave -D out.")
    if flags.f_only and not flags.f_tests:
        raise MedGPUError("--fonly leaves nothing to do. Give F tests with -f.")
    if flags.whole_blocks and not flags.blocks:
        raise MedGPUError("--permuteBlocks needs blocks. Give them with -e.")
    check_count("-n", flags.n_permutations, least=0, most=MOST_PERMUTATIONS)
    check_count("--seed", flags.seed, least=0)
    check_amount("-v", flags.variance_sigma)
    for_t = {"-c": flags.t_extent, "-C": flags.t_mass}
    for_f = {"-F": flags.f_extent, "-S": flags.f_mass}
    shape = {"--tfce_H": flags.tfce_height, "--tfce_E": flags.tfce_extent, "--tfce_C": flags.tfce_connectivity}
    step = {"--tfce_D": flags.tfce_step}
    for name, value in (for_t | for_f | shape | step).items():
        if value is not None:
            check_amount(name, value, zero=name in shape)
    if flags.tfce_connectivity not in (None, 6, 18, 26):
        raise MedGPUError(f"--tfce_C must be 6, 18 or 26, not {flags.tfce_connectivity:g}.")
    enhances = flags.tfce or flags.tfce_2d
    idle: list[tuple[Mapping[str, object], bool, str]] = [
        (
            for_t | {"-v": flags.variance_sigma or None, "--glm_output": flags.glm_output or None},
            flags.f_only,
            "with --fonly",
        ),
        (for_f, not flags.f_tests, "without -f"),
        (shape | step, not enhances, "without -T"),
        (shape, flags.tfce_2d, "with --T2, which sets it"),
        ({"--uncorrp": flags.uncorrected or None}, not (flags.voxelwise or enhances), "without -x or -T"),
    ]
    return [
        f"{name} has no effect {reason}."
        for given, applies, reason in idle
        for name, value in given.items()
        if applies and value is not None
    ]


def design_for(flags: Flags, maps: int) -> Design:
    """With -D, the last column is the mean that was added."""
    files = (flags.design, flags.contrasts, flags.f_tests, flags.blocks)
    matrix, contrasts, f_tests, blocks = (Path(name) if name else None for name in files)
    if blocks and read_matrix(blocks).values.min() < 1:
        raise MedGPUError(f"{blocks} has a block below 1, which randomise would not shuffle. Number blocks from 1.")
    design = build_design([""] * maps, matrix, contrasts, f_tests=f_tests, blocks=blocks)
    warnings = [text for text in design.warnings if text != NO_MEAN]
    if not flags.demean:
        if NO_MEAN in design.warnings:
            warnings.append("The design cannot fit the maps' mean. Unless that is known to be zero, add -D.")
        return replace(design, warnings=tuple(warnings))
    means = design.matrix.mean(axis=0)
    constant = np.ptp(design.matrix, axis=0) == 0
    if (np.abs(means) > 1e-4 * np.abs(design.matrix).max(axis=0)).any():
        warnings.append("-D has removed the means of the design's columns too, as some were not zero.")
    for contrast in design.contrasts:
        if contrast.weights[:, constant].any():
            raise MedGPUError(f"-D removes the mean, which the contrast {contrast.name!r} tests. Leave -D out.")
    return Design(
        np.column_stack([np.where(constant, 0, design.matrix - means), np.ones(maps)]),
        (*design.columns, "mean (-D)"),
        tuple(replace(item, weights=np.pad(item.weights, ((0, 0), (0, 1)))) for item in design.contrasts),
        design.blocks,
        tuple(warnings),
    )


def analyses_for(flags: Flags, design: Design, warnings: list[str]) -> dict[str, Analysis]:
    """Each contrast's analysis, under the name that ends its files: tstat1, fstat1."""
    analyses = {}
    for is_f in (True,) if flags.f_only else (False, True):
        for number, contrast in enumerate((item for item in design.contrasts if item.is_f == is_f), 1):
            label = f"{'f' if is_f else 't'}stat{number}"
            analysis = Analysis(
                contrast,
                flags.n_permutations or MOST_PERMUTATIONS,
                flags.seed,
                shuffle=_shuffle(flags, design, contrast, label, warnings),
                whole_blocks=flags.whole_blocks,
                variance_fwhm=0.0 if is_f else flags.variance_sigma * FWHM_PER_SIGMA,
                extent_threshold=flags.f_extent if is_f else flags.t_extent,
                mass_threshold=flags.f_mass if is_f else flags.t_mass,
                tfce=_tfce(flags),
            )
            analyses[label] = analysis if flags.count_only else _to_run(flags, design, analysis, label, warnings)
    return analyses


def _to_run(flags: Flags, design: Design, analysis: Analysis, label: str, warnings: list[str]) -> Analysis:
    if not kinds_of(flags, analysis):
        options = "-F or -S" if analysis.contrast.is_f else "-c or -C"
        warnings.append(f"Only the statistic is written for {label}. For p values, add -x, -T, {options}.")
        return replace(analysis, n_permutations=1)
    if flags.n_permutations == 0 and not shuffles_for(design, analysis).exhaustive:
        raise MedGPUError(f"-n 0 asks for every shuffle, but {label} has over {MOST_PERMUTATIONS:,}. Give -n a number.")
    return analysis


def kinds_of(flags: Flags, analysis: Analysis) -> dict[str, str]:
    """The kinds of inference that are asked for: randomise's name for each, and ours."""
    asked = {
        ("vox", "voxel"): flags.voxelwise,
        ("clustere", "extent"): analysis.extent_threshold is not None,
        ("clusterm", "mass"): analysis.mass_threshold is not None,
        ("tfce", "tfce"): analysis.tfce is not None,
    }
    return dict(names for names, wanted in asked.items() if wanted)


def _shuffle(
    flags: Flags, design: Design, contrast: Contrast, label: str, warnings: list[str]
) -> Literal["permute", "flip"]:
    """randomise flips with -1, or for a t contrast of one constant column with no blocks. Otherwise it permutes."""
    if flags.one_sample:
        return "flip"
    tested = design.matrix @ contrast.weights.T
    if np.ptp(tested, axis=0).max() > 1e-9 * np.abs(tested).max():
        return "permute"
    if contrast.is_f or np.count_nonzero(contrast.weights) > 1 or (design.blocks is not None and design.blocks.any()):
        warnings.append(f"Signs are flipped for {label}, which tests the mean. randomise would permute, to no effect.")
    return "flip"


def _tfce(flags: Flags) -> Tfce | None:
    if not (flags.tfce or flags.tfce_2d):
        return None
    usual = Tfce("randomise")
    tfce = Tfce(
        "randomise",
        int(flags.tfce_connectivity or usual.connectivity),
        usual.height_power if flags.tfce_height is None else flags.tfce_height,
        usual.extent_power if flags.tfce_extent is None else flags.tfce_extent,
    )
    return replace(_SKELETON if flags.tfce_2d else tfce, step=flags.tfce_step, uncorrected=flags.uncorrected)
