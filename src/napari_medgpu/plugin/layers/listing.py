"""What a test found at one level, row by row: its clusters and peaks, or its regions."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from napari_medgpu.core.result import Map
from napari_medgpu.errors import MedGPUError
from napari_medgpu.stats.reporting.cluster_table import ClusterListing
from napari_medgpu.stats.reporting.inferences import Inference
from napari_medgpu.stats.reporting.listings import ATLAS
from napari_medgpu.stats.reporting.subject_values import VALUES, column_of, values_in_clusters, with_variable

if TYPE_CHECKING:
    from pandas import DataFrame

_POSITION = ["x_mm", "y_mm", "z_mm"]


@dataclass(frozen=True, eq=False)
class Listing:
    inference: Inference
    alpha: float
    table: "DataFrame"
    clusters: ClusterListing | None = None
    values: "DataFrame | None" = None
    """Each subject's."""
    why_no_values: str = ""

    @classmethod
    def of(cls, inference: Inference, alpha: float) -> "Listing":
        result = inference.result
        if not inference.has_maps:
            regions = inference.ranked_regions
            table = regions.assign(significant=regions["p_fwe"].astype(np.float32) <= np.float32(alpha))
            values = with_variable(result.tables[VALUES], result, inference.prefix)
            return cls(inference, alpha, table, values=values)
        clusters = inference.clusters(alpha)
        if result.operator != "fmri.group_test":
            return cls(inference, alpha, clusters.table, clusters)
        try:
            values = values_in_clusters(result, inference.prefix, inference.kind, alpha, clusters)
        except MedGPUError as error:
            return cls(inference, alpha, clusters.table, clusters, why_no_values=str(error))
        return cls(inference, alpha, clusters.table, clusters, values)

    @property
    def atlas_names(self) -> list[str]:
        if self.clusters is None:
            return list(self.table["name"])
        atlas = self.inference.result.get(ATLAS)
        return [] if atlas is None else list(atlas.known.label_names.values())

    @property
    def outcome(self) -> str:
        table = self.table
        if self.clusters is None and (count := int(table["significant"].sum())):
            return f"Significant: {count:,} of {_counted(int(table['p_fwe'].count()), 'region')}."
        if self.clusters is not None and len(table):
            voxels = _counted(int(table["voxels"].sum()), "voxel")
            return f"{voxels} in {_counted(table['cluster'].nunique(), 'cluster')}; peaks in mm."
        return f"Nothing is significant. The smallest p is {self.inference.least_p:.3g}."

    def peak_mm(self, row: int) -> tuple[float, ...] | None:
        return None if self.clusters is None else tuple(self.table[_POSITION].iloc[row])

    def row_at(self, point_mm: np.ndarray) -> int:
        """That of the nearest peak."""
        if self.clusters is None:
            return 0
        return int(np.linalg.norm(self.table[_POSITION].to_numpy() - point_mm, axis=1).argmin())

    def column(self, row: int, *, of_cluster: bool) -> str:
        """The row's column of `values`: at its peak, or the mean of its cluster."""
        if self.clusters is None:
            return f"region_{self.table['label'].iloc[row]}"
        cluster, subpeak = self.table[["cluster", "subpeak"]].iloc[row].tolist()
        return column_of(self.inference.kind, cluster, None if of_cluster else subpeak)

    def title(self, row: int) -> str:
        own = self.table.iloc[row]
        if self.clusters is None:
            return str(own["name"]) + ("" if own["status"] == "ok" else f": {own['status']}")
        title = f"Cluster {own['cluster']:.0f}" + (f", sub-peak {own['subpeak']:.0f}" if own["subpeak"] else "")
        if not np.isfinite(distance := own.get("region_distance_mm", np.nan)):
            return title
        return f"{title}: {f'{distance:.0f} mm from ' if distance else ''}{own['region']}"

    def labels(self) -> Map:
        assert self.clusters is not None
        volume = self.clusters.image(self.inference.statistic.volume, "cluster labels")
        item = Map(volume, "labels", f"The clusters with a corrected p of at most {self.alpha:g}")
        return Map(volume.knowing(meaning=item.meaning), item.kind, item.description)


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"
