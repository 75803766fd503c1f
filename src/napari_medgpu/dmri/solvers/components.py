"""A fitted tensor's six components, as FSL and MRtrix store them."""

from collections.abc import Mapping, Sequence

import numpy as np

from napari_medgpu.compute import Array, array_module
from napari_medgpu.dmri.solvers.estimator import Quantity

QUANTITIES = (
    Quantity(
        "tensor_fsl", "scalar", "The tensor as FSL has it: xx, xy, xz, yy, yz, zz in the bvecs' frame", "mm^2/s", 6
    ),
    Quantity("tensor_mrtrix", "scalar", "The tensor as MRtrix has it: xx, yy, zz, xy, xz, yz in RAS axes", "mm^2/s", 6),
)
WORKING_BYTES = 300

_FSL = ((0, 0), (0, 1), (0, 2), (1, 1), (1, 2), (2, 2))
_MRTRIX = ((0, 0), (1, 1), (2, 2), (0, 1), (0, 2), (1, 2))


def added_to(quantities: Sequence[Quantity]) -> list[Quantity]:
    """The predicted signal stays last."""
    return sorted([*quantities, *QUANTITIES], key=lambda quantity: quantity.name == "predicted")


def of_tensor(maps: Mapping[str, Array], to_scanner: np.ndarray) -> dict[str, Array]:
    """From the eigenvalues and the first two eigenvectors, which are in the gradients' frame."""
    left, _, right = np.linalg.svd(to_scanner)  # a sheared grid must not change the eigenvalues
    return {"tensor_fsl": _components(maps, np.eye(3), _FSL), "tensor_mrtrix": _components(maps, left @ right, _MRTRIX)}


def _components(maps: Mapping[str, Array], rotation: np.ndarray, order: Sequence[tuple[int, int]]) -> Array:
    first, second = (
        [maps[name][0] * a + maps[name][1] * b + maps[name][2] * c for a, b, c in rotation.tolist()]
        for name in ("direction", "direction2")
    )
    least = maps["l3"]
    along = maps["ad"] - least
    across = maps["l2"] - least
    parts = [along * first[i] * first[j] + across * second[i] * second[j] + least * float(i == j) for i, j in order]
    return array_module(least).stack(parts)
