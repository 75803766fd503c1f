"""A whole study, on one tiny generated dataset whose truth is known."""

import json
import re
import shutil
from html.parser import HTMLParser

import nibabel
import numpy as np
import pandas
import pytest
from scipy import stats
from support.tiny_study import SUBJECTS, analysed

import napari_medgpu as mg
from napari_medgpu.cli import main
from napari_medgpu.pipeline.study import folder as study_folder
from napari_medgpu.samples import study as sample

EFFECT = "sub-{}/func/*stat-effect_statmap.nii.gz"


@pytest.fixture(scope="module")
def first(tmp_path_factory):
    return analysed(tmp_path_factory.getbasetemp())


@pytest.fixture
def tiny(first, tmp_path):
    return first[0].copy(tmp_path)


@pytest.fixture
def quick(monkeypatch):
    """Without the pictures, which take most of a tiny study's time."""
    from napari_medgpu.pipeline.study.report import pictures

    for name in ("outlined", "with_edges", "in_colour", "activity", "time_courses", "design_matrix"):
        monkeypatch.setattr(pictures, name, lambda *_, **__: b"")
    monkeypatch.setattr(study_folder, "figure", lambda *_, **__: None)


def value_at(image, point):
    return image.data[tuple(np.rint(np.linalg.solve(image.affine, [*point, 1])[2::-1]).astype(int))]


def median_difference(effect, other):
    """A few dim voxels at the edge differ, since the mask is checked for signal once more."""
    return np.median(abs(effect - other)[other != 0])


def computed(study):
    done = (key for key, own in study.outcomes.items() if own.row["status"] == "ok" and not own.is_reused)
    return sorted({key.partition(" ")[2] for key in done})


def command(capsys, *words):
    with pytest.raises(SystemExit) as stop:
        main(["study", *map(str, words)])
    return stop.value.code, *capsys.readouterr()


def test_each_subjects_effect_lies_where_it_was_planted_and_is_in_percent(first):
    tiny, study = first
    assert not study.failures
    assert not study.left_out
    for label in SUBJECTS:
        effect = mg.load(tiny.only(EFFECT.format(label)))
        assert effect.known.space == "MNI152NLin2009aSym"
        planted = 4 * (1.3 if int(label) % 2 else 1)
        assert 0.7 * planted < value_at(effect, sample.REGIONS["faces"]) < 1.15 * planted
        assert -4.6 < value_at(effect, sample.REGIONS["houses"]) < -2.8
        assert abs(value_at(effect, (-42, -52, 20))) < 1  # three standard errors


def test_the_group_map_is_the_t_test_of_the_subjects_files(first):
    tiny, study = first
    effects = np.stack([mg.load(tiny.only(EFFECT.format(label))).data for label in SUBJECTS])
    t = mg.load(tiny.output / "group")["t"].data
    np.testing.assert_allclose(t[t != 0], stats.ttest_1samp(effects[:, t != 0], 0).statistic, rtol=2e-3, atol=1e-3)
    assert np.array_equal(study.group["t"].data, t)


def test_dummy_volumes_distortion_and_slice_timing_are_found_unasked(first):
    tiny, study = first
    runs = study.summary.query("stage == 'preprocessing'")
    assert runs["dummy_volumes"].tolist() == [sample.DUMMIES] * 3
    assert set(runs["distortion"]) == {"field map"}
    assert set(runs["slice_timing"]) == {"corrected"}
    design = pandas.read_csv(tiny.only("sub-01/func/*design.tsv"), sep="\t")
    assert {"faces", "houses", "rot_z", "white_matter", "non_steady_state_outlier01"} <= set(design)
    assert not any(name.startswith("removed") for name in design)


def test_the_distortion_is_undone_in_the_preprocessed_run(tiny, quick):
    """The truth is the template's own tissues, of which the heads were made."""
    from napari_medgpu.samples import head

    def error():
        mean = mg.load(tiny.only("sub-01/func/*boldref.nii.gz"))
        signal = head.in_mni(np.einsum("t,t...->...", [1250, 950, 700], head.tissues()), head.GRID, "truth")
        truth = mg.filters.resample(signal, mean, device="cpu").data
        z, y, x = np.indices(mean.shape) * 6 + mean.affine[2::-1, 3, None, None, None]
        frontal = (y > 10) & (z < 10) & (abs(x) < 35) & (truth > 500)
        return 1 - np.corrcoef(mean.data[frontal], truth[frontal])[0, 1]

    corrected = error()
    tiny.run(distortion=False, participant_label="01", level="participant")
    assert corrected < 0.8 * error()


