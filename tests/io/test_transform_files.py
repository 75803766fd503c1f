"""Transform files, against those that ANTs, FSL and FreeSurfer wrote."""

import subprocess
import sys

import nibabel
import numpy as np
import pytest
from nibabel.affines import apply_affine, from_matvec
from scipy import ndimage

import napari_medgpu as mg
from napari_medgpu.core.grid import Grid
from napari_medgpu.core.result import Record

FIXED = mg.Volume(np.zeros((5, 6, 7)), from_matvec([[0, 2, 0], [-3, 0, 0], [0, 0, 2.5]], [-5, 9, -5]))
MOVING = mg.Volume(np.zeros((8, 7, 6)), from_matvec(np.diag([-2, 2, 2]), [6, -7, -8]))
MATRIX = from_matvec([[1.1, 0.1, 0], [-0.2, 0.9, 0.1], [0, 0.05, 1]], [1, -2, 3])
POINTS = apply_affine(FIXED.affine, np.random.default_rng(0).uniform(0, 4, (50, 3)))
LINEAR = mg.Transform.linear(MATRIX, fixed=FIXED.knowing(entities={"space": "T1w"}), moving=MOVING)
DISPLACEMENT = ndimage.gaussian_filter(np.random.default_rng(0).normal(0, 2, (3, 5, 6, 7)), (0, 1, 1, 1))
WARP = mg.Transform.deformable(MATRIX, DISPLACEMENT, FIXED.affine, fixed=LINEAR.fixed, moving=MOVING)


@pytest.fixture
def folder(data):
    return data("anatomy/transforms")


def assert_same_points(a, b, points=POINTS, mm=0.01):
    assert np.linalg.norm(a.points(points) - b.points(points), axis=-1).max() < mm


@pytest.mark.parametrize("suffix", [".h5", ".mat", ".tfm", ".txt", ".lta", ".fsl", "Warp.nii.gz"])
def test_a_matrix_comes_back(tmp_path, suffix):
    mg.save(LINEAR, tmp_path / f"t{suffix}")
    images = {"moving": MOVING, "fixed": FIXED} if suffix == ".fsl" else {}
    assert_same_points(mg.load(tmp_path / f"t{suffix}", **images), LINEAR, mm=1e-4)


@pytest.mark.parametrize("name", ["t.h5", "warp.nii"])
def test_a_warp_comes_back(tmp_path, name):
    mg.save(WARP, tmp_path / name)
    assert_same_points(mg.load(tmp_path / name), WARP, mm=1e-4)


def test_a_saved_inverse_is_exact_at_the_voxels_that_it_leads_to_and_near_between_them(tmp_path):
    mg.save(WARP.inverse, tmp_path / "t.h5")
    saved = mg.load(tmp_path / "t.h5")
    assert_same_points(saved, WARP.inverse, apply_affine(MOVING.affine, np.argwhere(MOVING.data == 0)[:, ::-1]), 1e-3)
    assert_same_points(saved, WARP.inverse, WARP.points(POINTS), 0.15)


def test_an_inverse_without_grids_and_one_within_a_product_are_saved_too(tmp_path):
    bare = mg.Transform.deformable(MATRIX, DISPLACEMENT, FIXED.affine)
    for transform, points in (bare.inverse, bare.points(POINTS)), (bare.inverse @ bare, POINTS):
        mg.save(transform, tmp_path / "t.h5")
        assert_same_points(mg.load(tmp_path / "t.h5"), transform, points, 0.15)


def test_a_result_keeps_its_transform_and_both_spaces(tmp_path):
    mg.save(Record("register.align").result(MOVING, [], device="cpu", outputs={"transform": WARP}), tmp_path / "found")
    for transform in (mg.load(tmp_path / "found").transform, mg.load(tmp_path / "found/transform.h5")):
        assert_same_points(transform, WARP, mm=1e-6)
        assert transform.fixed.space == "T1w"
        assert transform.moving.has_voxels_of(WARP.moving)
    assert mg.register.apply(MOVING, tmp_path / "found", device="cpu").shape == FIXED.shape


@pytest.mark.parametrize("suffix", [".h5", ".mat", ".tfm", ".lta", ".fsl", "Warp.nii"])
@pytest.mark.parametrize("share", [0, 0.6])
def test_a_truncated_file_is_refused_by_name(tmp_path, suffix, share):
    path = tmp_path / f"t{suffix}"
    mg.save(LINEAR, path)
    path.write_bytes(path.read_bytes()[: int(share * path.stat().st_size)])
    with pytest.raises(mg.MedGPUError, match=path.name):
        mg.load(path, moving=MOVING, fixed=FIXED)


