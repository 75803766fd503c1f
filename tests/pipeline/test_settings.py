import json
import re
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from napari_medgpu import MedGPUError
from napari_medgpu.cli.batch_steps import steps_in
from napari_medgpu.core.kinds import MaskFile
from napari_medgpu.core.options import Option
from napari_medgpu.pipeline import bids, patterns, scans, summary
from napari_medgpu.pipeline.settings import read_settings, write_settings
from napari_medgpu.pipeline.steps import Step, chain_of

DENOISE, TENSOR = Step("denoise.adaptive", {}), Step("dmri.fit", {"model": "tensor"})


@pytest.mark.parametrize("mark", [", ", " , ", "; ", " | ", " then ", ", then ", " && ", " + "])
def test_steps_are_parted_as_people_write_them(mark):
    assert steps_in(f"denoise{mark}fit tensor") == [DENOISE, TENSOR]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("denoise,fit tensor", [DENOISE, TENSOR]),
        ("denoise --white --sigma 2", [Step("denoise.adaptive", {"correlated": False, "sigma": 2})]),
        ("smooth --fwhm 4", [Step("filters.smooth", {"fwhm": 4})]),
        (
            "preprocess --steps motion,smooth --reference 3",
            [Step("fmri.preprocess", {"steps": "motion,smooth", "reference": 3})],
        ),
        (
            "fit noddi --fix fiso=0 --bound ndi=0.1, --mcmc --prior odi=gaussian,0.3,1",
            [
                Step(
                    "dmri.fit",
                    {"model": "noddi", "fixed": {"fiso": 0}, "bounds": {"ndi": [0.1, None]}, "sampler": "mcmc"}
                    | {"priors": {"odi": ["gaussian", 0.3, 1]}},
                )
            ],
        ),
        (
            "subject --preprocess --events 'rest 20, task 20' --contrast 'any=a; b' --tfce",
            [
                Step("fmri.preprocess", {"steps": ["slice-timing", "motion"]}),
                Step(
                    "fmri.subject_test",
                    {"events": ["rest 20, task 20"], "contrast": [{"any": "a; b"}], "inference": ["voxel", "tfce"]},
                ),
            ],
        ),
        ("cluster --method sweep -k 2-4", [Step("cluster.sweep", {"k": [2, 3, 4]})]),
        (
            "cluster -k 2 --mask {folder}/fa.nii --mask-above 0.2",
            [Step("cluster.kmeans", {"k": 2, "mask": {"image": "{folder}/fa.nii", "above": 0.2}})],
        ),
    ],
)
def test_a_commands_options_become_the_operators(text, expected, tmp_path):
    assert chain_of(steps_in(text)) == expected
    write_settings(expected, tmp_path / "settings.json")
    assert chain_of(read_settings(tmp_path / "settings.json")) == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "Each step"),
        ("fit", "--run fit"),
        ("fit tensor scan.nii", "--run fit"),
        ("fit tensor -o there", "which the batch gives"),
        ("subject run.nii", "which the batch gives"),
        ("fit tensor --masks m.nii", "--masks"),
        ("fit tensor --device cpu", "outside --run"),
        ("fit tensor --bvals b", "--bvals and --bvecs go together"),
        ("fit 'tensor", "no closing quotation"),
        ("denoise --method best", "method must be one of"),
        ("subject --high-pass 0.02", "needs --drift cosine"),
        ("subject --basis 3d", "needs --statistic rcca"),
        ("cluster", "-k is missing"),
        ("subject --confounds motion", "Put preprocess before"),
    ],
)
def test_a_faulty_step_is_named(text, message):
    with pytest.raises(MedGPUError, match=message):
        chain_of(steps_in(text))


def step(options, operator="denoise.adaptive"):
    return f'{{"format": 1, "steps": [{{"operator": "{operator}", "options": {{{options}}}}}]}}'


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_files_are_found_from_the_settings_file(tmp_path, encoding):
    (tmp_path / "s.json").write_text(step('"mask":\r\n"é.nii"'), encoding)
    assert read_settings(tmp_path / "s.json")[0].options == {"mask": str(tmp_path / "é.nii")}


