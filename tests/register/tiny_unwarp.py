"""The smallest job that launches the kernels of `unwarp`."""

import numpy as np

import napari_medgpu as mg


def jobs():
    z, y, x = np.ogrid[-1:1:3j, -1:1:10j, -1:1:5j]
    forward, reverse = (np.exp(-(z**2 + 4 * (y - side) ** 2 + x**2)) for side in (0.1, -0.1))
    options = {"reverse": reverse, "phase_direction": "j", "reverse_direction": "j-", "readout_time": 0.05}
    yield lambda device: mg.register.unwarp(forward, device=device, **options)["corrected"].data
