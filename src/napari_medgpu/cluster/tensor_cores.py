"""Brute-force assignment on tensor cores, with the labels of float64.

Each value is split once into a high and a low float16 half. A coarse pass multiplies the high halves alone. The points
that it leaves in doubt get a fine pass, which adds the two mixed products and so is as good as float32. Those that are
still in doubt are decided in float64, among the few centres that could win. Every score is lowered by a bound on its
own error, so a centre is ruled out only where that is certain.
"""

import math
from collections.abc import Callable
from pathlib import Path

import numpy as np

from napari_medgpu.cluster.points import Points
from napari_medgpu.compute import Array, Kernels, blocks, read_source

MOST_RESIDENT_CHUNKS = 4
"""Up to so many chunks, a warp keeps its points in registers and meets every centre. Beyond, warps divide them."""
STAGED_FROM = 1 << 14
"""From so many values in the centres, Hopper's coarse pass multiplies them from shared memory."""
_WARP, _GROUP, _TILE = 32, 32, 16  # a warp scores tiles of 16 points against groups of 32 centres
_LEAST_FEATURES = 6
_MOST_FEATURES = 8192
_LEAST_CENTRES = 24
_MOST_SHARING = 8  # warps, whose 32 slots fill a word
_PACKERS = 128
_DECIDING_WARPS = (4, 16)  # in a block: one for each group, within these
_REACH_BITS = 8  # values are scaled to under 2^8, so that centres far outside them still fit in float16
_COARSE_FROM = 33  # features; with fewer, comparing the scores takes longer than the fine pass's products
_COARSE_RETRY = 16
_TILES, _WARPS = 2, 4  # in a warp; and in a block, where they do not divide the centres


def suit(points: Points, k: int) -> bool:
    is_in_range = _LEAST_FEATURES <= points.features <= _MOST_FEATURES and k >= _LEAST_CENTRES
    return is_in_range and points.has_room(4 * (points.features + 32) + 32)


class TensorCores:
    """See `assignment.Chooser` and tensor_cores.cu."""

    name = "brute-force"

    def __init__(self, points: Points, k: int) -> None:
        backend = points.backend
        features = points.features
        count = points.count
        self._points = points
        self._backend = backend
        self._k = k
        self._steps = 1 if features <= 16 else 2
        self._chunks = chunks = blocks(features, 16 * self._steps)
        is_resident = chunks <= MOST_RESIDENT_CHUNKS
        self._groups = blocks(k, _GROUP * (1 if is_resident else _MOST_SHARING))
        has_coarse = features >= _COARSE_FROM
        is_staged = is_resident and has_coarse and k * features >= STAGED_FROM and backend.has_warpgroups()
        self._groups += is_staged and self._groups % 2
        self._sharing = blocks(k, _GROUP * self._groups)
        warps = _WARPS if is_resident else 1
        self._per_block = _TILE * _TILES * warps
        self._threads = _WARP * warps * self._sharing
        defines = {"STEPS": self._steps, "CHUNKS": chunks * is_resident, "TILES": _TILES, "WARPS": warps}
        defines |= {"SHARING": self._sharing, "OCCUPANCY": 4 if self._steps == 1 else 2}
        source = read_source(Path(__file__).with_suffix(".cu"))
        self._fine = backend.load(source, FINE=True, STAGED=False, **defines)
        self._coarse = backend.load(source, FINE=False, STAGED=is_staged, **defines) if has_coarse else None

        # In units of 2^-24: the split 12, centring and the bias 6, and 4 for each product that a tensor core truncates
        # into a running sum. With many chunks, the fine pass adds each one's sum with rounding.
        products = chunks * self._steps
        fine = 4 * 3 * products if is_resident else 4 * 3 * self._steps + 2 * math.sqrt(chunks)
        self._errors = [(18 + units) * 2.0**-24 for units in (4 * products, fine)]
        self._scale = math.ldexp(1, min(100, _REACH_BITS - math.frexp(points.reach.max())[1]))

        rows = 8 * blocks(count, 8)
        self._pieces = self._room_for(rows)
        self._lengths = backend.empty((2, rows))
        self._fine.launch(
            "pack_points", blocks(4 * rows, _PACKERS), _PACKERS,
            points.whole, count, features, points.single_mean, self._scale, chunks, rows, self._pieces, self._lengths,
        )  # fmt: skip
        self._choices = backend.empty(count, np.int32)
        self._warnings = backend.empty((2 if self._coarse else 1, count, 2), np.int32)
        self._tallies = backend.xp.zeros((2, 1), np.int32)
        self._without_coarse = 0

    def _room_for(self, rows: int) -> Array:
        return self._backend.empty(rows * self._chunks * 16 * self._steps, np.uint32)

    def __call__(self, centres: Array) -> Callable[[Array], Array]:
        points = self._points
        backend = self._backend
        rows = self._groups * self._sharing * _GROUP
        centres = backend.xp.ascontiguousarray(centres)
        pieces = self._room_for(rows)
        terms = backend.empty((2, rows, 2))
        self._fine.launch(
            "pack_centres", rows, _WARP,
            centres, self._k, points.features, points.mean, self._scale, self._chunks, self._groups,
            *self._errors, pieces, terms,
        )  # fmt: skip
        filling = 16 * backend.multiprocessors

        def screen(kernels: Kernels, level: int, is_listed: bool) -> None:
            """Level 0 is coarse and 1 is fine. The coarse pass's warnings are the last of the lists."""
            grid = blocks(points.count, self._per_block)
            kernels.launch(
                "screen", min(grid, filling) if is_listed else grid, self._threads,
                self._pieces, self._lengths[level], points.count, self._chunks,
                *((self._warnings[-1], self._tallies[0]) if is_listed else (None, None)),
                pieces, terms[level], self._groups, self._errors[level],
                self._choices, self._warnings[level - 1], self._tallies[level],
            )  # fmt: skip

        def choose(values: Array) -> Array:
            is_coarse = self._coarse_pays()
            self._tallies.fill(0)
            if is_coarse and self._coarse:
                screen(self._coarse, 0, False)
            screen(self._fine, 1, is_coarse)
            self._fine.launch(
                "decide", min(points.count, filling), _WARP * int(np.clip(self._groups, *_DECIDING_WARPS)),
                values, points.count, points.features, centres, self._k, self._groups,
                self._warnings[0], self._tallies[1], self._choices,
                shared=4 * points.features,
            )  # fmt: skip
            return self._choices

        return choose

    def _coarse_pays(self) -> bool:
        """Not for a while after it has left most points in doubt, as where close centres lie far from the mean."""
        if self._coarse is None:
            return False
        if not self._without_coarse and self._backend.download(self._tallies)[0, 0] > self._points.count // 2:
            self._without_coarse = _COARSE_RETRY
        self._without_coarse = max(0, self._without_coarse - 1)
        return not self._without_coarse
