"""The steps of the multi-scale filter on the CPU.

The unit of work is a (y, x) slice, and every inner loop runs over contiguous floats so that it is vectorised. A box
limits only which slices are computed.
"""

import itertools
from collections.abc import Callable

import numpy as np

from napari_medgpu.compute import in_threads, spans
from napari_medgpu.compute.jit import compiled
from napari_medgpu.denoise import scales
from napari_medgpu.denoise.method import Box
from napari_medgpu.denoise.scales import Band

_VOXELS_PER_TASK = 1 << 16
_LANES = 256  # voxels whose matrices are inverted side by side


class CpuSteps:
    """See `multiscale.Steps`."""

    def __init__(self, rates: list[float], cyclic_axis: int, may_cancel: Callable[[], None]) -> None:
        self._cyclic_axis, self._may_cancel = cyclic_axis, may_cancel
        self._halfway = np.empty(0, np.float32)
        self._first = _single(np.outer(rates, scales.FIRST_DERIVATIVE))
        self._second = _single(np.outer(np.square(rates), -scales.SECOND_DERIVATIVE))

    def blur_outer(self, source: np.ndarray, target: np.ndarray, taps: np.ndarray, box: Box) -> None:
        if len(taps) == 4:
            if self._halfway.size < source.size:
                self._halfway = np.empty(source.size, np.float32)
            halfway, reach = self._halfway[: source.size].reshape(source.shape), taps.shape[1] // 2
            deeper = slice(max(0, box[1].start - reach), min(source.shape[1], box[1].stop + reach))
            self._run(_blur_along, (box[0], deeper), source, halfway, 0, _single(taps[0]))
            source = halfway
        self._run(_blur_along, box, source, target, 1, _single(taps[-3]))

    def blur_inner(self, source: np.ndarray, target: np.ndarray, taps: np.ndarray, box: Box) -> None:
        self._run(_blur_inner, box, source, target, _single(taps))

    def gradient(self, image: np.ndarray, gradient: np.ndarray, box: Box) -> None:
        self._run(_gradient, box, image, gradient, self._first)

    def tensor(
        self,
        image: np.ndarray,
        gradient: np.ndarray,
        variance: np.ndarray | None,
        tensor: np.ndarray,
        band: Band,
        box: Box,
    ) -> None:
        gains = _single([band.gradient_gain, band.hessian_gain, scales.STRONGEST])
        relative = np.empty((0,) * 4, np.float32) if variance is None else variance
        constants = self._first, self._second, gains, _single(band.axis_gains)
        self._run(_tensor, box, image, gradient, relative, tensor, *constants)

    def mix(self, image: np.ndarray, weight: float, other: np.ndarray, other_weight: float, box: Box) -> None:
        for t in range(box[0].start, box[0].stop):
            image[t, box[1]] *= weight
            image[t, box[1]] += other_weight * other[t, box[1]]

    def steer(self, tensor: np.ndarray, taps: np.ndarray, gradient: np.ndarray, diagonal: np.ndarray, box: Box) -> None:
        noise_floor, rounding = _single([1 / scales.THRESHOLD, scales.ROUNDING])
        self._run(_steer, box, tensor, _single(taps), gradient, diagonal, noise_floor, rounding)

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
            core[...] = start[box]
        corner = np.array([span.start for span in box])
        self._run(_diffuse, box, image, flux, diagonal, self._first, self._second, np.float32(weight), core, corner)

    def _run(self, kernel: Callable[..., None], box: Box, field: np.ndarray, *arguments: object) -> None:
        slices = np.array(list(itertools.product(*(range(span.start, span.stop) for span in box[:2]))))
        tasks = spans(len(slices), max(1, _VOXELS_PER_TASK // (field.shape[-2] * field.shape[-1])))
        in_threads(
            lambda task: kernel(slices[task], self._cyclic_axis, field, *arguments), tasks, lambda _: self._may_cancel()
        )


def _single(values: object) -> np.ndarray:
    return np.array(values, np.float32)


@compiled
def _fold(i: int, length: int, cyclic: bool) -> tuple[int, bool]:
    """The position inside an axis that `i` stands for, and whether it is seen in a mirror."""
    mirrored = False
    while i < 0 or i >= length:
        if cyclic:
            i += length if i < 0 else -length
        else:
            i = (-1 if i < 0 else 2 * length - 1) - i
            mirrored = not mirrored
    return i, mirrored


@compiled
def _copy(source: np.ndarray, out: np.ndarray) -> None:
    for i in range(len(out)):
        out[i] = source[i]


@compiled
def _add_difference(out: np.ndarray, tap: float, other: np.ndarray, negate: bool, centre: np.ndarray) -> None:
    sign = np.float32(-1 if negate else 1)
    for i in range(len(out)):
        out[i] += tap * (sign * other[i] - centre[i])


@compiled
def _add_filtered(
    field: np.ndarray, t: int, z: int, axis: int, taps: np.ndarray, cyclic_axis: int, is_flux: bool, out: np.ndarray
) -> None:
    """Add the sum of `tap * (neighbour - centre)` along `axis` to the flat slice `out`.

    For a derivative that is the filter itself, and for a blur the change that it makes. Working on differences keeps
    constants exact and a large baseline harmless. A flux changes sign in a mirror, so that the image's mean is kept.
    """
    height, width = field.shape[2:]
    centre, length, cyclic = field[t, z].ravel(), field.shape[axis], axis == cyclic_axis
    for k in range(len(taps)):
        shift, tap = k - len(taps) // 2, taps[k]
        if shift == 0 or tap == 0:
            continue
        if axis < 2:
            there, mirrored = _fold((z if axis else t) + shift, length, cyclic)
            other = field[t, there] if axis else field[there, z]
            _add_difference(out, tap, other.ravel(), mirrored and is_flux, centre)
            continue
        # Within the slice: one flat run for everything whose neighbour is inside, then the rest along one border.
        stride, lines, line_stride = (width, width, 1) if axis == 2 else (1, height, width)
        n_outside = min(abs(shift), length)
        first_outside = 0 if shift < 0 else length - n_outside
        kept = np.empty((n_outside, lines), np.float32)
        for border in range(n_outside):
            there, mirrored = _fold(first_outside + border + shift, length, cyclic)
            sign = np.float32(-1 if mirrored and is_flux else 1)
            for line in range(lines):
                at = (first_outside + border) * stride + line * line_stride
                kept[border, line] = out[at] + tap * (sign * centre[there * stride + line * line_stride] - centre[at])
        if n_outside < length:
            start, stop = max(0, -shift * stride), min(len(out), len(out) - shift * stride)
            _add_difference(out[start:stop], tap, centre[start + shift * stride :], False, centre[start:stop])
        for border in range(n_outside):
            for line in range(lines):
                out[(first_outside + border) * stride + line * line_stride] = kept[border, line]


@compiled
def _blur_slice(
    field: np.ndarray, t: int, z: int, taps: np.ndarray, cyclic_axis: int, spare: np.ndarray, out: np.ndarray
) -> None:
    """Blur along y into `spare`, which is a field of one slice, and then along x into `out`."""
    halfway = spare[0, 0].ravel()
    _copy(field[t, z].ravel(), halfway)
    _add_filtered(field, t, z, 2, taps[-2], cyclic_axis, False, halfway)
    _copy(halfway, out)
    _add_filtered(spare, 0, 0, 3, taps[-1], cyclic_axis, False, out)


@compiled
def _blur_inner(slices: np.ndarray, cyclic_axis: int, source: np.ndarray, target: np.ndarray, taps: np.ndarray) -> None:
    spare = np.empty((1, 1, source.shape[2], source.shape[3]), np.float32)
    for t, z in slices:
        _blur_slice(source, t, z, taps, cyclic_axis, spare, target[t, z].ravel())


@compiled
def _blur_along(
    slices: np.ndarray, cyclic_axis: int, source: np.ndarray, target: np.ndarray, axis: int, taps: np.ndarray
) -> None:
    for t, z in slices:
        out = target[t, z].ravel()
        _copy(source[t, z].ravel(), out)
        _add_filtered(source, t, z, axis, taps, cyclic_axis, False, out)


@compiled
def _gradient(slices: np.ndarray, cyclic_axis: int, image: np.ndarray, gradient: np.ndarray, first: np.ndarray) -> None:
    n = len(first)
    for t, z in slices:
        for i in range(n):
            out = gradient[i, t, z].ravel()
            out.fill(0)
            _add_filtered(image, t, z, 4 - n + i, first[i], cyclic_axis, False, out)


@compiled
def _slot(i: int, j: int, n: int) -> int:
    """The slot of (i, j) in a symmetric matrix that is stored as its upper triangle."""
    row, column = min(i, j), max(i, j)
    return row * n - row * (row - 1) // 2 + column - row


@compiled
def _scale_and_clamp(source: np.ndarray, gain: float, limit: float, out: np.ndarray) -> None:
    for i in range(len(out)):
        out[i] = min(max(gain * source[i], -limit), limit)


@compiled
def _add_product(out: np.ndarray, factor: float, a: np.ndarray, b: np.ndarray) -> None:
    for i in range(len(out)):
        out[i] += factor * a[i] * b[i]


@compiled
def _divide(out: np.ndarray, by: np.ndarray) -> None:
    for i in range(len(out)):
        out[i] /= by[i]


@compiled
def _tensor(
    slices: np.ndarray,
    cyclic_axis: int,
    image: np.ndarray,
    gradient: np.ndarray,
    variance: np.ndarray,
    tensor: np.ndarray,
    first: np.ndarray,
    second: np.ndarray,
    gains: np.ndarray,
    axis_gains: np.ndarray,
) -> None:
    n, size = len(first), image.shape[2] * image.shape[3]
    gradient_gain, hessian_gain, strongest = gains
    g, h, raw = np.empty((n, size), np.float32), np.empty((len(tensor), size), np.float32), np.empty(size, np.float32)
    for t, z in slices:
        for i in range(n):
            _scale_and_clamp(gradient[i, t, z].ravel(), gradient_gain, strongest, g[i])
            for j in range(i, n):
                raw.fill(0)
                field, taps = (image, second[i]) if i == j else (gradient[i], first[j])
                _add_filtered(field, t, z, 4 - n + j, taps, cyclic_axis, False, raw)
                _scale_and_clamp(raw, hessian_gain, strongest, h[_slot(i, j, n)])
        for i in range(n):
            for j in range(i, n):
                out, gain = tensor[_slot(i, j, n), t, z].ravel(), axis_gains[i] * axis_gains[j]
                out.fill(0)
                _add_product(out, gain, g[i], g[j])
                for k in range(n):
                    _add_product(out, gain, h[_slot(i, k, n)], h[_slot(k, j, n)])
                if variance.size:
                    _divide(out, variance[t, z].ravel())


@compiled
def _minus_inverse(re: np.ndarray, im: np.ndarray, n: int) -> None:
    """Replace complex symmetric matrices, side by side along the last axis, by minus their inverses.

    The row after the matrices' own is scratch.
    """
    ratio_re, ratio_im = re[-1], im[-1]
    for k in range(n):
        pivot_re, pivot_im = re[_slot(k, k, n)], im[_slot(k, k, n)]
        for v in range(_LANES):
            scale = np.float32(1) / (pivot_re[v] * pivot_re[v] + pivot_im[v] * pivot_im[v])
            pivot_re[v], pivot_im[v] = -pivot_re[v] * scale, pivot_im[v] * scale
        for i in range(n):
            if i == k:
                continue
            ik_re, ik_im = re[_slot(i, k, n)], im[_slot(i, k, n)]
            for v in range(_LANES):
                ratio_re[v] = ik_im[v] * pivot_im[v] - ik_re[v] * pivot_re[v]
                ratio_im[v] = -ik_re[v] * pivot_im[v] - ik_im[v] * pivot_re[v]
            for j in range(i, n):
                if j == k:
                    continue
                ij_re, ij_im, jk_re, jk_im = (
                    re[_slot(i, j, n)],
                    im[_slot(i, j, n)],
                    re[_slot(j, k, n)],
                    im[_slot(j, k, n)],
                )
                for v in range(_LANES):
                    ij_re[v] -= ratio_re[v] * jk_re[v] - ratio_im[v] * jk_im[v]
                for v in range(_LANES):
                    ij_im[v] -= ratio_re[v] * jk_im[v] + ratio_im[v] * jk_re[v]
            _copy(ratio_re, ik_re)
            _copy(ratio_im, ik_im)


@compiled
def _steer(
    slices: np.ndarray,
    cyclic_axis: int,
    tensor: np.ndarray,
    taps: np.ndarray,
    gradient: np.ndarray,
    diagonal: np.ndarray,
    noise_floor: float,
    rounding: float,
) -> None:
    """M is the real part of (I + iA)^-1; steps.cu says why."""
    n, components, size = len(gradient), len(tensor), tensor.shape[3] * tensor.shape[4]
    spare = np.empty((1, 1, tensor.shape[3], tensor.shape[4]), np.float32)
    smoothed = np.zeros((components, size + _LANES), np.float32)
    re, im = np.empty((components + 1, _LANES), np.float32), np.empty((components + 1, _LANES), np.float32)
    g, shift = np.empty((n, _LANES), np.float32), np.empty(_LANES, np.float32)
    for t, z in slices:
        for c in range(components):
            _blur_slice(tensor[c], t, z, taps, cyclic_axis, spare, smoothed[c, :size])
        for start in range(0, size, _LANES):
            stop = min(size, start + _LANES)
            re.fill(0)
            shift.fill(-noise_floor)
            for c in range(components):
                _copy(smoothed[c, start:], im[c])
            for i in range(n):
                row = im[_slot(i, i, n)]
                for v in range(_LANES):
                    shift[v] += rounding * row[v]
            for i in range(n):
                re[_slot(i, i, n)].fill(1)
                row = im[_slot(i, i, n)]
                for v in range(_LANES):
                    row[v] += shift[v]
                _copy(gradient[i, t, z].ravel()[start:stop], g[i, : stop - start])
            _minus_inverse(re, im, n)
            for i in range(n):
                flux, own, minus_m = (
                    gradient[i, t, z].ravel()[start:stop],
                    diagonal[i, t, z].ravel()[start:stop],
                    re[_slot(i, i, n)],
                )
                for v in range(stop - start):
                    own[v] = -minus_m[v]
                flux.fill(0)
                for j in range(n):
                    if j != i:
                        _add_product(flux, np.float32(-1), re[_slot(i, j, n)], g[j])


@compiled
def _diffuse(
    slices: np.ndarray,
    cyclic_axis: int,
    image: np.ndarray,
    flux: np.ndarray,
    diagonal: np.ndarray,
    first: np.ndarray,
    second: np.ndarray,
    weight: float,
    core: np.ndarray,
    corner: np.ndarray,
) -> None:
    n, (height, width) = len(first), image.shape[2:]
    scratch = np.empty((3, height * width), np.float32)
    change, rise, m = scratch[0], scratch[1], scratch[2]
    for t, z in slices:
        change.fill(0)
        for i in range(n):
            axis = 4 - n + i
            _add_filtered(flux[i], t, z, axis, first[i], cyclic_axis, True, change)
            for side in (0, 2):  # what flows in from the voxel before, and from the one after
                halfway = np.zeros(3, np.float32)
                halfway[side] = 0.5
                _copy(diagonal[i, t, z].ravel(), m)
                _add_filtered(diagonal[i], t, z, axis, halfway, cyclic_axis, False, m)
                rise.fill(0)
                _add_filtered(image, t, z, axis, halfway, cyclic_axis, False, rise)
                _add_product(change, np.float32(2) * second[i, side], m, rise)
        for y in range(core.shape[2]):
            out, row = core[t - corner[0], z - corner[1], y], change[(y + corner[2]) * width + corner[3] :]
            for x in range(len(out)):
                out[x] += weight * row[x]
