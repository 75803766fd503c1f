"""Reading and writing streamlines by the suffix of a file."""

import os
import warnings
from pathlib import Path

from napari_medgpu.core.streamlines import Streamlines
from napari_medgpu.errors import MedGPUError, MedGPUWarning
from napari_medgpu.io.atomic import writing
from napari_medgpu.io.streamlines import tck, trk, trx

_FORMATS = {".tck": tck, ".trk": trk, ".trx": trx}
SUFFIXES = tuple(_FORMATS)
_IN_FOLDER = "tracks.tck"


def is_streamlines(path: Path) -> bool:
    """Whether a file is named as streamlines are."""
    return path.suffix.lower() in _FORMATS


def streamlines_file(path: Path) -> Path | None:
    """`path` itself if it is named as streamlines are, or the lines in the folder of a tracking."""
    if is_streamlines(path):
        return path
    return path / _IN_FOLDER if os.path.isfile(path / _IN_FOLDER) else None  # noqa: PTH113 - it never raises


def read_streamlines(path: Path) -> Streamlines:
    """The lines of a .tck, .trk or .trx file. Warnings about it are in their `notes`."""
    if not os.path.isfile(path):  # noqa: PTH113 - it never raises
        raise MedGPUError(f"{path} does not exist, or is no file. Check the name and the folder.")
    if not is_streamlines(path):
        raise MedGPUError(f"{path} is no file of streamlines. Give a .tck, .trk or .trx file.")
    try:
        if not path.stat().st_size:
            raise MedGPUError(f"{path} is empty. Copy or write it again.")
        lines: Streamlines = _FORMATS[path.suffix.lower()].read(path)
    except OSError as error:
        raise MedGPUError(f"{path} cannot be read: {error.strerror or error}. Check the file.") from None
    lines.__dict__.update(name=path.stem, origin=path.absolute())  # `replace` would check every point again
    return lines


def check_streamlines_name(path: Path) -> None:
    if not is_streamlines(path):
        raise MedGPUError(f"Streamlines cannot be saved as {path.name}. End the name with .tck, .trk or .trx.")


def write_streamlines(lines: Streamlines, path: Path) -> None:
    """Warns of the values that the format has no place for."""
    check_streamlines_name(path)
    suffix = path.suffix.lower()
    with writing(path) as stage:
        _FORMATS[suffix].write(lines, stage(path))
    lost = {".tck": [*lines.per_line, *lines.per_point, *lines.groups], ".trk": [*lines.groups]}.get(suffix)
    if lost:
        message = f"{path.name} has no place for {', '.join(lost)}. Save as .trx to keep everything."
        warnings.warn(message, MedGPUWarning, stacklevel=3)
