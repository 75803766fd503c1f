"""The ways to find each point's nearest centre, and which to take. All of them give the same labels."""

from collections.abc import Callable
from typing import Protocol

from napari_medgpu.cluster import kd_tree, tensor_cores
from napari_medgpu.cluster.points import Points
from napari_medgpu.compute import Array
from napari_medgpu.errors import MedGPUError

LEAST_WORK = 1 << 24
"""Below so many pairs of a point and a centre, preparing the points costs more than it saves."""


class Chooser(Protocol):
    name: str

    def __call__(self, centres: Array) -> Callable[[Array], Array]:
        """From (k, features) float64 centres, a function from a part's values to each one's centre or `IN_DOUBT`."""


def chooser_for(points: Points, k: int, way: str) -> Chooser:
    is_large = points.count * k >= LEAST_WORK
    has_room_for_tree = points.has_room(kd_tree.bytes_each(points.features))
    if way == "kd-tree" and points.features > kd_tree.MOST_FEATURES:
        raise MedGPUError(
            f"The kd-tree takes up to {kd_tree.MOST_FEATURES} features, and there are {points.features}. "
            "Use assignment='auto'."
        )
    if way == "kd-tree" and not has_room_for_tree:
        raise MedGPUError("The kd-tree needs all the points in the device's memory, twice. Use assignment='auto'.")
    if way == "kd-tree" or (way == "auto" and is_large and has_room_for_tree and kd_tree.wins(points, k)):
        return kd_tree.Tree(points, k)
    if not points.backend.is_gpu:
        from napari_medgpu.cluster import integers_cpu
        from napari_medgpu.cluster.scores_cpu import CpuScores

        if is_large and integers_cpu.suit(points, k):
            return integers_cpu.Integers(points)
        return CpuScores(points)
    if is_large and tensor_cores.suit(points, k):
        return tensor_cores.TensorCores(points, k)
    from napari_medgpu.cluster.scores_cuda import CudaScores

    return CudaScores(points, k)
