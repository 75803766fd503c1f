"""What a study finds in a dataset, and its checks of one run."""

import json

import numpy as np
import pytest

import napari_medgpu as mg
from napari_medgpu.fmri.subject.design import Timing
from napari_medgpu.io.tables.events import read_events
from napari_medgpu.pipeline.study.contrasts import tasks_of
from napari_medgpu.pipeline.study.dataset.finding import find_dataset
from napari_medgpu.pipeline.study.dataset.participants import Participants
from napari_medgpu.pipeline.study.group import analyses_of
from napari_medgpu.pipeline.study.operator import planned
from napari_medgpu.pipeline.study.report.measures import MEASURES, flagged
from napari_medgpu.pipeline.study.stages import quality
from napari_medgpu.pipeline.study.stages.overlap import warnings_of_overlap, without_task_signals
from napari_medgpu.pipeline.study.stages.runs import _read_fmriprep
from napari_medgpu.pipeline.study.stages.timing import check_timing
from napari_medgpu.pipeline.summary import Outcome
from napari_medgpu.samples.task import block_response

RUN = "sub-01/func/sub-01_task-a_bold"
AP = {"PhaseEncodingDirection": "j-"}
PA = {"PhaseEncodingDirection": "j"}


def dataset_of(folder, images, texts=None):
    for name, fields in images.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / f"{name}.nii.gz").touch()
        (folder / f"{name}.json").write_text(json.dumps(fields))
    for name, text in (texts or {}).items():
        (folder / name).write_text(text)
    return find_dataset(folder)


@pytest.mark.parametrize("link", ["func/sub-01_task-a_bold.nii.gz", ["bids::sub-01/func/sub-01_task-a_bold.nii"]])
def test_intended_for_links_a_field_map_with_its_magnitude(tmp_path, link):
    maps = {"sub-01/fmap/sub-01_phasediff": {"IntendedFor": link}, "sub-01/fmap/sub-01_magnitude1": {}}
    linked, other = dataset_of(tmp_path, {RUN: AP, RUN.replace("-a", "-b"): AP, **maps}).subjects[0].runs
    assert [path.name for path in linked.distortion.files] == ["sub-01_phasediff.nii.gz", "sub-01_magnitude1.nii.gz"]
    assert other.distortion is None
    assert "no field map is linked" in other.notes[0]


@pytest.mark.parametrize(
    ("directions", "kind"), [((AP, PA), "reversed pair"), ((PA,), "reversed image"), ((AP,), None)]
)
def test_b0_field_source_finds_images_of_opposite_directions_in_its_own_session(tmp_path, directions, kind):
    images = {"sub-01/ses-2/func/sub-01_ses-2_task-a_bold": AP | {"B0FieldSource": "x"}}
    for session in (1, 2):
        for number, own in enumerate(directions):
            images[f"sub-01/ses-{session}/fmap/sub-01_ses-{session}_dir-{number}_epi"] = own | {
                "B0FieldIdentifier": ["x"]
            }
    (run,) = dataset_of(tmp_path, images).subjects[0].runs
    assert (run.distortion and run.distortion.kind) == kind
    assert all("ses-2" in path.name for path in run.distortion.files) if kind else run.notes


def test_a_run_takes_its_own_visits_t1_one_echo_and_no_phase(tmp_path):
    images = {f"sub-01/ses-{visit}/anat/sub-01_ses-{visit}_T1w": {} for visit in "ab"}
    for visit in "bc":
        for echo, time in enumerate((0.014, 0.032, 0.05), 1):
            for part in ("mag", "phase"):
                images[f"sub-01/ses-{visit}/func/sub-01_ses-{visit}_task-a_echo-{echo}_part-{part}_bold"] = {
                    "EchoTime": time
                }
    runs = dataset_of(tmp_path, images).subjects[0].runs
    assert [(run.entities["echo"], run.entities["part"]) for run in runs] == [("2", "mag")] * 2
    assert [run.anatomy.parts[-3] for run in runs] == ["ses-b", "ses-a"]


