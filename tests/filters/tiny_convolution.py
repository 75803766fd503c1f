"""The smallest jobs that launch the kernels of `convolve`."""

import numpy as np

from napari_medgpu.filters.convolution import convolve


def jobs():
    rng = np.random.default_rng(0)
    image, kernels = rng.normal(size=(2, 3, 4, 5)), rng.normal(size=(2, 3, 3, 3, 3))
    for method in ("spatial", "fft"):
        yield lambda device, method=method: convolve(image, kernels, method=method, device=device)
