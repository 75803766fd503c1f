"""Which images show a scan's distortion, by B0FieldSource or IntendedFor."""

from collections.abc import Mapping, Sequence
from pathlib import Path, PurePosixPath
from typing import Any

from napari_medgpu.io.metadata.known_elsewhere import entities_of
from napari_medgpu.io.names import stem
from napari_medgpu.pipeline.study.dataset.scans import FieldSource, fields_of, images_in, suffix_of

_MAGNITUDES = {"phasediff": "magnitude1", "fieldmap": "magnitude"}
_ECHO_PLANAR = ("epi", "sbref", "bold", "dwi")


class FieldMaps:
    """Those of one subject."""

    def __init__(self, subject: Path) -> None:
        images = [path for datatype in ("fmap", "func", "dwi") for path in images_in(subject, datatype)]
        self._fields = {path: fields_of(path) for path in images}

    def for_scan(self, scan: Path) -> tuple[FieldSource | None, tuple[str, ...]]:
        """The best source, or else a note on why the field maps that are there cannot serve."""
        session = entities_of(scan).get("ses")
        others = [path for path in self._fields if path != scan and entities_of(path).get("ses") == session]
        wanted = _listed(self._fields.get(scan, {}), "B0FieldSource")
        named = [path for path in others if wanted & _listed(self._fields[path], "B0FieldIdentifier")]
        named = named or [path for path in others if stem(scan) in _intended_for(self._fields[path])]
        if source := self._source_among(named, scan):
            return source, ()
        if suffix_of(scan) == "dwi":  # two diffusion scans of a visit need no link
            twins = [path for path in others if suffix_of(path) == "dwi" and self._are_opposite(path, scan)]
            if twins:
                return FieldSource("reversed image", (twins[0],)), ()
        if named:
            cause = "its field maps are neither a phase difference, a map in Hz, nor of opposite phase directions"
        elif wanted:
            cause = "no image of its session has its B0FieldSource as B0FieldIdentifier"
        elif any(path.parent.name == "fmap" for path in others):
            cause = "no field map is linked to it, by B0FieldSource or IntendedFor"
        else:
            return None, ()
        return None, (f"The distortion of {stem(scan)} is not corrected: {cause}.",)

    def _source_among(self, images: Sequence[Path], scan: Path) -> FieldSource | None:
        planar = [path for path in images if suffix_of(path) in _ECHO_PLANAR]
        for first in planar:
            for second in planar:
                if suffix_of(first) == suffix_of(second) and self._are_opposite(first, second):
                    return FieldSource("reversed pair", (first, second))
        for path in images:
            if suffix := _MAGNITUDES.get(suffix_of(path)):
                name = f"{stem(path).rpartition('_')[0]}_{suffix}"
                return FieldSource("field map", (path, *(other for other in self._fields if stem(other) == name)))
        opposite = [path for path in planar if self._are_opposite(path, scan)]
        return FieldSource("reversed image", (opposite[0],)) if opposite else None

    def _are_opposite(self, one: Path, other: Path) -> bool:
        directions = {str(self._fields.get(path, {}).get("PhaseEncodingDirection")) for path in (one, other)}
        return any(directions == {axis, f"{axis}-"} for axis in "ijk")


def _listed(fields: Mapping[str, Any], key: str) -> set[str]:
    value = fields.get(key, [])
    return {str(item) for item in (value if isinstance(value, list) else [value])}


def _intended_for(fields: Mapping[str, Any]) -> set[str]:
    """By their names alone, which serves BIDS URIs and the older paths alike."""
    paths = (PurePosixPath(text.replace("\\", "/")) for text in _listed(fields, "IntendedFor"))
    return {stem(Path(path.name)) for path in paths if path.name}
