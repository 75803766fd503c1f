"""A structural scan to cluster into tissues."""

from dataclasses import dataclass

import numpy as np

from napari_medgpu.core.volume import Volume
from napari_medgpu.samples import head

_T1_SIGNAL = np.array([200, 560, 860], np.float32)  # fluid, grey matter, white matter


@dataclass(frozen=True)
class Brain:
    t1: Volume
    mask: Volume
    tissue: np.ndarray
    """What fills most of each voxel: 1 for fluid, 2 for grey matter, 3 for white matter, and 0 outside."""


def brain(*, noise: float = 30.0, seed: int = 0) -> Brain:
    """A skull-stripped T1-weighted brain with partial volumes and Gaussian noise."""
    fractions = head.tissues()
    inside = fractions.sum(axis=0) > 0.5
    t1 = np.einsum("t,t...->...", _T1_SIGNAL, fractions)
    t1 += noise * np.random.default_rng(seed).standard_normal(t1.shape, np.float32)
    return Brain(
        t1=head.in_mni(np.where(inside, t1, 0), head.GRID, "brain"),
        mask=head.in_mni(inside.astype(np.uint8), head.GRID, "brain mask"),
        tissue=np.where(inside, fractions.argmax(axis=0) + 1, 0),
    )
