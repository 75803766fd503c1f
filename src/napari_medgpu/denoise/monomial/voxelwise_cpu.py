"""The voxelwise steps of the monomial method on the CPU; voxelwise.cu is the plainer statement of them.

A symmetric matrix here is (components, lanes): that many voxels side by side, so that the loops are vectorised.
"""

from collections.abc import Callable

import numpy as np

from napari_medgpu.compute import in_threads, spans
from napari_medgpu.compute.jit import compiled
from napari_medgpu.denoise.method import Box
from napari_medgpu.denoise.monomial import design

_LANES = 128
_RUNS_PER_TASK = 512
_UNIFORM = np.empty(0, np.float32)  # stands for no variance


class CpuVoxelwise:
    """See `method.Voxelwise`."""

    def __init__(self, n: int, may_cancel: Callable[[], None]) -> None:
        self._may_cancel = may_cancel
        self._slots = np.empty((n, n), np.uintp)
        for slot, (i, j) in enumerate(design.pairs(n)):
            self._slots[i, j] = self._slots[j, i] = slot

    def tensor(self, responses: np.ndarray, gain: float, variance: np.ndarray | None, box: Box) -> None:
        numbers = np.array([gain, design.STRONGEST], np.float32)
        self._run(_tensor, box, responses.shape[1:], variance, numbers, _flat(responses))

    def remove(
        self,
        image: np.ndarray,
        tensor: np.ndarray,
        parts: np.ndarray,
        most: float,
        variance: np.ndarray | None,
        box: Box,
    ) -> None:
        numbers = np.array([most, design.STRONGEST, design.THRESHOLD, design.STEEPNESS, design.UNTOUCHED], np.float32)
        self._run(_remove, box, image.shape, variance, numbers, image.reshape(-1), _flat(tensor), _flat(parts))

    def _run(
        self, loop: Callable[..., None], box: Box, shape: tuple[int, ...], variance: np.ndarray | None, *rest: object
    ) -> None:
        """Go through the box's whole rows, in runs of `(start, stop)` in the flattened tile."""
        t, z = np.mgrid[box[:2]].reshape(2, -1, 1)
        first, stop = (((t * shape[1] + z) * shape[2] + y) * shape[3] for y in (box[2].start, box[2].stop))
        starts = first + np.arange(0, (box[2].stop - box[2].start) * shape[3], _LANES)
        runs = np.stack([starts, np.minimum(starts + _LANES, stop)], axis=-1).reshape(-1, 2)
        arguments = self._slots, _UNIFORM if variance is None else variance.reshape(-1), *rest
        tasks = spans(len(runs), _RUNS_PER_TASK)
        in_threads(lambda task: loop(runs[task], *arguments), tasks, lambda _: self._may_cancel())


def _flat(fields: np.ndarray) -> np.ndarray:
    return fields.reshape(len(fields), -1)


@compiled
def _load(fields: np.ndarray, start: int, stop: int, out: np.ndarray) -> None:
    for c in range(len(out)):
        values = fields[c, start:stop]
        for v in range(len(values)):
            out[c, v] = values[v]


@compiled
def _product(a: np.ndarray, b: np.ndarray, slots: np.ndarray, out: np.ndarray) -> None:
    """Of matrices that commute, so that it is symmetric too."""
    out.fill(0)
    for i in range(len(slots)):
        for j in range(i, len(slots)):
            for k in range(len(slots)):
                into = slots[i, j]
                left = slots[i, k]
                right = slots[k, j]
                for v in range(_LANES):
                    out[into, v] += a[left, v] * b[right, v]


@compiled
def _affine(offset: float, factor: float, a: np.ndarray, slots: np.ndarray, out: np.ndarray) -> None:
    """offset I + factor A"""
    for i in range(len(slots)):
        for j in range(i, len(slots)):
            slot = slots[i, j]
            added = np.float32(offset * (i == j))
            for v in range(_LANES):
                out[slot, v] = np.float32(factor) * a[slot, v] + added


