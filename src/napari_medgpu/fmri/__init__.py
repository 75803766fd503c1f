"""Preprocessing and statistics for functional MRI."""

from typing import TYPE_CHECKING

from napari_medgpu.lazy import on_first_use

if TYPE_CHECKING:
    from napari_medgpu.fmri.preprocessing import preprocess
    from napari_medgpu.fmri.realtime.follow import follow_scan
    from napari_medgpu.fmri.realtime.session import RealTimeSession
    from napari_medgpu.fmri.subject.operator import subject_test
    from napari_medgpu.stats.group.operator import group_test
    from napari_medgpu.stats.reporting.clusters import list_clusters
    from napari_medgpu.stats.reporting.subject_values import subject_values

__all__ = [
    "RealTimeSession",
    "follow_scan",
    "group_test",
    "list_clusters",
    "preprocess",
    "subject_test",
    "subject_values",
]

__getattr__, __dir__ = on_first_use(
    __name__,
    RealTimeSession="fmri.realtime.session",
    follow_scan="fmri.realtime.follow",
    group_test="stats.group.operator",
    list_clusters="stats.reporting.clusters",
    preprocess="fmri.preprocessing",
    subject_test="fmri.subject.operator",
    subject_values="stats.reporting.subject_values",
)
