"""How much of a simulated activation each statistic finds at a family-wise error of 5%.

See docs/methods/subject.md.

python -m benchmarks.subject_power [--runs 20] [--processes N] [--device auto]
"""

import argparse
from functools import partial
from typing import Any

import numpy as np

import napari_medgpu as mg
from benchmarks.subject_false_positives import workers
from benchmarks.subject_nulls import physiological, simulated

SHAPE, VOLUMES, BLOCKS, PERMUTATIONS = (12, 24, 24), 120, "rest 20, task 20", 200
TESTS: dict[str, dict[str, Any]] = {
    "t, unsmoothed": {"fwhm": 0},
    "t, 4 mm": {"fwhm": 4},
    "t, 8 mm": {"fwhm": 8},
    "rCCA 2D, 8 mm": {"fwhm": 8, "statistic": "rcca"},
    "rCCA 3D, 8 mm": {"fwhm": 8, "statistic": "rcca", "basis": "3d"},
}
AMPLITUDES = {"Line within a slice": 1.5, "Line in any direction": 1.5, "Sheet": 1.0, "Ball": 0.8}
TRS, AMPLITUDE_BY_TR = (0.4, 0.5, 0.72, 1, 2, 3), 0.45


def region(name: str, rng: np.random.Generator) -> np.ndarray:
    """Lines and sheets are one voxel thick, at a random angle."""
    places = np.moveaxis(np.indices(SHAPE), 0, -1) - np.array(SHAPE) // 2
    axis = rng.normal(size=3) * (name != "Line within a slice", 1, 1)
    axis /= np.linalg.norm(axis)
    along, radius = places @ axis, np.linalg.norm(places, axis=-1)
    if name.startswith("Line"):
        return np.asarray((radius**2 - along**2 <= 0.6**2) & (radius <= 10))
    return np.asarray((np.abs(along) <= 0.5) & (radius <= 5.5) if name == "Sheet" else radius <= 3)


def add_activity(bold: mg.Volume, active: np.ndarray, amplitude: float) -> None:
    corner = bold.with_data(bold.data[:, :1, :2, :2])
    design = mg.fmri.subject_test(corner, BLOCKS, fwhm=0, n_permutations=1, as_is=True, device="cpu").tables["design"]
    bold.data[:, active] += amplitude * design[["task"]].to_numpy()


def trial(name: str, device: str, seed: int) -> list[tuple[float, int]]:
    """For each test, the share of the region that is significant, and the number of significant voxels outside it."""
    rng = np.random.default_rng(seed)
    bold, active = simulated(rng, VOLUMES, SHAPE), region(name, rng)
    add_activity(bold, active, AMPLITUDES[name])
    found = [
        mg.fmri.subject_test(bold, BLOCKS, n_permutations=PERMUTATIONS, device=device, **options)["p_fwe"].data
        <= np.float32(0.05)
        for options in TESTS.values()
    ]
    return [(own[active].mean(), own[~active].sum()) for own in found]


def trial_at(tr: float, device: str, seed: int) -> list[float]:
    """The share of a ball that the defaults find among breathing and pulse: by permutation, and by Bonferroni."""
    rng = np.random.default_rng(seed)
    bold, active = physiological(rng, tr, SHAPE), region("Ball", rng)
    add_activity(bold, active, AMPLITUDE_BY_TR)
    result = mg.fmri.subject_test(bold, BLOCKS, n_permutations=PERMUTATIONS, device=device)
    return [(result[name].data[active] <= np.float32(0.05)).mean() for name in ("p_fwe", "p_parametric_bonferroni")]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=20)
    parser.add_argument("--processes", type=int, default=1)
    parser.add_argument("--device", default="auto")
    options = parser.parse_args()
    with workers(options.processes) as pool:
        print(f"| Activation | {' | '.join(TESTS)} |\n|{'---|' * (len(TESTS) + 1)}")
        for name in AMPLITUDES:
            means = np.mean(pool.map(partial(trial, name, options.device), range(options.runs)), axis=0)
            print(f"| {name} | {' | '.join(f'{share:.0%} ({beside:.0f})' for share, beside in means)} |", flush=True)
        print("\n| TR | By permutation | By Bonferroni |\n|---|---|---|")
        for tr in TRS:
            means = np.mean(pool.map(partial(trial_at, tr, options.device), range(options.runs)), axis=0)
            print(f"| {tr:g} s | {' | '.join(f'{share:.0%}' for share in means)} |", flush=True)


if __name__ == "__main__":
    main()
