"""What a map means, as the result.json or the batch's provenance file beside it says."""

import json
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from napari_medgpu.core.known import Meaning
from napari_medgpu.io.metadata.known_text import meaning_from
from napari_medgpu.io.names import stem

_LARGEST_LIST = 1 << 26  # bytes


def listed_meaning(path: Path) -> Meaning | None:
    """For a map whose own file does not say."""
    for listing, name in _listings(path.absolute()):
        with suppress(OSError, ValueError, TypeError, KeyError, AttributeError, RecursionError):
            if listing.is_file() and listing.stat().st_size <= _LARGEST_LIST:
                maps: dict[str, Any] = json.loads(listing.read_bytes())["maps"]
                for key, fields in maps.items():
                    if fields.get("file", f"{key}.nii.gz") == name and fields["kind"] != "image":
                        return meaning_from(fields)
    return None


def _listings(path: Path) -> Iterator[tuple[Path, str]]:
    """The files that may list the map, each with the name that it would have there."""
    yield path.with_name("result.json"), path.name
    yield path.parent.parent / "result.json", f"{path.parent.name}/{path.name}"
    parts = stem(path).split("_")
    if parts[0].startswith("sub-"):
        for length in range(len(parts) - 1, 0, -1):
            yield path.with_name("_".join([*parts[:length], "provenance.json"])), path.name
