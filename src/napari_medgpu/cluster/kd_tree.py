"""Hierarchical assignment (Hall and Hart 2004): groups of nearby points go down a kd-tree of the centres together.

The points are sorted once along a space-filling curve. A group skips a branch whose box is farther from each of its
points than that point's best centre so far, so the labels are those of brute force. Boxes are refitted to the centres
in every iteration, and which centres share a leaf is chosen anew ever more seldom, as they come to rest.
"""

from collections.abc import Callable
from pathlib import Path

import numpy as np

from napari_medgpu import compute
from napari_medgpu.cluster.points import IN_DOUBT, Points
from napari_medgpu.compute import Array

MOST_FEATURES = 12
LEAF = 8
POINTS_PER_THREAD = 2
_THREADS = 128
SLACK = 2.0**-19
"""Of a point's length plus a distance: more than float32 can get the difference of two distances wrong by."""

_NOWHERE = 1e18  # for the places in leaves that hold no centre
_SAMPLE = 1 << 16
_CPU_TASK = 1 << 16
_LEAST_K = {1: 128, 2: 256, 3: 512, 4: 1024, 5: 2048, 6: 8192}
"""By the number of features, from where the tree was measured to be faster than brute force."""
LEAST_GPU_WORK = 1 << 32
"""Pairs of a point and a centre. A GPU tries fewer by brute force in less time than it takes to refit the tree."""


def bytes_each(features: int) -> int:
    return 4 * features + 48


def wins(points: Points, k: int) -> bool:
    is_long = points.count * k >= LEAST_GPU_WORK * points.backend.is_gpu
    return is_long and k >= _LEAST_K.get(points.features, np.inf) and points.count >= 64 * k


class Tree:
    """See `assignment.Chooser`."""

    name = "kd-tree"

    def __init__(self, points: Points, k: int) -> None:
        backend = points.backend
        xp = points.backend.xp
        self._points = points
        self._leaves = 1 << (compute.blocks(k, LEAF) - 1).bit_length()
        self._calls = 0
        self._order = xp.argsort(_curve(points)).astype(np.int32)
        self._sorted = points.whole.take(self._order, axis=1)
        self._sorted -= points.single_mean[:, None]
        # The same choices twice: in the curve's order, to see which have changed, and in the points' own.
        self._last, self._choices = (xp.full(points.count, IN_DOUBT, np.int32) for _ in range(2))
        if backend.is_gpu:
            source = compute.read_source(Path(__file__).with_suffix(".cu"))
            self._gpu = backend.load(source, FEATURES=points.features, LEAF=LEAF, POINTS=POINTS_PER_THREAD)

    def __call__(self, centres: Array) -> Callable[[Array], Array]:
        points = self._points
        backend = self._points.backend
        xp = self._points.backend.xp
        if self._calls & (self._calls - 1) == 0 or self._calls % 32 == 0:
            self._members = backend.upload(_members(backend.download(centres), self._leaves), np.int32)
        self._calls += 1
        members = self._members
        centred = (centres - points.mean).astype(np.float32)
        both = xp.concatenate([centred, -centred], axis=1).take(members, axis=0)
        both = xp.where(members[:, None] < 0, np.float32(_NOWHERE), both).reshape(self._leaves, LEAF, -1)
        leaves = xp.ascontiguousarray(both[:, :, : points.features].transpose(0, 2, 1))
        # Node n has the children 2n and 2n + 1. Its box is its least values, and then its largest ones negated.
        boxes = backend.empty((2 * self._leaves, 2 * points.features))
        width = self._leaves
        boxes[width:] = both.min(axis=1)
        while width := width // 2:
            xp.minimum(
                boxes[2 * width : 4 * width : 2], boxes[2 * width + 1 : 4 * width : 2], out=boxes[width : 2 * width]
            )
        arguments = (self._sorted, self._order, boxes, leaves, members, SLACK, self._last, self._choices)

        def choose(values: Array) -> Array:
            if backend.is_gpu:
                grid = compute.blocks(points.count, POINTS_PER_THREAD * _THREADS)
                self._gpu.launch("descend", grid, _THREADS, points.count, self._leaves, *arguments)
                return self._choices
            from napari_medgpu.cluster.kd_tree_cpu import descend

            tasks = compute.spans(points.count, _CPU_TASK)
            backend.each(
                lambda task: descend(task.start, task.stop, *arguments), tasks, lambda _: points.progress.advance(0)
            )
            return self._choices

        return choose


def _curve(points: Points) -> Array:
    """Each point's place on Morton's curve through the features' quantiles, which outliers cannot squeeze together."""
    backend = points.backend
    xp = points.backend.xp
    features = points.features
    bits = min(12, 30 // features)
    sample = xp.sort(points.whole[:, :: max(1, points.count // _SAMPLE)], axis=1)
    edges = sample.take(xp.arange(1, 1 << bits) * sample.shape[1] >> bits, axis=1)
    spread = sum((np.arange(1 << bits) >> bit & 1) << bit * features for bit in range(bits))
    places = xp.zeros(points.count, np.int32)
    for f in range(features):
        places |= backend.upload(spread << f, np.int32).take(xp.searchsorted(edges[f], points.whole[f]))
    return places


def _members(centres: np.ndarray, leaves: int) -> np.ndarray:
    """The centres in the order of the leaves, and -1 for none. Each branch is halved across its widest feature."""
    members: np.ndarray = np.arange(leaves * LEAF)
    members[len(centres) :] = -1
    padded = np.vstack([centres, np.full(centres.shape[1], np.nan)]).T
    for level in range(leaves.bit_length() - 1):
        members = members.reshape(1 << level, -1)
        values = padded[:, members]
        widest = np.nan_to_num(np.fmax.reduce(values, axis=2) - np.fmin.reduce(values, axis=2)).argmax(axis=0)
        members = np.take_along_axis(members, values[widest, np.arange(1 << level)].argsort(axis=1), axis=1)
    return members.ravel()
