"""Which voxels to cluster: those of the mask at which every input has data."""

import numpy as np

from napari_medgpu.core.result import Record
from napari_medgpu.core.types import Image
from napari_medgpu.core.volume import Volume
from napari_medgpu.errors import MedGPUError
from napari_medgpu.io import as_mask


def voxels_to_cluster(volume: Volume, mask: Image | None, auto_mask: bool, record: Record) -> np.ndarray | None:
    """None stands for every voxel."""
    inside = as_mask(mask, volume)
    return within_coverage(volume, inside, known_coverage(volume), record) if auto_mask else inside


def known_coverage(volume: Volume) -> list[np.ndarray | None]:
    """Where the image has data, or each frame of a stack. None stands for one that does not say."""
    if len(volume.known.members) != volume.n_frames:
        return [volume.covered]
    return [volume.knowing(covered=member.covered).covered for member in volume.known.members]


def within_coverage(
    volume: Volume, inside: np.ndarray | None, coverage: list[np.ndarray | None], record: Record
) -> np.ndarray | None:
    """Narrow `inside` to what all inputs cover, and count the voxels that the mask or another input has."""
    known = [covered for covered in coverage if covered is not None]
    shared = np.ones(volume.grid_shape, bool) if inside is None else inside.copy()
    reached = np.zeros(volume.grid_shape, bool)
    for covered in known:
        shared &= covered
        reached |= covered
    if not shared.any():
        raise MedGPUError(
            f"{volume.name} has no data in the voxels to cluster. Check that the mask and the images are of one head."
        )
    if left_out := np.count_nonzero((reached if inside is None else inside) & ~shared):
        record.warn(f"{left_out:,} voxels that an input does not cover were left out, and have the label 0.")
    return None if inside is None and shared.all() else shared
