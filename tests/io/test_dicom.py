"""DICOM series with a known truth, and real ones against dcm2niix and against their own tags."""

import gzip
import json
import struct
import tempfile
from pathlib import Path

import nibabel
import numpy as np
import pydicom
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydicom import uid
from pydicom.encaps import encapsulate
from scipy.spatial.transform import Rotation
from support.dicom import AXIAL, clock, enhanced, item, mosaic, save, write_slices

from napari_medgpu.core.gradients import fsl_to_scanner
from napari_medgpu.core.volume import Volume
from napari_medgpu.denoise.axes import told_by_file
from napari_medgpu.io.dicom import is_dicom, read_all

PYDICOM_FILES = Path(pydicom.__file__).parent / "data" / "test_files"
NIBABEL_FILES = Path(nibabel.__file__).parent / "nicom" / "tests" / "data"
HOUNSFIELD = {"Modality": "CT", "RescaleSlope": 1, "RescaleIntercept": -1024}


def values(*shape, seed=0):
    return np.random.default_rng(seed).integers(0, 4000, shape).astype(np.uint16)


def assert_holds(volume, data, affine=AXIAL):
    """Every value is at its true place, in whatever order the voxels are stored."""
    np.testing.assert_array_equal(volume.data_on_grid_of(Volume(data, affine)), data)


def turned(angles, sizes=(1.5, 2, 3)):
    affine = np.array(AXIAL, float)
    affine[:3, :3] = Rotation.from_euler("xyz", angles, degrees=True).as_matrix() * sizes
    return affine


@given(
    angles=st.tuples(*[st.integers(-180, 180)] * 3),
    step=st.sampled_from([-3, 0.7]),
    form=st.sampled_from(["slices", "mosaic", "enhanced"]),
    order=st.permutations(range(5)),
)
def test_any_orientation_and_order_of_slices_comes_back(angles, step, form, order):
    data, affine = values(5, 6, 4), turned(angles, (1.5, 2, step))
    with tempfile.TemporaryDirectory() as folder:
        if form == "slices":
            write_slices(folder, data[order], affine, at=order)
        else:
            save(mosaic(data, affine) if form == "mosaic" else enhanced(data, affine, order=order), Path(folder, "a"))
        (volume,) = read_all(Path(folder))
    assert_holds(volume, data, affine)
    assert volume.notes == ()


@pytest.mark.parametrize("name", ["classic_sag", "enh_xa10", "mosaic_ax", "mosaic_sag"])
def test_real_series_equal_the_conversions_of_dcm2niix(data, name):
    (volume,), reference = read_all(data(f"files/dicom/{name}")), nibabel.load(data(f"files/dicom/ref/{name}.nii.gz"))
    np.testing.assert_array_equal(volume.data.T, reference.dataobj)
    np.testing.assert_allclose(volume.affine, reference.affine, atol=1e-3)
    assert volume.data.dtype == np.int16 and volume.notes == ()
    assert volume.ndim == 3 or volume.tr == reference.header["pixdim"][4]
    if "mosaic" in name:
        fields = json.loads(data(f"files/dicom/ref/{name}.json").read_text())
        np.testing.assert_allclose(volume.slice_times, fields["SliceTiming"], atol=0.003)
        for key in ("EchoTime", "PhaseEncodingDirection", "TotalReadoutTime"):
            assert volume.header.acquisition[key] == fields[key]


@pytest.mark.parametrize("name", ["classic_sag", "ct_tilt", "two_series_ct", "single/CT_small.dcm", "single/MR_*"])
def test_every_pixel_of_a_real_slice_is_where_its_tags_say(data, name):
    root = data("files/dicom")
    files = [file for file in (*root.glob(name), *root.glob(f"{name}/**/*")) if file.is_file()]
    assert files
    for file in files:
        tags, (volume,) = pydicom.dcmread(file), read_all(file)
        rows, columns = np.indices((tags.Rows, tags.Columns)).reshape(2, -1, 1)
        across, down = np.reshape(tags.ImageOrientationPatient, (2, 3))
        lps = tags.ImagePositionPatient + columns * tags.PixelSpacing[1] * across + rows * tags.PixelSpacing[0] * down
        voxels = nibabel.affines.apply_affine(np.linalg.inv(volume.affine), lps * (-1, -1, 1))
        np.testing.assert_allclose(voxels, voxels.round(), atol=1e-3)
        expected = tags.pixel_array.astype(int).ravel() + tags.get("RescaleIntercept", 0)
        np.testing.assert_array_equal(volume.data.T[tuple(voxels.round().astype(int).T)], expected)
        assert volume.data.dtype == np.int16


def test_a_file_without_a_position_opens_with_a_warning(data):
    file = data("files/dicom/single/emri_small.dcm")
    (volume,) = read_all(file)
    np.testing.assert_array_equal(volume.data[:, ::-1], pydicom.dcmread(file).pixel_array)
    assert not volume.header.has_orientation and "left and right are a guess" in volume.notes[0]


