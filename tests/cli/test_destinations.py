"""Every command refuses a folder before its work if a file there would be lost, and takes it otherwise."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from support.cohorts import write_dwi, write_image

import napari_medgpu as mg
from napari_medgpu.core.result import Record
from napari_medgpu.io.results import folder as result_folder

BLOCKS = ("--events", "rest 10, a 10, rest 10, b 10", "--mask", "all", "--fwhm", "0", "-n", "20")


@pytest.fixture
def scans(medgpu):
    random = np.random.default_rng(0)
    write_image("run.nii.gz", random.normal(1000, 5, (8, 8, 6, 40)).astype(np.float32), tr=2)
    write_image("maps.nii.gz", random.normal(1, 1, (5, 5, 4, 6)).astype(np.float32))
    write_image("vectors.nii.gz", random.normal(0, 1, (5, 5, 4, 3)).astype(np.float32))
    write_dwi("dwi.nii.gz")


def names_in(folder):
    made = json.loads(Path(folder, "result.json").read_text())
    return {f"{name}.nii.gz" for name in made["maps"]} | {f"{name}.tsv" for name in made["tables"]}


@pytest.mark.parametrize(
    "command",
    [
        ("preprocess", "run.nii.gz", "--steps", "smooth"),
        ("subject", "run.nii.gz", *BLOCKS, "--contrast", "a", "--contrast", "b", "--tfce"),
        ("subject", "run.nii.gz", *BLOCKS, "--contrast", "a", "--statistic", "rcca", "--fwhm", "8"),
        ("group", "maps.nii.gz", "--clusters", "--tfce"),
        ("fit", "tensor", "dwi.nii.gz", "--keep", "predicted"),
        ("cluster", "maps.nii.gz", "-k", "2", "--metric", "subspace", "--components", "1"),
        ("cluster", "maps.nii.gz", "-k", "2", "--method", "tissues"),
        ("cluster", "maps.nii.gz", "-k", "2", "--method", "parcels"),
        ("cluster", "maps.nii.gz", "-k", "2", "--method", "compress", "--components", "1"),
        ("cluster", "maps.nii.gz", "-k", "2-3", "--method", "sweep"),
        ("cluster", "vectors.nii.gz", "-k", "2", "--method", "directions"),
    ],
    ids=" ".join,
)
def test_exactly_the_files_that_a_command_writes_are_checked_before_its_work(medgpu, scans, monkeypatch, command):
    announced, check = set(), result_folder.check_result_folder

    def watching(folder, maps=(), tables=(), inputs=(), others=()):
        if isinstance(maps, list):  # and not yet a result's own
            announced.update([f"{name}.nii.gz" for name in maps], [f"{name}.tsv" for name in tables])
        check(folder, maps, tables, inputs)

    monkeypatch.setattr(result_folder, "check_result_folder", watching)
    outcome = medgpu(*command, "-o", "out", "--device", "cpu")
    assert outcome.code == 0, outcome.err
    assert announced == names_in("out")

    Path("out/result.json").unlink()
    monkeypatch.setattr(Record, "result", lambda *_, **__: pytest.fail("The work was done."))
    outcome = medgpu(*command, "-o", "out", "--device", "cpu")
    assert outcome.code == 2 and "no earlier result there lists" in outcome.err


def test_preprocessing_beside_the_users_own_files_replaces_none(medgpu, scans):
    for name in ("bold", "mask"):
        shutil.copy("run.nii.gz", f"{name}.nii.gz")
    before = {path: path.read_bytes() for path in Path().iterdir()}
    outcome = medgpu("preprocess run.nii.gz -o . --steps smooth")
    assert outcome.code == 2 and "bold.nii.gz, mask.nii.gz" in outcome.err
    with pytest.raises(mg.MedGPUError, match=r"bold\.nii\.gz is an input"):
        mg.save(mg.fmri.preprocess("bold.nii.gz", steps=["smooth"], device="cpu"), ".")
    outcome = medgpu("realtime", "run.nii.gz", "-o", ".", "--no-wait", *BLOCKS[:2])
    assert outcome.code == 2 and "mask.nii.gz" in outcome.err
    assert {path: path.read_bytes() for path in Path().iterdir()} == before
    assert medgpu("fit tensor dwi.nii.gz -o . --device cpu").code == 0  # it writes neither name


def test_a_results_sidecar_never_comes_to_describe_the_raw_scan(medgpu, scans):
    mg.save(mg.load("run.nii.gz"), "bold.nii")
    outcome = medgpu("preprocess bold.nii -o . --steps slice-timing --slice-order ascending --device cpu")
    assert outcome.code == 2 and "with bold.nii" in outcome.err and not Path("bold.json").exists()


def randomise(medgpu, flags, root="res"):
    outcome = medgpu(f"randomise -i maps -o {root} -1 -n 20 --device cpu {flags}")
    return outcome, {path.name.removeprefix("res_") for path in Path().glob("res_*")}


def test_randomise_leaves_nothing_of_its_earlier_run_and_all_of_another_roots(medgpu, scans, monkeypatch):
    other = randomise(medgpu, "-x", "res_tfce")[1]
    assert "another root" in randomise(medgpu, "-T -R")[0].err  # both have a res_tfce_tstat1
    Path("res_notes.txt").write_text("mine")
    monkeypatch.setenv("FSLOUTPUTTYPE", "NIFTI_PAIR")
    assert "tfce_corrp_tstat1.img" in randomise(medgpu, "-T -x -c 2 -R -N -P --uncorrp --glm_output")[1]
    monkeypatch.delenv("FSLOUTPUTTYPE")
    outcome, files = randomise(medgpu, "-x")
    assert outcome.code == 0 and files == other | {"notes.txt", "tstat1.nii.gz", "vox_corrp_tstat1.nii.gz"}


def test_randomise_deletes_neither_an_input_nor_another_programs_map(medgpu, scans):
    before = randomise(medgpu, "-T")[1]
    outcome, files = randomise(medgpu, "-x -m res_tfce_corrp_tstat1")
    assert "is an input" in outcome.err and files == before
    write_image("res_tfce_corrp_tstat1.nii.gz", np.ones((5, 5, 4), np.float32))
    outcome, files = randomise(medgpu, "-x")
    assert outcome.code == 2 and "another program" in outcome.err and files == before


def test_a_preprocessed_runs_folder_stands_for_the_run_which_is_then_no_output(medgpu, scans):
    assert medgpu("preprocess run.nii.gz --steps smooth -o pre").code == 0
    for source, out in ("pre", "a"), ("pre/bold.nii.gz", "b"):
        assert medgpu("subject", source, *BLOCKS, "--contrast", "a", "-o", out).code == 0
    np.testing.assert_array_equal(mg.load("a/t.nii.gz").data, mg.load("b/t.nii.gz").data)
    before = Path("pre/bold.nii.gz").read_bytes()
    refusal = medgpu("smooth pre pre/bold.nii.gz --fwhm 4")
    assert refusal.code == 2 and "is an input" in refusal.err
    assert Path("pre/bold.nii.gz").read_bytes() == before
    assert medgpu("smooth run.nii.gz out.nii.gz --fwhm 4 --mask pre").code == 2


def test_another_results_folder_is_refused_as_an_image_with_its_files_names(medgpu, scans):
    assert medgpu("group maps.nii.gz -o group").code == 0
    refusal = medgpu("smooth group out.nii.gz --fwhm 4")
    assert refusal.code == 2 and str(Path("group/effect.nii.gz")) in refusal.err
