"""An image through a warp."""

import numpy as np

import napari_medgpu as mg


def jobs():
    def warp(device):
        random = np.random.default_rng(0)
        image = mg.Volume(random.random((2, 4, 5, 6)), np.eye(4))
        transform = mg.Transform.deformable(np.eye(4), random.uniform(-0.2, 0.2, (3, 4, 5, 6)), np.eye(4), fixed=image)
        return mg.register.apply(image, transform, interpolation="cubic", device=device).data

    yield warp
