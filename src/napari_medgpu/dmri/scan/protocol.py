"""What a scan's gradients can determine, and what the user should know about them."""

from dataclasses import dataclass

import numpy as np

from napari_medgpu.core.gradients import HIGHEST_REFERENCE_B, Gradients
from napari_medgpu.errors import MedGPUError

UNIT = 1e-3
"""Models work in um^2/ms and ms/um^2, so that numbers are about 1. Both a diffusivity in mm^2/s and such a b-value
are this many times the other form."""

_HIGHEST_B = 1e6  # s/mm^2; the lowest weighting in s/m^2 is far above it
_SHELL_WIDTH = 1.25  # b-values within this ratio do not tell compartments apart
_WORST_CONDITION = 100  # of the directions' design; even spreads give 1.6, and the poorest in use about 10


@dataclass(frozen=True, eq=False)
class Protocol:
    """The measurements as the models see them."""

    b: np.ndarray
    """In ms/um^2, never rounded to shells. It is 0 for a reference volume that has no direction."""
    vectors: np.ndarray
    is_reference: np.ndarray
    shapes: np.ndarray
    """Of the b-tensors, as `Gradients.b_delta`."""

    @property
    def is_single_shell(self) -> bool:
        weighted = self.b[~self.is_reference]
        return bool(weighted.max() <= _SHELL_WIDTH * weighted.min())

    @property
    def quadratic_terms(self) -> np.ndarray:
        """(measurements, 6): times a tensor's xx, xy, yy, xz, yz and zz, the diffusivity that each volume measures."""
        x, y, z = self.vectors.T
        along = np.stack([x * x, 2 * x * y, y * y, 2 * x * z, 2 * y * z, z * z], axis=1)
        return self.shapes[:, None] * along + np.outer((1 - self.shapes) / 3, [1, 0, 1, 0, 0, 1])


def directed_b(gradients: Gradients) -> np.ndarray:
    """The b-values, with 0 where a volume lacks the direction that its encoding needs."""
    return gradients.bvals * ((gradients.lengths > 0) | (gradients.b_delta == 0))


def unchecked(gradients: Gradients) -> Protocol:
    is_reference = gradients.bvals <= HIGHEST_REFERENCE_B
    return Protocol(directed_b(gradients) * UNIT, gradients.bvecs, is_reference, gradients.b_delta)


def check_unit(gradients: Gradients, name: str) -> None:
    if not HIGHEST_REFERENCE_B < (highest := gradients.bvals.max()) < _HIGHEST_B:
        raise MedGPUError(
            f"The highest b-value of {name} is {highest:g}, which is no diffusion weighting in s/mm^2. "
            "Give b-values in that unit, such as 1000."
        )


def protocol_of(gradients: Gradients, name: str) -> Protocol:
    """Refuses gradients that cannot determine a tensor, which every model starts from."""
    bvals = gradients.bvals
    protocol = unchecked(gradients)
    check_unit(gradients, name)
    terms = protocol.quadratic_terms[~protocol.is_reference]
    if (found := np.linalg.matrix_rank(terms, rtol=1 / _WORST_CONDITION)) < terms.shape[1]:
        raise MedGPUError(
            f"{name} has too few gradient directions: a fit needs 6 independent ones, and its {len(terms)} weighted "
            f"volumes give {found}. Check the gradient table, or use a scan with more directions."
        )
    design = np.column_stack([protocol.b[:, None] / protocol.b.max() * protocol.quadratic_terms, np.ones(len(bvals))])
    if not protocol.is_reference.any() and (protocol.is_single_shell or np.linalg.matrix_rank(design, rtol=1e-3) < 7):
        raise MedGPUError(
            f"{name} has no reference volume (b up to {HIGHEST_REFERENCE_B:g}), and its b-values do not tell the "
            "unweighted signal from diffusion. Include the b = 0 volumes."
        )
    return protocol


def warnings_about(gradients: Gradients, protocol: Protocol) -> list[str]:
    warnings = []
    references = gradients.bvals[protocol.is_reference]
    if not len(references):
        warnings.append(
            f"There is no reference volume (b up to {HIGHEST_REFERENCE_B:g}), so s0 is extrapolated and every map "
            "is less certain."
        )
    elif references.min() > 0:
        span = " to ".join(f"{b:g}" for b in sorted({references.min(), references.max()}))
        use = "keeps their b-values" if protocol.b.all() else "takes those that have no direction as unweighted"
        warnings.append(f"No volume has b = 0; those at b = {span} are the reference. The model {use}, and fits s0.")
    return warnings
