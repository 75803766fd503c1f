"""The values of a stack of maps at some of its voxels."""

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True, eq=False)
class VoxelValues:
    places: np.ndarray
    """Ascending indices into a flattened frame, (k, j, i) in C order."""
    values: np.ndarray
    """(maps, places)."""

    def at(self, places: np.ndarray) -> np.ndarray | None:
        """(maps, these places), or None unless all of them were kept."""
        columns = np.searchsorted(self.places, places)
        if (columns == len(self.places)).any() or (self.places[columns] != places).any():
            return None
        return self.values[:, columns]
