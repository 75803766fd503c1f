"""Watched folders and replays, with all that goes wrong in them."""

import gzip
import json
import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import nibabel
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import dicom
from support.scanner import AFFINE, EVENTS, export, log_of, nifti_bytes, small_run, t_of

import napari_medgpu as mg
from napari_medgpu.fmri.realtime import journal
from napari_medgpu.fmri.realtime.follow import follow_scan
from napari_medgpu.fmri.realtime.naming import series_and_number

RUN = small_run()


def follow(source, events=EVENTS, **options):
    lines = []
    options = {"motion": False, "wait": False, "device": "cpu", "callback": lines.append} | options
    return follow_scan(source, events, **options), lines


def indices(lines):
    return [line["index"] for line in lines]


def same(result, expected):
    np.testing.assert_allclose(result["t"].data_on_grid_of(RUN), expected, atol=2e-3)


class Watcher:
    def __init__(self):
        self.lines, self.notes, self.stop = [], [], threading.Event()
        self.note = self.notes.append

    def __call__(self, done, total):
        pass

    def until(self, condition):
        deadline = time.monotonic() + 60
        while not condition():
            assert not self.outcome.done(), self.outcome.result()
            assert time.monotonic() < deadline, self.notes
            time.sleep(0.005)

    def sees(self, index):
        self.until(lambda: index in indices(self.lines))
        return next(line for line in self.lines if line["index"] == index)

    def hears(self, words):
        self.until(lambda: any(words in note for note in self.notes))


@contextmanager
def watching(folder, **options):
    folder.mkdir(exist_ok=True)
    watcher = Watcher()
    ours = {"wait": True, "callback": watcher.lines.append, "stop": watcher.stop, "progress": watcher}
    with ThreadPoolExecutor(1) as pool:
        watcher.outcome = pool.submit(lambda: follow(folder, **ours | options)[0])
        try:
            watcher.hears("Waiting for volumes")
            yield watcher
        finally:
            watcher.stop.set()
    watcher.result = watcher.outcome.result()


@pytest.mark.parametrize(
    ("name", "first"),
    [("{}.nii", 0), ("vol{}.nii", 1), ("sub-01_run-2_{:03}_echo-1.nii", 1), ("f20240101-0006-{0:05}-{0:06}-01.nii", 1)],
)
def test_names_give_the_order_and_the_time_however_they_count(name, first, tmp_path):
    export(RUN, tmp_path / "subject", name=name, first=first)
    result, lines = follow(tmp_path)
    assert [line["time"] for line in lines] == [2.0 * index for index in range(30)]
    same(result, t_of(RUN))


@given(st.sampled_from(["vol_", "run-3_", "sub-07_bold", "20240101_"]), st.integers(0, 9999), st.integers(1, 6))
def test_the_counter_is_found_whatever_its_padding(start, number, width):
    assert series_and_number(f"{start}{number:0{width}}_e1") == (f"{start}#_e1", number)


def test_analyze_pairs_and_packed_files_with_the_tr_in_a_sidecar(tmp_path):
    for kind, name in (nibabel.AnalyzeImage, "pairs/Dump-{:04}.hdr"), (nibabel.Nifti1Image, "packed/v{}.nii.gz"):
        (folder := (tmp_path / name).parent).mkdir()
        for index, frame in enumerate(RUN.data):
            kind(frame.T, AFFINE).to_filename(tmp_path / name.format(index))
        with pytest.raises(mg.MedGPUError, match="TR is not in"):
            follow(folder)
        (folder / "bold.json").write_text('{"RepetitionTime": 2}')
        np.testing.assert_allclose(follow(folder)[0]["t"].data, t_of(RUN), atol=2e-3)


def test_a_pattern_marks_the_counter_and_first_skips_dummy_scans(tmp_path):
    for number, frame in enumerate([*small_run(3, seed=1).data, *RUN.data], 1):
        (tmp_path / f"v_{number}_{120000 + 2 * number}.nii").write_bytes(nifti_bytes(frame))
    result, _ = follow(tmp_path, pattern="v_#_*.nii", first=4)
    same(result, t_of(RUN))
    assert sum("before the first volume" in text for text in result.warnings) == 3


