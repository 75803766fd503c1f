"""The table of significant regions that a paper reports."""

from typing import TYPE_CHECKING

import numpy as np

from napari_medgpu.core.volume import Volume
from napari_medgpu.stats.permutation.enhancement import label_clusters

if TYPE_CHECKING:
    from pandas import DataFrame


def cluster_table(statistic: Volume, p: Volume, alpha: float, connectivity: int = 26) -> "DataFrame":
    """A row for each connected region of one sign where `p <= alpha`, the most significant first.

    `peak` is the region's strongest statistic, which lies at `x_mm`, `y_mm`, `z_mm` in RAS, and `p_fwe` its least p.
    """
    import pandas

    values = np.asarray(statistic.data)
    p_values = np.asarray(p.data)
    significant = (p_values <= np.float32(alpha)) & (p_values < 1)
    places = np.flatnonzero(significant)
    heights = values.flat[places]
    regions = np.zeros(len(places), np.intp)
    found = 0
    for side in (heights >= 0, heights < 0):
        if side.any():
            significant.flat[places] = side
            labels, count = label_clusters(significant, connectivity)
            regions[side] = labels.flat[places[side]] + (found - 1)
            found = found + count

    sizes = np.bincount(regions)
    least_p = np.ones(found)
    np.minimum.at(least_p, regions, p_values.flat[places])
    peaks = np.lexsort((-np.abs(heights), regions))[np.cumsum(sizes) - sizes]
    order = np.lexsort((-np.abs(heights[peaks]), -sizes, least_p))
    peaks = peaks[order]
    x, y, z = statistic.affine[:3, :3] @ np.unravel_index(places[peaks], values.shape)[::-1] + statistic.affine[:3, 3:]
    return pandas.DataFrame(
        {
            "cluster": np.arange(1, found + 1),
            "voxels": sizes[order],
            "volume_mm3": sizes[order] * statistic.voxel_mm3,
            "peak": heights[peaks],
            **{"x_mm": x, "y_mm": y, "z_mm": z},
            "p_fwe": least_p[order].astype(np.float32),
        }
    )
