"""The voxelwise steps of the monomial method on a GPU. They take the whole tile, which costs little."""

from pathlib import Path

import numpy as np

from napari_medgpu.compute import Array, Backend, blocks, read_source
from napari_medgpu.denoise.method import Box
from napari_medgpu.denoise.monomial import design

_BLOCK = 256
_CONSTANTS = np.array(
    [(design.STRONGEST, design.THRESHOLD, design.STEEPNESS, design.UNTOUCHED)],
    [(name, "f4") for name in ("strongest", "threshold", "steepness", "untouched")],
)


class CudaVoxelwise:
    """See `method.Voxelwise`."""

    def __init__(self, backend: Backend, n: int) -> None:
        self._kernels = backend.load(read_source(Path(__file__).with_name("voxelwise.cu")), DIMS=n)

    def tensor(self, responses: Array, gain: float, variance: Array | None, box: Box) -> None:
        self._launch("tensor", responses[0].size, responses, gain, variance)

    def remove(self, image: Array, tensor: Array, parts: Array, most: float, variance: Array | None, box: Box) -> None:
        self._launch("remove_noise", image.size, image, tensor, parts, most, variance)

    def _launch(self, name: str, voxels: int, *arguments: object) -> None:
        self._kernels.launch(name, blocks(voxels, _BLOCK), _BLOCK, *arguments, _CONSTANTS, voxels)
