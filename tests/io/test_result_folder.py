"""A saved result reads back as it was, or is refused with the reason."""

import json
import tempfile
import warnings
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas
import pytest
from hypothesis import given
from hypothesis import strategies as st

import napari_medgpu as mg
from napari_medgpu.core.result import Map, Record
from napari_medgpu.errors import MedGPUWarning
from napari_medgpu.io.results.folder import is_result, read_result
from napari_medgpu.io.tables.saved import write_table

TABLE = pandas.DataFrame(
    {
        "label": [1, 2],
        "score": np.float32([0.1, np.inf]),
        "size, mm3": [1 / 3, np.nan],
        "name": ["007", 'n/a\t"é"'],
        "kept": [True, False],
    }
)
JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=5),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.text(max_size=3), inner, max_size=2),
    max_leaves=3,
)


def result_of(maps=("t",), tables=None):
    scan = mg.Volume(np.arange(24, dtype=np.float32).reshape(2, 3, 4), np.diag([2, 3, 4, 1]), name="scan")
    items = [Map(scan.map_of(scan.data, name), "statistic", "A t", "%", 3.1, True, primary=True) for name in maps]
    tables = {"clusters": TABLE} if tables is None else tables
    return Record("a.b", ["Careful."]).result(scan, items, device="cpu", settings={"k": 2}, summary={}, tables=tables)


def edit(folder, change):
    made = json.loads((folder / "result.json").read_text())
    change(made)
    (folder / "result.json").write_text(json.dumps(made))


def test_everything_comes_back_from_the_folder_or_its_description(tmp_path):
    result = result_of(tables={"clusters": TABLE, "none": TABLE[:0], "one": TABLE[["size, mm3"]]})
    mg.save(result, tmp_path)
    for path in (tmp_path, tmp_path / "result.json"):
        again = read_result(path)
        assert is_result(path) and vars(again.maps["t"]) | {"volume": 0} == vars(result.maps["t"]) | {"volume": 0}
        assert vars(again) | {"maps": 0, "tables": 0} == vars(result) | {"maps": 0, "tables": 0}
        np.testing.assert_array_equal(again["t"].data_on_grid_of(result["t"]), result["t"].data)
        for name, table in result.tables.items():
            pandas.testing.assert_frame_equal(again.tables[name], table, check_exact=True)


def test_a_contrasts_folder_gives_that_contrast(tmp_path):
    mg.save(result_of(["a/t", "ab/t"], {"design": TABLE, "a/null": TABLE, "ab/null": TABLE}), tmp_path)
    (tmp_path / "other").mkdir()
    part = read_result(tmp_path / "a")
    assert is_result(tmp_path / "a") and list(part) == ["a/t"] and list(part.tables) == ["design", "a/null"]
    assert list(read_result(tmp_path)) == ["a/t", "ab/t"] and not is_result(tmp_path / "other")


def test_another_programs_file_is_no_result(tmp_path):
    (tmp_path / "result.json").write_text('{"passed": 3}')
    assert not is_result(tmp_path) and not is_result(tmp_path / "absent")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda made: made.update(format=2), "format 2, of a later napari-medgpu"),
        (lambda made: made.pop("maps"), "no proper maps"),
        (lambda made: made["maps"]["t"].update(kind="sound"), "unknown kind"),
        (lambda made: made["maps"]["t"].update(threshold="3"), "the map t has no proper threshold"),
        (lambda made: made["maps"]["t"].update(kind="direction"), "three parts of a direction"),
        (lambda made: made["maps"].update(z=made["maps"]["t"]), "z.nii.gz is missing"),
        (lambda made: made["tables"].append("gone"), "gone.tsv cannot be read"),
        (lambda made: made["layouts"]["clusters"].update(rows=3), "2 rows of 3"),
    ],
)
def test_an_edited_description_is_explained(tmp_path, change, message):
    mg.save(result_of(), tmp_path)
    edit(tmp_path, change)
    with pytest.raises(mg.MedGPUError, match=message):
        read_result(tmp_path)


@pytest.mark.parametrize("size", [0, 10, 200])
def test_a_description_that_is_cut_short_is_explained(tmp_path, size):
    mg.save(result_of(), tmp_path)
    (tmp_path / "result.json").write_bytes((tmp_path / "result.json").read_bytes()[:size])
    with pytest.raises(mg.MedGPUError, match="changed or cut short"):
        mg.load(tmp_path)


@pytest.mark.parametrize("name", ["../t", "a/../../t", "..\\t", "C:t", "{outside}/t", "", "t\0"])
def test_no_name_leads_out_of_the_folder(tmp_path, name):
    name, folder = name.format(outside=tmp_path), tmp_path / "out"
    with pytest.raises(mg.MedGPUError, match="cannot be that of a file"):
        mg.save(result_of([name]), folder)
    assert list(tmp_path.iterdir()) == []
    mg.save(result_of(), tmp_path)
    for change in (
        lambda made: made["maps"].update({name: made["maps"]["t"]}),
        lambda made: made["tables"].append(name),
    ):
        mg.save(result_of(), folder)
        edit(folder, change)
        with pytest.raises(mg.MedGPUError, match="no name of a file in its folder"):
            read_result(folder)