def test_a_whole_number_may_have_a_point(tmp_path):
    (tmp_path / "s.json").write_text(step('"n_permutations": 1e3', "fmri.subject_test"))
    assert repr(read_settings(tmp_path / "s.json")[0].options["n_permutations"]) == "1000"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "Line 1"),
        (step('\n"strength": 0,5'), "Line 2"),
        ("[" * 100_000, "no settings file"),
        ("[]", "a format and steps"),
        ('{"format": 2, "steps": [], "more": 1}', "format is 2"),
        ('{"format": 1, "steps": []}', "Each of its steps"),
        (step("", "os.system"), "The operator must be"),
        (step("", "fmri.group_test"), "does not work on one scan"),
        (step('"strenght": 2'), "no option 'strenght'"),
        (step('"device": "cpu"'), "no option 'device'"),
        (step('"refine": "false"'), "true or false"),
        (step('"correlated": "false"'), "true or false"),
        (step('"strength": "0,5"'), "a number"),
        (step('"strength": NaN'), "a number"),
        (step('"n_permutations": 10.5', "fmri.subject_test"), "a whole number"),
        (step('"strength": 1, "strength": 2'), "strength twice"),
    ],
    ids=lambda text: text[-30:],
)
def test_a_faulty_file_is_refused_with_its_name(tmp_path, text, message):
    (tmp_path / "s.json").write_text(text)
    with pytest.raises(MedGPUError, match=message) as error:
        read_settings(tmp_path / "s.json")
    assert "s.json" in str(error.value)


@pytest.mark.parametrize(
    ("scan", "mask"),
    [
        ("sub-N/dwi/sub-N_desc-preproc_dwi.nii", "sub-N/dwi/sub-N_desc-brain_mask.nii"),
        ("sub-N/ses-N/dwi/sub-N_ses-N_dwi.nii", "derivatives/sub-N/ses-N/sub-N_ses-N_mask.nii"),
        ("sub-N/dwi/sub-N_dwi.nii", "masks/sub-N_sub-10_mask.nii"),
        ("[N] {a}/data.nii", "[N] {a}/nodif_brain_mask.nii"),
        ("scans/pN.nii", "masks/pN_mask.nii"),
        ("scans/pN.nii", "template.nii"),
    ],
)
def test_one_scans_mask_leads_to_anothers(tmp_path, scan, mask):
    (first, second), masks = ([tmp_path / name.replace("N", n) for n in "12"] for name in (scan, mask))
    masks[1].parent.mkdir(parents=True, exist_ok=True)
    masks[1].touch()
    assert patterns.file_for(second, "mask", patterns.pattern_for(first, str(masks[0]))) == masks[1]


def test_a_pattern_that_fits_two_files_is_refused(tmp_path):
    for name in ("a_mask.nii", "b_mask.nii"):
        (tmp_path / name).touch()
    with pytest.raises(MedGPUError, match="fits both"):
        patterns.file_for(tmp_path / "a.nii", Option("mask", MaskFile()), "{folder}/*_mask.nii")


@given(st.sets(st.lists(st.text("aAe1_- .é张", min_size=1, max_size=3), min_size=1, max_size=2).map(tuple), min_size=1))
def test_any_files_get_labels_that_differ(names):
    files = {str(Path("/data", *parts)) + "x.nii" for parts in names}
    labels = scans._labels(sorted(files), {}, {})
    assert len({label.casefold() for label in labels.values()}) == len(files)
    assert all(re.fullmatch("[a-zA-Z0-9]+", label) for label in labels.values())


def test_a_folders_masks_are_left_out_and_its_masked_scans_are_not(tmp_path):
    for name in ("Damasko", "t1_masked", "brainmask", "t1_mask_2mm"):
        (tmp_path / f"{name}.nii").touch()
    found = scans.find_scans([str(tmp_path)], tmp_path / "out", suffix="")
    assert [scan.subject for scan in found] == ["Damasko", "t1Masked"]


@pytest.mark.parametrize(
    ("folders", "labels"),
    [
        (["go-left", "go+stop"], ["goLeft", "goPlusStop"]),
        (["a-b", "a+b"], ["aMinusB", "aPlusB"]),
        (["a-b", "a_b"], ["aMinusB", "aB"]),
    ],
)
def test_contrasts_that_differ_in_their_signs_have_names_that_differ(folders, labels):
    names = bids.Name.of(Path("sub-1_task-a+b_bold.nii"), "").of_maps([f"{folder}/p_fwe" for folder in folders])
    assert list(names.values()) == [f"sub-1_task-a+b_contrast-{label}_pFwe" for label in labels]


def test_the_summary_keeps_the_order_and_text_stays_text(tmp_path):
    import pandas

    table = summary.Summary(tmp_path / "summary.tsv", [scans.Scan(f"/sub-{n}_dwi.nii") for n in range(3)])
    table.add(2, summary.Outcome({"status": "ok", "contrast": '=a\t"b"\nc', "peak": -1.5}))
    table.add(0, summary.failure(ValueError(json.dumps("x"))))
    table.close()
    rows = pandas.read_csv(tmp_path / "summary.tsv", sep="\t")
    assert rows.subject.tolist() == ["sub-0", "sub-2"]
    assert (rows.error[0], rows.contrast[1], rows.peak[1]) == ('ValueError: "x"', '\'=a "b" c', -1.5)
