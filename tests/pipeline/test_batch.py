import hashlib
import json
import os
import shutil
from pathlib import Path

import locket
import numpy as np
import pytest
from support.cohorts import read_image, write_dwi, write_image, write_table
from support.dicom import write_slices

import napari_medgpu as mg
from napari_medgpu.pipeline.revisions import is_outdated, revisions_of
from napari_medgpu.pipeline.steps import Step

TENSOR = ("--run", "fit tensor")


def dataset(count=3):
    return [write_dwi(f"study/sub-{n}/dwi/sub-{n}_dwi.nii.gz", n * 3e-4) for n in range(1, count + 1)]


def md_of(start):
    return float(read_image(f"out/{start}_md.nii.gz").max())


def redone(batch, *arguments):
    """The scans whose maps a batch writes anew."""

    def times():
        return {path.parts[1]: path.stat().st_mtime_ns for path in Path("out").rglob("*_ad.nii.gz")}

    before = times()
    assert batch(*arguments).code == 0
    return sorted(subject for subject, time in times().items() if time != before.get(subject))


def test_a_dataset_becomes_derivatives_with_provenance(batch):
    scans = {"sub-1_ses-a_run-1": 4e-4, "sub-1_ses-a_run-2": 6e-4, "sub-1_ses-b": 8e-4, "sub-2_ses-a": 1e-3}
    for name, md in scans.items():
        write_dwi(f"study/{name[:5]}/{name[6:11]}/dwi/{name}_dwi.nii.gz", md, table=False)
    write_table("study/dwi")
    np.savetxt("study/sub-2/sub-2_dwi.bval", np.loadtxt("study/dwi.bval")[None] * 2)  # the nearest file holds
    write_image("study/sub-1/ses-a/anat/sub-1_ses-a_T1w.nii.gz", np.ones((4, 4, 4), np.int16))
    write_dwi("study/derivatives/old/sub-9/dwi/sub-9_dwi.nii.gz")

    outcome = batch("study", *TENSOR)
    assert (outcome.code, outcome.err) == (0, "")
    assert list(outcome.rows) == list(scans)
    for name, md in (scans | {"sub-2_ses-a": 5e-4}).items():
        assert md_of(f"{name[:5]}/{name[6:11]}/dwi/{name}") == pytest.approx(md, rel=1e-3)
        row = outcome.rows[name]
        assert (row["subject"], row["status"], row["voxels"]) == (name[:5], "ok", "120")
        assert float(row["median_md"]) == pytest.approx(md, rel=1e-3)
        assert float(row["seconds"]) > float(row["compute_seconds"]) > 0
    description = json.loads(Path("out/dataset_description.json").read_text())
    assert (description["DatasetType"], description["GeneratedBy"][0]["Version"]) == ("derivative", mg.__version__)
    record = json.loads(Path("out/sub-2/ses-a/dwi/sub-2_ses-a_provenance.json").read_text())
    assert {Path(source["path"]).name: source["sha256"] for source in record["sources"]} == {
        Path(file).name: hashlib.sha256(Path("study", file).read_bytes()).hexdigest()
        for file in ("sub-2/ses-a/dwi/sub-2_ses-a_dwi.nii.gz", "sub-2/sub-2_dwi.bval", "dwi.bvec")
    }
    assert {*record["files"], "sub-2_ses-a_provenance.json"} == {
        path.name for path in Path("out/sub-2/ses-a/dwi").iterdir()
    }
    assert record["maps"]["md"]["file"] == "sub-2_ses-a_md.nii.gz"
    assert "4 ok (4 done before" in batch("study", "--settings", "out/code/settings.json").out


def test_bad_subjects_are_reported_and_the_rest_go_on(batch):
    scans = dataset(5)
    scans[0].write_bytes(scans[0].read_bytes()[:150])
    Path("study/sub-2/dwi/sub-2_dwi.bvec").unlink()
    scans[2].unlink()
    write_dwi("study/sub-4/dwi/sub-4_dwi.nii")
    outcome = batch("study", "gone.nii", *TENSOR)
    rows = [line.split("\t") for line in Path("out/summary.tsv").read_text().splitlines()[1:]]
    assert [row[2] for row in rows] == ["failed", "failed", "failed", "ok", "failed", "ok", "failed"]
    for row, cause in zip(rows, ["truncated", "bvec", "no *_dwi", "n/a", "names of", "n/a", "not exist"], strict=True):
        assert cause in row[-2]
    assert (outcome.code, outcome.err.count("failed: ")) == (1, 5)
    assert sorted(path.name for path in Path("out").glob("sub-*")) == ["sub-4", "sub-5"]


