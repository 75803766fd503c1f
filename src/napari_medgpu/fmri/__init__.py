"""Preprocessing and statistics for functional MRI."""

from napari_medgpu.fmri.group import group_test
from napari_medgpu.fmri.preprocessing import preprocess
from napari_medgpu.fmri.subject.operator import subject_test

__all__ = ["group_test", "preprocess", "subject_test"]
