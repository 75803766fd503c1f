"""The smallest jobs that launch this field's kernels."""

from unittest.mock import patch

import numpy as np

import napari_medgpu as mg
from napari_medgpu.cluster import assignment, tensor_cores
from napari_medgpu.compute import Backend


def jobs():
    noise = np.random.default_rng(0).normal(size=(40, 4, 5, 6))
    for features in (1, 40):
        yield lambda device, n=features: mg.cluster.kmeans(noise[:n], 3, device=device)["labels"].data
    for options in ({"assignment": "kd-tree"}, {"metric": "subspace", "components": 1}):
        yield lambda device, options=options: mg.cluster.kmeans(noise[:3], 3, **options, device=device)["labels"].data

    def on_tensor_cores(device):
        with patch.object(assignment, "LEAST_WORK", 0):
            return mg.cluster.kmeans(noise, 24, max_iter=1, device=device)["labels"].data

    def staged(device):
        with patch.object(tensor_cores, "STAGED_FROM", 0), patch.object(Backend, "has_warpgroups", lambda _: True):
            return on_tensor_cores(device)

    yield on_tensor_cores
    yield staged
