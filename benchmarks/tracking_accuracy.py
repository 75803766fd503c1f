"""Prints the figures of docs/methods/tractography.md: python -m benchmarks.tracking_accuracy DATA"""

import argparse
import json
import shutil
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np

import napari_medgpu as mg
from benchmarks.deconvolution import mrtrix_seconds
from benchmarks.tracking import ALGORITHMS, tckgen_seconds_per_seed
from napari_medgpu import compute
from napari_medgpu.core import harmonics
from napari_medgpu.dmri.deconvolution.peaks import Peaks

TRUE_PAIRS = [(1, 2), (3, 12), (4, 5), (9, 10), (8, 11), (6, 11), (7, 11)]


def timed(job: Callable[[], mg.Result]) -> tuple[mg.Result, float]:
    start = time.process_time()
    return job(), time.process_time() - start


def compare_fods(title: str, result: mg.Result, reference: Path) -> None:
    """Over the voxels whose reference has a peak above the cut-off of tracking."""
    fitted = result.mask.data > 0
    ours = result["fod"].data[:, fitted]
    theirs = np.ascontiguousarray(mg.load(reference).data_on_grid_of(result["fod"])[:, fitted], np.float32)
    with compute.on("cpu") as backend:
        peak = Peaks(backend, 8)(theirs)[0]
    is_fibre = peak[3] > 0.1
    basis = harmonics.basis(harmonics.spiral(200), 8)[:, 1:]  # without the mean
    a, b = (basis @ own[1:, is_fibre] for own in (ours, theirs))
    r = (a * b).sum(axis=0) / np.linalg.norm(a, axis=0) / np.linalg.norm(b, axis=0)
    cosines = [(result[name].data[:, fitted] * peak[:3]).sum(axis=0) for name in ("direction", "direction2")]
    angles = np.degrees(np.arccos(np.abs(cosines).max(axis=0).clip(0, 1)))[is_fibre]
    print(f"{title}: r {np.percentile(r, [50, 5]).round(4)}, degrees {np.percentile(angles, [50, 95]).round(2)}")


def deconvolution(data: Path, device: str) -> None:
    reference = data / "tracts/reference"
    crop = data / "tracts/multishell_crop"
    ortho = data / "dmri/wholebrain/ortho"
    tissues = "wm", "gm", "csf"
    for name, scan, mask, responses in (
        ("ortho_fod", f"{ortho}.nii.gz", f"{ortho}_mask.nii.gz", reference / "ortho_response.txt"),
        ("ortho_fod", f"{ortho}.nii.gz", f"{ortho}_mask.nii.gz", None),
        ("crop_csd", crop / "dwi.nii.gz", None, reference / "crop_csd_response.txt"),
        ("crop_wm", crop / "dwi.nii.gz", None, [crop / f"{own}.txt" for own in tissues]),
        (
            "ms_wm",
            data / "tracts/multishell/dwi.nii.gz",
            reference / "ms_mask.nii.gz",
            [reference / f"ms_{own}.txt" for own in tissues],
        ),
    ):
        job = partial(mg.dmri.deconvolve, mg.load(scan), mask=mask, responses=responses, device=device)
        result, seconds = timed(job)
        title = f"{name}, {result.settings['responses']}, {1e6 * seconds / result.summary['voxels']:.0f} us a voxel"
        compare_fods(title, result, reference / f"{name}.nii.gz")


