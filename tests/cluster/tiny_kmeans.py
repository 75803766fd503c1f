"""The smallest jobs that launch this field's kernels."""

import numpy as np

import napari_medgpu as mg


def jobs():
    noise = np.random.default_rng(0).normal(size=(40, 4, 5, 6))
    for features in (1, 40):
        yield lambda device, n=features: mg.cluster.kmeans(noise[:n], 3, device=device)["labels"].data
