"""What people cluster images for, each as one call."""

from napari_medgpu.cluster.presets.choosing import sweep
from napari_medgpu.cluster.presets.compression import compress
from napari_medgpu.cluster.presets.fibres import directions
from napari_medgpu.cluster.presets.parcellation import parcels
from napari_medgpu.cluster.presets.tissue_classes import tissues

__all__ = ["compress", "directions", "parcels", "sweep", "tissues"]
