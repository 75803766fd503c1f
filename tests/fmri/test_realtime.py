"""The real-time session's model, against the offline test and nilearn, and what it does with faulty volumes."""

import doctest
import gc
import json
import re
import threading
import tracemalloc
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage

import napari_medgpu as mg
from napari_medgpu.compute import Backend
from napari_medgpu.fmri import RealTimeSession, preprocess, subject_test
from napari_medgpu.fmri.realtime import device_thread
from napari_medgpu.fmri.realtime import session as session_module
from napari_medgpu.fmri.realtime.classifier import Classifier
from napari_medgpu.fmri.realtime.model import RunningModel

AFFINE = np.diag([4.0, 4.0, 5.0, 1.0])
BLOCKS = "rest 16, faces 12, rest 12, houses 12"
PLAIN = {"tr": 2, "motion": False, "fwhm": 0, "device": "cpu"}
OLS = PLAIN | {"noise_model": "ols"}
OFFLINE = {"n_permutations": 1, "scaling": "none", "as_is": True, "device": "cpu"}


def noise(volumes, shape=(2, 3, 4)):
    return np.random.default_rng(0).normal(1000, 10, (volumes, *shape)).astype(np.float32)


def moving_head(volumes, shape=(10, 18, 16)):
    random = np.random.default_rng(0)
    radius = sum(axis**2 for axis in np.ix_(*(np.linspace(-1, 1, n) for n in shape)))
    texture = ndimage.gaussian_filter(random.normal(size=shape), 1.2)
    head = ndimage.gaussian_filter((radius < 0.6) * (1000 + 200 * texture / texture.std()), 0.7)
    frames = [ndimage.shift(head, shift, mode="nearest") for shift in random.uniform(-0.3, 0.3, (volumes, 3))]
    return mg.Volume(np.float32(frames + random.normal(0, 5, (volumes, *shape))), AFFINE, tr=2)


def first(bold):
    return bold.with_data(bold.data[0])


def replay(session, frames, order=None):
    with session:
        return [session.add(frames[index], index) for index in (range(len(frames)) if order is None else order)]


def by_least_squares(design, values, weights):
    """t, with the columns scaled only to spare the solver."""
    lengths = np.maximum(np.linalg.norm(design, axis=0), 1e-300)
    design, weights = design / lengths, np.pad(weights, (0, design.shape[1] - len(weights))) / lengths
    values, inverse = values.reshape(len(values), -1).astype(float), np.linalg.pinv(design, 1e-9)
    values = values - values.mean(axis=0)
    variance = ((values - design @ (inverse @ values)) ** 2).sum(axis=0) / (len(design) - np.linalg.matrix_rank(design))
    return weights @ inverse @ values / np.sqrt(variance) / np.linalg.norm(weights @ inverse)


@pytest.mark.parametrize(("contrast", "drift"), [("faces - houses", "cubic"), ("faces; houses", "cosine")])
def test_the_maps_and_the_motion_equal_the_offline_ones(device, contrast, drift):
    bold = moving_head(24)
    bold = bold.with_data(bold.data, slice_times=np.arange(10) / 5)
    options = {"mask": bold.data[0] > 300, "fwhm": 7, "drift": drift, "high_pass": 0.03, "hrf": "glover"}
    session = RealTimeSession(first(bold), BLOCKS, contrast, n_volumes=24, noise_model="ols", device=device, **options)
    replay(session, bold.data)
    corrected = preprocess(bold, steps=["motion"], reference=0, device="cpu")
    offline = subject_test(corrected["bold"], BLOCKS, contrast, **OFFLINE, **options)
    live = session.result()
    assert list(live) == (["t", "effect", "mask"] if drift == "cubic" else ["F", "mask"])
    for name in live:
        np.testing.assert_allclose(live[name].data, offline[name].data, atol=3e-3, rtol=2e-3)
    np.testing.assert_allclose(live.tables["motion"], corrected.tables["motion"], atol=1e-4)
    assert live.summary["df"] == offline.summary["df"] and live["mask"].affine.tolist() == AFFINE.tolist()


