"""How a scan was made: its gradients, its slice times and its BIDS fields.

Each maker hides these in private fields, which dcm2niix knows. It may order, split or drop frames in its own way, so
its findings are tied to our frames by their voxels.
"""

from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from napari_medgpu.errors import MedGPUError
from napari_medgpu.gradients import HIGHEST_REFERENCE_B, Gradients, fsl_to_scanner, in_fsl_frame
from napari_medgpu.io.dicom import bids, converter
from napari_medgpu.io.dicom.images import open_dataset
from napari_medgpu.io.dicom.stacks import Stack
from napari_medgpu.io.files import load
from napari_medgpu.io.sidecars import sidecar_fields
from napari_medgpu.io.text import read_numbers
from napari_medgpu.volume import Volume

_VOXELS_COMPARED = 2000
_STANDARD_WORDS = {
    "Manufacturer": "Manufacturer",
    "ManufacturersModelName": "ManufacturerModelName",
    "PatientPosition": "PatientPosition",
    "ConvolutionKernel": "ConvolutionKernel",
}
_STANDARD_NUMBERS = ("SliceThickness", "KVP", "GantryDetectorTilt")


@dataclass(frozen=True, eq=False)
class _Findings:
    fields: dict[str, Any] = field(default_factory=dict)
    slice_times: tuple[float, ...] | None = None
    table: np.ndarray | None = None
    """For each frame, b and a vector in RAS axes; NaN for a frame that is no measurement."""


def with_acquisition(volume: Volume, stack: Stack) -> list[Volume]:
    """The volume, and after it any trace images that the scanner added to a diffusion scan."""
    image = stack.first.image
    found = _ask_dcm2niix(volume, stack) if image.modality in ("MR", "PT") else _Findings()
    fields = bids.harmless(_standard_fields(stack) | found.fields | _gating(stack), image.private)
    fields |= {"SeriesDescription": image.description} if image.description else {}
    volume = replace(volume, header=replace(volume.header, acquisition=fields))
    if volume.ndim < 4:
        return [volume]
    if found.slice_times and volume.tr and 0 < max(found.slice_times) < volume.tr:
        volume = replace(volume, slice_times=found.slice_times)
    table = _standard_table(stack) if found.table is None else found.table
    if table is not None:
        return _with_gradients(volume, table)
    if image.is_diffusion:
        note = f"{volume.name} is a diffusion scan whose gradients cannot be found. Give its .bval and .bvec files."
        return [replace(volume, notes=(*volume.notes, note))]
    return [volume]


def _standard_fields(stack: Stack) -> dict[str, Any]:
    image = stack.first.image
    fields: dict[str, Any] = {"Modality": image.modality, "SeriesNumber": image.series_number}
    with suppress(Exception):  # a damaged one is no reason to refuse the scan
        dataset = open_dataset(image.path)
        fields |= {key: str(dataset.get(keyword)) for key, keyword in _STANDARD_WORDS.items() if dataset.get(keyword)}
        fields |= {key: float(dataset.get(key)) for key in _STANDARD_NUMBERS if dataset.get(key)}
    return fields


def _gating(stack: Stack) -> dict[str, Any]:
    """What tells a heartbeat's frames from those of a time series."""
    planes = [frame[0].plane for frame in stack.frames]
    percents, triggers = [plane.cardiac_percent for plane in planes], [plane.trigger_time for plane in planes]
    fields: dict[str, Any] = {"TriggerTimes": triggers} if len(set(triggers)) > 1 else {}
    if len(set(percents)) > 1:
        return fields | {"NominalPercentageOfCardiacPhase": percents}
    with suppress(Exception):
        if fields and open_dataset(stack.first.image.path).get("CardiacNumberOfImages") == len(planes):
            fields["CardiacNumberOfImages"] = len(planes)
    return fields


def _ask_dcm2niix(volume: Volume, stack: Stack) -> _Findings:
    with suppress(OSError), converter.workspace() as folder:
        converter.offer([image.path for image in stack.images], folder)
        for output in converter.convert(folder):
            with suppress(MedGPUError, ValueError):
                return _findings(output, volume)
    return _Findings()


def _findings(output: Path, volume: Volume) -> _Findings:
    """Raises an error unless dcm2niix's file holds frames of `volume`."""
    theirs = load(output)
    frames = _same_frames(theirs, volume)
    times = theirs.slice_times if len(theirs.slice_times or ()) == volume.grid_shape[0] else None
    if times and theirs.affine[:3, 2] @ volume.affine[:3, 2] < 0:
        times = times[::-1]
    table = None
    if output.with_suffix(".bvec").exists() and 2 * len(frames) > volume.n_frames:
        bvals, bvecs = (read_numbers(output.with_suffix(suffix)) for suffix in (".bval", ".bvec"))
        table = np.full((volume.n_frames, 4), np.nan)
        table[frames] = np.column_stack([bvals.ravel(), (fsl_to_scanner(theirs.affine) @ bvecs).T])
    fields = sidecar_fields(output.with_suffix(".json"))
    if (np.sum(theirs.affine[:3, :2] * volume.affine[:3, :2], axis=0) <= 0).any():
        fields.pop("PhaseEncodingDirection", None)
    return _Findings(fields, times, table)


def _same_frames(theirs: Volume, ours: Volume) -> list[int]:
    """Which of our frames each of theirs is."""
    size = int(np.prod(ours.grid_shape))
    places = np.random.default_rng(0).choice(size, min(size, _VOXELS_COMPARED), replace=False)
    index: Any = (..., *np.unravel_index(np.sort(places), ours.grid_shape))
    wanted, own = (
        np.atleast_2d(np.asarray(data)[index]).astype(float) for data in (theirs.data_on_grid_of(ours), ours.data)
    )
    free, frames = list(range(len(own))), []
    for values in wanted:
        same = (frame for frame in free if np.abs(own[frame] - values).max() <= 1e-4 * np.abs(values).max())
        if (frame := next(same, None)) is None:
            raise ValueError("another image")
        free.remove(frame)
        frames.append(frame)
    return frames


def _standard_table(stack: Stack) -> np.ndarray | None:
    planes = [frame[0].plane for frame in stack.frames]
    table = np.array([(plane.b_value, *(plane.gradient or (0, 0, 0))) for plane in planes], float) * (1, -1, -1, 1)
    return table if np.isfinite(table).all() and table[:, 0].any() else None


def _with_gradients(volume: Volume, table: np.ndarray) -> list[Volume]:
    directed = np.linalg.norm(table[:, 1:], axis=1) > 1e-3
    measured = (table[:, 0] >= 0) & (directed | (table[:, 0] <= HIGHEST_REFERENCE_B))
    if not (measured & directed).any():  # a clinical scan that holds nothing but trace images
        return [volume]
    gradients = in_fsl_frame(Gradients(table[measured, 0], table[measured, 1:], frame="scanner"), volume.affine)
    if measured.all():
        return [replace(volume, gradients=gradients)]
    rest = volume.data[~measured]
    trace = volume.map_of(rest if len(rest) > 1 else rest[0], f"{volume.name} trace")
    trace = replace(trace, files=volume.files, secondary=True)
    return [replace(volume, data=volume.data[measured], gradients=gradients), trace]
