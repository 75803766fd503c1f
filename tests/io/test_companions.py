"""An image that is saved takes on nothing from the files of another, and harms none."""

import json

import numpy as np
import pytest
from scipy.io import savemat

import napari_medgpu as mg
from napari_medgpu.core.gradients import Gradients
from napari_medgpu.io import load

RUN = np.random.default_rng(0).random((3, 4, 5, 6), np.float32)
TIMED = mg.Volume(RUN, np.eye(4), tr=2, slice_times=[0, 1, 0.5, 1.5])
WEIGHTED = mg.Volume(RUN, np.eye(4), gradients=Gradients([0, 1000, 1000], np.eye(3)))


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


@pytest.mark.parametrize("suffix", [".nii.gz", ".hdr", ".mgz", ".nrrd", ".mif"])
@pytest.mark.parametrize("tr", [None, 3])
def test_an_image_saved_over_another_inherits_nothing(tmp_path, suffix, tr):
    mg.save(TIMED.after("denoised", "denoise.nlmeans"), path := tmp_path / f"a{suffix}")
    sidecar = tmp_path / "a.json"
    fields = json.loads(sidecar.read_text()) if sidecar.exists() else {"SliceTiming": TIMED.slice_times}
    sidecar.write_text(json.dumps(fields | {"FWHM": 6, "SliceEncodingDirection": "k-", "Note": "mine"}))
    mg.save(mg.Volume(RUN + 1, np.eye(4), tr=tr), path)
    again = load(path)
    assert (again.tr, again.slice_times, again.start_time, again.history, again.notes) == (tr, None, None, (), ())
    assert json.loads(sidecar.read_text())["Note"] == "mine"


def test_an_image_saved_over_its_source_keeps_its_description(tmp_path):
    mg.save(TIMED, tmp_path / "a.nii")
    fields = json.loads((tmp_path / "a.json").read_text()) | {"PhaseEncodingDirection": "j-"}
    (tmp_path / "a.json").write_text(json.dumps(fields))
    mg.save(load(tmp_path / "a.nii").with_data(RUN + 1), tmp_path / "a.nii")
    assert json.loads((tmp_path / "a.json").read_text()) == fields


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (TIMED, mg.Volume(RUN, tr=2)),
        (mg.Volume(RUN, tr=2), TIMED),
        (WEIGHTED, mg.Volume(RUN, gradients=Gradients([0, 2000, 2000], np.eye(3)))),
    ],
)
def test_another_image_of_the_same_name_keeps_its_sidecars(tmp_path, first, second):
    mg.save(first, tmp_path / "a.nii.gz")
    before = contents(tmp_path)
    with pytest.raises(mg.MedGPUError, match=r"would share a\.\w+ with a\.nii\.gz"):
        mg.save(second, tmp_path / "a.nii")
    assert contents(tmp_path) == before


@pytest.mark.parametrize("scan", [TIMED, WEIGHTED])
def test_a_copy_and_a_mask_may_lie_beside_a_scan(tmp_path, scan):
    mg.save(scan, tmp_path / "a.nii.gz")
    before = contents(tmp_path)
    mg.save(load(tmp_path / "a.nii.gz"), tmp_path / "a.mif")
    mg.save(load(tmp_path / "a.mif"), tmp_path / "a.nii")
    mg.save(RUN[0] > 0.5, tmp_path / "a.nrrd")
    assert before.items() <= contents(tmp_path).items()


@pytest.mark.parametrize("endings", [(".bval", ".bvec"), (".bvals", ".eddy_rotated_bvecs")])
@pytest.mark.parametrize("values", [RUN, RUN[0]])
def test_gradient_files_are_neither_left_stale_nor_deleted(tmp_path, endings, values):
    mg.save(WEIGHTED, tmp_path / "a.nii")
    for old, new in zip((".bval", ".bvec"), endings, strict=True):
        (tmp_path / f"a{old}").rename(tmp_path / f"a{new}")
    before = contents(tmp_path)
    with pytest.raises(mg.MedGPUError, match="would be taken for the gradients"):
        mg.save(values, tmp_path / "a.nii")
    assert contents(tmp_path) == before


def test_spms_matrix_is_not_left_beside_another_image(tmp_path):
    mg.save(RUN, tmp_path / "a.nii")
    (tmp_path / "a.mat").write_text("1 0 0 0")
    mg.save(RUN, tmp_path / "a.nii")
    savemat(tmp_path / "a.mat", {"mat": np.eye(4)})
    with pytest.raises(mg.MedGPUError, match="SPM would take"):
        mg.save(RUN, tmp_path / "a.nii")


def test_an_image_saved_over_a_results_map_does_not_take_its_meaning(tmp_path):
    mg.save(mg.cluster.kmeans(RUN[0], 2, device="cpu"), tmp_path)
    mg.save(RUN[0], tmp_path / "labels.nii.gz")
    assert load(tmp_path / "labels.nii.gz").known.kind == "image"


@pytest.mark.parametrize("encoding", ["cp1252", "utf-8", "utf-8-sig", "utf-16"])
def test_a_sidecar_is_read_in_any_encoding_and_keeps_its_letters(tmp_path, encoding):
    mg.save(RUN, tmp_path / "a.nii")
    fields = {"InstitutionName": "Universitätsklinikum Köln", "RepetitionTime": 2, "SliceTiming": [0, 1, 0.5, 1.5]}
    (tmp_path / "a.json").write_text(json.dumps(fields, ensure_ascii=False), encoding)
    run = load(tmp_path / "a.nii")
    assert (run.tr, run.slice_times, run.notes) == (2, (0, 1, 0.5, 1.5), ())
    mg.save(run.with_data(RUN, tr=3), tmp_path / "a.nii")
    assert json.loads((tmp_path / "a.json").read_bytes()) == fields | {"RepetitionTime": 3}
