"""`dmri.preprocess`: its options, its checks and the order of its steps."""

from collections.abc import Sequence
from typing import Annotated

from napari_medgpu.core import kinds
from napari_medgpu.core.markers import Label
from napari_medgpu.core.operator import operator
from napari_medgpu.core.result import Result
from napari_medgpu.core.types import Device, Image, Reporter
from napari_medgpu.errors import MedGPUError

OPERATOR = "dmri.preprocess"
STEPS = ("denoise", "unring", "motion", "outliers", "unwarp", "bias")


@operator(OPERATOR, command="dwi-preprocess", image="preproc", gives=("mask", "motion"), suffix="dwi")
def preprocess(
    dwi: Annotated[Image, Label("Raw scan")],
    *,
    steps: Annotated[Sequence[str] | None, kinds.Several(STEPS)] = None,
    device: Device = "auto",
    progress: Reporter = None,
) -> Result:
    """Correct a diffusion scan for noise, ringing, motion, eddy currents, distortion and bias.

    Parameters
    ----------
    dwi
        A 4D diffusion scan, as it was acquired.
    steps
        Which to do; they are done in this order.
    """
    raise MedGPUError("Diffusion preprocessing is not available yet.")