def test_only_what_is_unfinished_or_changed_is_done_again(batch):
    scans = dataset()
    assert redone(batch, "study", *TENSOR) == ["sub-1", "sub-2", "sub-3"]
    assert redone(batch, "study", "--run", "fit tensor --noise auto") == []  # that is the default
    scans[0].touch()
    shutil.move("study", "moved")
    assert redone(batch, "moved", *TENSOR) == []
    shutil.move("moved", "study")

    table = Path("study/sub-2/dwi/sub-2_dwi.bval")
    status = table.stat()
    write_table(table.with_suffix(""), 2)
    os.utime(table, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert table.stat().st_size == status.st_size
    write_dwi(scans[2], 2e-4)
    assert redone(batch, "study", *TENSOR) == ["sub-2", "sub-3"]
    assert (md_of("sub-2/dwi/sub-2"), md_of("sub-3/dwi/sub-3")) == pytest.approx((3e-4, 2e-4), rel=1e-3)

    cut = Path("out/sub-1/dwi/sub-1_fa.nii.gz")
    cut.write_bytes(cut.read_bytes()[:40])
    Path("out/sub-3/dwi/sub-3_md.nii.gz").unlink()
    assert redone(batch, "study", *TENSOR) == ["sub-1", "sub-3"]
    Path("out/sub-2/dwi/sub-2_provenance.json").write_text('{"format": 1, "comp')
    assert redone(batch, "study", *TENSOR) == ["sub-2"]

    assert len(redone(batch, "study", "--run", "fit tensor --keep predicted")) == 3
    assert len(list(Path("out").rglob("*predicted.nii.gz"))) == 3
    assert len(redone(batch, "study", *TENSOR)) == 3
    assert not list(Path("out").rglob("*predicted*"))


def test_settings_that_fail_cost_no_earlier_result(batch):
    dataset(1)
    batch("study", *TENSOR)
    row = batch("study", "--run", "fit tensor --shells 3000").rows["sub-1"]
    assert row["status"] == "failed"
    assert "no shell" in row["error"]
    assert "earlier batch" in row["error"]
    assert "had other settings" in batch("study", *TENSOR).err
    assert batch("study", *TENSOR).err == ""
    assert redone(batch, "study", *TENSOR) == []


def output_files():
    return {path: path.read_bytes() for path in Path("out").rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["study", "--run", "smooth --fwhm 4"], "holds another analysis: dmri.fit 'tensor'"),
        (["study", "--run", "fit kurtosis"], "holds another analysis"),
        (["study", "--run", "denoise, fit tensor"], "holds another analysis"),
        (["study/sub-1", "--run", "fit tensor --noise rician"], "such as sub-2, whose results were made with other"),
        (["study/sub-3", "--run", "fit tensor --noise rician"], "2 other scan(s)"),
    ],
)
def test_another_analysis_or_a_mixed_cohort_is_refused_and_changes_no_file(batch, arguments, message):
    dataset(2)
    batch("study", *TENSOR)
    dataset(3)
    before = output_files()
    outcome = batch(*arguments)
    assert outcome.code == 2 and message in outcome.err and output_files() == before


def test_one_subject_may_be_redone_with_its_own_facts(batch):
    dataset(2)
    batch("study", *TENSOR)
    assert redone(batch, "study/sub-1", "--run", "fit tensor --drop 5") == ["sub-1"]


def test_a_cohort_that_a_failure_leaves_mixed_is_refused_by_a_group_test(batch):
    scans = dataset()
    batch("study", "--run", "smooth --fwhm 3, fit tensor")
    scans[2].write_bytes(b"cut")
    assert batch("study", "--run", "smooth --fwhm 5, fit tensor").code == 1
    with pytest.raises(mg.MedGPUError, match="is 3 for sub-3_md, but 5"):
        mg.fmri.group_test(sorted(Path("out").rglob("*_md.nii.gz")), device="cpu")


