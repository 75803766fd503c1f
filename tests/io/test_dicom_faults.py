"""Incomplete and damaged DICOM, files that are still being written, and the patient's privacy."""

import logging
import tempfile
import traceback
import warnings
from pathlib import Path

import numpy as np
import pydicom
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydicom import uid
from pydicom.encaps import encapsulate
from support.dicom import AXIAL, SECRETS, enhanced, image, mosaic, save, write_slices

from napari_medgpu.core.volume import Volume
from napari_medgpu.errors import MedGPUError
from napari_medgpu.io.dicom import converter, frames, is_dicom, read_all
from napari_medgpu.io.dicom.live import Foreign, Unfinished, read_exported

DATA = np.random.default_rng(0).integers(0, 4000, (8, 4, 6)).astype(np.uint16)


def with_undefined_lengths(dataset):
    for element in dataset.iterall():
        if element.VR == "SQ":
            element.is_undefined_length = True
            for item in element.value:
                item.is_undefined_length_sequence_item = True
    return dataset


FORMS = {
    "mosaic": lambda: mosaic(DATA),
    "enhanced": lambda: enhanced(DATA),
    "undefined lengths": lambda: with_undefined_lengths(enhanced(DATA)),
}


@pytest.mark.parametrize(
    ("at", "message"),
    [
        ([0, 1, 2, 4, 5, 6], "missing 1 slice: .* 3 mm apart, but a gap of 6 mm follows slice 3"),
        ([0, 3, 4, 5, 7], "missing 3 slices"),
        ([0, 1, 3], "missing 1 slice"),
        ([0, 1, 2.4, 3, 4], "unevenly spaced, from 1.8 to 4.2 mm"),
        ([0, 1, 2, 0, 1], "incomplete: some of its 3 slices have 2 images, and others only 1"),
    ],
)
def test_slices_that_fit_no_grid_are_refused(tmp_path, at, message):
    write_slices(tmp_path, DATA[: len(at)], at=at)
    with pytest.raises(MedGPUError, match=message):
        read_all(tmp_path)


def test_thin_and_thick_slices_open_as_slabs_each_in_its_place(tmp_path):
    write_slices(tmp_path, DATA, at=[0, 1, 2, 3, 4.5, 6.5, 8.5, 10.5])
    thin, thick = read_all(tmp_path)
    coarser = AXIAL @ [[1, 0, 0, 0], [0, 1, 0, 0], [0, 0, 2, 4.5], [0, 0, 0, 1]]
    np.testing.assert_array_equal(thin.data_on_grid_of(Volume(DATA[:4], AXIAL)), DATA[:4])
    np.testing.assert_array_equal(thick.data_on_grid_of(Volume(DATA[4:], coarser)), DATA[4:])
    assert "unevenly spaced" in thin.notes[0]


def test_losing_every_other_slice_is_noticed(tmp_path):
    write_slices(tmp_path, DATA[:3])[1].unlink()
    assert "seem to be missing" in read_all(tmp_path)[0].notes[0]


@pytest.mark.parametrize("write", [mosaic, enhanced])
def test_a_run_with_a_missing_volume_has_no_tr(tmp_path, write):
    for number in (1, 2, 4, 5):
        save(write(DATA, number=number), tmp_path / str(number))
    (volume,) = read_all(tmp_path)
    assert volume.tr is None and "missing 1 volume" in volume.notes[0]


def test_a_truncated_slice_spoils_its_own_series_alone(tmp_path):
    last = write_slices(tmp_path, DATA)[-1]
    last.write_bytes(last.read_bytes()[:-10])
    with pytest.raises(MedGPUError, match="Image 8 of DICOM series MR 1 is truncated"):
        read_all(tmp_path)
    write_slices(tmp_path, DATA, series=2)
    (volume,) = read_all(tmp_path)
    assert volume.name == "MR 2" and "Image 8 of DICOM series MR 1 is truncated" in volume.notes[0]


def test_a_last_slice_cut_at_any_byte_is_never_dropped_in_silence(tmp_path):
    last = write_slices(tmp_path, DATA[:3], Modality="CT")[-1]
    whole = last.read_bytes()
    for size in range(0, len(whole), 7):
        last.write_bytes(whole[:size])
        try:
            assert "may lack images" in read_all(tmp_path)[0].notes[0], size
        except MedGPUError as error:
            assert "truncated" in str(error), size


