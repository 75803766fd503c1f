"""The brightness of each class in an image, by regression on the atlas."""

from typing import NamedTuple

import numpy as np

from napari_medgpu.anatomy.extraction.atlas import CLASSES, GREY, SKULL, WHITE

_BRIGHTEST_SKULL = 0.7  # of the brain's tissue; without a limit, the fluid around a T2's brain can pass for the skull
_SKULL_EXCESS = np.zeros(CLASSES)
_SKULL_EXCESS[[GREY, WHITE]] = -_BRIGHTEST_SKULL / 2
_SKULL_EXCESS[SKULL] = 1


class Contrast(NamedTuple):
    levels: np.ndarray
    """(..., classes)"""
    mean: np.ndarray
    explained: np.ndarray
    """The sum of squares about the mean that the classes explain."""
    total: np.ndarray
    """The whole sum of squares about the mean."""


def contrast_from(
    pairs: np.ndarray, by_class: np.ndarray, squares: np.ndarray, *, dark_skull: bool = False
) -> Contrast:
    """Solve regressions, given the sums over points of share x share, share x value, and value x value."""
    sizes = pairs.sum(axis=-1)
    mean = by_class.sum(axis=-1) / (sizes.sum(axis=-1) + 1e-6)
    centred = by_class - mean[..., None] * sizes
    sides = np.stack([centred, np.broadcast_to(_SKULL_EXCESS, centred.shape)], axis=-1)
    solved = np.linalg.solve(pairs + np.eye(CLASSES), sides)
    levels = solved[..., 0] + mean[..., None]
    too_bright = np.maximum(levels @ _SKULL_EXCESS, 0) if dark_skull else np.zeros_like(mean)
    multiplier = too_bright / (solved[..., 1] @ _SKULL_EXCESS)
    levels -= multiplier[..., None] * solved[..., 1]
    explained = (solved[..., 0] * centred).sum(axis=-1) - multiplier * too_bright
    return Contrast(levels, mean, explained, squares - mean * by_class.sum(axis=-1))


def sums_of_squares(pairs: np.ndarray, by_class: np.ndarray, squares: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """`explained` and `total` of `contrast_from` alone, for thousands of regressions. The classes are the first axes.

    It eliminates a class at a time in all of them, where LAPACK would be called for each.
    """
    sizes = pairs.sum(axis=1)
    mean = by_class.sum(axis=0) / (sizes.sum(axis=0) + 1e-6)
    centred = by_class - mean * sizes
    explained = np.zeros_like(mean)
    while len(centred):
        pivot = pairs[0, 0] + 1
        explained += centred[0] ** 2 / pivot
        factors = pairs[1:, 0] / pivot
        centred = centred[1:] - factors * centred[0]
        pairs = pairs[1:, 1:] - factors[:, None] * pairs[0, 1:]
    return explained, squares - mean * by_class.sum(axis=0)
