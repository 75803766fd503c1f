"""Chooses among the poses of a nearly symmetric object, which all have a good quality."""

import math

import numpy as np

from napari_medgpu.register.linear.pair import Pair
from napari_medgpu.register.linear.patches import Model

_SYMMETRIC = 0.6  # of the best quality: if a turned fit reaches it, all rotations are searched
_RIVAL = 0.8  # of the best quality: such fits are compared at the finest step
_MOST_RIVALS = 6
_ALL_ROTATIONS = (180, 20)  # the largest and the step, in degrees
_CLEAR_GAIN = 0.3  # in one patch's squared correlation
_CLEAR_SCORE = 1.5  # standard deviations; the poses of a symmetric object differ by about 0.3


def best_pose(pair: Pair, best: np.ndarray, given: np.ndarray, model: Model) -> tuple[np.ndarray, bool]:
    """The finished fit, from the `best` so far or a turn of it, and whether another pose fits as well.

    Of poses that the images cannot tell apart, that which is turned least from `given` is taken.
    """
    fits = [best, *pair.turned(best, model)]
    qualities = [pair.quality(fit) for fit in fits]
    if max(qualities[1:], default=0) < _SYMMETRIC * qualities[0]:
        return pair.finish(best, model), False
    fits += [pair.choose(given[None], model), *pair.poses(given, model, *_ALL_ROTATIONS)]
    qualities += [pair.quality(fit) for fit in fits[len(qualities) :]]
    good = [fit for fit, quality in zip(fits, qualities, strict=True) if quality >= _RIVAL * max(qualities)]
    nearest = min(good, key=lambda fit: _turn(fit, given))
    rivals = [nearest]
    for index in np.argsort(np.negative(qualities), kind="stable")[: len(good)]:
        if len(rivals) < _MOST_RIVALS and all(pair.differ(fits[index], rival) for rival in rivals):
            rivals.append(fits[index])
    finished = np.array([pair.finish(rival, model) for rival in rivals])
    if len(finished) == 1:
        return finished[0], False
    agreements, crowding = pair.agreements(finished)
    leader = agreements[agreements.mean(axis=1).argmax()]
    tied = [fit for fit, own in zip(finished, agreements, strict=True) if not _is_better(leader, own, crowding)]
    winner = min(tied, key=lambda fit: _turn(fit, given))
    return winner, any(pair.differ(winner, fit) for fit in tied)


def _turn(matrix: np.ndarray, given: np.ndarray) -> float:
    """Grows with the angle between two matrices."""
    return float(np.linalg.norm(matrix[:3, :3] - given[:3, :3]))


def _is_better(first: np.ndarray, second: np.ndarray, crowding: float) -> bool:
    """A sign test of the patches that clearly prefer one fit. A small mark decides it, and interpolation does not."""
    wins = np.count_nonzero(first > second + _CLEAR_GAIN)
    losses = np.count_nonzero(second > first + _CLEAR_GAIN)
    return bool(wins - losses > _CLEAR_SCORE * math.sqrt((wins + losses) * crowding))
