"""The panels: for each operator, its inputs."""

from collections.abc import Collection

from napari.components import ViewerModel
from napari.layers import Image

import napari_medgpu as mg
from napari_medgpu.plugin.controls import show_row
from napari_medgpu.plugin.denoise.panel import DenoisePanel
from napari_medgpu.plugin.diffusion.panel import DiffusionPanel
from napari_medgpu.plugin.fields import Amount, Choice, Count, Index, Mask, Scan, Seed
from napari_medgpu.plugin.fmri.preprocess_panel import PreprocessPanel
from napari_medgpu.plugin.fmri.subject_panel import SubjectPanel
from napari_medgpu.plugin.group_panel import GroupPanel
from napari_medgpu.plugin.panel import Panel

__all__ = ["ClusterPanel", "DenoisePanel", "DiffusionPanel", "GroupPanel", "PreprocessPanel", "SubjectPanel"]


class ClusterPanel(Panel):
    def __init__(self, napari_viewer: ViewerModel) -> None:
        super().__init__(
            napari_viewer,
            operator=mg.cluster.kmeans,
            public_name="cluster.kmeans",
            about="Groups voxels by k-means: by value, or in a 4D image by their values in all frames.",
            scan=Scan("data", "Image", "The image whose voxels are grouped.", suits=_is_grey),
            options=[
                Count("k", "Clusters", "How many groups to find.", start=3),
                Mask(),
                Choice(
                    "metric",
                    "Distance",
                    "Correlation suits time courses, and axes suit directions. Subspaces are clustered PCA.",
                    {
                        "Euclidean": "euclidean",
                        "correlation": "correlation",
                        "between axes": "axial",
                        "from a subspace": "subspace",
                    },
                ),
                Index("components", "Components", "How many principal components each cluster has.", "such as: 2"),
            ],
            rare=[
                Amount(
                    "position_weight", "Position weight", "What a mm from a cluster's centroid adds to the distance."
                ),
                Choice(
                    "assignment",
                    "Search by",
                    "How the nearest centres are found, which changes the speed but no label.",
                    {"whichever is faster": "auto", "brute force": "brute-force", "kd-tree": "kd-tree"},
                ),
                Count("restarts", "Restarts", "The best of this many starts is kept."),
                Count("max_iter", "Most iterations", "A start ends after this many iterations.", step=50),
                Amount("tol", "Tolerance", "A start ends when the centres move less than this, relative to the data."),
                Seed(),
            ],
        )
        self.fields["metric"].widget.changed.connect(self._follow_metric)
        self._follow_metric()

    def _idle(self) -> Collection[str]:
        return () if self.fields["metric"].widget.value == "subspace" else ("components",)

    def _follow_metric(self) -> None:
        show_row(self.fields["components"], not self._idle())


def _is_grey(layer: Image) -> bool:
    return not layer.rgb