@compiled
def _divide(a: np.ndarray, divisors: np.ndarray) -> None:
    for c in range(len(a)):
        for v in range(_LANES):
            a[c, v] /= divisors[v]


@compiled
def _eighth_power(a: np.ndarray, slots: np.ndarray, spare: np.ndarray, out: np.ndarray) -> None:
    _product(a, a, slots, out)
    _product(out, out, slots, spare)
    _product(spare, spare, slots, out)


@compiled
def _inner(a: np.ndarray, b: np.ndarray, slots: np.ndarray, out: np.ndarray) -> None:
    out.fill(0)
    for slot in slots.ravel():
        for v in range(_LANES):
            out[v] += a[slot, v] * b[slot, v]


@compiled
def _tensor(
    runs: np.ndarray, slots: np.ndarray, variance: np.ndarray, numbers: np.ndarray, responses: np.ndarray
) -> None:
    n = len(slots)
    gain, strongest = numbers
    q = np.zeros((len(responses), _LANES), np.float32)
    gains = np.full(_LANES, gain)
    square = np.empty((len(responses) - n, _LANES), np.float32)
    for start, stop in runs:
        _load(responses, start, stop, q)
        for v, local in enumerate(variance[start:stop]):
            gains[v] = gain / np.sqrt(local)
        for c in range(len(q)):
            for v in range(_LANES):
                q[c, v] = min(max(q[c, v] * gains[v], -strongest), strongest)
        _product(q[n:], q[n:], slots, square)
        for i in range(n):
            for j in range(i, n):
                into = responses[slots[i, j], start:stop]
                even = square[slots[i, j]]
                for v in range(len(into)):
                    into[v] = q[i, v] * q[j, v] + even[v]


@compiled
def _remove(
    runs: np.ndarray,
    slots: np.ndarray,
    variance: np.ndarray,
    numbers: np.ndarray,
    image: np.ndarray,
    tensor: np.ndarray,
    parts: np.ndarray,
) -> None:
    most, strongest, threshold, steepness, untouched = numbers
    matrices = np.zeros((5, len(tensor), _LANES), np.float32)
    values = np.empty((3, _LANES), np.float32)
    a = matrices[0]
    b = matrices[1]
    f = matrices[2]
    power = matrices[3]
    spare = matrices[4]
    trace = values[0]
    share = values[1]
    detail = values[2]
    one = np.float32(1)
    for start, stop in runs:
        b.fill(0)
        _load(tensor, start, stop, b)
        _affine(1 / strongest, 1.0, b, slots, a)
        trace.fill(0)
        for i in range(len(slots)):
            for v in range(_LANES):
                trace[v] += a[slots[i, i], v]
        _divide(a, trace)
        _eighth_power(a, slots, spare, power)
        _inner(power, power, slots, share)
        for v in range(_LANES):
            share[v] = np.sqrt(np.sqrt(np.sqrt(np.sqrt(share[v]))))
        _divide(a, share)

        _product(a, a, slots, power)
        _affine(3.0, -2.0, a, slots, b)
        _product(power, b, slots, f)
        _affine(1.0, -1.0, f, slots, b)
        _eighth_power(b, slots, spare, power)
        _affine(1.0, 8.0, f, slots, b)
        _product(power, b, slots, spare)
        _affine(1.0, -1.0, spare, slots, a)  # the control tensor, but for m
        _load(parts[1:], start, stop, b)
        _inner(a, b, slots, detail)

        given = image[start:stop]
        low = parts[0, start:stop]
        for v in range(len(low)):
            largest = share[v] * trace[v]
            m = one - one / (one + (largest / (threshold * threshold)) ** (steepness / np.float32(2)))
            removed = (given[v] - low[v] - m * detail[v]) / (one + largest / (untouched * untouched))
            limit = most * np.sqrt(variance[start + v]) if len(variance) else most
            low[v] = min(max(removed, -limit), limit)
