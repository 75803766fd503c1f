"""Linear resampling, which motion correction does not launch."""

import numpy as np

from napari_medgpu import compute
from napari_medgpu.filters.affine import sample


def jobs():
    def halve(device):
        with compute.on(device) as backend:
            ramp = backend.upload(np.arange(24).reshape(1, 2, 3, 4), np.float32)
            return backend.download(sample(backend, ramp, np.eye(4)[None] / 2, (3, 5, 7), order=1))

    yield halve
