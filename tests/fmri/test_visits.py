"""Runs from different visits in `fmri.preprocess`."""

import numpy as np
import pytest
from nibabel.affines import from_matvec
from scipy import ndimage
from scipy.spatial.transform import Rotation

import napari_medgpu as mg

ANATOMY = ndimage.gaussian_filter(np.random.default_rng(0).normal(size=(80, 80, 80)), 3)


def scanned(shape, voxel_mm, degrees, shifts_mm, origin_mm=0):
    """A textured ellipsoid that lies turned, and in each volume shifted, on a grid about `origin_mm`."""
    affine = from_matvec(voxel_mm * np.eye(3), -voxel_mm * (np.array(shape[::-1]) - 1) / 2)
    points = np.indices(shape)[::-1].reshape(3, -1).T @ affine[:3, :3].T + affine[:3, 3]
    frames = []
    for shift in shifts_mm:
        own = Rotation.from_euler("z", degrees, degrees=True).apply(points - (shift, 0, 0))
        head = 1 / (1 + np.exp(15 * (np.linalg.norm(own / (45, 55, 38), axis=1) - 1)))
        frames.append(head * (1000 + 6000 * ndimage.map_coordinates(ANATOMY, own.T / 2.5 + 40, order=1)))
    affine[:3, 3] += origin_mm
    return mg.Volume(np.reshape(frames, (-1, *shape)).astype(np.float32), affine, tr=2)


@pytest.mark.parametrize(
    ("shape", "voxel_mm", "degrees", "origin_mm"),
    [((24, 34, 34), 4, 0, 3), ((30, 40, 38), 3.5, 12, 40), ((24, 34, 34), 4, 40, 0)],
    ids=["shifted header", "other grid", "same grid, far turned"],
)
def test_a_later_visit_lands_on_the_first(shape, voxel_mm, degrees, origin_mm, real_device):
    first = scanned((24, 34, 34), 4, 0, [0])
    later = scanned(shape, voxel_mm, degrees, [2, 3, 4.5], origin_mm)
    result = mg.fmri.preprocess(later, steps=["motion"], reference=first, device=real_device)
    inside = result["mask"].data_on_grid_of(first) > 0
    assert result.mask.data_on_grid_of(first).sum() == inside.sum() > 4000
    assert np.abs(result["bold"].data_on_grid_of(first) - first.data)[:, inside].mean() < 10
    np.testing.assert_allclose(result.tables["motion"]["trans_x"], [-1, 0, 1.5], atol=0.1)
    assert result.summary["reference_quality"] > 0.5 and result["bold"].tr == 2


def test_a_mask_may_be_on_either_grid():
    first = scanned((24, 34, 34), 4, 0, [0])
    later = scanned((30, 40, 38), 3.5, 12, [3, 3], 40)
    masks = [
        mg.fmri.preprocess(
            later, steps=["motion", "smooth"], reference=first, mask=run.map_of(run.data[0] > 500, "mask"), device="cpu"
        )["mask"].data
        for run in (first, later)
    ]
    assert (masks[0] != masks[1]).sum() < 0.06 * masks[0].sum()


def test_an_anatomical_grid_is_refused():
    with pytest.raises(mg.MedGPUError, match="far smaller voxels"):
        mg.fmri.preprocess(scanned((24, 34, 34), 4, 0, [0, 0]), reference=mg.Volume(ANATOMY, np.eye(4)), device="cpu")
