"""The family-wise error of `fmri.subject_test` where there is no activity: the tables in docs/methods/subject.md.

python -m benchmarks.subject_false_positives [--rest FOLDER] [--designs 125] [--runs 1000] [--processes N] [--only TEXT]

Random designs are tested on each kind of simulated run, and on each resting scan NAME_slice.nii.gz in the folder,
within its NAME_mask.nii.gz, both as it is and with its voxels joined to twice their size. The runs are small, so many
processes on the CPU are faster than a GPU.
"""

import argparse
import multiprocessing
import os
import sys
from collections.abc import Iterable, Sequence
from functools import cache, partial
from multiprocessing.pool import Pool
from pathlib import Path
from typing import Any

import numpy as np
from scipy import stats

import napari_medgpu as mg
from benchmarks.subject_nulls import BLUR, CASES, PERIODS, Maker, simulated

PERMUTATIONS, MOST_ON_REST = 20, 0.08  # with 20, the level of 5% is exact
TESTS: dict[str, dict[str, Any]] = {
    "t": {"inference": ("mass", "tfce")},
    "t, AR": {"noise_model": "ar"},
    "rCCA": {"statistic": "rcca", "fwhm": 8},
}
COLUMNS = {
    "t": ("t", "voxel"),
    "Mass": ("t", "mass"),
    "TFCE": ("t", "tfce"),
    "Bonferroni": ("t", "parametric_bonferroni"),
    "RFT": ("t", "parametric_rft"),
    "FDR": ("t", "parametric_fdr"),
    "t, AR": ("t, AR", "voxel"),
    "rCCA": ("rCCA", "voxel"),
}
WITH_EVERY_TEST = ("Simulated", "TR 0.5 s, breathing and pulse")
Source = Maker | tuple[Path, bool]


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


def regular_blocks(rng: np.random.Generator, seconds: float, period: float) -> np.ndarray:
    onsets = np.arange(rng.uniform(0, period / 2), seconds, period)
    return np.column_stack([onsets, np.full(len(onsets), period / 2)])


def trial(name: str, source: Source, tests: Sequence[str], options: dict[str, Any], seed: int) -> list[float]:
    """Whether the run was refused, and for each column whether anything was significant, or NaN if it was not run."""
    rng = np.random.default_rng([seed, *name.encode()])
    bold, mask = resting(*source) if isinstance(source, tuple) else (source(rng), None)
    first = bold[0] if isinstance(bold, list) else bold
    design = partial(regular_blocks, period=PERIODS[name]) if name in PERIODS else random_events
    events = {"task": design(rng, first.n_frames * (first.tr or 0))}
    test = partial(mg.fmri.subject_test, bold, events, mask=mask, seed=seed, **options)
    try:
        found = {own: test(**TESTS[own]).summary for own in tests}
    except mg.MedGPUError:
        return [1.0] + [np.nan] * len(COLUMNS)
    return [0.0] + [found[own][f"significant_{kind}"] > 0 if own in found else np.nan for own, kind in COLUMNS.values()]


def row(name: str, trials: Iterable[list[float]], most: float) -> tuple[np.ndarray, list[str]]:
    """Print the rates among the runs that were not refused. Returns the trials, and the rates above `most`."""
    found = np.array(list(trials), float)
    tested = found[found[:, 0] == 0, 1:]
    rates = tested.mean(axis=0) if len(tested) else np.full(len(COLUMNS), np.nan)
    cells = ["" if np.isnan(rate) else f"{rate:.1%}" for rate in rates]
    print(f"| {name} | {len(found):,} | {found[:, 0].mean():.0%} | {' | '.join(cells)} |", flush=True)
    return found, [f"{name}: {column}" for column, rate in zip(COLUMNS, rates, strict=True) if rate > most]


def workers(count: int) -> Pool:
    if count > 1:
        os.environ.update(MEDGPU_THREADS="1", OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1")
    return multiprocessing.get_context("spawn").Pool(count)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rest", type=Path, default=Path(os.environ.get("MEDGPU_TEST_DATA", ""), "fmri", "rest"))
    parser.add_argument("--designs", type=int, default=125, help="for each resting scan and voxel size")
    parser.add_argument("--runs", type=int, default=1000, help="of each simulated kind")
    parser.add_argument("--only", default="", help="the simulated kinds whose names hold this text")
    parser.add_argument("--blur", type=float, default=BLUR, help="of the first kind's slow noise, in voxels")
    parser.add_argument("--permutations", type=int, default=PERMUTATIONS)
    parser.add_argument("--null-model", default="adaptive")
    parser.add_argument("--seed", type=int, default=10_000, help="the first; lower ones served to develop the test")
    parser.add_argument("--processes", type=int, default=1)
    parser.add_argument("--device", default="auto")
    given = parser.parse_args()
    scans = sorted(given.rest.glob("*_slice.nii.gz"))
    if given.designs and not scans:
        parser.error(f"{given.rest} has no resting scans. Give --rest, or --designs 0.")
    low, high = np.divide(stats.binom.interval(0.995, given.runs or 1, 0.05), given.runs or 1)
    print(f"The 99.5% binomial interval of a simulation is {low:.1%} to {high:.1%}.\n")
    print(f"| Data | Tests | Refused | {' | '.join(COLUMNS)} |\n|{'---|' * (len(COLUMNS) + 3)}")
    options = {"n_permutations": given.permutations, "null_model": given.null_model, "device": given.device}
    misses = []
    with workers(given.processes) as pool:

        def trials(name: str, source: Source, tests: Sequence[str], count: int) -> Iterable[list[float]]:
            return pool.imap(partial(trial, name, source, tests, options), range(given.seed, given.seed + count), 4)

        for name, maker in ({"Simulated": partial(simulated, blur=given.blur)} | CASES).items():
            if given.runs and given.only in name:
                tests = list(TESTS) if name in WITH_EVERY_TEST else ["t"]
                misses += row(name, trials(name, maker, tests, given.runs), high)[1]
        if given.designs:
            found = []
            for path, joined in ((path, joined) for path in scans for joined in (False, True)):
                name = path.name.removesuffix("_slice.nii.gz") + (", joined" if joined else "")
                found += row(name, trials(name, (path, joined), list(TESTS), given.designs), 1)[0].tolist()
            misses += row("Rest, pooled", found, MOST_ON_REST)[1]
    sys.exit(f"Above the error rate: {'; '.join(misses)}." if misses else 0)


if __name__ == "__main__":
    main()