def test_only_what_a_change_bears_on_is_done_again(tiny, quick):
    assert computed(tiny.run()) == []  # though every file has been copied
    assert computed(tiny.run(formula="age", group_contrast="age")) == []
    assert mg.load(tiny.output / "group").settings["formula"] == "age"
    assert [mg.load(path).settings["formula"] for path in tiny.output.glob("earlier/*")] == [None]
    study = tiny.run(contrast=["faces", {"scenes": "houses"}])
    assert computed(study) == ["model"]
    assert list(study.groups) == ["localiser: faces", "localiser: scenes"]
    assert not list(tiny.output.rglob("*facesMinusHouses*"))
    names = sorted(path.name for path in (tiny.output / "group").iterdir())
    assert names == ["task-localiser_contrast-faces", "task-localiser_contrast-scenes"]
    with pytest.raises(mg.MedGPUError, match="2 group tests"):
        _ = study.group


def test_the_levels_of_a_bids_app_and_a_dry_run(tiny, quick, capsys, scheduler):
    shutil.rmtree(tiny.output / "group")
    for label in ("02", "03"):
        tiny.only(EFFECT.format(label)).unlink()
    options = ["--contrast", sample.CONTRAST, "--template", tiny.template, "--resolution", 6, "--device", "cpu"]
    before = sorted(tiny.output.rglob("*"))
    code, out, _ = command(capsys, tiny.bids, "-o", tiny.output, "--dry-run", *options)
    assert code == 0
    assert "Conditions: faces, houses" in out
    assert "model of sub-01_task-localiser (done before)" in out
    assert "model of sub-02_task-localiser (to do)" in out
    assert sorted(tiny.output.rglob("*")) == before
    labels = ["--participant_label", "01", "sub-02"]
    code, out, _ = command(capsys, tiny.bids, tiny.output, "participant", *labels, *options, "--scheduler", scheduler)
    assert code == 0
    assert re.findall(r"(\S+): (\w+) took", out) == [("sub-02_task-localiser", "model")]
    assert not (tiny.output / "group").exists()
    code, out, err = command(capsys, tiny.bids, tiny.output, "group")  # with the subjects' own settings
    assert code == 0
    assert "in 2 subjects" in out
    assert re.search("left out: sub-03.*Run the participant level", err)


def spoil_events(tiny, label, change):
    path = next(tiny.bids.glob(f"sub-{label}/func/*events.tsv"))
    change(pandas.read_csv(path, sep="\t")).to_csv(path, sep="\t", index=False)


def cut_short(tiny):
    path = next(tiny.bids.glob("sub-03/func/*bold.nii.gz"))
    path.write_bytes(path.read_bytes()[:5000])


def replace_t1_by_noise(tiny):
    path = next(tiny.bids.glob("sub-03/anat/*T1w.nii.gz"))
    image = nibabel.load(path)
    nibabel.save(nibabel.Nifti1Image(np.random.default_rng(0).random(image.shape, np.float32), image.affine), path)


def scramble_slices(tiny):
    """The run keeps its outline in each slice and its activity, but no longer matches its T1."""
    shutil.rmtree(tiny.bids / "sub-03/fmap")  # or that correction would notice first
    path = next(tiny.bids.glob("sub-03/func/*bold.nii.gz"))
    image = nibabel.load(path)
    values = np.asarray(image.dataobj)[:, :, np.random.default_rng(0).permutation(image.shape[2])]
    nibabel.save(nibabel.Nifti1Image(values, image.affine, image.header), path)


def misstate_tr(tiny):
    """Too long, so that no event overruns."""
    path = next(tiny.bids.glob("sub-03/func/*bold.json"))
    path.write_text(json.dumps(json.loads(path.read_text()) | {"RepetitionTime": 2.4}))


def test_a_dry_run_names_events_that_overrun_their_scan(tiny):
    spoil_events(tiny, "03", lambda table: table.assign(onset=table.onset + 45))
    assert re.findall(r"(\S+) would be left out.*start later", tiny.run(dry_run=True).description) == [
        "sub-03_task-localiser"
    ]
    assert "left out" not in tiny.run(dry_run=True, check_timing=False).description


