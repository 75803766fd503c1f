"""The family-wise error of `fmri.subject_test` where there is no activity: the table in docs/subject.md.

python -m benchmarks.subject_false_positives [--rest FOLDER] [--designs 125] [--runs 1000] [--processes N]

Random designs are tested on simulated noise and on each resting scan NAME_slice.nii.gz in the folder, within its
NAME_mask.nii.gz, both as it is and with its voxels joined to twice their size.
"""

import argparse
import multiprocessing
import os
import sys
from collections.abc import Iterable
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
from scipy import ndimage, stats

import napari_medgpu as mg

SIMULATED, PERMUTATIONS, MOST_ON_REST = "Simulated", 100, 0.08
BLUR = 0.7  # voxels: the standard deviation by which the simulation's slow noise is smoothed
TESTS: dict[str, dict[str, Any]] = {
    "t": {"inference": ("mass", "tfce")},
    "t, prewhitened": {"noise_model": "ar"},
    "rCCA": {"statistic": "rcca", "fwhm": 8},
}
COLUMNS = {
    "t": ("t", "voxel"),
    "Mass": ("t", "mass"),
    "TFCE": ("t", "tfce"),
    "t, AR": ("t, prewhitened", "voxel"),
    "rCCA": ("rCCA", "voxel"),
    "Bonferroni": ("t", "parametric_bonferroni"),
    "RFT": ("t", "parametric_rft"),
    "FDR": ("t", "parametric_fdr"),
    "Bonferroni, AR": ("t, prewhitened", "parametric_bonferroni"),
    "RFT, AR": ("t, prewhitened", "parametric_rft"),
}
Source = float | tuple[Path, bool]


def simulated(
    rng: np.random.Generator, volumes: int = 120, shape: tuple[int, ...] = (6, 16, 16), blur: float = BLUR
) -> mg.Volume:
    """Drift, white noise, and as much smooth noise whose AR(1) coefficient varies from 0.1 to 0.7 over space."""
    field = ndimage.gaussian_filter(rng.normal(size=shape), 3)
    rho = 0.1 + 0.6 * (field - field.min()) / np.ptp(field)
    slow = ndimage.gaussian_filter(
        rng.standard_normal((volumes, *shape), np.float32), (0, blur, blur, blur), mode="wrap"
    )
    slow /= slow.std()
    for t in range(1, volumes):
        slow[t] = rho * slow[t - 1] + np.sqrt(1 - rho**2) * slow[t]
    drift = np.multiply.outer(np.linspace(-1, 1, volumes) ** 2, 3 * rng.normal(size=shape))
    return mg.Volume(1000 + slow + drift + rng.normal(size=slow.shape), np.diag([3, 3, 3, 1]), tr=2)


@cache
def resting(path: Path, joined: bool) -> tuple[mg.Volume, np.ndarray]:
    scan = mg.load(path)
    data = np.asarray(scan.data, np.float32)
    mask = (mg.load(str(path).replace("_slice", "_mask")).data > 0) & (np.ptp(data, axis=0) > 0)
    if not joined:
        return scan.with_data(data), mask
    for axis in (axis for axis in (-3, -2, -1) if mask.shape[axis] > 1):
        even, odd = (np.arange(mask.shape[axis] // 2) * 2 + first for first in (0, 1))
        data, mask = data.take(even, axis) + data.take(odd, axis), mask.take(even, axis) & mask.take(odd, axis)
    return mg.Volume(data, scan.affine @ np.diag([2, 2, 2, 1]), tr=scan.tr), mask


def random_events(rng: np.random.Generator, seconds: float) -> np.ndarray:
    """Regular blocks of 10 to 30 s, such blocks at random, or brief events, in equal shares."""
    kind = rng.integers(3)
    lengths = [np.tile(rng.uniform(10, 30, 2), 100), rng.uniform(10, 30, 200), rng.uniform(2, 8, 200)][kind]
    onsets = np.cumsum(lengths)[::2] - rng.uniform(0, lengths[0])
    return np.column_stack([onsets, lengths[1::2]])[onsets < seconds]


def trial(source: Source, device: str, seed: int) -> list[bool]:
    """For each of the columns, whether anything was significant."""
    rng = np.random.default_rng([seed, *(b"" if isinstance(source, float) else source[0].name.encode())])
    bold, mask = (simulated(rng, blur=source), None) if isinstance(source, float) else resting(*source)
    events = {"task": random_events(rng, bold.n_frames * (bold.tr or 0))}
    test = partial(mg.fmri.subject_test, bold, events, mask=mask, n_permutations=PERMUTATIONS, seed=seed, device=device)
    results = {name: test(**options) for name, options in TESTS.items()}
    return [results[name].summary[f"significant_{kind}"] > 0 for name, kind in COLUMNS.values()]


def row(name: str, errors: Iterable[list[bool]]) -> np.ndarray:
    found = np.array(list(errors))
    print(f"| {name} | {len(found):,} | {' | '.join(f'{rate:.1%}' for rate in found.mean(axis=0))} |", flush=True)
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rest", type=Path, default=Path(os.environ.get("MEDGPU_TEST_DATA", ""), "fmri", "rest"))
    parser.add_argument("--designs", type=int, default=125, help="for each resting scan and voxel size")
    parser.add_argument("--runs", type=int, default=1000, help="simulated")
    parser.add_argument("--blur", type=float, default=BLUR, help="of the simulated noise, in voxels")
    parser.add_argument("--seed", type=int, default=10_000, help="the first; lower ones served to develop the test")
    parser.add_argument("--processes", type=int, default=1)
    parser.add_argument("--device", default="auto")
    options = parser.parse_args()
    scans = sorted(options.rest.glob("*_slice.nii.gz"))
    if options.designs and not scans:
        parser.error(f"{options.rest} has no resting scans. Give --rest, or --designs 0.")
    low, high = np.divide(stats.binom.interval(0.995, options.runs or 1, 0.05), options.runs or 1)
    print(f"The 99.5% binomial interval of the simulation is {low:.1%} to {high:.1%}.\n")
    print(f"| Data | Tests | {' | '.join(COLUMNS)} |\n|{'---|' * (len(COLUMNS) + 2)}")
    by_permutation, valid = [not kind.startswith("parametric") for _, kind in COLUMNS.values()], True
    if options.processes > 1:
        os.environ.update(MEDGPU_THREADS="1", OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1")
    with multiprocessing.get_context("spawn").Pool(options.processes) as pool:

        def rows(name: str, source: Source, count: int) -> np.ndarray:
            return row(
                name, pool.imap(partial(trial, source, options.device), range(options.seed, options.seed + count))
            )

        if options.runs:
            rates = rows(SIMULATED, options.blur, options.runs).mean(axis=0)[by_permutation]
            valid &= bool(((low <= rates) & (rates <= high)).all())
        if options.designs:
            sources = [(path, joined) for path in scans for joined in (False, True)]
            names = [f"{path.name.removesuffix('_slice.nii.gz')}{', joined' * joined}" for path, joined in sources]
            found = [rows(name, source, options.designs) for name, source in zip(names, sources, strict=True)]
            valid &= bool((row("Rest, pooled", np.vstack(found)).mean(axis=0)[by_permutation] <= MOST_ON_REST).all())
    sys.exit(0 if valid else "A test misses its error rate.")


if __name__ == "__main__":
    main()
