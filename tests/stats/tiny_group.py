"""The smallest jobs that launch this field's kernels."""

import numpy as np

import napari_medgpu as mg


def jobs():
    noise = np.random.default_rng(0).normal(size=(4, 4, 5, 6))
    kinds = {"inference": ("mass", "tfce"), "cluster_threshold": 1}
    yield lambda device: np.log(mg.fmri.group_test(noise, **kinds, device=device).tables["null"])
    groups = {"design": np.eye(2)[[0, 0, 1, 1]], "contrasts": {"t": [1, -1], "F": np.array([[1, -1]])}}
    yield lambda device: mg.fmri.group_test(noise, **groups, device=device).tables["F/null"]
