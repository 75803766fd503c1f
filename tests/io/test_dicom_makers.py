"""Makers' quirks and kinds of scan other than plain MR and CT, on real series and on generated ones."""

import json
import shutil
import subprocess
import tempfile
from pathlib import Path

import dcm2niix
import nibabel
import numpy as np
import pydicom
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydicom import uid
from support.dicom import AXIAL, clock, image, item, save, write_slices

import napari_medgpu as mg
from napari_medgpu.core.gradients import Gradients
from napari_medgpu.errors import MedGPUError
from napari_medgpu.io.dicom import converter, read_all, scans_under
from napari_medgpu.io.dicom.headers import quick_fields
from napari_medgpu.io.formats.intents import holds_colour

PYDICOM_FILES = Path(pydicom.__file__).parent / "data" / "test_files"
DATA = np.random.default_rng(0).integers(0, 4000, (4, 3, 4, 6)).astype(np.uint16)


@pytest.fixture
def case(data, tmp_path):
    def unpacked(name):
        shutil.unpack_archive(data(f"dicom_cases/{name}.tar.xz"), tmp_path, filter="data")
        return tmp_path / name

    return unpacked


def assert_holds(volume, data):
    np.testing.assert_allclose(volume.data_on_grid_of(mg.Volume(data, AXIAL)), data, rtol=1e-6)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("philips_order", {"2301": (7, 82, 128, 128)}),
        ("ge_group_delay", {"2": (3, 32, 64, 64)}),
        ("ge_reversed_rows", {"6": (2, 60, 128, 128), "1006": (2, 60, 128, 128)}),
        ("ge_fieldmap", {"6": (16, 128, 128), "6_fieldmaphz": (16, 128, 128)}),
        ("uih_grid", {"6": (17, 20, 64, 64)}),
    ],
)
def test_real_ge_philips_and_uih_series_equal_the_conversions_of_dcm2niix(case, tmp_path, name, expected):
    folder = case(name)
    command = [dcm2niix.bin, "-g", "i", "-x", "i", "-p", "n", "-f", "%s", "-o", tmp_path, folder]
    subprocess.run(command, check=True, capture_output=True)
    volumes = read_all(folder)
    for volume, (stem, shape) in zip(volumes, expected.items(), strict=True):
        theirs = nibabel.load(tmp_path / f"{stem}.nii")
        fields = json.loads((tmp_path / f"{stem}.json").read_text())
        assert volume.shape == shape and volume.notes == () and volume.header.has_orientation
        np.testing.assert_allclose(volume.data.T, theirs.get_fdata(dtype="f4"), rtol=1e-6)
        np.testing.assert_allclose(volume.affine, theirs.affine, atol=1e-3)
        np.testing.assert_allclose(volume.slice_times or [], fields.get("SliceTiming", []))
        assert volume.tr == (5 if name == "ge_group_delay" else fields["RepetitionTime"])
        for key in ("PhaseEncodingDirection", "Units"):
            assert volume.header.acquisition.get(key) == fields.get(key)
        if name in ("philips_order", "uih_grid"):
            gradients = volume.gradients
            np.testing.assert_allclose(gradients.bvals, np.loadtxt(tmp_path / f"{stem}.bval"))
            np.testing.assert_allclose(gradients.bvecs.T, np.loadtxt(tmp_path / f"{stem}.bvec"), atol=1e-4)
    if name == "ge_fieldmap":
        assert volumes[1].known.meaning.unit == "Hz" and volumes[1].name.endswith("fieldmap")


def test_pet_frames_are_in_the_order_of_their_reference_times(case):
    (volume,) = read_all(case("pet_order"))
    assert volume.data.mean(axis=(1, 2, 3)).tolist() == [100, 200, 300, 400, 500, 600] and volume.tr is None
    assert volume.header.acquisition["FrameReferenceTime"] == [15, 45, 90, 180, 390, 840]


@pytest.mark.parametrize("maker", ["SIEMENS", "GE MEDICAL SYSTEMS", "Philips"])
@pytest.mark.parametrize("size", [1, 0.3, 1e-9])
def test_each_pet_slice_keeps_its_own_slope(tmp_path, maker, size):
    slopes = size * np.arange(1, 7).reshape(2, 3)
    for t, k in np.ndindex(2, 3):
        fields = {"Modality": "PT", "Manufacturer": maker, "FrameReferenceTime": 1000 * (t + 1), "RescaleIntercept": 0}
        write_slices(tmp_path, DATA[t, [k]], at=[k], first=3 * t + k + 1, RescaleSlope=f"{slopes[t, k]:g}", **fields)
    (volume,) = read_all(tmp_path)
    assert_holds(volume, DATA[:2] * slopes[..., None, None])
    assert (volume.data.dtype.kind == "i") == (size == 1)


