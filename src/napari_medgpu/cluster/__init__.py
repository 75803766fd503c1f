"""Clustering of voxels."""

from napari_medgpu.cluster.operator import kmeans
from napari_medgpu.cluster.prediction import predict

__all__ = ["kmeans", "predict"]
