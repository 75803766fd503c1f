"""`medgpu convert`."""

import gzip
import json
from pathlib import Path

import nibabel
import numpy as np
import pytest
from support.dicom import AXIAL, SECRETS, mosaic, save, write_slices

import napari_medgpu as mg
from napari_medgpu.denoise.axes import told_by_file

DATA = np.random.default_rng(0).integers(0, 4000, (3, 4, 6, 8)).astype(np.int16)
FOLDER = "Müller Zoë Q7041985"


def names_in(folder):
    return sorted(file.name for file in Path(folder).iterdir())


@pytest.fixture
def study(tmp_path):
    """A CT and a diffusion scan, in a folder and under descriptions that name the patient."""
    write_slices(tmp_path / FOLDER, DATA[0], series=2, Modality="CT", RescaleIntercept=-1024, SeriesDescription="Head")
    for t, direction in enumerate([None, (1, 0, 0), (0, 0.6, 0.8)]):
        csa = {"B_value": [1000], "DiffusionGradientDirection": direction} if direction else {"B_value": [0]}
        named = {"SeriesDescription": "DTI Mueller", "ProtocolName": "Zoë", "ImageComments": "Muller", "series": 11}
        dataset = mosaic(DATA[t], number=t + 1, csa=csa, slice_times=[0, 1, 0.5, 1.5], **named)
        save(dataset, tmp_path / FOLDER / "mr" / f"MULLER.{t}.IMA")


def test_each_series_gets_a_file_with_its_sidecars_and_nothing_names_the_patient(medgpu, study):
    code, out, err = medgpu("convert", FOLDER, "out")
    assert code == 0 and "wrote CT_2_Head.nii.gz: 8x6x4, int16" in out
    expected = ["CT_2_Head.json", "CT_2_Head.nii.gz", "MR_11.bval", "MR_11.bvec", "MR_11.json", "MR_11.nii.gz"]
    assert names_in("out") == expected
    np.testing.assert_array_equal(np.asarray(nibabel.load("out/CT_2_Head.nii.gz").dataobj).T, DATA[0, :, ::-1] - 1024)
    np.testing.assert_array_equal(np.loadtxt("out/MR_11.bval"), [0, 1000, 1000])
    np.testing.assert_allclose(np.loadtxt("out/MR_11.bvec").T, [[0, 0, 0], [1, 0, 0], [0, -0.6, 0.8]], atol=1e-5)
    wanted = {"RepetitionTime": 2, "EchoTime": 0.03, "SliceTiming": [0, 1, 0.5, 1.5], "Manufacturer": "Siemens"}
    assert json.loads(Path("out/MR_11.json").read_text()).items() >= wanted.items()
    contents = [(gzip.decompress if "gz" in name else bytes)(Path("out", name).read_bytes()) for name in expected]
    text = (b"".join(contents).decode(errors="replace") + out + err).casefold()
    assert [secret for secret in (*SECRETS, "20240131", "2.25.") if secret in text] == []


def test_a_file_name_serves_several_series_or_the_one_asked_for(medgpu, study):
    assert medgpu("convert", FOLDER, "all/scan.nii").code == 0
    assert [name for name in names_in("all") if "nii" in name] == ["scan_CT_2_Head.nii", "scan_MR_11.nii"]
    assert medgpu("convert", FOLDER, "one/scan.nii", "--series", "2").code == 0
    assert names_in("one") == ["scan.json", "scan.nii"] and mg.load("one/scan.nii").shape == DATA.shape[1:]
    code, _, err = medgpu("convert", FOLDER, "none.nii", "--series", "3")
    assert code == 2 and "CT 2 Head" in err and "Zoë" not in err


def test_a_cine_scan_stays_cyclic(medgpu):
    for t, frame in enumerate(DATA):
        write_slices("in", frame, first=4 * t, TriggerTime=50 * t, CardiacNumberOfImages=3, RepetitionTime=3)
    assert medgpu("convert in cine.nii").code == 0
    volume = mg.load("cine.nii")
    assert volume.tr == 0.05 and volume.notes == () and told_by_file(volume) == "cyclic"


