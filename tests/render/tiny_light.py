"""The smallest job that launches the kernels of `light`."""

import numpy as np

from napari_medgpu.render import light


def jobs():
    z, y, x = np.ogrid[-3:4, -3:4, -3:4]
    ball = np.clip(3 - np.sqrt(x * x + y * y + z * z), 0, 1)
    options = {"threshold": 1, "opacity": 0.6, "cut": ("z", -2), "size": 9}
    # Bytes may be rounded to either side.
    yield lambda device: light(ball, ball * x, **options, device=device) / 1024
