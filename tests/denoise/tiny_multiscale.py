"""The smallest jobs that launch this field's kernels."""

import numpy as np

import napari_medgpu as mg


def jobs():
    noise = np.random.default_rng(0).normal(size=(3, 4, 5, 6))
    for image in (noise[0, 0], noise[0], noise):
        yield lambda device, image=image: mg.denoise.adaptive(image, refine=True, device=device)
