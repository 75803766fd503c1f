"""The noise of a scan as its neighbouring voxels show it, which no anisotropy inflates."""

from contextlib import suppress

import numpy as np

from napari_medgpu import compute
from napari_medgpu.compute import Progress
from napari_medgpu.core.volume import Volume
from napari_medgpu.errors import MedGPUError
from napari_medgpu.filters.local_pca.noise import measure_noise, obstacle_to_pca


def mapped_sigmas(scan: Volume, inside: np.ndarray | None, device: str, progress: Progress) -> np.ndarray | None:
    """The Rician sigma of each voxel `inside`, or None where the scan cannot show it. The mask has no say in it."""
    if obstacle_to_pca(scan):
        return None
    with compute.on(device) as backend, suppress(MedGPUError):  # too few voxels have values
        noise = measure_noise(backend, scan, progress, floor="rician")
        if noise.sigma > 0:
            levels = backend.download(noise.level_in(backend))
            return levels.ravel() if inside is None else levels[inside]
    return None
