"""The smallest jobs that launch the kernels of the brain's search and of the bias field."""

import numpy as np

from napari_medgpu import compute
from napari_medgpu.anatomy.extraction.probe import probe
from napari_medgpu.anatomy.sharpening import excess


def jobs():
    random = np.random.default_rng(0)
    image = random.normal(size=(3, 4, 5))
    points = random.uniform(-1, 5, (3, 150))
    matrices = np.eye(4) + random.normal(0, 0.1, (2, 4, 4))

    def read(device, slopes):
        with compute.on(device) as backend:
            on_device = backend.upload(image, np.float32)
            return backend.download(
                probe(backend, on_device, matrices, backend.upload(points, np.float32), slopes=slopes)
            )

    logs = random.normal(random.choice([-0.6, 0, 0.3], 700), 0.08)

    def sharpen(device):
        with compute.on(device) as backend:
            return 100 * backend.download(excess(backend, backend.upload(logs, np.float32)))

    yield sharpen
    yield lambda device: read(device, False)
    yield lambda device: read(device, True)
