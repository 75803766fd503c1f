"""A noise map for the usual diffusion scan, and a few voxels of five shells."""

import numpy as np

import napari_medgpu as mg


def write_inputs():
    scan = mg.load("dwi.nii.gz")
    mg.save(mg.Volume(np.full(scan.grid_shape, 0.01), scan.affine), "noise.nii.gz")
    rng = np.random.default_rng(0)
    bvals = np.repeat([0, 500, 1000, 2000, 4000, 6000], 20)
    vectors = rng.normal(size=(len(bvals), 3))
    table = mg.dmri.Gradients(bvals, vectors / np.linalg.norm(vectors, axis=1, keepdims=True))
    values = (1 + bvals[:, None, None, None] / 2000) ** -2 + rng.normal(0, 0.01, (len(bvals), 1, 2, 2))
    mg.save(mg.Volume(values, scan.affine, gradients=table), "many_shells.nii.gz")
