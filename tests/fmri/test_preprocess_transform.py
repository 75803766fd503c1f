"""Preprocessing into another space, dummy volumes, and a subject's model without permutations."""

import numpy as np
import pytest
from scipy.spatial.transform import Rotation

import napari_medgpu as mg

AFFINE = np.array([[-3.0, 0, 0, 40], [0, 2.5, 0.3, -35], [0, -0.3, 3.5, -30], [0, 0, 0, 1]])
SHAPE = (20, 28, 27)
BLOBS = np.random.default_rng(0).uniform(-16, 16, (14, 3))


def head_at(points):
    return sum(100 * np.exp(-((points - blob) ** 2).sum(axis=-1) / 60) for blob in BLOBS)


def points_of(shape, affine):
    return np.moveaxis(np.indices(shape)[::-1], 0, -1) @ affine[:3, :3].T + affine[:3, 3]


def test_motion_and_a_warp_are_undone_together(device):
    """Every volume must show the head where the transform says, which is known in closed form."""
    turns = Rotation.from_rotvec([[0.03, 0, -0.04], [0, 0, 0], [-0.02, 0.04, 0]])
    shifts = np.array([[1.5, -1, 0.5], [0, 0, 0], [-1, 2, 1]])
    scanner = points_of(SHAPE, AFFINE)
    run = mg.Volume(
        np.stack([head_at(scanner @ turn + shift) for turn, shift in zip(turns.as_matrix(), shifts, strict=True)]),
        AFFINE,
        tr=2,
        slice_times=np.linspace(0, 1.8, 20),
    )
    grid = mg.Volume(np.ones((14, 15, 16), np.uint8), np.diag([3, 3, 3, 1.0]) - np.pad([[21.0]] * 3, ((0, 1), (3, 0))))
    fixed = points_of(grid.shape, grid.affine)
    bend = 2 * np.sin(fixed[..., [1, 2, 0]] / 15)
    matrix = np.eye(4)
    matrix[:3, :3] = 1.05 * Rotation.from_rotvec([0, 0.1, 0.2]).as_matrix()
    transform = mg.Transform.deformable(matrix, np.moveaxis(bend, -1, 0), grid.affine, fixed=grid, moving=run)
    grid.data[:, :, :3] = 0
    result = mg.fmri.preprocess(run, steps=["motion"], transform=transform, mask=grid, device=device)
    truth = head_at((fixed + bend) @ matrix[:3, :3].T) * grid.data
    assert np.abs(result["bold"].data - truth).max() < 0.01 * truth.max()
    assert np.array_equal(result["bold"].affine, grid.affine)
    assert (result["bold"].slice_times, result["bold"].start_time) == (None, pytest.approx(0.9))
    assert np.array_equal(result["mask"].data, grid.data)


def test_dummy_volumes_stay_but_do_not_leak_through_slice_timing(device):
    run = np.full((24, 4, 3, 3), 100, np.float32)
    run[:2] = 150
    options = {"tr": 2, "steps": ["slice-timing"], "slice_order": "ascending", "device": device}
    assert np.abs(mg.fmri.preprocess(run, **options)["bold"].data[2:] - 100).max() > 5
    np.testing.assert_allclose(mg.fmri.preprocess(run, dummies=2, **options)["bold"].data, run, atol=1e-3)


def test_a_model_without_permutations_has_the_same_fit_and_no_p_by_them(device, tmp_path):
    bold = np.random.default_rng(0).normal(100, 1, (60, 4, 6, 6))
    options = {"events": "rest 10, a 10, b 10", "contrast": ["a", "a - b"], "tr": 2, "fwhm": 2, "device": device}
    whole = mg.fmri.subject_test(bold, n_permutations=20, **options)
    mg.save(mg.fmri.subject_test(bold, n_permutations=0, **options), tmp_path / "fit")
    fit = mg.load(tmp_path / "fit")
    assert {"a/effect", "a-b/variance", "a/t", "a/z"} <= set(fit)
    for name in fit:
        np.testing.assert_allclose(fit[name].data, whole[name].data, rtol=1e-5)
    assert list(fit.tables) == ["design"]
    assert not any("fwe" in name or "cluster" in name for name in fit)
    with pytest.raises(mg.MedGPUError, match="need permutations"):
        mg.fmri.subject_test(bold, n_permutations=0, inference="tfce", **options)