@pytest.mark.parametrize("compressed", [False, True])
def test_a_header_that_claims_terabytes_is_refused(tmp_path, compressed):
    dataset = image(DATA[0], Rows=65535, Columns=65535, NumberOfFrames=2000)
    if compressed:
        dataset.file_meta.TransferSyntaxUID = uid.JPEG2000Lossless
        dataset.add_new("PixelData", "OB", encapsulate([bytes(20_000)]))
    with pytest.raises(MedGPUError, match=r"claims 65535x65535x2000 pixels \(17.2 TB\)"):
        read_all(save(dataset, tmp_path / "a"))


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"ImageOrientationPatient": [1, 0, 0, 1, 0, 0]}, "impossible orientation"),
        ({"PixelSpacing": [-1, 1]}, "impossible orientation, position or pixel size"),
        ({"ImageType": ["ORIGINAL", "PRIMARY", "MOSAIC"]}, "does not say how many slices"),
        ({"PhotometricInterpretation": "PALETTE COLOR"}, "pixels that are damaged"),
        ({"SOPClassUID": uid.BasicTextSRStorage, "PixelData": None, "BitsAllocated": None}, "holds no DICOM images"),
    ],
)
def test_what_is_no_scan_is_explained(tmp_path, fields, message):
    write_slices(tmp_path, DATA[:1], **fields)
    with pytest.raises(MedGPUError, match=message):
        read_all(tmp_path)


@settings(max_examples=80)
@given(
    form=st.sampled_from(list(FORMS)),
    changes=st.lists(st.tuples(st.integers(132, 10_000), st.integers(0, 255)), min_size=1, max_size=4),
)
def test_changed_bytes_give_a_scan_or_a_message(form, changes):
    with tempfile.TemporaryDirectory() as folder:
        dataset = FORMS[form]()
        dataset.Modality, dataset.SOPInstanceUID = "CT", "2.25.1"
        file = save(dataset, Path(folder, "a"))
        content = bytearray(file.read_bytes())
        for place, value in changes:
            content[132 + place % (len(content) - 132)] = value
        file.write_bytes(content)
        for read in (read_all, lambda path: [read_exported(path).volume]):
            try:
                assert all(np.isfinite(volume.affine).all() for volume in read(file))
            except MedGPUError as error:
                assert "\n" not in str(error)


@given(st.binary(max_size=300))
def test_any_bytes_are_parsed_or_refused_as_a_sequence(content):
    try:
        assert isinstance(frames.pick(b"\xfe\xff\0\xe0\xff\xff\xff\xff" + content), list)
    except ValueError as error:
        assert str(error) == "a damaged sequence"


def test_the_fields_picked_from_real_frames_are_those_that_pydicom_reads(data):
    file = data("files/dicom/enh_xa10/6_2.dcm")
    with file.open("rb") as stream:
        picked = frames.fields_of(frames.read_file(stream, 1000), "PerFrameFunctionalGroupsSequence")
    for own, groups in zip(picked, pydicom.dcmread(file).PerFrameFunctionalGroupsSequence, strict=True):
        assert list(map(float, own["ImagePositionPatient"])) == groups.PlanePositionSequence[0].ImagePositionPatient
        assert own["EffectiveEchoTime"] == groups.MREchoSequence[0].EffectiveEchoTime
        assert float(own[frames.SIEMENS_TIME]) == groups[0x002111FE][0][0x00211104].value


@pytest.mark.parametrize("name", ["mosaic_ax", "mosaic_sag", "enh_xa10"])
def test_an_exported_file_is_a_frame_of_its_series(data, name):
    (run,) = read_all(data(f"files/dicom/{name}"))
    files = [read_exported(file) for file in sorted(data(f"files/dicom/{name}").iterdir())]
    np.testing.assert_array_equal([file.volume.data for file in files], run.data)
    np.testing.assert_allclose(files[1].volume.affine, run.affine, atol=1e-9)
    np.testing.assert_allclose(files[1].volume.slice_times, run.slice_times, atol=0.003)
    assert [file.instance for file in files] == list(range(1, run.n_frames + 1))
    assert files[0].volume.tr == run.tr and len({file.series for file in files}) == 1


