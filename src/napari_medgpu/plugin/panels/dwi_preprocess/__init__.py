"""The panel that corrects a diffusion scan."""

from napari_medgpu.plugin.panels.dwi_preprocess.panel import DwiPreprocessPanel

__all__ = ["DwiPreprocessPanel"]