def whole_brain(data: Path, device: str) -> None:
    """The references count the streamlines that have a point in a voxel, and label each end by its own voxel."""
    reference = data / "tracts/reference"
    scan, mask = (mg.load(data / f"dmri/wholebrain/ortho{name}.nii.gz") for name in ("", "_mask"))
    fod = mg.load(reference / "ortho_fod.nii.gz")
    stored = np.load(reference / "ortho_tckgen.npz")
    figures = json.loads((reference / "agreement.json").read_text())
    options = {"mask": mask, "count": 30_000, "labels": mg.load(reference / "ortho_nodes.nii.gz"), "end_radius": 0}
    own_fod = mg.dmri.deconvolve(scan, mask=mask, device=device)["fod"]
    results = []
    for title, source, method in (
        ("its", fod, "probabilistic"),
        ("its", fod, "deterministic"),
        ("our", own_fod, "probabilistic"),
    ):
        mg.tracts.track(source, **options | {"count": 1}, method=method, device=device)
        result, seconds = timed(partial(mg.tracts.track, source, mask, **options, method=method, device=device))
        results.append(result)
        runs = [f"{ALGORITHMS[method]}_{run}" for run in (1, 2)]
        lines = result.outputs["tracks"]
        found = {
            "density": result["density"].data_on_grid_of(mask).T[mask.data.T > 0],
            "connectome": result.tables["connectome"].query("label_a < label_b")["streamlines"],
        }
        print(f"{method} in {title} FODs: {seconds:.2f} s of CPU time")
        print(
            f"  kept {len(lines)} and {lines.lengths_mm.mean():.1f} mm, against",
            [(figures[run]["kept"], figures[run]["mean_mm"]) for run in runs],
        )
        for name, ours in found.items():
            print(f"  {name} r", [round(float(np.corrcoef(ours, stored[f"{run}_{name}"])[0, 1]), 3) for run in runs])
        if title == "its" and shutil.which("tckgen"):
            print(f"  tckgen here: {30_000 * tckgen_seconds_per_seed(fod, mask, method):.1f} s")

    flip = np.diag([-1.0, 1, 1, 1])
    flip[0, 3] = scan.shape[-1] - 1
    mirrored = scan.with_data(np.ascontiguousarray(scan.data[..., ::-1]), affine=scan.affine @ flip)
    other = mg.tracts.track(mg.dmri.deconvolve(mirrored, mask=mask, device=device), mask, **options, device=device)
    densities = [own["density"].data_on_grid_of(mask)[mask.data > 0] for own in (results[-1], other)]
    print(f"the other handedness: {other.summary['streamlines']} kept, density r {np.corrcoef(*densities)[0, 1]:.5f}")

    tracker = mg.tracts.Tracker(fod, device=device)
    inside = np.argwhere(mask.data)[:, ::-1] @ mask.affine[:3, :3].T + mask.affine[:3, 3]
    for x in -25, 0, 25:
        result, seconds = timed(partial(tracker.track, (*np.add(inside.mean(axis=0), (x, 0, 15)), 5), select=5000))
        print(f"5,000 lines from a sphere: {seconds:.2f} s, {result.outputs['tracks'].lengths_mm.mean():.0f} mm long")


def fibercup(data: Path, device: str) -> None:
    folder = data / "tracts/fibercup"
    mask = folder / "wm.nii.gz"
    own = mg.dmri.deconvolve(folder / "dwi_b1500.nii.gz", gradients=folder / "dwi_b1500.b", mask=mask, device=device)
    sources = {"its FODs": data / "tracts/reference/fibercup_fod.nii.gz", "our FODs": own}

    def score(matrix: np.ndarray) -> str:
        valid = np.array([matrix[a - 1, b - 1] for a, b in TRUE_PAIRS], int)
        return f"{np.count_nonzero(valid)} bundles, {valid.sum()} valid of {np.triu(matrix, 1).sum():.0f}"

    for method, algorithm in ALGORITHMS.items():
        files = [data / f"tracts/reference/fibercup_{algorithm}_{run}.csv" for run in (1, 2)]
        print(f"FiberCup, {algorithm}:", [score(np.loadtxt(file, delimiter=",")) for file in files])
        if shutil.which("tckgen"):
            with tempfile.TemporaryDirectory() as name:
                mg.save(own["fod"], fod := Path(name, "fod.nii.gz"))
                words = ["-algorithm", algorithm, "-seed_image", mask, "-mask", mask, "-seeds", 5000, "-select", 0]
                mrtrix_seconds("tckgen", fod, tracks := Path(name, "tracks.tck"), *words)
                matrix = mg.tracts.connectome(tracks, folder / "ends.nii.gz", end_radius=0).tables["matrix"]
            print("  tckgen in our FODs:", score(matrix.iloc[:, 2:].to_numpy()))
        for title, source in sources.items():
            options = {"mask": mask, "count": 5000, "labels": folder / "ends.nii.gz", "end_radius": 0, "method": method}
            runs = [mg.tracts.track(source, mask, **options, seed=seed, device=device) for seed in range(5)]
            print(f"  {title}: kept", [run.summary["streamlines"] for run in runs])
            print("   ", [score(run.tables["matrix"].iloc[:, 2:].to_numpy()) for run in runs])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--device", default="auto")
    arguments = parser.parse_args()
    for part in deconvolution, whole_brain, fibercup:
        part(arguments.data, arguments.device)


if __name__ == "__main__":
    main()
