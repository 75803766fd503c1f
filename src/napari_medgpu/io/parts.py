"""Files and folders that hold several images."""

import re
from collections.abc import Sequence
from pathlib import Path

from napari_medgpu.errors import MedGPUError
from napari_medgpu.volume import Volume

_MOST_LISTED = 20


def choose(volumes: Sequence[Volume], series: str | int | None, path: Path) -> Volume:
    """The only image, or the only one whose name is, ends with, has the word or contains `series`."""
    if series is None:
        if len(volumes) == 1:
            return volumes[0]
        raise MedGPUError(
            f"{path} holds {len(volumes)} images: {_listed(volumes)}. "
            "Name one with mg.load(path, series=...), or write each to its own file with `medgpu convert`."
        )
    text = re.escape(str(series))
    patterns = [f"^{text}$", f"(?i)^{text}$", f"(?i)^0*{text}[ _]", f"(?i)[ _-]{text}$", f"(?i){text}"]
    for pattern in patterns[:-1] if str(series).isdigit() else patterns:
        if found := [volume for volume in volumes if re.search(pattern, volume.name)]:
            if len(found) > 1:
                raise MedGPUError(f"series={series!r} fits several images in {path}: {_listed(found)}. Name one.")
            return found[0]
    raise MedGPUError(f"{path} holds no image called {series!r}. Name one of {_listed(volumes)}.")


def _listed(volumes: Sequence[Volume]) -> str:
    more = len(volumes) - _MOST_LISTED
    return ", ".join(repr(volume.name) for volume in volumes[:_MOST_LISTED]) + (f" and {more} more" if more > 0 else "")