@settings(max_examples=6)
@given(st.sets(st.integers(1, 28), max_size=8))
def test_missing_files_leave_the_others_at_their_time(tmp_path_factory, lost):
    kept = [index for index in range(30) if index not in lost]
    export(RUN, folder := tmp_path_factory.mktemp("export"), kept)
    result, lines = follow(folder)
    assert indices(lines) == kept and result.summary["missing"] == len(lost)
    same(result, t_of(RUN, kept))


def test_foreign_duplicate_and_damaged_files_are_skipped_each_with_a_note(tmp_path):
    export(RUN, tmp_path)
    whole = nifti_bytes(RUN.data[7])
    odd = {
        "notes.txt": b"The subject coughed. " * 20,
        "anatomy.nii": whole,
        "anat_001.nii": nifti_bytes(np.ones((4, 4, 4), np.int16)),
        "vol_0003.nii.gz": gzip.compress(nifti_bytes(RUN.data[2])),
        "vol_0008.nii": whole[:700],
        "vol_0010.nii": nifti_bytes(RUN.data[9], np.diag([2, 2, 2, 1])),
        "vol_0012.nii": nifti_bytes(RUN.data[10]),
        "vol_0014.nii": nifti_bytes(RUN.data[:2]),
        "vol_0016.nii": whole[:700].ljust(len(whole), b"\0"),
        "vol_9999.nii": whole,
    }
    for name, content in odd.items():
        (tmp_path / name).write_bytes(content)
    result, _ = follow(tmp_path)
    assert [name for name in odd if not any(text.startswith(f"{name} is") for text in result.warnings)] == []
    same(result, t_of(RUN, sorted(set(range(30)) - {7, 9, 11, 13, 15})))
    assert result.summary["duplicates"] == 2


@pytest.mark.parametrize(("strays", "wait"), [([4, 5], True), ([0, 1], False)])
def test_a_few_newer_files_of_another_name_are_not_taken_for_the_run(strays, wait, tmp_path):
    export(RUN, tmp_path)
    export(RUN, tmp_path, strays, name="vol_{:04}_copy.nii")
    for file in tmp_path.glob("*copy.nii"):
        os.utime(file, (time.time() + 5,) * 2)
    same(follow(tmp_path, wait=wait, series="newest", n_volumes=30, timeout=1)[0], t_of(RUN))


def test_following_a_run_that_ended_long_ago_is_pointed_out(tmp_path):
    export(RUN, tmp_path, range(3))
    options = {"wait": True, "series": "newest", "n_volumes": 3, "events": None}
    assert "another run" not in " ".join(follow(tmp_path, **options)[0].warnings)
    for file in tmp_path.iterdir():
        os.utime(file, (time.time() - 600,) * 2)
    assert "another run" in " ".join(follow(tmp_path, **options)[0].warnings)


def backdate(folder, seconds):
    """As from a file server whose clock is so far behind, or for a run that ended so long ago."""
    for file in folder.iterdir():
        os.utime(file, (file.stat().st_mtime - seconds,) * 2)


@pytest.mark.parametrize(
    ("age", "naming"),
    [(0, {"name": "new_{}.nii"}), (600, {"name": "new_{}.nii"}), (600, {"first": 31}), (0, {})],
    ids=["just ended", "long ago", "names count on", "names are used again"],
)
def test_a_finished_run_in_the_folder_is_passed_over_for_the_new_one(age, naming, tmp_path):
    export(small_run(seed=1), tmp_path)
    backdate(tmp_path, age)
    with watching(tmp_path, n_volumes=30) as watcher:
        watcher.hears("a new run is awaited")
        for index in range(30):
            export(RUN, tmp_path, [index], **naming)
            assert watcher.sees(index)["time"] == 2 * index
    assert indices(watcher.lines) == list(range(30))
    same(watcher.result, t_of(RUN))


