"""Saving an image among files of its name, so that it takes on nothing of another image and harms none."""

import json
import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from napari_medgpu.core.gradients import in_fsl_frame
from napari_medgpu.core.volume import Volume
from napari_medgpu.errors import MedGPUError
from napari_medgpu.io.atomic import Stage
from napari_medgpu.io.dicom.bids import harmless
from napari_medgpu.io.metadata import encoding
from napari_medgpu.io.metadata.known_text import KEY, known_text
from napari_medgpu.io.metadata.sidecars import (
    WITHOUT_TEXT,
    inherited,
    known_fields,
    seconds,
    sidecar_fields,
    timing_fields,
)
from napari_medgpu.io.names import FORMATS, beside, files_of, format_of, image_suffix
from napari_medgpu.io.tables.text import read_numbers

_SLICES = ("SliceTiming", "SliceEncodingDirection", "StartTime", "SliceTimingCorrected", "TimeOffset")
_FRAMES = ("RepetitionTime", "VolumeTiming")
_OF_ONE_IMAGE = (
    *("FWHM", "SmoothingFWHM", "SoftwareFilters", "NuisanceParameters", "SkullStripped"),
    *("Modality", "ArterialSpinLabelingType", "FrameTimesStart", "FrameDuration"),
    *("CardiacNumberOfImages", "CardiacRRIntervalSpecified", "NominalPercentageOfCardiacPhase"),
    *("PhaseEncodingDirection", "PhaseEncodingAxis", "TotalReadoutTime", "EffectiveEchoSpacing"),
)
"""The other fields by which an analysis chooses what to do."""
_OF_EACH_FRAME = ("EchoTime", "InversionTime", "FlipAngle")  # they count too where they are lists
_GRADIENT_ENDINGS = (".bval", ".bvals", ".bvec", ".bvecs", ".eddy_rotated_bvecs")
_WITH_OWN_GRADIENTS = ("mif", "nrrd", "parrec")
_MOVE = "Move it, or choose another name."


class Neighbours(NamedTuple):
    """The images that the files beside `path` may describe."""

    path: Path
    is_replaced: bool
    others: list[Path]
    """Those whose names differ from it only in their suffix."""
    is_source: bool
    """Whether the image that is saved descends from one of them."""
    load: Callable[[Path], Sequence[Volume]]

    @classmethod
    def of(cls, volume: Volume, path: Path, load: Callable[[Path], Sequence[Volume]]) -> "Neighbours":
        own = files_of(path)
        named = (beside(path, suffix) for kind in FORMATS for suffix in kind.headers)
        others = [file for file in named if file.is_file() and not any(map(file.samefile, own))]
        sources = files_of(volume.origin) if volume.origin else []
        is_source = any(source.samefile(file) for source in sources for file in (*own, *others))
        return cls(path, bool(own), others, is_source, load)

    def check_others(self, shared: Path, is_unharmed: Callable[[Volume, Path], bool]) -> None:
        for other in self.others:
            try:
                volumes = self.load(other)
            except MedGPUError:  # it has nothing to lose
                continue
            if not all(is_unharmed(volume, other) for volume in volumes):
                raise MedGPUError(
                    f"Cannot write {self.path}: it would share {shared.name} with {other.name}, which is another "
                    "image. Choose another name."
                )


def holds(path: Path, volume: Volume, load: Callable[[Path], Sequence[Volume]]) -> bool:
    """Whether the image at `path` has the values of `volume`."""
    with suppress(MedGPUError):
        there = load(path)[0]
        return there.shape == volume.shape and np.array_equal(there.data, volume.data, equal_nan=True)
    return False


