"""Brute-force assignment by 16-bit integers, of which an x86 processor multiplies twice as many at once as floats.

It is the CPU's counterpart of the coarse pass in tensor_cores.py. Each point and centre, measured from the points'
mean, is scaled to a length of 32,000 and rounded. A score is |c|^2 / 2 - x.c, less a bound on its error, and where
several centres could then be the nearest, they are compared in float64.
"""

import math
from collections.abc import Callable

import numpy as np

from napari_medgpu.cluster.points import Points
from napari_medgpu.cluster.scores_cpu import CpuScores
from napari_medgpu.compute import blocks, in_threads, spans
from napari_medgpu.compute.jit import compiled
from napari_medgpu.compute.numba_internals.integer_scores import BIAS, GROUP, LANES, STEP, WEIGHT, has_avx2, score_strip

_LENGTH = 32_000  # so that a value fits in 16 bits, and a product in 31
_LEAST_CENTRES = 8
_MOST_FEATURES = 8192
_ROUNDING = 2.0**-21  # of the float32 arithmetic on a score
_FARTHEST = 1e15
_NEVER = 1e37
_WORK_PER_TASK = 1 << 30  # multiply-adds


def suit(points: Points, k: int) -> bool:
    is_in_range = k >= _LEAST_CENTRES and points.features <= _MOST_FEATURES
    return is_in_range and points.has_room(6 * points.features + 16) and has_avx2()


class Integers:
    """See `assignment.Chooser`."""

    name = "brute-force"

    def __init__(self, points: Points) -> None:
        self._points = points
        features, count = points.whole.shape
        self._scale = math.ldexp(1, -math.frexp(points.reach.max())[1])
        self._rows = np.empty((count, features), np.float32)
        self._choices = np.empty(count, np.int32)
        self._pairs, self._terms = _room_for(count, features, LANES)

        def pack(task: slice) -> None:
            self._rows[task] = points.whole[:, task].T
            _pack(self._rows, task.start, task.stop, points.mean, self._scale, False, self._pairs, self._terms)

        in_threads(pack, spans(count, LANES * max(8, 8192 // features)), lambda _: points.progress.advance(0))

    def __call__(self, centres: np.ndarray) -> Callable[[np.ndarray], np.ndarray]:
        points = self._points
        k, features = centres.shape
        centres = np.ascontiguousarray(centres)
        if np.abs(centres - points.mean).max() * self._scale > _FARTHEST:
            return CpuScores(points)(centres)
        pairs, terms = _room_for(k, features, GROUP)
        terms[:, BIAS] = _NEVER
        _pack(centres, 0, k, points.mean, self._scale, True, pairs, terms)
        arguments = (self._pairs, self._terms, pairs, terms, self._rows, centres, self._choices)
        tasks = spans(points.count, LANES * max(1, min(2048, _WORK_PER_TASK // (LANES * k * features))))

        def choose(values: np.ndarray) -> np.ndarray:
            in_threads(
                lambda task: _choose(task.start, task.stop, *arguments), tasks, lambda _: points.progress.advance(0)
            )
            return self._choices

        return choose


def _room_for(count: int, features: int, width: int) -> tuple[np.ndarray, np.ndarray]:
    strips = blocks(count, width)
    return np.zeros((strips, blocks(features, 2), width, 2), np.int16), np.zeros((strips, 3, width), np.float32)


@compiled
def _pack(
    rows: np.ndarray,
    start: int,
    stop: int,
    mean: np.ndarray,
    scale: float,
    is_centre: bool,
    pairs: np.ndarray,
    terms: np.ndarray,
) -> None:
    """The error of a product is at most |dx| |c| + |x| |dc|, and the product of the two weights is no less."""
    features = rows.shape[1]
    width = terms.shape[2]
    usual = 0.3 * math.sqrt(features) / _LENGTH  # |dx| / |x|; any value here gives a true bound
    values = np.empty(features)
    for row in range(start, stop):
        strip = row // width
        lane = row % width
        squares = 0.0
        lost = 0.0
        for f in range(features):
            values[f] = (rows[row, f] - mean[f]) * scale
            squares += values[f] * values[f]
        length = math.sqrt(squares) + 1e-12  # shorter ones would be denormal in float32's products
        step = np.float32(length / _LENGTH)
        for f in range(features):
            pairs[strip, f // 2, lane, f % 2] = whole = np.rint(values[f] / step)
            lost += (values[f] - whole * step) ** 2
        lost = math.sqrt(lost)
        weight = lost + (usual + _ROUNDING) * length if is_centre else max(length + lost, lost / usual)
        terms[strip, STEP, lane] = step
        terms[strip, WEIGHT, lane] = 1.001 * weight
        terms[strip, BIAS, lane] = squares / 2 * (1 - _ROUNDING)


@compiled
def _choose(
    start: int,
    stop: int,
    x: np.ndarray,
    x_terms: np.ndarray,
    c: np.ndarray,
    c_terms: np.ndarray,
    rows: np.ndarray,
    centres: np.ndarray,
    choices: np.ndarray,
) -> None:
    scores = np.empty((len(c) * GROUP, LANES), np.float32)
    ranks = np.empty((3, LANES), np.float32)
    for first in range(start, stop, LANES):
        strip = first // LANES
        score_strip(x[strip], x_terms[strip], c, c_terms, scores, ranks)
        for lane in range(min(LANES, stop - first)):
            choice = np.int32(ranks[2, lane])
            weight = c_terms[choice // GROUP, WEIGHT, choice % GROUP]
            bias = c_terms[choice // GROUP, BIAS, choice % GROUP]
            most = ranks[0, lane] + 2.01 * (x_terms[strip, WEIGHT, lane] * weight + _ROUNDING * bias)
            if ranks[1, lane] <= most:
                least = np.inf
                for centre in range(len(centres)):
                    if scores[centre, lane] <= most:
                        distance = _distance(rows[first + lane], centres[centre])
                        if distance < least:
                            least = distance
                            choice = np.int32(centre)
            choices[first + lane] = choice


@compiled
def _distance(point: np.ndarray, centre: np.ndarray) -> float:
    """In four sums, which need not wait for each other."""
    a = b = c = d = 0.0
    for quad in range(len(point) // 4):
        a += (point[4 * quad] - centre[4 * quad]) ** 2
        b += (point[4 * quad + 1] - centre[4 * quad + 1]) ** 2
        c += (point[4 * quad + 2] - centre[4 * quad + 2]) ** 2
        d += (point[4 * quad + 3] - centre[4 * quad + 3]) ** 2
    for f in range(len(point) // 4 * 4, len(point)):
        a += (point[f] - centre[f]) ** 2
    return a + b + c + d
