"""The update of the linear model on the CPU. See model.cu."""

from typing import Any

import numpy as np

from napari_medgpu.compute.jit import compiled


@compiled
def fold_in(smoothed: Any, raw: Any, first_values: Any, rotations: Any, products: Any, rss: Any, varying: Any) -> None:
    rest = smoothed.astype(np.float64)
    for column in range(len(rotations)):
        cosine, sine, own = rotations[column, 0], rotations[column, 1], products[column]
        for voxel in range(len(rest)):
            old = own[voxel]
            own[voxel] = cosine * old + sine * rest[voxel]
            rest[voxel] = cosine * rest[voxel] - sine * old
    for voxel in range(len(rest)):
        rss[voxel] += rest[voxel] * rest[voxel]
        varying[voxel] |= raw[voxel] != first_values[voxel]
