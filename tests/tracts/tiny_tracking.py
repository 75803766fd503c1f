"""The smallest jobs that launch this field's kernels."""

import numpy as np
from support import fibres

import napari_medgpu as mg


def jobs():
    fod = fibres.fods(fibres.cross())
    axes, amount = fibres.ring()[0]
    options = {"seeds": (8, 0, 0, 1), "count": 3, "min_length": 1, "max_length": 8, "waypoints": (8, 0, 0, 3)}
    for source, method in (fod, "auto"), (fod, "deterministic"), (mg.Volume(0.8 * axes * amount, fod.affine), "auto"):
        yield (
            lambda device, source=source, method=method: (
                mg.tracts.track(source, method=method, device=device, **options).outputs["tracks"].points
            )
        )
    lines = mg.Streamlines([[(0, 0, 0), (2, 0, 0)]])
    labels = mg.Volume(np.array([[[1, 0, 2]]]), np.eye(4))
    yield lambda device: mg.tracts.connectome(lines, labels, device=device).tables["connectome"]["streamlines"].values
