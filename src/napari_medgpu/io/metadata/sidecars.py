"""The JSON file beside a scan, in BIDS's terms."""

import json
import math
import os
import re
from collections.abc import Mapping
from dataclasses import replace
from itertools import combinations
from pathlib import Path
from typing import Any

from napari_medgpu.core.volume import Volume
from napari_medgpu.errors import MedGPUError
from napari_medgpu.io.formats.headers import LONGEST_TR
from napari_medgpu.io.metadata.known_text import known_text
from napari_medgpu.io.names import beside, image_suffix, stem
from napari_medgpu.io.tables.text import decode

DIRECTIONS: tuple[Any, ...] = ("i", "j", "k", "i-", "j-", "k-")
WITHOUT_TEXT = (".mgh", ".mgz", ".nrrd")
"""The formats whose header has no room for what is known of an image, which goes to the sidecar instead."""
_MOST_ENTITIES = 10


def with_sidecar(volume: Volume, path: Path) -> Volume:
    """Add the timing in the sidecars of the image `path`. A faulty one becomes a note: the image still opens."""
    notes = list(volume.notes)
    fields: dict[str, Any] = {}
    source: dict[str, str] = {}
    for sidecar in (*inherited(path, "bold.json"), beside(path, ".json")):
        try:
            own = sidecar_fields(sidecar)
        except MedGPUError as error:
            notes.append(str(error))
        else:
            fields |= own
            source |= dict.fromkeys(own, sidecar.name)
    if volume.slice_times and image_suffix(path).startswith(".mif"):  # MRtrix's sidecars count along other axes
        fields = {key: value for key, value in fields.items() if key not in ("SliceTiming", "SliceEncodingDirection")}
    return with_timing(replace(volume, notes=tuple(notes)), fields, source)


def with_timing(volume: Volume, fields: Mapping[str, Any], source: Mapping[str, str]) -> Volume:
    """Let BIDS's `fields` overrule the timing in a header. `source` names the file that holds each."""
    if not fields:
        return volume
    tr = volume.tr
    slice_times = volume.slice_times
    notes = list(volume.notes)

    def ignore(key: str, cause: str) -> None:
        notes.append(f"{key} in {source[key]} is ignored: {cause}.")

    if volume.ndim == 4 and "RepetitionTime" in fields:
        stated = seconds(fields["RepetitionTime"])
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
        times = [seconds(time) for time in listed] if isinstance(listed, list) else []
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
    volume = replace(volume, tr=tr, slice_times=slice_times, header=header, notes=tuple(notes))
    return _with_start(volume, fields, source)


def _with_start(volume: Volume, fields: Mapping[str, Any], source: Mapping[str, str]) -> Volume:
    """Decide whether the slices have been shifted to one moment, and to which."""
    notes = list(volume.notes)
    slice_times = volume.slice_times
    offset = _number(fields.get("TimeOffset")) or volume.header.time_offset or volume.start_time or 0.0
    longest = volume.tr or LONGEST_TR
    start_time = seconds(fields.get("StartTime")) if volume.ndim == 4 else None
    corrected = str(fields.get("SliceTimingCorrected")).lower()
    latest = longest * (2 if corrected == "true" else 1)  # an offset and half a volume may exceed one TR
    if volume.ndim == 4 and "StartTime" in fields and (start_time is None or start_time > latest):
        cause = f"{fields['StartTime']!r} is no time in s within the TR"
        notes.append(f"StartTime in {source['StartTime']} is ignored: {cause}.")
        start_time = None
    overrules_header = start_time is not None and "SliceTiming" not in fields
    if corrected == "true" or (corrected != "false" and (overrules_header or _was_shifted_by_afni(volume))):
        slice_times = None
    has_order = bool(slice_times) or (volume.header.slice_fields is not None and corrected != "true")
    if corrected == "false" and not slice_times:
        start_time = None
    elif start_time is None and not has_order and volume.ndim == 4 and 0 < offset <= longest:
        start_time = offset
    elif corrected == "true" and "StartTime" not in fields and volume.tr is not None:
        start_time = volume.tr / 2  # to which fMRIPrep and FSL shift the slices
        notes.append(
            f"{source['SliceTimingCorrected']} says that the slice timing is corrected, but gives no StartTime, "
            "so the middle of each volume is taken. Add it if the slices were shifted to another time."
        )
    header = replace(volume.header, time_offset=offset if start_time is None else 0.0)
    return replace(volume, slice_times=slice_times, start_time=start_time, header=header, notes=tuple(notes))


def _was_shifted_by_afni(volume: Volume) -> bool:
    """3dTshift clears the header's slice order and puts the slices' mean time in toffset, but leaves the sidecar."""
    if not volume.slice_times or volume.start_time is None:
        return False
    return math.isclose(volume.start_time, sum(volume.slice_times) / len(volume.slice_times), abs_tol=1e-3)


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


def timing_fields(volume: Volume) -> dict[str, Any]:
    """The timing of an image, as `with_timing` reads it."""
    fields: dict[str, Any] = {"RepetitionTime": volume.tr} if volume.tr else {}
    if volume.start_time is not None:
        fields |= {"StartTime": volume.start_time, "SliceTimingCorrected": volume.slice_times is None}
    if volume.slice_times:
        fields["SliceTiming"] = list(volume.slice_times)
        if (axis := volume.header.slice_axis) in (0, 1):
            fields["SliceEncodingDirection"] = "ijk"[axis]
    return fields


def known_fields(volume: Volume, path: Path) -> dict[str, Any]:
    """What the sidecar of the image `path` must hold because its header has no room for it."""
    if image_suffix(path) not in WITHOUT_TEXT:
        return {}
    fields = dict(json.loads(known_text(volume) or "{}"))
    if volume.header.time_offset and volume.start_time is None:
        fields["TimeOffset"] = volume.header.time_offset
    return fields


def sidecar_fields(sidecar: Path) -> dict[str, Any]:
    if not sidecar.is_file():
        return {}
    try:
        fields = json.loads(decode(sidecar.read_bytes()), strict=False)
    except (OSError, ValueError, RecursionError) as error:
        raise MedGPUError(f"{sidecar.name} is ignored: it cannot be read as JSON ({error}).") from error
    if not isinstance(fields, dict):
        raise MedGPUError(f"{sidecar.name} is ignored: it holds no named fields.")
    return fields


def seconds(value: object) -> float | None:
    number = _number(value)
    return number if number is not None and number >= 0 else None


def _number(value: object) -> float | None:
    try:
        number = float(str(value))
    except ValueError:
        return None
    return number if math.isfinite(number) else None