def test_constant_and_nan_voxels_are_left_out_as_they_are_offline(real_device):
    bold = mg.Volume(noise(40, (4, 6, 6)), AFFINE, tr=2)
    bold.data[:, :, :2], bold.data[:, 1, 4, 4] = 7, np.nan
    session = RealTimeSession(first(bold), BLOCKS, "faces", n_volumes=40, **OLS | {"fwhm": 6, "device": real_device})
    assert not any(values["notes"] for values in replay(session, bold.data))
    offline = subject_test(bold, BLOCKS, "faces", mask=np.ones(bold.grid_shape), **OFFLINE)
    for name in ("t", "effect", "mask"):
        np.testing.assert_allclose(session.result()[name].data, offline[name].data, atol=1e-3)


def test_a_background_of_zeros_is_not_tested_although_aligning_spreads_values_into_it(real_device):
    bold = moving_head(24)
    head = bold.data[0] > 300
    bold = bold.with_data(bold.data * head)
    session = RealTimeSession(first(bold), BLOCKS, "faces", n_volumes=24, noise_model="ols", device=real_device)
    replay(session, bold.data)
    corrected = preprocess(bold, steps=["motion"], reference=0, device="cpu")["bold"]
    offline = subject_test(corrected, BLOCKS, "faces", mask=np.ones(bold.grid_shape), **OFFLINE)
    np.testing.assert_array_equal(session.result()["mask"].data, head)
    np.testing.assert_allclose(session.statistic().data, offline["t"].data * head, atol=3e-3, rtol=2e-3)


@pytest.mark.parametrize("n_volumes", [64, None])
def test_a_real_run_gives_nilearns_map(real_device, data, n_volumes):
    from nilearn.glm import compute_contrast
    from nilearn.glm.first_level import make_first_level_design_matrix, run_glm

    bold, events = mg.load(data("fmri/task_av/bold.nii.gz")), data("fmri/task_av/events.tsv")
    mask = mg.load(data("fmri/task_av/mask.nii.gz")).data > 0
    options = {"mask": mask, "motion": False, "fwhm": 0, "n_volumes": n_volumes, "device": real_device}
    replay(session := RealTimeSession(first(bold), events, "visual", noise_model="ols", **options), bold.data)
    design = make_first_level_design_matrix(
        3.0 * np.arange(64), pd.read_csv(events, sep="\t"), "spm", "polynomial", drift_order=3
    )
    fit = run_glm(bold.data[:, mask].astype(float), design.to_numpy(), noise_model="ols")
    expected = compute_contrast(*fit, 1.0 * (design.columns == "visual"), stat_type="t").stat()
    assert np.abs(session.statistic().data[mask] - expected).max() < 1e-3 and not session.result().warnings


def test_a_replay_finds_the_visual_and_the_auditory_cortex(real_device, data):
    bold, events = mg.load(data("fmri/task_av/bold.nii.gz")), data("fmri/task_av/events.tsv")
    replay(session := RealTimeSession(first(bold), events, mask="auto", device=real_device), bold.data)
    result = session.result()
    for name, place, other in (("visual", (7, 9, 35), "auditory"), ("auditory", (8, 30, 20), "visual")):
        t = result[f"{name}/t"].data
        assert t[place] > 1.3 * session.threshold(name) and t[place] > 0.8 * t.max()
        assert result[f"{other}/t"].data[place] < session.threshold(other)
        assert np.count_nonzero(t > session.threshold(name)) < 0.1 * result.summary["voxels"]
    assert session.contrasts == ("auditory", "visual") and result.summary["unaligned"] == 0


