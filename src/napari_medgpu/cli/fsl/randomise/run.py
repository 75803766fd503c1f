"""One run of `medgpu randomise`, from its flags to its files."""

from collections.abc import Iterator
from decimal import Decimal
from pathlib import Path
from typing import Any

from napari_medgpu.cli.fsl.names import find_image, output_suffix
from napari_medgpu.cli.fsl.randomise import outputs
from napari_medgpu.cli.fsl.randomise.earlier_run import marked, stale_files
from napari_medgpu.cli.fsl.randomise.flags import Flags
from napari_medgpu.cli.fsl.randomise.plan import analyses_for, check_flags, design_for, kinds_of
from napari_medgpu.cli.running import protect, read, run, warn
from napari_medgpu.core.volume import Volume
from napari_medgpu.io.atomic import check_writable, writing
from napari_medgpu.io.images import write_volume
from napari_medgpu.stats.group.result import analyse
from napari_medgpu.stats.group.voxels import Voxels
from napari_medgpu.stats.permutation.shuffles import Shuffles, shuffles_for
from napari_medgpu.stats.reporting.findings import prefixes


def run_randomise(flags: Flags) -> None:
    warnings = check_flags(flags)
    suffix = output_suffix()
    image = find_image(flags.image)
    mask_image = find_image(flags.mask) if flags.mask else None
    volume = read(image)
    mask_volume = read(mask_image)
    volume.require_frames(2, "a group test", "Merge the subjects' maps into one image.")
    mask = volume.mask_from(mask_volume)
    if mask_volume is not None and ((mask_volume.data != 0) & (mask_volume.data <= 0.5)).any():
        warnings.append(f"{mask_image} is not binary: every voxel that is not 0 is tested.")
    design = design_for(flags, volume.n_frames)
    analyses = analyses_for(flags, design, warnings)
    plans = {label: shuffles_for(design, analysis) for label, analysis in analyses.items()}
    endings = outputs.endings(flags, analyses, suffix)
    tables = [Path(name) for name in (flags.design, flags.contrasts, flags.f_tests, flags.blocks) if name]
    inputs = [image, mask_image, *tables]
    if not flags.count_only:
        check_writable(Path(f"{flags.root}_{endings[0]}"), is_folder=False)
        _checked_stale_files(flags.root, endings, inputs)
    warn([*design.warnings, *warnings])
    if flags.count_only or not flags.quiet:
        for label, shuffles in plans.items():
            print(_count(label, shuffles))
    if flags.count_only:
        return

    listed = list(analyses.values())
    where: dict[str, Any] = {"device": flags.device, "workers": flags.workers, "scheduler": flags.scheduler}
    result = run(analyse, volume, Voxels.of(volume, mask), design, listed, **where, quiet=flags.quiet)
    maps: dict[str, Volume] = outputs.glm_maps(flags, volume, mask, design, analyses)
    texts: dict[str, Iterator[str]] = {}
    lines = []
    for (label, analysis), prefix in zip(analyses.items(), prefixes(listed), strict=True):
        maps |= outputs.inference_maps(flags, label, analysis, result, prefix)
        texts |= outputs.texts(flags, label, analysis, plans[label], result, prefix)
        for theirs, ours in kinds_of(flags, analysis).items():
            critical = result.summary[f"{prefix}critical_{ours}"]
            lines.append(f"Critical Value for: {flags.root}_{theirs}_corrp_{label} is: {critical:.6g}")
    _write(flags.root, {name + suffix: marked(item, name) for name, item in maps.items()}, texts, inputs)

    # A contrast with no inference has one shuffle on purpose.
    unshuffled = tuple(f"For {item.contrast.name}," for item in listed if not kinds_of(flags, item))
    warn(text for text in result.warnings if text not in design.warnings and not text.startswith(unshuffled))
    if not flags.quiet:
        print(*lines, f"{result.seconds:.2f} s on {result.device}; wrote {flags.root}_*", sep="\n")


def _count(label: str, shuffles: Shuffles) -> str:
    """In randomise's words, which scripts read."""
    kind = "sign-flips" if shuffles.flips else "permutations"
    count = shuffles.possible if shuffles.possible < 10**6 else format(Decimal(shuffles.possible), ".5e")
    return f"{count} {kind} required for exhaustive test of {label.replace('stat', '-test ')}"


def _checked_stale_files(root: str, endings: list[str], inputs: list[Path | None]) -> list[Path]:
    """What an earlier run left and this one must delete. Refuses to replace or delete an input."""
    protect(inputs, [Path(f"{root}_{ending}") for ending in endings])
    stale = stale_files(root, endings)
    protect(inputs, stale)
    return stale


def _write(root: str, maps: dict[str, Volume], texts: dict[str, Iterator[str]], inputs: list[Path | None]) -> None:
    paths = {ending: Path(f"{root}_{ending}") for ending in (*maps, *texts)}
    stale = _checked_stale_files(root, list(paths), inputs)
    with writing(Path(f"{root}_*"), stale=stale) as stage:
        for ending, volume in maps.items():
            write_volume(volume, paths[ending], stage)
        for ending, lines in texts.items():
            with stage(paths[ending]).open("w", encoding="ascii", newline="\n") as file:
                file.writelines(lines)
    if stale:
        warn([f"Files of an earlier run with this root were deleted: {', '.join(path.name for path in stale)}."])
