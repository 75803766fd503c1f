"""Splits a table's text into rows of cells: finds the separator, disarms stray quotes, and lets `csv` do the rest."""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterable
from itertools import dropwhile
from pathlib import Path
from unicodedata import normalize

from napari_medgpu.errors import MedGPUError
from napari_medgpu.io.tables.cells import has_decimal_commas, is_number, unescape_formula
from napari_medgpu.io.tables.workbooks import MOST_CELLS

_SEPARATORS = "\t;,| "
_QUOTED = r'"(?:[^"]|"")*+"'
_QUOTED_IN_LINE = re.compile(r'(?<![^\t;,| ])"(?:[^"\t]|"")*+"(?![^\t;,| ])')
_COMMENT = re.compile(r'[ "]*# ')
_SPACES = re.compile(r"[ \t\n\xa0]+")
_INVISIBLE = "\ufeff\u200b"
_UNTIDY = re.compile(rf"[\s'{_INVISIBLE}]")


def split_rows(text: str, path: Path) -> tuple[dict[int, list[str]], str]:
    """Each row's cells by the number of its line, and the separator.

    Blank lines, comments, an empty margin and the empty cells at a row's end are left out.
    """
    lines = [line.strip(" ") for line in normalize("NFC", text).split("\n")]
    filled = [line for line in lines if line.strip(_SEPARATORS + '"') and not _COMMENT.match(line)]
    filled = [_QUOTED_IN_LINE.sub("x", line) if '"' in line else line for line in filled]
    if not filled:
        raise MedGPUError(f"{path} is empty. Check that it is the right file.")
    separator = _separator(filled)
    usual_width = most_common(len(_cells(line, separator)) for line in filled)
    text, width = _without_stray_quotes("\n".join(lines), separator, usual_width)
    if width * len(lines) > MOST_CELLS:
        raise MedGPUError(f"{path} spans over {MOST_CELLS:,} cells. Keep only the rows and columns that are needed.")
    try:
        found = list(csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True))
    except csv.Error as error:
        raise MedGPUError(f"{path} cannot be split into rows: {error}. Save it again as CSV.") from error
    rows = {}
    number = 1
    for cells in found:
        whole = "".join(cells)
        if _UNTIDY.search(whole):
            cells = [unescape_formula(_SPACES.sub(" ", cell).strip().strip(_INVISIBLE)) for cell in cells]
        while cells and not cells[-1]:
            cells.pop()
        if cells and not _COMMENT.match(lines[number - 1]):
            rows[number] = cells
        number += 1 + whole.count("\n")
    if not rows:
        raise MedGPUError(f"{path} is empty. Check that it is the right file.")
    margin = min(next(index for index, cell in enumerate(cells) if cell) for cells in rows.values())
    return {number: cells[margin:] for number, cells in rows.items()}, separator


def most_common(counts: Iterable[int]) -> int:
    """The most common count, and of several the largest."""
    return max(Counter(counts).items(), key=lambda item: item[::-1])[0]


def _cells(line: str, separator: str) -> list[str]:
    return line.split() if separator == " " else line.split(separator)


def _separator(lines: list[str]) -> str:
    """The first separator that most lines have, unless it only stands within the cells of another."""
    if has_decimal_commas(list(dropwhile(lambda line: not is_number(line), lines))):
        return "\t"
    common = [mark for mark in _SEPARATORS if 2 * sum(mark in line for line in lines) > len(lines)]
    for index, mark in enumerate(common):
        if not any(_is_within_cells(mark, other, lines) for other in common[index + 1 :]):
            return mark
    return "\t"


def _is_within_cells(mark: str, separator: str, lines: list[str]) -> bool:
    """Whether `mark` first appears below a line that `separator` splits as it does the rows: a header without it."""
    first = next(index for index, line in enumerate(lines) if mark in line)
    if first == 0 or all(is_number(cell.strip()) for cell in lines[first].split(mark) if cell):
        return False
    if separator == " " and not any(is_number(cell) for cell in lines[first].split()):
        return False
    widths = [len(_cells(line, separator)) for line in lines[first - 1 :]]
    return widths[0] == widths[1] == most_common(widths) > 1


def _without_stray_quotes(text: str, separator: str, width: int) -> tuple[str, int]:
    """The text with each quote that opens no quoted cell made a plain letter, and the most cells that a row can have.

    Programs that never quote write `"Hello` as it is. Read as CSV, it would swallow the rows up to the next quote.
    """
    inside = rf"[^{re.escape(separator)}\n]"
    indent = "" if separator == " " else " *+"
    opening = re.compile(rf'(?<!{inside}){indent}("{inside}*)')
    quoted = re.compile(rf"{_QUOTED}(?= *(?!{inside}))")
    pieces = []
    unquoted = []
    done = 0
    while text.find('"', done) >= 0 and (found := opening.search(text, done)):
        start = found.start(1)
        cell = quoted.match(text, start)
        unquoted.append(text[done:start])
        if cell and not _swallows_rows(cell, separator, width):
            pieces.append(text[done : cell.end()])
            done = cell.end()
        else:
            pieces.append(text[done:start] + '"' + found[1].replace('"', '""') + '"')
            done = found.end()
    rows = "x".join([*unquoted, text[done:]]).split("\n")
    return "".join(pieces) + text[done:], 1 + max(len(_cells(row, separator)) for row in rows)


def _swallows_rows(cell: re.Match[str], separator: str, width: int) -> bool:
    """Whether what looks like a quoted cell holds rows of the table, and not the lines of a note."""
    if "\n" not in cell[0]:
        return False
    if separator == "\t":
        return "\t" in cell[0]
    end = cell.string.find("\n", cell.end())
    lines = cell.string[cell.start() : end if end >= 0 else None].split("\n")[1:]
    rows = [_cells(line, separator) for line in lines if line]
    whole = [cells for cells in rows if len(cells) >= width]
    row_start = cell.string[cell.string.rfind("\n", 0, cell.start()) + 1 : cell.start()]
    is_tight = row_start.endswith(separator) and f"{separator} " not in row_start
    if is_tight and all(text.startswith(" ") for line in cell[0].split("\n")[1:] for text in line.split(separator)[1:]):
        return False  # prose has a space after each comma, and this table has none
    return any(is_number(text.strip()) for cells in whole for text in cells) or (width > 2 and whole == rows)
