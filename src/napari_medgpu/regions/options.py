"""The options that take an atlas or other regions."""

import os
import re
from pathlib import Path
from typing import Annotated, Any, TypeAlias

from napari_medgpu.core import kinds
from napari_medgpu.core.markers import Flag, Help, Label, Rare
from napari_medgpu.io.metadata.atlas_names import names_files
from napari_medgpu.io.names import image_suffix
from napari_medgpu.regions.fetching import is_atlas_name

COORDINATES = re.compile(r"[-+\d.]+[,\s][-+\d.,;\s]+")
"""Spheres' centres as a command takes them."""


class AtlasFile(kinds.ImageFile):
    """An image of labels, a file that stands for one, or the name of a published atlas."""

    def described(self) -> str:
        return "image, file or name"

    def flags(self, own: Flag) -> list[Flag]:
        return super().flags(Flag(own.name, "FILE|NAME", own.help))

    def reading(self, text: str) -> kinds.Reading | None:
        if image_suffix(Path(text)):
            return "image"
        is_word = is_atlas_name(text) or COORDINATES.fullmatch(text)
        return None if is_word and not os.path.isfile(text) else "name"  # noqa: PTH113 - it never raises

    def read_with(self, file: Path) -> list[Path]:
        return names_files(file) if image_suffix(file) else []


Atlas: TypeAlias = Annotated[
    Any,
    AtlasFile(),
    Label(empty="none"),
    Help("Name the clusters' peaks by these labels: an image with its names beside it, or a name such as aal."),
]
CheckSpace: TypeAlias = Annotated[
    bool, Rare, Help("Refuse an atlas whose name, header or grid shows that it lies in another space than the image.")
]
