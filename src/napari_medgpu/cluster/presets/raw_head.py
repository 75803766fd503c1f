"""Prepares a whole head for `tissues`: finds its brain, and removes its shading."""

import numpy as np

from napari_medgpu import compute
from napari_medgpu.anatomy import bias
from napari_medgpu.anatomy.brain import by_template, obstacle_to_template
from napari_medgpu.compute import Backend
from napari_medgpu.core.volume import Volume

_LARGEST_BRAIN_MM3 = 2.2e6


def brain_in_head(backend: Backend, volume: Volume) -> np.ndarray | None:
    """The brain, if the first image shows a human one and more besides."""
    if obstacle_to_template(volume) is not None or volume.known.steps("masked"):
        return None
    first = volume.map_of(volume.data[0], volume.name) if volume.ndim == 4 else volume
    if np.count_nonzero(abs(compute.to_host(first.data)) > 0) * volume.voxel_mm3 <= _LARGEST_BRAIN_MM3:
        return None
    brain = by_template(backend, first.data, first)
    return None if brain is None or brain.was_stripped else brain.mask


def without_bias(backend: Backend, volume: Volume, inside: np.ndarray) -> Volume:
    """Each frame divided by its own bias field."""
    shape = (1, *volume.grid_shape)[-3:]
    spacing_mm = np.r_[1.0, volume.spacing_mm][-3:]
    frames = [
        backend.download(bias.corrected(backend, backend.upload(frame, np.float32), inside.reshape(shape), spacing_mm))
        for frame in volume.data.reshape(-1, *shape)
    ]
    return volume.with_data(np.reshape(frames, volume.shape)).after("bias-corrected", "cluster.tissues")
