"""The smallest jobs that launch the monomial method's kernels."""

import numpy as np

from napari_medgpu import compute
from napari_medgpu.denoise.method import Task
from napari_medgpu.denoise.monomial import Monomial


def filtered(device):
    with compute.on(device) as backend:
        method = Monomial(Task(backend, [1.0, 1.0], -1, 0.5, np.ones((2, 1)), lambda: None))
        image = backend.upload(np.random.default_rng(0).normal(size=(1, 1, 5, 6)), np.float32)
        core, fields = backend.empty(image.shape), backend.empty((method.n_fields, *image.shape))
        method.filter(image, None, tuple(slice(0, length) for length in image.shape), core, fields, lambda: None)
        return backend.download(core)


def jobs():
    yield filtered
