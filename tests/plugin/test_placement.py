"""Where voxels are shown, against nibabel and the headers' own arithmetic."""

import itertools

import nibabel
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from napari.layers import Layer
from scipy.spatial.transform import Rotation

import napari_medgpu as mg
from napari_medgpu.plugin.layers.layer_data import layer_data

ORDERS = [
    np.eye(3)[:, axes] * signs
    for axes in itertools.permutations(range(3))
    for signs in itertools.product((1, -1), repeat=3)
]


def ras(layer, index):
    return -np.array(layer.data_to_world(index))[:-4:-1]


@pytest.mark.parametrize("order", ORDERS, ids=lambda order: "".join(nibabel.aff2axcodes(np.pad(order, (0, 1)))))
@settings(max_examples=3)
@given(
    size=st.tuples(*[st.integers(1, 5)] * 3),
    frames=st.sampled_from([(), (3,)]),
    spacing=st.tuples(*[st.floats(0.3, 6)] * 3),
    angles=st.tuples(*[st.floats(-20, 20)] * 3),
    origin=st.tuples(*[st.floats(-150, 150)] * 3),
)
def test_every_storage_order_is_shown_alike_and_comes_back(order, size, frames, spacing, angles, origin):
    values = np.arange(np.prod(size + frames), dtype=np.float32).reshape(size + frames)
    tilt = Rotation.from_euler("xyz", angles, degrees=True).as_matrix()
    affine = nibabel.affines.from_matvec(tilt @ order * spacing, origin)
    volume = mg.Volume(values.T, affine, tr=0.72 if frames else None)

    layer = Layer.create(*layer_data(volume))
    canonical = nibabel.as_closest_canonical(nibabel.Nifti1Image(values, affine))
    np.testing.assert_array_equal(layer.data, canonical.get_fdata()[::-1, ::-1, ::-1].T)
    assert np.shares_memory(layer.data, values)
    np.testing.assert_allclose(layer.scale[:-4:-1], nibabel.affines.voxel_sizes(canonical.affine))
    centre = nibabel.affines.apply_affine(affine, (np.array(size) - 1) / 2)
    np.testing.assert_allclose(ras(layer, (np.array(layer.data.shape) - 1) / 2), centre, atol=1e-9)

    back = mg.from_layer(layer)
    np.testing.assert_array_equal(back.data, values.T)
    np.testing.assert_array_equal(back.affine, affine)
    assert back.tr == volume.tr


@pytest.mark.parametrize("order", ORDERS[::5])
def test_without_a_tilt_each_voxel_is_at_its_scanner_position(order):
    values = np.arange(24.0).reshape(2, 3, 4)
    affine = nibabel.affines.from_matvec(order * (2, 3, 5), (7, -40, 13))
    layer = Layer.create(*layer_data(mg.Volume(values.T, affine)))
    for index in np.ndindex(layer.data.shape):
        voxel = np.argwhere(values == layer.data[index])[0]
        np.testing.assert_allclose(ras(layer, index), nibabel.affines.apply_affine(affine, voxel), atol=1e-9)


def test_one_head_stored_both_ways_looks_the_same_with_its_right_on_the_left(data, open_scan):
    stored_lr, stored_rl = (open_scan(data(f"files/nifti/{name}.nii.gz")) for name in ("mniLR", "mniRL"))
    np.testing.assert_array_equal(stored_lr.data, stored_rl.data)
    np.testing.assert_allclose(stored_lr.extent.world, stored_rl.extent.world)
    stored_ras = nibabel.load(data("files/nifti/mniRL.nii.gz")).get_fdata()
    right, left = stored_ras[-20, ::-1, ::-1].T, stored_ras[19, ::-1, ::-1].T
    assert (right != left).any()
    np.testing.assert_array_equal(stored_lr.data[:, :, 19], right)


@pytest.mark.parametrize(
    "name", ["nifti/epi_coronal_oblique.nii.gz", "analyze/avg152T1.hdr.gz", "nifti/anatomical.nii", "derived/pair.img"]
)
def test_real_files_open_axially_as_nibabel_would_reorient_them(name, data, open_scan):
    path = data(f"files/{name}")
    layer, canonical = open_scan(path), nibabel.as_closest_canonical(nibabel.load(path))
    np.testing.assert_allclose(layer.data, np.squeeze(canonical.get_fdata())[::-1, ::-1, ::-1].T, rtol=1e-6)
    assert [str(unit) for unit in layer.units[-3:]] == ["millimeter"] * 3


def test_a_file_with_two_axes_is_a_slice_in_space(write_scan, open_scan, oblique):
    values = np.arange(20, dtype=np.int16).reshape(4, 5)
    layer = open_scan(write_scan(values, oblique))
    assert layer.data.shape == (5, 1, 4)
    np.testing.assert_array_equal(mg.from_layer(layer).data, values.T)


@given(seed=st.integers(0, 9999), slices=st.integers(2, 200), frames=st.integers(2, 200))
def test_the_sliders_reach_the_last_slice_and_frame(viewer, seed, slices, frames):
    rng, affine = np.random.default_rng(seed), np.eye(4)
    affine[:3, :3] = Rotation.from_rotvec(rng.uniform(-0.2, 0.2, 3)).as_matrix() * rng.uniform(0.3, 4, 3)
    affine[:3, 3] = rng.uniform(-200, 200, 3)
    viewer.layers.clear()
    mg.show(mg.Volume(np.zeros((frames, slices, 7, 9), np.uint8), affine, tr=round(rng.uniform(0.3, 3), 2)), viewer)
    assert viewer.dims.nsteps == (frames, slices, 7, 9)
