"""Tables as spreadsheets in any locale save them give the clean file's result, or a message that names the cell."""

import numpy as np
import openpyxl
import pandas
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from napari_medgpu.errors import MedGPUError
from napari_medgpu.io.tables.confounds import read_confounds
from napari_medgpu.io.tables.events import read_events
from napari_medgpu.io.tables.saved import layout_of, read_saved_table, write_table
from napari_medgpu.io.tables.table import read_table
from napari_medgpu.io.tables.text import decode, read_numbers
from napari_medgpu.stats.designs.design import build_design, read_design


@pytest.fixture
def file(tmp_path):
    def write(text, encoding="utf-8", name="table.csv"):
        (tmp_path / name).write_bytes(text.encode(encoding))
        return tmp_path / name

    return write


@pytest.fixture
def workbook(tmp_path):
    def write(*sheets):
        book = openpyxl.Workbook()
        for rows in sheets:
            sheet = book.create_sheet()
            for row in rows:
                sheet.append(row)
        book.save(tmp_path / "book.xlsx")
        return tmp_path / "book.xlsx"

    return write


def study(sites):
    return "id,site,age\r\n" + "".join(f"sub-{n:02},{sites[n % len(sites)]},{20 + n * 7 % 41}\r\n" for n in range(24))


@pytest.mark.parametrize(
    ("sites", "encoding"),
    [
        (["Lund", "Hö", "Hå"], "cp1252"),
        (["Orléans", "Besançon", "Nîmes"], "cp1252"),
        (["Москва", "Казань", "Омск"], "cp1251"),
        (["北京", "上海", "广州"], "gbk"),
    ],
)
def test_a_windows_code_page_gives_the_letters_of_utf8(file, sites, encoding):
    for saved_as in (encoding, "utf-8"):
        assert read_table(file(study(sites), saved_as)).labels("site") == sites * 8


@pytest.mark.parametrize(
    ("sites", "encoding"),
    [(["Łódź", "Łódż", "Plzeň"], "cp1250"), (["東京", "京都", "大阪"], "cp932"), (["서울", "부산", "대구"], "cp949")],
)
def test_other_code_pages_keep_levels_apart(file, sites, encoding):
    labels = read_table(file(study(sites), encoding)).labels("site")
    assert len(set(labels)) == 3 and labels == labels[:3] * 8


@pytest.mark.parametrize("names", [["Москва", "Казань", "Омск"], ["Αθήνα", "Πάτρα"], ["男", "女"]])
def test_a_short_utf8_file_is_not_taken_for_a_code_page(names):
    text = "onset\tduration\ttrial_type\n" + "".join(f"{20 * n}\t10\t{names[n % len(names)]}\n" for n in range(6))
    assert decode(text.encode()) == text


@settings(max_examples=80)
@given(
    notes=st.lists(st.sampled_from(['"Hello', 'friend"', '"', '"a" b', '5" disk', "x", ""]), min_size=6, max_size=6),
    separator=st.sampled_from("\t,;"),
    place=st.integers(0, 3),
)
def test_stray_quotes_lose_no_row(file, notes, separator, place):
    rows = [["onset", "duration", "trial_type"], *([str(10 * n), "2", "go"] for n in range(6))]
    for row, note in zip(rows, ["said", *notes], strict=True):
        row.insert(place, note)
    events = read_events(file("\n".join(map(separator.join, rows))), "run", 60, [])
    assert events["go"].tolist() == [[10 * n, 2, 1] for n in range(6)]


def test_a_note_of_several_lines_is_one_cell_and_lines_keep_their_numbers(file):
    table = read_table(file('id\tnote\tage\na\t"moved\n\nthen ""slept"""\t1\n\nb\t\t2\n'))
    assert table.columns["note"] == ['moved then "slept"', ""] and table.places == ["line 2", "line 6"]


