"""The template, and the one grid in its space on which all subjects' results lie."""

import math
import re
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

import numpy as np

from napari_medgpu import cluster, filters
from napari_medgpu.anatomy.templates import is_template_name
from napari_medgpu.core.volume import Volume
from napari_medgpu.errors import MedGPUError
from napari_medgpu.register.to_template import as_fixed

_LEAST_BACKGROUND = 0.2  # of a template's voxels


@dataclass(frozen=True)
class Space:
    template: str
    """A name or a file."""
    voxel_mm: float

    @property
    def files(self) -> list[Path]:
        return [] if is_template_name(self.template) else [Path(self.template)]

    @property
    def settings(self) -> dict[str, object]:
        return {"template": Path(self.template).name, "voxel_mm": self.voxel_mm}

    @property
    def brain(self) -> Volume:
        """The template at its own resolution."""
        return _brain(self.template, self._changed)

    @property
    def label(self) -> str:
        return str(self.brain.known.space)

    @property
    def mask(self) -> Volume:
        """The template's brain, on the grid of the results."""
        return _mask(self, self._changed)

    def tissues(self) -> Volume:
        """On that grid too: 1 is fluid, 2 grey matter and 3 white."""
        labels: Volume = cluster.tissues(_on_grid(self.brain, self.mask), mask=self.mask, device="cpu")["labels"]
        return labels

    @property
    def _changed(self) -> int:
        return sum(file.stat().st_mtime_ns for file in self.files if file.exists())


@lru_cache(maxsize=1)
def _brain(template: str, _changed: int) -> Volume:
    brain = as_fixed(template, None)
    if brain.ndim != 3 or (np.asarray(brain) == 0).mean() < _LEAST_BACKGROUND:
        raise MedGPUError(f"The template {brain.name} must be a 3D brain that is 0 outside. Strip it with brain-mask.")
    space = brain.known.space or re.sub("[^A-Za-z0-9]", "", brain.name) or "template"
    return brain.knowing(entities={"space": space})


@lru_cache(maxsize=2)
def _mask(space: Space, _changed: int) -> Volume:
    """The grid runs along the scanner's axes, and has a voxel at the origin."""
    brain = space.brain
    inside = np.asarray(brain) > 0
    ends = [np.flatnonzero(inside.any(axis=others))[[0, -1]] for others in ((0, 1), (0, 2), (1, 2))]
    corners = brain.affine[:3, :3] @ np.reshape(np.meshgrid(*ends), (3, -1)) + brain.affine[:3, 3:]
    first = np.floor(corners.min(axis=1) / space.voxel_mm) - 1
    last = np.ceil(corners.max(axis=1) / space.voxel_mm) + 1
    affine = np.diag([space.voxel_mm] * 3 + [1.0])
    affine[:3, 3] = first * space.voxel_mm
    shape = tuple(math.floor(length) for length in (last - first + 1)[::-1])
    grid = Volume(np.zeros(shape, np.uint8), affine, header=brain.header, known=brain.known, name="template mask")
    share = _on_grid(brain.with_data(inside.astype(np.float32)), grid)
    return grid.with_data((share.data > 0.5).astype(np.uint8))


def _on_grid(image: Volume, grid: Volume) -> Volume:
    resampled: Volume = filters.resample(image, grid, interpolation="linear", device="cpu")
    return resampled
