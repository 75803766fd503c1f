"""The smallest jobs that launch the kernels of the real-time models and of smoothing one volume, and a recording."""

import numpy as np

from napari_medgpu.fmri import RealTimeSession


def jobs():
    run = np.random.default_rng(0).normal(size=(12, 2, 3, 5))

    def job(device):
        with RealTimeSession(run[0], "rest 4, task 4", tr=2, n_volumes=12, motion=False, fwhm=2, device=device) as live:
            for volume in run:
                live.add(volume)
            return live.statistic().data

    y, x = np.ogrid[-8:8, -8:8]
    still, moved = (np.exp(-(y**2) / 8 - (x - shift) ** 2 / 16)[None] for shift in (0, 0.7))

    def aligning(device):
        with RealTimeSession(still, tr=2, fwhm=2, device=device) as live:
            return list(live.add(moved)["motion"].values())

    yield from (job, aligning)
