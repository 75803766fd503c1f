"""Clustering of voxels."""

from napari_medgpu.cluster.operator import kmeans
from napari_medgpu.cluster.prediction import predict
from napari_medgpu.cluster.presets import compress, directions, parcels, sweep, tissues

__all__ = ["compress", "directions", "kmeans", "parcels", "predict", "sweep", "tissues"]
