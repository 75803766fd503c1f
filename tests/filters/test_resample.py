"""`filters.resample`, against SciPy, nilearn and functions whose values are known everywhere."""

import dask.array
import nibabel
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage
from scipy.spatial.transform import Rotation

import napari_medgpu as mg
from napari_medgpu.core.gradients import Gradients, fsl_to_scanner
from napari_medgpu.filters import regrid, resample
from napari_medgpu.io.images import as_labels, holds_labels

ORDERS = {"nearest": 0, "linear": 1, "cubic": 3}


def placed(data, spacing=(2, 2, 2), degrees=(0, 0, 0), **options):
    """Centred near the origin."""
    affine = np.eye(4)
    affine[:3, :3] = Rotation.from_euler("xyz", degrees, degrees=True).as_matrix() * spacing
    affine[:3, 3] = (0.13, 0.21, -0.17) - affine[:3, :3] @ (np.array(data.shape[:-4:-1]) - 1) / 2
    return mg.Volume(data, affine, **options)


def places_in(source, target):
    """For each voxel of the target, its (z, y, x) in the source."""
    ijk = np.moveaxis(np.indices(target.grid_shape)[::-1], 0, -1)
    return nibabel.affines.apply_affine(np.linalg.inv(source.affine) @ target.affine, ijk)[..., ::-1]


def noise(*shape):
    return np.random.default_rng(0).normal(size=shape).astype(np.float32)


FINE = placed(np.zeros((11, 12, 13)), (1.3, -1.5, 1.7), (17, -8, 30))


@pytest.mark.parametrize("interpolation", ORDERS)
def test_it_equals_scipy(device, interpolation):
    scan = placed(noise(2, 6, 7, 8), tr=2.0, slice_times=range(6))
    found = resample(scan, FINE, interpolation=interpolation, outside=-9, device=device)
    places, last = places_in(scan, FINE), np.array(scan.grid_shape) - 1
    inside = ((places >= -0.5) & (places <= last + 0.5)).all(axis=-1)
    assert 0.2 < inside.mean() < 0.8
    for frame, values in zip(found.data, scan.data, strict=True):
        at = np.moveaxis(np.clip(places, 0, last) + 12, -1, 0)
        expected = ndimage.map_coordinates(np.pad(values, 12, "symmetric"), at, order=ORDERS[interpolation])
        np.testing.assert_allclose(frame, np.where(inside, expected, -9), atol=2e-5)
    assert np.array_equal(found.affine, FINE.affine)
    assert (found.tr, found.slice_times, found.data.dtype) == (2, None, np.float32)


def test_a_tilted_scan_equals_nilearn_on_the_anatomy(real_device, data):
    from nilearn.image import resample_to_img

    epi, anatomy = (nibabel.load(data(f"files/nifti/someones_{name}.nii.gz")) for name in ("epi", "anatomy"))
    found = resample(epi, anatomy, device=real_device)
    expected = resample_to_img(nibabel.Nifti1Image(epi.get_fdata(), epi.affine), anatomy, "linear").get_fdata()
    inside = expected != 0  # nilearn stops at the outermost centres
    np.testing.assert_allclose(found.get_fdata()[inside], expected[inside], atol=2e-3)
    np.testing.assert_allclose(found.affine, anatomy.affine)


@given(degrees=st.tuples(*[st.floats(-180, 180)] * 3), spacing=st.tuples(*[st.sampled_from([-1.1, 0.7, 1.9])] * 3))
def test_a_ramp_in_the_scanner_stays_where_it_is(degrees, spacing):
    def ramp(volume):
        return places_in(mg.Volume(np.zeros((1, 1, 1)), np.eye(4)), volume) @ (1.0, -2.0, 3.0)

    scan, target = placed(np.zeros((15, 16, 17)), degrees=degrees), placed(np.zeros((4, 5, 6)), spacing)
    found = resample(scan.with_data(ramp(scan)), target, device="cpu")
    np.testing.assert_allclose(found.data, ramp(target), atol=1e-4)


@pytest.mark.parametrize(("dtype", "step"), [("u1", 50), (">i2", -7), ("u4", 614454277), ("i8", 2**60 + 1)])
def test_labels_keep_their_type_and_values(device, dtype, step):
    small = np.random.default_rng(0).integers(0, 4, (6, 7, 8))
    found = resample(as_labels(placed((small * step).astype(dtype))), FINE, device=device)
    expected = ndimage.map_coordinates(
        small, np.moveaxis(places_in(placed(small), FINE), -1, 0), order=0, mode="grid-constant"
    )
    assert found.data.dtype == np.dtype(dtype).newbyteorder("=") and holds_labels(found)
    np.testing.assert_array_equal(found.data, expected * step)


