"""Tables and design files, as programs, spreadsheets and people write them."""

import contextlib

import numpy as np
import pandas
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from napari_medgpu.errors import MedGPUError
from napari_medgpu.io.tables.fsl_design import read_matrix
from napari_medgpu.io.tables.table import read_table, table_from_frame


@pytest.fixture
def file(tmp_path):
    def write(text, encoding="utf-8"):
        (tmp_path / "file.txt").write_bytes(text.encode(encoding))
        return tmp_path / "file.txt"

    return write


@settings(max_examples=150)
@given(
    rows=st.lists(
        st.tuples(st.sampled_from(["a", "b c", "d, e", 'é "x"']), st.floats(-99, 99).map(lambda x: round(x, 2))),
        min_size=2,
        max_size=6,
    ),
    style=st.sampled_from([("\t", "."), ("\t", ","), (";", ","), (";", "."), (",", "."), (",", ","), (" ", ".")]),
    ending=st.sampled_from(["\n", "\r\n", "\r", "\n\n"]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
    title=st.sampled_from(["", "Participants\n\n", "# made by hand, twice\n"]),
    index=st.booleans(),
)
def test_what_pandas_writes_in_any_dialect_is_read_back(file, rows, style, ending, encoding, title, index):
    frame = pandas.DataFrame(rows, columns=["group", "age (y)"])
    text = frame.to_csv(sep=style[0], decimal=style[1], index=index and style[0] != " ", lineterminator="\n")
    table = read_table(file((title + text).replace("\n", ending), encoding))
    assert table.labels("group") == frame["group"].tolist()
    assert table.numbers("age (y)").tolist() == frame["age (y)"].tolist()


@settings(max_examples=400)
@given(st.lists(st.sampled_from([*'\n\n\t,; "#a1-.', "/Matrix", "/NumWaves 2", "n/a"]), max_size=14).map("".join))
def test_any_text_is_read_whole_or_refused(file, text):
    with contextlib.suppress(MedGPUError):
        if (table := read_table(file(text))) is not None:
            assert {len(cells) for cells in table.columns.values()} == {len(table)} != {0}
    with contextlib.suppress(MedGPUError):
        assert np.isfinite(read_matrix(file(text)).values).all()


@pytest.mark.parametrize(
    "text",
    [
        "age\n1.5\n2\n",
        "age\n1,5\n2\n",
        "id   age\n a   1.5\n b   2\n",
        "Study 3,,\n,,\nid,age,\na,1.5,\nb,2,\n,,\n",
        ";id;age\n;a;1,5\n;b;2\n",
        "id,age,note\na,1.5\nb,2\n",
        'id,note,age\na,"moved,\nthen slept",1.5\nb,,2\n',
    ],
)
def test_other_layouts(file, text):
    assert read_table(file(text)).numbers("age").tolist() == [1.5, 2]


def test_numbers_with_no_header_are_no_table(file):
    assert read_table(file("My design\n1,0,2\n0,1,3\n")) is None
    assert read_table(file("#DIV/0!,0,2\n0,1,3\n")) is None


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("\n", "is empty"),
        ("id,age\n", "no rows"),
        ("age\n1,5\n2,0\n", "one column with decimal commas, or two"),
        ("age,age\n1,2\n", "2 columns named 'age'"),
        ("id,age\na,1\nb,2,5\nc,3\n", "Line 3 .* 3 cells"),
        ("id\tage\na\t1\n\nb\tn/a\n", r"'age' .* no value \(n/a\) in line 4"),
        ("id,age\na,1\nb,\nc,2\n", "'age' .* no value .* line 3"),
        ("id\tage\na\t1,234\n", "1234 or 1.234"),
        ("id;age\na;1\nb;inf\n", "line 3, has 'inf'"),
        ('"iq" "age"\n"1" 90 30\n"2" 95 40\n', "Line 1 .* 2 cells"),
        ("1,,3\n4,5,6\n7,8,9\n", "Line 1 .* 2 cells"),
    ],
)
def test_a_faulty_table_is_refused_with_its_place(file, text, message):
    with pytest.raises(MedGPUError, match=message):
        read_table(file(text)).numbers("age")


def test_a_frames_values_arrive_exactly():
    frame = pandas.DataFrame({"x": [0.1 + 0.2, -1e-300, 1e22], "flag": [True, False, True]}, index=["a", "b", "c"])
    table = table_from_frame(frame, "it")
    assert table.numbers("x").tolist() == frame["x"].tolist() and table.numbers("flag").tolist() == [1, 0, 1]
    assert table.labels("") == ["a", "b", "c"]


CON = "/ContrastName1\tA > B \n/ContrastName2\t\n/NumWaves\t2\n/NumContrasts\t2\n/PPheights\t\t1 1\n"
CON += "\n/Matrix\n1 -1 \n0 0.5\n"


@pytest.mark.parametrize("text", [CON, "\ufeff" + CON.replace("\n", "\r\n"), CON.replace(".", ",")])
def test_fsls_layout_gives_values_and_names(file, text):
    found = read_matrix(file(text))
    assert found.values.tolist() == [[1, -1], [0, 0.5]] and found.row_names == ("A > B", "")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CON.removesuffix("0 0.5\n"), "says /NumContrasts 2, but has 1 rows"),
        (CON.replace("Waves\t2", "Waves\t3"), "says /NumWaves 3, but has 2 columns"),
        (CON.replace("0.5", "nan"), "nan in row 2, column 2"),
        (CON.replace("0.5", "x"), "Line 9"),
        ("#DIV/0!,1,0\n0,1,0\n", "Line 1 .* '#DIV/0!'"),
        (CON.replace("1 -1", "l -1").replace("/NumContrasts\t2", ""), "Line 8"),
    ],
)
def test_a_faulty_fsl_file_is_refused(file, text, message):
    with pytest.raises(MedGPUError, match=message):
        read_matrix(file(text))


def test_a_comma_inside_quotes_parts_nothing(file):
    assert read_table(file('group age\n"d, e" 1\n"d, e" 2\n')).labels("group") == ["d, e", "d, e"]
