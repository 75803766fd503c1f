"""What the signal says of a scan's gradients and gains, so that preprocessing sees the scan as a fit will.

The corrected scan keeps its gains and its table's convention. Changing or refusing them is for the fit.
"""

from contextlib import suppress
from typing import NamedTuple

import numpy as np

from napari_medgpu.core.gradients import Gradients, fsl_to_scanner, with_directions
from napari_medgpu.core.volume import Volume
from napari_medgpu.dmri.preprocessing.motion.prediction import turned
from napari_medgpu.dmri.scan import b_scaling
from napari_medgpu.dmri.scan.gains import gains_of
from napari_medgpu.dmri.scan.orientation import check_orientation
from napari_medgpu.dmri.scan.survey import Survey, sample_of
from napari_medgpu.errors import MedGPUError
from napari_medgpu.register.distortion.encoding import Warn


class Weighting(NamedTuple):
    gradients: Gradients
    """With the true b-values, also where the vectors' lengths held them."""
    gains: np.ndarray
    """Of each volume. They differ from 1 where series were joined."""


def weighting_of(scan: Volume, table: Gradients) -> Weighting:
    """Where the signal does not tell, the scan is taken as it is."""
    values = sample_of(scan, int(table.bvals.argmin()))
    gains = np.ones(len(table))
    with suppress(MedGPUError):
        if b_scaling.has_lengths(table) and b_scaling.lengths_hold_b(Survey(values, table), table, scan.name):
            table = b_scaling.scaled(table)
    with suppress(MedGPUError):
        gains = gains_of(Survey(values, table), np.arange(len(table)), scan.name)
    return Weighting(table, gains)


def turned_with_head(corrected: Volume, table: Gradients, poses: np.ndarray, warn: Warn) -> Gradients:
    """Turn a table in FSL's frame by the head's poses.

    A flipped table would turn the wrong way. So it is turned as the right one does, and then flipped back.
    """
    to_scanner = fsl_to_scanner(corrected.affine)
    verdict = check_orientation(corrected, table, "correct")
    if verdict.change:
        to_scanner = to_scanner @ np.linalg.lstsq(table.bvecs, verdict.gradients.bvecs)[0].T
        warn(
            f"The gradients of {corrected.name} do not match its anatomy, so a fit will refuse them. Its fibres join "
            f"up clearly better if you {verdict.change}. To apply that, give the fit gradient_check='correct' "
            "(--gradient-check correct)."
        )
    return with_directions(table, turned(table.bvecs @ to_scanner.T, poses) @ np.linalg.inv(to_scanner).T)
