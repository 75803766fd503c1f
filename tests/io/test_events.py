"""Events and confounds, in the forms in which people have them."""

import numpy as np
import pandas
import pytest
from hypothesis import given
from hypothesis import strategies as st

from napari_medgpu.errors import MedGPUError
from napari_medgpu.io.tables.confounds import MOTION, read_confounds
from napari_medgpu.io.tables.events import events_of_runs, read_events

CLEAN = {"faces": [[10, 20.5, 1], [70, 20.5, 1]], "houses": [[40, 20, 1]]}


def events(source, seconds=100, warnings=None):
    return {
        name: rows.tolist()
        for name, rows in read_events(source, "bold", seconds, [] if warnings is None else warnings).items()
    }


def written(folder, text, name="events.tsv"):
    (folder / name).write_text(text, encoding="utf-8")
    return folder / name


@pytest.mark.parametrize(
    "text",
    [
        "onset\tduration\ttrial_type\trt\n10\t20.5\tfaces\tn/a\n40\t20\thouses\t1\n70\t20.5\tfaces\t2\n",
        "\ufeffStudy 1\r\n\r\nTrial Type;Onset;Duration\r\nfaces;10;20,5\r\nhouses;40;20\r\n\r\nfaces;70;20,5\r\n",
        ",onset,duration,trial_type\n0,10,20.5,faces\n1,40,20,houses\n2,70,20.5,faces\n3,80,n/a,n/a\n",
    ],
)
def test_a_table_as_people_save_it(tmp_path, text):
    assert events(written(tmp_path, text)) == CLEAN


def test_fsl_files_frames_and_dicts_agree(tmp_path):
    faces, houses = (
        written(tmp_path, "10 20.5 1\n70  20.5 1\n", "faces.txt"),
        written(tmp_path, "40\t20\t1", "houses.txt"),
    )
    columns = {"onset": [10, 40, 70], "duration": [20.5, 20, 20.5], "trial_type": ["faces", "houses", "faces"]}
    empty = written(tmp_path, "0 0 0\n", "none.txt")
    for source in (
        [faces, houses, empty],
        {"faces": str(faces), "houses": [[40, 20]]},
        columns,
        pandas.DataFrame(columns),
    ):
        assert events(source) == CLEAN


def test_a_bare_array_is_one_condition():
    assert events(np.array(CLEAN["faces"])) == {"task": CLEAN["faces"]}


def test_numbers_as_trial_types_become_names():
    assert list(events({"onset": [1, 60], "duration": 2, "trial_type": [1, 2]})) == ["condition_1", "condition_2"]


@given(
    st.integers(1, 40), st.integers(1, 40), st.sampled_from(["rest {}, go {}", "{} s Off; {}s go", "rest: {}\ngo = {}"])
)
def test_typed_blocks_repeat_to_the_end(off, on, pattern):
    assert events(pattern.format(off, on)) == {"go": [[onset, on, 1] for onset in range(off, 100, off + on)]}


def test_doubtful_events_are_reported():
    warnings = []
    assert events({"a": [[60, 5], [101, 5]]}, warnings=warnings) == {"a": [[60, 5, 1]]}
    events({"a": [[5, 5], [15, 5], [25, 5]]}, warnings=warnings)
    events_of_runs([{"a": [[60, 5]]}, {"b": [[60, 5]]}], [("one", 100), ("two", 100)], warnings)
    events({"Go": [[5, 5]], "go": [[60, 5]]}, warnings=warnings)
    events({"a": [[5, 0]], "b": [[60, 5]]}, warnings=warnings)
    assert "1 of the 2 events of bold last 0 s" in warnings[4]
    assert "'Go' and 'go' count as two" in warnings[3]
    assert ["left out" in warnings[0], "in seconds?" in warnings[1], "a in one, b in two" in warnings[2]] == [True] * 3


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("missing.tsv", "Cannot read"),
        ("rest 20, task", "neither a file nor a block design"),
        ("rest 20000, task 20000", "in seconds"),
        ("rest 0, task 0", "do not fit"),
        ("rest 20, off 20", "no events"),
        ({"onset": [1]}, "no column 'duration'"),
        ({"onset": [1, None], "duration": 1}, "'onset' .* row 2"),
        ({"a": [[1, -2]]}, "duration of -2"),
        ({"a": [[1, 20000]]}, "in ms"),
        ({"a": [1, 2, 3, 4]}, "onset, duration and amplitude"),
        (7, "must be a file"),
    ],
)
def test_bad_events_are_refused(source, message):
    with pytest.raises(MedGPUError, match=message):
        events(source)


def test_real_events(data):
    assert len(events(data("fmri/designs/bids/ds001_sub-01_task-balloonanalogrisktask_run-01_events.tsv"), 610)) == 4
    assert events(data("fmri/designs/fsl/fsl_default/ev2.txt"), 400)["ev2"][0] == [0, 2, 1]


def test_fmripreps_confounds(data):
    path, warnings = data("fmri/designs/fmriprep/test-v21_desc-confounds_timeseries.tsv"), []
    table = pandas.read_csv(path, sep="\t")
    assert set(read_confounds(path, None, "bold", len(table), warnings)) == set(MOTION)
    found = read_confounds(path, ["trans_x*", "csf"], "bold", len(table), warnings)
    assert list(read_confounds(path, "trans_x*, csf", "bold", len(table), [])) == list(found)
    np.testing.assert_allclose(found["trans_x_derivative1"], table["trans_x_derivative1"].fillna(0))


def test_only_a_difference_may_lack_its_first_value(tmp_path):
    path, warnings = written(tmp_path, "a\ta_derivative1\tb\n1\tn/a\t1\n2\t1\tn/a\n4\t2\t0\n"), []
    assert read_confounds(path, "a*", "bold", 3, warnings)["a_derivative1"].tolist() == [0, 1, 2]
    assert "a_derivative1, so 0 was used" in warnings[0]
    for wanted, message in [(None, "'b' .* line 3"), ("c", "no column 'c'. Choose from a, a_derivative1, b")]:
        with pytest.raises(MedGPUError, match=message):
            read_confounds(path, wanted, "bold", 3, [])


def test_confounds_without_a_header(tmp_path):
    found = read_confounds(written(tmp_path, "  1e-3  2\n -4e-3  5\n", "rp.txt"), None, "bold", 2, [])
    assert {name: values.tolist() for name, values in found.items()} == {
        "confound_1": [1e-3, -4e-3],
        "confound_2": [2, 5],
    }
