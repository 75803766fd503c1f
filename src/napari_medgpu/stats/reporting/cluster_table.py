"""The table of significant clusters and their peaks that a paper reports."""

from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from napari_medgpu.core.tables import Columns, as_frame
from napari_medgpu.core.volume import Volume
from napari_medgpu.stats.permutation.enhancement import label_clusters
from napari_medgpu.stats.reporting.peaks import peaks_of

if TYPE_CHECKING:
    from pandas import DataFrame

_FARTHEST_MM = 10.0  # from a peak to the region that it is named after
_MOST_REGIONS = 3  # that are listed for a cluster
_NO_REGION = "n/a"


@dataclass(frozen=True, eq=False)
class ClusterListing:
    columns: Columns
    places: np.ndarray
    """The flat indices of the significant voxels, ascending."""
    clusters: np.ndarray
    """The number of each one's cluster, from 1."""
    peaks: np.ndarray
    """The flat index of each row's peak."""

    @cached_property
    def table(self) -> "DataFrame":
        return as_frame(self.columns)

    def image(self, statistic: Volume, name: str) -> Volume:
        """Each cluster's voxels hold its number, and its name tells where its peak is."""
        labels = np.zeros(statistic.shape, np.int32)
        labels.flat[self.places] = self.clusters
        is_peak = self.columns["subpeak"] == 0
        regions = self.columns.get("region", np.full(len(is_peak), _NO_REGION))
        names = {
            number: f"cluster {number}" + ("" if region == _NO_REGION else f" ({region})")
            for number, region in enumerate(regions[is_peak], 1)
        }
        return statistic.map_of(labels, name).knowing(label_names=names)


def blank_at_subpeaks(table: "DataFrame", *columns: str) -> "DataFrame":
    """For showing: these columns are NaN in the rows of sub-peaks, where a size of 0 would read as an empty cluster."""
    return table.assign(**{name: table[name].where(table["subpeak"] == 0) for name in columns})


def cluster_table(
    statistic: Volume, p: Volume, alpha: float, connectivity: int = 26, atlas: Volume | None = None
) -> "DataFrame":
    """The table of `find_clusters`."""
    return find_clusters(statistic, p, alpha, connectivity, atlas).table


def find_clusters(
    statistic: Volume, p: Volume, alpha: float, connectivity: int = 26, atlas: Volume | None = None
) -> ClusterListing:
    """The connected regions of one sign where `p <= alpha`, the most significant first. `atlas` is on their grid.

    A cluster's first row has `subpeak` 0, its size, its strongest statistic `peak` at `x_mm`, `y_mm`, `z_mm` in RAS,
    and its least p. A row follows for each sub-peak, with the p there and a size of 0, so that sizes add up.
    """
    values = np.asarray(statistic.data)
    p_values = np.asarray(p.data)
    places = np.flatnonzero(p_values <= np.float32(alpha))
    places = places[p_values.flat[places] < 1]
    heights = values.flat[places]
    index = np.column_stack(np.unravel_index(places, values.shape))
    clusters, least_p = _numbered(index, heights, p_values.flat[places], connectivity)
    points = index[:, ::-1] @ statistic.affine[:3, :3].T + statistic.affine[:3, 3]

    found = peaks_of(index, np.abs(heights), clusters, points, connectivity)
    order = np.argsort(clusters[found.voxels], kind="stable")
    peaks = found.voxels[order]
    numbers = clusters[peaks]
    subpeaks = np.arange(len(peaks)) - np.searchsorted(numbers, numbers)
    sizes = np.where(subpeaks == 0, np.bincount(clusters)[numbers], 0)
    columns = {
        "cluster": numbers,
        "voxels": sizes,
        "volume_mm3": sizes * statistic.voxel_mm3,
        "peak": heights[peaks],
        **dict(zip(("x_mm", "y_mm", "z_mm"), points[peaks].T, strict=True)),
        "p_fwe": np.where(subpeaks == 0, least_p[numbers - 1], p_values.flat[places[peaks]]).astype(np.float32),
        "subpeak": subpeaks,
        "peak_voxels": found.sizes[order],
    }
    if atlas is not None:
        names, distances_mm = _regions_at(atlas, index[peaks])
        shares = np.full(len(peaks), _NO_REGION, object)
        shares[subpeaks == 0] = _shares(atlas, places, clusters)
        columns |= {"region": names, "region_distance_mm": distances_mm, "cluster_regions": shares}
    return ClusterListing(columns, places, clusters, places[peaks])


def _numbered(
    index: np.ndarray, heights: np.ndarray, p: np.ndarray, connectivity: int
) -> tuple[np.ndarray, np.ndarray]:
    """Each voxel's cluster, from 1 by least p, size and height; and each cluster's least p."""
    clusters = np.zeros(len(index), np.intp)
    found = 0
    for side in (heights >= 0, heights < 0):
        if side.any():
            in_box = index[side] - index[side].min(axis=0)
            inside = np.zeros(in_box.max(axis=0) + 1, bool)
            inside[tuple(in_box.T)] = True
            labels, count = label_clusters(inside, connectivity)
            clusters[side] = labels[tuple(in_box.T)] + (found - 1)
            found = found + count
    least_p = np.ones(found, p.dtype)
    np.minimum.at(least_p, clusters, p)
    highest = np.zeros(found, heights.dtype)
    np.maximum.at(highest, clusters, np.abs(heights))
    order = np.lexsort((-highest, -np.bincount(clusters), least_p))
    return np.argsort(order)[clusters] + 1, least_p[order]


def _regions_at(atlas: Volume, index: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For each of (n, 3) voxels, the name of its region or else of the nearest, and the distance to that in mm."""
    reach = np.minimum(np.ceil(_FARTHEST_MM / atlas.spacing_mm).astype(int), np.array(atlas.shape) - 1)
    steps = np.indices(2 * reach + 1).reshape(3, -1).T - reach
    lengths = np.linalg.norm(steps[:, ::-1] @ atlas.affine[:3, :3].T, axis=1)
    order = np.argsort(lengths, kind="stable")[: np.count_nonzero(lengths <= _FARTHEST_MM)]
    steps = steps[order]
    names = np.full(len(index), _NO_REGION, object)
    distances = np.full(len(index), np.nan)
    for row, voxel in enumerate(index):
        near = voxel + steps
        inside = np.flatnonzero(((near >= 0) & (near < atlas.shape)).all(axis=1))
        labels = atlas.data[tuple(near[inside].T)]
        if labels.any():
            nearest = np.flatnonzero(labels)[0]
            names[row] = _name_of(atlas, labels[nearest])
            distances[row] = lengths[order[inside[nearest]]]
    return names, distances


def _shares(atlas: Volume, places: np.ndarray, clusters: np.ndarray) -> list[str]:
    """For each cluster, the regions that hold most of it, as in "Insula (60%); Putamen (25%)"."""
    labels = atlas.data.flat[places][np.argsort(clusters, kind="stable")]
    texts = []
    for own in np.split(labels, np.cumsum(np.bincount(clusters)[1:]))[:-1]:
        regions, counts = np.unique(own[own != 0], return_counts=True)
        largest = np.argsort(-counts, kind="stable")[:_MOST_REGIONS]
        parts = [f"{_name_of(atlas, regions[each])} ({counts[each] / len(own):.0%})" for each in largest]
        texts.append("; ".join(parts) or _NO_REGION)
    return texts


def _name_of(atlas: Volume, label: int) -> str:
    return atlas.known.label_names.get(int(label), f"label {label}")
