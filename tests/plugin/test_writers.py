"""Saved layers, read back by nibabel."""

import nibabel
import numpy as np
import pytest

import napari_medgpu as mg
from napari_medgpu.plugin.contributions.writers import write_image

VALUES = np.random.default_rng(0).integers(0, 999, (4, 5, 6, 3), np.int16)


def test_a_scan_is_saved_as_it_came(tmp_path, write_scan, open_scan, oblique):
    source = write_scan(VALUES, oblique, tr=0.72)
    (tmp_path / "scan.bval").write_text("0 1000 2000")
    (tmp_path / "scan.bvec").write_text("0 1 0\n0 0 0.6\n0 0 0.8")
    assert open_scan(source).save(str(tmp_path / "copy.nii")) == [str(tmp_path / "copy.nii")]
    saved = nibabel.load(tmp_path / "copy.nii")
    np.testing.assert_array_equal(saved.dataobj, VALUES, strict=True)
    np.testing.assert_array_equal(saved.affine, nibabel.load(source).affine)
    assert saved.header.get_zooms()[3] == pytest.approx(0.72)
    np.testing.assert_allclose(np.loadtxt(tmp_path / "copy.bvec"), np.loadtxt(tmp_path / "scan.bvec"))


@pytest.mark.parametrize("scan_is_closed", [False, True])
@pytest.mark.parametrize("values", [VALUES, VALUES[..., 0]], ids=["4D", "3D"])
def test_a_drawn_mask_is_saved_on_the_grid_of_its_scan(
    values, scan_is_closed, viewer, tmp_path, write_scan, open_scan, oblique
):
    source = write_scan(values, oblique, tr=2 if values.ndim == 4 else None)
    scan = open_scan(source)
    viewer._new_labels()  # napari's button
    mask = viewer.layers[-1]
    mask.data_setitem(np.nonzero(scan.data > 700), 5)
    mask.name = "lesion"
    if scan_is_closed:
        viewer.layers.remove(scan)
    mask.save(str(tmp_path / "lesion.nii.gz"))
    saved = nibabel.load(tmp_path / "lesion.nii.gz")
    np.testing.assert_array_equal(saved.dataobj, 5 * (values > 700))
    np.testing.assert_array_equal(saved.affine, nibabel.load(source).affine)
    assert saved.header.get_zooms() == nibabel.load(source).header.get_zooms()
    assert saved.header.get_intent()[0] == "label"


def test_a_mask_over_scans_of_two_tilts_gets_the_grid_of_the_one_that_it_lies_on(viewer, tmp_path):
    cos, sin = np.cos(0.3), np.sin(0.3)
    tilted = np.array([[cos, -sin, 0], [sin, cos, 0], [0, 0, 1]])
    affines = {
        name: nibabel.affines.from_matvec(axes, -axes @ (2, 2, 2)) for name, axes in [("a", tilted), ("b", np.eye(3))]
    }
    for name, affine in affines.items():
        mg.show(mg.Volume(np.ones((5, 5, 5)), affine, name=name), viewer)
    for name, affine in affines.items():
        viewer.layers.selection.active = viewer.layers[name]
        viewer._new_labels()
        mask = viewer.layers[-1]
        np.testing.assert_array_equal(mg.from_layer(mask).affine, affine)
    mask.name = "lesion"
    mask.save(str(tmp_path / "lesion.nii"))
    np.testing.assert_allclose(nibabel.load(tmp_path / "lesion.nii").affine, affines["b"], atol=1e-6)


def test_many_layers_get_safe_and_distinct_file_names(viewer, tmp_path):
    names = ["../up", "T1.nii.gz", "t1", "t1?", "con", "..", "é" * 300]
    for number, name in enumerate(names):
        viewer.add_labels(np.full((2, 3, 4), number), name=name)
    viewer.add_image(np.full((2, 3, 4), len(names)), name="fa (dwi, tensor)", rgb=False)
    written = viewer.layers.save(str(tmp_path / "all"), plugin="napari-medgpu")
    stems = ["up", "T1", "t1_3", "t1_4", "con_5", "layer", "é" * 90, "fa_dwi_tensor"]
    assert written == [str(tmp_path / "all" / f"{stem}.nii.gz") for stem in stems]
    assert [nibabel.load(path).get_fdata().max() for path in written] == list(range(len(stems)))


@pytest.mark.parametrize("fault", ["5D layer", "folder in the way"])
def test_if_one_layer_cannot_be_saved_none_is(fault, viewer, tmp_path):
    (tmp_path / "first.nii.gz").write_text("earlier work")
    viewer.add_image(np.ones((5, 5, 5)), name="first")
    viewer.add_image(np.ones((5,) * (5 if fault == "5D layer" else 3)), name="second")
    if fault == "folder in the way":
        (tmp_path / "second.nii.gz").mkdir()
    with pytest.raises(mg.MedGPUError, match="second"):
        viewer.layers.save(str(tmp_path), plugin="napari-medgpu")
    assert [path.read_text() for path in tmp_path.iterdir() if path.is_file()] == ["earlier work"]


def test_a_suffix_is_added_but_never_to_replace_a_file(viewer, tmp_path):
    data, settings, _ = viewer.add_image(np.ones((5, 5))).as_layer_data_tuple()
    assert write_image(str(tmp_path / "v1.2"), data, settings) == [str(tmp_path / "v1.2.nii.gz")]
    with pytest.raises(mg.MedGPUError, match="exists"):
        write_image(str(tmp_path / "v1.2"), data, settings)