def test_a_copy_of_a_subjects_folder_is_nobody(tmp_path):
    dataset = dataset_of(tmp_path, {RUN: {}, RUN.replace("sub-01/", "sub-01 copy/"): {}})
    assert {subject.label: len(subject.runs) for subject in dataset.subjects} == {"01": 1, "01 copy": 0}


def test_contrasts_go_to_the_tasks_that_have_their_conditions(tmp_path):
    images = {f"sub-0{n}/func/sub-0{n}_task-{task}_bold": {} for n in (1, 2, 3) for task in ("see", "move", "rest")}
    header = "onset\tduration\ttrial_type\n"
    texts = {
        "task-see_events.tsv": f"{header}0\t5\tface\n9\t5\thouse\n20\t5\tfixation\n",
        "task-move_events.tsv": f"{header}0\t5\tleft\n",
        "sub-01/func/sub-01_task-move_events.tsv": f"{header}0\t5\tleft\n9\t1\tslip\n",
    }
    dataset = dataset_of(tmp_path, images, texts)

    def weights(given):
        return {name: [own.weights for own in task.contrasts] for name, task in tasks_of(dataset, given).items()}

    assert weights(None) == {"see": [{"face": 0.5, "house": 0.5, "fixation": -1}], "move": [{"left": 1}], "rest": []}
    assert weights(["face - house", "2 * left"]) == {
        "see": [{"face": 1, "house": -1}],
        "move": [{"left": 2}],
        "rest": [],
    }
    labels = [own.label for own in tasks_of(dataset, {"a b": "face", "A.B": "house", "面": "face"})["see"].contrasts]
    assert len({label.casefold() for label in labels}) == 3
    assert all(label.isalnum() and label.isascii() for label in labels)


def test_a_visits_own_values_come_from_sessions_tsv(tmp_path):
    (tmp_path / "sub-01").mkdir()
    (tmp_path / "participants.tsv").write_text("participant_id\tage\nsub-01\t30\nsub-02\t40\nsub-02\t41\n")
    (tmp_path / "sub-01/sub-01_sessions.tsv").write_text("session_id\tdose\nses-2\t5\nses-1\t0\nses-3\tn/a\n")
    visits = [("01", "1"), ("01", "2"), ("01", "3"), ("02", "1"), ("03", "1")]
    design, causes = Participants(tmp_path, None).design(visits, "age + dose + session")
    assert design.to_dict("list") == {"age": [30, 30], "dose": [0, 5], "session": ["ses1", "ses2"]}
    assert list(causes.values()) == [
        "It has no value for dose.",
        "It has 2 rows in participants.tsv.",
        "It has no row in participants.tsv.",
    ]


def test_fmripreps_own_table_gives_its_framewise_displacement(data):
    import pandas

    path = data("fmri/designs/fmriprep/test-v21_desc-confounds_timeseries.tsv")
    table = pandas.read_csv(path, sep="\t")
    columns, _ = _read_fmriprep(path, mg.Volume(np.zeros((len(table), 2, 2, 2))))
    np.testing.assert_allclose(columns["framewise_displacement"], table["framewise_displacement"], atol=1e-3)
    np.testing.assert_allclose(columns["csf"], table["csf"])


@pytest.mark.parametrize("seed", range(12))
def test_dummy_volumes_are_counted_despite_drift(seed):
    random = np.random.default_rng(seed)
    run = (
        random.normal(1000, 20, (60, 4, 12, 12))
        * np.linspace(1, 1 + random.uniform(-0.02, 0.02), 60)[:, None, None, None]
    )
    count = seed % 4
    run[:count] *= 1.04 + 0.3 * 0.2 ** np.arange(count)[:, None, None, None]
    assert quality.count_dummies(mg.Volume(run)) == count


