"""The family-wise error of `fmri.group_test` on simulated studies with no effect: the table in docs/group.md.

python -m benchmarks.false_positives [--studies 1000] [--device auto]
"""

import argparse
import sys
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from scipy import ndimage, stats

import napari_medgpu as mg

MAPS, SHAPE, SHUFFLES = 24, (18, 18, 18), 200
KINDS = ("voxel", "extent", "mass", "tfce")
Study = Callable[[np.random.Generator], tuple[np.ndarray, dict[str, Any]]]


def fields(rng: np.random.Generator, count: int = MAPS) -> np.ndarray:
    """Smooth noise of variance 1."""
    noise = ndimage.gaussian_filter(rng.standard_normal((count, *SHAPE), np.float32), (0, 1.2, 1.2, 1.2), mode="wrap")
    return np.asarray(noise / noise.std())


def study(
    tested: np.ndarray,
    fixed: np.ndarray | None,
    nuisance: bool,
    shared: np.ndarray | None = None,
    of_shared: bool = False,
    **options: Any,
) -> Study:
    """`fixed` columns have real effects, as do two nuisance covariates, one of which follows what is tested.

    Maps with the same value in `shared` have a random effect in common that the design leaves out. With `of_shared`,
    they have their covariates in common too.
    """

    def draw(rng: np.random.Generator) -> tuple[np.ndarray, dict[str, Any]]:
        others = np.empty((MAPS, 0)) if fixed is None else fixed
        if nuisance:
            covariates = rng.normal(size=(MAPS, 2))
            covariates[:, 0] += tested[:, 0] - tested[:, 0].mean()
            if of_shared and shared is not None:
                covariates = (shared[:, None] == shared) @ covariates / np.bincount(shared)[shared, None]
            others = np.hstack([others, covariates - covariates.mean(axis=0)])
        maps = fields(rng)
        if others.size:
            maps = maps + 2 * np.tensordot(others, fields(rng, others.shape[1]), 1)
        if shared is not None:
            maps = maps + fields(rng, shared.max() + 1)[shared]
        weights = np.eye(tested.shape[1], tested.shape[1] + others.shape[1])
        contrasts = {"tested": weights if len(weights) > 1 else weights[0]}
        return maps, {"design": np.hstack([tested, others]), "contrasts": contrasts, **options}

    return draw


def studies() -> Iterator[tuple[str, Study]]:
    rows, ones = np.arange(MAPS)[:, None], np.ones((MAPS, 1))
    pairs, halves = rows[:, 0] // 2, (rows < MAPS // 2) * 1.0
    whole = {"shared": pairs, "blocks": pairs, "whole_blocks": True}
    for nuisance in (False, True):
        suffix = ", 2 nuisance covariates" * nuisance
        yield f"One sample{suffix}", study(ones, None, nuisance)
        yield f"Two samples{suffix}", study(halves, ones, nuisance)
        yield f"Paired, within blocks{suffix}", study(rows % 2, np.eye(MAPS // 2)[pairs], nuisance, blocks=pairs)
        name = f"Two samples of pairs, whole blocks{suffix}{' that vary within pairs' * nuisance}"
        yield name, study(halves, ones, nuisance, **whole)
    yield "F over three groups, 2 nuisance covariates", study((rows % 3 == [0, 1]) * 1.0, ones, True)
    yield "One sample, two-sided, variance smoothing", study(ones, None, False, two_sided=True, variance_fwhm=4)
    yield "One sample of pairs, whole blocks flipped", study(ones, None, False, **whole)
    for tested, fixed, name in ((halves, ones, "Two samples"), (ones, None, "One sample")):
        yield (
            f"{name} of pairs, whole blocks, 2 nuisance covariates of the pairs",
            study(tested, fixed, True, of_shared=True, **whole),
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--studies", type=int, default=1000)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--rows", type=int, nargs="+", help="only these rows of the table, from 0")
    options = parser.parse_args()
    low, high = np.divide(stats.binom.interval(0.995, options.studies, 0.05), options.studies)
    print(f"The 99.5% binomial interval is {low:.1%} to {high:.1%}.\n")
    print("| Design | Voxel | Extent | Mass | TFCE |\n|---|---|---|---|---|")
    valid = True
    for number, (name, draw) in enumerate(studies()):
        if options.rows and number not in options.rows:
            continue
        errors = np.zeros(len(KINDS))
        for seed in range(options.studies):
            maps, model = draw(np.random.default_rng([number, seed, 1]))
            result = mg.fmri.group_test(
                maps, **model, inference=KINDS, n_permutations=SHUFFLES, seed=seed, device=options.device
            )
            errors += [result.summary[f"significant_{kind}"] > 0 for kind in KINDS]
        rates = errors / options.studies
        valid &= bool((rates <= high).all())
        cells = [f"{rate:.1%}{' (above)' * bool(rate > high)}{' (below)' * bool(rate < low)}" for rate in rates]
        print(f"| {name} | {' | '.join(cells)} |", flush=True)
    sys.exit(0 if valid else "A test is too liberal.")


if __name__ == "__main__":
    main()
