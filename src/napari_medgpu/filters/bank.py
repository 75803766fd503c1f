"""Convolving a box of a tile with a bank of kernels, directly or through Fourier transforms.

Here every image and kernel is 4D, (t, z, y, x). Both ways start from the same `Planes`: the (y, x) slices that the box
needs, extended past the borders. The Fourier way transforms only those two axes and convolves the spectra directly
along t and z. That needs no padding of a short time axis, and a kernel's spectrum is a few slices rather than a tile.
"""

import math
from collections.abc import Callable, Sequence
from typing import Literal, Protocol, TypeAlias

import numpy as np

from napari_medgpu.compute import Array, Backend
from napari_medgpu.filters.bank_planes import Box, Planes

Mode: TypeAlias = Literal["reflect", "mirror", "nearest", "wrap", "constant"]
Way: TypeAlias = Literal["auto", "spatial", "fft"]

SCRATCH_FIELDS = 6
"""Room for this many float32 arrays of a tile's size lets most boxes be convolved in one piece."""
HIGHEST_CONTRAST = 1e5
"""A transform spreads the rounding error of a slice's largest value over all of it. Where that value is this many
times what matters, only direct convolution is accurate."""


class Loops(Protocol):
    """What each device provides. `weights` are the kernels reversed, and `out` is (kernels, t, z, y, x)."""

    transform_cost: float
    """The time of a Fourier transform, in multiply-adds of direct convolution for each voxel."""
    product_cost: float
    """That of one tap along t and z between spectra."""
    setup_cost: float
    """That of preparing the Fourier way, in multiply-adds."""

    def gather(self, image: Array, places: Sequence[np.ndarray], outside: float) -> Array:
        """`image` at every combination of `places`, with `outside` where any of them is -1."""

    def direct(self, planes: Planes, weights: np.ndarray, out: Array, box: Box) -> None: ...

    def fourier(self, planes: Planes, weights: np.ndarray, out: Array, box: Box) -> None:
        """May overwrite `planes`."""


class Bank:
    """Kernels of one shape, (kernels, t, z, y, x), centred as in `scipy.ndimage.convolve`; a border mode an axis."""

    def __init__(
        self, backend: Backend, kernels: np.ndarray, modes: Sequence[Mode], may_cancel: Callable[[], None]
    ) -> None:
        self._weights = np.ascontiguousarray(kernels[:, ::-1, ::-1, ::-1, ::-1], np.float32)
        self._taps = kernels.shape[1:]
        self._modes = modes
        if backend.is_gpu:
            from napari_medgpu.filters.bank_cuda import CudaLoops

            self._loops: Loops = CudaLoops(backend, may_cancel)
        else:
            from napari_medgpu.filters.bank_cpu import CpuLoops

            self._loops = CpuLoops(may_cancel)

    def apply(self, image: Array, box: Box, out: Array, at: Box, way: Way, *, room: float, outside: float = 0) -> None:
        """Convolve `box` of the finite `image` into the box `at` of each `out[k]`, with `room` bytes of scratch."""
        lengths = [span.stop - span.start for span in box]
        fourier = self._fourier_is_faster(lengths, image.shape) if way == "auto" else way == "fft"
        if self._scratch(lengths, image.shape, fourier) > room:
            axis = max(range(4), key=lambda axis: (lengths[axis] - 1) / self._taps[axis])
            if lengths[axis] > self._taps[axis]:
                for part, into in zip(_halves(box, axis), _halves(at, axis), strict=True):
                    self.apply(image, part, out, into, way, room=room, outside=outside)
                return
            fourier = way == "fft"
        extents = [lengths[0] + self._taps[0] - 1, lengths[1] + self._taps[1] - 1, *self._plane(lengths, fourier)]
        places = [self._places(axis, box[axis], image.shape[axis], extents[axis]) for axis in range(4)]
        (places[0], at_t), (places[1], at_z) = (np.unique(along, return_inverse=True) for along in places[:2])
        planes = Planes(self._loops.gather(image, places, outside), at_t.astype(np.int32), at_z.astype(np.int32))
        (self._loops.fourier if fourier else self._loops.direct)(planes, self._weights, out, at)

    def _places(self, axis: int, span: slice, length: int, count: int) -> np.ndarray:
        """The voxels that `span` is computed from; the last is repeated to make `count`."""
        taps = self._taps[axis]
        places = np.arange(span.start, span.stop + taps - 1) - (taps - 1) // 2
        return np.pad(folded(places, length, self._modes[axis]), (0, count - len(places)), "edge").astype(np.int32)

    def _plane(self, lengths: Sequence[int], fourier: bool) -> tuple[int, int]:
        height, width = (length + taps - 1 for length, taps in zip(lengths[2:], self._taps[2:], strict=True))
        if not fourier:
            return height, -(-width // 4) * 4  # whole 16-byte loads
        from scipy.fft import next_fast_len

        return next_fast_len(height, real=True), 2 * next_fast_len(-(-width // 2), real=True)

    def _slices_read(self, lengths: Sequence[int], shape: Sequence[int]) -> int:
        return math.prod(
            min(lengths[axis] + self._taps[axis] - 1, shape[axis] + (self._modes[axis] == "constant"))
            for axis in range(2)
        )

    def _scratch(self, lengths: Sequence[int], shape: Sequence[int], fourier: bool) -> int:
        height, width = self._plane(lengths, fourier)
        slices = self._slices_read(lengths, shape)
        if fourier:  # slices and spectra; their products; a kernel and its spectrum; the transforms' workspace
            slices = 2 * slices + 2 * lengths[0] * lengths[1] + 3 * self._taps[0] * self._taps[1]
        return 4 * slices * height * (width + 2)

    def _fourier_is_faster(self, lengths: Sequence[int], shape: Sequence[int]) -> bool:
        loops = self._loops
        count = len(self._weights)
        slices = lengths[0] * lengths[1]
        outer_taps = self._taps[0] * self._taps[1]
        transforms = self._slices_read(lengths, shape) + count * (slices + outer_taps)
        each = transforms * loops.transform_cost + count * slices * outer_taps * loops.product_cost
        cost = each * math.prod(self._plane(lengths, True)) + loops.setup_cost
        return cost < self._weights.size * math.prod(lengths)


def folded(places: np.ndarray, length: int, mode: Mode) -> np.ndarray:
    """The positions inside an axis that `places` stand for; -1 stands for the constant."""
    if mode == "constant":
        return np.where((places >= 0) & (places < length), places, -1)
    if mode == "nearest" or length == 1:
        return places.clip(0, length - 1)
    if mode == "wrap":
        return places % length
    repeated = int(mode == "reflect")  # whether the edge sample is seen twice
    period = 2 * (length - 1 + repeated)
    places = places % period
    return np.where(places < length, places, period - repeated - places)


def _halves(box: Box, axis: int) -> list[Box]:
    start = box[axis].start
    stop = box[axis].stop
    middle = start + (stop - start) // 2
    return [(*box[:axis], half, *box[axis + 1 :]) for half in (slice(start, middle), slice(middle, stop))]
