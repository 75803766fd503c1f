"""Adaptive filtering with monomial filters, after Eklund, Andersson and Knutsson 2011 (docs/methods/denoising.md)."""

from napari_medgpu.denoise.monomial.method import Monomial

__all__ = ["Monomial"]
