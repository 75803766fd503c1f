"""Conjugate gradients for a seven-point system, which a few dense unknowns may border."""

from typing import NamedTuple

import numpy as np

from napari_medgpu.compute import Array, Backend
from napari_medgpu.register.distortion.columns import Columns, SevenPoint

_ITERATIONS = 10  # fixed, so that a GPU never waits for the host
_TINY = 1e-30


class Border(NamedTuple):
    """The rows of the dense unknowns."""

    coupling: Array
    """(unknowns, voxels)"""
    curvature: np.ndarray
    target: Array


def conjugate_gradients(
    backend: Backend, columns: Columns, matrix: SevenPoint, target: Array, border: Border | None
) -> tuple[Array, np.ndarray]:
    """Solve for the voxels and the border's unknowns. Each column's own system is the preconditioner."""
    xp = backend.xp
    size = target.size
    residual = target.ravel().copy()
    if border is not None:
        residual = xp.concatenate([residual, border.target])
        curvature = backend.upload(border.curvature, np.float32)
        inverse = backend.upload(np.linalg.inv(border.curvature), np.float32)

    def multiplied(vector: Array) -> Array:
        product = columns.multiply(matrix, vector[:size].reshape(target.shape)).ravel()
        if border is None:
            return product
        product += vector[size:] @ border.coupling
        return xp.concatenate([product, border.coupling @ vector[:size] + curvature @ vector[size:]])

    def preconditioned(vector: Array) -> Array:
        solved = columns.solve(matrix, vector[:size].reshape(target.shape)).ravel()
        return solved if border is None else xp.concatenate([solved, inverse @ vector[size:]])

    solution = xp.zeros_like(residual)
    direction = preconditioned(residual)
    energy = residual.dot(direction)
    for _ in range(_ITERATIONS):
        product = multiplied(direction)
        length = energy / (direction.dot(product) + _TINY)
        solution += length * direction
        residual -= length * product
        guess = preconditioned(residual)
        previous = energy
        energy = residual.dot(guess)
        direction *= energy / (previous + _TINY)
        direction += guess
    dense = np.empty(0) if border is None else backend.download(solution[size:]).astype(float)
    return solution[:size].reshape(target.shape), dense
