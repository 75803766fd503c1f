"""The smallest jobs that launch the kernels of deconvolution."""

import numpy as np
from support import fibres

import napari_medgpu as mg


def jobs():
    shells = 1000, 2500
    axes = np.reshape([0.6, 0, 0.8, 0.8, 0.6, 0], (2, 3)).T[:, None, None]
    dwi = fibres.scan([(axes, 0.7)], shells, fluid=0.3)
    for given in fibres.responses(shells)[:1], fibres.responses(shells):
        yield lambda device, given=given: mg.dmri.deconvolve(dwi, responses=given, lmax=4, device=device)["peak1"].data