def test_a_file_that_no_batch_wrote_is_not_replaced(batch):
    dataset(1)
    own = write_image("out/sub-1/dwi/sub-1_fa.nii.gz", np.ones((2, 2, 2), np.uint8))
    before = own.read_bytes()
    assert "listed by no provenance file" in batch("study", *TENSOR).rows["sub-1"]["error"]
    assert list(own.parent.iterdir()) == [own] and own.read_bytes() == before


def test_a_scan_that_reaches_no_worker_is_told_of_its_earlier_files(batch):
    dataset(1)
    batch("study", *TENSOR)
    dataset(2)
    rows = batch("study", *TENSOR, "--mask", "{folder}/{base}_mask.nii").rows
    assert [row["status"] for row in rows.values()] == ["failed", "failed"]
    assert ["earlier batch" in row["error"] for row in rows.values()] == [True, False]


def test_each_subject_has_its_own_mask(batch):
    dataset()
    for n in (1, 2):
        mask = (np.arange(120) < 10 * n).reshape(6, 5, 4).astype(np.uint8)
        write_image(f"masks/sub-{n}_brain.nii.gz", mask)
    arguments = ("study", *TENSOR, "--mask", "masks/sub-{sub}_*.nii.gz")
    rows = batch(*arguments).rows
    assert [row["voxels"] for row in rows.values()] == ["10", "20", "n/a"]
    assert "masks/sub-3_*.nii.gz, which is this scan's mask, does not exist" in rows["sub-3"]["error"]
    for n in (2, 3):
        write_image(f"masks/sub-{n}_brain.nii.gz", np.ones((6, 5, 4), np.uint8))
    assert redone(batch, *arguments) == ["sub-2", "sub-3"]


def test_the_brain_is_found_in_each_scan(batch):
    values = read_image(write_dwi("a.nii", shape=(16, 16, 12)))
    head = np.pad(np.ones((8, 8, 6)), [(4, 4), (4, 4), (3, 3)], constant_values=0.01)
    write_image("a.nii", (values * head[..., None]).astype(np.float32))
    assert batch("a.nii", *TENSOR, "--mask", "auto").rows["sub-a"]["voxels"] == str(8 * 8 * 6)


def test_denoising_then_fitting_gives_what_the_functions_give(batch):
    scan = write_dwi("study/sub-1/dwi/sub-1_dwi.nii.gz", shape=(12, 12, 8), noise=20)
    expected = mg.dmri.fit(mg.denoise.adaptive(scan, strength=0.8, device="cpu"), "tensor", device="cpu")["fa"]
    row = batch("study", "--run", "denoise --strength 0.8, fit tensor").rows["sub-1"]
    np.testing.assert_allclose(read_image("out/sub-1/dwi/sub-1_fa.nii.gz").T, expected.data, atol=1e-5)
    assert float(row["sigma"]) == pytest.approx(20, rel=0.2)

    shutil.rmtree("out")
    batch("study", "--run", "denoise --strength 0.8")  # a filter's output is a dataset again, with its gradients
    shutil.move("out", "denoised")
    assert Path("denoised/sub-1/dwi/sub-1_desc-denoised_dwi.bvec").exists()
    batch("denoised", *TENSOR)
    np.testing.assert_allclose(read_image("out/sub-1/dwi/sub-1_desc-denoised_fa.nii.gz").T, expected.data, atol=1e-4)


