"""Prints the figures on diffusion scans in docs/methods: dwi-preprocessing.md, denoising.md and diffusion.md.

python -m benchmarks.dwi_preprocessing_accuracy DATA [PART ...]
"""

import argparse
import shutil
import subprocess
import tempfile
import warnings
from pathlib import Path

import numpy as np
from scipy import ndimage

import napari_medgpu as mg
from benchmarks import simulated_dwi as simulated
from benchmarks.distortion import READOUT_TIME, planted_hz, scanned

POSE = ["trans_x", "trans_y", "trans_z", "rot_x", "rot_y", "rot_z"]


def by_mrtrix(command: str, scan: mg.Volume) -> mg.Volume:
    with tempfile.TemporaryDirectory() as folder:
        given = Path(folder, "in.nii")
        made = Path(folder, "out.nii")
        mg.save(scan, given)
        subprocess.run([command, given, made, "-quiet"], check=True)
        return scan.with_data(np.array(mg.load(made).data_on_grid_of(scan)))


def fitted(scan: mg.Volume, mask: np.ndarray, device: str, model: str = "tensor", **options: object) -> mg.Result:
    return mg.dmri.fit(scan, model, mask=scan.map_of(mask.astype(np.uint8), "mask"), device=device, **options)


def residual(scan: mg.Volume, mask: np.ndarray, device: str) -> float:
    """The root mean square of a tensor fit's residuals in the mask, in percent of the mean weighted signal."""
    predicted = fitted(scan, mask, device, keep=["predicted"])["predicted"].data
    return float(100 * np.sqrt(np.mean((scan.data - predicted)[:, mask] ** 2)) / scan.data[1:, mask].mean())


def pose_errors(result: mg.Result, planted: np.ndarray) -> tuple[float, float]:
    """The median length of the error in mm and in degrees, over all volumes but the first."""
    errors = (poses_of(result) - planted)[1:]
    return float(np.median(np.linalg.norm(errors[:, :3], axis=1))), float(
        np.median(np.linalg.norm(errors[:, 3:], axis=1))
    )


def poses_of(result: mg.Result) -> np.ndarray:
    return result.tables["motion"][POSE].to_numpy() * np.repeat([1, 180 / np.pi], 3)


def detection(result: mg.Result, dropped: np.ndarray) -> tuple[float, float]:
    """The share of the dropped slices that were found, and that of the tested good ones that were taken for dropped."""
    table = result.tables["slices"]
    is_dropped = dropped[table["volume"], table["slice"]] > 0
    return table["outlier"][is_dropped].sum() / np.count_nonzero(dropped), table["outlier"][~is_dropped].mean()


def denoising_scores(
    brain: simulated.Brain, clean: mg.Volume, denoised: mg.Volume, truth: dict[str, np.ndarray], device: str
) -> dict[str, float]:
    """PSNR in the brain, and each map's bias: the mean of its sizes in white and in grey matter."""
    error = np.sqrt(np.mean((denoised.data - clean.data)[:, brain.mask] ** 2))
    scores = {"dB": float(20 * np.log10(simulated.WHITE_S0 / error))}
    for name, values in tissue_maps(brain, denoised, device).items():
        biases = [abs((values - truth[name])[tissue > 0.8].mean()) for tissue in (brain.white, brain.grey)]
        scores[name] = float(np.mean(biases))
    return scores


def tissue_maps(brain: simulated.Brain, scan: mg.Volume, device: str) -> dict[str, np.ndarray]:
    tissue = brain.white + brain.grey > 0.8
    tensor = fitted(scan, tissue, device)
    maps = {"FA": tensor["fa"].data, "MD": 1000 * tensor["md"].data}
    if scan.gradients is not None and scan.gradients.bvals.max() > 1500:
        maps["MK"] = fitted(scan, tissue, device, "kurtosis", noise="gaussian")["mk"].data
        maps["MK above the floor"] = fitted(scan, tissue, device, "kurtosis", noise="rician")["mk"].data
    return maps


def denoising(folder: Path, device: str) -> None:
    """Another brain, other protocols and other noise than those on which the method's constants were chosen."""
    brain = simulated.Brain((14, 90, 74), 2.0, seed=7)
    for shells in {0: 5, 1000: 20, 2000: 40}, {0: 3, 1000: 32}:
        clean = brain.scan(simulated.protocol(shells, seed=7))
        truth = tissue_maps(brain, clean, device)
        for snr in 10, 20, 30:
            noisy = simulated.with_noise(clean, simulated.WHITE_S0 / snr, seed=snr)
            ways = {"ours": mg.denoise.adaptive(noisy, device=device)}
            if shutil.which("dwidenoise"):
                ways["dwidenoise"] = by_mrtrix("dwidenoise", noisy)
            for way, denoised in ways.items():
                scores = denoising_scores(brain, clean, denoised, truth, device)
                print(shells, f"SNR {snr}, {way}:", ", ".join(f"{name} {value:.4f}" for name, value in scores.items()))
            _, y, x = np.ix_(*(np.linspace(-1, 1, length) for length in clean.grid_shape))
            planted = simulated.WHITE_S0 / snr * (0.7 + 0.6 * np.exp(-2 * (x**2 + y**2)))
            ratios = mg.denoise.noise_map(simulated.with_noise(clean, planted), device=device).data / planted
            print(
                "    noise map over truth, centiles 1, 50, 99:", np.percentile(ratios[brain.mask], [1, 50, 99]).round(3)
            )


