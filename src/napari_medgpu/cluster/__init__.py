"""Clustering of voxels."""

from napari_medgpu.cluster.operator import kmeans

__all__ = ["kmeans"]
