"""One coarse brain in two contrasts."""

import numpy as np

import napari_medgpu as mg


def write_inputs():
    template = mg.anatomy.template()
    values = template.data[::6, ::6, ::6].astype(np.float32)
    affine = template.affine @ np.diag([6, 6, 6, 1])
    mg.save(mg.Volume(values, affine), "t1.nii.gz")
    mg.save(mg.Volume((300 - values) * (values > 0), affine), "t2.nii.gz")
