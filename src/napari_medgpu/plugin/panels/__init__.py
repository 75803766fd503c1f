"""The panels."""

from napari_medgpu.plugin.panels.cluster.panel import ClusterPanel
from napari_medgpu.plugin.panels.denoise.panel import DenoisePanel
from napari_medgpu.plugin.panels.diffusion.panel import DiffusionPanel
from napari_medgpu.plugin.panels.dwi_preprocess.panel import DwiPreprocessPanel
from napari_medgpu.plugin.panels.fmri.group_panel import GroupPanel
from napari_medgpu.plugin.panels.fmri.preprocess_panel import PreprocessPanel
from napari_medgpu.plugin.panels.fmri.subject_panel import SubjectPanel
from napari_medgpu.plugin.panels.light.panel import LightPanel
from napari_medgpu.plugin.panels.realtime.panel import RealTimePanel
from napari_medgpu.plugin.panels.regions.panel import RegionsPanel
from napari_medgpu.plugin.panels.register.follow import FollowPanel
from napari_medgpu.plugin.panels.register.panel import RegisterPanel
from napari_medgpu.plugin.panels.register.plain import (
    ApplyPanel,
    BiasPanel,
    BrainMaskPanel,
    JacobianPanel,
    UnwarpPanel,
)
from napari_medgpu.plugin.panels.study.panel import StudyPanel
from napari_medgpu.plugin.panels.tracts.deconvolve import DeconvolvePanel
from napari_medgpu.plugin.panels.tracts.measures import BundlePanel, ConnectomePanel, ProfilePanel
from napari_medgpu.plugin.panels.tracts.panel import TrackPanel
from napari_medgpu.plugin.panels.viewer.panel import ViewerPanel

__all__ = [
    "ApplyPanel",
    "BiasPanel",
    "BrainMaskPanel",
    "BundlePanel",
    "ClusterPanel",
    "ConnectomePanel",
    "DeconvolvePanel",
    "DenoisePanel",
    "DiffusionPanel",
    "DwiPreprocessPanel",
    "FollowPanel",
    "GroupPanel",
    "JacobianPanel",
    "LightPanel",
    "PreprocessPanel",
    "ProfilePanel",
    "RealTimePanel",
    "RegionsPanel",
    "RegisterPanel",
    "StudyPanel",
    "SubjectPanel",
    "TrackPanel",
    "UnwarpPanel",
    "ViewerPanel",
]
