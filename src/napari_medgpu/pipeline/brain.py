"""A scan's own brain mask."""

import numpy as np

from napari_medgpu.compute import Progress, ProgressCallback, to_host
from napari_medgpu.core.gradients import HIGHEST_REFERENCE_B
from napari_medgpu.core.volume import Volume
from napari_medgpu.errors import MedGPUError
from napari_medgpu.filters.brain_mask import brain_in


def brain_of(scan: Volume, bvals: np.ndarray | None, progress: ProgressCallback | None = None) -> Volume:
    """From the mean of the least weighted volumes or, without gradients, of all."""
    scan.require_frames(2, "finding the brain", "Choose a whole diffusion scan or fMRI run, or give a mask.")
    if bvals is not None and len(bvals) != scan.n_frames:
        raise MedGPUError(f"There are {len(bvals)} b-values, but {scan.name} has {scan.n_frames} volumes.")
    weights = np.zeros(scan.n_frames) if bvals is None else bvals
    frames = np.flatnonzero(weights <= weights.min() + HIGHEST_REFERENCE_B).tolist()
    counter = Progress(progress, 2 * len(frames))
    total = np.zeros(scan.grid_shape, np.float32)
    for frame in frames:
        total += np.nan_to_num(to_host(scan.data[frame]), posinf=0, neginf=0)
        counter.advance()
    inside = brain_in(total / len(frames), scan)
    if not inside.any():
        raise MedGPUError(f"{scan.name} has no signal in which to find a brain. Check the scan.")
    return scan.map_of(inside.astype(np.uint8), "brain mask")
