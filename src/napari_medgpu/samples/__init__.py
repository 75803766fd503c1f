"""Generated scans with a known truth, for File > Open Sample, the demo and the tests. Private to the package.

The brains are built on the MNI template, in its coordinates. The heart has about their width, so that all
can be shown side by side.
"""

from napari_medgpu.samples.brain import Brain, brain
from napari_medgpu.samples.diffusion import DiffusionScan, diffusion_scan
from napari_medgpu.samples.group import GroupStudy, group_study
from napari_medgpu.samples.heart import Heart, beating_heart
from napari_medgpu.samples.task import TaskRun, task_run

__all__ = [
    "Brain",
    "DiffusionScan",
    "GroupStudy",
    "Heart",
    "TaskRun",
    "beating_heart",
    "brain",
    "diffusion_scan",
    "group_study",
    "task_run",
]
