"""The check of a gradient table against the anatomy."""

import itertools
from dataclasses import replace

import numpy as np
import pytest
from dmri.microstructure_truth import magnitudes, protocol
from dmri.truth import degrees_between
from scipy import ndimage
from scipy.spatial.transform import Rotation

import napari_medgpu as mg
from napari_medgpu.core.gradients import fsl_to_scanner, with_directions
from napari_medgpu.dmri.scan.orientation import check_orientation

TABLE = protocol([1000], 12, 1)
CHANGES = [
    np.diag(signs) @ np.eye(3)[list(order)]
    for order in itertools.permutations(range(3))
    for signs in ((1, 1, 1), (-1, 1, 1), (1, -1, 1), (1, 1, -1))
][1:]
BRAINS = (
    *("dmri/wholebrain/ortho", "dmri/wholebrain/2axis", "tracts/ap_pa/ap", "tracts/ap_pa/pa"),
    *("tracts/fsl/data", "tracts/fsl/raw", "tracts/motion/dwi"),
)
OTHERS = (
    *("dmri/b1k_b2k/dwi.nii.gz", "dmri/b6k/dwi.nii.gz", "files/dwi/small_101D.nii.gz", "files/dwi/small_64D.nii"),
    *("tracts/files/mrtrix_dwi.mif", "tracts/multishell/dwi.nii.gz", "tracts/multishell_crop/dwi.nii.gz"),
    "tracts/phantoms/sift/dwi.mif",
)


def scan_of(axes, anisotropy, affine):
    """`axes` are (k, j, i, 3), with their parts along i, j and k."""
    in_table = axes * [-np.sign(np.linalg.det(affine)), 1, 1]
    diffusivities = 7e-4 + anisotropy[..., None] * 1.4e-3 * ((in_table @ TABLE.bvecs.T) ** 2 - 1 / 3)
    values = magnitudes(np.exp(-TABLE.bvals * diffusivities), 0.02)
    return mg.Volume(np.moveaxis(values, 3, 0).astype(np.float32, order="C"), affine, gradients=TABLE, name="dwi")


def bundles(affine=np.diag([-2.0, 2, 2, 1]), size=32):  # noqa: B008
    """Straight, thin bundles in all directions."""
    rng = np.random.default_rng(0)
    places = np.moveaxis(np.indices((size,) * 3)[::-1], 0, -1)
    axes = np.zeros(places.shape)
    for axis in Rotation.random(45, random_state=0).apply([0, 0, 1]):
        axes[np.linalg.norm(np.cross(places - rng.uniform(0, size, 3), axis), axis=-1) < 1.2] = axis
    return scan_of(axes, axes.any(axis=-1) * 1.0, affine)


def changed(table, matrix):
    return with_directions(table, table.bvecs @ matrix.T)


@pytest.mark.parametrize("sign", [-1, 1])
def test_every_flip_and_exchange_is_undone_for_either_handedness(sign):
    scan = bundles(np.diag([2.0 * sign, 2, 2, 1]))
    assert check_orientation(scan, TABLE).finding == "agree with the anatomy"
    for matrix in CHANGES:
        corrected = check_orientation(scan, changed(TABLE, matrix), "correct").gradients
        assert degrees_between(corrected.bvecs, TABLE.bvecs).max() < 1e-6


def test_a_fit_refuses_with_the_remedy_and_can_apply_or_overrule_it():
    scan = bundles()
    wrong = mg.dmri.Gradients(TABLE.bvals, TABLE.bvecs[:, [1, 0, 2]] * [1, 1, -1])
    mask = np.zeros(scan.grid_shape, bool)
    mask[16] = True
    options = {"gradients": wrong, "mask": mask, "device": "cpu"}
    with pytest.raises(mg.MedGPUError, match=r"\(x, y, z\) by \(y, x, -z\).*--gradient-check correct"):
        mg.dmri.fit(scan, "tensor", **options)
    right = mg.dmri.fit(scan, "tensor", mask=mask, device="cpu")
    corrected = mg.dmri.fit(scan, "tensor", gradient_check="correct", **options)
    np.testing.assert_allclose(corrected["direction"].data, right["direction"].data, atol=1e-4)
    assert "(y, x, -z)" in corrected.settings["gradient_change"]
    assert "were corrected" in corrected.warnings[0]
    skipped = mg.dmri.fit(scan, "tensor", gradient_check="skip", **options)
    np.testing.assert_array_equal(skipped.gradients.bvecs, wrong.bvecs)


