"""A coarse brain, and a transform in each of the other tools' files."""

import numpy as np
from scipy import ndimage

import napari_medgpu as mg


def write_inputs():
    template = mg.anatomy.template()
    values = template.data[::2, ::2, ::2].astype(np.float32)
    values = ndimage.gaussian_filter(values, 1) * (values > 0)
    brain = mg.Volume(values[::3, ::3, ::3], template.affine @ np.diag([6, 6, 6, 1]))
    for name in "t1", "epi", "effect", "highres", "example_func":
        mg.save(brain, f"{name}.nii.gz")
    mg.save(mg.Volume(template.data[::4, ::4, ::4] // 64, template.affine @ np.diag([4, 4, 4, 1])), "atlas.nii.gz")
    mg.save(mg.Transform.linear(np.eye(4)), "0GenericAffine.mat")
    warp = mg.Transform.deformable(np.eye(4), np.ones((3, *brain.shape)), brain.affine, fixed=brain)
    mg.save(warp, "1Warp.nii.gz")
    np.savetxt("example_func2highres.mat", np.eye(4))
    return {"result": mg.register.align(brain, brain, model="rigid", search=False)}
