"""What is known of an image, as the JSON that its file carries (docs/formats.md)."""

import base64
import json
import math
import zlib
from collections.abc import Iterable, Mapping
from dataclasses import asdict, replace
from typing import Any, get_args

import numpy as np

from napari_medgpu.compute import to_host
from napari_medgpu.core.known import Action, Frames, Kind, Known, Meaning, Step
from napari_medgpu.core.volume import Volume

KEY = "napari-medgpu"
OPENING = f'{{"{KEY}":'
"""How the text begins."""
LONGEST_TEXT = 1 << 26

_FORMAT = 1
_PLAIN_ENTITIES = ("task", "acq", "dir", "run", "echo", "part", "space")
_PRIVATE_ENTITIES = ("sub", "ses")
_MOST_VOXELS_CHECKED = 1 << 24
_FAULTS = (ValueError, TypeError, KeyError, AttributeError, OverflowError, RecursionError, zlib.error)


def known_text(volume: Volume) -> str:
    """One line of ASCII, or an empty string if the image is as it came from the scanner and nothing is known."""
    known = replace(volume.known, covered=volume.covered)
    facts = known.history, known.meaning, known.members, known.label_names, known.is_in_mask
    if not (any(facts) or known.mask is not None or known.frames == "channels"):
        return ""
    fields = {"format": _FORMAT, "checksum": checksum(volume), **_fields(known, volume.grid_shape)}
    return json.dumps({KEY: fields}, separators=(",", ":"), default=_plain)


def with_known_text(volume: Volume, text: str | bytes | None) -> Volume:
    """Add what a file's text says. Damaged text becomes a note: the image still opens."""
    if not text:
        return volume
    try:
        fields = json.loads(text)[KEY]
        known = _known(fields, volume.grid_shape)
        if fields["checksum"] != checksum(volume):  # another program changed the values, and kept the header
            known = Known(history=tuple(step for step in known.history if step.action != "resampled"))
    except _FAULTS:
        note = f"The record of what was done to {volume.name} is damaged, and is ignored."
        return replace(volume, notes=(*volume.notes, note))
    return replace(volume, known=known).knowing(covered=known.covered)


def packed_mask(mask: np.ndarray) -> str:
    """Booleans as text: bits in C order, deflated, in base 64."""
    return base64.b64encode(zlib.compress(np.packbits(mask).tobytes())).decode()


def unpacked_mask(text: str, shape: tuple[int, ...]) -> np.ndarray:
    count = math.prod(shape)
    bits = zlib.decompressobj().decompress(base64.b64decode(text), count // 8 + 1)
    return np.unpackbits(np.frombuffer(bits, np.uint8))[:count].astype(bool).reshape(shape)


def history_fields(history: Iterable[Step]) -> list[dict[str, Any]]:
    return json.loads(json.dumps([asdict(step) for step in history], default=_plain))


def history_from(listed: Iterable[Mapping[str, Any]]) -> tuple[Step, ...]:
    """Steps of a kind that only a later release knows are left out."""
    steps = tuple(
        Step(step["action"], str(step["by"]), dict(step["details"]))
        for step in listed
        if step["action"] in get_args(Action)
    )
    if not math.isfinite(Known(history=steps).smoothed_mm):
        raise ValueError("The smoothing has no width.")
    return steps


def _fields(known: Known, grid_shape: tuple[int, ...]) -> dict[str, Any]:
    entities = {key: known.identity(key) for key in _PRIVATE_ENTITIES if key in known.entities}
    entities |= {key: known.entities[key] for key in _PLAIN_ENTITIES if key in known.entities}
    fields = {
        "entities": entities,
        "frames": known.frames,
        "meaning": known.meaning and asdict(known.meaning),
        "history": history_fields(known.history),
        "covered": _packed_on(known.covered, grid_shape),
        "mask": _packed_on(known.mask, grid_shape),
        "is_in_mask": known.is_in_mask,
        "members": [_fields(member, grid_shape) for member in known.members],
        "label_names": {str(label): name for label, name in known.label_names.items()},
    }
    return {key: value for key, value in fields.items() if value}


def _packed_on(mask: np.ndarray | None, grid_shape: tuple[int, ...]) -> str | None:
    return packed_mask(mask) if mask is not None and mask.size == math.prod(grid_shape) else None


def _unpacked_on(text: str | None, grid_shape: tuple[int, ...]) -> np.ndarray | None:
    try:
        return None if text is None else unpacked_mask(text, grid_shape)
    except ValueError:  # another program cropped or resampled the image
        return None


def _known(fields: Mapping[str, Any], grid_shape: tuple[int, ...]) -> Known:
    return Known(
        entities={str(key): str(label) for key, label in fields.get("entities", {}).items()},
        frames=fields.get("frames") if fields.get("frames") in get_args(Frames) else None,
        meaning=meaning_from(fields["meaning"]) if "meaning" in fields else None,
        covered=_unpacked_on(fields.get("covered"), grid_shape),
        mask=_unpacked_on(fields.get("mask"), grid_shape),
        is_in_mask=fields.get("is_in_mask") is True,
        history=history_from(fields.get("history", ())),
        members=tuple(_known(member, grid_shape) for member in fields.get("members", ())),
        label_names={int(label): str(name) for label, name in fields.get("label_names", {}).items()},
    )


def meaning_from(fields: Mapping[str, Any]) -> Meaning | None:
    if fields["kind"] not in get_args(Kind):
        return None
    threshold = None if fields["threshold"] is None else float(fields["threshold"])
    return Meaning(
        fields["kind"], str(fields["description"]), str(fields["unit"]), threshold, bool(fields["two_sided"])
    )


def checksum(volume: Volume) -> int:
    """Of the number of frames and a map's values. Of a scan or a large map, one slice stands for all."""
    frame = volume.data[0] if volume.ndim == 4 else volume.data
    if frame.ndim == 3 and (volume.ndim == 4 or frame.size > _MOST_VOXELS_CHECKED):
        frame = frame[len(frame) // 2]
    with np.errstate(all="ignore"):
        values = np.ascontiguousarray(to_host(frame), "<f4")
    return zlib.crc32(values.data, volume.n_frames)


def _plain(value: object) -> object:
    """NumPy's numbers as Python's."""
    return np.asarray(value).tolist()
