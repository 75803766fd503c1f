"""What the text of a table's cell stands for: a gap, a number in any locale, or words that look like a formula."""

import math
import re
from collections.abc import Callable, Collection, Iterable, Sequence
from unicodedata import normalize

import numpy as np

from napari_medgpu.errors import MedGPUError

_GAPS = frozenset({"", "n/a", "na", "nan", "#n/a", "<na>", "null", ".", "-", "?"})
_NUMBER = re.compile(r"[-+]?((\d++[.,]?\d*+|[.,]\d++)(e[-+]?\d+)?|inf)", re.IGNORECASE)
_THOUSANDS_OR_DECIMAL = re.compile(r"[-+]?[1-9]\d{0,2}([.,])\d{3}")
_GROUPED = re.compile(
    r"[-+]?[1-9]\d{0,2}(?P<group>[.,'\u2019\s])\d{3}(?:(?P=group)\d{3})*(?:(?!(?P=group))(?P<decimal>[.,])\d+)?"
)
_QUANTITY = re.compile(
    r"""(?:[<>=≤≥~≈±$€£¥('"\u2013\s]|ca\.)*+(?P<number>[-+]?[.,]?\d(?:[.,'\u2019\s]?\d)*+(?:e[-+]?\d+)?)"""
    r"""(?!(?:st|nd|rd|th)$)\s*+(?:[^\W\d_]|[%‰°$€£¥/*+?.()'"\s]|\^\d|(?<=m)[23]){0,20}""",
    re.IGNORECASE,
)
_COMPOUND = re.compile(
    r"""\d[\d.,]*+(?:\s*+(?:[:/+±(]|[^\W\d_]{1,7}+,?|')\s*+\d[\d.,]*+){1,2}\s*+(?:[^\W\d_]|[%)"]){0,7}"""
)
_FORMULA = re.compile(r"['\s]*[=+\-@]")
_OTHER_MARK = {".": ",", ",": "."}
_CLEARLY_WIDER = 10  # times the range of a column's sizes


def is_gap(cell: str) -> bool:
    return cell.lower() in _GAPS


def is_number(cell: str) -> bool:
    """Whether `cell` is a plain number, with a decimal point or comma."""
    return _NUMBER.fullmatch(cell) is not None


def is_formatted_number(cell: str) -> bool:
    """Whether `cell` is a number, whose thousands may be set apart."""
    return is_number(cell) or _GROUPED.fullmatch(cell) is not None


def number_within(cell: str) -> str | None:
    """The number in a cell such as `85%`, `034Y` or `<5`, or None if it is no quantity."""
    found = _QUANTITY.fullmatch(normalize("NFKC", cell))
    return found["number"] if found else None


def is_compound(cell: str) -> bool:
    """Whether `cell` is a quantity in several numbers, such as `8y 2m`, `1:30`, `28/30` or `34+2`."""
    return _COMPOUND.fullmatch(cell) is not None


def decimal_marks(cells: Iterable[str]) -> frozenset[str]:
    """The decimal marks of those numbers that can be read in only one way."""
    marks: set[str] = set()
    for cell in cells:
        adds_nothing = "." in marks and "," not in cell and cell.count(".") < 2
        if adds_nothing or _THOUSANDS_OR_DECIMAL.fullmatch(cell):
            continue
        if is_number(cell):
            marks.update(mark for mark in ".," if mark in cell)
        elif grouped := _GROUPED.fullmatch(cell):
            marks.update(grouped["decimal"] or _OTHER_MARK.get(grouped["group"], ""))
    return frozenset(marks)


def has_decimal_commas(lines: Sequence[str]) -> bool:
    """Whether lines such as `0,053` must be one column of numbers, since nobody writes two whole numbers so."""
    return all(map(is_number, lines)) and any(
        re.match(r"[^,]*$|-0,|[-+]?,|.*,(0\d|\d+e)", line, re.IGNORECASE) for line in lines
    )


def parse_number(cell: str, where: str) -> float:
    """A number that stands alone. `where` begins the message if it is none."""
    return float(parse_column([cell], lambda _: where)[0])


def parse_column(
    cells: Sequence[str], where: Callable[[int], str], file_marks: Collection[str] = (), has_semicolons: bool = False
) -> np.ndarray:
    """A column's numbers. `where` begins a message about the cell with that index.

    `1,534` and `1.534` are each a decimal or a thousand, by the decimal marks in the column, or else in its file.
    """
    values = np.array([_parse_cell(cell, where, row) for row, cell in enumerate(cells)])
    unclear = {row: found[1] for row, cell in enumerate(cells) if (found := _THOUSANDS_OR_DECIMAL.fullmatch(cell))}
    marks = (decimal_marks(cells) or file_marks) if unclear else ()
    for mark in sorted(set(unclear.values())):
        rows = [row for row in unclear if unclear[row] == mark]
        thousands = values.copy()
        thousands[rows] = [float(cells[row].replace(mark, "")) for row in rows]
        is_decimal = _is_decimal(mark, marks, has_semicolons, _spread(values) / _spread(thousands))
        if is_decimal is None or (len(set(unclear.values())) > 1 and len(marks) != 1):
            cell = cells[rows[0]]
            readings = f"{cell.replace(mark, '')} or {cell.replace(mark, '.')}"
            remedy = f"Write {cell.replace(mark, '')} or {cell}0." if mark == "." else "Write the one that is meant."
            raise MedGPUError(f"{where(rows[0])} has {cell}, which could be {readings}. {remedy}")
        if not is_decimal:
            values = thousands
    return values


def _parse_cell(cell: str, where: Callable[[int], str], row: int) -> float:
    """The cell's number, with a lone point or comma taken as its decimal mark."""
    plain = cell
    if not is_number(cell) and (grouped := _GROUPED.fullmatch(cell)):
        plain = cell.replace(grouped["group"], "")
    if not is_number(plain) and plain.lower().lstrip("+-") != "nan":
        raise MedGPUError(f"{where(row)} has {cell[:30]!r}, which is no number. Put a plain number there.")
    return float(plain.replace(",", "."))


def _is_decimal(mark: str, marks: Collection[str], has_semicolons: bool, widening: float) -> bool | None:
    """Whether `mark` before three digits is a decimal mark, or None if that cannot be told.

    `marks` are the decimal marks seen nearby. `widening` is how much wider the column's range is as decimals.
    """
    if len(marks) > 1:
        return True if mark == "." else None
    if mark in marks:
        return True
    if marks:
        # Programs write points anywhere, so without semicolons a stray `1,2` elsewhere is too little evidence.
        is_likely = widening > _CLEARLY_WIDER or (widening * _CLEARLY_WIDER > 1 and (has_semicolons or mark == ","))
        return False if is_likely else None
    if has_semicolons:  # spreadsheets write them where the comma is the decimal mark
        return True if widening < _CLEARLY_WIDER else None
    return True if mark == "." else None


def _spread(values: np.ndarray) -> float:
    sizes = [size for size in np.abs(values).tolist() if 1e-100 < size < math.inf]
    return float(min(max(sizes) / min(sizes), 1e200))


def escape_formula(text: str) -> str:
    """Put an apostrophe before text that a spreadsheet would run as a formula."""
    return f"'{text}" if _FORMULA.match(text) and not is_number(text) else text


def unescape_formula(text: str) -> str:
    """Undo `escape_formula`."""
    return text[1:] if text.startswith("'") and escape_formula(text[1:]) == text else text
