"""A few steps of deformable registration, and labels carried by a field."""

import numpy as np

from napari_medgpu import compute
from napari_medgpu.core.volume import Volume
from napari_medgpu.register.deformable import fields, find_warp
from napari_medgpu.register.deformable.solver import Schedule


def jobs():
    z, y, x = np.indices((5, 10, 35), np.float32)

    def waves(shift):
        return Volume(np.sin(x / 2 + shift) * np.cos(y / 2) + np.sin(z + shift), np.diag([1, 1, 1.5, 1]))

    def warp(device):
        with compute.on(device) as backend:
            schedule = Schedule(iterations=(3,))
            found = find_warp(backend, waves(0.3), waves(0), np.eye(4), moving_mask=x != 7, schedule=schedule)
        return np.stack(found[:2])

    def carry(device):
        with compute.on(device) as backend:
            field = backend.upload(np.sin([y + 0.1, z + 0.2, x + 0.3]))
            return backend.download(fields.carry(backend, field, backend.upload((x + y) // 3, np.int32)))

    yield warp
    yield carry
