"""The family-wise error of `fmri.group_test` on simulated studies with no effect: the table in docs/methods/group.md.

python -m benchmarks.false_positives [--studies 1000] [--device cpu] [--workers N]
"""

import argparse
import os
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from typing import Any

import numpy as np
from scipy import ndimage, stats

import napari_medgpu as mg

MAPS, SHAPE, SHUFFLES = 24, (18, 18, 18), 200
KINDS = ("voxel", "extent", "mass", "tfce")
SECOND_LOOK = 4
"""Of so many rates, some lie above the interval by chance. Such a row is judged on this many times the studies."""
_NORMAL = np.linspace(-6, 6, 241)
_GAMMA = stats.gamma.ppf(stats.norm.cdf(_NORMAL), 4)
Study = Callable[[np.random.Generator], tuple[Any, dict[str, Any]]]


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


def groups(
    sizes: list[int], spreads: list[float], *, covariates: int = 0, skewed: bool = False, sites: bool = False
) -> Study:
    """Groups that differ in size and SD, and not in mean. `skewed` errors have a skewness of -1."""
    group = np.repeat(range(len(sizes)), sizes)

    def draw(rng: np.random.Generator) -> tuple[np.ndarray, dict[str, Any]]:
        noise = fields(rng, len(group))
        if skewed:
            noise = 2 - np.interp(noise, _NORMAL, _GAMMA) / 2
        maps = noise * np.array(spreads)[group, None, None, None]
        table: dict[str, Any] = {"group": [f"g{number}" for number in group]}
        for number in range(covariates):
            table[f"x{number}"] = rng.normal(size=len(group)) + (group == 0)
            maps += np.multiply.outer(table[f"x{number}"], fields(rng, 1)[0])
        model = {"design": table, "formula": " + ".join(table), "contrasts": "group" if len(sizes) > 2 else "g0 - g1"}
        if sites:
            model["blocks"] = site = rng.permutation(len(group)) % 3
            maps += 2 * fields(rng, 3)[site]
        return maps, model

    return draw


def runs(counts: list[int], patients: int = 0) -> Study:
    """Maps that are named as a batch names them. Each subject has a random effect.

    With `patients`, the effects are skewed, and the first so many, who have 1.5 times the SD, are one of two groups.
    """

    def draw(rng: np.random.Generator) -> tuple[list[mg.Volume], dict[str, Any]]:
        maps = []
        effects = fields(rng, len(counts))
        if patients:
            effects = 2 - np.interp(effects, _NORMAL, _GAMMA) / 2
            effects[:patients] *= 1.5
        for subject, (count, own) in enumerate(zip(counts, effects, strict=True)):
            names = [f"sub-{subject}_run-{run}_effect" for run in range(count)]
            maps += [mg.Volume(own + noise, name=name) for noise, name in zip(fields(rng, count), names, strict=True)]
        if not patients:
            return maps, {}
        group = np.repeat(np.where(np.arange(len(counts)) < patients, "patients", "controls"), counts)
        return maps, {"design": {"group": group}, "formula": "group", "contrasts": "patients - controls"}

    return draw


def sessions(formula: str, contrast: str, visits: int = 2, *, dropouts: bool = False) -> Study:
    """A long table with no blocks: 8 patients and 16 controls, each with a level and a trend of its own.

    The patients vary twice as much.
    """

    def draw(rng: np.random.Generator) -> tuple[np.ndarray, dict[str, Any]]:
        subject, visit = np.divmod(np.arange(MAPS * visits), visits)
        kept = (visit == 0) | (subject % 4 != 0) | (not dropouts)
        subject, visit = subject[kept], visit[kept]
        maps = fields(rng, len(subject)) + fields(rng)[subject] + visit[:, None, None, None] * fields(rng)[subject]
        maps[subject < 8] *= 2
        table = {
            "subject": subject,
            "group": np.where(subject < 8, "patients", "controls"),
            "time": [f"t{number}" for number in visit],
            "age": rng.uniform(20, 70, MAPS)[subject] + visit,
        }
        return maps, {"design": table, "formula": formula, "contrasts": contrast}

    return draw


def regression(rng: np.random.Generator) -> tuple[np.ndarray, dict[str, Any]]:
    """A table with a heading and no formula, on maps whose mean is not zero."""
    return 3 + fields(rng), {"design": {"age": rng.uniform(20, 70, MAPS)}}


