"""The live map's threshold, which allows for a look after every volume (docs/methods/realtime.md)."""

from functools import lru_cache

import numpy as np

from napari_medgpu.fmri.realtime.plan import Plan
from napari_medgpu.stats.glm import Model
from napari_medgpu.stats.inference import ALPHA

_ROUNDS = 3  # the number of looks changes little with the threshold, so the two settle at once


def threshold_for(plan: Plan, model: Model, voxels: int) -> float:
    """Bonferroni's over the voxels. That of a prewhitened fit also covers all the looks, and both signs of t."""
    p = ALPHA / max(voxels, 1)
    if not plan.is_prewhitened:
        return model.statistic_at(p)
    p = p_for_each_look(p, plan.paradigm.timing.volumes, model.rank)
    return model.statistic_at(p if model.is_f else p / 2)


@lru_cache(maxsize=16)
def p_for_each_look(p: float, volumes: int, rank: int) -> float:
    """The level at which a contrast of this rank, tested after each volume, errs at some time with a chance of `p`."""
    from scipy import special

    each = p
    for _ in range(_ROUNDS):
        each = p / _independent_looks(float(special.chdtri(rank, each)), volumes)
    return each


def _independent_looks(chi_square: float, volumes: int) -> float:
    """How many separate tests a repeated significance test amounts to (Siegmund 1985, Sequential Analysis, chapter 4).

    A volume moves the statistic less the more came before it, so a late look adds only part of a test.
    """
    from scipy import special

    half_step = np.sqrt(chi_square / np.arange(1, volumes + 1)) / 2
    below = special.ndtr(half_step)
    density = np.exp(-(half_step**2) / 2) / np.sqrt(2 * np.pi)
    overshoot = (below - 0.5) / half_step / (half_step * below + density)  # Siegmund and Yakir's form of nu
    return 1 + float((2 * half_step**2 * overshoot)[1:].sum())
