"""The smallest job that launches the kernels of the real-time model and of smoothing one volume."""

import numpy as np

from napari_medgpu.fmri import RealTimeSession


def jobs():
    run = np.random.default_rng(0).normal(size=(12, 2, 3, 5))

    def job(device):
        with RealTimeSession(run[0], "rest 4, task 4", tr=2, n_volumes=12, motion=False, fwhm=2, device=device) as live:
            for volume in run:
                live.add(volume)
            return live.statistic().data

    yield job
