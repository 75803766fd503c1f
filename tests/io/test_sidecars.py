"""What a sidecar says about slices: their direction, and the moment to which they have been shifted."""

import json

import numpy as np
import pytest

import napari_medgpu as mg

RUN = np.ones((2, 3, 4, 5), np.float32)


def loaded(folder, **fields):
    mg.save(mg.Volume(RUN, np.eye(4), tr=2), folder / "run.nii")
    (folder / "run.json").write_text(json.dumps(fields))
    return mg.load(folder / "run.nii")


def test_the_start_time_is_saved_and_does_not_outlive_its_image(tmp_path):
    raw = loaded(tmp_path, SliceTiming=[0, 1, 0.5], EchoTime=0.03)
    mg.save(raw.with_data(RUN, slice_times=None, start_time=0.5), tmp_path / "run.nii")
    fields = json.loads((tmp_path / "run.json").read_text())
    assert fields == {"EchoTime": 0.03, "RepetitionTime": 2, "StartTime": 0.5, "SliceTimingCorrected": True}
    assert mg.load(tmp_path / "run.nii").start_time == 0.5
    mg.save(raw, tmp_path / "run.nii")
    again = mg.load(tmp_path / "run.nii")
    assert (again.start_time, again.slice_times) == (None, (0, 1, 0.5))


def test_corrected_slices_have_no_times_of_their_own(tmp_path):
    run = loaded(tmp_path, SliceTiming=[0, 1, 0.5], SliceTimingCorrected=True, StartTime=0)
    assert (run.slice_times, run.start_time, run.notes) == (None, 0, ())


def test_corrected_slices_stand_for_the_middle_of_the_volume_unless_the_sidecar_says(tmp_path):
    assert loaded(tmp_path, RepetitionTime=2, SliceTimingCorrected=True).start_time == 1


@pytest.mark.parametrize("value", [975, -1, "soon", None, [1]])
def test_an_impossible_start_time_is_ignored_with_a_note(tmp_path, value):
    run = loaded(tmp_path, StartTime=value)
    assert run.start_time is None and "StartTime" in run.notes[0]


def test_the_slice_direction_is_honoured_through_saving(tmp_path):
    run = loaded(tmp_path, SliceTiming=[0, 0.5, 1, 1.5], SliceEncodingDirection="j-")
    for name in ("run.nii", "other.nii"):
        mg.save(run, tmp_path / name)
        again = mg.load(tmp_path / name)
        assert (again.slice_times, again.header.slice_axis) == ((1.5, 1, 0.5, 0), 1)


def test_a_run_that_says_it_is_not_corrected_has_no_start_time(tmp_path):
    assert loaded(tmp_path, SliceTimingCorrected=False, StartTime=0).start_time is None


def test_a_run_in_a_bids_tree_inherits_its_timing(tmp_path):
    name = "sub-01/ses-a/func/sub-01_ses-a_task-x_run-1_bold.nii"
    for path in (tmp_path / name, tmp_path / "derivatives/clean" / name):
        path.parent.mkdir(parents=True)
        mg.save(mg.Volume(RUN, np.eye(4), tr=1), path)
    sidecars = {
        "task-x_bold.json": {"RepetitionTime": 3, "SliceTiming": [0, 1, 0.5]},
        "sub-01/sub-01_task-x_bold.json": {"RepetitionTime": 2},
        "sub-01/sub-01_task-y_bold.json": {"RepetitionTime": 5},
        "sub-01/ses-a/func/sub-01_ses-a_task-x_run-2_bold.json": {"RepetitionTime": 7},
    }
    for sidecar, fields in sidecars.items():
        (tmp_path / sidecar).write_text(json.dumps(fields))
    with pytest.warns(mg.MedGPUWarning, match="is 2 s, as in its sidecar"):
        run = mg.load(tmp_path / name)
    assert (run.tr, run.slice_times) == (2, (0, 1, 0.5))
    derived = mg.load(tmp_path / "derivatives/clean" / name)
    assert (derived.tr, derived.slice_times) == (1, None)

    mg.save(run.with_data(RUN, slice_times=None, start_time=0.5), tmp_path / name)
    corrected = mg.load(tmp_path / name)
    assert (corrected.slice_times, corrected.start_time) == (None, 0.5)


def test_a_diffusion_scan_inherits_the_nearest_gradients(tmp_path):
    scan = tmp_path / "sub-01/dwi/sub-01_acq-a_run-1_dwi.nii"
    mg.save(mg.Volume(np.ones((2, 3, 3, 3)), np.eye(4)), scan)
    tables = {"dwi.bval": "0 500", "acq-a_dwi.bval": "0 1000", "acq-b_dwi.bval": "0 3000", "dwi.bvec": "0 1\n0 0\n0 0"}
    for name, text in tables.items():
        (tmp_path / name).write_text(text)
    assert mg.load(scan).gradients.bvals.tolist() == [0, 1000]
    (tmp_path / "sub-01/sub-01_dwi.bval").write_text("0 2000")
    assert mg.load(scan).gradients.bvals.tolist() == [0, 2000]
    assert mg.load(scan.rename(scan.with_name("sub-01_T1w.nii"))).gradients is None


def test_volumes_at_uneven_times_have_no_tr(tmp_path):
    run = loaded(tmp_path, VolumeTiming=[0, 7])
    assert run.tr is None and "VolumeTiming" in run.notes[0]
