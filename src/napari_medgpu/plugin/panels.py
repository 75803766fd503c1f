"""The panels: for each operator, its inputs."""

from napari.components import ViewerModel
from napari.layers import Image

import napari_medgpu as mg
from napari_medgpu.denoise.operator import adaptive_result
from napari_medgpu.plugin.diffusion.panel import DiffusionPanel
from napari_medgpu.plugin.fields import Amount, Choice, Count, Mask, Scan, Seed
from napari_medgpu.plugin.group_panel import GroupPanel
from napari_medgpu.plugin.panel import Panel

__all__ = ["ClusterPanel", "DenoisePanel", "DiffusionPanel", "GroupPanel"]


class DenoisePanel(Panel):
    def __init__(self, napari_viewer: ViewerModel) -> None:
        super().__init__(
            napari_viewer,
            operator=adaptive_result,
            public_name="denoise.adaptive",
            saved_as="denoised.nii.gz",
            about="Removes noise from a 2D, 3D or 4D image, and keeps its edges and motion.",
            scan=Scan("image", "Image", "The noisy image.", suits=_is_grey),
            options=[
                Amount("sigma", "Noise level", "The noise's standard deviation, in the image's units.", "estimate it"),
                Choice(
                    "fourth_axis",
                    "Frames",
                    "What the fourth axis is. Automatic takes it for time, except in a diffusion scan.",
                    {"automatic": "auto", "time": "time", "a cycle, such as a heartbeat": "cyclic"},
                ),
            ],
            rare=[
                Choice(
                    "dimensions",
                    "Filter in",
                    "How many axes are filtered together. In 2D these are the slices as the file stores them.",
                    {"all dimensions": None, "2D, slice by slice": 2, "3D, frame by frame": 3, "4D": 4},
                ),
            ],
        )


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
