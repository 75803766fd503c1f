"""How much of a simulated activation each statistic finds at a family-wise error of 5%: the table in docs/subject.md.

python -m benchmarks.subject_power [--runs 20] [--device auto]
"""

import argparse
from typing import Any

import numpy as np

import napari_medgpu as mg
from benchmarks.subject_false_positives import simulated

SHAPE, VOLUMES, BLOCKS, PERMUTATIONS = (12, 24, 24), 120, "rest 20, task 20", 200
TESTS: dict[str, dict[str, Any]] = {
    "t, unsmoothed": {"fwhm": 0},
    "t, 4 mm": {"fwhm": 4},
    "t, 8 mm": {"fwhm": 8},
    "rCCA 2D, 8 mm": {"fwhm": 8, "statistic": "rcca"},
    "rCCA 3D, 8 mm": {"fwhm": 8, "statistic": "rcca", "basis": "3d"},
}
AMPLITUDES = {"Line within a slice": 1.5, "Line in any direction": 1.5, "Sheet": 1.0, "Ball": 0.8}


def region(name: str, rng: np.random.Generator) -> np.ndarray:
    """Lines and sheets are one voxel thick, at a random angle."""
    places = np.moveaxis(np.indices(SHAPE), 0, -1) - np.array(SHAPE) // 2
    axis = rng.normal(size=3) * (name != "Line within a slice", 1, 1)
    axis /= np.linalg.norm(axis)
    along, radius = places @ axis, np.linalg.norm(places, axis=-1)
    if name.startswith("Line"):
        return np.asarray((radius**2 - along**2 <= 0.6**2) & (radius <= 10))
    return np.asarray((np.abs(along) <= 0.5) & (radius <= 5.5) if name == "Sheet" else radius <= 3)


def trial(name: str, seed: int, device: str) -> list[tuple[float, int]]:
    """For each test, the share of the region that is significant, and the number of significant voxels outside it."""
    rng = np.random.default_rng(seed)
    bold, active = simulated(rng, VOLUMES, SHAPE), region(name, rng)
    design = mg.fmri.subject_test(bold, BLOCKS, fwhm=0, n_permutations=1, device=device).tables["design"]
    bold.data[:, active] += AMPLITUDES[name] * design[["task"]].to_numpy()
    found = [
        mg.fmri.subject_test(bold, BLOCKS, n_permutations=PERMUTATIONS, device=device, **options)["p_fwe"].data
        <= np.float32(0.05)
        for options in TESTS.values()
    ]
    return [(own[active].mean(), own[~active].sum()) for own in found]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=20)
    parser.add_argument("--device", default="auto")
    options = parser.parse_args()
    print(f"| Activation | {' | '.join(TESTS)} |\n|{'---|' * (len(TESTS) + 1)}")
    for name in AMPLITUDES:
        means = np.mean([trial(name, seed, options.device) for seed in range(options.runs)], axis=0)
        print(f"| {name} | {' | '.join(f'{share:.0%} ({beside:.0f})' for share, beside in means)} |", flush=True)


if __name__ == "__main__":
    main()