@pytest.mark.parametrize(("first", "clock_error"), [(1, 0), (1, 3600), (31, 0)])
def test_a_run_that_began_just_before_the_start_is_followed_from_its_first_volume(first, clock_error, tmp_path):
    folder, staged = tmp_path / "export", tmp_path / "staged"
    export(small_run(seed=1), folder, name="vol_{:04}.nii" if first > 1 else "old_{}.nii")
    backdate(folder, 600 + clock_error)
    export(RUN, staged, first=first)
    backdate(staged, clock_error)
    files = sorted(staged.iterdir())
    for file in files[:3]:
        file.rename(folder / file.name)
    with watching(folder, n_volumes=30) as watcher:
        for file in files[3:]:
            file.rename(folder / file.name)
        watcher.sees(29)
    assert all(line["stale"] for line in watcher.lines[:3])
    same(watcher.result, t_of(RUN))


@pytest.mark.parametrize("logged", [30, 12], ids=["finished", "interrupted"])
def test_the_same_output_does_not_hold_a_session_to_a_run_that_is_over(logged, tmp_path):
    folder, output, earlier = tmp_path / "export", tmp_path / "out", small_run(seed=1)
    export(earlier, folder, range(logged), name="old_{}.nii")
    follow(folder, output=output)
    export(earlier, folder, range(logged, 30), name="old_{}.nii")
    backdate(folder, 20)
    with watching(folder, output=output) as watcher:
        watcher.hears("a new run is awaited") if logged == 30 else watcher.sees(29)
        assert indices(watcher.lines) == list(range(logged, 30))
        watcher.lines.clear()
        export(RUN, folder)
        watcher.sees(29)
    same(watcher.result, t_of(RUN))
    assert len(log_of(output / "earlier-1")) == 30


def test_a_dicom_series_is_followed_only_if_it_goes_on(tmp_path):
    def write(run, numbers, series):
        for index in numbers:
            dataset = dicom.mosaic(run.data[index].astype(np.uint16), AFFINE, number=index + 1, series=series)
            dicom.save(dataset, tmp_path / dataset.SOPInstanceUID)

    write(RUN, range(2), 4)
    write(small_run(seed=1), range(12), 3)
    with watching(tmp_path, n_volumes=30) as watcher:
        watcher.hears("a new run is awaited")
        write(RUN, range(2, 30), 4)
        watcher.sees(29)
    same(watcher.result, t_of(RUN))


def test_a_replay_is_not_smoothed_again_and_one_that_was_filtered_in_time_is_refused():
    smoothed = mg.filters.smooth(RUN, 4, device="cpu")
    assert follow(smoothed)[0].settings["fwhm"] == pytest.approx(20**0.5, abs=1e-3)
    filtered = RUN.after("band-passed", "another tool")
    with pytest.raises(mg.MedGPUError, match="band-passed"):
        follow(filtered)
    assert "t" in follow(filtered, noise_model="ols")[0]


def test_half_written_files_are_waited_for_and_late_ones_hold_up_nothing(tmp_path):
    folder, order = tmp_path / "export", [0, 1, 2, 3, 5, 4, *range(6, 30)]
    with watching(folder, output=tmp_path / "out", n_volumes=30) as watcher:
        export(RUN, folder, [0, 1])
        watcher.sees(1)
        for index, padding in (2, b""), (3, b"\0"):  # a network share may set the size first
            whole = nifti_bytes(RUN.data[index])
            with (folder / f"vol_{index + 1:04}.nii").open("wb", buffering=0) as file:
                file.write(whole[:-200] + 200 * padding)
                time.sleep(0.15)
                assert index not in indices(watcher.lines)
                file.seek(len(whole) - 200)
                file.write(whole[-200:])
            assert not watcher.sees(index)["stale"]
        export(RUN, folder, [5])
        early = watcher.sees(5)
        assert (early["time"], early["stale"]) == (10, False) and "missing" in early["notes"][0]
        export(RUN, folder, [4])
        late = watcher.sees(4)
        assert (late["time"], late["status"], late["stale"]) == (8, "late", True)
        export(RUN, folder, order[6:])
        watcher.outcome.result(60)  # it ends by itself
    assert log_of(tmp_path / "out") == watcher.lines and indices(watcher.lines) == order
    same(watcher.result, t_of(RUN))