def test_a_tilted_gantry_shears_the_affine_and_changes_no_value(tmp_path):
    data, affine = values(4, 6, 5), turned((20, 0, 0))
    affine[:3, 2] = 0, 0, 2.5
    write_slices(tmp_path, data, affine, **HOUNSFIELD)
    assert_holds(read_all(tmp_path)[0], data.astype(int) - 1024, affine)


@pytest.mark.parametrize(
    ("largest", "slopes", "intercept", "dtype"),
    [
        (4095, (1, 1), -1024, np.int16),
        (65535, (1, 1), -1024, np.int32),
        (65535, (1, 1), 0, np.uint16),
        (4095, (2, 2), -4096, np.int16),
        (4095, (0.25, 1.5), 0, np.float32),
    ],
)
def test_values_are_in_their_real_units_and_whole_numbers_stay_integers(tmp_path, largest, slopes, intercept, dtype):
    data = values(2, 4, 4)
    data[0, 0, :2] = 0, largest
    for k, slope in enumerate(slopes):
        write_slices(tmp_path, data[[k]], at=[k], first=k + 1, RescaleSlope=slope, RescaleIntercept=intercept)
    (volume,) = read_all(tmp_path)
    assert_holds(volume, data * np.reshape(slopes, (2, 1, 1)) + intercept)
    assert volume.data.dtype == dtype


@pytest.mark.parametrize("told_by", ["field", "comment", "a series each"])
def test_the_phases_of_a_cardiac_ct_are_one_cyclic_scan(tmp_path, told_by):
    data = values(5, 3, 4, 4)
    for place, phase in enumerate([3, 0, 4, 1, 2]):
        fields = {
            "field": {"NominalPercentageOfCardiacPhase": 20 * phase},
            "comment": {"ImageComments": f"62bpm, {20 * phase} %"},
            "a series each": {"SeriesDescription": f"Heart {20 * phase}%", "series": place + 1},
        }[told_by]
        write_slices(tmp_path, data[phase], first=3 * place + 1, **HOUNSFIELD, **fields)
    for path in (tmp_path, min(tmp_path.iterdir())):
        (volume,) = read_all(path)
        assert_holds(volume, data.astype(int) - 1024)
        assert told_by_file(volume) == "cyclic" and volume.tr is None and "%" not in volume.name


def test_two_reconstructions_of_the_same_phases_are_not_mixed(tmp_path):
    for series, phase in enumerate([30, 70, 30, 70], 1):
        write_slices(tmp_path, values(3, 4, 4), series=series, SeriesDescription=f"Heart {phase}%", **HOUNSFIELD)
    assert [volume.ndim for volume in read_all(tmp_path)] == [3] * 4


@pytest.mark.parametrize(("slices", "a_series_each"), [(1, False), (3, False), (3, True)])
def test_cine_mri_is_4d_in_the_order_of_its_trigger_times(tmp_path, slices, a_series_each):
    data, affine = values(6, slices, 4, 4), turned((30, 40, 0))
    for number, (t, k) in enumerate(np.random.default_rng(0).permutation(list(np.ndindex(6, slices))).tolist()):
        timing = {"TriggerTime": 40 * t, "RepetitionTime": 3.1, "CardiacNumberOfImages": 6}
        write_slices(tmp_path, data[t, [k]], affine, at=[k], first=number, series=1 + k * a_series_each, **timing)
    (volume,) = read_all(tmp_path)
    assert_holds(volume, data, affine)
    assert volume.tr == 0.04 and volume.slice_times is None and told_by_file(volume) == "cyclic"


@pytest.mark.parametrize(("moments", "tr"), [((0, 7, 14), 7), ((0, 7, 30), None)])
def test_a_dynamic_scan_has_the_time_between_its_volumes_if_that_is_even(tmp_path, moments, tr):
    for t, moment in enumerate(moments):
        write_slices(tmp_path, values(2, 4, 4), first=2 * t, RepetitionTime=400, AcquisitionTime=clock(moment))
    (volume,) = read_all(tmp_path)
    assert volume.tr == tr and told_by_file(volume) == "time"


@pytest.mark.parametrize("step", [3, -3])
@pytest.mark.parametrize("form", ["mosaic", "enhanced", "one enhanced file"])
def test_a_run_has_its_tr_and_each_slice_its_time(tmp_path, form, step):
    data, affine, times = values(11, 5, 4, 6), turned((10, 5, 0), (2, 2, step)), np.array([0, 0.9, 0.3, 1.2, 0.6])
    if form == "one enhanced file":
        save(enhanced(data, affine, tr=1.5, slice_times=times, order=range(54, -1, -1)), tmp_path / "run")
    else:
        for t, frame in enumerate(data):
            write = mosaic if form == "mosaic" else enhanced
            save(write(frame, affine, number=t + 1, tr=1.5, slice_times=times), tmp_path / str(t))
    (volume,) = read_all(tmp_path)
    assert_holds(volume, data, affine)
    same_order = volume.affine[:3, 2] @ affine[:3, 2] > 0
    np.testing.assert_allclose(volume.slice_times, times if same_order else times[::-1], atol=1e-4)
    assert volume.tr == 1.5


