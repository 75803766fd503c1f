"""The smallest jobs that launch this field's kernels."""

import numpy as np

import napari_medgpu as mg


def jobs():
    noise = np.random.default_rng(0).normal(size=(4, 4, 5, 6))
    kinds = {"inference": ("mass", "tfce"), "cluster_threshold": 1}
    yield lambda device: np.log(mg.fmri.group_test(noise, **kinds, device=device).tables["null"])