@pytest.mark.parametrize(
    ("text", "values"),
    [
        ("x;d\n10,512;2\n30,250;2\n120;2\n", [10.512, 30.25, 120]),
        ("x\td\n10,512\t2,5\n30,250\t2\n", [10.512, 30.25]),
        ("x;d\n1.534;2\n987,5;2\n", [1534, 987.5]),
        ("x;d\n1.534;2,5\n1.498;2\n", [1534, 1498]),
        ("x;d\n1.534;2.5\n1.498;2\n", [1.534, 1.498]),
        ("x;d\n1.400.100;2\n1 400,5;2\n", [1400100, 1400.5]),
        ('x,d\n"1,400,100",2\n"980,000",2\n', [1400100, 980000]),
        ("x\tkeys\tnote\n1.534\t1,2\t0.5\n1.498\t2\t1\n", [1.534, 1.498]),
        ("x\n0,053\n-0,12\n", [0.053, -0.12]),
        ("id,x,notes\na,1.5,moved; slept\nb,2,late; tired; ill\n", [1.5, 2]),
        ("x y\n1,5 2\n2,5 3\n3 4\n", [1.5, 2.5, 3]),
    ],
)
def test_numbers_follow_their_files_locale(file, text, values):
    assert read_table(file(text)).numbers("x").tolist() == values


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("x;d\n1,2;2\n1.534;2\n1,7;2\n", "line 3, has 1.534, which could be 1534 or 1.534"),
        ("x\td\n1.534\t2,5\n1.498\t2\n", "line 2, has 1.534, which could be"),
        ("x;d\n987;2\n1,234;2\n", "line 3, has 1,234, which could be"),
        ("x;d\n987;2\n1.234;2\n", "line 3, has 1.234, which could be"),
    ],
)
def test_a_number_with_two_readings_is_refused(file, text, message):
    with pytest.raises(MedGPUError, match=message):
        read_table(file(text)).numbers("x")


def test_one_bare_column_with_decimal_commas(file):
    assert read_design(file("0,053\n-0,12\n1,5\n")).tolist() == [[0.053], [-0.12], [1.5]]
    assert read_confounds(file("2\n1,5\n2,25\n"), None, "run", 3, [])["confound_1"].tolist() == [2, 1.5, 2.25]
    assert read_design(file('"34,5"\n"27,25"\n')).tolist() == [[34.5], [27.25]]
    assert read_design(file("1,0\n0,1\n")).tolist() == [[1, 0], [0, 1]]
    assert read_events(file("10,20\n40,20\n"), "run", 60, [])["table"].tolist() == [[10, 20, 1], [40, 20, 1]]
    assert read_numbers(file('1,0,34.5\n0,1,"1,200.5"\n')).tolist() == [[1, 0, 34.5], [0, 1, 1200.5]]
    with pytest.raises(MedGPUError, match="one column with decimal commas, or two"):
        read_design(file("34,5\n27,25\n"))


@pytest.mark.parametrize("form", ["{}%", "0{}Y", "{} years", "${}", "<{}", "{},5 mm³", "{} kg/m2", "1,{},100"])
def test_a_covariate_with_a_unit_is_never_a_factor(form):
    table = {"x": [form.format(value) for value in (85, 70, 61, 85, 70, 61)]}
    with pytest.raises(MedGPUError, match=r"'x' .* row 1, has .*85.* C\(x\)"):
        build_design([""] * 6, table, "x", formula="x")
    assert build_design([""] * 6, table, "x", formula="C(x)").matrix.shape == (6, 3)


@pytest.mark.parametrize("levels", ["1.5T 3T", "1a 1b 2a", "1st 2nd 3rd", "20-29 30-39 40-49", "T1 T2 T3"])
def test_labels_with_digits_are_factors(levels):
    cells = levels.split() * 2
    assert build_design([""] * len(cells), {"x": cells}, "x", formula="x").matrix.shape[1] == len(cells) // 2


