"""The formats, and their files' names: a suffix may be two, in any letter case."""

import os
import re
import unicodedata
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple


class Format(NamedTuple):
    name: str
    module: str
    """The module of this package that has its `read`, and its `write` if any suffix is `written`."""
    headers: tuple[str, ...]
    """The suffixes of a whole image, or of the half of a pair that holds the header."""
    voxels: tuple[str, ...] = ()
    """The suffixes of a pair's other half."""
    written: tuple[str, ...] = ()


_PAIR = (".hdr", ".hdr.gz"), (".img", ".img.gz")
FORMATS = (
    Format("NIfTI", "nifti", (".nii", ".nii.gz"), written=(".nii", ".nii.gz")),
    Format("Analyze", "nifti", *_PAIR, written=_PAIR[0] + _PAIR[1]),
    Format("MGH", "mgh", (".mgh", ".mgz"), written=(".mgh", ".mgz")),
    Format("MINC", "minc", (".mnc", ".mnc.gz")),
    Format("PAR/REC", "parrec", (".par",), (".rec",)),
    Format("AFNI", "afni", (".head",), (".brik", ".brik.gz", ".brik.bz2")),
    Format("NRRD", "nrrd", (".nrrd", ".nhdr"), written=(".nrrd",)),
    Format("MetaImage", "metaimage", (".mha", ".mhd")),
    Format("MRtrix", "mif", (".mif", ".mif.gz"), written=(".mif", ".mif.gz")),
    Format("ECAT", "ecat", (".v",)),
)
IMAGE_SUFFIXES = tuple(suffix for kind in FORMATS for suffix in kind.headers + kind.voxels)

_LONGEST_NAME = 180  # bytes. File systems allow 255, with the suffix
_WINDOWS_DEVICE = re.compile(r"con|prn|aux|nul|(com|lpt)\d", re.IGNORECASE)


def format_of(path: Path) -> Format | None:
    return next((kind for kind in FORMATS if path.name.lower().endswith(kind.headers + kind.voxels)), None)


def image_suffix(path: Path) -> str:
    """The image suffix that `path` ends with, in lower case, or an empty string."""
    name = path.name.lower()
    return next((suffix for suffix in IMAGE_SUFFIXES if name.endswith(suffix)), "")


def stem(path: Path) -> str:
    """The file's name without its image suffix."""
    return path.name[: len(path.name) - len(image_suffix(path))]


def beside(path: Path, suffix: str) -> Path:
    """The file with the same stem as the image `path` and another suffix: in upper case if only that exists."""
    endings = (suffix, suffix.upper(), suffix.upper().replace(".GZ", ".gz").replace(".BZ2", ".bz2"))
    name = stem(path)
    start = str(path).removesuffix(path.name) + name
    found = next((ending for ending in dict.fromkeys(endings) if os.path.exists(start + ending)), suffix)  # noqa: PTH110
    return path.with_name(name + found)


def halves(path: Path) -> tuple[Path, Path]:
    """The files that should hold the header and the voxels of the image `path`. Either may be compressed alone."""
    kind = format_of(path)
    suffix = image_suffix(path)
    if kind is None or not kind.voxels:
        return path, path
    is_header = suffix in kind.headers
    endings = sorted(kind.voxels if is_header else kind.headers, key=lambda end: (".gz" in end) != (".gz" in suffix))
    candidates = [beside(path, ending) for ending in endings]
    other = next((candidate for candidate in candidates if candidate.exists()), candidates[0])
    return (path, other) if is_header else (other, path)


def files_of(path: Path) -> list[Path]:
    """The existing files that hold the image `path`: itself, or both halves of a pair."""
    return [file for file in set(halves(path)) if file.is_file()]


def safe_names(texts: Iterable[str], fallback: str) -> list[str]:
    """Names for files or folders that every system takes, and that differ even where letter case is ignored.

    One that is taken gets its place in the list as a number.
    """
    names: dict[str, str] = {}
    for number, text in enumerate(texts, 1):
        plain = re.sub(r"[^\w+-]+", "_", unicodedata.normalize("NFC", text)).strip("_-")
        name = wanted = plain.encode()[:_LONGEST_NAME].decode(errors="ignore") or fallback
        while name.casefold() in names or _WINDOWS_DEVICE.fullmatch(name):
            name = f"{wanted}_{number}"
            number = number + 1
        names[name.casefold()] = name
    return list(names.values())
