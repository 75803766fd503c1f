"""The diffusion weighting of each volume of a scan."""

import copy
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike

from napari_medgpu.compute import to_host
from napari_medgpu.errors import MedGPUError, check_choice

HIGHEST_REFERENCE_B = 100.0
"""s/mm^2. Volumes up to this are references: scanners give their unweighted volumes b-values from 0 to about 65."""

ENCODING = ("big_delta", "small_delta", "b_delta")
"""What `Gradients` may know of each volume besides its b-value and its vector."""

_SHORTEST_VECTOR = 1e-6
_LONGEST = {"big_delta": 3.0, "small_delta": 0.2}  # s; longer ones are in ms
_ROUNDING = 0.02  # of b_delta; real waveforms miss their nominal shape by less


@dataclass(frozen=True, eq=False, init=False, repr=False)
class Gradients:
    """The b-value and the gradient direction of each volume and, where they are known, its timing and shape.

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
    big_delta, small_delta : number or (N,) array, optional
        The separation and the duration of the two gradient pulses, in seconds.
    b_delta : number or (N,) array, optional
        The shape of the b-tensor: 1 for linear encoding, which is the default, 0 for spherical and -0.5 for planar.
        A planar volume's vector is the plane's normal, and a spherical one's may be zero.

    Attributes
    ----------
    bvals : (N,) array
    bvecs : (N, 3) array
        Unit vectors, or zeros where a volume has no direction.
    frame : str
    big_delta, small_delta : (N,) array or None
    b_delta : (N,) array
    """

    bvals: np.ndarray
    bvecs: np.ndarray
    frame: Literal["fsl", "scanner"]
    big_delta: np.ndarray | None
    small_delta: np.ndarray | None
    b_delta: np.ndarray
    lengths: np.ndarray
    """Private to the package: the vectors' lengths as given, in which some scanners encode a weighting."""

    def __init__(
        self,
        bvals: ArrayLike,
        bvecs: ArrayLike,
        *,
        frame: Literal["fsl", "scanner"] = "fsl",
        big_delta: ArrayLike | None = None,
        small_delta: ArrayLike | None = None,
        b_delta: ArrayLike | None = None,
    ) -> None:
        check_choice("frame", frame, ("fsl", "scanner"))
        values = _checked_bvals(_numbers(bvals, "b-values"))
        vectors = _one_vector_a_row(_numbers(bvecs, "gradient vectors"), len(values))
        with np.errstate(over="ignore"):
            lengths = np.linalg.norm(vectors, axis=1)
        missing = ~np.isfinite(lengths) | (lengths < _SHORTEST_VECTOR)
        encoding = _checked_encoding(values, big_delta, small_delta, b_delta)
        is_directed = (values > HIGHEST_REFERENCE_B) & (encoding["b_delta"] != 0)
        is_trace = (lengths[is_directed] == 0).all()
        if len(faulty := np.flatnonzero(missing & is_directed)) and not is_trace:
            raise MedGPUError(
                f"Volume {faulty[0]} (counting from 0) has b = {values[faulty[0]]:g} but no gradient direction. "
                "If it is a trace image that the scanner added, remove it from the scan and the table. "
                "If its encoding is spherical, give b_delta to the fit, or BDelta in the sidecar."
            )
        vectors[missing] = lengths[missing] = 0
        vectors[~missing] /= lengths[~missing, None]
        for array in (values, vectors, lengths):
            array.flags.writeable = False
        self.__dict__.update(bvals=values, bvecs=vectors, frame=frame, lengths=lengths, **encoding)

    def __len__(self) -> int:
        return len(self.bvals)

    def __repr__(self) -> str:
        return f"<Gradients of {len(self)} volumes, b from {self.bvals.min():g} to {self.bvals.max():g} s/mm^2>"


def of_volumes(gradients: Gradients, chosen: np.ndarray) -> Gradients:
    """The entries of some volumes, bit for bit."""
    part = copy.copy(gradients)
    for name in ("bvals", "bvecs", "lengths", *ENCODING):
        if (values := getattr(gradients, name)) is not None:
            part.__dict__[name] = values[chosen]
            getattr(part, name).flags.writeable = False
    return part


def encoding_of(gradients: Gradients) -> dict[str, Any]:
    """The timings that are known, and the shapes unless all are linear, as arguments of `Gradients`."""
    found = {name: values for name in ENCODING if (values := getattr(gradients, name)) is not None}
    if (gradients.b_delta == 1).all():
        del found["b_delta"]
    return found


