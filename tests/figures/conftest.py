import numpy as np
import pytest
from support.figures import MNI_AFFINE, MNI_SHAPE, blob

import napari_medgpu as mg


@pytest.fixture(scope="session")
def tested():
    """Two contrasts in MNI space: all subjects have a rise on the right and a fall on the left; groups are alike."""
    effect = 9 * blob((42, -18, 24), 14) - 6 * blob((-36, 24, 6), 14)
    maps = effect + np.random.default_rng(0).normal(size=(16, *MNI_SHAPE))
    mask = mg.Volume(blob((0, -15, 10), 50) > 0.4, MNI_AFFINE)
    design = np.column_stack([np.ones(16), np.tile([1, -1], 8)])
    options = {"two_sided": True, "inference": ("tfce",), "n_permutations": 100, "device": "cpu"}
    contrasts = {"all": [1, 0], "$a$ <b>": [0, 1]}
    return mg.fmri.group_test(mg.Volume(maps, MNI_AFFINE), design, contrasts, mask=mask, **options)
