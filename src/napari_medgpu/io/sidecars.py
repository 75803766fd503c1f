"""The JSON file beside a scan, in BIDS's terms."""

import json
import math
import os
import re
from dataclasses import replace
from itertools import combinations
from pathlib import Path
from typing import Any

from napari_medgpu.errors import MedGPUError
from napari_medgpu.io.atomic import Stage
from napari_medgpu.io.headers import LONGEST_TR
from napari_medgpu.io.known_text import KEY, known_text
from napari_medgpu.io.names import beside, image_suffix, stem
from napari_medgpu.volume import Volume

DIRECTIONS: tuple[Any, ...] = ("i", "j", "k", "i-", "j-", "k-")
WITHOUT_TEXT = (".mgh", ".mgz", ".nrrd")
"""The formats whose header has no room for what is known of an image, which goes to the sidecar instead."""
_MOST_ENTITIES = 10


def with_sidecar(volume: Volume, path: Path) -> Volume:
    """Add the timing in the sidecars of the image `path`. A faulty one becomes a note: the image still opens."""
    tr, slice_times, notes = volume.tr, volume.slice_times, list(volume.notes)
    fields: dict[str, Any] = {}
    source: dict[str, str] = {}
    for sidecar in (*inherited(path, "bold.json"), beside(path, ".json")):
        try:
            own = sidecar_fields(sidecar)
        except MedGPUError as error:
            notes.append(str(error))
        else:
            fields, source = fields | own, source | dict.fromkeys(own, sidecar.name)
    if not fields:
        return replace(volume, notes=tuple(notes))

    def ignore(key: str, cause: str) -> None:
        notes.append(f"{key} in {source[key]} is ignored: {cause}.")

    if volume.ndim == 4 and "RepetitionTime" in fields:
        stated = _seconds(fields["RepetitionTime"])
        if not stated or stated > LONGEST_TR:
            ignore("RepetitionTime", f"{fields['RepetitionTime']!r} is no TR in s")
        else:
            if tr is not None and not math.isclose(tr, stated, rel_tol=1e-3):
                notes.append(f"The TR of {volume.name} is {stated:g} s, as in its sidecar; its header says {tr:g} s.")
            tr = stated
    elif volume.ndim == 4 and "VolumeTiming" in fields:
        tr = None
        notes.append(f"{source['VolumeTiming']} lists VolumeTiming, so the volumes of {volume.name} have no one TR.")
    if "SliceTiming" in fields:
        listed = fields["SliceTiming"]
        times = [_seconds(time) for time in listed] if isinstance(listed, list) else []
        if not times or None in times:
            ignore("SliceTiming", "it is no list of times in seconds")
        else:
            slice_times = tuple(time or 0.0 for time in times)
    header = volume.header
    direction: Any = fields.get("SliceEncodingDirection")
    if direction in DIRECTIONS:
        header = header.with_slice_axis("ijk".index(direction[0]))
        if slice_times and "SliceTiming" in fields and direction.endswith("-"):  # the list begins with the last slice
            slice_times = slice_times[::-1]
    elif direction is not None and slice_times and "SliceTiming" in fields:
        ignore("SliceTiming", f"{direction!r} is no SliceEncodingDirection")
        slice_times = None
    start_time = _seconds(fields.get("StartTime")) if volume.ndim == 4 else None
    if volume.ndim == 4 and "StartTime" in fields and (start_time is None or start_time > (tr or LONGEST_TR)):
        ignore("StartTime", f"{fields['StartTime']!r} is no time in s within the TR")
        start_time = None
    corrected = str(fields.get("SliceTimingCorrected")).lower()
    if corrected == "false" and not slice_times:
        start_time = None
    if corrected == "true":
        slice_times = None
        if "StartTime" not in fields and tr is not None:
            start_time = tr / 2  # to which fMRIPrep and FSL shift the slices
            notes.append(
                f"{source['SliceTimingCorrected']} says that the slice timing is corrected, but gives no StartTime, "
                "so the middle of each volume is taken. Add it if the slices were shifted to another time."
            )
    return replace(volume, tr=tr, slice_times=slice_times, start_time=start_time, header=header, notes=tuple(notes))


