"""Where streamlines may run if no mask is given."""

from contextlib import suppress

import numpy as np

from napari_medgpu.compute import Backend, to_host
from napari_medgpu.errors import MedGPUError
from napari_medgpu.tracts.sources import Source

_BRIGHT_PERCENTILE = 98
_AIR = 0.05  # of the bright signal


def tissue_of(source: Source, backend: Backend) -> np.ndarray:
    """The voxels that have values. Of a fit without a mask, only those brighter than air, and of a head its brain."""
    if source.signal is None:
        return source.has_values
    from napari_medgpu.anatomy.brain import find_brain

    signal = np.nan_to_num(to_host(source.signal.data), posinf=0, neginf=0)
    inside = source.has_values
    with suppress(MedGPUError):  # it is no human head
        as_series = source.signal.with_data(signal[None])  # so that it is taken for distorted EPI
        inside = inside & find_brain(backend, as_series, method="template").mask
    bright = np.percentile(signal[inside], _BRIGHT_PERCENTILE) if inside.any() else 0
    inside = inside & (signal > _AIR * bright)
    if not inside.any():
        raise MedGPUError(f"{source.image.name} has no signal above that of air. Check the scan, or give a mask.")
    return np.asarray(inside)