def write_sidecar(volume: Volume, neighbours: Neighbours, stage: Stage, description: dict[str, Any]) -> None:
    """Write what a header cannot hold, and the `description` of a scan that is converted.

    A sidecar that is there keeps the fields that change no result.
    """
    path = neighbours.path
    sidecar = beside(path, ".json")
    has_timing = volume.slice_times is not None or volume.start_time is not None
    is_mif = image_suffix(path).startswith(".mif")
    pulses = _encoding_fields(volume, path)
    is_needed = bool(description or known_fields(volume, path) or pulses) or (has_timing and not is_mif)
    overrules = bool(inherited(path, "bold.json"))
    if not (is_needed or overrules or sidecar.exists()):
        return
    try:
        old = sidecar_fields(sidecar)
    except MedGPUError:
        if not is_needed:
            return  # some other file; it will not be read as timing either
        raise MedGPUError(f"{sidecar} is in the way and is no sidecar. {_MOVE}") from None
    if description and old and neighbours.is_replaced and holds(path, volume, neighbours.load):
        neighbours = neighbours._replace(is_replaced=False)  # what the user has added is still true
    stale = _stale_fields(old, volume, neighbours)
    if description and neighbours.is_replaced:
        stale |= {*harmless(old), "SeriesDescription"} - {"TaskName"}  # how the earlier scan was made
    new = {key: value for key, value in old.items() if key not in stale} | timing_fields(volume)
    new |= known_fields(volume, path) | pulses
    if volume.slice_times and "SliceEncodingDirection" in old:
        new.setdefault("SliceEncodingDirection", "k")
    if neighbours.others and not (has_timing or overrules or old.keys() & _FRAMES):
        new.pop("RepetitionTime", None)  # each header has its own
    new |= description
    if new == old:
        return
    changed = {key for key in {*old, *new} if old.get(key) != new.get(key)}

    def is_unharmed(other: Volume, file: Path) -> bool:
        if KEY in changed and image_suffix(file) in WITHOUT_TEXT and known_text(other) != known_text(volume):
            return False
        is_same_scan = bool(description) and not changed & old.keys() and holds(file, volume, neighbours.load)
        if changed & {*_OF_ONE_IMAGE, *_OF_EACH_FRAME} and not is_same_scan:
            return False
        if changed & encoding.NAMES and other.gradients and encoding.encoding_fields(other.gradients) != pulses:
            return False
        if other.ndim < 4 and not changed & old.keys():
            return True
        return changed == {KEY} or _has_same_timing(other, volume)

    neighbours.check_others(sidecar, is_unharmed)
    stage(sidecar).write_text(json.dumps(new, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")


def _encoding_fields(volume: Volume, path: Path) -> dict[str, Any]:
    """A scan of linear encoding says so where it would otherwise inherit other shapes."""
    fields = encoding.encoding_fields(volume.gradients)
    if volume.gradients and inherited(path, "dwi.json") and "b_delta" in encoding.encoding_beside(path):
        fields.setdefault(encoding.FIELDS["b_delta"][0], 1.0)
    return fields


def _stale_fields(old: dict[str, Any], volume: Volume, neighbours: Neighbours) -> set[str]:
    stale = {KEY} if image_suffix(neighbours.path) in WITHOUT_TEXT else set()
    has_timing = volume.slice_times is not None or volume.start_time is not None
    if not (has_timing or neighbours.is_source):
        _check_slice_times(old, volume, beside(neighbours.path, ".json"))
    if volume.tr:
        stale.add("VolumeTiming")
    if volume.gradients and (neighbours.is_replaced or neighbours.others):
        stale |= encoding.NAMES
    if not (neighbours.is_replaced or neighbours.others):  # the sidecar was written for the image that is to come
        return stale | set(_SLICES if has_timing else ())
    if not neighbours.is_source:
        stale |= {*_OF_ONE_IMAGE, *(key for key in _OF_EACH_FRAME if isinstance(old.get(key), list))}
    if neighbours.others and volume.ndim < 4 and not has_timing:  # such as a mask beside its run
        return stale
    if not neighbours.is_source:
        stale |= set(_FRAMES)
    elif volume.ndim == 4:
        stale.add("RepetitionTime")
    return stale | set(_SLICES)


def _check_slice_times(fields: dict[str, Any], volume: Volume, sidecar: Path) -> None:
    """Refuse slice times that are plainly another protocol's, since the name is then most likely a mistake."""
    if isinstance(times := fields.get("SliceTiming"), list):
        latest = max((seconds(time) or 0 for time in times), default=0)
        if len(times) not in volume.grid_shape or latest >= (volume.tr or math.inf):
            raise MedGPUError(f"The slice times in {sidecar} do not fit {volume.name}. {_MOVE}")


def _has_same_timing(one: Volume, other: Volume) -> bool:
    first, second = (
        np.array([each.tr, each.start_time, each.header.time_offset, *(each.slice_times or ())], float)
        for each in (one, other)
    )
    return first.shape == second.shape and np.allclose(first, second, atol=1e-5, equal_nan=True)


def check_gradient_files(volume: Volume, neighbours: Neighbours) -> None:
    """Refuse to leave a replaced scan's gradient files behind, or to write over those of another scan.

    They may be the only copy, so they are not ours to delete.
    """
    path = neighbours.path
    files = [file for ending in _GRADIENT_ENDINGS if (file := beside(path, ending)).exists()]
    if not files:
        return
    readers = [other for other in neighbours.others if _module_of(other) not in _WITH_OWN_GRADIENTS]
    if volume.gradients is None:
        if (neighbours.is_replaced and not readers) or any(_has_entries(file, volume.n_frames) for file in files):
            raise MedGPUError(
                f"{files[0]} and the files that go with it would be taken for the gradients of {volume.name}, "
                "which has none. Move them, or choose another name."
            )
    elif _module_of(path) != "mif":
        mine = in_fsl_frame(volume.gradients, volume.affine)

        def is_unharmed(other: Volume, _: Path) -> bool:
            if (theirs := other.gradients) is None:
                return True
            return (
                len(theirs) == len(mine)
                and np.allclose(theirs.bvals, mine.bvals, rtol=1e-4)
                and np.allclose(theirs.bvecs, mine.bvecs, atol=1e-4)
            )

        neighbours._replace(others=readers).check_others(files[0], is_unharmed)


def _has_entries(file: Path, count: int) -> bool:
    with suppress(MedGPUError):
        return read_numbers(file).size == count * (1 if "bval" in file.suffix.lower() else 3)
    return False


def _module_of(path: Path) -> str:
    return kind.module if (kind := format_of(path)) else ""


def check_spm_matrix(volume: Volume, neighbours: Neighbours) -> None:
    """Refuse to leave a replaced image's .mat file behind, which SPM believes more than a header."""
    matrix = beside(neighbours.path, ".mat")
    if not (neighbours.is_replaced and _module_of(neighbours.path) == "nifti" and matrix.is_file()):
        return
    from scipy.io import whosmat

    names = set()
    with suppress(Exception):  # no MATLAB file, such as FSL's matrix or design
        names = {name for name, _, _ in whosmat(matrix)}
    if names and names <= {"mat", "M"} and not neighbours.is_source:
        raise MedGPUError(f"SPM would take {matrix} for the place of {volume.name}. {_MOVE}")
