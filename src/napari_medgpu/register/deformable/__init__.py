"""Diffeomorphic registration by local correlation."""

from napari_medgpu.register.deformable.warp import Warp, WarpQuality, find_warp

__all__ = ["Warp", "WarpQuality", "find_warp"]