def test_a_run_whose_slices_follow_the_head_is_one_scan(tmp_path):
    data = values(3, 9, 8, 8)
    for t, frame in enumerate(data):
        save(mosaic(frame, turned((t, 0, 0)), number=t + 1), tmp_path / str(t))
    (volume,) = read_all(tmp_path)
    assert_holds(volume, data, turned((0, 0, 0)))
    assert "follow the head" in volume.notes[0]


@pytest.mark.parametrize("step", [3, -3])
@pytest.mark.parametrize("form", ["mosaic", "enhanced", "slices"])
def test_gradients_point_the_right_way_and_a_trace_image_is_set_apart(tmp_path, form, step):
    data, affine = values(8, 4, 6, 6), turned((25, -15, 40), (2, 2, step))
    bvals, vectors = np.array([1000, 0, 1000, 2000, 1000, 1000, 1000, 1000]), Rotation.random(8, 0).apply([1, 0, 0])
    vectors[[1, 7]] = 0
    for t, (b, lps) in enumerate(zip(bvals.tolist(), (vectors * (-1, -1, 1)).tolist(), strict=True)):
        if form == "mosaic":
            csa = {"B_value": [b]} | ({"DiffusionGradientDirection": lps} if any(lps) else {})
            save(mosaic(data[t], affine, number=t + 1, csa=csa), tmp_path / str(t))
        elif form == "enhanced":
            group = item(DiffusionBValue=b, DiffusionGradientDirectionSequence=[item(DiffusionGradientOrientation=lps)])
            groups = {"MRDiffusionSequence": [group]}
            save(enhanced(data[t], affine, number=t + 1, groups=lambda *_, own=groups: own), tmp_path / str(t))
        else:
            write_slices(
                tmp_path, data[t], affine, first=4 * t + 1, DiffusionBValue=b, DiffusionGradientOrientation=lps
            )
    volume, trace = read_all(tmp_path)
    assert_holds(volume, data[:7], affine)
    assert_holds(trace, data[7], affine)
    np.testing.assert_array_equal(volume.gradients.bvals, bvals[:7])
    found = volume.gradients.bvecs @ fsl_to_scanner(volume.affine).T
    np.testing.assert_allclose(found * np.sign(found[0] @ vectors[0]), vectors[:7], atol=1e-4)  # -g weights as g does
    assert trace.secondary and not volume.secondary


@pytest.mark.filterwarnings("ignore:The DICOM readers")
def test_a_real_diffusion_mosaic_has_the_gradient_that_nibabel_finds(tmp_path):
    from nibabel.nicom.dicomwrappers import wrapper_from_file

    if not NIBABEL_FILES.exists():
        pytest.skip("needs nibabel's own test files")
    for b in ("0", "1000"):
        (tmp_path / b).write_bytes(gzip.decompress((NIBABEL_FILES / f"siemens_dwi_{b}.dcm.gz").read_bytes()))
    (volume,), peer = read_all(tmp_path), wrapper_from_file(tmp_path / "1000")
    expected = peer.rotation_matrix @ peer.b_vector * (-1, -1, 1)
    assert volume.gradients.bvals.tolist() == [0, 1000]
    assert abs(fsl_to_scanner(volume.affine) @ volume.gradients.bvecs[1] @ expected) > np.cos(np.radians(0.2))


def test_a_diffusion_scan_that_has_lost_its_gradients_says_so(tmp_path):
    for t in range(2):
        write_slices(tmp_path, values(2, 4, 4), first=2 * t + 1, ImageType=["ORIGINAL", "PRIMARY", "DIFFUSION"])
    assert "gradients cannot be found" in read_all(tmp_path)[0].notes[0]


def test_echoes_and_phase_images_are_volumes_of_their_own(tmp_path):
    data = values(4, 3, 4, 4)
    for part, (echo, kind) in enumerate([(5, "M"), (5, "P"), (10, "M"), (10, "P")]):
        write_slices(tmp_path, data[part], first=3 * part, EchoTime=echo, ImageType=["ORIGINAL", "PRIMARY", kind])
    volumes = read_all(tmp_path)
    assert [volume.name for volume in volumes] == [f"MR 1 echo {n}{kind}" for n in (1, 2) for kind in ("", " phase")]
    for volume, expected, echo in zip(volumes, data, (0.005, 0.005, 0.01, 0.01), strict=True):
        assert_holds(volume, expected)
        assert volume.header.acquisition["EchoTime"] == echo


