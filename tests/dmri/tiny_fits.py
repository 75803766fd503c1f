"""The smallest jobs that launch this field's kernels."""

import numpy as np

import napari_medgpu as mg


def jobs():
    rng = np.random.default_rng(0)
    vectors = rng.normal(size=(32, 3))
    vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
    bvals = np.repeat([0, 1000, 2500], [2, 15, 15])
    signal = sum(np.exp(-bvals * 1e-3 * (across + 1.2 * vectors[:, 0] ** 2)) for across in (0.1, 0.6))
    dwi = mg.Volume(
        signal[:, None, None, None] + rng.normal(0, 0.005, (32, 1, 2, 3)), gradients=mg.dmri.Gradients(bvals, vectors)
    )
    yield lambda device: mg.dmri.fit(dwi, "tensor", device=device)["fa"].data
    yield lambda device: mg.dmri.fit(dwi, "noddi", noise="rician", device=device)["ndi"].data
    chain = {"sampler": "mcmc", "burn_in": 2, "length": 2, "thin": 1, "keep": "predicted"}
    yield lambda device: mg.dmri.fit(dwi, "ball-sticks", sticks=1, **chain, device=device)["predicted"].data
    yield lambda device: mg.dmri.fit(dwi, "smt", sampler="mcmc", burn_in=100, device=device)["intra"].data
