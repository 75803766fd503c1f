"""Brute-force assignment on the CPU, by the scores of a block of points at a time."""

from collections.abc import Callable

import numpy as np

from napari_medgpu.cluster.points import UNDERFLOW, Points
from napari_medgpu.compute import blocks, in_threads, spans, thread_count
from napari_medgpu.compute.jit import compiled, part

_SCORES = 1 << 16  # in one block, which stays in a core's own cache
_WORK_PER_TASK = 1 << 29  # multiply-adds
_MOST_WITHOUT_BLAS = 16  # centres; their products are so quick that threads would wait for the GIL between blocks
_WIDTH_WITHOUT_BLAS = 512
_LEAST_VALUES_PER_TASK = 1 << 18


class CpuScores:
    """See `assignment.Chooser` and scores.cu."""

    name = "brute-force"

    def __init__(self, points: Points) -> None:
        self._points = points

    def __call__(self, centres: np.ndarray) -> Callable[[np.ndarray], np.ndarray]:
        points = self._points
        k, features = centres.shape
        centred = centres - self._points.mean
        lengths, minus_twice = (np.ascontiguousarray(x, np.float32) for x in ((centred**2).sum(axis=1), -2 * centred))
        margins = np.float32(points.rounding), np.float32(UNDERFLOW)

        def choose(values: np.ndarray) -> np.ndarray:
            choices = np.empty(values.shape[1], np.int32)
            width = min(len(choices), max(256, _SCORES // max(k, features)))

            def work(task: slice) -> None:
                block = np.zeros((features, width), np.float32)
                scores = np.empty((k, width), np.float32)
                for start in range(task.start, task.stop, width):
                    stop = min(start + width, task.stop)
                    _centre(values, start, stop, points.single_mean, block)
                    np.dot(minus_twice, block, out=scores)
                    choices[start:stop] = _nearest(block, scores, lengths, *margins)[: stop - start]

            def work_without_blas(task: slice) -> None:
                _choose(values, task.start, task.stop, points.single_mean, minus_twice, lengths, *margins, choices)

            share = max(blocks(len(choices), 2 * thread_count()), _LEAST_VALUES_PER_TASK // max(k, features))
            tasks = spans(len(choices), width * max(1, min(share, _WORK_PER_TASK // (k * features)) // width))
            in_threads(
                work if k > _MOST_WITHOUT_BLAS else work_without_blas, tasks, lambda _: points.progress.advance(0)
            )
            return choices

        return choose


@compiled
def _choose(
    values: np.ndarray,
    start: int,
    stop: int,
    mean: np.ndarray,
    minus_twice: np.ndarray,
    lengths: np.ndarray,
    rounding: float,
    underflow: float,
    choices: np.ndarray,
) -> None:
    k, features = minus_twice.shape
    block = np.zeros((features, _WIDTH_WITHOUT_BLAS), np.float32)
    scores = np.zeros((k, _WIDTH_WITHOUT_BLAS), np.float32)
    for first in range(start, stop, _WIDTH_WITHOUT_BLAS):
        last = min(first + _WIDTH_WITHOUT_BLAS, stop)
        _centre(values, first, last, mean, block)
        _multiply(minus_twice, block, scores)
        nearest = _nearest(block, scores, lengths, rounding, underflow)
        for i in range(last - first):
            choices[first + i] = nearest[i]


@part
def _multiply(left: np.ndarray, right: np.ndarray, out: np.ndarray) -> None:
    whole = len(right) // 4 * 4
    for row in range(len(left)):
        for i in range(out.shape[1]):
            out[row, i] = 0
        for f in range(0, whole, 4):
            a, b, c, d = left[row, f], left[row, f + 1], left[row, f + 2], left[row, f + 3]
            for i in range(out.shape[1]):
                out[row, i] += a * right[f, i] + b * right[f + 1, i] + c * right[f + 2, i] + d * right[f + 3, i]
        for f in range(whole, len(right)):
            a = left[row, f]
            for i in range(out.shape[1]):
                out[row, i] += a * right[f, i]


@compiled
def _centre(values: np.ndarray, start: int, stop: int, mean: np.ndarray, block: np.ndarray) -> None:
    for f in range(len(values)):
        source = values[f, start:stop]
        out = block[f]
        centre = mean[f]
        for i in range(len(source)):
            out[i] = source[i] - centre


@compiled
def _nearest(
    block: np.ndarray, products: np.ndarray, lengths: np.ndarray, rounding: float, underflow: float
) -> np.ndarray:
    """Each point's best centre by float32 scores, or -1 where that is in doubt (see `nearest` in scores.cu)."""
    width = block.shape[1]
    best = np.full(width, np.inf, np.float32)
    second = np.full(width, np.inf, np.float32)
    choices = np.zeros(width, np.int32)
    length = np.zeros(width, np.float32)
    largest = np.float32(0)
    for centre in range(len(lengths)):
        row = products[centre]
        own_length = lengths[centre]
        largest = max(largest, own_length)
        index = np.int32(centre)
        for i in range(width):
            score = row[i] + own_length
            so_far = best[i]
            runner_up = second[i]
            loser = so_far if score < so_far else score
            choices[i] ^= (choices[i] ^ index) & -np.int32(score < so_far)  # a select would become a slow masked store
            best[i] = score if score < so_far else so_far
            second[i] = loser if loser < runner_up else runner_up
    for f in range(len(block)):
        row = block[f]
        for i in range(width):
            length[i] += row[i] * row[i]
    longest = np.sqrt(largest)
    for i in range(width):
        x = np.sqrt(length[i])
        c = min(longest, np.float32(1.01) * (x + np.sqrt(max(length[i] + best[i], np.float32(0)))))
        choices[i] |= -np.int32(not second[i] - best[i] > rounding * c * (c + x + x) + underflow)
    return choices