@given(order=st.lists(st.integers(0, 59), min_size=25, max_size=70), start=st.sampled_from([0, 900]))
def test_any_order_with_gaps_and_repeats_gives_the_fit_of_the_volumes_that_came(order, start):
    frames, order = noise(960), [start + index for index in order]
    session = RealTimeSession(frames[0], "rest 8, faces 8", n_volumes=960, **OLS)
    statuses = [values["status"] for values in replay(session, frames, order)]
    assert statuses == [
        "duplicate" if index in order[:at] else "late" if index < max(order[: at + 1]) else "ok"
        for at, index in enumerate(order)
    ]
    came, result = sorted(set(order)), session.result()
    assert session.count == result.summary["volumes"] == len(came) == len(order) - result.summary["duplicates"]
    if len(came) > 10 and came[-1] - came[0] > 20:
        regressor = result.tables["design"]["faces"].to_numpy()[came]
        design = np.c_[regressor, np.vander(np.array(came) - np.mean(came), 4)]
        np.testing.assert_allclose(result["t"].data.ravel(), by_least_squares(design, frames[came], [1]), atol=1e-3)


def test_the_map_is_right_at_every_volume_and_absent_until_it_can_be_estimated(real_device):
    frames, maps = noise(40), []
    with RealTimeSession(frames[0], BLOCKS, n_volumes=40, **OLS | {"device": real_device}) as session:
        assert list(session.result()) == ["mask"] and "too few to estimate faces" in session.result().warnings[0]
        for frame in frames:
            session.add(frame)
            maps.append((session.statistic("faces"), session.statistic("houses"), session.threshold()))
    task = session.result().tables["design"][["faces", "houses"]].to_numpy()
    for count, (faces, houses, threshold) in enumerate(maps, 1):
        assert [faces is not None, houses is not None] == task[:count].any(axis=0).tolist()
        assert (threshold is None) == (faces is None)
        if faces is not None:
            expected = by_least_squares(np.c_[task[:count], np.vander(np.arange(count), 4)], frames[:count], [1, 0])
            np.testing.assert_allclose(faces.data.ravel(), expected, atol=1e-3)


def test_thousands_of_volumes_lose_no_precision_and_take_no_more_memory(real_device):
    frames = np.float32(1e6 + 300 * np.linspace(0, 1, 4000)[:, None, None, None] ** 2 + noise(4000) / 10)
    options = OLS | {"region": np.ones((2, 3, 4)), "classify": "faces, houses", "train_seconds": 200}
    with RealTimeSession(frames[0], BLOCKS, "faces - houses", **options | {"device": real_device}) as session:
        for frame in frames[:3700]:
            session.add(frame)
        tracemalloc.start()
        for frame in frames[3700:]:
            session.add(frame)
        grown = tracemalloc.get_traced_memory()[0]
        tracemalloc.stop()
    design = np.c_[session.result().tables["design"][["faces", "houses"]], np.vander(np.linspace(-1, 1, 4000), 4)]
    np.testing.assert_allclose(session.statistic().data.ravel(), by_least_squares(design, frames, [1, -1]), atol=1e-5)
    assert grown < 30_000  # a list of the values would take ten times that


def test_faulty_volumes_are_noted_and_the_values_are_json(real_device):
    bold, heard = moving_head(8), []
    frames = bold.data.copy()
    frames[4], frames[6, 5, 9, 8] = 0, np.inf
    session = RealTimeSession(first(bold), BLOCKS, region=frames[0] > 900, callback=heard.append, device=real_device)
    found = replay(session, frames, [0, 3, 1, 3, 4, 6, 7])
    assert heard == found == json.loads(json.dumps(found, allow_nan=False)) and len({tuple(own) for own in found}) == 1
    assert [(own["time"], own["status"], " ".join(own["notes"])) for own in found] == [
        (0, "ok", ""),
        (6, "ok", "Volumes 1 to 2 are missing."),
        (2, "late", "Volume 1 came after volume 3. It is in the model at its own time."),
        (6, "duplicate", "Volume 3 has been added already, so this one was skipped."),
        (8, "unaligned", "Volume 4 could not be aligned with the reference, and was left out."),
        (12, "ok", "1 voxels are NaN or infinite, and were given the reference's values. Volume 5 is missing."),
        (14, "ok", ""),
    ]
    for skipped in found[3:5]:
        assert (skipped["motion"], skipped["framewise_displacement"], skipped["percent_change"]) == (
            None,
            None,
            {"1": None},
        )
    change = np.abs(np.subtract(*(list(found[at]["motion"].values()) for at in (5, 1))))
    assert found[5]["framewise_displacement"] == pytest.approx(change[:3].sum() + 50 * change[3:].sum())
    result = session.result()
    assert result.tables["volumes"]["status"].tolist() == [
        "ok",
        "late",
        "missing",
        "ok",
        "unaligned",
        "missing",
        "ok",
        "ok",
    ]
    assert result.tables["motion"]["trans_x"].isna().tolist() == [False, False, True, False, True, True, False, False]
    assert "2 of 8 volumes are missing (2, 5;" in result.warnings[0] and json.dumps(
        dict(result.summary), allow_nan=False
    )