def test_preprocessing_then_the_subject_test_inherits_events_and_timing(batch):
    x, y, z = np.ogrid[-8:8, -8:8, -6:6]
    head = 1000 / (1 + np.exp(np.sqrt(x**2 + y**2 / 1.3 + 2 * z**2) - 6))
    run = head[..., None] + np.random.default_rng(0).normal(0, 2, (16, 16, 12, 60))
    run[8, 9, 6] += 20 * ((np.arange(60) - 2) % 20 >= 10)
    scan = write_image("study/sub-1/func/sub-1_task-tap_bold.nii.gz", run.astype(np.float32))
    write_image("study/sub-1/func/sub-1_task-rest_bold.nii.gz", run.astype(np.float32))
    Path("study/task-tap_bold.json").write_text('{"RepetitionTime": 2}')
    events = Path("study/task-tap_events.tsv")
    events.write_text("onset\tduration\ttrial_type\n" + "".join(f"{t}\t20\ttap\n" for t in (20, 60, 100)))

    rows = batch("study", "--run", "preprocess", "--run", "subject -n 50 --fwhm 0 --confounds motion").rows
    assert rows["sub-1_task-tap"]["status"] == "ok", rows
    assert "no events.tsv" in rows["sub-1_task-rest"]["error"]
    first = mg.fmri.preprocess(scan, steps=["slice-timing", "motion"], device="cpu")
    options = {"mask": first["mask"], "confounds": first.tables["motion"], "fwhm": 0, "n_permutations": 50}
    expected = mg.fmri.subject_test(first["bold"], events, **options, device="cpu")
    for name, file in (("t", "t"), ("p_fwe", "pFwe")):
        written = read_image(f"out/sub-1/func/sub-1_task-tap_{file}.nii.gz")
        np.testing.assert_allclose(written.T, expected[name].data, atol=1e-3)
    assert written[8, 9, 6] == pytest.approx(1 / 50)
    assert Path("out/sub-1/func/sub-1_task-tap_motion.tsv").exists()


def test_files_of_one_name_are_told_apart_by_their_folders(batch):
    for name, md in (("100307", 5e-4), ("=1+1 é", 7e-4)):
        write_dwi(f"{name}/Diffusion/data.nii.gz", md, table=False)
        write_table(f"{name}/Diffusion/table")
    Path("scans.txt").write_text(
        '\ufeff# two\r\n100307/Diffusion/data.nii.gz\r\n\r\n"=1+1 é/*/data.nii.gz" \r\n', "utf-8"
    )
    outcome = batch("scans.txt", "--run", "fit tensor --bvals {folder}/table.bval --bvecs {folder}/table.bvec")
    assert list(outcome.rows) == ["sub-100307", "sub-11E"]
    assert (md_of("sub-100307/sub-100307"), md_of("sub-11E/sub-11E")) == pytest.approx((5e-4, 7e-4), rel=1e-3)


def test_a_scan_keeps_its_label_as_the_cohort_grows(batch):
    assert list(batch(write_dwi("a/dwi.nii"), *TENSOR).rows) == ["sub-dwi"]
    write_dwi("b/dwi.nii")
    assert redone(batch, "*/dwi.nii", *TENSOR) == ["sub-b"]


def test_a_filtered_scan_has_the_sidecar_that_bids_asks_for(batch):
    write_image("study/sub-1/func/sub-1_task-a_bold.nii", np.ones((4, 4, 3, 5), np.float32), tr=2)
    known = {"TaskName": "a", "PhaseEncodingDirection": "j-", "SliceTiming": [0, 1, 0.5]}
    Path("study/task-a_bold.json").write_text(json.dumps(known | {"PatientName": "Doe"}))
    sidecar = Path("out/sub-1/func/sub-1_task-a_desc-smoothed_bold.json")
    batch("study", "--run", "smooth --fwhm 3")
    assert json.loads(sidecar.read_text()) == known | {"RepetitionTime": 2, "SkullStripped": False}
    Path("study/sub-1/sub-1_task-a_bold.json").write_text('{"EchoTime": 0.03}')
    batch("study", "--run", "smooth --fwhm 3")
    assert json.loads(sidecar.read_text())["EchoTime"] == 0.03
    batch("study", "--run", "smooth --fwhm 3", "--mask", write_image("mask.nii", np.ones((4, 4, 3), np.uint8)))
    assert json.loads(sidecar.read_text())["SkullStripped"] is True


RECORD_OF_FORMAT_1 = """{
  "format": 1, "scan": "/then/sub-1_dwi.nii", "complete": true, "files": {"sub-1_fa.nii.gz": 2},
  "steps": [], "maps": {},
  "settings": [{"operator": "dmri.fit", "options": {"model": "tensor", "noise": "rician"}}],
  "sources": [{"path": "/then/sub-1_dwi.nii", "bytes": 3, "modified": 1, "changed": 1,
               "sha256": "ba7816bf8f01cfea414140de5dae2223b00361a396177a9cb410ff61f20015ad"}],
  "row": {"status": "ok", "seconds": 1.5, "median_fa": 0.25}
}"""
SETTINGS_OF_FORMAT_1 = """{
  "format": 1, "steps": [{"operator": "dmri.fit", "options": {"model": "tensor", "noise": "rician"}}]
}"""


