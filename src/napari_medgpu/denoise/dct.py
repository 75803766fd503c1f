"""The second stage: shrink the cosine transforms of small blocks, guided by the first result.

See docs/methods/denoising.md.
"""

import itertools
import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from napari_medgpu.compute import Array, blocks, in_threads, read_source, spans
from napari_medgpu.denoise.method import Box, Task
from napari_medgpu.denoise.pointwise import assign
from napari_medgpu.denoise.scales import variance_after

SIDE = 4
REACH = SIDE - 1
TRUSTED = 4.0
"""Where the first result's coefficient has this many times the noise's power, half of what it left out comes back."""
DOUBTED = 0.7
"""Where it has this many times the noise's power, half of it is kept."""
BASIS = np.array([[math.cos(math.pi * k * (i + 0.5) / SIDE) for i in range(SIDE)] for k in (0, 2, 3, 1)])
BASIS /= np.linalg.norm(BASIS, axis=1, keepdims=True)
"""In the order in which butterflies leave the coefficients."""

_THREADS = 128
_VOXELS_PER_TASK = 1 << 18
_GRID = np.dtype([("first", "i4", 4), ("count", "i4", 4)])
_CONSTANTS = np.dtype([("gain", "f4", (4, SIDE))] + [(name, "f4") for name in ("trusted", "doubted", "weight")])


def grid_offsets(n: int) -> list[tuple[int, ...]]:
    """Of 16 grids of blocks: along any two axes, every pair of offsets occurs once."""
    return [(a, b, a ^ b, a ^ (0, 2, 3, 1)[b])[:n] for a, b in itertools.product(range(SIDE), repeat=2)]


class Refiner:
    n_steps = 1

    def __init__(self, task: Task) -> None:
        self._task = task
        self._n = len(task.rates)
        gains = np.ones((4, SIDE))  # their product turns a coefficient into units of its noise
        gains[-self._n :] = [[variance_after(wave, row) ** -0.5 for wave in BASIS] for row in task.correlation]
        gains[-1] /= max(task.sigma, 1e-30)
        self._constants = np.array([(gains, TRUSTED**2, DOUBTED**2, 1 / SIDE**2)], _CONSTANTS)
        if task.backend.is_gpu:
            self._kernels = task.backend.load(read_source(Path(__file__).with_name("dct.cu")), DIMS=self._n)
        else:
            from napari_medgpu.compute.later_kernels import LaterKernels

            self._loops = LaterKernels(f"{__package__}.dct_cpu")

    def refine(
        self,
        image: Array,
        variance: Array | None,
        first: Array,
        wide: Box,
        box: Box,
        origin: Sequence[int],
        core: Array,
    ) -> None:
        """Fill `core` with `box` of the result. `first` is the box `wide` of the first result, `REACH` larger.

        `origin` is the tile's place in the whole image, to which the grids are fixed.
        """
        inner = tuple(slice(b.start - w.start, b.stop - w.start) for b, w in zip(box, wide, strict=True))
        assign(core, first[inner])
        places = self._task.backend.upload(self._places(image.shape, wide, box))
        sides = np.array([1] * (4 - self._n) + [SIDE] * self._n)
        starts = np.add(origin, [span.start for span in box])
        lengths = np.array(core.shape)
        for offsets in grid_offsets(self._n):
            before = (starts + (0, 0, *offsets)[-4:]) % sides  # voxels of the first block that lie before the box
            grid = np.array([(REACH - before, -(-(lengths + before) // sides))], _GRID)
            self._add_grid(image, variance, first, places, grid, core)

    def _places(self, shape: tuple[int, ...], wide: Box, box: Box) -> np.ndarray:
        """For the image, the first result and the core, along each axis: the offset in memory of each position from
        `REACH` before the box. Those outside the core are -1."""
        places = np.zeros((3, 4, max(span.stop - span.start for span in box) + 2 * REACH), np.int32)
        for axis, length in enumerate(shape):
            positions = np.arange(box[axis].start - REACH, box[axis].stop + REACH)
            folded = positions % length
            if axis != self._task.cyclic_axis:
                folded = np.where(positions // length % 2, length - 1 - folded, folded)
            for row, area in zip(places[:, axis], ([slice(0, n) for n in shape], wide, box), strict=True):
                stride = math.prod(span.stop - span.start for span in area[axis + 1 :])
                row[: len(folded)] = (folded - area[axis].start) * stride
            places[2, axis, :REACH] = places[2, axis, len(folded) - REACH :] = -1
        return places

    def _add_grid(
        self, image: Array, variance: Array | None, first: Array, places: Array, grid: np.ndarray, core: Array
    ) -> None:
        backend = self._task.backend
        count = int(grid["count"].prod())
        if backend.is_gpu:
            arguments = image, variance, first, places, places.shape[2], grid, self._constants, core
            self._kernels.launch("shrink_blocks", blocks(count * SIDE, _THREADS), _THREADS, *arguments)
            return
        loops = self._loops.module()
        gain, *constants = self._constants[0].item()
        gains = np.ravel(math.prod(np.ix_(*gain[-self._n :])))
        fields = image.ravel(), np.empty(0, np.float32) if variance is None else variance.ravel(), first.ravel()
        shared = places, grid["first"][0], grid["count"][0], gains, np.array(constants, np.float32), core.ravel()
        in_threads(
            lambda span: loops.shrink_blocks(span.start, span.stop, *fields, *shared, *loops.room_for(len(gains))),
            spans(count, _VOXELS_PER_TASK // len(gains)),
            lambda _: self._task.may_cancel(),
        )
