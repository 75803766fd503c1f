"""Every real file through napari's reader: each voxel must be shown where an independent reader puts it."""

import nibabel
import nrrd
import numpy as np
import pytest
from napari.layers import Labels
from support.formats import LPS

import napari_medgpu as mg
from napari_medgpu.io.names import image_suffix

NIBABEL = [
    *(f"nifti/{name}.nii.gz" for name in ("aniso_vox", "bigbrain_labels", "epi_coronal_oblique", "example4d", "mniLR")),
    *(f"nifti/{name}.nii.gz" for name in ("example_nifti2", "mniRL", "motor_zmap_10426", "someones_anatomy", "zstat1")),
    *("nifti/someones_epi.nii.gz", "nifti/anatomical.nii", "nifti/functional.nii", "mgh/test.mgz", "derived/aniso.mgz"),
    *("afni/example4d+orig.HEAD", "afni/example4d+orig.BRIK.gz", "analyze/avg152T1.hdr.gz", "analyze/avg152T1.img.gz"),
    *(f"derived/{name}" for name in ("pair.hdr", "pair.img", "complex64.nii.gz", "rgb24.nii.gz", "vector5d.nii.gz")),
    *("dwi/small_101D.nii.gz", "dwi/small_64D.nii", "itksnap/img4d_11f.nii.gz", "itksnap/seg4d_11f.nii.gz"),
    *("minc/minc2_4d.mnc", "minc/small.mnc", "minc/tiny.mnc"),
    *(f"parrec/phantom_EPI_asc_CLEAR_2_1.{half}" for half in ("PAR", "REC")),
    *(f"dicom/ref/{name}.nii.gz" for name in ("classic_sag", "enh_xa10", "mosaic_ax", "mosaic_sag")),
]
PYNRRD = [
    f"nrrd/{name}" for name in ("BallBinary30x30x30.nhdr", "BallBinary30x30x30_gz.nrrd", "test_simple4d_raw.nrrd")
]
TWINS = {
    **{f"derived/aniso.{suffix}": "nifti/aniso_vox.nii.gz" for suffix in ("mha", "nrrd")},  # converted by ITK
    "derived/func4d.nrrd": "nifti/functional.nii",
    **{f"dicom/{name}": f"dicom/ref/{name}.nii.gz" for name in ("classic_sag", "enh_xa10", "mosaic_ax", "mosaic_sag")},
}
SLICE = "itksnap/X300.mha"
LABELS = ("nifti/bigbrain_labels.nii.gz",)  # seg4d_11f has been interpolated, so its values are not whole
OVERLAYS = ("nifti/motor_zmap_10426.nii.gz", "nifti/zstat1.nii.gz")


def truth(path):
    """Values as (i, j, k, frames), and their affine."""
    if path.suffix in (".nrrd", ".nhdr"):
        values, header = nrrd.read(str(path))
        affine = nibabel.affines.from_matvec(header["space directions"][:3].T, header.get("space origin"))
        affine = LPS @ affine if header["space"].startswith("left") else affine
    else:
        image = nibabel.load(path)
        values, affine = np.asarray(image.dataobj), image.affine
        if path.suffix == ".mnc" and values.ndim == 4:
            values = np.moveaxis(values, 0, -1)
        if values.dtype.names:
            values = np.stack([values[channel] for channel in values.dtype.names], -1)
    return (np.abs(values) if values.dtype.kind == "c" else values).reshape(*values.shape[:3], -1), affine


@pytest.mark.parametrize("name", [*NIBABEL, *PYNRRD, *TWINS])
def test_a_file_is_shown_in_its_place(data, viewer, name):
    layer = viewer.open(data(f"files/{name}"), plugin="napari-medgpu")[-1]
    values, affine = truth(data(f"files/{TWINS.get(name, name)}"))
    rgb = getattr(layer, "rgb", False)
    assert (isinstance(layer, Labels), rgb) == (name in LABELS, "rgb24" in name)
    assert isinstance(layer, Labels) or (layer.colormap.name != "gray") == (name in OVERLAYS)

    # napari's axes are inferior, posterior and left.
    upright = nibabel.as_closest_canonical(nibabel.Nifti1Image(values, affine, dtype=values.dtype))
    shown = np.moveaxis(layer.data, -1, 0) if rgb else layer.data.reshape(-1, *layer.data.shape[-3:])
    np.testing.assert_allclose(shown, upright.dataobj.T[:, ::-1, ::-1, ::-1], rtol=1e-6, atol=1e-6)
    middle = (np.array(shown.shape[1:]) - 1) / 2
    centre = layer.data_to_world([*[0] * (layer.ndim - 3), *middle])[-3:]
    np.testing.assert_allclose(-np.flip(centre), nibabel.affines.apply_affine(upright.affine, middle[::-1]), atol=0.02)
    np.testing.assert_allclose(layer.scale[:-4:-1], nibabel.affines.voxel_sizes(upright.affine), rtol=1e-3)

    volume = mg.from_layer(layer)  # with its tilt
    back = nibabel.as_closest_canonical(nibabel.Nifti1Image(np.zeros(volume.grid_shape[::-1], "u1"), volume.affine))
    np.testing.assert_allclose(back.affine, upright.affine, atol=0.02)


def test_a_slice_opens_with_its_pixel_size(data, open_scan):
    volume = mg.from_layer(open_scan(data(f"files/{SLICE}")))
    assert (volume.shape, volume.data.dtype, volume.spacing_mm.tolist()) == ((299, 633), np.uint16, [1, 0.34375])


@pytest.mark.parametrize(("name", "count"), [("ct_tilt", 1), ("ct_tilt/I20", 1), ("two_series_ct", 3)])
def test_ct_opens_as_a_layer_for_each_series(data, viewer, name, count):
    layers = viewer.open(data(f"files/dicom/{name}"), plugin="napari-medgpu")
    assert [layer.visible for layer in layers] == [False] * (count - 1) + [True]
    assert all(layer.name.startswith("CT") for layer in layers) and layers[-1].data.min() < 0


def test_single_dicom_slices_open(data, open_scan):
    assert all(open_scan(path).data.any() for path in sorted(data("files/dicom/single").iterdir()))


def test_no_file_is_left_out(data):
    found = {path.relative_to(data("files")).as_posix() for path in data("files").rglob("*") if image_suffix(path)}
    assert found <= {*NIBABEL, *PYNRRD, *TWINS, SLICE}
