"""File names: an image's suffix may be two, in any letter case."""

from pathlib import Path
from typing import NamedTuple


class Format(NamedTuple):
    name: str
    module: str
    """The module of this package whose `read` reads it."""
    suffixes: tuple[str, ...]


FORMATS = (Format("NIfTI or Analyze", "nifti", (".nii", ".nii.gz", ".hdr", ".img", ".hdr.gz", ".img.gz")),)
FORMAT_NAMES = ", ".join(kind.name for kind in FORMATS)
IMAGE_SUFFIXES = tuple(suffix for kind in FORMATS for suffix in kind.suffixes)


def format_of(path: Path) -> Format | None:
    return next((kind for kind in FORMATS if path.name.lower().endswith(kind.suffixes)), None)


def image_suffix(path: Path) -> str:
    """The image suffix that `path` ends with, in lower case, or an empty string."""
    return next((suffix for suffix in IMAGE_SUFFIXES if path.name.lower().endswith(suffix)), "")


def stem(path: Path) -> str:
    """The file's name without its image suffix."""
    return path.name[: len(path.name) - len(image_suffix(path))]


def beside(path: Path, suffix: str) -> Path:
    """The file with the same stem as the image `path` and another suffix: in upper case if only that exists."""
    lower, upper = (path.with_name(stem(path) + ending) for ending in (suffix, suffix.upper()))
    return upper if upper.exists() and not lower.exists() else lower


def files_of(path: Path) -> list[Path]:
    """The existing files that hold the image `path`: itself, or both halves of a pair."""
    suffix = image_suffix(path)
    halves = [beside(path, half + suffix[4:]) for half in (".hdr", ".img")] if suffix[:4] in (".hdr", ".img") else []
    return [file for file in {path, *halves} if file.is_file()]
