"""The names of a result's layers, which must be readable in napari's narrow list."""

import re

from napari_medgpu.io.metadata.layer_names import without_number

_DERIVED = re.compile(r"(?P<map>[^()]+) \((?P<origin>[^()]+)\)")
_THE_SCAN_ITSELF = ("bold", "dwi")


def layer_name(title: str, source: str, *details: str) -> str:
    """Such as "fa (denoised scan, tensor)". A source that is itself a result loses its brackets and details."""
    if found := _DERIVED.fullmatch(without_number(source)):
        origin = found["origin"].partition(", ")[0]
        source = origin if found["map"] in _THE_SCAN_ITSELF else f"{found['map']} {origin}"
    return f"{title} ({', '.join([source, *details])})"
