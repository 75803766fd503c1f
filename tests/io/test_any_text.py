"""Whatever a text file holds, its reader gives something sound, or a message of one line."""

import json
from contextlib import contextmanager

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import napari_medgpu as mg
from napari_medgpu.io import load
from napari_medgpu.io.metadata.gradient_files import read_gradients
from napari_medgpu.io.names import safe_names
from napari_medgpu.io.tables.confounds import read_confounds
from napari_medgpu.io.tables.events import read_events
from napari_medgpu.io.tables.saved import read_saved_table
from napari_medgpu.io.tables.text import decode, read_numbers

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

WORDS = ["", "0", "-1", "1e308", "1e-320", "nan", "inf", "n/a", "1,5", "1,000", "x", '"', "#", "\n", ";", "²", "٣"]
SAMPLES = {
    "a.b": "0 0 0 0\n1 0 0 1000\n0 0.6 0.8 2000",
    "a.scheme": "VERSION: STEJSKALTANNER\n0 0 0 0 0.03 0.01 0.08\n1 0 0 0.05 0.03 0.01 0.08",
    "a.prtcl": "#gx,gy,gz,b\n0 0 0 0\n1 0 0 1e9",
    "a.bval": "0 1000 2000 1000",
    "a.bvec": "0 1 0 0\n0 0 0.6 0\n0 0 0.8 1",
    "events.tsv": "onset duration trial_type\n0 10 a\n20 10 b\n40 10 a",
    "events.txt": "0 10 1\n20 10 1",
    "confounds.tsv": "trans_x framewise_displacement\n0.1 n/a\n0.2 0.1\n0.3 0.1",
}
JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.floats(0, 3) | st.sampled_from(["k-", "i", "true"]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=2), inner, max_size=1),
    max_leaves=4,
)
KEYS = "RepetitionTime VolumeTiming SliceTiming SliceEncodingDirection StartTime SliceTimingCorrected PatientName"


@st.composite
def spoiled(draw, name):
    """A sound file with a few of its words replaced."""
    rows = [line.split() for line in SAMPLES[name].splitlines()]
    places = st.sampled_from([(row, column) for row in rows for column in range(len(row))])
    for (row, column), word in draw(st.lists(st.tuples(places, st.sampled_from(WORDS)), max_size=3)):
        row[column] = word
    return "\n".join(map(draw(st.sampled_from("\t ,;")).join, rows))


@contextmanager
def or_a_message():
    try:
        yield
    except mg.MedGPUError as error:
        assert "\n" not in str(error)


def written(folder, name, data):
    (folder / name).write_text(data.draw(spoiled(name)), "utf-8")
    return folder / name


@settings(max_examples=60)
@given(
    values=st.lists(st.tuples(*[st.floats(-1e9, 1e9)] * 3), min_size=1, max_size=4),
    separator=st.sampled_from([" ", "\t", ";", ",", ", ", "   "]),
    ending=st.sampled_from(["\n", "\r\n", "\r", " \n\n"]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
)
def test_numbers_come_back_exactly(tmp_path, values, separator, ending, encoding):
    (tmp_path / "a").write_bytes(ending.join(separator.join(map(repr, row)) for row in values).encode(encoding))
    np.testing.assert_array_equal(read_numbers(tmp_path / "a"), values)


@pytest.mark.parametrize("names", ["a.b", "a.scheme", "a.prtcl", "a.bval a.bvec"])
@settings(max_examples=60)
@given(data=st.data())
def test_gradients(tmp_path, names, data):
    with or_a_message():
        gradients = read_gradients(*(written(tmp_path, name, data) for name in names.split()))
        assert np.isfinite(gradients.bvals).all() and (gradients.bvals >= 0).all()
        assert np.allclose(np.linalg.norm(gradients.bvecs[gradients.bvals > 100], axis=1), 1)


@pytest.mark.parametrize("name", ["events.tsv", "events.txt"])
@settings(max_examples=60)
@given(data=st.data())
def test_events(tmp_path, name, data):
    with or_a_message():
        conditions = read_events(written(tmp_path, name, data), "run", 60, [])
        assert all(np.isfinite(events).all() and (events[:, 1] >= 0).all() for events in conditions.values())


@settings(max_examples=60)
@given(data=st.data())
def test_confounds_and_a_results_tables(tmp_path, data):
    path = written(tmp_path, "confounds.tsv", data)
    with or_a_message():
        columns = read_confounds(path, None, "run", 3, [])
        assert all(column.shape == (3,) and np.isfinite(column).all() for column in columns.values())
    with or_a_message():
        assert len(read_saved_table(path, {"rows": 3, "types": {}})) == 3


@settings(max_examples=60)
@given(fields=st.dictionaries(st.sampled_from(KEYS.split()), JSON))
def test_no_sidecar_keeps_an_image_from_opening_or_gives_it_impossible_times(tmp_path, fields):
    (tmp_path / "a.json").unlink(missing_ok=True)
    mg.save(mg.Volume(np.ones((2, 3, 4, 5)), tr=2), tmp_path / "a.nii")
    (tmp_path / "a.json").write_text(json.dumps(fields))
    volume = load(tmp_path / "a.nii")
    assert volume.tr is None or 0 < volume.tr <= 100
    assert all(0 <= time < np.inf for time in (*(volume.slice_times or ()), volume.start_time or 0))


@settings(max_examples=60)
@given(st.lists(st.text() | st.sampled_from(["a", "A", "a_2", "..", "NUL", "é" * 300]), max_size=5))
def test_any_texts_give_safe_names_that_differ(texts):
    names = safe_names(texts, "image")
    assert len({name.casefold() for name in names}) == len(texts)
    assert all(
        0 < len(name.encode()) < 200 and name != "NUL" and not set(name) & set('./\\:*?"<>| \0') for name in names
    )


@pytest.mark.parametrize("levels", [("м", "ж"), ("é", "è"), ("鳞盖补版" * 5, "a")])
def test_valid_utf8_is_never_taken_for_a_code_page(levels):
    text = "id,site\n" + "".join(f"s{row},{level}\n" for row, level in enumerate(levels))
    assert decode(text.encode()) == text
