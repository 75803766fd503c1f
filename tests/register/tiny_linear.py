"""The smallest job that launches the kernels of linear registration."""

import numpy as np
from scipy import ndimage

from napari_medgpu import Volume, compute
from napari_medgpu.register.linear import find_linear


def jobs():
    def align_slices(device):
        texture = ndimage.gaussian_filter(np.random.default_rng(0).normal(size=(28, 28)), 1.5)
        with compute.on(device) as backend:
            return find_linear(backend, Volume(texture[2:, 1:]), Volume(texture[:-3, :-3]), model="rigid").matrix

    yield align_slices
