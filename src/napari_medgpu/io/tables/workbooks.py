"""A workbook's sheet as tab-separated text, so that every reader of tables takes it."""

import zipfile
from contextlib import suppress
from pathlib import Path
from typing import Any

from napari_medgpu.errors import MedGPUError

WORKBOOK_SUFFIXES = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
MOST_CELLS = 20_000_000
"""Of any table, counting the empty ones among the filled."""

_SIGNATURES = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")  # a zip archive, and the container of .xls
_LARGEST_UNPACKED = 1 << 28  # bytes
_EXPORT = "Save the table alone in a new workbook, or as CSV."


def is_workbook(path: Path) -> bool:
    """By its first bytes, since many instruments name their text exports `.xls`."""
    with suppress(OSError):  # the reader of text reports it
        if path.is_file():
            with path.open("rb") as file:
                return file.read(4) in _SIGNATURES
    return False


def workbook_text(path: Path) -> str:
    """The first visible sheet that holds a table, with a line for each row. Notes on a sheet before it are skipped."""
    from python_calamine import CalamineError, CalamineWorkbook, SheetTypeEnum, SheetVisibleEnum

    first: list[list[Any]] = []
    try:
        _check_size(path)
        with path.open("rb") as file, CalamineWorkbook.from_filelike(file) as book:
            for about in book.sheets_metadata:
                if about.typ != SheetTypeEnum.WorkSheet or about.visible != SheetVisibleEnum.Visible:
                    continue
                sheet = book.get_sheet_by_name(about.name)
                if sheet.total_height * sheet.total_width > MOST_CELLS:
                    raise MedGPUError(f"Sheet {about.name!r} of {path} spans over {MOST_CELLS:,} cells. {_EXPORT}")
                rows = sheet.to_python(skip_empty_area=False)
                if _holds_table(rows):
                    return _as_text(rows)
                first = first or rows
    except (CalamineError, OSError, zipfile.BadZipFile) as error:
        raise MedGPUError(f"{path} cannot be read as a workbook: {error}. {_EXPORT}") from error
    return _as_text(first)


def _check_size(path: Path) -> None:
    size = path.stat().st_size
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            size = sum(part.file_size for part in archive.infolist())
    if size > _LARGEST_UNPACKED:
        raise MedGPUError(f"{path} holds over {_LARGEST_UNPACKED >> 20} MB. {_EXPORT}")


def _holds_table(rows: list[list[Any]]) -> bool:
    has_numbers = any(isinstance(value, int | float) for row in rows for value in row)
    return has_numbers or sum(len(row) - row.count("") > 1 for row in rows) > 1


def _as_text(rows: list[list[Any]]) -> str:
    # The closing tab marks even one column as tab-separated.
    return "".join("\t".join(map(_cell_text, row)).rstrip("\t") + "\t\n" for row in rows)


def _cell_text(value: object) -> str:
    if isinstance(value, bool):
        return str(value).upper()  # as the sheet shows it, and as its CSV has it
    if isinstance(value, float):
        return repr(value).removesuffix(".0")
    text = " ".join(str(value).split())
    return '"' + text.replace('"', '""') + '"' if '"' in text else text
