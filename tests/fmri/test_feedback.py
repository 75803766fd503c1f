"""A real-time session's percent signal change and classifier."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import signal

import napari_medgpu as mg
from napari_medgpu import compute
from napari_medgpu.fmri import RealTimeSession
from napari_medgpu.fmri.realtime.classifier import Classifier

BLOCKS = "rest 20, faces 20, rest 20, houses 20"
PLAIN = {"tr": 2, "motion": False, "fwhm": 0, "device": "cpu"}
SHAPE = (3, 6, 6)


def task_run(volumes=160, noise=3.0, drift=30.0, seed=0):
    """Each condition raises a slice of its own by 2%, two volumes after its onset. Also the conditions."""
    conditions = np.roll(np.resize(np.repeat(["rest", "faces", "rest", "houses"], 10), volumes + 2), 2)[:volumes]
    conditions[:2] = "rest"
    random = np.random.default_rng(seed)
    frames = random.normal(1000, noise, (volumes, *SHAPE))
    frames += np.multiply.outer(np.linspace(0, drift, volumes), random.uniform(-1, 1, SHAPE))
    frames[conditions == "faces", 0] *= 1.02
    frames[conditions == "houses", 1] *= 1.02
    return frames, conditions


def replay(frames, events=BLOCKS, order=None, **options):
    with RealTimeSession(frames[0], events, n_volumes=len(frames), **PLAIN | options) as session:
        values = [session.add(frames[index], index) for index in (range(len(frames)) if order is None else order)]
    return values, session.result()


def test_percent_change_is_each_labels_own(device):
    frames, conditions = task_run(60, noise=0, drift=0)
    painted = np.zeros((60, *SHAPE), np.uint8)  # as a Labels layer on a 4D scan is
    painted[5, 0, 1:3], painted[9, 1, 2:] = 3, 12
    values, result = replay(frames, region=painted, device=device)
    assert [own["condition"] for own in values] == conditions.tolist()
    assert values[0]["percent_change"] == {"3": None, "12": None}
    for label, condition in ("3", "faces"), ("12", "houses"):
        found = [own["percent_change"][label] for own in values[1:]]
        np.testing.assert_allclose(found, 2 * (conditions[1:] == condition), atol=1e-4)
        assert result.tables["volumes"][f"percent_change_{label}"][1:].tolist() == found


def test_the_baseline_is_the_latest_20_s_of_settled_rest_in_the_smoothed_run():
    bold = mg.Volume(task_run(60)[0], np.diag([3, 3, 3, 1]))
    region = np.arange(108).reshape(SHAPE) < 8
    with RealTimeSession(bold, BLOCKS, region=region, **PLAIN | {"fwhm": 6}) as session:
        found = [session.add(frame)["percent_change"]["1"] for frame in bold.data]
    means = mg.filters.smooth(bold, 6).data[:, region].mean(axis=1)
    # Faces are shown in volumes 10 to 19. Their rest is settled from 24 to 31: two delays after, to one after 30.
    baselines = {15: range(2, 12), 26: [*range(4, 12), 24, 25], 40: [10, 11, *range(24, 32)]}
    for index, rest in baselines.items():
        assert found[index] == pytest.approx(100 * (means[index] / means[list(rest)].mean() - 1), abs=1e-4)


def test_without_events_the_baseline_is_the_first_20_s():
    frames = np.multiply.outer(100 + np.arange(30), np.ones(SHAPE))
    values, result = replay(frames, None, region=np.ones(SHAPE))
    assert values[-1]["percent_change"]["1"] == pytest.approx(100 * (129 / 104.5 - 1)) and list(result) == ["mask"]


@pytest.mark.parametrize("classes", [("faces", "houses"), ("faces", "houses", "rest")])
def test_a_classifier_learns_from_the_first_blocks_and_labels_the_rest(device, classes):
    frames, conditions = task_run()
    values, result = replay(frames, classify=classes, train_seconds=160, device=device)
    assert all(own["state"] is own["probabilities"] is None for own in values[:80])
    assert values[79]["notes"] == [f"The classifier has learnt from {np.isin(conditions[:80], classes).sum()} volumes."]
    right = [own["state"] == own["condition"] for own in values[80:] if own["condition"] in classes]
    assert result.summary["accuracy"] == np.mean(right) > 0.95 and result.summary["classified"] == len(right)
    assert tuple(values[-1]["probabilities"]) == classes and sum(values[-1]["probabilities"].values()) == pytest.approx(
        1
    )


@pytest.mark.parametrize("brightness", [1e-15, 1e15])
def test_an_earlier_run_serves_a_run_without_events_at_any_brightness(real_device, brightness):
    (earlier, _), (frames, conditions), seen = task_run(seed=1), task_run(80), []
    options = {"train_runs": brightness * earlier, "train_events": BLOCKS, "progress": lambda *both: seen.append(both)}
    values, _ = replay(brightness * frames, None, classify="faces, houses", device=real_device, **options)
    states = np.array([own["state"] for own in values])
    assert (states == conditions)[conditions != "rest"].all() and seen[-1] == (161, 161)


@pytest.mark.parametrize("last_has_ended", [False, True])
def test_the_chosen_voxels_are_those_that_the_classes_explain_best_within_runs(device, last_has_ended):
    random, runs = np.random.default_rng(0), [list("aabbbc-" * 3), list("abcc--" * 5)]
    values = [random.normal(random.normal(size=900), random.uniform(1, 3, 900), (len(run), 900)) for run in runs]
    with compute.on(device) as backend:
        classifier = Classifier(backend, "abc", 900)
        for run, own in zip(runs, values, strict=True):
            for condition, volume in zip(run, own, strict=True):
                classifier.learn(backend.upload(volume, np.float32), condition)
            if run is runs[0] or last_has_ended:
                classifier.end_run()
        classifier.train()
        chosen = set(classifier.places.tolist())
    table = pd.DataFrame(np.vstack([own - own.mean(axis=0) for own in values]), runs[0] + runs[1]).drop("-")
    between, total = table.groupby(level=0).transform("mean").var(), table.var()
    assert chosen == set((between / (total + 200 / 251 * total.mean())).nlargest(200).index)


def test_a_task_is_told_from_rest_in_a_small_mask_while_the_whole_image_fades(real_device):
    frames, conditions = task_run(drift=0)
    frames *= 1 - 0.1 * np.linspace(0, 1, len(frames))[:, None, None, None] ** 2
    active = np.zeros(SHAPE, bool)
    active[0] = True
    values, _ = replay(frames, mask=active, classify="faces, rest", train_seconds=120, device=real_device)
    states = np.array([own["state"] for own in values])
    assert np.mean((states == conditions)[60:][conditions[60:] != "houses"]) > 0.95


def test_learning_goes_on_while_a_class_has_gone_missing():
    frames, _ = task_run()
    values, result = replay(frames, order=[*range(30), *range(42, 160)], classify="faces, houses", train_seconds=84)
    assert "too few examples" in values[30]["notes"][1]
    assert result.tables["volumes"]["state"].first_valid_index() == 75  # after three volumes of houses, from 72


def test_noise_and_drift_are_classified_at_chance():
    accuracies = []
    for seed in range(8):
        random = np.random.default_rng(seed)
        frames = 1000 + random.normal(0, 3, (240, *SHAPE)) + random.normal(0, 1, (240, *SHAPE)).cumsum(axis=0)
        accuracies.append(
            replay(frames, "rest 20, task 20", classify="task, rest", train_seconds=160)[1].summary["accuracy"]
        )
    assert np.mean(accuracies) == pytest.approx(0.5, abs=0.06)


@settings(max_examples=6)
@given(cut=st.integers(1, 99))
def test_no_value_depends_on_a_later_volume(cut):
    """Two runs that part at `cut` give the same values until then, even for a volume that comes after all others."""
    frames, _ = task_run(100)
    other = np.concatenate([frames[:cut], task_run(100, seed=1)[0][::-1][cut:]])
    options = {"region": np.ones(SHAPE), "classify": "faces, houses", "train_seconds": 84, "fwhm": 2}
    one, two = ([own | {"latency_ms": 0} for own in replay(run, **options)[0]] for run in (frames, other))
    assert one[:cut] == two[:cut] and one[cut] != two[cut]
    late = replay(other, order=[*range(cut - 1), *range(cut, 100), cut - 1], **options)[0][-1]
    assert late["percent_change"] == one[cut - 1]["percent_change"] and late["state"] is None


def test_the_labels_do_not_come_from_the_events_of_the_run_that_is_labelled():
    (earlier, _), (frames, _) = task_run(seed=1), task_run(80)
    options = {"classify": "faces, houses", "train_runs": earlier, "train_events": BLOCKS}
    one, two = (replay(frames, events, **options)[0] for events in (BLOCKS, "houses 30, faces 10"))
    assert [own["probabilities"] for own in one] == [own["probabilities"] for own in two]


@pytest.mark.parametrize("condition", ["visual", "auditory"])
def test_the_first_half_of_a_short_real_run_is_enough_to_learn_from(data, condition):
    bold, events = mg.load(data("fmri/task_av/bold.nii.gz")), pd.read_csv(data("fmri/task_av/events.tsv"), sep="\t")
    options = {"classify": [condition, "rest"], "train_seconds": 96, "motion": False, "wait": False, "device": "cpu"}
    result = mg.fmri.follow_scan(bold, events[events["trial_type"] == condition], **options)
    assert result.summary["accuracy"] >= 0.8


def test_faces_and_houses_are_told_apart_nearly_as_well_as_by_scikit_learn_offline(real_device, data):
    from sklearn.preprocessing import StandardScaler
    from sklearn.svm import LinearSVC

    runs = [mg.load(data(f"fmri/task_haxby/run{number:02}_bold_1slice.nii.gz")) for number in range(1, 13)]
    events = [data(f"fmri/task_haxby/run{number:02}_events.tsv") for number in range(1, 13)]
    mask, times = mg.load(data("fmri/task_haxby/mask_1slice.nii.gz")).data > 0, 2.5 * np.arange(121)
    labels = np.full((12, 121), "", object)
    for own, path in zip(labels, events, strict=True):
        for onset, duration, name in pd.read_csv(path, sep="\t").to_numpy():
            own[(times >= onset) & (times < onset + duration)] = name
    shown = np.isin(labels, ["face", "house"])
    features = np.array([StandardScaler().fit_transform(signal.detrend(run.data[:, mask], axis=0)) for run in runs])
    offline = LinearSVC().fit(features[:6][shown[:6]], labels[:6][shown[:6]])

    # The signal rises at these onsets already, so there is no delay. The runs have been corrected for motion.
    options = {"mask": mask, "delay": 0, "motion": False, "n_volumes": 121, "device": real_device}
    options |= {"classify": ["face", "house"], "train_runs": runs[:6], "train_events": events[:6]}
    states = []
    for run in runs[6:]:
        with RealTimeSession(runs[5], **options) as session:
            states.append([session.add(frame)["state"] for frame in run.data])
    accuracy = np.mean((np.array(states) == labels[6:])[shown[6:]])
    assert accuracy >= max(0.8, offline.score(features[6:][shown[6:]], labels[6:][shown[6:]]) - 0.05)
