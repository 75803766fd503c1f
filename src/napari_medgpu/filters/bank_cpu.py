"""The loops of a bank of kernels on the CPU. Every inner loop runs over contiguous floats, so that it is vectorised."""

import itertools
from collections.abc import Callable, Sequence
from typing import TypeAlias

import numpy as np
from scipy import fft

from napari_medgpu.compute import blocks, in_threads, spans, thread_count
from napari_medgpu.compute.jit import compiled
from napari_medgpu.filters.bank_planes import Box, Planes

_PRODUCTS_PER_TASK = 1 << 28
_TASKS_PER_THREAD = 4
_GROUPS_PER_TASK = 4
_BAND = 2048  # voxels whose sums stay in the first cache
_LANES = 144  # frequencies that are multiplied side by side; a power of two would make their rows collide in the cache
_TAPS = 4  # along z, that `_multiply` takes at a time
_Complex: TypeAlias = tuple[float, float]


class CpuLoops:
    """See `bank.Loops`."""

    transform_cost = 100.0
    product_cost = 4.0
    setup_cost = 1e7

    def __init__(self, may_cancel: Callable[[], None]) -> None:
        self._may_cancel = may_cancel

    def gather(self, image: np.ndarray, places: Sequence[np.ndarray], outside: float) -> np.ndarray:
        planes = np.empty(tuple(map(len, places)), np.float32)
        slices = _combinations(*map(range, planes.shape[:2]))
        self._share(lambda part: _gather(slices[part], image, *places, np.float32(outside), planes), len(slices), 1)
        return planes

    def direct(self, planes: Planes, weights: np.ndarray, out: np.ndarray, box: Box) -> None:
        start = np.array([span.start for span in box])
        size = np.array([span.stop - span.start for span in box])
        rows = max(1, _BAND // planes.values.shape[3])
        bands = _combinations(range(size[0]), range(size[1]), range(0, size[2], rows))
        arguments = rows, planes.values, planes.at_t, planes.at_z, weights, out, start, size
        self._share(lambda part: _direct(bands[part], *arguments), len(bands), weights.size * rows * size[3])

    def fourier(self, planes: Planes, weights: np.ndarray, out: np.ndarray, box: Box) -> None:
        shape = planes.values.shape[2:]
        workers = thread_count()
        frames, slices, height, width = (span.stop - span.start for span in box)
        spectra = _in_lanes(fft.rfft2(planes.values, workers=workers))
        products = np.empty((frames, slices, shape[0], shape[1] // 2 + 1), np.complex64)
        at_z = np.pad(planes.at_z, (0, _TAPS), "edge")
        pairs = products.view(np.float32).reshape(frames, slices, -1)

        def multiply(response: np.ndarray) -> None:
            arguments = spectra, planes.at_t, at_z, response, pairs
            each = 2 * frames * slices * response[0].size
            self._share(lambda part: _multiply(part.start, part.stop, *arguments), len(spectra), each)

        for own, into in zip(weights, out, strict=True):
            along_x = fft.rfft(own, shape[1], norm="forward", workers=workers)  # scaled before they can overflow
            multiply(_in_lanes(fft.fft(along_x, shape[0], axis=2, norm="forward", workers=workers), _TAPS))
            rows = fft.ifft(products, axis=2, norm="forward", overwrite_x=True, workers=workers)[:, :, :height]
            into[box] = fft.irfft(rows, shape[1], norm="forward", workers=workers)[..., :width]

    def _share(self, work: Callable[[slice], None], count: int, products_each: int) -> None:
        most = min(_PRODUCTS_PER_TASK // products_each, count // (_TASKS_PER_THREAD * thread_count()))
        in_threads(work, spans(count, max(1, most)), lambda _: self._may_cancel())


def _combinations(*ranges: range) -> np.ndarray:
    return np.array(list(itertools.product(*ranges)))


def _in_lanes(spectra: np.ndarray, multiple: int = 1) -> np.ndarray:
    """(t, z, y, x) spectra as (groups of frequencies, t, z, real and imaginary, lanes), z filled to a multiple."""
    flat = spectra.reshape(*spectra.shape[:2], -1)
    frames, slices, frequencies = flat.shape
    lanes = np.zeros((blocks(frequencies, _LANES), frames, slices + -slices % multiple, 2, _LANES), np.float32)
    in_threads(lambda part: _split(flat, part.start, part.stop, lanes), spans(len(lanes), _GROUPS_PER_TASK))
    return lanes


@compiled
def _split(spectra: np.ndarray, first: int, stop: int, lanes: np.ndarray) -> None:
    for t, z in np.ndindex(spectra.shape[:2]):
        for group in range(first, stop):
            values = spectra[t, z, group * _LANES : (group + 1) * _LANES]
            into = lanes[group, t, z]
            for i in range(len(values)):
                into[0, i] = values[i].real
                into[1, i] = values[i].imag


@compiled
def _gather(
    slices: np.ndarray,
    image: np.ndarray,
    ts: np.ndarray,
    zs: np.ndarray,
    ys: np.ndarray,
    xs: np.ndarray,
    outside: float,
    planes: np.ndarray,
) -> None:
    for t, z in slices:
        for y in range(len(ys)):
            into = planes[t, z, y]
            if min(ts[t], zs[z], ys[y]) < 0:
                into.fill(outside)
                continue
            row = image[ts[t], zs[z], ys[y]]
            for x in range(len(xs)):
                into[x] = row[xs[x]] if xs[x] >= 0 else outside


@compiled
def _add_row(sums: np.ndarray, values: np.ndarray, weights: np.ndarray) -> None:
    """Correlate with one row of a kernel, taking as many taps in each pass over `sums` as is left of 7, 3 and 1."""
    while len(weights) >= 7:
        a = weights[0]
        b = weights[1]
        c = weights[2]
        d = weights[3]
        e = weights[4]
        f = weights[5]
        g = weights[6]
        for i in range(len(sums)):
            first = sums[i] + a * values[i] + b * values[i + 1] + c * values[i + 2]
            sums[i] = first + (d * values[i + 3] + e * values[i + 4] + f * values[i + 5] + g * values[i + 6])
        values = values[7:]
        weights = weights[7:]
    while len(weights) >= 3:
        a = weights[0]
        b = weights[1]
        c = weights[2]
        for i in range(len(sums)):
            sums[i] = sums[i] + a * values[i] + b * values[i + 1] + c * values[i + 2]
        values = values[3:]
        weights = weights[3:]
    for a in weights:
        for i in range(len(sums)):
            sums[i] += a * values[i]
        values = values[1:]


@compiled
def _direct(
    bands: np.ndarray,
    rows: int,
    planes: np.ndarray,
    at_t: np.ndarray,
    at_z: np.ndarray,
    weights: np.ndarray,
    out: np.ndarray,
    start: np.ndarray,
    size: np.ndarray,
) -> None:
    """A band of rows is one flat run, which takes in the columns between them."""
    pitch = planes.shape[3]
    memory = np.empty(rows * pitch, np.float32)
    for t, z, top in bands:
        height = min(rows, size[2] - top)
        sums = memory[: (height - 1) * pitch + size[3]]
        for k in range(len(weights)):
            sums.fill(0)
            for a, b in np.ndindex(weights.shape[1:3]):
                plane = planes[at_t[t + a], at_z[z + b]].ravel()
                for c in range(weights.shape[3]):
                    _add_row(sums, plane[(top + c) * pitch :], weights[k, a, b, c])
            for y in range(height):
                into = out[k, start[0] + t, start[1] + z, start[2] + top + y, start[3] :]
                row = sums[y * pitch :]
                for x in range(size[3]):
                    into[x] = row[x]


@compiled
def _at(lanes: np.ndarray, t: int, z: int, i: int) -> _Complex:
    return lanes[t, z, 0, i], lanes[t, z, 1, i]


@compiled
def _plus(total: _Complex, w: _Complex, x: _Complex) -> _Complex:
    """total + conj(w) x"""
    return total[0] + w[0] * x[0] + w[1] * x[1], total[1] + w[0] * x[1] - w[1] * x[0]


@compiled
def _multiply(
    first: int,
    stop: int,
    spectra: np.ndarray,
    at_t: np.ndarray,
    at_z: np.ndarray,
    weights: np.ndarray,
    products: np.ndarray,
) -> None:
    """Convolve groups of frequencies along t and z with the conjugate weights. `products` hold complex pairs."""
    frames, slices = products.shape[:2]
    real = np.empty(2 * _LANES, np.float32)
    imaginary = np.empty(2 * _LANES, np.float32)
    for group in range(first, stop):
        v = spectra[group]
        w = weights[group]
        for z in range(0, slices, 2):  # two slices at a time, since they share most of their loads
            for t in range(frames):
                real.fill(0)
                imaginary.fill(0)
                for a in range(w.shape[0]):
                    for b in range(0, w.shape[1], _TAPS):
                        p = at_t[t + a]
                        q = z + b
                        z0 = at_z[q]
                        z1 = at_z[q + 1]
                        z2 = at_z[q + 2]
                        z3 = at_z[q + 3]
                        z4 = at_z[q + 4]
                        for i in range(_LANES):
                            x0 = _at(v, p, z0, i)
                            x1 = _at(v, p, z1, i)
                            x2 = _at(v, p, z2, i)
                            x3 = _at(v, p, z3, i)
                            x4 = _at(v, p, z4, i)
                            w0 = _at(w, a, b, i)
                            w1 = _at(w, a, b + 1, i)
                            w2 = _at(w, a, b + 2, i)
                            w3 = _at(w, a, b + 3, i)
                            j = i + _LANES
                            one = (real[i], imaginary[i])
                            two = (real[j], imaginary[j])
                            real[i], imaginary[i] = _plus(_plus(_plus(_plus(one, w0, x0), w1, x1), w2, x2), w3, x3)
                            real[j], imaginary[j] = _plus(_plus(_plus(_plus(two, w0, x1), w1, x2), w2, x3), w3, x4)
                for j in range(min(2, slices - z)):
                    into = products[t, z + j, 2 * group * _LANES : 2 * (group + 1) * _LANES]
                    for i in range(len(into) // 2):
                        into[2 * i] = real[j * _LANES + i]
                        into[2 * i + 1] = imaginary[j * _LANES + i]
