"""The diffeomorphic solver, against planted warps and SciPy."""

import tracemalloc
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage
from scipy.spatial.transform import Rotation

import napari_medgpu as mg
from napari_medgpu import compute
from napari_medgpu.register.deformable import fields, find_warp
from napari_medgpu.register.deformable.loops import Loops, box_taps, gaussian_taps
from napari_medgpu.register.deformable.pyramid import Raster
from napari_medgpu.register.deformable.solver import Schedule

SHAPE = (24, 36, 40)
AFFINE = np.eye(4)
AFFINE[:3, :3] = Rotation.from_euler("xz", [20, 35], degrees=True).as_matrix() * [-2, 2, 2.6]
AFFINE[:3, 3] = 300, -200, 40


def smooth_noise(shape, sigma, seed):
    values = ndimage.gaussian_filter(np.random.default_rng(seed).normal(size=shape), sigma)
    return (values / values.std()).astype(np.float32)


def smooth_field(shape, sigma, size, seed=1):
    """Along x, y and z, in voxels."""
    moves = np.array(shape[::-1]).reshape(3, 1, 1, 1) > 1
    return size * smooth_noise((3, *shape), (0, sigma, sigma, sigma), seed) * moves


def at(values, field, mode="nearest"):
    return ndimage.map_coordinates(values, np.indices(field.shape[1:]) + field[::-1], order=1, mode=mode)


def planted(shape=SHAPE):
    """A moving image, a fixed one, and the displacement in mm between them."""
    moving = smooth_noise(shape, 1.5, 0)
    field = smooth_field(shape, 8, 0.8)
    return mg.Volume(moving, AFFINE), mg.Volume(at(moving, field), AFFINE), np.tensordot(AFFINE[:3, :3], field, 1)


def warp(moving, fixed, device="cpu", matrix=None, **options):
    with compute.on(device) as backend:
        return find_warp(backend, moving, fixed, np.eye(4) if matrix is None else matrix, **options)


def share_left(found, truth):
    return np.linalg.norm(found.displacement - truth, axis=0).mean() / np.linalg.norm(truth, axis=0).mean()


def test_a_planted_warp_is_found_through_a_matrix(real_device):
    moving, fixed, truth = planted()
    matrix = np.eye(4)
    matrix[:3] = np.c_[1.1 * Rotation.from_euler("y", 40, degrees=True).as_matrix(), [5, 60, -7]]
    found = warp(mg.Volume(moving.data, matrix @ AFFINE), fixed, real_device, matrix)
    assert share_left(found, truth) < 0.25
    assert not found.quality.across_contrasts
    assert found.quality.correlation > 0.95 > found.quality.correlation_before
    assert found.quality.least_jacobian > 0
    to_voxels = np.linalg.inv(AFFINE[:3, :3])
    forward, backward = (np.tensordot(to_voxels, field, 1) for field in found[:2])
    misses = np.linalg.norm(forward + [at(part, forward) for part in backward], axis=0)
    assert misses[3:-3, 3:-3, 3:-3].max() < 0.1


@pytest.mark.parametrize("contrast", [np.negative, lambda values: np.abs(values - 0.5)], ids=["inverted", "folded"])
def test_a_planted_warp_is_found_across_contrasts(real_device, contrast):
    moving, fixed, truth = planted()
    found = warp(moving.with_data(contrast(moving.data)), fixed, real_device)
    assert found.quality.across_contrasts and share_left(found, truth) < 0.45


def test_a_2d_warp_stays_in_its_plane(real_device):
    moving, fixed, truth = planted((1, 70, 60))
    found = warp(mg.Volume(moving.data[0], AFFINE), mg.Volume(fixed.data[0], AFFINE), real_device)
    assert share_left(found, truth) < 0.25
    np.testing.assert_allclose(np.tensordot(AFFINE[:3, 2], found.displacement, 1), 0, atol=1e-4)