def test_a_mask_stays_a_mask_unless_it_is_asked_not_to():
    mask = placed(np.uint8(noise(6, 7, 8) > 0), name="brain_mask")
    assert set(np.unique(resample(mask, FINE, device="cpu").data)) == {0, 1}
    assert not holds_labels(resample(as_labels(mask), FINE, interpolation="linear", device="cpu"))
    assert resample(placed(noise(6, 7, 8) > 0), FINE, device="cpu").data.dtype == bool


@pytest.mark.parametrize("interpolation", ["linear", "cubic"])
@pytest.mark.parametrize("size", [1.0, 4.0])
def test_a_gap_keeps_its_extent_and_darkens_nothing(device, interpolation, size):
    values = np.full((6, 6, 18), 100, np.float32)
    values[..., 6:], values[:2, :2, :2] = np.nan, np.inf
    found = resample(placed(values), size, interpolation=interpolation, device=device).data
    expected = values[::2, ::2, ::2] if size == 4 else np.kron(values, np.ones((2, 2, 2)))
    np.testing.assert_allclose(found, expected, atol=0.01)


def test_detail_that_larger_voxels_cannot_hold_does_not_alias(device):
    stripes = np.broadcast_to(np.arange(60) % 2, (3, 3, 60)).astype(np.float32)
    assert np.ptp(resample(stripes, 3, antialias=False, device=device)) == 1
    np.testing.assert_allclose(resample(stripes, 3, device=device)[..., 1:-1], 0.5, atol=0.01)


def test_a_voxel_size_keeps_the_centre_and_covers_the_field_of_view():
    scan = placed(noise(5, 6, 7), (3, -2, 4), (10, 20, 30))
    found = resample(scan, 1.5, device="cpu")
    assert found.shape == (14, 8, 14) and np.allclose(found.spacing_mm, 1.5)
    np.testing.assert_allclose(found.affine @ (6.5, 3.5, 6.5, 1), scan.affine @ (3, 2.5, 2, 1))


@pytest.mark.parametrize("interpolation", ORDERS)
@pytest.mark.parametrize("size", [1.7, 3.1])
def test_little_memory_gives_the_same_result(real_device, monkeypatch, interpolation, size):
    values = noise(2, 30, 40, 150)
    values[0, 10:20, 15:22, 40:90] = np.nan
    scan, target = placed(values), placed(np.zeros((30, 40, 130)), (size,) * 3, (5, 3, -4))
    whole = resample(scan, target, interpolation=interpolation, device=real_device).data
    monkeypatch.setenv("MEDGPU_MEMORY_LIMIT", "4MB")
    monkeypatch.setenv("MEDGPU_THREADS", "1")
    totals = []
    options = {"interpolation": interpolation, "device": real_device, "progress": lambda _, n: totals.append(n)}
    parts = resample(scan, target, **options).data
    assert totals[0] > 2
    assert (~np.isclose(parts, whole, atol=3e-4, equal_nan=True)).mean() < 1e-4  # a tie may fall the other way


@pytest.mark.parametrize("from_dask", [False, True])
def test_a_lazy_image_computes_only_the_frame_that_is_read(real_device, monkeypatch, from_dask):
    scan = placed(noise(20, 6, 7, 8))
    expected, frames, run = resample(scan, FINE, device=real_device).data, [], regrid.Regrid.run
    monkeypatch.setattr(regrid.Regrid, "run", lambda *given: frames.append(len(given[2])) or run(*given))
    source = scan.with_data(dask.array.from_array(scan.data, 5)) if from_dask else scan
    lazy = resample(source, FINE, lazy=not from_dask, device=real_device).data
    assert not frames
    np.testing.assert_array_equal(lazy[7], expected[7])
    assert frames == [1]
    np.testing.assert_array_equal(lazy, expected)


def test_gradients_keep_their_direction_in_the_scanner():
    gradients = Gradients([0, 1000, 2000], [[0, 0, 0], [0.6, 0.8, 0], [0, 0.3, 0.4]])
    scan = placed(noise(3, 6, 7, 8), degrees=(0, 25, 0), gradients=gradients)
    turned = resample(scan, FINE, device="cpu").gradients
    expected = gradients.bvecs @ fsl_to_scanner(scan.affine).T
    np.testing.assert_allclose(turned.bvecs @ fsl_to_scanner(FINE.affine).T, expected, atol=1e-12)
    np.testing.assert_allclose(turned.lengths, [0, 1, 0.5])


