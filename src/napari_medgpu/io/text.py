"""Small tables of numbers, as programs, spreadsheets and people write them."""

import math
import os
import re
from collections.abc import Sequence
from pathlib import Path

import charset_normalizer
import numpy as np

from napari_medgpu.errors import MedGPUError

_LARGEST_BYTES = 1 << 24
# Each further code page makes small files in these, and in UTF-8, likelier to be misread. Latin-1 fits any bytes.
_ENCODINGS = ["ascii", "utf_8", "utf_16", "utf_32", "cp1252", "cp1251", "gb2312", "latin_1"]
_FIELD = re.compile(r'"[^"]*"|[^\s;"]+')
_COMMENT = re.compile(r"#(?!N/A|[A-Z/0]+[!?]).*")  # but not a spreadsheet's error, such as #DIV/0!
_NUMBER = re.compile(r"[-+]?((\d+[.,]?\d*|[.,]\d+)(e[-+]?\d+)?|inf)", re.IGNORECASE)
_NUMBER_START = re.compile(r"[-+.\d]|nan\b|inf\b", re.IGNORECASE)
_THOUSANDS_OR_DECIMAL = re.compile(r"[-+]?[1-9]\d{0,2},\d{3}")


def read_numbers(path: Path) -> np.ndarray:
    """The numbers in a text file, with a row for each line that has any.

    Spaces, tabs, semicolons or commas part them. Where commas do not, one within a number is a decimal comma.
    Blank lines, `#` comments and headings above the numbers are passed over.
    """
    return parse_numbers(read_text(path).splitlines(), path)


def parse_numbers(text: Sequence[str], path: Path) -> np.ndarray:
    """`read_numbers` of lines that have been read already."""
    lines = {number: fields for number, line in enumerate(text, 1) if (fields := _fields(line))}
    while lines and _is_heading(lines[first := next(iter(lines))]):
        del lines[first]
    if not lines:
        raise MedGPUError(f"{path} holds no numbers. Check that it is the right file.")
    # Commas part the numbers only if nothing else does, and if every line has one.
    if all(len(fields) == 1 and "," in fields[0] for fields in lines.values()):
        lines = {number: fields[0].split(",") for number, fields in lines.items()}
    width = len(lines[first])
    rows = []
    for number, fields in lines.items():
        where = f"Line {number} of {path}"
        rows.append([parse_number(field, where) for field in fields])
        if len(fields) != width:
            raise MedGPUError(f"{where} has {len(fields)} numbers, but line {first} has {width}. Mend the file.")
    return np.array(rows)


def as_path(name: str | os.PathLike[str]) -> Path:
    return Path(os.path.expanduser(name))  # noqa: PTH111 - leaves an unknown ~name as it is


def decode(content: bytes) -> str:
    """The text in the bytes of a user's file. Letters that differ stay different, even if the code page is mistaken."""
    # Tables are no prose, so no reading is ruled out for looking odd.
    return str(charset_normalizer.from_bytes(content, cp_isolation=_ENCODINGS, threshold=math.inf).best())


def read_text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            content = file.read(_LARGEST_BYTES + 1)
    except OSError as error:
        raise MedGPUError(f"Cannot read {path}: {error.strerror or error}. Check the name and the folder.") from error
    text = decode(content)
    if len(content) > _LARGEST_BYTES or "\0" in text:
        raise MedGPUError(f"{path} is no small table of text. Check that it is the right file.")
    return text.replace("\N{MINUS SIGN}", "-")


def without_comment(line: str) -> str:
    return _COMMENT.sub("", line)


def _fields(line: str) -> list[str]:
    return [field for found in _FIELD.findall(without_comment(line)) if (field := found.strip('", '))]


def _is_heading(fields: list[str]) -> bool:
    """A line that is mostly numbers is a row with a fault, which must be reported and not dropped."""
    words = ",".join(fields).split(",")
    is_number = [_NUMBER_START.match(word) is not None for word in words]
    return not is_number[0] and 2 * sum(is_number) <= len(words)


def is_number(field: str) -> bool:
    return _NUMBER.fullmatch(field) is not None


def parse_number(field: str, where: str) -> float:
    """A number with a decimal point or comma. `where` begins the message if it is none."""
    if _THOUSANDS_OR_DECIMAL.fullmatch(field):
        readings = f"{field.replace(',', '')} or {field.replace(',', '.')}"
        raise MedGPUError(f"{where} has {field}, which could be {readings}. Write the one that is meant.")
    try:
        return float(field.replace(",", "."))
    except ValueError:
        raise MedGPUError(f"{where} has {field[:30]!r}, which is no number. Mend the file.") from None
