"""One run of `medgpu bedpostx`, from its input folder to its output folder."""

import json
import os
from pathlib import Path
from typing import Any

import numpy as np

from napari_medgpu.cli.fsl.bedpostx import outputs
from napari_medgpu.cli.fsl.bedpostx.flags import Flags
from napari_medgpu.cli.fsl.names import find_image, output_suffix
from napari_medgpu.cli.running import read, run, warn
from napari_medgpu.core.volume import Volume
from napari_medgpu.dmri import catalogue, fit
from napari_medgpu.dmri.models import sticks_model
from napari_medgpu.dmri.rows import is_fitted
from napari_medgpu.dmri.scan.orientation import check_orientation
from napari_medgpu.dmri.scan.protocol import protocol_of
from napari_medgpu.dmri.scan.table import table_of
from napari_medgpu.errors import MedGPUError, check_choice
from napari_medgpu.io.atomic import check_writable, writing
from napari_medgpu.io.images import write_volume

_HIGHEST_D = 0.005  # mm^2/s
_ZEPPELINS_HIGHEST_D_STD = 0.004  # mm^2/s
_ZEPPELINS_D_PRIOR = ("gamma", 3, 4000)
_OTHER_OUTPUTS = ("mean_*samples.*", "dyads[0-9]*", "nodif_brain_mask.*", "bvals", "bvecs", "settings.json")


def run_bedpostx(flags: Flags) -> None:
    folder = flags.folder
    suffix = output_suffix()
    check_choice("--gradient-check", flags.gradient_check, ("refuse", "correct", "skip"))
    priors = _priors(flags)
    destination = _destination(folder)
    files = [_table(folder, "bvals"), _table(folder, "bvecs")]
    scan_path, mask_path = (find_image(str(folder / name)) for name in ("data", "nodif_brain_mask"))
    scan = read(scan_path)
    gradients = table_of(scan, files)
    inside = scan.mask_from(read(mask_path))
    assert inside is not None
    constants = _deviations(folder, scan, inside) if flags.deviations else {}
    protocol_of(gradients, scan.name)
    verdict = check_orientation(scan, gradients, flags.gradient_check)

    # As one row of voxels without an affine, the samples take no room outside the mask and stay in the bvecs' frame.
    result = run(
        fit,
        Volume(scan.gather(inside)[:, None, None], name=scan.name, known=scan.known.of_new_quantity()),
        sticks_model.build(
            flags.sticks, flags.model > 1, floor=flags.floor, zeppelins=flags.model == 3, deviations=flags.deviations
        ),
        gradients=verdict.gradients,
        b_scaling=flags.b_scaling,
        match_gains=flags.match_gains,
        force=True,
        constants=constants,
        bounds=_bounds(flags),
        noise="rician" if flags.rician else "gaussian",
        sampler="mcmc",
        burn_in=flags.burn_in,
        length=flags.jumps,
        thin=flags.every,
        priors=priors,
        seed=flags.seed,
        keep="samples",
        device=flags.device,
        workers=flags.workers,
        scheduler=flags.scheduler,
    )
    assert result.gradients is not None
    warnings = [*filter(None, [verdict.warning]), *result.warnings]
    if flags.model > 1 and protocol_of(result.gradients, scan.name).is_single_shell:
        warnings.insert(0, f"{catalogue.GAMMA_WARNING} -model 1 suits such a scan.")
    fitted = scan.scatter(is_fitted(result["status"].data[0, 0]), inside, "fitted").data
    _destination(folder)  # another run may have ended meanwhile
    with writing(destination) as stage:
        for name, values in outputs.images(result, flags.sticks, rician=flags.rician):
            write_volume(
                scan.scatter(values, inside, name).knowing(covered=fitted), destination / f"{name}{suffix}", stage
            )
        mask = scan.scatter(np.ones(np.count_nonzero(inside), np.uint8), inside, "nodif_brain_mask")
        write_volume(mask, destination / f"nodif_brain_mask{suffix}", stage)
        np.savetxt(stage(destination / "bvals"), result.gradients.bvals[None], "%.10g")
        np.savetxt(stage(destination / "bvecs"), result.gradients.bvecs.T, "%.10g")
        made = {
            "version": result.version,
            "device": result.device,
            "warnings": warnings,
            **result.settings,
            "gradient_check": flags.gradient_check,
            **({"gradient_change": verdict.change} if verdict.change else {}),
        }
        stage(destination / "settings.json").write_text(json.dumps(made, indent=2) + "\n", encoding="utf-8")
        np.savetxt(stage(destination / "xfms" / "eye.mat"), np.eye(4), "%d")  # last: FSL takes it to mean finished
    warn(warnings)
    print(f"{result.summary['voxels']:,} voxels in {result.seconds:.2f} s on {result.device}; wrote {destination}")