@pytest.mark.parametrize("name", ["plain", "with spaces", "é 頭 50%s", "-o"])
def test_a_tree_gives_each_series_once_and_one_slice_its_own_series(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    one, two = values(3, 4, 4), values(4, 4, 4, seed=1)
    files = write_slices(Path(name), one, series=10, SeriesDescription="T1/post: a", EchoTime=4)
    write_slices(Path(name, "deep", "er"), two, series=2, **HOUNSFIELD)
    Path(name, "deep", "copy").write_bytes(files[0].read_bytes())
    Path(name, "notes.txt").write_text("no scan" * 50)
    Path(name, "deep", "loop").symlink_to("..")
    assert is_dicom(Path(name)) and is_dicom(files[1]) and not is_dicom(Path(name, "notes.txt"))
    volumes = read_all(Path(name))
    assert [volume.name for volume in volumes] == ["CT 2", "MR 10 T1 post a"]
    assert_holds(volumes[0], two.astype(int) - 1024)
    assert_holds(volumes[1], one)
    (again,) = read_all(files[1])
    assert_holds(again, one)
    assert again.files == {file.absolute() for file in files} and again.header.acquisition["EchoTime"] == 0.004


@pytest.mark.parametrize("form", ["no preamble", "implicit", "deflated", "undefined lengths", "RLE"])
def test_every_encoding_of_a_file_gives_the_same_scan(tmp_path, form):
    data = values(3, 4, 6)
    dataset = enhanced(data)
    if form == "RLE":
        dataset.compress(uid.RLELossless)
    elif form == "undefined lengths":
        for element in dataset.iterall():
            element.is_undefined_length = element.VR == "SQ"
    else:
        syntax = uid.DeflatedExplicitVRLittleEndian if form == "deflated" else uid.ImplicitVRLittleEndian
        dataset.file_meta.TransferSyntaxUID = syntax
    if form == "no preamble":
        del dataset.file_meta
        dataset.save_as(tmp_path / "a", implicit_vr=True, little_endian=True)
    else:
        save(dataset, tmp_path / "a")
    assert_holds(read_all(tmp_path)[0], data)


@pytest.mark.parametrize("ending", ["bigendian", "jp2klossless", "jpeg_ls_lossless"])
def test_pydicoms_own_files_in_other_encodings_equal_the_plain_one(tmp_path, ending):
    if not (file := PYDICOM_FILES / f"MR_small_{ending}.dcm").exists():
        pytest.skip("needs pydicom's own test files")
    (tmp_path / "a").write_bytes(file.read_bytes())
    plain = pydicom.dcmread(PYDICOM_FILES / "MR_small.dcm").pixel_array
    np.testing.assert_array_equal(read_all(tmp_path)[0].data[0, ::-1], plain)


def lossless_jpeg(pixels):
    """ITU-T T.81, annex H: each pixel's difference from its left neighbour, with five bits for its size."""
    pixels = pixels.view(np.uint16).astype(int)
    predicted = np.roll(pixels, 1, axis=1)
    predicted[:, 0] = [1 << 15, *pixels[:-1, 0]]
    bits = ""
    for difference in ((pixels - predicted + 32767) % 65536 - 32767).ravel().tolist():
        size = abs(difference).bit_length()
        bits += f"{size:05b}" + (f"{(difference - (difference < 0)) % (1 << size):0{size}b}" if 0 < size < 16 else "")
    bits += "1" * (-len(bits) % 8)
    frame = b"\xff\xc3" + struct.pack(">HBHHB", 11, 16, *pixels.shape, 1) + b"\1\x11\0"
    codes = b"\xff\xc4\0\x24\0" + bytes([0] * 4 + [17] + [0] * 11) + bytes(range(17))
    scan = b"\xff\xda\0\x08\1\1\0\1\0\0" + int(bits, 2).to_bytes(len(bits) // 8).replace(b"\xff", b"\xff\0")
    return b"\xff\xd8" + frame + codes + scan + b"\xff\xd9"


@pytest.mark.parametrize("modality", ["CT", "MR"])
@pytest.mark.parametrize("dtype", [np.int16, np.uint16])
def test_a_series_in_lossless_jpeg_is_unpacked_exactly(tmp_path, modality, dtype):
    data = (values(12, 8, 6) * 16).view(dtype)
    for file, pixels in zip(write_slices(tmp_path, data, Modality=modality), data, strict=True):
        dataset = pydicom.dcmread(file)
        dataset.file_meta.TransferSyntaxUID = uid.JPEGLosslessSV1
        dataset.add_new("PixelData", "OB", encapsulate([lossless_jpeg(pixels)]))
        save(dataset, file)
    assert_holds(read_all(tmp_path)[0], data)