def test_a_foreign_volume_is_refused_and_changes_nothing_and_another_voxel_order_is_understood():
    bold = mg.Volume(noise(30), AFFINE, tr=2)
    mirror = AFFINE @ [[-1, 0, 0, 3], [0, 1, 0, 0], [0, 0, 1, 0], [0, 0, 0, 1]]
    sessions = [RealTimeSession(first(bold), BLOCKS, n_volumes=30, **PLAIN) for _ in range(2)]
    replay(sessions[0], bold.data)
    for frame in bold.data:
        sessions[1].add(mg.Volume(frame[..., ::-1], mirror))
        for wrong, index, message in [
            (frame[1:], None, "not on the grid"),
            (mg.Volume(frame, 2 * AFFINE - np.diag([0, 0, 0, 1])), None, "another position or voxel size"),
            (bold, None, "one at a time"),
            (frame * np.nan, None, "Every voxel"),
            (frame, -1, "index must be"),
            (frame, 30, "larger n_volumes"),
        ]:
            with pytest.raises(mg.MedGPUError, match=message):
                sessions[1].add(wrong, index)
    np.testing.assert_array_equal(sessions[1].statistic(), sessions[0].statistic())
    sessions[1].close()
    with pytest.raises(mg.MedGPUError, match="closed"):
        sessions[1].add(bold.data[0])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tr": None}, "TR of reference is not known"),
        ({"drift": "cosine"}, "Give n_volumes"),
        ({"motion": True}, "motion correction needs 16"),
        ({"contrast": "cats"}, "cats"),
        ({"events": None, "contrast": "faces"}, "Give those too"),
        ({"events": {"onset": [0, 100], "duration": [100, 100]}, "n_volumes": 20}, "after its end"),
        ({"region": np.zeros((2, 3, 4))}, "is empty"),
        ({"region": np.full((2, 3, 4), 0.5)}, "whole numbers"),
        ({"region": noise(1)[0] > 1000, "mask": noise(1)[0] < 1000}, "outside the mask"),
        ({"classify": ["faces", "houses"]}, "Give both"),
        ({"classify": "faces", "train_seconds": 60}, "two or more"),
        ({"classify": "faces, houses", "train_seconds": 30}, "0 volumes of 'houses'"),
        ({"classify": "faces, houses", "train_seconds": 60, "n_volumes": 30}, "no volume of the run"),
        ({"classify": "faces, houses", "train_runs": noise(30, (2, 3, 5))}, "not on the grid"),
        ({"noise_model": "arma"}, "noise_model must be"),
        ({"callback": "log.txt"}, "must be a function"),
        ({"device": "gpu"}, "device must be"),
    ],
)
def test_wrong_options_are_refused_before_the_first_volume(options, message):
    with pytest.raises(mg.MedGPUError, match=message):
        RealTimeSession(noise(1)[0], **PLAIN | {"events": BLOCKS} | options)


