"""Recognising CT, whose reconstruction always leaves correlated noise."""

import numpy as np

from napari_medgpu.core.volume import Volume
from napari_medgpu.denoise.axes import acquisition_fields

STORED_OFFSET = 1024
"""Scanners store Hounsfield units plus this. An MR image may have such values by chance."""

_AIR_HU = (-1100, -700)  # with lung
_TISSUE_HU = (-150, 300)  # from fat to blood with contrast
_LEAST_SHARE = 0.03


def is_ct(volume: Volume, values: np.ndarray) -> bool:
    """Whether the file says so, or `values`, a sample of its usable voxels, look like Hounsfield units.

    They do if both air and soft tissue are common, and each is commoner than all that lies between them.
    """
    if modality := acquisition_fields(volume).get("Modality"):
        return modality == "CT"
    air, between, tissue = np.histogram(values, [*_AIR_HU, *_TISSUE_HU])[0]
    return bool(min(air, tissue) > max(between, _LEAST_SHARE * len(values)))
