"""The diffusion weighting of each volume of a scan."""

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True, eq=False)
class Gradients:
    """b-values in s/mm^2, and unit vectors as an (N, 3) array in FSL's frame."""

    bvals: np.ndarray
    bvecs: np.ndarray

    def __len__(self) -> int:
        return len(self.bvals)
