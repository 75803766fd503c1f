"""The panels: for each operator, its inputs."""

from napari.components import ViewerModel
from napari.layers import Image

import napari_medgpu as mg
from napari_medgpu.plugin.denoise.panel import DenoisePanel
from napari_medgpu.plugin.diffusion.panel import DiffusionPanel
from napari_medgpu.plugin.fields import Amount, Count, Mask, Scan, Seed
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
            options=[Count("k", "Clusters", "How many groups to find.", start=3), Mask()],
            rare=[
                Count("restarts", "Restarts", "The best of this many starts is kept."),
                Count("max_iter", "Most iterations", "A start ends after this many iterations.", step=50),
                Amount("tol", "Tolerance", "A start ends when the centres move less than this, relative to the data."),
                Seed(),
            ],
        )


def _is_grey(layer: Image) -> bool:
    return not layer.rgb
