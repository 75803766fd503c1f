"""Files and folders that hold several images, or voxels that are more than one real number."""

import math
import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from napari_medgpu.compute import Array
from napari_medgpu.core.volume import Volume
from napari_medgpu.errors import MedGPUError
from napari_medgpu.io.formats import intents
from napari_medgpu.io.formats.voxels import Allocator, converted

CHANNELS = ("red", "green", "blue", "alpha")
_MOST_LISTED = 20
_MOST_PARTS = 1000


class Contents(NamedTuple):
    """What a format's `read` finds in a file."""

    volumes: list[Volume]
    patient: Sequence[Any] = ()
    """The names and IDs in its header, so that they can be kept out of everything else."""


COLOUR_NOTE = "is a colour image, so its frames are its channels"


def split(
    data: Array, name: str, make: Callable[[Array, str], Volume], allocator: Allocator, *, colour: bool = False
) -> list[Volume]:
    """Real images of at most four axes, from values of any type with the axes ([[[components, ...], t], k], j, i).

    `make` gives an array its place and timing. Components become frames, or if there are frames already, images.
    """
    if data.dtype.kind == "c":
        real = np.finfo(data.dtype).dtype
        magnitude = converted(data.shape, real, lambda part: np.abs(data[part]), allocator)
        phase = converted(data.shape, real, lambda part: np.angle(data[part]), allocator)
        phases = [replace(volume, secondary=True) for volume in split(phase, f"{name}_phase", make, allocator)]
        return split(magnitude, f"{name}_magnitude", make, allocator) + phases
    grid = data.shape[-3:]
    count = math.prod(data.shape[:-4])
    frames = data.shape[-4] if data.ndim > 3 else 1
    colour = colour and count in (3, 4)
    if count == 1:  # SPM writes 3D images with a fourth axis of 1
        return [make(data[(0,) * (data.ndim - len(grid) - (frames > 1))], name)]
    if frames == 1:
        volume = make(data.reshape(count, *grid), name)
        volume = replace(volume, tr=None, header=replace(volume.header, frame_step=1.0, frame_unit="unknown"))
        return [intents.marked(volume, intents.COLOURS[count]) if colour else volume]
    if count > _MOST_PARTS:
        raise MedGPUError(f"{name} holds {count:,} 4D images, and at most {_MOST_PARTS:,} are read. Split it first.")
    endings = CHANNELS if colour else range(1, count + 1)
    places = zip(np.ndindex(data.shape[:-4]), endings, strict=False)
    return [intents.marked(make(data[index], f"{name}_{ending}"), 0) for index, ending in places]


def choose(volumes: Sequence[Volume], series: str | int | None, holder: str) -> Volume:
    """The main image, or the only one whose name is, ends with or contains `series`, or whose number it is."""
    if series is None:
        main = [volume for volume in volumes if not volume.secondary] or volumes
        if len(main) == 1:
            return _explained(main[0], [volume for volume in volumes if volume is not main[0]], holder)
        raise MedGPUError(
            f"{holder} holds {len(volumes)} images: {_listed(volumes)}. "
            "Name one with mg.load(path, series=...), or write each to its own file with `medgpu convert`."
        )
    text = re.escape(str(series))
    patterns = [f"^{text}$", f"(?i)^{text}$", f"^[A-Z]+ {text}( |$)", f"(?i)[ _-]{text}$", f"(?i){text}"]
    for pattern in patterns[:-1] if str(series).isdigit() else patterns:
        if found := [volume for volume in volumes if re.search(pattern, volume.name)]:
            if len(found) > 1:
                raise MedGPUError(f"{holder} holds several that fit {series!r}: {_listed(found)}. Name one.")
            return found[0]
    raise MedGPUError(f"{holder} holds no image called {series!r}. Name one of {_listed(volumes)}.")


def _explained(volume: Volume, others: Sequence[Volume], holder: str) -> Volume:
    notes = list(volume.notes)
    if others:
        notes.append(
            f"{holder} holds {_listed(others)} beside {volume.name!r}, which is used. "
            "See mg.load(path, series=...) and `medgpu convert`."
        )
    if intents.holds_colour(volume):
        channels = ", ".join(CHANNELS[: volume.n_frames])
        notes.append(f"{volume.name} {COLOUR_NOTE}: {channels}.")
    return replace(volume, notes=tuple(notes))


def _listed(volumes: Sequence[Volume]) -> str:
    return listed([repr(volume.name) for volume in volumes])


def listed(names: Sequence[str]) -> str:
    """For a message."""
    more = len(names) - _MOST_LISTED
    return ", ".join(names[:_MOST_LISTED]) + (f" and {more} more" if more > 0 else "")
