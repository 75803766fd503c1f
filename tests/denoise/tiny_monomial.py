"""The smallest job that launches the monomial method's kernels."""

import numpy as np

import napari_medgpu as mg


def jobs():
    noise = np.random.default_rng(0).normal(size=(5, 6))
    yield lambda device: mg.denoise.adaptive(noise, method="monomial", sigma=0.5, device=device)