def test_what_a_format_cannot_hold_is_refused(tmp_path):
    with pytest.raises(mg.MedGPUError, match="deformable"):
        mg.save(WARP, tmp_path / "t.mat")
    with pytest.raises(mg.MedGPUError, match="grids"):
        mg.save(mg.Transform.linear(MATRIX), tmp_path / "t.lta")
    mg.save(LINEAR, tmp_path / "t.fsl")
    with pytest.raises(mg.MedGPUError, match="moving="):
        mg.load(tmp_path / "t.fsl")


@pytest.mark.parametrize(
    "names", [["Composite.h5"], ["0GenericAffine.mat", "1Warp.nii.gz"], ["1Warp.nii.gz", "0GenericAffine.mat"]]
)
def test_ants_files_give_the_image_that_ants_made(folder, names):
    output = mg.register.apply(folder / "ants/moving.nii.gz", [folder / "ants" / name for name in names], device="cpu")
    expected = mg.load(folder / "ants/warped.nii.gz").data
    assert np.abs(output.data - expected).max() < 1e-3 * expected.max()


def test_flirts_matrix_in_world_coordinates(folder):
    images = {"moving": folder / "flirt/highres.nii.gz", "fixed": folder / "flirt/example_func.nii.gz"}
    expected = [[1, 0.008, -0.023, -0.469], [-0.010, 0.996, -0.084, -2.034], [0.022, 0.084, 0.996, 13.198]]
    found = mg.load(folder / "flirt/highres2example_func.mat", **images)
    np.testing.assert_allclose(found.matrix[:3], expected, atol=6e-4)


def test_fnirts_coefficients_give_its_displacements(folder):
    images = {"moving": folder / "fnirt/src.nii.gz", "fixed": folder / "fnirt/ref.nii.gz"}
    field = mg.load(folder / "fnirt/displacementfield.nii.gz", **images)
    assert_same_points(mg.load(folder / "fnirt/coefficientfield.nii.gz", **images), field, field.fixed.lattice(9))
    source = nibabel.load(images["moving"])
    scaled = np.array([3, 4, 5]) * 2 + nibabel.load(folder / "fnirt/displacementfield.nii.gz").dataobj[3, 4, 5]
    expected = apply_affine(source.affine, scaled / source.header.get_zooms())
    np.testing.assert_allclose(field.points(apply_affine(field.fixed.affine, [3, 4, 5])), expected, atol=1e-3)


@pytest.mark.parametrize("name", ["from-fsnative_to-bold", "from-scanner_to-bold", "from-scanner_to-fsnative"])
def test_lta_flirt_and_itk_files_of_one_registration_agree(folder, name):
    stem = folder / "nitransforms" / f"{name}_mode-image"
    lta = mg.load(f"{stem}.lta")
    points = lta.fixed.lattice(3)
    assert_same_points(mg.load(f"{stem}.tfm"), lta, points)
    images = {end: Grid.blank(getattr(lta, end), end) for end in ("moving", "fixed")}
    assert_same_points(mg.load(f"{stem}.fsl", **images), lta, points)


def test_a_list_has_a_transform_for_each_frame(folder):
    path = folder / "nitransforms/hmc-itk.tfm"
    run = FIXED.with_data(np.random.default_rng(0).random((8, *FIXED.shape)))
    alone = mg.register.apply(FIXED.with_data(run.data[5]), mg.load(path, series=5), like=FIXED, device="cpu")
    np.testing.assert_array_equal(mg.register.apply(run, path, like=FIXED, device="cpu").data[5], alone.data)
    with pytest.raises(mg.MedGPUError, match="holds 8 transforms"):
        mg.load(path)


@pytest.mark.skipif(sys.platform == "win32", reason="needs a limit on the size of files")
def test_a_transform_that_does_not_fit_on_the_disk_is_refused_and_leaves_nothing(tmp_path):
    script = """
import resource, sys, numpy as np, napari_medgpu as mg, h5py
transform = mg.Transform.linear(np.eye(4))
sys.dont_write_bytecode = True
resource.setrlimit(resource.RLIMIT_FSIZE, (1024, 1024))
try:
    mg.save(transform, "out.h5")
except mg.MedGPUError as error:
    print(error)
"""
    assert "Cannot write out.h5" in subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, text=True)
    assert not list(tmp_path.iterdir())
