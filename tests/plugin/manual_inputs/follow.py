"""A ball that shrinks and grows again."""

import numpy as np

import napari_medgpu as mg


def write_inputs():
    distance = np.linalg.norm(np.indices((14, 20, 20)).T - (6.5, 9.5, 9.5), axis=-1).T
    radii = 4.5 + np.cos(2 * np.pi * (np.arange(20) - 18) / 20)
    series = 1 + np.tanh(radii[:, None, None, None] - distance)
    mg.save(mg.Volume(series, np.diag([2, 2, 2, 1]), tr=0.05), "cine.nii.gz")
    mg.save(mg.Volume((distance < radii[18]).astype(np.uint8), np.diag([2, 2, 2, 1])), "cavity.nii.gz")
