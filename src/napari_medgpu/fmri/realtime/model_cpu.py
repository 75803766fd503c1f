"""The updates of the linear model on the CPU. See model.cu and lagged_sums.cu."""

from typing import Any

import numpy as np

from napari_medgpu.compute.jit import compiled


@compiled
def fold_in(smoothed: Any, raw: Any, first_values: Any, rotations: Any, products: Any, rss: Any, varying: Any) -> None:
    rest = smoothed.astype(np.float64)
    for column in range(len(rotations)):
        cosine = rotations[column, 0]
        sine = rotations[column, 1]
        own = products[column]
        for voxel in range(len(rest)):
            old = own[voxel]
            own[voxel] = cosine * old + sine * rest[voxel]
            rest[voxel] = cosine * rest[voxel] - sine * old
    for voxel in range(len(rest)):
        rss[voxel] += rest[voxel] * rest[voxel]
        varying[voxel] |= raw[voxel] != first_values[voxel]


@compiled
def add_pairs(values: Any, recent: Any, pairs: Any, halves: Any, squares: Any, products: Any) -> None:
    for pair in range(len(pairs)):
        other = recent[pairs[pair, 0]]
        lag = pairs[pair, 1]
        sums = squares[lag]
        for voxel in range(len(values)):
            sums[voxel] += np.float64(values[voxel]) * other[voxel]
        for column in range(halves.shape[1]):
            of_other = halves[pair, column]
            of_own = halves[len(pairs), column]
            sums = products[lag, column]
            for voxel in range(len(values)):
                sums[voxel] += of_other * values[voxel] + of_own * other[voxel]
