"""The napari side: reader, writers, samples, panels, and the way between volumes and layers.

Importing this package needs no Qt; only the panels and the demo do.
"""

from napari_medgpu.plugin.from_layers import from_layer
from napari_medgpu.plugin.to_layers import show

__all__ = ["from_layer", "show"]