def with_encoding(gradients: Gradients, **encoding: Any) -> Gradients:
    """The same b-values and vectors, bit for bit, with these timings or shapes. None keeps what is there."""
    given = {name: values for name, values in encoding.items() if values is not None}
    if not given:
        return gradients
    checked = Gradients(gradients.bvals, gradients.bvecs, **encoding_of(gradients) | given)
    changed = copy.copy(gradients)
    changed.__dict__.update({name: getattr(checked, name) for name in ENCODING})
    return changed


def with_directions(
    gradients: Gradients, directions: np.ndarray, frame: Literal["fsl", "scanner"] | None = None
) -> Gradients:
    """The same table with its vectors turned to (N, 3) `directions`. Their lengths and all else are kept."""
    encoding = encoding_of(gradients)
    units = Gradients(gradients.bvals, directions, **encoding).bvecs
    return Gradients(gradients.bvals, units * gradients.lengths[:, None], frame=frame or gradients.frame, **encoding)


def fsl_to_scanner(affine: np.ndarray) -> np.ndarray:
    """The matrix that takes a vector in FSL's frame to RAS axes, for an image with this affine."""
    axes = affine[:3, :3] / np.linalg.norm(affine[:3, :3], axis=0)
    return axes * (-1, 1, 1) if np.linalg.det(axes) > 0 else axes


def in_fsl_frame(gradients: Gradients, affine: np.ndarray) -> Gradients:
    """The same gradients in FSL's frame, for an image with this affine."""
    if gradients.frame == "fsl":
        return gradients
    return with_directions(gradients, gradients.bvecs @ np.linalg.inv(fsl_to_scanner(affine)).T, "fsl")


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


def _checked_encoding(bvals: np.ndarray, big_delta: Any, small_delta: Any, b_delta: Any) -> dict[str, Any]:
    separation = _checked_times(big_delta, "big_delta", bvals)
    duration = _checked_times(small_delta, "small_delta", bvals)
    if separation is not None and duration is not None and (duration > separation).any():
        raise MedGPUError("The pulses last longer than their separation. Exchange big_delta and small_delta.")
    shapes = _one_a_volume(1 if b_delta is None else b_delta, "b_delta", len(bvals))
    for nominal in (1, 0, -0.5):
        shapes[np.abs(shapes - nominal) <= _ROUNDING] = nominal
    if len(faulty := np.flatnonzero(~((shapes >= -0.5) & (shapes <= 1)))):
        raise MedGPUError(
            f"The b_delta of volume {faulty[0]} (counting from 0) is {shapes[faulty[0]]:g}. "
            "It must be from -0.5 (planar) through 0 (spherical) to 1 (linear)."
        )
    shapes.flags.writeable = False
    return {"big_delta": separation, "small_delta": duration, "b_delta": shapes}


def _checked_times(given: Any, name: str, bvals: np.ndarray) -> np.ndarray | None:
    """A reference has no pulses, and may have 0."""
    if given is None:
        return None
    times = _one_a_volume(given, name, len(bvals))
    is_sound = ((times > 0) & (times <= _LONGEST[name])) | ((times == 0) & (bvals <= HIGHEST_REFERENCE_B))
    if not is_sound.all():
        raise MedGPUError(
            f"{name} holds {times[is_sound.argmin()]:g}, which is no time from 0 to {_LONGEST[name]:g} s. "
            "Give it in seconds, such as 0.02 for 20 ms."
        )
    times.flags.writeable = False
    return times


def _one_a_volume(given: Any, name: str, count: int) -> np.ndarray:
    try:
        values = to_host(given).astype(np.float64, casting="same_kind").ravel()
    except (TypeError, ValueError):
        raise MedGPUError(f"{name} must be one number, or one for each volume.") from None
    if len(values) not in (1, count):
        raise MedGPUError(f"{name} has {len(values)} values. Give one, or one for each of the {count} volumes.")
    return np.broadcast_to(values, count).copy()


def _one_vector_a_row(vectors: np.ndarray, count: int) -> np.ndarray:
    if vectors.ndim != 2 or 3 not in vectors.shape:
        raise MedGPUError(f"The gradient vectors must be 3 rows or 3 columns, not a table of shape {vectors.shape}.")
    if vectors.shape[1] != 3:
        vectors = vectors.T.copy()
    if len(vectors) != count:
        raise MedGPUError(f"There are {count} b-values but {len(vectors)} vectors. Give one of each for every volume.")
    return vectors