def test_a_file_numbered_0_that_comes_second_puts_the_timing_right(tmp_path):
    with watching(tmp_path / "export", output=tmp_path / "out") as watcher:
        export(RUN, tmp_path / "export", [1], first=0)
        watcher.sees(0)
        export(RUN, tmp_path / "export", [0, *range(2, 30)], first=0)
        watcher.sees(29)
    assert indices(log_of(tmp_path / "out")) == list(range(30))
    same(watcher.result, t_of(RUN))


@pytest.mark.parametrize("lone", [RUN.data[0] * 2, np.ones((3, 3, 3), np.int16)])
def test_a_lone_volume_gives_way_to_the_run_and_a_later_series_is_skipped(lone, tmp_path):
    with watching(tmp_path, mask=RUN.map_of(np.ones(RUN.grid_shape), "all")) as watcher:
        (tmp_path / "sbref_1.nii").write_bytes(nifti_bytes(lone))
        watcher.hears("Following series sbref_#")
        export(RUN, tmp_path, range(10), name="run-1_{}.nii")
        watcher.sees(9)
        export(small_run(seed=1), tmp_path, name="run-2_{}.nii")
        watcher.hears("is of another series")
        export(RUN, tmp_path, range(10, 30), name="run-1_{}.nii")
        watcher.sees(29)
    same(watcher.result, t_of(RUN))


def test_the_next_series_is_awaited_and_silence_ends_the_session(tmp_path):
    export(small_run(seed=1), tmp_path, name="run-1_{}.nii")
    with watching(tmp_path, series="next", timeout=0.7) as watcher:
        time.sleep(0.8)
        assert not watcher.lines and not watcher.outcome.done()
        export(RUN, tmp_path, name="run-2_{}.nii")
        watcher.outcome.result(60)
    same(watcher.result, t_of(RUN))


def test_a_share_that_drops_out_is_tried_again(tmp_path):
    with watching(folder := tmp_path / "export") as watcher:
        export(RUN, folder, range(10))
        watcher.sees(9)
        folder.rename(tmp_path / "away")
        watcher.hears("cannot be read")
        export(RUN, tmp_path / "away", range(10, 30))
        (tmp_path / "away").rename(folder)
        watcher.sees(29)
    assert indices(watcher.lines) == list(range(30))


def test_starting_again_repeats_no_line_mends_a_torn_one_and_marks_what_is_old(tmp_path):
    folder, output, region = tmp_path / "export", tmp_path / "out", RUN.map_of(RUN.data[0] > 1000, "region")
    export(RUN, folder, range(12))
    follow(folder, output=output, region=region)
    with (output / "volumes.jsonl").open("a") as log:
        log.write('{"format": 1, "ind')
    export(RUN, folder, range(12, 29))
    with watching(folder, output=output, region=region) as watcher:
        watcher.sees(28)
        export(RUN, folder, [29])
        watcher.sees(29)
    assert [(line["index"], line["stale"]) for line in watcher.lines] == [(n, n < 29) for n in range(12, 30)]
    unbroken = follow(RUN, region=region)[1]
    assert [line["percent_change"] for line in log_of(output)] == [line["percent_change"] for line in unbroken]
    np.testing.assert_allclose(mg.load(output / "t.nii.gz").data, t_of(RUN), atol=2e-3)


FORMAT_1 = (
    '{"format": 1, "index": 0, "time": 0.0, "status": "ok", "notes": [], "condition": "rest", "motion": null, '
    '"framewise_displacement": null, "percent_change": {}, "state": null, "probabilities": null, "latency_ms": 7.5, '
    '"motion_alert": false, "stale": false, "file": "vol_0001.nii", "sent": 1700000000.25}\n'
)
STATE_1 = (
    '{"format": 1, "series": "707021100aedf266", "first_volume": "30f066e792ba4013", "settings": "03a49ac94c6c2d46"}'
)


