"""Which steps a scan gets: what it has had already, and what it allows."""

import os
from collections.abc import Collection, Sequence

import numpy as np

from napari_medgpu.core.gradients import HIGHEST_REFERENCE_B, Gradients
from napari_medgpu.core.known import Action, Known
from napari_medgpu.core.volume import Volume
from napari_medgpu.dmri.preprocessing.unringing import SHORTEST_SIDE
from napari_medgpu.dmri.scan.protocol import check_unit
from napari_medgpu.errors import MedGPUError
from napari_medgpu.filters.local_pca.noise import obstacle_to_pca
from napari_medgpu.io.metadata.known_elsewhere import ANOTHER_TOOL
from napari_medgpu.io.names import beside
from napari_medgpu.register.distortion.encoding import Warn

OPERATOR = "dmri.preprocess"
STEPS = ("denoise", "unring", "motion", "slices", "unwarp", "bias", "mask")

ACTIONS: dict[str, Action] = {
    "denoise": "denoised",
    "unring": "unrung",
    "motion": "motion-corrected",
    "slices": "slices-replaced",
    "unwarp": "unwarped",
    "bias": "bias-corrected",
}
"""What each step adds to a history."""

USUAL = ("denoise", "unring", "motion", "bias")
_INTERPOLATING: tuple[Action, ...] = ("motion-corrected", "unwarped", "resampled", "registered", "smoothed")
_LEFT_BY_FSL = (".eddy_parameters", ".ecclog")
_FEWEST_WEIGHTED = 9
_MOST_LEVERAGE = 0.98
_FEWEST_SLICES = 8
_FEWEST_ACROSS = 20  # voxels within a slice


def with_earlier_correction(scan: Volume) -> Volume:
    """Add to the history what the files that FSL's eddy and eddy_correct leave beside their output tell."""
    path = scan.path or scan.origin
    if path is None or scan.known.steps("motion-corrected"):
        return scan
    has_log = any(os.path.lexists(beside(path, suffix)) for suffix in _LEFT_BY_FSL)
    return scan.after("motion-corrected", ANOTHER_TOOL) if has_log else scan


def done_already(known: Known) -> list[str]:
    """Those of the usual steps that a history shows."""
    return [step for step in USUAL if known.steps(ACTIONS[step])]


def chosen_steps(
    scan: Volume, named: Sequence[str] | None, slice_axis: int, *, has_field: bool, replace_slices: bool, warn: Warn
) -> list[str]:
    """The steps that are `named`, or else those that the scan lacks and allows."""
    if named is None:
        steps = _remaining(scan, slice_axis, has_field, warn)
    else:
        steps = set(named)
        _check_named(scan, steps, slice_axis, has_field, warn)
    steps |= {"mask", "unwarp"} if has_field else {"mask"}
    if "motion" in steps and replace_slices:
        steps.add("slices")
    return [step for step in STEPS if step in steps]


def check_protocol(scan: Volume, gradients: Gradients, steps: Collection[str]) -> None:
    """Refuse gradients with which one of the steps cannot work."""
    is_weighted = gradients.bvals > HIGHEST_REFERENCE_B
    if is_weighted.all() and (needing := [step for step in ("motion", "slices", "unwarp", "bias") if step in steps]):
        raise MedGPUError(
            f"{scan.name} has no volume at b = 0 (its lowest b is {gradients.bvals.min():g}), which these steps need: "
            f"{', '.join(needing)}. Join one of the same session to it, or choose the steps denoise and unring."
        )
    if "motion" in steps or "slices" in steps:
        check_unit(gradients, scan.name)
        count = int(is_weighted.sum())
        if count < _FEWEST_WEIGHTED or _largest_leverage(gradients, is_weighted) > _MOST_LEVERAGE:
            raise MedGPUError(
                f"{scan.name} has too few directions to predict each volume from the others: it has {count} weighted "
                f"volumes, and needs {_FEWEST_WEIGHTED} or more, of which no direction stands alone in setting the "
                "tensor. Leave out motion and slices, as with the steps unring,bias."
            )


def _remaining(scan: Volume, slice_axis: int, has_field: bool, warn: Warn) -> set[str]:
    done = done_already(scan.known)
    obstacles = {step: _obstacle(scan, step, slice_axis) for step in USUAL if step not in done}
    steps = {step for step, obstacle in obstacles.items() if obstacle is None}
    if done and not steps and not has_field:
        raise MedGPUError(
            f"{scan.name} has been corrected already ({', '.join(done)}), and no step is left to do. "
            "Fit it as it is, or give the scan as it was acquired."
        )
    if done:
        warn(f"Skipped, since {scan.name} has had it already: {', '.join(done)}. Name a step to repeat it.")
    for step, obstacle in obstacles.items():
        if obstacle is not None:
            warn(f"The step {step} was skipped for {scan.name}, since {obstacle}.")
    return steps


def _check_named(scan: Volume, steps: Collection[str], slice_axis: int, has_field: bool, warn: Warn) -> None:
    if "unwarp" in steps and not has_field:
        raise MedGPUError("The distortion cannot be told from one scan alone. Give reverse or fieldmap.")
    for step in filter(steps.__contains__, STEPS):
        if obstacle := _obstacle(scan, step, slice_axis):
            raise MedGPUError(f"The step {step} cannot be done on {scan.name}, since {obstacle}. Leave it out.")
        if step in USUAL and scan.known.steps(ACTIONS[step]):
            warn(f"{scan.name} has had the step {step} already. It is repeated, as asked.")


def _obstacle(scan: Volume, step: str, slice_axis: int) -> str | None:
    across = min(np.delete(scan.grid_shape, slice_axis))
    if step in ("denoise", "unring") and scan.known.steps(*_INTERPOLATING):
        return "it has been corrected or interpolated already, and that step needs the scan as it was acquired"
    if step == "denoise":
        return obstacle_to_pca(scan)
    if step == "unring" and across < SHORTEST_SIDE:
        return f"its slices are less than {SHORTEST_SIDE} voxels wide"
    if step in ("motion", "slices") and (scan.grid_shape[slice_axis] < _FEWEST_SLICES or across < _FEWEST_ACROSS):
        return f"it shows too little of the head: {_FEWEST_SLICES} slices of {_FEWEST_ACROSS} voxels across are needed"
    return None


def _largest_leverage(gradients: Gradients, chosen: np.ndarray) -> float:
    """In a fit of a tensor to these volumes. At 1, the other volumes say nothing of one's direction."""
    vectors = gradients.bvecs[chosen]
    shapes = gradients.b_delta[chosen, None, None]
    tensors = shapes * vectors[:, :, None] * vectors[:, None] + (1 - shapes) * np.eye(3) / 3
    design = tensors.reshape(-1, 9)
    return float(np.diag(design @ np.linalg.pinv(design, 1e-3)).max())
