"""Statistics for functional MRI."""

from napari_medgpu.fmri.group import group_test

__all__ = ["group_test"]
