"""The core of a bundle, whose streamlines are given as (lines, nodes, 3) points."""

import numpy as np

from napari_medgpu.compute import in_threads, spans

_ROUNDS = 5
_NODES_PER_TASK = 4
_COURSES = ("from left to right", "from back to front", "from below to above")
_NEAREST = 0.1  # standard deviations; a streamline on the core would otherwise have all the weight
_LEAST_VARIANCE_MM2 = 1e-4
_WIDEST = 0.25  # of the core's length. Dissected bundles have up to 0.16, and all lines from a seed 0.34


def oriented(points: np.ndarray, along: str) -> tuple[np.ndarray, str]:
    """The lines turned to run as their mean does, which rises along an axis; and that course in words."""
    odd = (points - points[:, ::-1]).reshape(len(points), -1)  # what turning a line negates
    course = odd[np.argsort(np.square(odd).sum(axis=1), kind="stable")[len(odd) * 3 // 4]]
    for _ in range(_ROUNDS):
        signs = np.where(odd @ course < 0, np.float32(-1), np.float32(1))
        course = signs @ odd
    travel = course[-3:]
    axis = int(np.abs(travel).argmax()) if along == "auto" else "xyz".index(along)
    is_turned = signs * (-1 if travel[axis] < 0 else 1) < 0
    turned = points.copy()
    turned[is_turned] = points[is_turned, ::-1]
    return turned, _COURSES[axis]


def weights_about_core(points: np.ndarray) -> np.ndarray:
    """(lines, nodes), which sum to 1 at each node: the inverse of the Mahalanobis distance from the mean there."""
    return np.hstack(in_threads(lambda nodes: _weights(points[:, nodes]), spans(points.shape[1], _NODES_PER_TASK)))


def _weights(points: np.ndarray) -> np.ndarray:
    offsets = (points - points.mean(axis=0, dtype=np.float64)).transpose(1, 0, 2)
    covariances = offsets.transpose(0, 2, 1) @ offsets / len(points) + _LEAST_VARIANCE_MM2 * np.eye(3)
    distances = np.sqrt((offsets @ np.linalg.inv(covariances) * offsets).sum(axis=2)).T
    weights = 1 / np.maximum(distances, _NEAREST)
    return np.asarray(weights / weights.sum(axis=0))


def is_scattered(points: np.ndarray, length_mm: float) -> bool:
    """Whether the lines lie too far from their mean to be one bundle."""
    offsets = points - points.mean(axis=0)
    return bool(np.sqrt(np.einsum("lna,lna->ln", offsets, offsets)).mean() > _WIDEST * length_mm)