def test_a_log_of_format_1_is_taken_up_and_keeps_its_fields(tmp_path):
    """Both files are as a release wrote them. A new option, at its default, must leave the settings' digest alone."""
    folder, output = tmp_path / "export", tmp_path / "out"
    run = RUN.with_data((1000 + np.arange(3 * 720).reshape(3, 6, 10, 12) % 7).astype(np.int16))
    export(run, folder)
    output.mkdir()
    (output / "volumes.jsonl").write_text(FORMAT_1)
    (output / "realtime.json").write_text(STATE_1)
    lines = follow(folder, output=output, region=run.data[0] > 1003)[1]
    assert indices(lines) == [1, 2] and log_of(output) == [json.loads(FORMAT_1), *lines]
    assert lines[0].keys() >= json.loads(FORMAT_1).keys()


@pytest.mark.parametrize("change", ["data", "settings"])
def test_another_run_in_the_same_place_moves_the_earlier_results_aside(change, tmp_path):
    folder, output = tmp_path / "export", tmp_path / "out"
    export(RUN, folder)
    follow(folder, output=output)
    before = {name: (output / name).read_bytes() for name in ("volumes.jsonl", "t.nii.gz", "result.json")}
    export(small_run(seed=int(change == "data")), folder)
    _, lines = follow(folder, output=output, fwhm=6 if change == "data" else 4)
    assert log_of(output) == lines and len(lines) == 30
    assert {name: (output / "earlier-1" / name).read_bytes() for name in before} == before


def test_a_slow_or_failing_disk_holds_up_no_feedback(tmp_path, monkeypatch):
    release, save = threading.Event(), journal.write_result

    def stuck(*arguments):
        if threading.current_thread().name != "medgpu saving":
            return save(*arguments)
        release.wait(60)
        raise mg.MedGPUError("The disk is full.")

    monkeypatch.setattr(journal, "write_result", stuck)
    with watching(tmp_path / "export", output=tmp_path / "out") as watcher:
        for index in range(5):
            export(RUN, tmp_path / "export", [index])
            watcher.sees(index)
            time.sleep(0.02)
        release.set()
        watcher.hears("The disk is full. The feedback goes on.")
        with pytest.raises(mg.MedGPUError, match="Another session"):
            follow(RUN, output=tmp_path / "out")
    assert json.loads((tmp_path / "out/result.json").read_text())["summary"]["volumes"] == 5


def test_a_replay_keeps_the_scanners_pace_and_is_taken_up_where_it_was_stopped(tmp_path):
    stop = threading.Event()
    follow(RUN, output=tmp_path, stop=stop, callback=lambda line: line["index"] == 19 and stop.set())
    result, lines = follow(RUN, output=tmp_path, wait=True, speed=20)
    assert indices(lines) == list(range(20, 30))
    due = [line["sent"] - line["latency_ms"] / 1000 for line in lines]
    np.testing.assert_allclose(np.median(np.diff(due)), 0.1, atol=0.005)
    same(result, t_of(RUN))
    assert len(follow(RUN, output=tmp_path)[1]) == 30  # a rehearsal that is over begins anew


def test_a_replay_may_end_before_its_events_do():
    assert indices(follow(RUN, {"task": [[10, 10], [30, 10], [50, 10]]}, n_volumes=12)[1]) == list(range(12))


@pytest.mark.parametrize("options", [{}, {"drift": "cosine"}])
def test_a_planned_length_is_not_judged_before_the_tr_is_known(options, tmp_path):
    export(RUN, tmp_path)
    (tmp_path / "bold.json").write_text('{"RepetitionTime": 4}')
    assert len(follow(tmp_path, {"task": [[20, 20], [100, 20]]}, n_volumes=30, **options)[1]) == 30


def test_the_scans_slice_times_count_although_the_reference_has_none(tmp_path):
    export(RUN, tmp_path)
    (tmp_path / "bold.json").write_text('{"RepetitionTime": 2, "SliceTiming": [0, 0.3, 0.6, 0.9, 1.2, 1.5]}')
    result, _ = follow(tmp_path, reference=RUN.with_data(RUN.data[0]), tr=2, n_volumes=30)
    timed = RUN.with_data(RUN.data, slice_times=0.3 * np.arange(6))
    same(result, follow(timed)[0]["t"].data)
    assert result.settings["start_time"] == 0.75