def severity(rng: np.random.Generator) -> tuple[np.ndarray, dict[str, Any]]:
    """A skewed score, with which the SD rises to three times its least."""
    score = rng.exponential(size=MAPS)
    return fields(rng) * (1 + 2 * score / score.max())[:, None, None, None], {"design": {"score": score}}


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
    yield "A table of ages, with no formula", regression
    for spread in (1.5, 3, 0.33):
        yield f"Groups of 10 and 30, the small one with {spread} times the SD", groups([10, 30], [spread, 1])
    yield "The same with 3 times the SD, 2 nuisance covariates", groups([10, 30], [3, 1], covariates=2)
    yield "The same with 3 times the SD, 3 sites as blocks", groups([10, 30], [3, 1], sites=True)
    yield "The same with one SD, skewed errors", groups([10, 30], [1, 1], skewed=True)
    yield "The same with 1.5 times the SD, skewed errors", groups([10, 30], [1.5, 1], skewed=True)
    for sizes in ([12, 12], [5, 10], [4, 30]):
        yield f"Groups of {sizes[0]} and {sizes[1]}, the first with 3 times the SD", groups(sizes, [3, 1])
    yield "F over groups of 8, 12 and 20 with SDs of 3, 1.5 and 1", groups([8, 12, 20], [3, 1.5, 1])
    yield "One sample, 2 runs a subject", runs([2] * 12)
    yield "One sample, 4 runs a subject", runs([4] * 12)
    yield "One sample, 1 to 4 runs a subject", runs([1, 2, 3, 4] * 3)
    yield "Long table: groups", sessions("group", "patients - controls")
    yield "Long table: groups, beside time and age", sessions("group + time + age", "patients - controls")
    yield "Long table: age, with dropouts", sessions("age", "age", dropouts=True)
    yield "Long table: time, with dropouts", sessions("group + time", "t1 - t0", dropouts=True)
    yield "Long table: F of group by time, 3 visits", sessions("group * time", "group:time", 3)
    yield "A skewed score, with which the SD triples", severity
    yield "Skewed groups of 10 and 30, 1 to 4 runs a subject", runs([1, 2, 3, 4] * 10, patients=10)


def false_positives(number: int, device: str, seed: int) -> list[bool]:
    """Whether one study of a row finds anything, by each kind of inference."""
    maps, model = [draw for _, draw in studies()][number](np.random.default_rng([number, seed, 1]))
    result = mg.fmri.group_test(maps, **model, inference=KINDS, n_permutations=SHUFFLES, seed=seed, device=device)
    return [result.summary[f"significant_{kind}"] > 0 for kind in KINDS]


def interval(studies: int) -> np.ndarray:
    return np.asarray(np.divide(stats.binom.interval(0.995, studies, 0.05), studies))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--studies", type=int, default=1000)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--workers", type=int, default=os.cpu_count(), help="processes, of one thread each")
    parser.add_argument("--rows", type=int, nargs="+", help="only these rows of the table, from 0")
    options = parser.parse_args()
    low, high = interval(options.studies)
    print(f"The 99.5% binomial interval is {low:.1%} to {high:.1%}.\n")
    print("| Design | Voxel | Extent | Mass | TFCE |\n|---|---|---|---|---|")
    valid = True
    os.environ.update(MEDGPU_THREADS="1", OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1")
    with ProcessPoolExecutor(options.workers, get_context("spawn")) as pool:
        for number, (name, _) in enumerate(studies()):
            if options.rows and number not in options.rows:
                continue
            simulate = partial(pool.map, partial(false_positives, number, options.device), chunksize=10)
            found = list(simulate(range(options.studies)))
            if np.mean(found, axis=0).max() > interval(options.studies)[1]:
                first = np.mean(found, axis=0).max()
                found += simulate(range(options.studies, SECOND_LOOK * options.studies))
                name += f" ({len(found):,} studies; the first {options.studies:,} gave up to {first:.1%})"
            rates = np.mean(found, axis=0)
            low, high = interval(len(found))
            valid &= bool((rates <= high).all())
            cells = [f"{rate:.1%}{' (above)' * bool(rate > high)}{' (below)' * bool(rate < low)}" for rate in rates]
            print(f"| {name} | {' | '.join(cells)} |", flush=True)
    sys.exit(0 if valid else "A test is too liberal.")


if __name__ == "__main__":
    main()
