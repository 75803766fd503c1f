"""Local ambient occlusion: the light that reaches each voxel from within a small sphere around it.

The grid must have an empty margin, with neither tissue nor sources, that is wider than the sphere's radius.
"""

import math
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from napari_medgpu.compute import Array, Backend, Progress, blocks, in_threads, read_source, spans
from napari_medgpu.render.blocks import BLOCK, any_in_block, grown

SOLID = 255
"""The density of a voxel that is all tissue."""

_THREADS = (32, 4, 4)


@dataclass(frozen=True)
class Sphere:
    radius: float
    """In voxels."""
    rays: int
    steps: int
    passed: float
    """The share of light that passes one voxel's length of solid tissue."""

    def offsets(self, shape: tuple[int, ...]) -> np.ndarray:
        """(rays, steps) differences of flat index. Half of the rays form a Fibonacci spiral, and half oppose them."""
        turn = np.arange(self.rays // 2) + 0.5
        z = turn / len(turn)
        angle = turn * math.pi * (3 - math.sqrt(5))
        directions = np.column_stack([z, np.sqrt(1 - z**2) * np.sin(angle), np.sqrt(1 - z**2) * np.cos(angle)])
        # Rays are staggered, or the steps would show as shells around a small source.
        distances = (np.arange(self.steps) + (turn[:, None] * math.sqrt(2)) % 1) * self.radius / self.steps
        half = np.rint(directions[:, None] * distances[..., None]) @ (shape[1] * shape[2], shape[2], 1)
        return np.concatenate([half, -half]).astype(np.int32)

    @property
    def loss(self) -> float:
        """The share of light that one step loses for each unit of density."""
        return float(1 - self.passed ** (self.radius / self.steps)) / SOLID


def ambient(backend: Backend, density: Array, needed: Array, sphere: Sphere, progress: Progress) -> Array:
    """The share of the sphere's surface that each voxel sees, in the blocks that are `needed`."""
    out = backend.empty((*density.shape, 1))
    _gather(backend, density, None, needed, sphere, 0, out, progress)
    return out


def emitted(
    backend: Backend, density: Array, source: Array, sphere: Sphere, own: float, out: Array, progress: Progress
) -> Array:
    """Write the warm and cool light at each voxel to `out`, and return the blocks that may have some.

    The light is the mean, over directions and distances, of the source as it is seen, plus `own` times the voxel's own.
    """
    lit = grown(any_in_block(source != 0), math.ceil(sphere.radius / BLOCK))
    _gather(backend, density, source, lit, sphere, own, out, progress)
    return lit


def _gather(
    backend: Backend,
    density: Array,
    source: Array | None,
    needed: Array,
    sphere: Sphere,
    own: float,
    out: Array,
    progress: Progress,
) -> None:
    offsets = backend.upload(sphere.offsets(density.shape))
    shape = density.shape
    if backend.is_gpu:
        text = read_source(Path(__file__).with_name("gather.cu"))
        kernels = backend.load(text, SOURCES=source is not None, STEPS=sphere.steps, BLOCK=BLOCK)
        grid = tuple(map(blocks, shape[::-1], _THREADS))
        arguments = density, source, needed, *shape, offsets, len(offsets), sphere.loss, own, out
        kernels.launch("gather", grid, _THREADS, *arguments)
        return
    from napari_medgpu.render.gather_cpu import gather

    flat = np.empty(0, np.float32) if source is None else source.reshape(-1)
    given = density, flat, needed, offsets, np.float32(sphere.loss), np.float32(own), out
    in_threads(
        lambda part: gather(*given, part.start, part.stop), spans(shape[0], BLOCK), lambda _: progress.advance(0)
    )