def test_a_batch_of_format_1_is_resumed_and_a_later_one_is_left_alone(batch):
    Path("out/sub-1/dwi").mkdir(parents=True)
    record = Path("out/sub-1/dwi/sub-1_provenance.json")
    files = {"sub-1_dwi.nii": "abc", "s.json": SETTINGS_OF_FORMAT_1, "out/sub-1/dwi/sub-1_fa.nii.gz": "fa"}
    for name, text in (files | {record: RECORD_OF_FORMAT_1}).items():
        Path(name).write_text(text)
    assert batch("sub-1_dwi.nii", "--settings", "s.json").rows["sub-1"]["median_fa"] == "0.25"
    record.write_text('{"format": 2}')
    assert "format 2, of a later" in batch(write_dwi("sub-1_dwi.nii"), *TENSOR).rows["sub-1"]["error"]
    assert record.read_text() == '{"format": 2}'


def test_a_chain_that_panels_exported_in_format_1_is_resumed(batch):
    """The stored record lists a scan, its sidecar, inherited gradients and a mask, whose order must not change."""
    shutil.copytree(Path(__file__).with_name("format_1"), Path.cwd(), dirs_exist_ok=True)
    outcome = batch("study", "--settings", "denoise.json", "--settings", "fit.json")
    assert "1 done before" in outcome.out
    assert outcome.err == ""


@pytest.mark.parametrize(("options", "outdated"), [({"fwhm": 4}, False), ({"fwhm": 4, "mask": "auto"}, True)])
def test_a_step_with_the_batchs_earlier_brain_mask_is_outdated(options, outdated):
    record = {"settings": [{"operator": "filters.smooth", "options": options}]}
    record["revisions"] = revisions_of([Step("filters.smooth", {"fwhm": 4})])
    assert is_outdated(record) == outdated
    assert not is_outdated(record | {"revisions": revisions_of([Step("filters.smooth", options)])})


def test_results_of_earlier_defaults_are_never_joined_by_new_ones(batch):
    shutil.copytree(Path(__file__).with_name("format_1"), Path.cwd(), dirs_exist_ok=True)
    before = {path: path.read_bytes() for path in Path("out").rglob("*.*") if "provenance" not in path.name}
    for path in Path("study/sub-1/dwi").iterdir():
        Path("study/sub-2/dwi").mkdir(parents=True, exist_ok=True)
        shutil.copy(path, str(path).replace("sub-1", "sub-2"))
    outcome = batch("study", "--settings", "denoise.json", "--settings", "fit.json")
    assert outcome.rows["sub-1"]["status"] == "ok"
    assert "earlier release" in outcome.rows["sub-1"]["warnings"]
    assert "into a new folder" in outcome.rows["sub-2"]["error"]
    assert "into a new folder" in batch("study", *TENSOR).err
    assert not Path("out/sub-2").exists()
    assert all(path.read_bytes() == content for path, content in before.items())
    assert mg.load("out/sub-1/dwi/sub-1_fa.nii.gz").known.kind == "fraction"


def test_another_scans_result_is_not_replaced(batch):
    batch(write_dwi("a/dwi.nii", 5e-4), *TENSOR)
    assert "holds the result of" in batch(write_dwi("b/dwi.nii", 9e-4), *TENSOR).rows["sub-dwi"]["error"]
    assert md_of("sub-dwi/sub-dwi") == pytest.approx(5e-4, rel=1e-3)


