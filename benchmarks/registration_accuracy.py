"""The figures of docs/methods/registration.md, from the real scans in MEDGPU_TEST_DATA.

python -m benchmarks.registration_accuracy [headers] [flirt] [mni] [modalities] [no_t1] [--trials N] [--device DEVICE]
"""

import argparse
import os
import time
from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np
from nibabel.affines import apply_affine, from_matvec
from scipy.spatial.transform import Rotation

import napari_medgpu as mg
from benchmarks import other_modalities

PAIRS = [
    ("contrasts/chris_pd", "contrasts/chris_t1"),
    ("contrasts/demo_t2", "contrasts/demo_t1_neck"),
    ("contrasts/demo_epi", "contrasts/chris_t1"),
    ("transforms/flirt/example_func", "transforms/flirt/highres"),
    ("bids_fieldmaps/sub-01/func/sub-01_task-fa_bold", "bids_fieldmaps/sub-01/anat/sub-01_T1w"),
]
LABELLED_HEADS = [
    {"oasis1000_t1": "oasis1000_labels", "oasis1001_t1": "oasis1001_labels"},
    {"mrtrix_t1": "mrtrix_aparc_aseg", "ecog_t1": "ecog_aparc_aseg"},
]
FLIRT = [(1, 0.008, -0.023, -0.469), (-0.010, 0.996, -0.084, -2.034), (0.022, 0.084, 0.996, 13.198), (0, 0, 0, 1)]


@cache
def scan(name: str) -> mg.Volume:
    volume = mg.load(Path(os.environ["MEDGPU_TEST_DATA"], "anatomy", f"{name}.nii.gz"))
    return volume.with_data(np.asarray(volume.data[0] if volume.ndim == 4 else volume.data))


def bright_points(image: mg.Volume) -> np.ndarray:
    values = image.data[::3, ::3, ::3]
    return np.asarray(apply_affine(image.affine, 3 * np.argwhere(values > values.mean())[:, ::-1]))


def mean_distance(first: np.ndarray, second: np.ndarray, points: np.ndarray) -> float:
    return float(np.linalg.norm(apply_affine(first, points) - apply_affine(second, points), axis=1).mean())


def misplaced_headers(trials: int, device: str) -> None:
    """Each header is turned by 20 to 40 degrees about the head, and shifted by 30 to 60 mm, in any direction."""

    def to_fixed(moving: mg.Volume, fixed: mg.Volume) -> np.ndarray:
        return mg.register.align(moving, fixed, model="rigid", device=device).transform.inverse.matrix

    for number, names in enumerate(PAIRS):
        moving, fixed = map(scan, names)
        points = bright_points(moving)
        undisturbed = to_fixed(moving, fixed)
        errors = []
        for seed in range(number, trials, len(PAIRS)):
            random = np.random.default_rng([1, seed])
            axis, direction = Rotation.random(2, random).apply([1, 0, 0])
            turn = Rotation.from_rotvec(random.uniform(20, 40) * axis, degrees=True).as_matrix()
            header = from_matvec(turn, (np.eye(3) - turn) @ points.mean(axis=0) + random.uniform(30, 60) * direction)
            try:
                found = to_fixed(replace(moving, affine=header @ moving.affine), fixed)
                errors.append(mean_distance(found @ header, undisturbed, points))
            except mg.MedGPUError:
                errors.append(np.inf)
        within = sum(error < 0.5 for error in errors)
        print(f"{moving.name}: {within} of {len(errors)} within 0.5 mm; the worst {max(errors):.2f} mm", flush=True)


def against_flirt(device: str) -> None:
    epi, t1 = map(scan, PAIRS[3])
    for boundary in "no", "auto":
        matrix = mg.register.align(epi, t1, model="rigid", boundary=boundary, device=device).transform.matrix
        print(
            f"boundary={boundary}: {mean_distance(matrix, np.linalg.inv(FLIRT), bright_points(t1)):.2f} mm from FLIRT"
        )


