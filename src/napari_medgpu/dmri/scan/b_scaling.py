"""b-values that are held in the lengths of the gradient vectors.

Some scanners run several shells under one nominal b-value, and shorten the vectors: a volume's b-value is the nominal
one times its vector's squared length. Other tables only lack normalising. The signal tells which it is.
"""

import numpy as np

from napari_medgpu.core.gradients import HIGHEST_REFERENCE_B, Gradients, encoding_of
from napari_medgpu.dmri.scan.survey import Survey
from napari_medgpu.errors import MedGPUError

_ROUNDING = 0.02  # of a length
_HARMLESS = 0.05  # a length this near to 1 is taken for a coarse rounding, unless the signal follows it
_MISFIT = 0.02  # of a volume's log level; a smooth curve follows the right b-values this well
_DECISIVE = 20  # twice the log of the ratio of two likelihoods


def has_lengths(gradients: Gradients) -> bool:
    """Whether any weighted volume's vector is not of unit length."""
    return _furthest_from_1(gradients) > _ROUNDING


def scaled(gradients: Gradients) -> Gradients:
    """With the squared lengths taken into the b-values."""
    factors = np.where(_is_directed(gradients), gradients.lengths**2, 1)
    return Gradients(gradients.bvals * factors, gradients.bvecs, frame=gradients.frame, **encoding_of(gradients))


def normalised(gradients: Gradients) -> Gradients:
    """With the b-values kept, and the lengths forgotten."""
    return Gradients(gradients.bvals, gradients.bvecs, frame=gradients.frame, **encoding_of(gradients))


def lengths_hold_b(survey: Survey, gradients: Gradients, scan: str) -> bool:
    """Whether the b-values need scaling. Refuses a table of which neither its numbers nor the signal tell."""
    is_weighted = _is_directed(gradients)
    lengths = gradients.lengths[is_weighted]
    nominal = gradients.bvals[is_weighted] / lengths**2
    if np.ptp(lengths) > _HARMLESS * lengths.max() and np.ptp(nominal) < _HARMLESS * nominal.max():
        return False  # the b-values follow the lengths already
    if survey.bright.size:
        is_usable = survey.levels > 0
        levels = np.log(survey.levels[is_usable])
        kept, changed = (_deviance(levels, table, is_usable) for table in (gradients, scaled(gradients)))
        if abs(kept - changed) > _DECISIVE:
            return changed < kept
    if _furthest_from_1(gradients) <= _HARMLESS:
        return False
    raise MedGPUError(
        f"The gradient vectors of {scan} have lengths from {lengths.min():.3g} to {lengths.max():.3g}, and its signal "
        "does not tell whether they hold the b-values. Give b_scaling=True (--b-scaling) to multiply each b-value by "
        "the squared length, or b_scaling=False (--no-b-scaling) to keep the b-values."
    )


def _is_directed(gradients: Gradients) -> np.ndarray:
    return (gradients.bvals > HIGHEST_REFERENCE_B) & (gradients.lengths > 0) & (gradients.b_delta != 0)


def _furthest_from_1(gradients: Gradients) -> float:
    return float(np.abs(gradients.lengths[_is_directed(gradients)] - 1).max(initial=0))


def _deviance(log_levels: np.ndarray, gradients: Gradients, is_usable: np.ndarray) -> float:
    """How badly a tensor, with a cubic in b, follows the volumes' levels."""
    b = gradients.bvals[is_usable] / gradients.bvals.max()
    x, y, z = gradients.bvecs[is_usable].T
    design = np.column_stack([b**0, b, b**2, b**3, *(b * term for term in (x * x, y * y, x * y, x * z, y * z))])
    solution, _, rank, _ = np.linalg.lstsq(design, log_levels)
    freedom = max(len(b) - rank, 1)
    return float(freedom * np.log(np.square(log_levels - design @ solution).sum() / freedom + _MISFIT**2))