def inherited(path: Path, ending: str) -> list[Path]:
    """The files ending in, say, "bold.json" or "dwi.bval" that a BIDS scan inherits, the most general first.

    They lie between the scan and the dataset's folder, and their names say nothing that its own does not.
    """
    *entities, suffix = stem(path).split("_")
    if suffix != ending.partition(".")[0].replace("events", "bold") or not stem(path).startswith("sub-"):
        return []
    folders = path.absolute().parents[:4]
    depth = next((depth for depth, folder in enumerate(folders[:-1], 1) if [folder.name] == entities[:1]), 0)
    # The top folder may hold 100,000 subjects, so there the names are tried and not listed.
    subsets = (subset for size in range(len(entities) + 1) for subset in combinations(entities[:_MOST_ENTITIES], size))
    found = [folders[depth] / "_".join([*subset, ending]) for subset in subsets]
    for folder in folders[:depth][::-1]:
        named = {file: file.name.split("_") for file in sorted(folder.glob(f"*{ending}"))}
        fitting = [file for file, parts in named.items() if parts[-1] == ending and set(parts[:-1]) <= set(entities)]
        found += sorted(fitting, key=lambda file: len(named[file]))
    return [file for file in found if os.path.lexists(file) and file != beside(path.absolute(), ".json")]


def events_of(run: Path) -> Path | None:
    """The events that are named after a run, or else the nearest that it inherits."""
    own = run.with_name(re.sub(r"bold(?!.*bold).*", "events.tsv", run.name))
    if own.name.endswith("events.tsv") and own.is_file():
        return own
    return next(reversed(inherited(run, "events.tsv")), None)


def write_sidecar(volume: Volume, path: Path, stage: Stage) -> None:
    """Write what a header cannot hold. A sidecar that is there keeps its other fields."""
    sidecar = beside(path, ".json")
    has_timing = volume.slice_times is not None or volume.start_time is not None
    record = known_fields(volume, path)
    if not (has_timing or record) and not sidecar.exists() and not inherited(path, "bold.json"):
        return
    try:
        old = sidecar_fields(sidecar)
    except MedGPUError:
        if not (has_timing or record):
            return  # some other file; it will not be read as timing either
        raise MedGPUError(f"{sidecar} is in the way and is no sidecar. Move it, or choose another name.") from None
    new = old | ({"RepetitionTime": volume.tr} if volume.tr else {})
    if image_suffix(path) in WITHOUT_TEXT:
        new = {key: value for key, value in new.items() if key != KEY} | record
    if volume.start_time is not None:
        new |= {"StartTime": volume.start_time, "SliceTimingCorrected": volume.slice_times is None}
        new.pop("SliceTiming", None)
    elif has_timing or "StartTime" in old:  # they described the image that this one replaces
        new = {key: value for key, value in new.items() if key not in ("StartTime", "SliceTimingCorrected")}
    if volume.slice_times:
        new["SliceTiming"] = list(volume.slice_times)
        if "SliceEncodingDirection" in old or volume.header.slice_axis in (0, 1):
            new["SliceEncodingDirection"] = "k" if volume.header.slice_axis is None else "ijk"[volume.header.slice_axis]
    elif isinstance(times := new.get("SliceTiming"), list):
        latest = max((_seconds(time) or 0 for time in times), default=0)
        if len(times) not in volume.grid_shape or latest >= (volume.tr or math.inf):
            raise MedGPUError(
                f"The slice times in {sidecar} do not fit {volume.name}. Move it, or choose another name."
            )
    if new != old:
        stage(sidecar).write_text(json.dumps(new, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")


def known_fields(volume: Volume, path: Path) -> dict[str, Any]:
    """What the sidecar of the image `path` must hold of what is known of it."""
    return dict(json.loads(known_text(volume) or "{}")) if image_suffix(path) in WITHOUT_TEXT else {}


def sidecar_fields(sidecar: Path) -> dict[str, Any]:
    if not sidecar.is_file():
        return {}
    try:
        fields = json.loads(sidecar.read_bytes(), strict=False)
    except (OSError, ValueError, RecursionError) as error:
        raise MedGPUError(f"{sidecar.name} is ignored: it cannot be read as JSON ({error}).") from error
    if not isinstance(fields, dict):
        raise MedGPUError(f"{sidecar.name} is ignored: it holds no named fields.")
    return fields


def _seconds(value: object) -> float | None:
    try:
        seconds = float(str(value))
    except ValueError:
        return None
    return seconds if math.isfinite(seconds) and seconds >= 0 else None
