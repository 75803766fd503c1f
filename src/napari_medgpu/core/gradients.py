"""The diffusion weighting of each volume of a scan."""

import copy
from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike

from napari_medgpu.compute import to_host
from napari_medgpu.errors import MedGPUError, check_choice

HIGHEST_REFERENCE_B = 100.0
"""s/mm^2. Volumes up to this are references: scanners give their unweighted volumes b-values from 0 to about 65."""

_SHORTEST_VECTOR = 1e-6


@dataclass(frozen=True, eq=False, init=False, repr=False)
class Gradients:
    """The b-value and the gradient direction of each volume.

    Parameters
    ----------
    bvals : (N,) array
        In s/mm^2.
    bvecs : (N, 3) or (3, N) array
        Vectors are scaled to unit length. `fit` finds out whether their lengths held the b-values. A reference
        volume's may be zero or NaN. In a scan of trace images, all are zero.
    frame : {"fsl", "scanner"}
        FSL's vectors lie along the image's i, j and k axes, with i reversed if the affine's determinant is positive.
        The scanner's, which MRtrix uses, are in RAS axes.

    Attributes
    ----------
    bvals : (N,) array
    bvecs : (N, 3) array
        Unit vectors, or zeros where a volume has no direction.
    frame : str
    """

    bvals: np.ndarray
    bvecs: np.ndarray
    frame: Literal["fsl", "scanner"]
    lengths: np.ndarray
    """Private to the package: the vectors' lengths as given, in which some scanners encode a weighting."""

    def __init__(self, bvals: ArrayLike, bvecs: ArrayLike, *, frame: Literal["fsl", "scanner"] = "fsl") -> None:
        check_choice("frame", frame, ("fsl", "scanner"))
        values = _checked_bvals(_numbers(bvals, "b-values"))
        vectors = _one_vector_a_row(_numbers(bvecs, "gradient vectors"), len(values))
        with np.errstate(over="ignore"):
            lengths = np.linalg.norm(vectors, axis=1)
        missing = ~np.isfinite(lengths) | (lengths < _SHORTEST_VECTOR)
        is_weighted = values > HIGHEST_REFERENCE_B
        is_trace = (lengths[is_weighted] == 0).all()
        if len(faulty := np.flatnonzero(missing & is_weighted)) and not is_trace:
            raise MedGPUError(
                f"Volume {faulty[0]} (counting from 0) has b = {values[faulty[0]]:g} but no gradient direction. "
                "If it is a trace image that the scanner added, remove it from the scan and the table."
            )
        vectors[missing] = lengths[missing] = 0
        vectors[~missing] /= lengths[~missing, None]
        for array in (values, vectors, lengths):
            array.flags.writeable = False
        self.__dict__.update(bvals=values, bvecs=vectors, frame=frame, lengths=lengths)

    def __len__(self) -> int:
        return len(self.bvals)

    def __repr__(self) -> str:
        return f"<Gradients of {len(self)} volumes, b from {self.bvals.min():g} to {self.bvals.max():g} s/mm^2>"


def of_volumes(gradients: Gradients, chosen: np.ndarray) -> Gradients:
    """The entries of some volumes, bit for bit."""
    part = copy.copy(gradients)
    for name in ("bvals", "bvecs", "lengths"):
        part.__dict__[name] = getattr(gradients, name)[chosen]
        getattr(part, name).flags.writeable = False
    return part


def fsl_to_scanner(affine: np.ndarray) -> np.ndarray:
    """The matrix that takes a vector in FSL's frame to RAS axes, for an image with this affine."""
    axes = affine[:3, :3] / np.linalg.norm(affine[:3, :3], axis=0)
    return axes * (-1, 1, 1) if np.linalg.det(axes) > 0 else axes


def in_fsl_frame(gradients: Gradients, affine: np.ndarray) -> Gradients:
    """The same gradients in FSL's frame, for an image with this affine."""
    if gradients.frame == "fsl":
        return gradients
    turned = Gradients(gradients.bvals, gradients.bvecs @ np.linalg.inv(fsl_to_scanner(affine)).T)
    return Gradients(gradients.bvals, turned.bvecs * gradients.lengths[:, None])


def _numbers(values: ArrayLike, what: str) -> np.ndarray:
    try:
        return to_host(values).astype(np.float64, order="C", casting="same_kind")
    except (TypeError, ValueError):
        raise MedGPUError(f"The {what} must be an array of numbers. For files, use read_gradients.") from None


def _checked_bvals(values: np.ndarray) -> np.ndarray:
    if values.size == 0 or values.size != max(values.shape, default=1):
        raise MedGPUError(f"The b-values must be one row or one column, not a table of shape {values.shape}.")
    values = values.ravel()
    if len(faulty := np.flatnonzero(~np.isfinite(values) | (values < 0))):
        raise MedGPUError(
            f"The b-value of volume {faulty[0]} (counting from 0) is {values[faulty[0]]:g}. It must be 0 or more."
        )
    return values


def _one_vector_a_row(vectors: np.ndarray, count: int) -> np.ndarray:
    if vectors.ndim != 2 or 3 not in vectors.shape:
        raise MedGPUError(f"The gradient vectors must be 3 rows or 3 columns, not a table of shape {vectors.shape}.")
    if vectors.shape[1] != 3:
        vectors = vectors.T.copy()
    if len(vectors) != count:
        raise MedGPUError(f"There are {count} b-values but {len(vectors)} vectors. Give one of each for every volume.")
    return vectors
