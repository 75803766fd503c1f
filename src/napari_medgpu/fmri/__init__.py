"""Preprocessing and statistics for functional MRI."""

from napari_medgpu.fmri.group import group_test
from napari_medgpu.fmri.preprocessing import preprocess
from napari_medgpu.fmri.realtime.follow import follow_scan
from napari_medgpu.fmri.realtime.session import RealTimeSession
from napari_medgpu.fmri.subject.operator import subject_test

__all__ = ["RealTimeSession", "follow_scan", "group_test", "preprocess", "subject_test"]