@pytest.mark.parametrize("rows", [0, 1, 201, 202, 1000])
def test_a_table_written_with_pauses_is_the_one_that_pandas_writes(tmp_path, rows):
    table, pauses = TABLE.iloc[np.arange(rows) % 2], []
    write_table(table, tmp_path / "table.tsv", lambda: pauses.append(None))
    whole = table.to_csv(sep="\t", index=False, na_rep="n/a", lineterminator="\n")
    assert (tmp_path / "table.tsv").read_bytes() == whole.encode() and len(pauses) >= table.size // 1010


@given(data=st.data(), value=JSON)
def test_any_value_in_any_field_gives_a_result_or_a_message(data, value):
    def change(made):
        part = data.draw(st.sampled_from([made, made["maps"], made["maps"]["t"], made["layouts"]["clusters"]]))
        part[data.draw(st.sampled_from(sorted(part)))] = value

    with tempfile.TemporaryDirectory() as folder:
        mg.save(result_of(), folder)
        edit(Path(folder), change)
        try:
            assert set(read_result(Path(folder))) <= {"t"}
        except mg.MedGPUError as error:
            assert folder in str(error)


def files_in(folder):
    return {path.relative_to(folder).as_posix() for path in folder.rglob("*")}


def test_what_other_analyses_left_is_named_until_it_is_gone(tmp_path):
    mg.save(replace(result_of(["fa", "md"]), settings={"model": "tensor"}), tmp_path)
    plain = replace(result_of(), tables={})
    for _ in range(2):
        with pytest.warns(MedGPUWarning, match=r"earlier analysis stay.*: fa, md, clusters\.tsv\.$"):
            mg.save(plain, tmp_path)
    assert list(read_result(tmp_path)) == ["t"] and not read_result(tmp_path).tables
    for name in ("fa.nii.gz", "md.nii.gz", "clusters.tsv"):
        (tmp_path / name).unlink()
    with warnings.catch_warnings(action="error"):
        mg.save(result_of(), tmp_path)


def test_a_repeat_deletes_its_stale_files_but_no_input(tmp_path):
    mg.save(result_of(["t", "tfce", "b/t", "mask"]), tmp_path)
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.warns(MedGPUWarning, match=r"deleted.*: tfce, b/t, clusters\.tsv\."):
        mg.save(replace(result_of(), tables={}, inputs=(tmp_path / "mask.nii.gz",)), tmp_path)
    assert files_in(tmp_path) == {"t.nii.gz", "mask.nii.gz", "notes.txt", "result.json"}


@pytest.mark.parametrize(
    "other", [{"source": "patients"}, {"operator": "c.d"}, {"settings": {"model": "x"}}, {"settings": {"formula": "x"}}]
)
def test_a_superseded_result_is_moved_aside_whole(tmp_path, other):
    mg.save(result_of(["t", "tfce"]), tmp_path)
    before = {path.name: path.read_bytes() for path in tmp_path.iterdir()}
    with pytest.warns(MedGPUWarning, match="moved to earlier-1"):
        mg.save(replace(result_of(), **other), tmp_path)
    assert {path.name: path.read_bytes() for path in (tmp_path / "earlier-1").iterdir()} == before
    assert {path.name for path in tmp_path.iterdir()} == {"t.nii.gz", "clusters.tsv", "result.json", "earlier-1"}


def test_a_fit_moves_another_models_maps_only_if_it_replaces_a_measure(tmp_path):
    def save(model, *maps):
        mg.save(replace(result_of(maps, {}), settings={"model": model}), tmp_path)

    save("kurtosis", "mk", "fa", "status")
    with pytest.warns(MedGPUWarning, match="moved to earlier-1: mk, fa, status"):
        save("tensor", "fa", "status")
    with pytest.warns(MedGPUWarning, match="replaced: status.*stay.*: fa"):
        save("noddi", "ndi", "status")
    assert {path.name for path in tmp_path.glob("*.gz")} == {"fa.nii.gz", "ndi.nii.gz", "status.nii.gz"}


def test_maps_go_stale_with_another_analysis_in_between(tmp_path):
    mg.save(result_of(["t", "tfce"], {}), tmp_path)
    with pytest.warns(MedGPUWarning, match="stay"):
        mg.save(replace(result_of(["labels"], {}), operator="c.d"), tmp_path)
    with pytest.warns(MedGPUWarning, match="moved to earlier-1: tfce"):
        mg.save(result_of(["t"], {}), tmp_path)
    assert files_in(tmp_path) == {"t.nii.gz", "labels.nii.gz", "result.json", "earlier-1", "earlier-1/tfce.nii.gz"}
