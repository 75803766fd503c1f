"""The order in which a job takes its steps, and what they find."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from napari_medgpu.anatomy import bias
from napari_medgpu.anatomy import brain as brains
from napari_medgpu.compute import Backend
from napari_medgpu.dmri.preprocessing import unringing
from napari_medgpu.dmri.preprocessing.job import WORK, Job, Motion
from napari_medgpu.dmri.preprocessing.susceptibility import Field
from napari_medgpu.filters import affine, quadratic
from napari_medgpu.filters.local_pca.noise import Floor
from napari_medgpu.register.linear import loops as linear_loops


class Findings(NamedTuple):
    mask: np.ndarray
    is_sure: bool
    """Whether the mask was given, or found by the template."""
    motion: Motion | None
    signals: np.ndarray
    """Each volume's mean in the mask, with its shading."""
    sigma: float | None
    """The median noise in the mask, likewise."""
    floor: Floor | None
    level: np.ndarray | None
    """The noise map, in the corrected scan's units."""
    shading: np.ndarray | None


def work_of(steps: Sequence[str]) -> int:
    """By which these steps advance the progress."""
    parts = {"motion" if step == "slices" else step for step in steps}
    if "motion" in steps or "unwarp" in steps:
        parts.add("resample")
    return sum(WORK.get(part, 0) for part in parts)


def load_kernels(backend: Backend, steps: Sequence[str], *, has_mask: bool) -> None:
    """In the order in which these steps need them."""
    if "motion" in steps or "slices" in steps:
        quadratic.load_kernels(backend)
        affine.load_kernels(backend, 0)
        linear_loops.load_kernels(backend)
    if "unring" in steps:
        unringing.load_kernels(backend)
    if not has_mask:
        brains.load_kernels(backend)
    if "bias" in steps:
        bias.load_kernels(backend)


def run_steps(
    job: Job, steps: Sequence[str], field: Field | None, mask: np.ndarray | None, *, shows_noise: bool
) -> Findings:
    """Motion is estimated first and undone last, so that denoising knows of it and gets the acquired grid."""
    backend = job.backend
    noise = job.measure_noise() if shows_noise else None
    distortion = None if field is None else field.distortion(backend)
    motion = None
    if "motion" in steps or "slices" in steps:
        motion = job.estimate_motion(job.warps(distortion), mask, replace_slices="slices" in steps)
        if noise is not None:
            noise = job.noise_without_motion(noise, motion)
    if noise is not None and "denoise" in steps:
        job.denoise(noise)
    if "unring" in steps:
        job.unring()
    if motion is not None and "motion" in steps:
        job.resample(motion.estimator.warps, motion)
    elif distortion is not None:
        job.resample(job.warps(distortion), None)

    is_sure = True
    if mask is None:
        brain = job.find_brain()
        mask = brain.mask
        is_sure = brain.method == "template"
    mask = job.usable_part(mask)
    signals = job.mean_signals(mask)
    shading = job.remove_bias(mask) if "bias" in steps else None
    if noise is None:
        return Findings(mask, is_sure, motion, signals, None, None, None, shading)
    # The map is too smooth for a shift to matter, but a stretch scales it.
    level = backend.download(noise.level_in(backend) * (1 if distortion is None else distortion.undoing[1]))
    sigma = float(np.median(level[mask]))
    level = level if shading is None else level / shading
    return Findings(mask, is_sure, motion, signals, sigma, noise.floor, level, shading)