def test_tsnr_and_dvars_follow_their_formulas():
    series = np.random.default_rng(0).normal(1000, 10, (200, 20_000)).astype(np.float32)
    series[0] += 300
    measured = quality.Quality.of(series, dummies=1)
    assert np.median(measured.tsnr) == pytest.approx(100, rel=0.02)
    np.testing.assert_allclose(measured.dvars[2:], np.sqrt(2), rtol=0.03)
    assert np.isnan(measured.dvars[:2]).all()


def timing_check(seed, true_tr=2.0, shift=0.0, strength=3.0):
    random = np.random.default_rng(seed)
    onsets = np.cumsum(random.uniform(22, 34, 8)) - 10
    run = random.normal(size=(150, 8, 10, 10))
    for frame in range(1, 150):
        run[frame] += 0.4 * run[frame - 1]
    run[:, :2, :3, :3] += strength * block_response(true_tr * np.arange(150), onsets + shift)[:, None, None, None]
    events = {"task": np.column_stack([onsets, np.full(8, 16), np.ones(8)])}
    volume = mg.Volume(run + 100, np.diag([7, 7, 7, 1]))
    return check_timing(volume, np.ones(run.shape[1:], bool), events, Timing("run", 150, 2.0), np.empty((150, 0)))


@pytest.mark.parametrize("seed", range(6))
def test_timing_that_is_right_passes_with_or_without_activity(seed):
    assert timing_check(seed) == timing_check(seed, strength=0) == timing_check(seed, shift=1.5) == []


@pytest.mark.parametrize("true_tr", [1.7, 2.3])
def test_a_wrong_tr_is_caught_though_no_event_overruns(true_tr):
    with pytest.raises(mg.MedGPUError, match="far better at a TR") as error:
        timing_check(0, true_tr)
    assert float(str(error.value).split("TR of ")[1].split()[0]) == pytest.approx(true_tr, abs=0.02)


@pytest.mark.parametrize("volumes", [156, 120])
def test_a_real_runs_wrong_tr_is_caught_and_its_right_one_passes(data, volumes):
    """dcm2niix wrote 1.79 s for this run. Of the shorter piece, only the events that fit into it are kept."""
    folder = data("anatomy/bids_task/sub-02/func")
    run = mg.load(folder / "sub-02_task-oneback_bold.nii.gz")
    run = run.with_data(np.asarray(run.data[:volumes], np.float32))
    brain = run.data[0] > run.data[0].mean()
    events = read_events(folder / "sub-02_task-oneback_events.tsv", "run", np.inf, [])
    if volumes < 156:
        events = {name: own[own[:, 0] < 1.79 * volumes] for name, own in events.items()}
    no_confounds = np.empty((volumes, 0))
    assert check_timing(run, brain, events, Timing("run", volumes, 2.0), no_confounds) == []
    with pytest.raises(mg.MedGPUError, match=r"far better at a TR of (2|1\.9[89]|2\.0[12]) s than at 1\.79 s"):
        check_timing(run, brain, events, Timing("run", volumes, 1.79), no_confounds)


def short_check(seed, units=(1, 1), strength=3.0, blocks=4):
    """Two conditions take turns in 60 volumes. The events' onsets and durations are given in `units` of seconds."""
    random = np.random.default_rng(seed)
    onsets = (8 + 26 * np.arange(4) + random.uniform(-2, 2, 4))[:blocks]
    run = random.normal(size=(60, 8, 10, 10))
    events = {}
    for number, name in enumerate(("faces", "houses")):
        own = onsets[number::2]
        run[:, 4 * number : 4 * number + 2, :3, :3] += (
            strength * block_response(2.0 * np.arange(60), own)[:, None, None, None]
        )
        events[name] = np.column_stack([own, 0 * own + 16, 0 * own + 1]) / [*units, 1]
    volume = mg.Volume(run + 100, np.diag([7, 7, 7, 1]))
    return check_timing(volume, np.ones(run.shape[1:], bool), events, Timing("run", 60, 2.0), np.empty((60, 0)))


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("units", [(2, 1), (2, 2)])
def test_onsets_in_volumes_are_refused_or_without_activity_warned_of(seed, units):
    with pytest.raises(mg.MedGPUError, match="onsets count volumes of 2 s"):
        short_check(seed, units)
    assert "do not count volumes" in short_check(seed, units, strength=0)[0]