def shake(tiny):
    path = next(tiny.bids.glob("sub-03/func/*bold.nii.gz"))
    image = nibabel.load(path)
    values = np.asarray(image.dataobj).copy()
    values[..., 5::4] = np.roll(values[..., 5::4], 1, axis=0)
    nibabel.save(nibabel.Nifti1Image(values, image.affine, image.header), path)


FAULTS = {
    "no events.tsv": lambda tiny: next(tiny.bids.glob("sub-03/func/*events.tsv")).unlink(),
    "No run has houses": lambda tiny: spoil_events(tiny, "03", lambda table: table[table.trial_type == "faces"]),
    "events start later": lambda tiny: spoil_events(tiny, "03", lambda table: table.assign(onset=table.onset + 45)),
    "far better at a TR": misstate_tr,
    "onsets count volumes": lambda tiny: spoil_events(tiny, "03", lambda table: table.assign(onset=table.onset / 2)),
    "motion is heavy": shake,
    "sub-03_task-localiser_bold.nii.gz": cut_short,
    "brain was found": replace_t1_by_noise,
    "The registration of sub-03": scramble_slices,
}


@pytest.mark.parametrize("cause", FAULTS)
def test_a_failed_subject_is_named_everywhere_and_its_older_maps_stay_out(tiny, quick, cause):
    FAULTS[cause](tiny)
    for study in tiny.run(), tiny.run(level="group"):
        assert any(cause in text for text in study.failures), study.failures
        assert any(text.startswith("sub-03") and cause in text for text in study.left_out)
        assert study.group.summary["subjects"] == 2
        assert cause in (tiny.output / "summary.tsv").read_text("utf-8")
        assert cause in study.report.read_text("utf-8")
    assert tiny.only(EFFECT.format("03")).exists()


@pytest.mark.parametrize(
    ("stage", "figure", "cause"),
    [("func", "epi_quality", "match with the T1w"), ("anat", "template_quality", "T1's match with the template")],
)
def test_a_registration_in_doubt_leaves_its_subject_out_until_it_is_overruled(tiny, quick, stage, figure, cause):
    """The stage's record is given a quality between that of a failure and that of a good match."""
    (record,) = (own for own in tiny.output.glob(f"sub-03/{stage}/*_provenance.json") if figure in own.read_text())
    record.write_text(re.sub(rf'("{figure}": )[\d.]+', r"\g<1>0.1", record.read_text()))
    study = tiny.run()
    (text,) = study.left_out
    assert text.startswith("sub-03")
    assert f"{cause} is weak (quality 0.10)" in text
    assert study.group.summary["subjects"] == 2
    assert "is weak" in study.report.read_text("utf-8")
    study = tiny.run(check_registration=False)
    assert not study.left_out
    assert study.group.summary["subjects"] == 3


def test_a_missing_covariate_leaves_out_its_subject_and_rows_go_by_id(tiny, quick):
    (tiny.bids / "participants.tsv").write_text("Participant_ID;age\n3;30,5\n9;1\nsub-01;20\n2;41\n")
    study = tiny.run(formula="age", group_contrast="age")
    assert study.group.tables["design_variables"]["age"].tolist() == [20, 41, 30.5]
    assert any("have no folder: 9" in text for text in study.warnings)
    (tiny.bids / "participants.tsv").write_text("participant_id\tage\nsub-01\tn/a\nsub-02\t41\nsub-03\t30\n")
    study = tiny.run(formula="age", group_contrast="age")
    assert study.left_out == ["sub-01, from localiser: faces - houses: It has no value for age."]
    assert study.failures  # two subjects cannot carry a slope
    assert not (tiny.output / "group").exists()


