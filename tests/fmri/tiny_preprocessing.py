"""The smallest job that launches the kernels of motion correction and resampling."""

import numpy as np

from napari_medgpu.fmri.preprocessing import preprocess


def jobs():
    y, x = np.ogrid[-8:8, -8:8]
    run = np.stack([np.exp(-(y**2) / 8 - (x - shift) ** 2 / 16) for shift in (0, 0.7)])[:, None]
    yield lambda device: preprocess(run, steps=["motion"], device=device)["bold"].data