def test_a_workbook_is_read_wherever_a_table_is(workbook):
    rows = [["Study"], [], ["id", "note", "x"], ["a", 'said "hi,\nthen left', 1.534], [7, "1,5", 0.1 + 0.7]]
    table = read_table(workbook([["Notes"], ["Typed twice"]], rows))
    assert table.labels("id") == ["a", "7"] and table.places == ["line 4", "line 5"]
    np.testing.assert_allclose(table.numbers("x"), [1.534, 0.8], rtol=1e-15)
    assert read_design(workbook([[1, 0.5], [1, -2]])).tolist() == [[1, 0.5], [1, -2]]
    assert read_table(workbook([["group"], ["a, b"], ["c, d"]])).labels("group") == ["a, b", "c, d"]
    events = read_events(workbook([["onset", "duration"], [10.512, 2], [40, 2]]), "run", 60, [])
    assert events["task"].tolist() == [[10.512, 2, 1], [40, 2, 1]]


def test_a_damaged_workbook_is_refused_and_text_named_like_one_is_read(workbook, file):
    path = workbook([["x"], [1]])
    path.write_bytes(path.read_bytes()[:500])
    with pytest.raises(MedGPUError, match="cannot be read as a workbook"):
        read_table(path)
    assert read_table(file("x\ty\n1\t2\n", name="export.xls")).numbers("y").tolist() == [2]


TEXT = st.text("=+-@'\" \t\n1a", max_size=5)


@settings(max_examples=80)
@given(name=TEXT.filter(str.strip), cells=st.lists(TEXT, min_size=1, max_size=4))
def test_written_text_is_never_a_formula_and_comes_back_as_it_was(tmp_path, name, cells):
    table = pandas.DataFrame({"value": -1.5, name: cells})
    write_table(table, tmp_path / "table.tsv")
    written = pandas.read_csv(tmp_path / "table.tsv", sep="\t", header=None, dtype=str, na_filter=False)
    assert list(written[0][1:]) == ["-1.5"] * len(cells)
    for cell in written[1]:
        assert not cell.lstrip().startswith(tuple("=+-@")) or cell[1:].isdigit()
    pandas.testing.assert_frame_equal(read_saved_table(tmp_path / "table.tsv", layout_of(table)), table)


def test_a_written_design_is_read_with_its_own_names(tmp_path):
    write_table(pandas.DataFrame({"=1+1": [1.0, -2], "mean": 1.0}), tmp_path / "design.tsv")
    assert (tmp_path / "design.tsv").read_text().startswith("'=1+1\t")
    assert read_design(tmp_path / "design.tsv").numbers("=1+1").tolist() == [1, -2]


NAMES = [f"x{n}" for n in range(30)]


@pytest.mark.parametrize(
    "formula",
    ["*".join(NAMES), ":".join(f"(x{n} + x{n + 1})" for n in range(0, 30, 2)), "C(x0):C(x1):C(x2):C(x3)"],
    ids=["crossed", "brackets", "levels"],
)
def test_a_formula_that_expands_too_far_is_refused(formula):
    table = dict(zip(NAMES, np.random.default_rng(0).normal(size=(30, 40)), strict=True))
    with pytest.raises(MedGPUError, match="over 5,000 columns"):
        build_design([""] * 40, table, "x0", formula=formula)
    assert build_design([""] * 40, table, "x0", formula="+".join(NAMES) + "+x0*x1*x2").matrix.shape == (40, 35)


def test_numbers_in_a_note_of_several_lines_make_no_row(file):
    table = read_table(file('id,age,notes\na,31,"moved a lot\nruns 1, 2, 4 are bad"\nb,42,\n'))
    assert table.numbers("age").tolist() == [31, 42]


@pytest.mark.parametrize("form", ["8y {}m", "1:3{}", "2{}/30", "3{}+2", "4{} ± 2", "5'{}"])
def test_a_covariate_in_several_numbers_is_never_a_factor(form):
    with pytest.raises(MedGPUError, match="in row 1, has"):
        build_design([""] * 16, {"x": [form.format(n % 8) for n in range(16)]}, "x", formula="x")


def test_genotypes_are_a_factor():
    genotypes = {"x": ["2/2", "2/3", "2/4", "3/3", "3/4", "4/4"] * 3}
    assert build_design([""] * 18, genotypes, "x", formula="x").matrix.shape == (18, 6)
