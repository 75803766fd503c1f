"""The smallest jobs that launch the kernels of diffusion preprocessing."""

import numpy as np

from napari_medgpu import compute
from napari_medgpu.dmri.preprocessing.unringing import Unringer
from napari_medgpu.filters import quadratic

VALUES = np.random.default_rng(0).random((2, 3, 9, 10), np.float32)


def unring(device):
    with compute.on(device) as backend:
        return backend.download(Unringer(backend, (9, 10))(backend.upload(VALUES[0])))


def shift(device):
    matrices = np.array([np.eye(4)] * 2)
    rows = quadratic.jobs_of(VALUES.shape[1:], matrices, np.array([0, 1, 0]), lambda x: x[1] ** 2 / 50, lambda x: x[2])
    with compute.on(device) as backend:
        values = backend.upload(VALUES)
        return backend.download(quadratic.sample(backend, values, rows, field=values, reach=0.5))


def jobs():
    yield unring
    yield shift