def kurtosis(folder: Path, device: str) -> None:
    """White matter's medians at an SNR of 20, with the noise floor left in, allowed for, and removed."""
    brain = simulated.Brain((14, 90, 74), 2.0, seed=7)
    for shells in {0: 5, 1000: 30, 2000: 30}, {0: 5, 1000: 30, 2000: 30, 3000: 30}:
        clean = brain.scan(simulated.protocol(shells, seed=7))
        noisy = simulated.with_noise(clean, simulated.WHITE_S0 / 20, seed=20)
        ways = [("no noise", clean, "auto"), ("as acquired", noisy, "gaussian"), ("as acquired", noisy, "rician")]
        ways.append(("our denoiser", mg.denoise.adaptive(noisy, device=device), "auto"))
        if shutil.which("dwidenoise"):
            theirs = by_mrtrix("dwidenoise", noisy)
            ways += [("dwidenoise", theirs, "gaussian"), ("dwidenoise", theirs, "auto")]
        for way, scan, noise in ways:
            result = fitted(scan, brain.white > 0.8, device, "kurtosis", noise=noise)
            medians = (f"{name} {np.median(result[name].data[brain.white > 0.8]):.2f}" for name in ("mk", "mkt"))
            print(shells, f"{way}, noise={noise}:", ", ".join(medians))


def unringing(folder: Path, device: str) -> None:
    scan = mg.load(folder / "dmri/wholebrain/ortho.nii.gz")
    ours = mg.dmri.preprocess(scan, steps=["unring"], device=device)["dwi"].data
    theirs = by_mrtrix("mrdegibbs", scan).data
    print(f"Unringing differs from mrdegibbs by {np.std(ours - theirs) / np.std(theirs - scan.data):.2%} of its change")


def _recovery(
    name: str, still: mg.Volume, moved: mg.Volume, faults: simulated.Faults, mask: np.ndarray, device: str
) -> None:
    result = mg.dmri.preprocess(moved, steps=["motion"], phase_direction="j", device=device)
    millimetres, degrees = pose_errors(result, faults.motion)
    found, replaced = detection(result, faults.dropped)
    truth = fitted(still, mask, device)["fa"].data
    before, after = (
        np.sqrt(np.mean((fitted(own, mask, device)["fa"].data - truth)[mask] ** 2)) for own in (moved, result["dwi"])
    )
    print(
        f"{name}: {millimetres:.2f} mm, {degrees:.2f} degrees; "
        f"{found:.0%} of {np.count_nonzero(faults.dropped)} dropped slices found, "
        f"{replaced:.2%} of good ones replaced; FA's error {before:.3f} to {after:.3f}"
    )


def planted(folder: Path, device: str) -> None:
    """A real scan has motion of its own, which is corrected first so that the planted faults are the whole truth."""
    for name in "dmri/wholebrain/ortho", "dmri/wholebrain/2axis", "tracts/fsl/raw":
        first = mg.dmri.preprocess(folder / f"{name}.nii.gz", steps=["motion"], phase_direction="j", device=device)
        still = mg.Volume(first["dwi"].data, first["dwi"].affine, gradients=first["dwi"].gradients)
        mask = first["mask"].data > 0
        faults = simulated.random_faults(first.gradients, mask, seed=len(name))
        moved = simulated.with_turned_gradients(simulated.with_faults(still, faults), faults)
        _recovery(name, still, moved, faults, ndimage.binary_erosion(mask), device)


def without_shells(folder: Path, device: str) -> None:
    brain = simulated.Brain((42, 64, 54), 3.0, seed=3)
    spread = simulated.protocol({0: 3, 1000: 45}, seed=3)
    bvals = np.random.default_rng(3).uniform(300, 3000, len(spread)) * (spread.bvals > 0)
    for name, table in (
        ("No shells", mg.dmri.Gradients(bvals, spread.bvecs)),
        ("Three shells", simulated.protocol({0: 4, 700: 10, 1500: 14, 3000: 20})),
    ):
        faults = simulated.random_faults(table, brain.mask, seed=5)
        moved = simulated.with_noise(
            simulated.with_faults(brain.scan(table, faults.poses), faults), simulated.WHITE_S0 / 30
        )
        _recovery(f"{name}, simulated", brain.scan(table), moved, faults, ndimage.binary_erosion(brain.mask), device)