@pytest.mark.parametrize("side", [0, 1], ids=["moving", "fixed"])
def test_what_is_masked_or_nan_has_no_influence(real_device, side):
    *images, truth = planted()
    counts = np.ones(SHAPE, bool)
    counts[8:16, 12:22, 14:24] = False
    whole = images[side]
    images[side] = whole.with_data(np.where(counts, whole.data, np.float32(50)))
    masked = warp(*images, real_device, **{("moving_mask", "fixed_mask")[side]: counts})
    images[side] = whole.with_data(np.where(counts, whole.data, np.float32("nan")))
    np.testing.assert_array_equal(masked.displacement, warp(*images, real_device).displacement)
    assert share_left(masked, truth) < 0.3


def test_a_coarser_moving_image_gives_a_field_on_the_fixed_grid(real_device):
    moving, fixed, truth = planted()
    coarse = mg.Volume(ndimage.gaussian_filter(moving.data, 0.6)[::2, ::2, ::2], AFFINE @ np.diag([2, 2, 2, 1]))
    assert share_left(warp(coarse, fixed, real_device), truth) < 0.5


def test_more_smoothness_changes_volumes_less():
    moving, fixed, _ = planted((1, 70, 60))
    spreads = [warp(moving, fixed, smoothness=factor).quality.sd_log_jacobian for factor in (1, 2, 4)]
    assert spreads == sorted(spreads, reverse=True)


