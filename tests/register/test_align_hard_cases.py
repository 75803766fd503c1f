"""Other modalities, symmetric objects and warps across contrasts, against known transforms."""

from functools import cache

import numpy as np
import pytest
from nibabel.affines import apply_affine, from_matvec
from scipy import ndimage
from scipy.spatial.transform import Rotation

import napari_medgpu as mg
from napari_medgpu import compute
from napari_medgpu.anatomy.templates import bundled
from napari_medgpu.register.deformable import contrast, warp
from napari_medgpu.register.deformable.pyramid import Raster, prepare
from napari_medgpu.register.deformable.solver import Level

# Fluid, grey matter, white matter, bone, scalp and air.
T1 = (200, 560, 860, 60, 1100, 0)
CT = (8, 38, 28, 1200, -20, -1000)
PET = (0, 400, 100, 10, 60, 0)
FA = (0.05, 0.15, 0.55, 0, 0, 0)
EPI = (1000, 800, 620, 0, 0, 0)
AFFINE = from_matvec(3 * np.eye(3), (-113, -149, -87))
CORNERS = np.array([(x, y, z) for x in (-40, 40) for y in (-60, 30) for z in (-20, 50)], float)


@cache
def shares():
    inside, grey, white = (np.pad(bundled(part).data[::3, ::3, ::3], 5) / 255 for part in ("t1", "gm", "wm"))
    inside = inside > 0
    around = np.digitize(ndimage.distance_transform_edt(~inside), [0.5, 2.1, 4.1])
    return np.array([*(inside * [1 - grey - white, grey, white]), around == 1, around == 2, around == 3])


def drawn(levels):
    return np.tensordot(levels, shares(), 1)


@pytest.mark.parametrize(("levels", "blur_voxels"), [(CT, 0.3), (PET, 0.9), (FA, 0.3)], ids=["CT", "PET", "FA"])
def test_other_modalities_land_on_a_t1(levels, blur_voxels, real_device):
    values = ndimage.gaussian_filter(drawn(levels), blur_voxels)
    values += np.random.default_rng(0).normal(0, 0.08 * levels[1], values.shape)
    header = from_matvec(Rotation.from_rotvec([15, -10, 20], degrees=True).as_matrix(), (40, -20, 30))
    moving = mg.Volume(values, header @ AFFINE)
    result = mg.register.align(moving, mg.Volume(drawn(T1), AFFINE), model="rigid", device=real_device)
    assert np.linalg.norm(result.transform.points(CORNERS) - apply_affine(header, CORNERS), axis=1).max() < 1
    assert not result.warnings


def planted_shifts():
    shifts = ndimage.gaussian_filter(np.random.default_rng(1).normal(size=(3, *shares().shape[1:])), (0, 6, 6, 6))
    return shifts * 0.8 / shifts.std()


@pytest.mark.parametrize("levels", [EPI, FA], ids=["EPI", "FA"])
def test_a_bare_brain_is_warped_onto_another_contrast(levels, real_device):
    fixed = mg.Volume(drawn((*T1[:3], 0, 0, 0)), AFFINE)
    shifts = planted_shifts()
    moving = ndimage.map_coordinates(drawn(levels), np.indices(fixed.shape) + shifts, order=1)
    result = mg.register.align(mg.Volume(moving, AFFINE), fixed, model="deformable", search=False, device=real_device)
    voxels = np.argwhere(moving > 0.5 * levels[1])[::20]
    truth = apply_affine(AFFINE, (voxels + shifts[:, *voxels.T].T)[:, ::-1])
    found = result.transform.inverse.points(apply_affine(AFFINE, voxels[:, ::-1]))
    assert result.summary["across_contrasts"] is True
    assert np.linalg.norm(found - truth, axis=1).mean() < 1.2  # 3.8 mm were planted


def test_a_t1_brain_is_redrawn_with_bright_fluid_though_its_outline_is_alike(device):
    t1 = drawn((*T1[:3], 0, 0, 0))
    epi = drawn(EPI) / 1000
    grid = Raster(t1.shape, AFFINE)
    misaligned = ndimage.map_coordinates(epi, np.indices(epi.shape) + planted_shifts() / 2, order=1)
    with compute.on(device) as backend:
        images = (backend.upload(values, np.float32) for values in (misaligned, np.ones(t1.shape)))
        redrawn = contrast.redrawn(backend, prepare(backend, t1, grid, None, "t1"), Level(grid, 3.0, 1), *images)
        values = backend.download(redrawn.values)
    assert np.corrcoef(values[t1 > 0], epi[t1 > 0])[0, 1] > 0.95
    assert np.abs(values[t1 == 0]).max() < 0.01