def test_a_sidecar_keeps_its_useful_fields_and_is_itself_never_changed(medgpu):
    nibabel.MGHImage(DATA.T, AXIAL).to_filename("scan.mgz")
    kept = {"RepetitionTime": 2, "EchoTime": 0.03, "PhaseEncodingDirection": "j-", "TaskName": "rest"}
    private = {"PatientName": "Müller", "SequenceName": "muller1", "InstitutionName": "A", "PatientWeight": 60}
    Path("scan.json").write_text(text := json.dumps(kept | private))
    assert medgpu("convert scan.mgz other.nii").code == medgpu("convert scan.mgz scan.nii").code == 0
    fields = json.loads(Path("other.json").read_text())
    assert fields.items() >= kept.items() and not fields.keys() & private.keys()
    assert Path("scan.json").read_text() == text
    np.testing.assert_array_equal(nibabel.load("other.nii").dataobj, DATA.T)
    np.testing.assert_allclose(nibabel.load("other.nii").affine, AXIAL)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("scan.nii scan.nii", "is an input"),
        ("scan.nii out.png", "Cannot tell the format"),
        ("scan.nii out.nii --device tpu", "device must be"),
        ("absent out.nii", "does not exist"),
        ("gap out", "missing 1 slice"),
    ],
)
def test_a_fault_is_one_line_and_writes_nothing(medgpu, arguments, message):
    nibabel.Nifti1Image(DATA.T, AXIAL).to_filename("scan.nii")
    write_slices("gap", DATA[0])[1].unlink()
    code, _, err = medgpu(f"convert {arguments}")
    assert code == 2 and message in err and err.count("\n") == 1 and names_in(".") == ["gap", "scan.nii"]


def test_another_patients_series_of_the_same_name_is_not_replaced(medgpu):
    write_slices("first", DATA[0])
    write_slices("second", DATA[1])
    assert [medgpu("convert first out --device cpu").code for _ in range(2)] == [0, 0]
    code, _, err = medgpu("convert second out")
    assert code == 2 and "holds another image" in err
    np.testing.assert_array_equal(np.asarray(nibabel.load("out/MR_1.nii.gz").dataobj).T, DATA[0, :, ::-1])
    assert medgpu("convert second out/MR_1.nii.gz").code == 0


def test_a_sidecar_keeps_the_users_fields_and_loses_those_of_a_replaced_scan(medgpu):
    write_slices("first", DATA[0], FlipAngle=12)
    write_slices("second", DATA[1])
    own = {"IntendedFor": "func/run.nii", "TaskName": "rest"}
    measured = {"TotalReadoutTime": 0.05}
    Path("a.json").write_text(json.dumps(own | measured))
    for name in ("a.nii", "a.nii"):
        assert medgpu("convert", "first", name).code == 0
        assert json.loads(Path("a.json").read_text()).items() >= (own | measured | {"FlipAngle": 12}).items()
    assert medgpu("convert second a.nii").code == 0
    fields = json.loads(Path("a.json").read_text())
    assert fields.items() >= own.items() and not fields.keys() & {"FlipAngle", "TotalReadoutTime"}


def test_another_images_sidecar_and_other_json_files_are_not_replaced(medgpu):
    write_slices("first", DATA[0], FlipAngle=12)
    write_slices("second", DATA[1], FlipAngle=90)
    assert medgpu("convert first a.nii").code == medgpu("convert first a.mif").code == 0
    Path("b.json").write_text("[1, 2]")
    for name, message in (("a", "another image"), ("b", "no sidecar")):
        before = Path(f"{name}.json").read_text()
        code, _, err = medgpu(f"convert second {name}.nii.gz")
        assert code == 2 and message in err and Path(f"{name}.json").read_text() == before


@pytest.mark.parametrize("name", ["copy.nii", "copy.mgz", "copy.nrrd"])
def test_the_history_survives_converting(medgpu, name):
    mg.save(mg.filters.smooth(mg.Volume(np.ones((4, 5, 6), np.float32), np.eye(4)), 3, device="cpu"), "smooth.nii")
    assert medgpu("convert", "smooth.nii", name).code == 0
    assert mg.load(name).known.smoothed_mm == 3