def test_threads_and_budget_change_nothing_and_the_budget_holds(monkeypatch):
    moving, fixed, _ = planted((50, 60, 70))
    schedule = Schedule(iterations=(2, 2))
    monkeypatch.setenv("MEDGPU_THREADS", "3")
    first = warp(moving, fixed, schedule=schedule)
    monkeypatch.setenv("MEDGPU_THREADS", "1")
    budget = 104 * fixed.data.size  # which is 0.9 GB for the template at 1 mm
    monkeypatch.setenv("MEDGPU_MEMORY_LIMIT", str(budget))
    tracemalloc.start()
    second = warp(moving, fixed, schedule=schedule)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < budget and first.quality == second.quality
    np.testing.assert_array_equal(first.displacement, second.displacement)
    monkeypatch.setenv("MEDGPU_MEMORY_LIMIT", str(budget // 2))
    with pytest.raises(mg.MedGPUError, match="Too little memory"):
        warp(moving, fixed)


def test_more_iterations_need_no_more_transfers_or_arrays(emulated):
    moving, fixed, _ = planted((3, 8, 9))
    calls = []
    for iterations in (1, 3):
        with compute.on(emulated) as backend:
            spy = mock.Mock(wraps=backend, is_gpu=True, workers=1, multiprocessors=1, xp=np)
            find_warp(spy, moving, fixed, np.eye(4), schedule=Schedule(iterations=(iterations,)))
            calls.append(len(spy.method_calls))
    assert calls[0] == calls[1]


@pytest.mark.parametrize("shape", [(9, 11, 37), (1, 5, 2), (2, 1, 9)])
def test_smoothing_is_scipys(device, shape):
    field = smooth_noise((3, *shape), 0, 0)
    sigma = np.array([1.2, 0.8, 0.5])
    with compute.on(device) as backend:
        out = backend.empty(field.shape)
        Loops(backend, shape)("smooth", backend.upload(field), backend.upload(gaussian_taps(sigma)), out)
        expected = ndimage.gaussian_filter(field, (0, *sigma[::-1]), radius=3, mode="nearest")
        np.testing.assert_allclose(backend.download(out), expected, atol=1e-5)


@pytest.mark.parametrize("is_signed", [False, True])
def test_the_force_is_the_derivative_of_the_weighted_correlation(device, is_signed):
    shape = (11, 11, 11)
    fixed, warped, weight = np.random.default_rng(0).random((3, *shape), np.float32)

    def objective(change):
        moved = warped.astype(float)
        moved[5, 5, 5] += change
        terms = (1, fixed, moved, fixed * fixed, moved * moved, fixed * moved)
        k, f, m, ff, mm, fm = (ndimage.uniform_filter(weight.astype(float) * term, 5) for term in terms)
        r = (fm - f * m / k) / np.sqrt((ff - f * f / k + 1e-4) * (mm - m * m / k + 1e-4))
        return (k * r * (np.abs(r) if is_signed else r)).sum() / 2

    with compute.on(device) as backend:
        images = [backend.upload(image) for image in (fixed, warped, weight)]
        box = backend.upload(box_taps(np.full(3, 2)))
        terms, force = backend.empty((2, 3, *shape))
        loops = Loops(backend, shape)
        loops("correlate", *images, box, is_signed, False, terms)
        loops("pull", terms, *images, box, backend.upload(np.ones(3), np.float32), force)
        found = backend.download(force)[:, 5, 5, 5]
    slope = np.array(np.gradient(warped))[::-1, 5, 5, 5]
    np.testing.assert_allclose(found, slope * (objective(1e-4) - objective(-1e-4)) / 2e-4, rtol=2e-3)


def check_unfolded_and_inverted(device, field):
    with compute.on(device) as backend:
        own = backend.upload(field).copy()
        fields.unfold(backend, own, Raster(field.shape[1:], AFFINE))
        field, inverse, jacobians = map(
            backend.download, (own, fields.invert(backend, own), fields.jacobians(backend, own))
        )
    slopes = np.array([np.gradient(part)[::-1] for part in field])
    expected = np.linalg.det(np.eye(3) + slopes.transpose(2, 3, 4, 0, 1))
    np.testing.assert_allclose(jacobians[0], expected, atol=1e-4)
    assert expected.min() > 0
    misses = np.linalg.norm(inverse + [at(part, inverse) for part in field], axis=0)
    assert np.percentile(misses, 99) < 0.002


def test_a_fold_is_removed_and_the_field_inverted(device):
    field = smooth_field((8, 9, 10), 2, 0.3)
    field[0, 4, 4, 4] += 3
    check_unfolded_and_inverted(device, field)


@given(st.integers(0, 1000), st.floats(0.1, 2))
def test_any_smooth_field_is_unfolded_and_inverted(seed, size):
    check_unfolded_and_inverted("cpu", smooth_field((12, 13, 14), 2, size, seed))


def test_bad_images_are_refused():
    moving, fixed, _ = planted((6, 8, 9))
    far = AFFINE.copy()
    far[0, 3] += 500
    for image, message in [
        (replace(moving, affine=far), "do not overlap"),
        (moving.with_data(np.ones(moving.shape)), "no contrast"),
        (moving.with_data(np.full(moving.shape, np.nan)), "no contrast"),
        (moving.with_data(np.stack([moving.data] * 2)), "is 4D"),
        (moving.with_data(moving.data[:1, :1]), "single line"),
    ]:
        with pytest.raises(mg.MedGPUError, match=message):
            warp(image, fixed)


def test_two_brains_overlap_better_than_with_syn(real_device, data):
    fixed, moving, fixed_labels, moving_labels = (
        mg.load(data(f"anatomy/labelled/{name}_{kind}.nii.gz")) for kind in ("t1", "labels") for name in (1000, 1001)
    )
    result = mg.register.align(moving, fixed, model="deformable", device=real_device)
    carried = mg.register.apply(moving_labels, result.transform, like=fixed, interpolation="nearest", device="cpu").data
    parts = (fixed_labels.data, moving_labels.data, carried, carried[fixed_labels.data == carried])
    ours, theirs, moved, both = (np.bincount(part.ravel().astype(int), minlength=256)[1:] for part in parts)
    counts = np.minimum(ours, theirs) * fixed.voxel_mm3 >= 100
    assert np.mean(2 * both[counts] / (ours + moved)[counts]) > 0.62  # SyN with cross-correlation: 0.612
    assert result.summary["least_jacobian"] > 0 and result.summary["sd_log_jacobian"] < 0.42