def test_leaving_out_the_background_changes_the_warp_little(real_device, monkeypatch):
    brain = drawn((*T1[:3], 0, 0, 0))
    moving = ndimage.map_coordinates(brain, np.indices(brain.shape) + planted_shifts(), order=1)
    images = [mg.Volume(np.pad(values, 4)[::2, ::2, ::2], np.diag([6, 6, 6, 1])) for values in (moving, brain)]
    points = 6.0 * np.argwhere(images[1].data > 0)[:, ::-1]
    found = []
    for largest in 1.0, 0.0:
        monkeypatch.setattr(warp, "_LARGEST_BOX", largest)
        found.append(mg.register.align(*images, model="deformable", search=False, device=real_device).transform)
    assert 0 < np.linalg.norm(found[0].points(points) - found[1].points(points), axis=1).max() < 0.5


def ellipsoid(turn, has_marks, seed):
    """Two shells, which look the same after a half turn but for two small marks."""
    points = (np.moveaxis(np.indices((32, 32, 32))[::-1], 0, -1) * 4.0 - 62) @ turn.as_matrix().T
    radius = np.linalg.norm(points / (38, 55, 28), axis=-1)
    values = -np.tanh(18 * (radius - 1)) + 0.5 * np.tanh(18 * (radius - 0.55))
    for centre, size in (((9, 15, 6), 7), ((-8, 10, -9), 5)) if has_marks else ():
        values -= 0.6 * np.tanh((np.linalg.norm(points - centre, axis=-1) - size) / 2)
    values += np.random.default_rng(seed).normal(0, 0.04, values.shape)
    return mg.Volume(values, from_matvec(4 * np.eye(3), (-62, -62, -62)))


@pytest.mark.parametrize(("degrees", "has_marks"), [((150, -40, 10), True), ((8, 12, 6), False)])
def test_a_symmetric_object_goes_by_its_marks_or_else_by_the_headers(degrees, has_marks, real_device):
    turn = Rotation.from_rotvec(degrees, degrees=True)
    images = ellipsoid(turn, has_marks, 1), ellipsoid(Rotation.identity(), has_marks, 2)
    result = mg.register.align(*images, model="rigid", device=real_device)
    points = 30 * np.eye(3)
    assert np.linalg.norm(result.transform.points(points) - turn.inv().apply(points), axis=1).max() < 1
    assert any("symmetric" in text for text in result.warnings) != has_marks


def brain_share(transform, fixed_brain, moving):
    """The volume of the fixed brain in the moving image, over that of the moving one's own."""
    carried = mg.register.apply(mg.Volume(fixed_brain.astype(np.float32), AFFINE), transform, inverse=True, like=moving)
    return carried.data.sum() / shares()[:3].sum()


@pytest.mark.parametrize("is_head_fixed", [True, False])
def test_a_bare_brain_and_a_whole_head_are_matched_brain_to_brain(is_head_fixed, real_device):
    noise = np.random.default_rng(0).normal(0, 10, shares().shape[1:])
    head = mg.Volume(np.abs(drawn(T1) + noise), AFFINE)
    bare = mg.Volume(drawn((*T1[:3], 0, 0, 0)), AFFINE)
    moving, fixed = (bare, head) if is_head_fixed else (head, bare)
    result = mg.register.align(moving, fixed, model="deformable", device=real_device)
    assert brain_share(result.transform, shares()[:3].sum(axis=0), moving) == pytest.approx(1, abs=0.1)


def test_a_brain_mask_does_not_free_the_templates_outline(data, real_device):
    """This scan's cortex is far brighter than its white matter, whose edge the outline could take instead."""
    scan = mg.load(data("dmri/wholebrain/ortho.nii.gz"))
    unweighted = scan.map_of(scan.data[0], "b0")
    mask = mg.anatomy.brain_mask(unweighted, device=real_device)
    result = mg.register.align(unweighted, "mni", moving_mask=mask, device=real_device)
    carried = mg.register.apply(mg.anatomy.template(), result.transform, inverse=True, like=unweighted)
    assert (carried.data > 0)[mask.data > 0].mean() > 0.93


@pytest.mark.parametrize(
    ("moving", "fixed", "model"),
    [
        ("anatomy/contrasts/demo_epi", "anatomy/contrasts/demo_t1_neck", "rigid"),
        ("files/nifti/someones_epi", "files/nifti/someones_anatomy", "affine"),
    ],
)
def test_an_epi_image_is_not_warped_onto_a_persons_anatomy_that_has_no_bids_name(data, moving, fixed, model):
    result = mg.register.align(data(f"{moving}.nii.gz"), data(f"{fixed}.nii.gz"), device="cpu")
    assert result.summary["model"] == model and result["aligned"].known.space is None