def distortion_and_bias(folder: Path, device: str) -> None:
    brain = simulated.Brain((42, 64, 54), 3.0, seed=3)
    table = simulated.protocol({0: 2, 1000: 20})
    faults = simulated.random_faults(table, brain.mask, motion=2, seed=6)
    shifts = 0.5 * planted_hz(brain.mask.shape) * READOUT_TIME
    z, y, x = np.ix_(*(np.linspace(-1, 1, length) for length in brain.mask.shape))
    shading = np.exp(0.25 * y - 0.15 * z + 0.3 * x**2).astype(np.float32)
    clean = brain.scan(table, faults.poses)
    moved = simulated.with_noise(simulated.with_faults(clean.with_data(clean.data * shading), faults, shifts), 20)
    reverse = scanned(clean.data[0] * shading, -shifts, clean.affine, 1)
    options = {"reverse": reverse, "phase_direction": "j", "readout_time": READOUT_TIME}
    result = mg.dmri.preprocess(moved, **options, device=device)
    mask = ndimage.binary_erosion(brain.mask)
    truth = fitted(brain.scan(table), mask, device)["fa"].data
    before, after = (
        np.sqrt(np.mean((fitted(own, mask, device)["fa"].data - truth)[mask] ** 2)) for own in (moved, result["dwi"])
    )
    millimetres, degrees = pose_errors(result, faults.motion)
    print(f"All steps, simulated: {millimetres:.2f} mm, {degrees:.2f} degrees; FA's error {before:.3f} to {after:.3f}")
    left = np.log(shading / result["bias"].data)[mask].std()
    print(f"    the shading's standard deviation falls from {np.log(shading)[mask].std():.1%} to {left:.1%}")


def real_motion(folder: Path, device: str) -> None:
    scan = mg.load(folder / "tracts/motion/dwi.nii.gz")
    result = mg.dmri.preprocess(scan, steps=["motion"], device=device)
    mask = ndimage.binary_erosion(result["mask"].data > 0, iterations=2)
    steps = result.tables["motion"]["framewise_displacement"]
    before, after = (residual(own, mask, device) for own in (scan, result["dwi"]))
    print(
        f"motion: the largest step, {steps.max():.1f} mm, is at {steps.idxmax()}; residual {before:.2f} to {after:.2f}%"
    )


def by_splines(scan: mg.Volume, log: Path) -> mg.Volume:
    """The scan moved by the matrices in eddy_correct's log, but with the cubic splines that we use."""
    rows = [line.split() for line in log.read_text().splitlines()]
    matrices = np.array([row for row in rows if len(row) == 4], float).reshape(-1, 4, 4)
    to_fsl = np.diag([*scan.spacing_mm[::-1], 1])
    if np.linalg.det(scan.affine) > 0:
        to_fsl[0] = to_fsl[0, 0] * np.array([-1, 0, 0, scan.grid_shape[2] - 1])
    volumes = [
        ndimage.affine_transform(np.float32(volume.T), np.linalg.solve(matrix @ to_fsl, to_fsl), mode="nearest").T
        for volume, matrix in zip(scan.data, matrices, strict=True)
    ]
    return scan.with_data(np.array(volumes))


def beside_eddy_correct(folder: Path, device: str) -> None:
    """Its trilinear interpolation smooths the noise away, so the scans are also compared in two ways without that."""
    scan = mg.load(folder / "tracts/fsl/raw.nii.gz")
    mask = ndimage.binary_erosion(mg.load(folder / "tracts/fsl/bedpostX/nodif_brain_mask.nii.gz").data > 0)
    ways = {"raw": scan, "eddy_correct": mg.load(folder / "tracts/fsl/data.nii.gz")}
    ways["eddy_correct's matrices, by splines"] = by_splines(scan, folder / "tracts/fsl/data.ecclog")
    for way, steps in ("motion alone", ["motion"]), ("all steps", None):
        ways[way] = mg.dmri.preprocess(scan, steps=steps, device=device)["dwi"]
    for way, own in ways.items():
        plain, smoothed = (residual(one, mask, device) for one in (own, mg.filters.smooth(own, 10, device=device)))
        print(f"fsl, {way}: residual {plain:.2f}%, and {smoothed:.2f}% after smoothing by 10 mm")


def real_pair(folder: Path, device: str) -> None:
    pair = [mg.load(folder / f"tracts/ap_pa/{name}.nii.gz") for name in ("ap", "pa")]
    results = [mg.dmri.preprocess(own, reverse=other, device=device) for own, other in (pair, pair[::-1])]
    mask = ndimage.binary_erosion(results[0]["mask"].data & results[1]["mask"].data)
    for way, scans in ("raw", pair), ("corrected", [own["dwi"] for own in results]):
        first, second = (fitted(own, mask, device)["fa"].data[mask] for own in scans)
        difference = np.sqrt(np.mean((first - second) ** 2))
        print(f"ap_pa, {way}: FA correlates at {np.corrcoef(first, second)[0, 1]:.3f}, and differs by {difference:.3f}")


PARTS = {
    part.__name__: part
    for part in (
        denoising,
        kurtosis,
        unringing,
        planted,
        without_shells,
        distortion_and_bias,
        real_motion,
        beside_eddy_correct,
        real_pair,
    )
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("parts", nargs="*", choices=list(PARTS))
    parser.add_argument("--device", default="auto")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore", mg.MedGPUWarning)
    for name in arguments.parts or PARTS:
        PARTS[name](arguments.folder, arguments.device)


if __name__ == "__main__":
    main()