def test_spect_is_placed_by_its_detector_and_the_sign_of_its_spacing(case):
    for folder in case("spect").iterdir():
        (volume,) = read_all(folder)
        brightest = np.unravel_index(volume.data.argmax(), volume.shape)[::-1]
        expected = (78, 111.2, 216.4 if folder.name.startswith("-") else 383.6)
        np.testing.assert_allclose(nibabel.affines.apply_affine(volume.affine, brightest), expected)


def test_a_run_has_the_tr_that_its_clocks_show(case):
    folder = case("tr_drift")
    assert [(volume.n_frames, volume.tr) for volume in read_all(folder)] == [(150, 2.017)]
    for file in list(folder.rglob("*.dcm")):  # a short run drifts by only a third of a second
        if int(file.name.partition("_")[0]) >= 20:
            file.unlink()
    assert [(volume.n_frames, volume.tr) for volume in read_all(folder)] == [(20, 2.017)]


def test_trace_images_keep_their_b_values_and_are_refused_a_tensor(case, tmp_path):
    (volume,) = read_all(case("trace_dwi"))
    mg.save(volume, tmp_path / "trace.nii")
    for scan in (volume, mg.load(tmp_path / "trace.nii")):
        assert scan.gradients.bvals.tolist() == [0, 500, 1500] and not scan.gradients.bvecs.any()
    with pytest.raises(MedGPUError, match="NRRD cannot hold the b-values"):
        mg.save(volume, tmp_path / "trace.nrrd")
    longer = mg.Volume(np.tile(volume.data, (3, 1, 1, 1)), gradients=Gradients([0, 500, 1500] * 3, np.zeros((9, 3))))
    with pytest.raises(MedGPUError, match="too few gradient directions"):
        mg.dmri.fit(longer, model="tensor", device="cpu")


def test_a_philips_trace_image_is_set_apart(tmp_path):
    for t, (b, direction) in enumerate([(0, (0, 0, 0)), (1000, (1, 0, 0)), (1000, (0, 0, 0)), (1000, (0, 1, 0))]):
        fields = {"Manufacturer": "Philips", "DiffusionBValue": b, "DiffusionGradientOrientation": list(direction)}
        write_slices(tmp_path, DATA[t], first=3 * t + 1, PatientPosition="HFS", **fields)
    volume, trace = read_all(tmp_path)
    assert_holds(volume, DATA[[0, 1, 3]])
    assert_holds(trace, DATA[2])
    np.testing.assert_allclose(np.abs(volume.gradients.bvecs), [[0, 0, 0], [1, 0, 0], [0, 1, 0]], atol=1e-6)


def test_ultrasound_has_its_frames_times_and_pixel_size(case):
    for folder in case("ultrasound").iterdir():
        (volume,) = read_all(folder)
        assert volume.shape == (4, 1, 16, 16) and volume.tr == 0.0333
        np.testing.assert_allclose(volume.spacing_mm[1:], 0.3)


def test_a_modality_lookup_table_is_applied(case):
    (volume,) = read_all(case("modality_lut"))
    np.testing.assert_array_equal(volume.data[0, ::-1].ravel(), np.arange(256) ** 2)


@pytest.mark.parametrize("planar", [0, 1])
def test_colour_ultrasound_opens_with_a_still_as_channels_and_each_clip_apart(tmp_path, planar):
    clips = np.random.default_rng(0).integers(0, 256, (2, 5, 4, 6, 3)).astype(np.uint8)
    fields = {"Modality": "US", "SamplesPerPixel": 3, "PhotometricInterpretation": "RGB", "Rows": 4, "Columns": 6}
    stored = np.moveaxis(clips, -1, 2) if planar else clips
    save(image(stored[0, 0], PlanarConfiguration=planar, **fields), tmp_path / "still" / "a")
    (still,) = read_all(tmp_path / "still")
    assert holds_colour(still)
    np.testing.assert_array_equal(np.moveaxis(still.data[:, 0, ::-1], 0, -1), clips[0, 0])
    for number, clip in enumerate(stored):
        film = image(clip, PlanarConfiguration=planar, NumberOfFrames=5, FrameTime=20, InstanceNumber=number, **fields)
        save(film, tmp_path / "films" / str(number))
    volumes = read_all(tmp_path / "films")
    assert [(volume.name, volume.tr) for volume in volumes[2:4]] == [
        ("US 1 clip 1_blue", 0.02),
        ("US 1 clip 2_red", 0.02),
    ]
    channels = np.reshape([volume.data[:, 0, ::-1] for volume in volumes], (2, 3, 5, 4, 6))
    np.testing.assert_array_equal(np.moveaxis(channels, 1, -1), clips)


