"""A scan's own brain mask."""

import numpy as np

from napari_medgpu import compute
from napari_medgpu.anatomy.brain import STEPS, find_brain
from napari_medgpu.compute import Progress, ProgressCallback
from napari_medgpu.core.volume import Volume


def brain_of(
    scan: Volume, bvals: np.ndarray | None, progress: ProgressCallback | None = None, device: str = "auto"
) -> Volume:
    """Find it as `anatomy.brain_mask` does, but with these b-values in place of the scan's own."""
    with compute.on(device) as backend:
        brain = find_brain(backend, scan, bvals=bvals, counter=Progress(progress, STEPS))
    return scan.map_of(brain.mask.astype(np.uint8), "brain mask")
