"""Rigid and affine alignment of two images, within a contrast or across contrasts. See docs/methods/registration.md."""

from napari_medgpu.register.linear.fit import LinearFit, find_linear

__all__ = ["LinearFit", "find_linear"]