def test_excluded_subjects_and_an_atlas(tiny, quick):
    grid = mg.load(tiny.only(EFFECT.format("01")))
    sides = (
        np.broadcast_to(1 + (np.arange(grid.shape[2]) > grid.shape[2] // 2), grid.shape).astype(np.uint8) * grid.covered
    )
    atlas = mg.regions.atlas(
        mg.Volume(sides, grid.affine).knowing(entities={"space": grid.known.space}), {1: "L", 2: "R"}
    )
    study = tiny.run(level="group", exclude="sub-02", atlas=atlas)
    assert study.left_out == ["sub-02, from localiser: faces - houses: It was excluded on request."]
    regions = pandas.read_csv(tiny.output / "group/subject_regions.tsv", sep="\t")
    assert regions["mean"][1] == pytest.approx(grid.data[grid.covered & (sides == 2)].mean(), rel=1e-4)
    assert mg.load(tiny.output / "group/by_region").tables["regions"]["name"].tolist() == ["L", "R"]


def test_without_a_t1_the_run_goes_straight_to_the_template(tiny, quick):
    shutil.rmtree(tiny.bids / "sub-02/anat")
    study = tiny.run()
    assert "has no T1-weighted scan" in study.outcomes["sub-02_task-localiser preprocessing"].row["warnings"]
    assert study.group.summary["subjects"] == 3
    assert value_at(mg.load(tiny.only(EFFECT.format("02"))), sample.REGIONS["faces"]) > 2.8


def as_fmriprep(tiny, visits=("",)):
    """Our preprocessed runs as plain files under fMRIPrep's names, in the raw dataset's derivatives."""
    root = tiny.bids / "derivatives" / "fmriprep"
    for label in SUBJECTS:
        events = pandas.read_csv(next(tiny.bids.glob(f"sub-{label}/func/*events.tsv")), sep="\t")
        for visit in visits:
            place = f"sub-{label}/{visit and f'ses-{visit}/'}func"
            name = f"sub-{label}_{visit and f'ses-{visit}_'}task-localiser"
            for folder in root / place, tiny.bids / place:
                folder.mkdir(parents=True, exist_ok=True)
            swapped = events.replace({"faces": "houses", "houses": "faces"}) if visit == "post" else events
            swapped.to_csv(tiny.bids / place / f"{name}_events.tsv", sep="\t", index=False)
            for ending in ("desc-preproc_bold", "desc-brain_mask"):
                image = nibabel.load(tiny.only(f"sub-{label}/func/*{ending}.nii.gz"))
                for space in ("MNI152NLin2009cAsym_res-2", "T1w"):
                    plain = nibabel.Nifti1Image(np.asarray(image.dataobj), image.affine)
                    nibabel.save(plain, root / place / f"{name}_space-{space}_{ending}.nii")
            sidecar = root / place / f"{name}_space-MNI152NLin2009cAsym_res-2_desc-preproc_bold.json"
            shutil.copy(tiny.only(f"sub-{label}/func/*preproc_bold.json"), sidecar)
            shutil.copy(
                tiny.only(f"sub-{label}/func/*timeseries.tsv"), root / place / f"{name}_desc-confounds_timeseries.tsv"
            )
    return root


def test_fmripreps_derivatives_give_the_same_group_map_with_no_preprocessing(first, tiny, quick, tmp_path):
    (tiny.bids / "sub-04").mkdir()
    study = mg.study(as_fmriprep(tiny), tmp_path / "derived", contrast=sample.CONTRAST, device="cpu")
    assert computed(study) == ["check", "model"]
    assert study.group["effect"].known.space == "MNI152NLin2009cAsym"
    assert median_difference(study.group["effect"].data, first[1].group["effect"].data) < 1e-3
    assert study.left_out == ["sub-04, from localiser: faces - houses: It has no such scan."]


def test_visits_are_modelled_apart_and_compared_within_subjects(first, tiny, quick, tmp_path):
    """The conditions are swapped in the second visit, so the difference is twice the effect."""
    root = as_fmriprep(tiny, ("pre", "post"))
    options = {"contrast": sample.CONTRAST, "formula": "session", "group_contrast": "pre - post", "device": "cpu"}
    group = mg.study(root, tmp_path / "visits", **options).group
    assert (group.summary["subjects"], group.summary["maps"]) == (3, 6)
    assert median_difference(group["effect"].data, 2 * first[1].group["effect"].data) < 2e-3


def test_a_run_that_lacks_a_condition_or_is_damaged_does_not_cost_the_subject(tiny, quick, tmp_path):
    root = as_fmriprep(tiny)
    for run, source in enumerate(SUBJECTS, 1):
        for folder in root, tiny.bids:
            for path in sorted(folder.glob(f"sub-{source}/func/*localiser_[sde]*")):
                name = path.name.replace(source, "01", 1).replace("localiser", f"localiser_run-{run}")
                path.rename(folder / "sub-01/func" / name)
    path = tiny.bids / "sub-01/func/sub-01_task-localiser_run-2_events.tsv"
    path.write_text(path.read_text().replace("houses", "cars"))
    path.with_name(path.name.replace("run-2", "run-3")).write_text("onset\tduration\nsoon\t2\n")
    study = mg.study(root, tmp_path / "runs", contrast=sample.CONTRAST, device="cpu")
    row = study.outcomes["sub-01_task-localiser_desc-model model"].row
    assert row["runs"] == 2
    assert "run-2 lacks houses" in row["warnings"]
    assert "run-3 is left out" in study.left_out[0]


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags = []
        self.text = ""
        self.feed(path.read_text("utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, text):
        self.text += text


def test_the_report_is_one_file_with_each_subjects_pictures(first):
    page = Page(first[1].report)
    links = [value for _, own in page.tags for key, value in own.items() if key in ("src", "href")]
    assert all(link.startswith(("data:image/", "#")) for link in links)
    assert sum(tag == "img" for tag, _ in page.tags) == 9 * len(SUBJECTS) + 1
    assert "Distortion was corrected from a field map in all" in page.text


def test_the_saved_group_result_is_named_for_its_contrast(first):
    assert mg.load(first[0].output / "group").source == "localiser: faces - houses"


def test_a_dummy_volume_does_not_flatten_the_picture_of_the_design():
    from napari_medgpu.pipeline.study.report.pictures import _shades

    tissue, dummy, constant = [300, -1, 0, 1], [0.75, -0.25, -0.25, -0.25], [1, 1, 1, 1]
    shades = _shades(np.array([tissue, dummy, constant], float).T)
    np.testing.assert_allclose(shades.T, [[1, 0, 0.5, 1], [1, 0, 0, 0], constant])


def test_users_text_stays_text_in_the_report_and_out_of_file_names(tiny):
    name = '<b id="x">{{ 7 * 7 }} $\\frac{a$ ../é'
    for label in SUBJECTS:
        spoil_events(tiny, label, lambda table: table.replace({"houses": name}))
    study = tiny.run(contrast={name: "faces"}, participant_label=["01", "02"])
    page = Page(study.report)
    assert not study.failures
    assert name in page.text
    assert not any(own.get("id") == "x" for _, own in page.tags)
    assert all(re.fullmatch(r"[\w.-]+", path.name, re.ASCII) for path in tiny.output.rglob("*"))


def test_no_output_shows_the_head_beyond_the_skull(first):
    from scipy import ndimage

    from napari_medgpu.pipeline.study.report.pictures import without_face

    tiny = first[0]
    mask = mg.load(tiny.only("sub-01/anat/*brain_mask.nii.gz"))
    distance = ndimage.distance_transform_edt(mask.data == 0, mask.spacing_mm)
    shown = without_face(mg.load(tiny.bids / "sub-01/anat/sub-01_T1w.nii.gz"), mask).data > 0
    assert shown[distance < 4].mean() > 0.99
    assert not shown[distance > 8].any()
    assert not mg.load(tiny.output / "sub-01/anat/sub-01_desc-preproc_T1w.nii.gz").data[distance > 0].any()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"contrast": "faces - cars"}, "cars"),
        ({"contrast": "faces; houses"}, "F test"),
        ({"formula": "height", "group_contrast": "height"}, "height"),
        ({"formula": "group", "group_contrast": "old - young"}, "old"),
        ({"group_contrast": "age"}, "needs a formula"),
        ({"participant_label": "1"}, "no subject '1'"),
        ({"task": "rest"}, "no task 'rest'"),
        ({"template": "colin"}, "neither a file nor a template"),
        ({"level": "group"}, "Run the participant level"),
    ],
)
def test_what_would_fail_for_everybody_is_refused_before_any_work(first, tmp_path, options, message):
    with pytest.raises(mg.MedGPUError, match=message):
        mg.study(first[0].bids, tmp_path / "new", **first[0].options | options)
    assert not (tmp_path / "new").exists()


