"""A result's tables, which are columns until someone asks for a DataFrame."""

import pickle
from dataclasses import replace

import numpy as np
import pandas
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

import napari_medgpu as mg
from napari_medgpu.core.result import Record
from napari_medgpu.core.tables import as_columns, matrix_columns
from napari_medgpu.io.tables.saved import write_table

TYPES = st.sampled_from([np.float32, np.float64, np.int32, np.uint8, np.int64, bool])
WORDS = st.text('ab "\t\né', max_size=5).map("w{}".format)


def result_with(columns):
    return Record("a.b").result(mg.Volume(np.ones((2, 2, 2))), [], device="cpu", tables={"own": columns})


@given(data=st.data(), rows=st.integers(0, 5))
def test_columns_are_written_as_pandas_writes_them(tmp_path, data, rows):
    columns = {f"c{n}": data.draw(arrays(data.draw(TYPES), rows)) for n in range(3)}
    cells = data.draw(st.lists(WORDS | st.none() | st.floats(), min_size=rows, max_size=rows))
    columns["mixed"] = np.array(cells, object)
    frame = pandas.DataFrame(columns)
    expected = frame.to_csv(sep="\t", index=False, na_rep="n/a", lineterminator="\n")
    for table in columns, frame:
        write_table(table, tmp_path / "table.tsv")
        assert (tmp_path / "table.tsv").read_bytes().decode() == expected


def test_what_a_user_changes_in_a_table_is_saved(tmp_path):
    result = result_with({"size": np.array([1, 2])})
    result.tables["own"]["note"] = ["left", "right"]
    mg.save(result, tmp_path)
    assert mg.load(tmp_path).tables["own"].to_dict("list") == {"size": [1, 2], "note": ["left", "right"]}


def test_a_result_takes_a_plain_mapping_of_frames_and_can_be_pickled():
    result = replace(result_with({}), tables={"new": pandas.DataFrame({"a": [0.5]})})
    assert pickle.loads(pickle.dumps(result)).tables.columns("new")["a"].tolist() == [0.5]


def test_columns_of_one_name_are_all_kept():
    matrix = np.arange(3)[None]
    names = ["a", "a_", "a"]
    for columns in matrix_columns(matrix, names), as_columns(pandas.DataFrame(matrix, columns=names)):
        assert {name: values.tolist() for name, values in columns.items()} == {"a": [0], "a_": [1], "a__": [2]}


def test_gaps_in_pandas_own_types_come_back_as_gaps_among_numbers(tmp_path):
    frame = pandas.DataFrame({"whole": [3, 4], "count": [1, None], "flag": [None, True]})
    mg.save(result_with(frame.convert_dtypes()), tmp_path)
    expected = pandas.DataFrame({"whole": [3, 4], "count": [1, np.nan], "flag": [np.nan, 1]})
    pandas.testing.assert_frame_equal(mg.load(tmp_path).tables["own"], expected)


def test_a_covariate_named_as_a_clusters_column_gives_way():
    rng = np.random.default_rng(0)
    maps = rng.normal(size=(12, 4, 5, 6))
    maps[:, 2, 2, 2] += 20
    design = {"one": np.ones(12), "voxel_1_mean": rng.normal(size=12)}
    values = mg.fmri.group_test(maps, design=design, contrasts="one", device="cpu").tables["subject_values"]
    np.testing.assert_allclose(values["voxel_1_mean"], maps[:, 2, 2, 2])
    np.testing.assert_allclose(values["voxel_1_mean_"], design["voxel_1_mean"])
