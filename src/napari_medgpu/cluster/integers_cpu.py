"""Brute-force assignment by 16-bit integers, of which an x86 processor multiplies twice as many at once as floats.

It is the CPU's counterpart of the coarse pass in tensor_cores.py. Each point and centre, measured from the points'
mean, is scaled to a length of 32,000 and rounded. A score is |c|^2 / 2 - x.c, less a bound on its error, and where
several centres could then be the nearest, they are compared in float64.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import binding, ir
from numba import config, types
from numba.core import cgutils
from numba.extending import intrinsic

from napari_medgpu.cluster.loops_cpu import CpuScores
from napari_medgpu.cluster.points import Points
from napari_medgpu.compute import blocks, in_threads, spans
from napari_medgpu.compute.jit import compiled

_LANES, _GROUP = 16, 4  # the points and the centres whose products are held in registers
_LENGTH = 32_000  # so that a value fits in 16 bits, and a product in 31
_LEAST_CENTRES, _MOST_FEATURES = 8, 8192
_ROUNDING = 2.0**-21  # of the float32 arithmetic on a score
_FARTHEST, _NEVER = 1e15, 1e37
_WORK_PER_TASK = 1 << 30  # multiply-adds
STEP, WEIGHT, BIAS = range(3)
"""What is kept of a point or a centre: its value for a 1, its factor in the bound on the error, and |c|^2 / 2."""


def suit(points: Points, k: int) -> bool:
    is_in_range = k >= _LEAST_CENTRES and points.features <= _MOST_FEATURES
    return is_in_range and points.has_room(6 * points.features + 16) and has_avx2()


def has_avx2() -> bool:
    settings: Any = config
    if settings.CPU_NAME or settings.CPU_FEATURES is not None or not settings.ENABLE_AVX:
        return False  # Numba was told to compile for another processor
    try:
        return bool(binding.get_host_cpu_features().get("avx2"))
    except RuntimeError:  # LLVM cannot tell on this system
        return False


class Integers:
    """See `assignment.Chooser`."""

    name = "brute-force"

    def __init__(self, points: Points) -> None:
        self._points, (features, count) = points, points.whole.shape
        self._scale = math.ldexp(1, -math.frexp(points.reach.max())[1])
        self._rows, self._choices = np.empty((count, features), np.float32), np.empty(count, np.int32)
        self._pairs, self._terms = _room_for(count, features, _LANES)

        def pack(task: slice) -> None:
            self._rows[task] = points.whole[:, task].T
            _pack(self._rows, task.start, task.stop, points.mean, self._scale, False, self._pairs, self._terms)

        in_threads(pack, spans(count, _LANES * max(8, 8192 // features)), lambda _: points.progress.advance(0))

    def __call__(self, centres: np.ndarray) -> Callable[[np.ndarray], np.ndarray]:
        points, (k, features), centres = self._points, centres.shape, np.ascontiguousarray(centres)
        if np.abs(centres - points.mean).max() * self._scale > _FARTHEST:
            return CpuScores(points)(centres)
        pairs, terms = _room_for(k, features, _GROUP)
        terms[:, BIAS] = _NEVER
        _pack(centres, 0, k, points.mean, self._scale, True, pairs, terms)
        arguments = (self._pairs, self._terms, pairs, terms, self._rows, centres, self._choices)
        tasks = spans(points.count, _LANES * max(1, min(2048, _WORK_PER_TASK // (_LANES * k * features))))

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
    features, width = rows.shape[1], terms.shape[2]
    usual = 0.3 * math.sqrt(features) / _LENGTH  # |dx| / |x|; any value here gives a true bound
    values = np.empty(features)
    for row in range(start, stop):
        strip, lane, squares, lost = row // width, row % width, 0.0, 0.0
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
        terms[strip, STEP, lane], terms[strip, WEIGHT, lane] = step, 1.001 * weight
        terms[strip, BIAS, lane] = squares / 2 * (1 - _ROUNDING)


def _score_strip(typing: Any, x: Any, x_terms: Any, c: Any, c_terms: Any, scores: Any, ranks: Any) -> Any:
    """Fill a strip of points' (centres, lanes) scores, and as (3, lanes) the least, the next, and the least's centre.

    It is written as LLVM's vector instructions, since no loop of Numba's keeps a tile of sums in registers.
    """

    def emit(context: Any, build: Any, signature: Any, arguments: Any) -> Any:
        arrays = [
            context.make_array(kind)(context, build, x) for kind, x in zip(signature.args, arguments, strict=True)
        ]
        x, x_terms, c, c_terms, scores, ranks = (array.data for array in arrays)
        groups, pairs = cgutils.unpack_tuple(build, arrays[2].shape)[:2]
        word, single, index = ir.IntType(32), ir.FloatType(), groups.type
        words, floats = ir.VectorType(word, _LANES), ir.VectorType(single, _LANES)

        def at(data: Any, kind: Any, place: Any, times: int = 1, plus: int = 0) -> Any:
            return build.gep(
                build.bitcast(data, kind.as_pointer()), [build.add(build.mul(place, index(times)), index(plus))]
            )

        def spread(value: Any) -> Any:
            vector = build.insert_element(ir.VectorType(value.type, _LANES)(ir.Undefined), value, word(0))
            return build.shuffle_vector(vector, vector, words([0] * _LANES))

        eight, shorts = ir.VectorType(word, 8), ir.VectorType(ir.IntType(16), 16)
        multiply = cgutils.get_or_insert_function(
            build.module, ir.FunctionType(eight, [shorts] * 2), "llvm.x86.avx2.pmadd.wd"
        )

        def pair_products(left: Any, right: Any) -> Any:
            """Each word holds two integers. They are multiplied with the other word's, and added."""
            halves = [
                build.call(
                    multiply,
                    [build.bitcast(build.shuffle_vector(side, side, eight(part)), shorts) for side in (left, right)],
                )
                for part in (list(range(8)), list(range(8, 16)))
            ]
            return build.shuffle_vector(*halves, words(list(range(_LANES))))

        step, weight = (build.load(at(x_terms, floats, index(row)), align=4) for row in (STEP, WEIGHT))
        best, second, nearest = (cgutils.alloca_once_value(build, floats([math.inf] * _LANES)) for _ in range(3))
        sums = [cgutils.alloca_once(build, words) for _ in range(_GROUP)]
        with cgutils.for_range(build, groups) as group:
            for total in sums:
                build.store(words([0] * _LANES), total)
            with cgutils.for_range(build, pairs) as pair:
                values = build.load(at(x, words, pair.index), align=2)
                for n, total in enumerate(sums):
                    place = at(c, word, build.add(build.mul(group.index, pairs), pair.index), _GROUP, n)
                    products = pair_products(values, spread(build.load(place, align=2)))
                    build.store(build.add(build.load(total), products), total)
            for n, total in enumerate(sums):
                terms = [
                    spread(build.load(at(c_terms, single, group.index, 3 * _GROUP, row * _GROUP + n)))
                    for row in range(3)
                ]
                product = build.fmul(build.fmul(build.sitofp(build.load(total), floats), step), terms[STEP])
                score = build.fsub(build.fsub(terms[BIAS], product), build.fmul(weight, terms[WEIGHT]))
                build.store(score, at(scores, floats, group.index, _GROUP, n), align=4)
                so_far, runner_up = build.load(best), build.load(second)
                wins = build.fcmp_ordered("<", score, so_far)
                loser = build.select(build.fcmp_ordered(">", so_far, score), so_far, score)
                build.store(build.select(build.fcmp_ordered("<", loser, runner_up), loser, runner_up), second)
                build.store(build.select(wins, score, so_far), best)
                number = spread(build.sitofp(build.add(build.mul(group.index, index(_GROUP)), index(n)), single))
                build.store(build.select(wins, number, build.load(nearest)), nearest)
        for row, kept in enumerate((best, second, nearest)):
            build.store(build.load(kept), at(ranks, floats, index(row)), align=4)
        return context.get_dummy_value()

    return types.void(x, x_terms, c, c_terms, scores, ranks), emit


_score: Any = intrinsic(_score_strip)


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
    scores, ranks = np.empty((len(c) * _GROUP, _LANES), np.float32), np.empty((3, _LANES), np.float32)
    for first in range(start, stop, _LANES):
        strip = first // _LANES
        _score(x[strip], x_terms[strip], c, c_terms, scores, ranks)
        for lane in range(min(_LANES, stop - first)):
            choice = np.int32(ranks[2, lane])
            weight, bias = (
                c_terms[choice // _GROUP, WEIGHT, choice % _GROUP],
                c_terms[choice // _GROUP, BIAS, choice % _GROUP],
            )
            most = ranks[0, lane] + 2.01 * (x_terms[strip, WEIGHT, lane] * weight + _ROUNDING * bias)
            if ranks[1, lane] <= most:
                least = np.inf
                for centre in range(len(centres)):
                    if scores[centre, lane] <= most:
                        distance = _distance(rows[first + lane], centres[centre])
                        if distance < least:
                            least, choice = distance, np.int32(centre)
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