@pytest.mark.parametrize("name", ["examples_ybr_color", "examples_palette", "examples_rgb_color"])
def test_real_colour_ultrasound_has_the_colours_that_pydicom_gives(tmp_path, name):
    if not (file := PYDICOM_FILES / f"{name}.dcm").exists():
        pytest.skip("needs pydicom's own test files")
    dataset = pydicom.dcmread(file)
    expected = dataset.pixel_array
    if name == "examples_palette":
        expected = pydicom.pixels.apply_color_lut(expected, dataset) >> 8
    volumes = read_all(Path(shutil.copy(file, tmp_path)))
    channels = volumes[0].data if len(volumes) == 1 else np.array([volume.data for volume in volumes])
    np.testing.assert_array_equal(np.moveaxis(channels[..., 0, ::-1, :], 0, -1), expected)


@pytest.mark.parametrize("modality", ["CT", "MR"])
def test_a_pixel_spacing_of_0_is_unknown(tmp_path, modality):
    write_slices(tmp_path, DATA[0], PixelSpacing=[0, 0], Modality=modality)
    (volume,) = read_all(tmp_path)
    assert volume.spacing_mm.tolist() == [3, 1, 1] and "does not give the size of its pixels" in volume.notes[0]


@pytest.mark.parametrize(
    ("modality", "keyword", "usual", "other"),
    [
        ("MR", "DiffusionBValue", (0, 500, 1000), (0, 500, 2000)),
        ("MR", "TemporalPositionIdentifier", (1, 2, 3), (1, 2, 4)),
        ("MR", "TriggerTime", (0, 40, 80), (0, 80, 120)),
        ("MR", "TriggerTime", (0, 40, 80), (40, 80, 120)),
        ("CT", "NominalPercentageOfCardiacPhase", (0, 30, 60), (0, 60, 90)),
        ("CT", "AcquisitionTime", tuple(map(clock, (0, 5, 10))), tuple(map(clock, (0, 15, 20)))),
    ],
)
def test_slices_that_disagree_in_time_or_weighting_are_refused(tmp_path, modality, keyword, usual, other):
    for t, k in np.ndindex(3, 3):
        fields = {"Modality": modality, keyword: (other if k == 1 else usual)[t]}
        write_slices(tmp_path, DATA[t, [k]], at=[k], first=3 * t + k + 1, **fields)
    with pytest.raises(MedGPUError, match="disagree in"):
        read_all(tmp_path)


def test_frames_that_only_shuffled_numbers_tell_apart_are_refused(tmp_path):
    for number, (t, k) in zip([1, 5, 2, 6, 3, 4], np.ndindex(2, 3), strict=True):
        write_slices(tmp_path, DATA[t, [k]], at=[k], first=number, Modality="CT")
    with pytest.raises(MedGPUError, match="disagree in time"):
        read_all(tmp_path)


@pytest.mark.parametrize("maker", ["SIEMENS", "GE", "Philips"])
@pytest.mark.parametrize("numbers", [(1, 2, 3, 4, 8, 6, 7, 5, 9), (8, 1, 2, 5, 3, 6, 9, 7, 4)])
def test_the_clock_orders_a_run_whose_files_are_numbered_in_no_order(tmp_path, maker, numbers):
    for number, (t, k) in zip(numbers, np.ndindex(3, 3), strict=True):
        write_slices(tmp_path, DATA[t, [k]], at=[k], first=number, Manufacturer=maker, AcquisitionTime=clock(2 * t))
    (volume,) = read_all(tmp_path)
    assert_holds(volume, DATA[:3])


def test_compressed_pixels_that_are_cut_short_are_refused(tmp_path):
    for file in write_slices(tmp_path, DATA[0]):
        dataset = pydicom.dcmread(file)
        dataset.file_meta.TransferSyntaxUID = uid.JPEGLosslessSV1
        dataset.add_new("PixelData", "OB", pydicom.encaps.encapsulate([b"\xff\xd8" + bytes(30)]))
        save(dataset, file)
    with pytest.raises(MedGPUError, match="its compressed pixels have no end"):
        read_all(tmp_path)