def test_nobody_elses_files_are_replaced(tiny, quick, batch):
    for folder in tiny.bids, tiny.bids / "sub-01" / "results":
        with pytest.raises(mg.MedGPUError, match="part of the dataset"):
            mg.study(tiny.bids, folder, **tiny.options)
    (tiny.output / "group" / "notes.txt").write_text("mine")
    tiny.run(level="group", exclude=["01", "02"])
    assert [path.name for path in (tiny.output / "group").iterdir()] == ["notes.txt"]
    (tiny.output / "group" / "t.nii.gz").write_text("mine too")
    with pytest.raises(mg.MedGPUError, match="of no earlier study"):
        tiny.run(level="group")
    assert "holds a study" in batch(tiny.bids, "--run", "smooth --fwhm 4", shared=False).err


def test_jobs_for_different_subjects_share_a_folder_but_a_whole_study_waits(tiny, quick):
    with study_folder.locked(tiny.output, ["01"]):
        assert not tiny.run(level="participant", participant_label="02").failures
        for options in {"level": "participant", "participant_label": "01"}, {}:
            with pytest.raises(mg.MedGPUError, match="Another study"):
                tiny.run(**options)


def test_progress_can_cancel_a_stage_and_that_is_no_failure(tiny, quick):
    calls = []

    def progress(done, total):
        calls.append(done)
        if calls.count(2) > 3:  # within the first model
            raise TimeoutError

    with pytest.raises(TimeoutError):
        tiny.run(fwhm=8, progress=progress)
    assert not list(tiny.output.glob(".medgpu/failures/*"))


