"""Rician noise, as the adaptive filters use it."""

from napari_medgpu.compute import Array
from napari_medgpu.denoise.noise import Ramp
from napari_medgpu.denoise.pointwise import pointwise
from napari_medgpu.filters.rician import FLOOR, polynomial, remove_floor, variance

__all__ = ["FLOOR", "RAMP", "remove_bias", "variance"]

RAMP = Ramp(offset=-0.07, slope=0.41, least=2 - FLOOR**2, most=1.0)
"""`variance`, closely enough to steer a filter."""


def remove_bias(means: Array, sigma: Array | float, spare: Array) -> None:
    """Replace mean magnitudes, in the image's units, by the signals that give them. `spare` is two arrays like it."""
    polynomial()  # once, and not in each thread
    pointwise(remove_floor, means, sigma, *spare)
