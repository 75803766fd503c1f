"""Text files, and the bare numbers in them, as programs, spreadsheets and people write them."""

import math
import os
import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from napari_medgpu.errors import MedGPUError
from napari_medgpu.io.tables.cells import decimal_marks, has_decimal_commas, is_number, parse_column
from napari_medgpu.io.tables.workbooks import is_workbook, workbook_text

_LARGEST_BYTES = 1 << 24
# Each further code page makes small files in these, and in UTF-8, likelier to be misread. Latin-1 fits any bytes.
_ENCODINGS = ["ascii", "utf_8", "utf_16", "utf_32", "cp1252", "cp1251", "gb2312", "latin_1"]
_FIELD = re.compile(r'"[^"]*"|[^\s;"]+')
_CSV_FIELD = re.compile(r'"[^"]*"|[^\s;,"]+')
_COMMENT = re.compile(r"#(?!N/A|[A-Z/0]+[!?]).*")  # but not a spreadsheet's error, such as #DIV/0!
_NUMBER_START = re.compile(r"[-+.\d]|nan\b|inf\b", re.IGNORECASE)
_COMMA_BY_QUOTE = re.compile(r'",|,"')
_LINE_END = re.compile(r"\r{0,2}\n|\r")


def read_numbers(path: Path, columns: int | None = None) -> np.ndarray:
    """The numbers in a text file or workbook, with a row for each line that has any.

    Spaces, tabs, semicolons or commas part them. Where commas do not, one within a number is a decimal comma.
    Blank lines, `#` comments and headings above the numbers are passed over.
    `columns` is how many are expected, if that is known. It only settles whether lines such as `1,5` hold one or two.
    """
    return parse_numbers(read_table_text(path).split("\n"), path, columns)


def parse_numbers(text: Sequence[str], path: Path, columns: int | None = None) -> np.ndarray:
    """`read_numbers` of lines that have been read already."""
    pattern = _CSV_FIELD if any(_COMMA_BY_QUOTE.search(line) and not _is_words(line) for line in text) else _FIELD
    lines = {number: fields for number, line in enumerate(text, 1) if (fields := _fields(line, pattern))}
    while lines and _is_heading(lines[first := next(iter(lines))]):
        del lines[first]
    if not lines:
        raise MedGPUError(f"{path} holds no numbers. Check that it is the right file.")
    if _commas_separate(lines, text, path, columns):
        lines = {number: fields[0].split(",") for number, fields in lines.items()}
    width = len(lines[first])
    numbers = list(lines)
    cells = [field for fields in lines.values() for field in fields]
    for number, fields in lines.items():
        if len(fields) != width:
            raise MedGPUError(
                f"Line {number} of {path} has {len(fields)} numbers, but line {first} has {width}. Correct the file."
            )
    if len(lines) == 1:
        return parse_column(cells, lambda _: f"Line {first} of {path}")[None]
    marks = decimal_marks(cells)
    has_semicolons = ";" in without_comment(text[first - 1])
    return np.column_stack(
        [
            parse_column(cells[column::width], lambda row: f"Line {numbers[row]} of {path}", marks, has_semicolons)
            for column in range(width)
        ]
    )


def _commas_separate(lines: dict[int, list[str]], text: Sequence[str], path: Path, columns: int | None) -> bool:
    """Whether commas part the numbers: only if nothing else does, and if every line has one."""
    if not all(len(fields) == 1 and "," in fields[0] for fields in lines.values()):
        return False
    cells = [fields[0] for fields in lines.values()]
    if not all(map(is_number, cells)):
        return True
    is_set_apart = any(re.search(r'[";]|\t$', without_comment(text[number - 1])) for number in lines)
    if is_set_apart or has_decimal_commas(cells):
        return False
    if len(cells) == 1 or set(",".join(cells).split(",")) <= {"-1", "0", "1"}:
        return columns != 1 or len(cells) == 1
    if columns is None:
        raise MedGPUError(
            f"{path} could be one column with decimal commas, or two columns: line {next(iter(lines))} is {cells[0]}. "
            "Write decimal points, or put a space between the columns."
        )
    return columns > 1


def as_path(name: str | os.PathLike[str]) -> Path:
    return Path(os.path.expanduser(name))  # noqa: PTH111 - leaves an unknown ~name as it is


def decode(content: bytes) -> str:
    """The text in the bytes of a user's file. Letters that differ stay different, even if the code page is mistaken."""
    # Tables are no prose, so no reading is ruled out for looking odd.
    import charset_normalizer

    readings = charset_normalizer.from_bytes(content, cp_isolation=_ENCODINGS, threshold=math.inf)
    # They come best first, but with only a few letters to go by a code page can outrank valid UTF-8.
    return str(min(readings, key=lambda reading: "utf_8" not in reading.could_be_from_charset))


def read_text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            content = file.read(_LARGEST_BYTES + 1)
    except OSError as error:
        raise MedGPUError(f"Cannot read {path}: {error.strerror or error}. Check the name and the folder.") from error
    text = decode(content)
    if len(content) > _LARGEST_BYTES or "\0" in text:
        raise MedGPUError(
            f"{path} is no small table of text: it is over {_LARGEST_BYTES >> 20} MB, or holds NUL bytes. "
            "Check that it is the right file, and save it as UTF-8."
        )
    return text.replace("\N{MINUS SIGN}", "-")


def read_table_text(path: Path) -> str:
    """The text of a file that holds a table, which may be a workbook. Its lines end in a line feed."""
    if is_workbook(path):
        return workbook_text(path).replace("\N{MINUS SIGN}", "-")
    return _LINE_END.sub("\n", read_text(path))


def without_comment(line: str) -> str:
    return _COMMENT.sub("", line)


def _is_words(line: str) -> bool:
    fields = _fields(line, _CSV_FIELD)
    return not fields or _is_heading(fields)


def _fields(line: str, pattern: re.Pattern[str]) -> list[str]:
    return [field for found in pattern.findall(without_comment(line)) if (field := found.strip('", '))]


def _is_heading(fields: list[str]) -> bool:
    """A line that is mostly numbers is a row with a fault, which must be reported and not dropped."""
    words = ",".join(fields).split(",")
    is_numeric = [_NUMBER_START.match(word) is not None for word in words]
    return not is_numeric[0] and 2 * sum(is_numeric) <= len(words)