def _destination(folder: Path) -> Path:
    """An earlier run is never written over: probtrackx would mix its further fibres in with the new ones."""
    if not os.path.isdir(folder):  # noqa: PTH112 - unlike Path.is_dir, it never raises
        raise MedGPUError(f"{folder} is no folder. Give the one that holds data, nodif_brain_mask, bvals and bvecs.")
    destination = Path(f"{os.path.abspath(folder)}.bedpostX")  # noqa: PTH100 - links stay
    check_writable(destination, is_folder=True)
    if any(destination.glob("merged_*samples*")):
        raise MedGPUError(f"{destination} holds the samples of an earlier run. Move or delete it first.")
    if in_the_way := [path.name for pattern in _OTHER_OUTPUTS for path in sorted(destination.glob(pattern))]:
        raise MedGPUError(
            f"{destination} holds {', '.join(in_the_way)}, which would be overwritten or taken for this run's. "
            "Move or delete that first."
        )
    return destination


def _table(folder: Path, name: str) -> Path:
    if (found := next((path for path in (folder / name, folder / f"{name}.txt") if path.is_file()), None)) is None:
        raise MedGPUError(f"{folder} has no file {name}. Copy the scan's .{name[:-1]} file there, under that name.")
    return found


def _priors(flags: Flags) -> dict[str, Any]:
    if flags.no_ard and flags.all_ard:
        raise MedGPUError("--noard and --allard contradict each other. Give one.")
    if flags.floor_ard and not flags.floor:
        raise MedGPUError("--ardf0 needs --f0. Add that.")
    shrinking = ("ard", flags.weight) if flags.weight and not flags.no_ard else "uniform"
    priors: dict[str, Any] = {f"f{n}": shrinking for n in range(1 if flags.all_ard else 2, flags.sticks + 1)}
    if flags.floor_ard:
        priors["f0"] = "ard"
    if flags.model == 3:
        priors["ratio"] = ("gaussian", flags.ratio_mean, flags.ratio_sd)
        priors["d"] = _ZEPPELINS_D_PRIOR
    return priors


def _bounds(flags: Flags) -> dict[str, tuple[float | None, float | None]]:
    """FSL's limits."""
    bounds: dict[str, tuple[float | None, float | None]] = {"d": (None, _HIGHEST_D)}
    if flags.model == 3:
        if flags.ratio_mean == 0:
            raise MedGPUError("--Rmean is 0, and R may be at most twice that. For sticks, give -model 2.")
        bounds["d_std"] = (None, _ZEPPELINS_HIGHEST_D_STD)
        bounds["ratio"] = (max(flags.ratio_mean - 2 * flags.ratio_sd, 0), min(2 * flags.ratio_mean, 1))
    return bounds


def _deviations(folder: Path, scan: Volume, inside: np.ndarray) -> dict[str, np.ndarray]:
    image = read(path := find_image(str(folder / "grad_dev")))
    if image.n_frames != len(sticks_model.DEVIATIONS):
        raise MedGPUError(f"{path} has {image.n_frames} volumes, and must have the 9 of a 3 x 3 matrix.")
    values = np.asarray(image.data_on_grid_of(scan))[:, inside]
    if (largest := np.abs(values[np.isfinite(values)]).max(initial=0)) >= 1:
        raise MedGPUError(f"{path} reaches {largest:g} in the mask. If it is in percent, divide it by 100.")
    return dict(zip(sticks_model.DEVIATIONS, values[:, None, None], strict=True))
