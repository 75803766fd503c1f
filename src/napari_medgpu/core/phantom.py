"""A tiny head, on which operators are rehearsed so that their loops are compiled before a user waits for them."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from napari_medgpu.core.gradients import Gradients
from napari_medgpu.core.volume import Volume

_GRID = (16, 20, 20)
_AFFINE = np.diag([8.0, 8, 8, 1])


def head(frames: int | None = None, **facts: Any) -> Volume:
    """Three nested tissues in air, with noise."""
    radius = np.sqrt(sum(axis**2 for axis in np.ix_(*(np.linspace(-1.2, 1.2, length) for length in _GRID))))
    tissues = 300 * (3 - np.digitize(radius, [0.5, 0.8, 1]))
    values = np.random.default_rng(0).normal(tissues, 10, _GRID if frames is None else (frames, *_GRID))
    return Volume(np.abs(values).astype(np.float32), _AFFINE, name="phantom", **facts)


def diffusion_scan(shells: Sequence[float] = (1000, 2000, 2000)) -> Volume:
    """A few voxels of one fibre in free water, with 30 volumes for each of the b-values."""
    random = np.random.default_rng(0)
    bvals = np.concatenate([np.zeros(6), np.repeat(shells, 30)])
    bvecs = random.normal(size=(len(bvals), 3))
    bvecs /= np.linalg.norm(bvecs, axis=1, keepdims=True)
    signal = 900 * np.exp(-bvals * (0.2e-3 + 1.5e-3 * bvecs[:, 0] ** 2)) + 100 * np.exp(-bvals * 3e-3)
    noise = random.normal(0, 20, (2, len(bvals), 4, 4, 4))
    values = np.hypot(signal[:, None, None, None] + noise[0], noise[1]).astype(np.float32)
    return Volume(values, _AFFINE, gradients=Gradients(bvals, bvecs), name="phantom")
