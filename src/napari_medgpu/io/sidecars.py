"""The JSON file beside a scan, in BIDS's terms."""

import json
import math
from dataclasses import replace
from pathlib import Path
from typing import Any

from napari_medgpu.errors import MedGPUError
from napari_medgpu.io.atomic import Stage
from napari_medgpu.io.headers import LONGEST_TR
from napari_medgpu.io.names import beside
from napari_medgpu.volume import Volume


def with_sidecar(volume: Volume, path: Path) -> Volume:
    """Add the timing in the sidecar of the image `path`. A faulty sidecar becomes a note: the image still opens."""
    sidecar = beside(path, ".json")
    try:
        fields = _fields(sidecar)
    except MedGPUError as error:
        return replace(volume, notes=(*volume.notes, str(error)))
    tr, slice_times, notes = volume.tr, None, list(volume.notes)
    if volume.ndim == 4 and "RepetitionTime" in fields:
        stated = _seconds(fields["RepetitionTime"])
        if not stated or stated > LONGEST_TR:
            notes.append(f"RepetitionTime in {sidecar.name} is ignored: {fields['RepetitionTime']!r} is no TR in s.")
        else:
            if tr is not None and not math.isclose(tr, stated, rel_tol=1e-3):
                notes.append(f"The TR of {volume.name} is {stated:g} s, as in its sidecar; its header says {tr:g} s.")
            tr = stated
    if "SliceTiming" in fields:
        listed = fields["SliceTiming"]
        times = [_seconds(time) for time in listed] if isinstance(listed, list) else []
        if not times or None in times:
            notes.append(f"SliceTiming in {sidecar.name} is ignored: it is no list of times in seconds.")
        else:
            slice_times = tuple(time or 0.0 for time in times)
    return replace(volume, tr=tr, slice_times=slice_times, notes=tuple(notes))


def write_sidecar(volume: Volume, path: Path, stage: Stage) -> None:
    """Write the timing that a header cannot hold. A sidecar that is there keeps its other fields."""
    sidecar = beside(path, ".json")
    if volume.slice_times is None and not sidecar.exists():
        return
    try:
        old = _fields(sidecar)
    except MedGPUError:
        if volume.slice_times is None:
            return  # some other file; it will not be read as timing either
        raise MedGPUError(f"{sidecar} is in the way and is no sidecar. Move it, or choose another name.") from None
    timing = {"RepetitionTime": volume.tr, "SliceTiming": list(volume.slice_times or ())}
    new = old | {key: value for key, value in timing.items() if value}
    if volume.slice_times is None and isinstance(times := old.get("SliceTiming"), list):
        latest = max((_seconds(time) or 0 for time in times), default=0)
        if len(times) not in volume.grid_shape or latest >= (volume.tr or math.inf):
            raise MedGPUError(
                f"The slice times in {sidecar} do not fit {volume.name}. Move it, or choose another name."
            )
    if new != old:
        stage(sidecar).write_text(json.dumps(new, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")


def _fields(sidecar: Path) -> dict[str, Any]:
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