@pytest.mark.parametrize("seed", range(6))
def test_right_events_are_never_refused_though_the_runs_second_half_is_rest(seed):
    assert short_check(seed) == short_check(seed, strength=0) == short_check(seed, blocks=2, strength=5) == []
    for strength in (0, 1, 2):
        assert all("end at" in text for text in short_check(seed, blocks=2, strength=strength))


def test_onsets_that_do_not_count_from_the_first_volume_are_warned_of():
    assert "10 s later" in timing_check(0, shift=10)[0]


def test_a_tissue_signal_that_follows_the_task_is_not_fitted_and_motion_that_does_is_warned_of():
    noise = np.random.default_rng(0).normal(size=(3, 150))
    onsets = np.arange(10.0, 280, 40)
    events = {"task": np.column_stack([onsets, np.full(7, 16), np.ones(7)])}
    response = block_response(2.0 * np.arange(150), onsets)
    timing = Timing("run", 150, 2.0)
    confounds = {"rot_x": noise[0], "white_matter": 700 + noise[1] + 3 * response, "csf": 900 + noise[2]}
    assert list(without_task_signals(confounds, events, timing, [])) == ["rot_x", "csf"]
    assert warnings_of_overlap({"rot_x": noise[0]}, events, timing) == []
    assert "of task" in warnings_of_overlap({"rot_x": noise[0] + 9 * response}, events, timing)[0]


def test_only_values_far_on_the_bad_side_are_flagged():
    tsnr = next(measure for measure in MEASURES if measure.key == "tsnr")
    values = [80, 82, 79, 81, 76, 40, 150]
    assert flagged([{"tsnr": value} for value in values] + [{}], tsnr) == [value == 40 for value in values] + [False]
    assert flagged([{"tsnr": 10}, {"tsnr": 80}], tsnr) == [True, False]


def diffusion_analyses(folder, highest):
    """`highest` has each scan's highest b-value, or None if its preprocessing failed."""
    dataset_of(folder, {f"{name.partition('_')[0]}/dwi/{name}_dwi": {} for name in highest})
    plan = planned(folder, folder / "out", {})
    outcomes = {stage.key: Outcome({"status": "failed"}) for own in plan.stages.values() for stage in own}
    for name, b in highest.items():
        outcomes[f"{name} diffusion preprocessing"] = Outcome({"highest_b": b} if b else {})
    return list(analyses_of(plan, outcomes, ["md"]))


def test_a_visits_scans_of_different_b_values_are_not_averaged(tmp_path):
    highest = {"sub-1_acq-a": 1000, "sub-1_acq-b": 2500, "sub-2_acq-a": 1005, "sub-2_acq-b": None}
    low, high = diffusion_analyses(tmp_path, highest)
    assert (low.name, high.title) == ("dwi_b-1000_param-md", "diffusion up to b = 2500: md")
    assert [stage.title for stage in high.stages] == ["sub-1_acq-b", "sub-2_acq-b"]
    assert "sub-1_acq-b" not in [stage.title for stage in low.stages]


@pytest.mark.parametrize(("other", "is_warned"), [(1010, False), (2000, True)])
def test_subjects_whose_b_values_differ_are_tested_together_with_a_warning(tmp_path, other, is_warned):
    (analysis,) = diffusion_analyses(tmp_path, {"sub-1_dir-AP": 1000, "sub-1_dir-PA": 1000, "sub-2": other})
    assert len(analysis.stages) == 3
    assert ("highest b-value" in analysis.warning) == is_warned
