"""The names that napari gives layers, which images keep when they go from a layer to an operator."""

import re
from collections.abc import Sequence
from itertools import takewhile
from pathlib import Path


def without_number(name: str) -> str:
    """napari tells apart layers of one name as "bold", "bold [1]" and so on."""
    return re.sub(r" \[\d+]$", "", name)


def telling_names(names: Sequence[str], files: Sequence[Path | None]) -> list[str]:
    """Files of one name, as in sub-01/cope1.nii.gz, take on their folders' names, which may hold the IDs."""
    plain = [without_number(name) for name in names]
    if len(set(plain)) == len(plain):
        return list(names)
    folders = [file.parent.parts for file in files if file is not None]
    if len(folders) < len(files):
        return plain
    shared = len(list(takewhile(lambda parts: len(set(parts)) == 1, zip(*folders, strict=False))))
    return ["_".join((*parts[shared:], name)) for parts, name in zip(folders, plain, strict=True)]