@pytest.mark.parametrize("form", FORMS)
def test_a_file_is_unfinished_until_its_last_byte(tmp_path, form):
    whole = save(FORMS[form](), tmp_path / "a").read_bytes()
    for content in (bytes(len(whole)), *(whole[:size] for size in (*range(0, len(whole), 11), len(whole) - 1))):
        (tmp_path / "a").write_bytes(content)
        with pytest.raises(Unfinished):
            read_exported(tmp_path / "a")
    (tmp_path / "a").write_bytes(whole)
    assert read_exported(tmp_path / "a").volume.shape == DATA.shape


def test_what_is_no_single_volume_is_foreign(tmp_path):
    (tmp_path / "log").write_text("a line of text\n" * 20)
    files = [tmp_path / "log", *write_slices(tmp_path, DATA[:1]), save(enhanced(np.stack([DATA] * 2)), tmp_path / "a")]
    for file in files:
        with pytest.raises(Foreign):
            read_exported(file)


@given(st.text(max_size=300))
def test_text_is_not_taken_for_dicom(text):
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "a.dcm").write_bytes(("#" + text).encode(errors="replace").ljust(200))
        assert not is_dicom(Path(folder)) and not is_dicom(Path(folder, "absent"))


@pytest.mark.parametrize(
    ("name", "description", "is_kept"),
    [
        ("Müller^Zoë", "T1 MUELLER", False),
        ("Müller^Zoë", "zoe_rest", False),
        ("Müller^Zoë", "t1muller", False),
        ("Müller^Zoë", "scan q704-1985", False),
        ("Müller^Zoë", "scan 7041985", False),
        ("Müller^Zoë", "born 1961-04-12", False),
        ("Li^Bo", "T2_Li", False),
        ("Li^Bo", "BoLi", False),
        ("山田^太郎", "頭部山田", False),
        ("김^민수", "뇌김", False),
        ("Li^Bo", "bold slices", True),
        ("Müller^Zoë", "T1 mprage", True),
    ],
)
def test_a_description_that_names_the_patient_is_dropped(tmp_path, name, description, is_kept):
    fields = {"SeriesDescription": description, "SequenceName": description[:16], "PatientName": name}
    write_slices(tmp_path, DATA[:2], **fields)
    (volume,) = read_all(tmp_path)
    assert volume.name == (f"MR 1 {description}" if is_kept else "MR 1")
    assert (description in volume.header.acquisition.values()) == is_kept


def test_the_patient_reaches_no_message_log_or_temporary_file(tmp_path, monkeypatch, capfd, caplog):
    folder, scratch, said = tmp_path / "Müller_Zoë_Q7041985", tmp_path / "scratch", []
    scratch.mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(scratch))
    for number in (1, 2, 3):
        file = save(mosaic(DATA, number=number, ProtocolName="Mueller"), folder / f"MULLER_ZOE.MR.{number}.IMA")
        file.write_bytes(file.read_bytes().replace(b"2.25.7", b"Muller").replace(b"ISO_IR 192", b"Mueller Zo"))
    whole = file.read_bytes()
    with warnings.catch_warnings(record=True) as caught, caplog.at_level(logging.DEBUG):
        warnings.simplefilter("always")
        for size in (len(whole), len(whole) - 5, 400, 140, 0):
            file.write_bytes(whole[:size])
            for path in (folder, file):
                try:
                    said += [(volume, volume.notes, volume.header) for volume in read_all(path)]
                except MedGPUError as error:
                    said += traceback.format_exception(error)
    text = str([said, [str(warning.message) for warning in caught], caplog.text, capfd.readouterr()]).casefold()
    assert "truncated" in text and "mr 1" in text and [secret for secret in SECRETS if secret in text] == []
    assert list(scratch.iterdir()) == []


def test_a_scan_opens_even_where_dcm2niix_cannot_run(tmp_path, monkeypatch):
    monkeypatch.setattr(converter.dcm2niix, "bin", str(tmp_path / "absent"))
    for number in (1, 2):
        save(mosaic(DATA, number=number, slice_times=np.arange(8) / 4), tmp_path / str(number))
    (volume,) = read_all(tmp_path)
    assert volume.tr == 2 and volume.slice_times == tuple(np.arange(8) / 4)
