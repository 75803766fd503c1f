"""The kinds of option that tracking has, and the forms in which its operators take streamlines."""

import os
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any, TypeAlias

from napari_medgpu.core import kinds
from napari_medgpu.core.markers import Between, Flag, FromStep, Help, Label, Rare, Unit
from napari_medgpu.core.result import Result
from napari_medgpu.core.streamlines import Streamlines
from napari_medgpu.core.types import FileName
from napari_medgpu.errors import MedGPUError
from napari_medgpu.io.names import image_suffix
from napari_medgpu.io.results.folder import is_result, read_result
from napari_medgpu.io.streamlines.files import read_streamlines
from napari_medgpu.io.tables.text import as_path
from napari_medgpu.regions.options import COORDINATES

TRACKS = "tracks"
"""The name of the streamlines in a result."""


class SourceFile(kinds.Kind):
    """An image or a folder, which the operator reads itself."""

    metavar = "FILE|DIR"

    def described(self) -> str:
        return "image, result or folder"

    def reading(self, text: str) -> kinds.Reading | None:
        return "name"


class StreamlinesFile(SourceFile):
    def described(self) -> str:
        return "streamlines, result, file or folder"


@dataclass(frozen=True, eq=False)
class RegionFile(kinds.ImageFile):
    """An image on any grid, or spheres as numbers or a table."""

    def described(self) -> str:
        return "image or spheres"

    def flags(self, own: Flag) -> list[Flag]:
        return super().flags(replace(own, metavar="FILE|X,Y,Z,R"))

    def reading(self, text: str) -> kinds.Reading | None:
        return "image" if image_suffix(Path(text)) else None if COORDINATES.fullmatch(text) else "name"


class RegionFiles(RegionFile):
    repeats = True

    def described(self) -> str:
        return "images or spheres"


Tracks: TypeAlias = Annotated[
    Streamlines | Result | FileName,
    StreamlinesFile(),
    FromStep(TRACKS),
    Label("Streamlines"),
    Help("A .tck, .trk or .trx file, or what track gave."),
]
EndRadius: TypeAlias = Annotated[
    float,
    Between(0, 20),
    Unit("mm"),
    Rare,
    Help("An end that lies in no region is given to the nearest one within this distance."),
]
CheckSpace: TypeAlias = Annotated[
    bool, Rare, Help("Refuse an image whose name, header or grid shows that it lies in another space.")
]


def as_streamlines(given: Any) -> Streamlines:
    """Refuses an empty set, of which nothing can be measured."""
    if isinstance(given, str | os.PathLike):
        path = as_path(given)
        given = read_result(path, only=[TRACKS]) if is_result(path) else read_streamlines(path)
    if isinstance(given, Result):
        if TRACKS not in given.outputs:
            raise MedGPUError(f"This result of {given.operator} holds no streamlines. Track with store on.")
        given = given.outputs[TRACKS]
    if not isinstance(given, Streamlines):
        raise MedGPUError(f"tracks must be Streamlines or their file, not {type(given).__name__}. See mg.Streamlines.")
    if not len(given.points):
        raise MedGPUError(f"{given.name} holds no streamlines. Track again, with more seeds or other regions.")
    return given