def test_a_run_of_single_slices_is_not_guessed_where_dcm2niix_cannot_run(tmp_path, monkeypatch):
    monkeypatch.setattr(converter.dcm2niix, "bin", str(tmp_path / "absent"))
    for t in range(2):
        write_slices(tmp_path, DATA[t], first=3 * t + 1)
    with pytest.raises(MedGPUError, match="Check that dcm2niix runs"):
        read_all(tmp_path)


@pytest.mark.parametrize("syntax", [uid.DeflatedExplicitVRLittleEndian, uid.ImplicitVRLittleEndian, uid.RLELossless])
def test_a_run_of_single_slices_opens_in_any_encoding(tmp_path, syntax):
    for t in range(2):
        for file in write_slices(tmp_path, DATA[t], first=3 * t + 1):
            dataset = pydicom.dcmread(file)
            if syntax.is_compressed:
                dataset.compress(syntax)
            dataset.file_meta.TransferSyntaxUID = syntax
            save(dataset, file)
    assert_holds(read_all(tmp_path)[0], DATA[:2])


def test_a_run_of_single_slices_that_lacks_a_volume_has_no_tr(tmp_path):
    for t in (0, 1, 3):
        write_slices(tmp_path, DATA[t], first=3 * t + 1, RepetitionTime=2000)
    (volume,) = read_all(tmp_path)
    assert volume.tr is None and "missing 1 volume" in volume.notes[0]


@settings(max_examples=25)
@given(
    name=st.text(st.characters(categories=["L"]), min_size=1, max_size=12),
    implicit=st.booleans(),
    undefined=st.booleans(),
    padding=st.sampled_from([0, 40_000]),
)
def test_the_quick_look_at_a_header_finds_what_pydicom_does(name, implicit, undefined, padding):
    nested = item(SeriesInstanceUID="2.25.666", Rows=99, ReferencedImageSequence=[item(InstanceNumber=99)])
    dataset = image(DATA[0, 0], PatientName=name, InstanceNumber=7, DiffusionBValue=800.5)
    dataset.ReferencedSeriesSequence = [nested]
    dataset.OtherPatientIDsSequence = [item(PatientID="other")]
    dataset.private_block(0x0029, "ANY", create=True).add_new(0x10, "OB", bytes(padding))
    for element in dataset.iterall():
        element.is_undefined_length = undefined and element.VR == "SQ"
    if implicit:
        dataset.file_meta.TransferSyntaxUID = uid.ImplicitVRLittleEndian
    with tempfile.TemporaryDirectory() as folder:
        file = save(dataset, Path(folder, "a"))
        fields = quick_fields(file)
        theirs = pydicom.dcmread(file)
    for keyword in ("PatientName", "SeriesInstanceUID", "Rows", "InstanceNumber", "DiffusionBValue"):
        assert str(fields[keyword]) == str(theirs.get(keyword))
    assert fields["OtherPatientIDsSequence"][0].PatientID == "other"


def test_each_scan_of_several_patients_has_a_path_that_opens_it(tmp_path):
    write_slices(tmp_path / "a" / "study" / "t1", DATA[0])
    write_slices(tmp_path / "a" / "study" / "scout", DATA[0], series=2, ImageType=["ORIGINAL", "PRIMARY", "LOCALIZER"])
    write_slices(tmp_path / "b", DATA[1])  # with the same UIDs
    write_slices(tmp_path / "c", DATA[2], series=3)
    write_slices(tmp_path / "c", DATA[3], series=4)
    scans = scans_under(tmp_path)
    assert [path.relative_to(tmp_path).as_posix() for path in scans] == ["a", "b", "c/S3I1", "c/S4I1"]
    for path, expected in zip(scans, DATA, strict=True):
        assert_holds(mg.load(path), expected)


@pytest.mark.parametrize("is_compressed", [True, False])
def test_a_compressed_thumbnail_does_not_displace_the_pixels(tmp_path, is_compressed):
    dataset = pydicom.dcmread(Path(nibabel.__file__).parent / "nicom/tests/data/slicethickness_empty_string.dcm")
    expected = dataset.pixel_array
    if not is_compressed:
        dataset.decompress()
    dataset.save_as(tmp_path / "mip.dcm")
    np.testing.assert_array_equal(read_all(tmp_path)[0].data[0, ::-1], expected)


def test_a_grid_without_its_private_fields_is_refused(case):
    folder = case("uih_grid")
    for file in folder.iterdir():
        dataset = pydicom.dcmread(file)
        dataset.remove_private_tags()
        dataset.save_as(file)
    with pytest.raises(MedGPUError, match="private fields are removed"):
        read_all(folder)