def test_a_region_from_a_finer_anatomy_is_resampled():
    coarse = np.zeros(RUN.grid_shape, np.uint8)
    coarse[:3, :4, :4] = 1
    halved = AFFINE @ np.array([[0.5, 0, 0, -0.25], [0, 0.5, 0, -0.25], [0, 0, 0.5, -0.25], [0, 0, 0, 1]])
    regions = mg.Volume(coarse, AFFINE), mg.Volume(np.kron(coarse, np.ones((2, 2, 2), np.uint8)), halved)
    own, fine = ([line["percent_change"]["1"] for line in follow(RUN, region=region, fwhm=0)[1]] for region in regions)
    assert own == fine and own[9] == pytest.approx(3, abs=0.3)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"contrast": "other"}, "other"),
        ({"drift": "cosine"}, "n_volumes"),
        ({"classify": "task, rest"}, "learn from"),
        ({"classify": "task, rest", "train_runs": "absent.nii"}, "does not exist"),
        ({"classify": "task, other", "train_runs": RUN}, "0 volumes of 'other'"),
        ({"pattern": "#_#"}, "at most one #"),
        ({"timeout": 0}, "timeout must be"),
        ({"wait": False}, "No volume came"),
    ],
)
def test_wrong_options_are_refused_before_the_scan_begins(options, message, tmp_path):
    with pytest.raises(mg.MedGPUError, match=message):
        follow(tmp_path, **{"wait": True} | options)


@pytest.mark.parametrize("kind", [dicom.mosaic, dicom.enhanced])
def test_dicom_is_followed_by_its_numbers_among_other_series(kind, tmp_path):
    def write(run, index, series, **fields):
        dataset = kind(run.data[index].astype(np.uint16), AFFINE, number=index + 1, series=series, **fields)
        return dicom.save(dataset, tmp_path / "subject" / dataset.SOPInstanceUID)

    other = small_run(seed=1)
    for index in range(3):
        write(other, index, 3)
    dicom.write_slices(tmp_path / "subject", other.data[0].astype(np.uint16), series=2)
    with watching(tmp_path, series=5) as watcher:
        write(RUN, 1, 5)
        assert watcher.sees(1)["time"] == 2  # the first is late
        for index in 0, *range(2, 29):
            write(RUN, index, 5)
            write(other, index, 6)
        last = kind(RUN.data[29].astype(np.uint16), AFFINE, number=30, series=5)
        whole = dicom.save(last, tmp_path / ".whole").read_bytes()
        for size in 50, 400, len(whole) - 10, len(whole):
            time.sleep(0.03)
            assert 29 not in indices(watcher.lines)
            (tmp_path / "last").write_bytes(whole[:size])
        watcher.sees(29)
    same(watcher.result, t_of(RUN))
    assert follow(tmp_path, series=3)[0].summary["volumes"] == 3


def test_real_mosaics_are_ordered_by_their_headers_and_name_nobody(data, tmp_path):
    (folder := tmp_path / "Doe_Jane").mkdir()
    early, late = sorted(data("files/dicom/mosaic_ax").iterdir())
    for name, file in ("Doe.9.IMA", early), ("Doe.1.IMA", late), ("Doe.copy", late):
        (folder / name).write_bytes(file.read_bytes())
    (folder / "Doe.cut.IMA").write_bytes(late.read_bytes()[:200_000])
    result, lines = follow(folder, output=tmp_path / "out", motion=True)
    assert [(line["index"], line["time"]) for line in lines] == [(0, 0), (1, 3)]
    assert [line["motion_alert"] for line in lines] == [False, True]  # this subject turned their head on purpose
    assert "duplicate" in " ".join(result.warnings)
    assert not any(b"Doe" in file.read_bytes() for file in (tmp_path / "out").glob("*.json*"))
