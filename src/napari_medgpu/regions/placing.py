"""Which voxels of an image each region holds. A voxel belongs to the region in which its centre lies."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from napari_medgpu.core.grid import Grid
from napari_medgpu.core.volume import Volume
from napari_medgpu.errors import MedGPUError

_HALF = 0.5 + 1e-6  # a centre midway between two voxels goes to the later, however it was rounded


@dataclass(frozen=True, eq=False)
class Placed:
    """Regions on an image's grid. They may overlap."""

    labels: np.ndarray
    names: list[str]
    volumes_mm3: np.ndarray
    in_view: np.ndarray
    """The share of each region that lies within the image."""
    places: np.ndarray
    """The flat indices of the voxels, region after region."""
    sizes: np.ndarray
    """How many of `places` each region has."""


def placed_labels(atlas: Volume, image: Volume) -> Placed:
    """The regions of one frame of whole-number labels."""
    own = atlas.data.reshape(Grid.of(atlas).shape_3d)
    labels, counts = _counted(own)
    sampled = labels_on_grid(atlas, image).ravel()
    places = np.flatnonzero(sampled)
    regions = np.searchsorted(labels, sampled[places]).astype(np.min_scalar_type(len(labels)))
    names = [atlas.known.label_names.get(label, str(label)) for label in labels.tolist()]
    return Placed(
        labels.astype(np.int64),
        names,
        counts * (atlas if atlas.placed else image).voxel_mm3,
        _in_view(own, atlas, image, labels, counts),
        places[np.argsort(regions, kind="stable")],
        np.bincount(regions, minlength=len(labels)),
    )


def labels_on_grid(atlas: Volume, image: Volume) -> np.ndarray:
    """The label at the centre of each of the image's voxels."""
    try:
        return np.asarray(atlas.data_on_grid_of(image)).reshape(image.grid_shape)
    except MedGPUError:
        if lost := next((item for item in (atlas, image) if not item.placed), None):
            raise MedGPUError(
                f"{lost.name} has no affine, and the labels and the image differ in shape. "
                "Pass mg.Volume(array, affine)."
            ) from None
    own = atlas.data.reshape(Grid.of(atlas).shape_3d)
    sampled = np.zeros(Grid.of(image).shape_3d, own.dtype)
    for plane, (index, inside) in zip(sampled, _nearest_voxels(image, atlas), strict=True):
        if inside.any():
            plane[...] = own[index] * inside
    return sampled.reshape(image.grid_shape)


def _nearest_voxels(source: Volume, target: Volume) -> Iterator[tuple[tuple[np.ndarray, ...], np.ndarray]]:
    """For each slice of `source`: the (k, j, i) of the nearest voxels of `target`, and whether those lie within it.

    The arrays broadcast to the slice. Where the grids are parallel they are a mere row or column.
    """
    depth, height, width = Grid.of(source).shape_3d
    to_target = np.linalg.solve(target.affine, source.affine)[2::-1]
    to_target[np.abs(to_target) < 1e-9] = 0
    axes = np.ogrid[:height, :width][::-1]
    in_plane = [sum(step * axis for step, axis in zip(row, axes, strict=False) if step) for row in to_target]
    for plane in range(depth):
        index = []
        inside = np.ones((1, 1), bool)
        for row, along, length in zip(to_target, in_plane, Grid.of(target).shape_3d, strict=True):
            nearest = np.floor(along + (row[2] * plane + row[3] + _HALF)).astype(np.intp)
            inside = inside & (nearest >= 0) & (nearest < length)
            index.append(nearest.clip(0, length - 1))
        yield tuple(index), inside


def _counted(labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The labels other than 0, and how many voxels each has. Runs of one label are counted at once."""
    flat = labels.ravel(order="K")
    starts = np.append(0, np.flatnonzero(flat[1:] != flat[:-1]) + 1)
    values, which = np.unique(flat[starts], return_inverse=True)
    counts = np.bincount(which, np.diff(starts, append=len(flat)))
    return values[values != 0], counts[values != 0]


def _in_view(own: np.ndarray, atlas: Volume, image: Volume, labels: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """The share of each region's own voxels whose centres lie within the image."""
    outside = np.zeros(len(labels))
    if atlas.placed and image.placed:
        for plane, (_, inside) in zip(own, _nearest_voxels(atlas, image), strict=True):
            if not inside.all():
                outside += np.bincount(np.searchsorted(labels, plane[~inside & (plane != 0)]), minlength=len(labels))
    return np.asarray(1 - outside / counts)