def test_a_diffusion_study_recovers_the_planted_fa_and_tests_regions(tiny, quick):
    """Fibres run in circles about the x axis. The white matter's FA is 0.8 in the first subject, and falls with age."""
    directions = np.random.default_rng(0).normal(size=(20, 3))
    directions /= np.linalg.norm(directions, axis=1, keepdims=True)
    for number, label in enumerate(SUBJECTS):
        random = np.random.default_rng(number + 1)
        head = sample.generated_head(random, 3.5)
        scanner = sample.Scanner(head, 5.5, random)
        fluid, grey, white = (scanner.image(scanner.blurred(own)) for own in head.tissues)
        z, y, _ = np.indices(scanner.shape) - (np.array(scanner.shape)[:, None, None, None] - 0.5) / 2
        fibre = np.stack([0 * y, -z, y], axis=-1) / np.hypot(y, z)[..., None]
        radial = 0.3 + 0.15 * number
        scan = [2000 * fluid + 1100 * grey + 800 * white] * 2 + [
            100 * fluid + 490 * grey + 800 * white * np.exp(-radial - (1.7 - radial) * (fibre @ own) ** 2)
            for own in directions
        ]
        path = tiny.bids / f"sub-{label}/dwi/sub-{label}_dwi.nii.gz"
        fields = {"PhaseEncodingDirection": "j-", "TotalReadoutTime": sample.READOUT_SECONDS}
        scan = np.abs(scan + random.normal(0, 8, np.shape(scan)))
        sample.write_image(path, scan, scanner.affine, fields)
        np.savetxt(path.with_name(f"sub-{label}_dwi.bval"), [[0, 0] + [1000] * 20])
        np.savetxt(path.with_name(f"sub-{label}_dwi.bvec"), np.vstack([np.zeros((2, 3)), directions * (-1, 1, 1)]).T)
    (tiny.bids / "participants.tsv").write_text("participant_id\tage\nsub-01\t20\nsub-02\t40\nsub-03\t60\n")
    study = tiny.run(task="dwi", contrast=None, formula="age", group_contrast="age")
    assert not study.failures
    assert computed(study) == ["diffusion fit", "diffusion preprocessing"]  # the anatomies are those of the fMRI
    assert list(study.groups) == ["diffusion: fa", "diffusion: md"]
    centrum = (26, -10, 34)
    for label, planted in zip(SUBJECTS, (0.80, 0.69, 0.58), strict=True):
        fa = mg.load(tiny.only(f"sub-{label}/dwi/*param-fa_dwimap.nii.gz"))
        assert value_at(fa, centrum) == pytest.approx(planted, abs=0.08)
    assert value_at(study.groups["diffusion: fa"]["effect"], centrum) == pytest.approx(-0.11 / 20, rel=0.35)
    regions = mg.load(tiny.output / "group/dwi_param-fa/by_region").tables["regions"].set_index("name")
    assert regions["t"]["right white matter"] < -3
    assert json.loads((tiny.output / "code/study.json").read_text())["subjects"]["task"] == ["dwi"]

    study = tiny.run(task="dwi", contrast=None, formula="age", group_contrast="age", gradient_check="skip")
    assert computed(study) == ["diffusion fit"]
    assert all(
        '"gradient_check": "skip"' in json.dumps(fits[-1].record()["steps"]) for fits in study.plan.stages.values()
    )
    described = tiny.run(task="dwi", contrast=None, diffusion_model="smt", dry_run=True).description
    assert "diffusion: each map" in described and "diffusion: fa" not in described
    described = tiny.run(task="dwi", contrast=None, diffusion_model="sandi", dry_run=True).description
    assert len(re.findall("would be left out.*cannot determine sandi", described)) == len(SUBJECTS)
    assert "left out" not in tiny.run(task="dwi", contrast=None, dry_run=True).description
