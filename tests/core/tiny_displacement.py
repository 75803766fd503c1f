"""Points through a field, and back."""

import numpy as np

from napari_medgpu import compute
from napari_medgpu.core.displacement import Field


def jobs():
    def there_and_back(device):
        random = np.random.default_rng(0)
        field = Field(random.uniform(-0.3, 0.3, (3, 3, 4, 5)).astype(np.float32), np.diag([2.0, 2, 2, 1]))
        with compute.on(device) as backend:
            points = backend.upload(random.uniform(-2, 9, (3, 150)), np.float32)
            field.mover(backend)(points, np.eye(4))
            field.inverse.mover(backend)(points, np.eye(4))
            return backend.download(points)

    yield there_and_back
