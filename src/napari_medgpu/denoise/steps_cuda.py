"""The steps of the multi-scale filter on a GPU."""

from pathlib import Path

import numpy as np

from napari_medgpu.compute import Array, Backend, Kernels, blocks, read_source
from napari_medgpu.denoise import scales
from napari_medgpu.denoise.method import Box
from napari_medgpu.denoise.scales import Band

_BLOCK = (128, 2, 1)  # threads along x, y and z
_OUTER_BLOCK = (64, 1, 2)
_WIDTH, _ROWS = 128, 64  # of a block that walks down a slice
_RUN = {2: 4, 3: 4, 6: 2}  # slices for each thread of the outer blur, by radius; its sums must fit in registers

# These mirror the structs in tile.cuh and steps.cu.
_REGION = np.dtype([("length", "i4", 4), ("start", "i4", 4), ("stop", "i4", 4), ("cyclic_axis", "i4")])
_TAPS = np.dtype([("along", "f4", (4, 13))])
_CONSTANTS = np.dtype(
    [("rate", "f4", 4), ("axis_gain", "f4", 4)]
    + [(name, "f4") for name in ("near_tap", "far_tap", "gradient_gain", "hessian_gain")]
    + [(name, "f4") for name in ("strongest", "noise_floor", "rounding")]
)


class CudaSteps:
    """See `multiscale.Steps`."""

    def __init__(self, backend: Backend, rates: list[float], cyclic_axis: int) -> None:
        self._backend = backend
        self._n = len(rates)
        self._cyclic_axis = cyclic_axis
        self._kernels = self._load("steps.cu", RADIUS=scales.radius_of(scales.TENSOR_SCALE), WIDTH=_WIDTH)
        self._constants = constants = np.zeros(1, _CONSTANTS)
        constants["rate"][0, : self._n] = rates
        constants["near_tap"], constants["far_tap"] = scales.FIRST_DERIVATIVE[3:]
        constants["strongest"] = scales.STRONGEST
        constants["rounding"] = scales.ROUNDING
        constants["noise_floor"] = 1 / scales.THRESHOLD

    def blur_outer(self, source: Array, target: Array, taps: np.ndarray, box: Box) -> None:
        grid = _grid(box, _OUTER_BLOCK, run=_RUN[taps.shape[1] // 2])
        arguments = source, target, _packed(taps), self._region(source, box)
        self._blurs(taps).launch("blur_outer", grid, _OUTER_BLOCK, *arguments)

    def blur_inner(self, source: Array, target: Array, taps: np.ndarray, box: Box) -> None:
        grid, rows = _walk_down(box)
        arguments = source, target, _packed(taps), self._region(source, box), rows
        self._blurs(taps).launch("blur_inner", grid, _WIDTH, *arguments)

    def gradient(self, image: Array, gradient: Array, box: Box) -> None:
        self._each_voxel("gradient", box, image, gradient, self._constants)

    def tensor(
        self, image: Array, gradient: Array, variance: Array | None, tensor: Array, band: Band, box: Box
    ) -> None:
        constants = self._constants.copy()
        constants["gradient_gain"] = band.gradient_gain
        constants["hessian_gain"] = band.hessian_gain
        constants["axis_gain"][0, : self._n] = band.axis_gains
        self._each_voxel("tensor", box, image, gradient, variance, tensor, constants)

    def mix(self, image: Array, weight: float, other: Array, other_weight: float, box: Box) -> None:
        self._each_voxel("mix", box, image, weight, other, other_weight)

    def steer(self, tensor: Array, taps: np.ndarray, gradient: Array, diagonal: Array, box: Box) -> None:
        grid, rows = _walk_down(box)
        arguments = tensor, gradient, diagonal, _packed(taps), self._constants, self._region(tensor, box), rows
        self._kernels.launch("steer", grid, _WIDTH, *arguments)

    def diffuse(
        self, image: Array, flux: Array, diagonal: Array, weight: float, start: Array | None, core: Array, box: Box
    ) -> None:
        self._each_voxel("diffuse", box, image, flux, diagonal, weight, start, core, self._constants)

    def _each_voxel(self, name: str, box: Box, image: Array, *arguments: object) -> None:
        self._kernels.launch(name, _grid(box, _BLOCK), _BLOCK, image, *arguments, self._region(image, box))

    def _load(self, name: str, **defines: int) -> Kernels:
        return self._backend.load(read_source(Path(__file__).with_name(name)), DIMS=self._n, **defines)

    def _blurs(self, taps: np.ndarray) -> Kernels:
        radius = taps.shape[1] // 2
        return self._load("blur.cu", RADIUS=radius, RUN=_RUN[radius])

    def _region(self, field: Array, box: Box) -> np.ndarray:
        starts = [span.start for span in box]
        stops = [span.stop for span in box]
        return np.array([(field.shape[-4:], starts, stops, self._cyclic_axis)], _REGION)


def _packed(taps: np.ndarray) -> np.ndarray:
    packed = np.zeros(1, _TAPS)
    packed["along"][0, -len(taps) :, : taps.shape[1]] = taps
    return packed


def _grid(box: Box, block: tuple[int, int, int], run: int = 1) -> tuple[int, int, int]:
    _, depth, height, width = (span.stop - span.start for span in box)
    return blocks(depth, block[2] * run), blocks(height, block[1]), blocks(width, block[0])


def _walk_down(box: Box) -> tuple[tuple[int, int, int], int]:
    """The grid of a kernel whose blocks walk down a slice, and the rows for each block."""
    frames, depth, height, width = (span.stop - span.start for span in box)
    rows = blocks(height, blocks(height, _ROWS))
    return (frames * depth, blocks(height, rows), blocks(width, _WIDTH)), rows
