"""The loops of a bank of kernels on a GPU."""

import math
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from napari_medgpu.compute import Array, Backend, Kernels, blocks, is_cupy, read_source, spans
from napari_medgpu.filters.bank_planes import Box, Planes

_LAYOUT = np.dtype([(name, "i4", 4) for name in ("planes", "taps", "out", "start", "size")])  # as in bank.cuh
_WARPS = (32, 8)
_ROWS = 32  # that a block copies
_SIDE, _THREADS = 32, 128  # of a block that convolves directly
_MOST_TAPS, _MOST_KERNELS = 12, 8  # whose windows and sums fit in registers; the first is a multiple of 4
_RUN = 16  # slices whose spectra a thread multiplies
_PRODUCTS_PER_LAUNCH = 2e11  # a tenth of a second on a small card, which may drive a display


class CudaLoops:
    """See `bank.Loops`."""

    transform_cost = 280.0
    product_cost = 4.0
    setup_cost = 1e11

    def __init__(self, backend: Backend, may_cancel: Callable[[], None]) -> None:
        self._backend = backend
        self._may_cancel = may_cancel
        self._copies = self._load("planes", ROWS=_ROWS)

    def gather(self, image: Array, places: Sequence[np.ndarray], outside: float) -> Array:
        planes = self._backend.empty(tuple(map(len, places)))
        layout = _layout(planes.shape, (1, 1, 1, 1), image.shape, tuple(slice(0, length) for length in image.shape))
        listed = self._backend.upload(np.concatenate(places))
        self._copies.launch("gather", _bands(planes.shape), _WARPS, image, listed, outside, planes, layout)
        return planes

    def direct(self, planes: Planes, weights: np.ndarray, out: Array, box: Box) -> None:
        count, frames, slices, height, width = weights.shape
        group = _share(count, _MOST_KERNELS)
        rows = _share(height, _MOST_TAPS)
        taps = width if width <= _MOST_TAPS else 4 * blocks(_share(width, _MOST_TAPS), 4)  # chunks start on 16 bytes
        weights = _filled(weights, (group, 1, 1, rows, taps))
        groups = len(weights) // group
        chunks = weights.reshape(groups, group, frames * slices, -1, rows, weights.shape[4] // taps, taps)
        chunks = _filled(chunks.transpose(0, 2, 3, 5, 4, 6, 1).reshape(-1, taps * group), (1, 4))
        tables = [self._backend.upload(table) for table in (planes.at_t, planes.at_z, chunks)]
        layout = _layout(planes.values.shape, weights.shape[1:], out.shape[1:], box)
        size = layout["size"][0].tolist()
        total = size[0] * size[1] * blocks(size[2], _SIDE) * blocks(size[3], _SIDE)
        most = max(8 * self._backend.multiprocessors, int(_PRODUCTS_PER_LAUNCH / (weights.size * _SIDE**2)))
        kernels = self._load("direct", GROUP=group, TAPS=taps, MOST_TAPS=_MOST_TAPS, SIDE=_SIDE)
        for part in spans(total, blocks(total, blocks(total, most))):
            grid = (part.stop - part.start, groups)
            kernels.launch("direct", grid, _THREADS, planes.values, *tables, out, layout, rows, count, part.start)
            if part.stop < total:
                self._backend.synchronise()
                self._may_cancel()

    def fourier(self, planes: Planes, weights: np.ndarray, out: Array, box: Box) -> None:
        backend = self._backend
        height, width = planes.values.shape[2:]
        taps = _share(weights.shape[2], _MOST_TAPS)
        run = _RUN if taps > 1 else 1
        weights = backend.upload(_filled(weights / np.float32(height * width), (1, 1, taps, 1, 1)))
        layout = _layout(planes.values.shape, weights.shape[1:], out.shape[1:], box)
        size = layout["size"][0].tolist()
        at_t = backend.upload(planes.at_t)
        at_z = backend.upload(np.pad(planes.at_z, (0, run + weights.shape[2]), "edge"))  # for whole runs and chunks

        def spectra_of(slices: int) -> Array:
            return backend.empty((slices, height, width // 2 + 1), np.complex64)

        values = planes.values.reshape(-1, height, width)
        spectra = spectra_of(len(values))
        _transform(values, spectra)()
        kernel = backend.xp.zeros((weights.shape[1] * weights.shape[2], height, width), np.float32)
        response = spectra_of(len(kernel))
        products = spectra_of(size[0] * size[1])
        convolved = values[: len(products)]
        forward = _transform(kernel, response)
        back = _transform(products, convolved)
        multiply = self._load("spectra", TAPS=taps, RUN=run)
        grid = blocks(math.prod(spectra.shape[1:]), _WARPS[0]) * blocks(size[0] * blocks(size[1], run), _WARPS[1])
        for number, own in enumerate(weights):
            kernel[:, : own.shape[2], : own.shape[3]] = own.reshape(-1, *own.shape[2:])
            forward()
            multiply.launch("multiply", grid, _WARPS, spectra, at_t, at_z, response, products, layout)
            back()
            self._copies.launch("crop", _bands(size), _WARPS, convolved, out, number, layout)
        backend.synchronise()  # the transforms' plans end here
        self._may_cancel()

    def _load(self, name: str, **defines: int) -> Kernels:
        return self._backend.load(read_source(Path(__file__).with_name(f"bank_{name}.cu")), **defines)


def _transform(source: Array, target: Array) -> Callable[[], object]:
    """An unscaled transform of each slice, from real values to their spectrum or back. Going back spoils `source`.

    The plan is kept out of CuPy's cache, where its workspace would outlive the job.
    """
    forward = source.dtype == np.float32
    shape = (source if source.dtype == np.float32 else target).shape[1:]
    if not is_cupy(source):  # kernels that run on the host, in tests
        if forward:
            return lambda: np.copyto(target, np.fft.rfft2(source))
        return lambda: np.copyto(target, np.fft.irfft2(source, shape, norm="forward"))
    from cupy.cuda import cufft
    from cupyx.scipy.fft import get_fft_plan

    plan = get_fft_plan(source, shape, (1, 2), "R2C" if forward else "C2R")
    return lambda: plan.fft(source, target, cufft.CUFFT_FORWARD if forward else cufft.CUFFT_INVERSE)


def _share(count: int, most: int) -> int:
    """The size of the fewest equal parts of at most `most` that cover `count`."""
    return blocks(count, blocks(count, most))


def _filled(values: np.ndarray, multiples: Sequence[int]) -> np.ndarray:
    return np.pad(values, [(0, -length % each) for length, each in zip(values.shape, multiples, strict=True)])


def _bands(shape: Sequence[int]) -> int:
    return shape[0] * shape[1] * blocks(shape[2], _ROWS)


def _layout(planes: Sequence[int], taps: Sequence[int], out: Sequence[int], box: Box) -> np.ndarray:
    starts = [span.start for span in box]
    sizes = [span.stop - span.start for span in box]
    return np.array([(planes, taps, out, starts, sizes)], _LAYOUT)
