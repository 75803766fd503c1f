"""The names of an atlas's regions, from the tables of BIDS, FreeSurfer, FSL, ITK-SNAP and spreadsheets."""

import json
import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from xml.etree import ElementTree

from napari_medgpu.errors import MedGPUError
from napari_medgpu.io.tables.rows import split_rows
from napari_medgpu.io.tables.text import read_table_text, read_text

_LABEL_HEADINGS = ("index", "label", "labelid", "id", "value", "labelvalue", "number", "no", "roi", "roiid", "roilabel")
_NAME_HEADINGS = ("name", "labelname", "roiname", "regionname", "region", "structure", "label", "roi", "description")
_WHOLE = re.compile(r"\+?(\d{1,10})(?:[.,]0*)?")
_COLOUR = re.compile(r"#[0-9a-fA-F]{6,8}")
_ITK_SNAP = re.compile(r'\s*(\d+)(?:\s+[\d.]+){6}\s+"(.*)"\s*')
_FREESURFER = re.compile(r"\s*(\d+)\s+([^\s,;]+)(?:\s+\d+){4}\s*(?:#.*)?")


class NoNamesError(MedGPUError):
    """The file is of some other kind, as opposed to a table of names with a fault."""


@dataclass(frozen=True)
class FslAtlas:
    """What FSL's XML file says of an atlas."""

    names: dict[int, str]
    """By the labels of the summary image. Frame 0 of a probabilistic atlas is label 1."""
    is_probabilistic: bool
    images: list[str]
    """The summary images and then the others, as names without a suffix below the file's folder."""


def read_label_names(path: Path) -> dict[int, str]:
    """Each region's name by its label. Label 0 is the background, and is left out."""
    if path.suffix.lower() == ".xml":
        return read_fsl_atlas(path).names
    if path.suffix.lower() == ".json":
        return _from_json(path)
    text = read_table_text(path)
    lines = [line for line in text.split("\n") if line.strip() and not line.lstrip().startswith("#")]
    for pattern in (_ITK_SNAP, _FREESURFER):
        found = [match for line in lines if (match := pattern.fullmatch(line))]
        if found and len(found) == len(lines):
            return _named(((match[1], match[2]) for match in found), path)
    try:
        rows, separator = split_rows(text, path)
    except MedGPUError as error:
        raise NoNamesError(str(error)) from None
    return _named(_pairs_in(list(rows.values()), separator, path), path)


def read_fsl_atlas(path: Path) -> FslAtlas:
    """It also reads AAL's variant, whose labels have their index and name as elements."""
    try:
        root = ElementTree.fromstring(read_text(path).lstrip())
    except ElementTree.ParseError as error:
        raise NoNamesError(f"{path} is no XML file of an atlas ({error}). Check that it is the right file.") from None
    is_probabilistic = root.findtext("header/type", "").strip().lower().startswith(("probab", "statistic"))
    has_offset = is_probabilistic and root.find("data/label[@index]") is not None
    pairs = [
        (label.get("index") or label.findtext("index", ""), label.findtext("name") or label.text or "")
        for label in root.iterfind("data/label")
    ]
    images = [
        (image.text or "").strip().lstrip("/")
        for tag in ("summaryimagefile", "imagefile")
        for image in root.iterfind(f"header/images/{tag}")
    ]
    return FslAtlas(_named(pairs, path, offset=int(has_offset)), is_probabilistic, images)


def _from_json(path: Path) -> dict[int, str]:
    """NiiVue's colour tables: `labels` in order from 0, or in the order of the labels `I`."""
    try:
        fields = json.loads(read_text(path))
        names = fields["labels"]
        if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
            raise TypeError
        pairs = list(zip(map(str, fields.get("I", range(len(names)))), names, strict=True))
    except (ValueError, TypeError, KeyError, RecursionError):
        raise NoNamesError(f'{path} has no list of names under "labels". Check that it is the right file.') from None
    return _named(pairs, path)


def _pairs_in(rows: list[list[str]], separator: str, path: Path) -> list[tuple[str, str]]:
    """Each row's label and name: by the header, or without one the first number and the first words."""
    first = next((number for number, cells in enumerate(rows) if any(map(_WHOLE.fullmatch, cells))), len(rows))
    for number in reversed(range(first)):
        if columns := _columns_by_heading(rows[number], rows[first] if first < len(rows) else []):
            label, name = columns
            body = [cells + [""] * (max(columns) + 1 - len(cells)) for cells in rows[number + 1 :]]
            if separator == " " and name == len(rows[number]) - 1:
                return [(cells[label], " ".join(cells[name:])) for cells in body]
            return [(cells[label], cells[name]) for cells in body]
    pairs = []
    for cells in rows[first:]:
        labels = [cell for cell in cells[:2] if _WHOLE.fullmatch(cell)]
        words = [cell for cell in cells if re.search(r"[^\W\d_]", cell) and not _COLOUR.fullmatch(cell)]
        if not labels or not words:
            raise NoNamesError(
                f"{path} has a row without a label and a name: {' '.join(cells)[:60]!r}. "
                "Give a table with the columns index and name."
            )
        is_phrase = separator == " " and len(words) > 1 and not _WHOLE.fullmatch(cells[-1])
        pairs.append((labels[0], " ".join(cells[1:]) if is_phrase and cells[0] == labels[0] else words[0]))
    return pairs


def _columns_by_heading(header: list[str], example: list[str]) -> tuple[int, int] | None:
    """The columns of the labels and of the names. `label` may head either, so a row's cells decide."""
    plain = [re.sub(r"[\W_]", "", cell).lower() for cell in header]
    if {"coverage", "mean"} <= set(plain):
        raise NoNamesError("A table of measures is no table of names. Give a table with the columns index and name.")
    numeric = {column for column, cell in enumerate(example) if _WHOLE.fullmatch(cell)}
    labels = [plain.index(word) for word in _LABEL_HEADINGS if word in plain and plain.index(word) in numeric]
    names = [plain.index(word) for word in _NAME_HEADINGS if word in plain and plain.index(word) not in labels]
    return (labels[0], names[0]) if labels and names else None


def _named(pairs: Iterable[tuple[str, str]], path: Path, offset: int = 0) -> dict[int, str]:
    names: dict[int, str] = {}
    for text, given in pairs:
        name = " ".join(given.split())
        if (whole := _WHOLE.fullmatch(text.strip())) is None:
            raise MedGPUError(f"{path} gives {name!r} the label {text[:30]!r}, which is no whole number. Correct it.")
        label = int(whole[1]) + offset
        if label and name not in ("", "n/a") and names.setdefault(label, name) != name:
            raise MedGPUError(f"{path} names label {label} both {names[label]!r} and {name!r}. Keep one.")
    if not names:
        raise NoNamesError(f"{path} names no region. Give a table with the columns index and name.")
    return names