def test_a_nibabel_image_is_saved_on_the_new_grid_with_its_tr(tmp_path):
    image = nibabel.Nifti1Image(noise(8, 7, 6, 3), placed(noise(6, 7, 8)).affine)
    image.header.set_zooms((2, 2, 2, 2.5))
    resample(image, FINE, device="cpu").to_filename(tmp_path / "new.nii")
    saved = nibabel.load(tmp_path / "new.nii")
    np.testing.assert_allclose(saved.affine, FINE.affine, atol=1e-5)
    np.testing.assert_allclose(saved.header.get_zooms(), (1.3, 1.5, 1.7, 2.5), atol=1e-5)


def test_a_cupy_array_stays_on_the_gpu(gpu):
    import cupy

    scan = placed(noise(2, 6, 7, 8))
    found = resample(scan.with_data(cupy.asarray(scan.data)), FINE, device=gpu).data
    np.testing.assert_allclose(found.get(), resample(scan, FINE, device="cpu").data, atol=1e-5)


@pytest.mark.parametrize(
    ("image", "target", "options", "message"),
    [
        (noise(4, 4, 4), FINE, {}, "has no affine"),
        (FINE, noise(4, 4, 4), {}, "target has no affine"),
        (mg.Volume(noise(4, 4, 4), nibabel.affines.from_matvec(np.eye(3), (99, 0, 0))), FINE, {}, "wholly outside"),
        (FINE, -1, {}, "above 0"),
        (FINE, 1e-4, {}, "Choose larger"),
        (placed(np.broadcast_to(0.0, (10**6, 4, 4, 4))), 0.02, {}, "lazy=True"),
        (FINE, 1, {"interpolation": "sinc"}, "interpolation must be"),
        (FINE, 1, {"outside": "edge"}, "outside must be"),
        (as_labels(placed(np.ones((4, 4, 4), "u1"))), 1, {"outside": np.nan}, "holds uint8"),
        (FINE, 1, {"lazy": True, "device": "tpu"}, "device must be"),
    ],
)
def test_bad_input_is_refused(image, target, options, message):
    with pytest.raises(mg.MedGPUError, match=message):
        resample(image, target, **{"device": "cpu"} | options)


@pytest.mark.parametrize(
    ("name", "fill"),
    [("p_fwe", 1), ("sub-1_pFwe", 1), ("vox_tstat_fwep", 1), ("tfce_corrp", 0), ("P01_FA", 0), ("FA_1p5mm", 0)],
)
def test_a_p_map_on_a_larger_grid_gains_nothing_significant(device, name, fill):
    p = placed(np.random.default_rng(0).uniform(0.06, 0.94, (4, 5, 6)).astype(np.float32), name=name)
    wider = resample(p, placed(np.zeros((9, 9, 9)), (3, 3, 3)), device=device)
    twice = resample(wider, placed(np.zeros((9, 9, 9)), (4, 4, 4)), device=device)
    assert wider.data[0, 0, 0] == twice.data[0, 0, 0] == fill
    assert not fill or set(twice.data.ravel()) <= {1, *p.data.ravel()}


def test_smoothing_keeps_what_surrounds_a_p_map(real_device):
    inside = np.zeros((6, 6, 6), bool)
    inside[2:4] = True
    p = placed(np.where(inside, 0.5, 1.0)).knowing(covered=inside)
    np.testing.assert_allclose(mg.filters.smooth(p, 4, device=real_device).data, p.data, rtol=1e-5)


def test_only_voxels_that_are_made_of_data_are_covered(real_device):
    inside = np.zeros((12, 12, 12), bool)
    inside[2:10, 2:10, 2:10] = True
    source = placed(5.0 * inside).knowing(covered=inside)
    moved = resample(source, placed(np.zeros((20, 20, 20)), degrees=(10, 0, 20)), device=real_device)
    assert moved.covered.sum() > 300
    np.testing.assert_allclose(moved.data[moved.covered], 5, rtol=0.005)
    smoothed = mg.filters.smooth(source, 6, device=real_device)
    np.testing.assert_allclose(smoothed.data[smoothed.covered], 5, rtol=1e-5)
