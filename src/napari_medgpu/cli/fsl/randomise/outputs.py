"""The files that randomise writes, each under the ending of its name."""

from collections.abc import Iterator, Mapping

import numpy as np

from napari_medgpu.cli.fsl.randomise.flags import Flags
from napari_medgpu.cli.fsl.randomise.plan import kinds_of
from napari_medgpu.core.result import Result
from napari_medgpu.core.volume import Volume
from napari_medgpu.io.metadata.recognition import ONE_MINUS_P
from napari_medgpu.stats.analysis import Analysis, Design
from napari_medgpu.stats.estimates import least_squares
from napari_medgpu.stats.glm import model_for
from napari_medgpu.stats.permutation.shuffles import Shuffles


def endings(flags: Flags, analyses: Mapping[str, Analysis], suffix: str) -> list[str]:
    """Of all the files that a run will write, with `suffix` for the images."""
    maps = []
    text = []
    for label, analysis in analyses.items():
        maps += [label, *_inference_endings(flags, label, analysis)]
        if flags.glm_output and not analysis.contrast.is_f:
            maps += [f"glm_{name}_{label}" for name in ("pe", "sigmasqr", "cope", "varcope")]
        if flags.null_text:
            text += [f"{theirs}_corrp_{label}.txt" for theirs in kinds_of(flags, analysis)]
        if flags.shuffles_text:
            text.append(f"perm_{label}.txt")
    return [ending + suffix for ending in maps] + text


def _inference_endings(flags: Flags, label: str, analysis: Analysis) -> dict[str, str]:
    """Each with the name of the result's map that it is made from."""
    sources = {}
    for theirs, ours in kinds_of(flags, analysis).items():
        start = "" if ours == "voxel" else f"{ours}_"
        sources[f"{theirs}_corrp_{label}"] = f"{start}p_fwe"
        if flags.uncorrected and ours in ("voxel", "tfce"):
            sources[f"{theirs}_p_{label}"] = f"{start}p_uncorrected"
        if flags.raw and ours != "voxel":
            sources[f"{theirs}_{label}"] = ours
    return sources


def inference_maps(flags: Flags, label: str, analysis: Analysis, result: Result, prefix: str) -> dict[str, Volume]:
    shuffles = len(result.tables[f"{prefix}null"])

    def one_minus(name: str) -> Volume:
        # By way of the count, so that 250 of 5,000 gives exactly the 0.95 that scripts threshold at.
        p = result[prefix + name]
        values = (1 - np.rint(p.data.astype(np.float64) * shuffles) / shuffles).astype(np.float32)
        return p.with_data(values).knowing(meaning=ONE_MINUS_P, covered=p.covered)

    maps = {label: result[prefix + ("F" if analysis.contrast.is_f else "t")]}
    for ending, name in _inference_endings(flags, label, analysis).items():
        maps[ending] = one_minus(name) if result.maps[prefix + name].kind == "p" else result[prefix + name]
    return maps


def glm_maps(
    flags: Flags, volume: Volume, mask: np.ndarray | None, design: Design, analyses: Mapping[str, Analysis]
) -> dict[str, Volume]:
    """--glm_output for each t contrast. As in randomise, the variances are those before any smoothing."""
    contrasts = {label: item.contrast for label, item in analyses.items() if not item.contrast.is_f}
    if not (flags.glm_output and contrasts):
        return {}
    values = volume.gather(mask, np.result_type(volume.data.dtype, np.float32))
    kept = np.isfinite(values).all(axis=0)
    if mask is None and not flags.keep_constant:
        kept &= (values != values[0]).any(axis=0)
    inside = volume.scatter(kept, mask, "kept").data
    fit = least_squares(design.matrix, model_for(design, design.contrasts[0]).df, values[:, kept])

    def placed(rows: np.ndarray) -> Volume:
        return volume.scatter(rows.astype(np.float32), inside, "glm")

    coefficients = fit.coefficients[:-1] if flags.demean else fit.coefficients
    pe = placed(coefficients[0] if len(coefficients) == 1 else coefficients)
    sigmasqr = placed(fit.residual_variance)
    maps = {}
    for label, contrast in contrasts.items():
        maps[f"glm_pe_{label}"] = pe
        maps[f"glm_sigmasqr_{label}"] = sigmasqr
        maps[f"glm_cope_{label}"] = placed(fit.effect(contrast.weights[0]))
        maps[f"glm_varcope_{label}"] = placed(fit.effect_variance(contrast.weights[0]))
    return maps


def texts(
    flags: Flags, label: str, analysis: Analysis, shuffles: Shuffles, result: Result, prefix: str
) -> dict[str, Iterator[str]]:
    """-N and -P, as lines. A shuffle is its signs, or the design's rows in their new order, counted from 1."""
    files: dict[str, Iterator[str]] = {}
    if flags.null_text:
        for theirs, ours in kinds_of(flags, analysis).items():
            files[f"{theirs}_corrp_{label}.txt"] = (f"{value:.9g}\n" for value in result.tables[f"{prefix}null"][ours])
    if flags.shuffles_text:
        blocks = (signs if shuffles.flips else order + 1 for _, order, signs in shuffles)
        files[f"perm_{label}.txt"] = (" ".join(map(str, row)) + "\n" for block in blocks for row in block.tolist())
    return files
