"""One model and one protocol on one device: what the grid search, the least squares and the sampler share."""

from collections.abc import Collection
from pathlib import Path
from typing import Any

import numpy as np

from napari_medgpu import compute
from napari_medgpu.compute import Backend
from napari_medgpu.dmri.generation import code_cache
from napari_medgpu.dmri.generation.model_code import ModelCode
from napari_medgpu.dmri.solvers.batches import whole_vectors

OPERATIONS_PER_LAUNCH = 2e11
"""About a tenth of a second on a small card."""


def lanes_within(measurements: int, most_each: int) -> int:
    """The fewest GPU threads for a voxel, up to a warp, that leave each at most so many measurements."""
    return next((lanes for lanes in (1, 2, 4, 8, 16) if measurements <= lanes * most_each), 32)


def cuda_source(code: ModelCode, method: str) -> str:
    return code.cuda + compute.read_source(Path(__file__).with_name(f"{method}.cu"))


def cpu_source(code: ModelCode, method: str, **defines: int) -> str:
    constants = "".join(f"{name} = {int(value)}\n" for name, value in defines.items())
    return code_cache.cpu_source(f"{method}_cpu", code.numba + constants)


def cpu_kernels(code: ModelCode, method: str, **defines: int) -> Any:
    return code_cache.import_text(cpu_source(code, method, **defines))


class Problem:
    def __init__(self, backend: Backend, code: ModelCode, table: np.ndarray, fixed: Collection[str]) -> None:
        self.backend = backend
        self.code = code
        self.layout = code.layout
        self.fixed = fixed
        self.measurements = table.shape[1]
        self.bounds = np.array([(item.lower / item.size, item.upper / item.size) for item in self.layout.parameters]).T
        """(2, parameters), in a state's units."""
        if backend.is_gpu:
            quads = np.pad(table, ((0, -len(table) % 4), (0, 0))).reshape(-1, 4, self.measurements)
            self.table = backend.upload(quads.transpose(0, 2, 1), np.float32)
        else:
            self.table = whole_vectors(table)

    def repeats_per_launch(self, voxels: int) -> int:
        """How often a launch may compute all the signals of so many voxels."""
        return max(1, int(OPERATIONS_PER_LAUNCH / (voxels * self.measurements * (self.code.operations + 10))))