def test_a_session_that_does_not_fit_is_refused(monkeypatch):
    monkeypatch.setenv("MEDGPU_MEMORY_LIMIT", "2MB")
    with pytest.raises(mg.MedGPUError, match="needs at least"):
        RealTimeSession(noise(1, (20, 30, 30))[0], BLOCKS, **PLAIN)


EVERY_STEP = {"tr": 1, "n_volumes": 60, "classify": "task, rest", "train_seconds": 24, "delay": 0}


def every_step(bold, device):
    return RealTimeSession(first(bold), "rest 6, task 6", region=bold.data[0] > 900, device=device, **EVERY_STEP)


@pytest.mark.parametrize("shape", [(22, 64, 64), (130, 130, 130)], ids=["recorded", "too large to record"])
def test_a_session_on_a_gpu_fits_in_the_memory_that_it_asks_for_and_gives_the_cpus_motion(gpu, monkeypatch, shape):
    bold = moving_head(3, shape)
    expected = preprocess(bold, steps=["motion"], reference=0, device="cpu").tables["motion"]
    monkeypatch.setenv("MEDGPU_MEMORY_LIMIT", "2MB")
    with pytest.raises(mg.MedGPUError, match="needs at least") as refusal:
        every_step(bold, gpu)
    needed, unit = re.search(r"needs at least (\S+) (\w+)", str(refusal.value)).groups()
    monkeypatch.setenv("MEDGPU_MEMORY_LIMIT", f"{1.01 * float(needed):.3f}{unit}")
    session = every_step(bold, gpu)
    assert replay(session, [*bold.data] * 20)[-1]["state"] and session.statistic() is not None
    np.testing.assert_allclose(session.result().tables["motion"][:3], expected, atol=2e-3)


def test_a_gpu_gives_no_new_memory_during_a_run_and_gets_all_back_at_its_end(gpu, monkeypatch):
    from napari_medgpu.compute import cuda

    pools, job_pool, bold = [], cuda.JobPool, moving_head(3, (40, 90, 90))
    monkeypatch.setattr(cuda, "JobPool", lambda: pools.append(job_pool()) or pools[-1])

    def taken():
        return sum(pool.total_bytes() for pool in pools[-1]._pools.values())

    with every_step(bold, gpu) as session:
        at_first = taken()
        for frame in [*bold.data] * 20:
            session.add(frame)
        assert taken() == at_first > 0
    assert taken() == 0


def test_a_device_that_cannot_be_opened_gives_its_error(monkeypatch):
    monkeypatch.setattr("napari_medgpu.compute.Backend.active", lambda _: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        RealTimeSession(noise(1)[0], BLOCKS, **PLAIN)


def test_other_threads_may_look_and_add_meanwhile(real_device):
    frames = noise(60)
    alone, shared = (RealTimeSession(frames[0], BLOCKS, n_volumes=60, **OLS | {"device": real_device}) for _ in "ab")
    replay(alone, frames)
    with shared, ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda index: (shared.add(frames[index], index), shared.statistic(), shared.result()), range(60)))
    np.testing.assert_allclose(shared.statistic(), alone.statistic(), atol=1e-5)


def test_the_values_do_not_wait_for_the_model_but_the_map_does(monkeypatch):
    frames, add, allowed = noise(40), RunningModel.add, threading.Event()
    with RealTimeSession(frames[0], BLOCKS, **PLAIN) as held, RealTimeSession(frames[0], BLOCKS, **PLAIN) as free:
        for frame in frames[:-1]:
            held.add(frame), free.add(frame)
        free.add(frames[-1])
        expected = free.statistic().data
        held.threshold()  # the model catches up, so that only the last volume is held back
        monkeypatch.setattr(RunningModel, "add", lambda *arguments: allowed.wait(20) and add(*arguments))
        assert held.add(frames[-1])["index"] == 39 and held.count == 40
        frames[-1] = np.nan  # a scanner's program uses its buffer again
        threading.Timer(0.05, allowed.set).start()
        np.testing.assert_array_equal(held.statistic().data, expected)
        assert held.threshold() == free.threshold()