def mean_dice(first: np.ndarray, second: np.ndarray) -> float:
    labels = np.intersect1d(first, second)[1:]
    counts = [
        np.bincount(values.ravel(), minlength=labels[-1] + 1)[labels]
        for values in (first, second, first[first == second])
    ]
    return float(np.mean(2 * counts[2] / (counts[0] + counts[1])))


def heads_to_mni(device: str) -> None:
    """How well the labels of two heads overlap in the template's space."""
    for heads in LABELLED_HEADS:
        carried = []
        for head, labels in heads.items():
            started = time.process_time()
            result = mg.register.align(scan(f"heads/{head}"), "mni", device=device)
            print(f"{head}: {time.process_time() - started:.1f} s of CPU time, {dict(result.summary)}", flush=True)
            moved = mg.register.apply(
                scan(f"heads/{labels}"), result, interpolation="nearest", check_space=False, device=device
            )
            carried.append(np.asarray(moved, int))
        print(f"Dice {mean_dice(*carried):.3f}", flush=True)


def drawn_modalities(device: str) -> None:
    """Images that are drawn from two heads, against their true poses."""
    for seed, name in enumerate(("heads/oasis1000", "heads/oasis1001")):
        t1 = scan(f"{name}_t1")
        brain = scan(f"{name}_mask")
        shares = other_modalities.classes(t1, brain.data > 0)
        for modality in other_modalities.MODALITIES:
            image, truth = other_modalities.drawn(modality, shares, t1, seed)
            result = mg.register.align(image, t1, model="rigid", device=device)
            error = mean_distance(result.transform.matrix, truth, bright_points(brain))
            print(f"{modality} on {t1.name}: {error:.2f} mm, quality {result.summary['quality']}", flush=True)


def without_t1(device: str) -> None:
    """Scans that go straight to the template, against their way through the same head's T1."""
    dwi, reverse, t1 = (
        Path(os.environ["MEDGPU_TEST_DATA"], f"tracts/ap_pa/{name}.nii.gz") for name in ("ap", "pa", "t1")
    )
    dwi = mg.register.unwarp(dwi, reverse=reverse, device=device)["corrected"]
    fa = mg.dmri.fit(dwi, model="tensor", mask="auto", device=device)["fa"]
    heads = [
        (mg.load(t1), [dwi.map_of(dwi.data[0], "b0"), fa]),
        (scan("contrasts/chris_t1"), [scan("contrasts/chris_pd"), scan("contrasts/demo_t2")]),
        (scan("transforms/flirt/highres"), [scan("transforms/flirt/example_func")]),
        (scan("bids_task/sub-02/anat/sub-02_T1w"), [scan("bids_task/sub-02/func/sub-02_task-oneback_bold")]),
    ]
    points = bright_points(mg.anatomy.template())
    for t1, images in heads:
        started = time.process_time()
        in_t1 = mg.register.align(t1, "mni", device=device).transform.points(points)
        print(f"{t1.name}: {time.process_time() - started:.1f} s of CPU time")
        for image in images:
            wanted = mg.register.align(image, t1, model="rigid", device=device).transform.points(in_t1)
            started = time.process_time()
            result = mg.register.align(image, "mni", device=device)
            seconds = time.process_time() - started
            found = apply_affine(result.transform.matrix, points), result.transform.points(points)
            affine, warp = np.linalg.norm(np.subtract(found, wanted), axis=-1).mean(axis=1)
            quality = result.summary["quality"]
            print(f"  {image.name}: affine {affine:.1f} mm, warp {warp:.1f} mm, quality {quality}, {seconds:.1f} s")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checks", nargs="*", default=["headers", "flirt", "mni", "modalities", "no_t1"])
    parser.add_argument("--trials", type=int, default=100)
    parser.add_argument("--device", default="auto")
    options = parser.parse_args()
    if "flirt" in options.checks:
        against_flirt(options.device)
    if "headers" in options.checks:
        misplaced_headers(options.trials, options.device)
    if "mni" in options.checks:
        heads_to_mni(options.device)
    if "modalities" in options.checks:
        drawn_modalities(options.device)
    if "no_t1" in options.checks:
        without_t1(options.device)
