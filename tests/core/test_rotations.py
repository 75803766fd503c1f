import numpy as np
from scipy.spatial.transform import Rotation

from napari_medgpu.core.rotations import from_angles, from_vectors


def test_rotations_are_scipys():
    degrees = np.vstack([np.random.default_rng(0).normal(0, 150, (200, 3)), [[0, 0, 0], [180, 0, 0], [0, 1e-9, 0]]])
    for ours, theirs in (
        (from_vectors, Rotation.from_rotvec(degrees, degrees=True)),
        (from_angles, Rotation.from_euler("xyz", degrees, degrees=True)),
    ):
        np.testing.assert_allclose(ours(degrees), theirs.as_matrix(), atol=1e-14)
        np.testing.assert_allclose(ours(degrees[0]), theirs[0].as_matrix(), atol=1e-14)