LEARNING = PLAIN | {"classify": "faces, houses", "train_seconds": 60}


def test_the_classifier_is_trained_in_the_pause_after_the_last_examples_values(monkeypatch):
    train, allowed, trained = Classifier.train, threading.Event(), threading.Event()
    with RealTimeSession(noise(1)[0], BLOCKS, **LEARNING) as session:
        monkeypatch.setattr(Classifier, "train", lambda own: (allowed.wait(20), train(own), trained.set()))
        notes = [session.add(frame)["notes"] for frame in noise(30)]
        assert "has learnt" in notes[-1][0] and not trained.is_set()
        allowed.set()
        assert trained.wait(20) and session.add(noise(1)[0])["state"]


@pytest.mark.parametrize("step", ["upload", "download"])
@pytest.mark.parametrize("index", [0, 12, 29])
def test_a_shortage_behind_a_volumes_values_is_raised_while_it_lasts_and_loses_nothing(monkeypatch, step, index):
    """The model uploads, and the classifier downloads. Both do so in the device's thread, between the calls."""
    frames, is_short, original = noise(40), threading.Event(), getattr(Backend, step)
    expected = replay(undisturbed := RealTimeSession(frames[0], BLOCKS, **LEARNING), frames)
    monkeypatch.setattr(device_thread, "_SECONDS_BEFORE_CHORES", 60)
    monkeypatch.setattr(Backend, step, lambda *given: bytearray(1 << 60) if is_short.is_set() else original(*given))
    with RealTimeSession(frames[0], BLOCKS, **LEARNING) as session:
        for frame in frames[: index + 1]:
            session.add(frame)
        is_short.set()
        for call in (session.result, lambda: session.add(frames[index + 1])):
            with pytest.raises(mg.MedGPUError, match="the memory ran out"):
                call()
        is_short.clear()
        last = [session.add(frame) for frame in frames[index + 1 :]][-1]
    assert last["probabilities"] == expected[-1]["probabilities"] is not None and session.count == 40
    np.testing.assert_array_equal(session.statistic().data, undisturbed.statistic().data)


def test_the_examples_are_freed_soon_after_the_training():
    frames = noise(40, (10, 50, 50))
    tracemalloc.start()
    with RealTimeSession(frames[0], BLOCKS, **LEARNING) as session:
        held = [session.add(frame) and tracemalloc.get_traced_memory()[0] for frame in frames]
    tracemalloc.stop()
    assert held[29] - held[-1] > 25 * frames[0].nbytes / 2


def test_a_forgotten_session_gives_its_device_back():
    before = set(threading.enumerate())
    session = RealTimeSession(noise(1)[0], **PLAIN)
    assert session.add(noise(1)[0])["condition"] is None and session.statistic() is None
    started = {thread for thread in set(threading.enumerate()) - before if not thread.name.startswith("medgpu part")}
    del session
    gc.collect()
    for thread in started:
        thread.join(10)
    assert started and not any(thread.is_alive() for thread in started)


def is_walked(thing):
    return any(each is thing for each in gc.get_objects())


def test_the_garbage_collector_walks_only_new_objects_while_any_session_is_open():
    old = []
    with RealTimeSession(noise(1)[0], **PLAIN):
        RealTimeSession(noise(1)[0], **PLAIN).close()
        assert is_walked([]) and not is_walked(old)
    assert is_walked(old)
    forgotten = RealTimeSession(noise(1)[0], **PLAIN)
    assert not is_walked(old)
    del forgotten
    assert is_walked(old)


def test_a_session_forgotten_within_a_cycle_is_freed_by_the_next():
    owner = []
    owner.append(RealTimeSession(noise(1)[0], callback=owner.append, **PLAIN))
    forgotten = weakref.ref(owner[0])
    del owner
    with RealTimeSession(noise(1)[0], **PLAIN):
        assert forgotten() is None


def test_the_example_runs():
    outcome = doctest.testmod(session_module)
    assert outcome.attempted and not outcome.failed
