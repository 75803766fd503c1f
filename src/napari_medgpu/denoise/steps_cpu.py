"""The steps of the multi-scale filter on the CPU; their loops are in loops_cpu.py.

The unit of work is a (y, x) slice. A box limits only which slices are computed.
"""

from collections.abc import Callable, Sequence
from functools import lru_cache

import numpy as np

from napari_medgpu.compute import blocks, in_threads, spans, thread_count
from napari_medgpu.denoise import loops_cpu as loops
from napari_medgpu.denoise import scales
from napari_medgpu.denoise.method import Box
from napari_medgpu.denoise.pointwise import assign, pointwise
from napari_medgpu.denoise.scales import Band

_LEAST_VOXELS_PER_TASK = 1 << 17
_MOST_VOXELS_PER_TASK = 1 << 21
_TASKS_PER_THREAD = 2  # handing over a small task takes as long as blurring it
_NO_ROOM = (0,)  # has `filter_along` leave out its first pass, along y


class CpuSteps:
    """See `multiscale.Steps`."""

    def __init__(self, rates: list[float], cyclic_axis: int, may_cancel: Callable[[], None]) -> None:
        self._cyclic_axis = cyclic_axis
        self._may_cancel = may_cancel
        self._threads = thread_count()
        self._halfway = np.empty(0, np.float32)
        self._first = np.outer(rates, scales.FIRST_DERIVATIVE)
        self._second = np.outer(np.square(rates), -np.pad(scales.SECOND_DERIVATIVE, 1))

    def blur_outer(self, source: np.ndarray, target: np.ndarray, taps: np.ndarray, box: Box) -> None:
        stencil = self._stencil(source, taps)
        if len(taps) == 4:
            if self._halfway.size < source.size:
                self._halfway = np.empty(source.size, np.float32)
            halfway = self._halfway[: source.size].reshape(source.shape)
            reach = taps.shape[1] // 2
            deeper = slice(max(0, box[1].start - reach), min(source.shape[1], box[1].stop + reach))
            self._run(loops.filter_along, (box[0], deeper), source, halfway[None], 0, stencil, room=_NO_ROOM)
            source = halfway
        self._run(loops.filter_along, box, source, target[None], 1, stencil, room=_NO_ROOM)

    def blur_inner(self, source: np.ndarray, target: np.ndarray, taps: np.ndarray, box: Box) -> None:
        self._run(
            loops.filter_along, box, source, target[None], loops.X, self._stencil(source, taps), room=[_area(source)]
        )

    def gradient(self, image: np.ndarray, gradient: np.ndarray, box: Box) -> None:
        stencil = self._stencil(image, self._first)
        self._run(loops.filter_along, box, image, gradient, 4 - len(gradient), stencil, room=_NO_ROOM)

    def tensor(
        self,
        image: np.ndarray,
        gradient: np.ndarray,
        variance: np.ndarray | None,
        tensor: np.ndarray,
        band: Band,
        box: Box,
    ) -> None:
        gains = tuple(_single([band.gradient_gain, band.hessian_gain, scales.STRONGEST])), _single(band.axis_gains)
        relative = np.empty((0,) * 4, np.float32) if variance is None else variance
        stencils = self._stencil(image, self._first), self._stencil(image, self._second)
        room = [slices * _area(image) for slices in (len(tensor) + len(gradient) + 1, 1, 1)]
        self._run(loops.tensor, box, image, gradient, relative, tensor, *stencils, *gains, room=room)

    def mix(self, image: np.ndarray, weight: float, other: np.ndarray, other_weight: float, box: Box) -> None:
        def mix(image: np.ndarray, other: np.ndarray) -> None:
            image *= weight
            image += other_weight * other

        pointwise(mix, image[box[:2]], other[box[:2]])

    def steer(self, tensor: np.ndarray, taps: np.ndarray, gradient: np.ndarray, diagonal: np.ndarray, box: Box) -> None:
        constants = _single([1 / scales.THRESHOLD, scales.ROUNDING])
        area = _area(tensor)
        room = [area, len(tensor) * area + loops.LANES, 20 * loops.LANES, 4 * loops.LANES, loops.LANES]
        self._run(loops.steer, box, tensor, self._stencil(tensor, taps), gradient, diagonal, *constants, room=room)

    def diffuse(
        self,
        image: np.ndarray,
        flux: np.ndarray,
        diagonal: np.ndarray,
        weight: float,
        start: np.ndarray | None,
        core: np.ndarray,
        box: Box,
    ) -> None:
        if start is not None:
            assign(core, start[box])
        stencil = self._stencil(image, self._first, is_flux=True)
        corner = tuple(int(span.start) for span in box)
        halves = _single(self._second[:, 1] / 2)
        arguments = image, flux, diagonal, stencil, halves, np.float32(weight), core, corner
        self._run(loops.diffuse, box, *arguments, room=[_area(image)] * 3)

    def _stencil(self, field: np.ndarray, taps: np.ndarray, *, is_flux: bool = False) -> loops.Stencil:
        return _stencil(field.shape[-4:], tuple(map(tuple, taps.tolist())), self._cyclic_axis, is_flux)

    def _run(
        self, kernel: Callable[..., None], box: Box, field: np.ndarray, *arguments: object, room: Sequence[int]
    ) -> None:
        """`room` has the lengths of each task's `loops.Room`."""
        slices = np.mgrid[box[:2]].reshape(2, -1).T.copy()
        area = _area(field)
        share = blocks(len(slices), _TASKS_PER_THREAD * self._threads)
        size = min(max(share, _LEAST_VOXELS_PER_TASK // area), _MOST_VOXELS_PER_TASK // area)

        def work(task: slice) -> None:
            kernel(slices[task], field, *arguments, tuple(np.zeros(length, np.float32) for length in room))

        in_threads(work, spans(len(slices), max(1, size)), lambda _: self._may_cancel())


def _area(field: np.ndarray) -> int:
    return int(field.shape[-2] * field.shape[-1])


def _single(values: object) -> np.ndarray:
    return np.array(values, np.float32)


@lru_cache(maxsize=16)
def _stencil(
    shape: tuple[int, ...], taps: tuple[tuple[float, ...], ...], cyclic_axis: int, is_flux: bool
) -> loops.Stencil:
    """A flux changes sign in a mirror, so that nothing flows over the border and the image's mean is kept."""
    radius = len(taps[0]) // 2
    shifts = np.delete(np.arange(-radius, radius + 1), radius)
    offsets = np.zeros((4, max(shape), 2 * radius), np.int64)
    weights = np.zeros((4, max(shape), 2 * radius + 1), np.float32)
    for axis, row in enumerate(taps, 4 - len(taps)):
        length = shape[axis]
        others = np.delete(row, radius)
        positions = np.arange(length)[:, None]
        laps, folded = np.divmod(positions + shifts, length)
        mirrored = (laps % 2 == 1) & (axis != cyclic_axis)
        offsets[axis, :length] = (np.where(mirrored, length - 1 - folded, folded) - positions) * np.prod(
            shape[axis + 1 :]
        )
        weights[axis, :length, :-1] = signed = np.where(mirrored & is_flux, -others, others)
        weights[axis, :length, -1] = round(sum(row)) + (signed - others).sum(axis=1)
    return offsets, weights