def test_the_other_operators_run(batch):
    values = np.repeat([10.0, 20.0], 60).reshape(6, 5, 4).astype(np.float32)
    for half in write_image("in/a.hdr", values), "in/a.img":
        assert Path(half).exists()
    steps = [("filters.convolve", {"kernels": [[[2]]]}), ("filters.resample", {"target": 1.5})]
    settings = {"format": 1, "steps": [{"operator": name, "options": options} for name, options in steps]}
    Path("s.json").write_text(json.dumps(settings))
    assert batch("in", "--settings", "s.json").code == 0
    written = read_image("out/sub-a/sub-a_desc-convolvedResampled_image.nii.gz")
    assert (written.shape, written.min(), written.max()) == ((12, 10, 8), pytest.approx(20), pytest.approx(40))
    shutil.rmtree("out")
    assert batch("in/*", "--run", "smooth --fwhm 1, cluster -k 2", "--seed", 3).code == 0
    labels = read_image("out/sub-a/sub-a_labels.nii.gz")
    assert {*map(tuple, np.unique(labels.reshape(2, 60), axis=1))} == {(1,), (2,)}
    assert not list(Path("out").rglob("*image*"))


def test_a_folder_of_dicom_files_is_one_scan(batch, data):
    folder = data("files/dicom/classic_sag")
    (row,) = batch(folder, "--run", "smooth --fwhm 0").rows.values()
    assert row["status"] == "ok", row["error"]
    np.testing.assert_allclose(read_image(next(Path("out").rglob("*.nii.gz"))).T, mg.load(folder).data, atol=1e-3)


def test_each_dicom_series_of_several_patients_is_a_scan(batch):
    data = np.random.default_rng(0).integers(0, 4000, (3, 3, 4, 6)).astype(np.int16)
    write_slices("clinic/p1/study/t1", data[0])
    write_slices("clinic/p2", data[1], series=2, SeriesDescription="T1")
    write_slices("clinic/p2", data[2], series=3, SeriesDescription="T2")
    rows = batch("clinic", "--run", "smooth --fwhm 0").rows
    assert [row["status"] for row in rows.values()] == ["ok"] * 3
    for subject, expected in zip(("p1", "p2MR2T1", "p2MR3T2"), data, strict=True):
        np.testing.assert_allclose(read_image(next(Path(f"out/sub-{subject}").glob("*.nii.gz"))).T, expected[:, ::-1])


def test_an_input_in_the_output_is_never_removed(batch):
    dataset(1)
    batch("study", *TENSOR)
    mask = Path("out/sub-1/dwi/sub-1_fa.nii.gz")
    before = mask.read_bytes()
    assert "is an input" in batch("study", *TENSOR, "--mask", mask).rows["sub-1"]["error"]
    assert mask.read_bytes() == before


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["study"], "Say what to do"),
        (["study", *TENSOR, "--settings", "s.json"], "Say what to do"),
        (["study", "--run", "fit tensr"], "'tensr'"),
        (["study", "--run", "group"], "Each step of --run"),
        (["study", "--run", "fit tensor, denoise"], "cannot follow"),
        (["study", *TENSOR, "--mask", "gone.nii"], "gone.nii, which is given as mask"),
        (["study", *TENSOR, "--mask", "{subject}.nii"], "{subject}, which stands for nothing"),
        (["study", *TENSOR, "--at-once", "0"], "at_once must be"),
        (["study", *TENSOR, "--workers", "0"], "workers must be"),
        (["study", *TENSOR, "--device", "gpu"], "device must be"),
        (["study", "--run", "preprocess"], "No scan was found in study"),
        (["study", *TENSOR, "--scans", "*run-9*"], "No scan was found in study"),
        (["gone", *TENSOR], "gone does not exist"),
        (["study", *TENSOR, "-o", "study"], "study is an input"),
    ],
)
def test_what_would_fail_for_every_scan_is_refused_at_once(batch, arguments, message):
    dataset(1)
    outcome = batch(*arguments, shared=False)
    assert (outcome.code, outcome.err.count("\n")) == (2, 1)
    assert message in outcome.err
    assert not outcome.rows


def test_a_folder_that_is_anothers_is_refused(batch):
    dataset(1)
    batch("study", *TENSOR)
    with locket.lock_file("out/.medgpu/lock"):
        assert "Another batch is writing" in batch("study", *TENSOR).err
    Path("out/dataset_description.json").write_text('{"Name": "raw", "GeneratedBy": [{"Name": "another"}]}')
    assert "that no batch wrote" in batch("study", *TENSOR).err
