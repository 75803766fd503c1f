"""The part of a convolution that each device's loops are given."""

from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from napari_medgpu.compute import Array

Box: TypeAlias = tuple[slice, ...]


@dataclass(frozen=True)
class Planes:
    """What a box is computed from: out[t, z, y, x] = sum of w[a, b, c, d] values[at_t[t+a], at_z[z+b], y+c, x+d]."""

    values: Array
    at_t: np.ndarray
    at_z: np.ndarray