def test_an_oblique_scan_tells_the_scanners_axes_from_fsls():
    affine = np.diag([-2.0, 2, 2, 1])
    affine[:3, :3] = Rotation.from_euler("xz", [30, 35], degrees=True).as_matrix() @ affine[:3, :3]
    scan = bundles(affine)
    in_scanner = TABLE.bvecs @ fsl_to_scanner(affine).T
    with pytest.raises(mg.MedGPUError, match="in the scanner's RAS axes"):
        check_orientation(scan, mg.dmri.Gradients(TABLE.bvals, in_scanner))
    with pytest.raises(mg.MedGPUError, match=r"by \(x, -y, z\)"):
        check_orientation(scan, mg.dmri.Gradients(TABLE.bvals, in_scanner * [1, -1, 1], frame="scanner"))


def test_an_array_without_a_place_is_not_checked_and_bad_voxels_do_no_harm():
    scan = bundles()
    wrong = changed(TABLE, CHANGES[0])
    assert "no orientation" in check_orientation(mg.Volume(scan.data), wrong).finding
    scan.data[3, ::3, ::4, ::5] = np.nan
    scan.data[0, 1::3, ::4, ::5] = np.inf
    assert check_orientation(scan, wrong, "correct").finding == "corrected"
    assert "too little" in check_orientation(scan.with_data(np.zeros(scan.shape)), wrong).finding


def test_simulations_whose_axes_follow_no_fibres_are_never_refused_and_seldom_doubted():
    random = np.random.default_rng(0)
    doubted = 0
    for widths in random.choice([0, 1, 4, 30], (40, 3)):
        fields = ndimage.gaussian_filter(random.normal(size=(18, 18, 18, 4)), (*widths, 0), mode="wrap")
        axes = fields[..., :3] / np.linalg.norm(fields[..., :3], axis=-1, keepdims=True)
        shares = 1 / (1 + np.exp(fields[..., 3] / (fields[..., 3].std() + 1e-9)))
        doubted += bool(check_orientation(scan_of(axes, shares, np.diag([2.0, 2, 2, 1])), TABLE).warning)
    assert doubted <= 2


@pytest.mark.parametrize("name", BRAINS)
def test_real_brains_pass_with_their_own_tables_whole_or_cropped_and_with_no_other(data, name):
    scan = mg.load(data(f"{name}.nii.gz"))
    table = scan.gradients
    assert check_orientation(scan, table).finding == "agree with the anatomy"
    for matrix in CHANGES[::3]:
        corrected = check_orientation(scan, changed(table, matrix), "correct").gradients
        assert degrees_between(corrected.bvecs, table.bvecs).max() < 1e-6
    rng = np.random.default_rng(0)
    for _ in range(10):
        widths = rng.integers(3, scan.grid_shape)
        firsts = rng.integers(0, scan.grid_shape - widths + 1)
        crop = scan.data[(slice(None), *map(slice, firsts, firsts + widths))]
        assert not check_orientation(replace(scan, data=crop), table).warning


def test_real_crops_slices_and_phantoms_pass(data):
    scans = [mg.load(data(name)) for name in OTHERS]
    for b in (650, 1500, 2000):
        table = mg.dmri.read_gradients(data(f"tracts/fibercup/dwi_b{b}.b"))
        scans.append(replace(mg.load(data(f"tracts/fibercup/dwi_b{b}.nii.gz")), gradients=table))
    assert not [scan.name for scan in scans if check_orientation(scan, scan.gradients).warning]
