"""The panels."""

from napari_medgpu.plugin.cluster.panel import ClusterPanel
from napari_medgpu.plugin.denoise.panel import DenoisePanel
from napari_medgpu.plugin.diffusion.panel import DiffusionPanel
from napari_medgpu.plugin.fmri.preprocess_panel import PreprocessPanel
from napari_medgpu.plugin.fmri.subject_panel import SubjectPanel
from napari_medgpu.plugin.group_panel import GroupPanel
from napari_medgpu.plugin.light.panel import LightPanel
from napari_medgpu.plugin.realtime.panel import RealTimePanel
from napari_medgpu.plugin.viewer.panel import ViewerPanel

__all__ = [
    "ClusterPanel",
    "DenoisePanel",
    "DiffusionPanel",
    "GroupPanel",
    "LightPanel",
    "PreprocessPanel",
    "RealTimePanel",
    "SubjectPanel",
    "ViewerPanel",
]
