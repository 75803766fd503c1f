"""The options that `medgpu subject` and `medgpu group` share."""

from typing import Annotated

from napari_medgpu.cli.running import options_under
from napari_medgpu.errors import MedGPUError

model, inference = options_under("Model"), options_under("Inference")

Shuffles = Annotated[int | None, inference("The number of shuffles. By default 5000.", "N", "--n-permutations", "-n")]
TwoSided = Annotated[bool, inference("Test for effects above or below zero.", None, "--two-sided")]
Tfce = Annotated[bool, inference("Add threshold-free cluster enhancement.", None, "--tfce")]
Clusters = Annotated[bool, inference("Add cluster extent and mass.", None, "--clusters")]
ClusterThreshold = Annotated[
    float | None, inference("The statistic that forms clusters. By default that of p = 0.001.")
]
Connectivity = Annotated[
    int | None, inference("A voxel's neighbours. By default 26 for clusters and 6 for TFCE.", "6|18|26")
]


def kinds_of_inference(clusters: bool, tfce: bool, cluster_threshold: float | None) -> tuple[str, ...]:
    if cluster_threshold is not None and not clusters:
        raise MedGPUError("--cluster-threshold needs --clusters. Add that, or leave it out.")
    return ("voxel", *(("extent", "mass") if clusters else ()), *(("tfce",) if tfce else ()))
