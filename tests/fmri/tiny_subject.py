"""The smallest jobs that launch the single-subject test's kernels."""

import numpy as np

import napari_medgpu as mg


def jobs():
    bold = np.random.default_rng(0).normal(size=(30, 3, 4, 5))
    for options in ({}, {"statistic": "rcca"}):
        yield lambda device, options=options: mg.fmri.subject_test(
            bold, "rest 10, task 10", tr=2, fwhm=2, n_permutations=3, device=device, **options
        ).tables["null"]
