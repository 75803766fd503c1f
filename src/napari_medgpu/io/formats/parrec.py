"""Philips's PAR/REC pairs. nibabel interprets the header, and the slices are sorted here."""

import io
import warnings
from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from nibabel.parrec import PSL_TO_RAS, PARRECHeader, parse_PAR_header

from napari_medgpu.core.gradients import HIGHEST_REFERENCE_B, Gradients
from napari_medgpu.core.volume import Header, Volume
from napari_medgpu.errors import MedGPUError
from napari_medgpu.io.formats import voxels
from napari_medgpu.io.formats.faults import AGAIN, parsing
from napari_medgpu.io.formats.headers import repetition_time
from napari_medgpu.io.formats.parts import Contents
from napari_medgpu.io.formats.text_headers import whole_text
from napari_medgpu.io.names import halves, stem

_TYPES = {0: "magnitude", 1: "real", 2: "imaginary", 3: "phase"}
_TIME = ("dynamic scan number", "cardiac phase number")
_WITHIN_TIME = ("label type", "diffusion b value number", "gradient orientation number", "diffusion_b_factor")


def read(path: Path, allocator: voxels.Allocator) -> Contents:
    """One image for each echo and each type of value, and one for a diffusion scan's trace."""
    header_path, data_path = halves(path)
    text = whole_text(header_path)
    with parsing(header_path, "PAR"), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # the checks that count are below
        general, rows = parse_PAR_header(io.StringIO(text))
        if np.ptp(rows["image angulation"], axis=0).max() > 0.1 or np.ptp(rows["slice orientation"]):
            raise MedGPUError(f"{path} holds stacks of slices at several angles. Export each stack on its own.")
        header = PARRECHeader(general, rows, permit_truncated=True)
        shape = header.get_rec_shape()[::-1]
        dtype = header.get_data_dtype()
        affine = header.get_affine()
        images = {ending: _frames(rows, chosen, general, header_path) for ending, chosen in _parts(rows).items()}
        if len(set(rows["dynamic scan number"])) < general["max_dynamics"]:
            notes = [f"{header_path.name} lists fewer than the {general['max_dynamics']} volumes that were planned."]
        else:
            notes = []
    slices, _ = voxels.stored(data_path, shape, dtype, allocator, None)
    if slices.nbytes < data_path.stat().st_size:
        notes.append(f"{data_path.name} holds more than {header_path.name} lists. Is the list cut short?")
    volumes = []
    with parsing(header_path, "PAR"):
        for ending, frames in images.items():
            volume = _volume(slices, rows, frames, general, affine, stem(path) + ending, allocator)
            secondary = ending.endswith("_trace") or rows["image_type_mr"][frames[0, 0]] != 0
            volumes.append(replace(volume, notes=(*volume.notes, *notes), secondary=bool(secondary)))
    return Contents(volumes, [general.get("patient_name")])


def _parts(rows: np.ndarray) -> dict[str, np.ndarray]:
    """The rows of each image, by the ending of its name."""
    trace = np.zeros(len(rows), bool)
    if "diffusion" in (rows.dtype.names or ()) and rows["diffusion"].any():
        trace = (rows["diffusion_b_factor"] > HIGHEST_REFERENCE_B) & ~rows["diffusion"].any(axis=1)
    words = [
        [f"_echo{echo}" for echo in rows["echo number"]],
        [f"_{_TYPES.get(kind, f'type{kind}')}" for kind in rows["image_type_mr"]],
    ]
    words = [column for column in words if len(set(column)) > 1]
    endings = ["".join(parts) for parts in zip(*words, np.where(trace, "_trace", ""), strict=True)]
    sequences = {ending: set(rows["scanning sequence"][np.equal(endings, ending)]) for ending in set(endings)}
    endings = [
        (f"_sequence{sequence}" if len(sequences[ending]) > 1 else "") + ending
        for ending, sequence in zip(endings, rows["scanning sequence"], strict=True)
    ]
    return {ending: np.flatnonzero(np.equal(endings, ending)) for ending in dict.fromkeys(endings)}


def _frames(rows: np.ndarray, chosen: np.ndarray, general: dict[str, Any], path: Path) -> np.ndarray:
    """The row of each (frame, slice). Frames are in the order of time, and otherwise in that of the file."""
    keys = rows[[key for key in _TIME + _WITHIN_TIME if key in (rows.dtype.names or ())]].tolist()
    frames: dict[tuple[Any, ...], dict[int, int]] = {}
    repeats: Counter[tuple[Any, ...]] = Counter()
    for row, number in zip(chosen, rows["slice number"][chosen], strict=True):
        repeats[keys[row], number] += 1
        frames.setdefault((*keys[row], repeats[keys[row], number]), {})[number] = row
    count = general["max_slices"]
    if any(len(frame) != count or min(frame) != 1 or max(frame) != count for frame in frames.values()):
        raise MedGPUError(f"{path} is truncated or damaged: not every volume has its {count} slices. {AGAIN}")
    order = sorted(frames, key=lambda key: key[: len(_TIME)])
    return np.array([[frames[key][number + 1] for number in range(count)] for key in order])


def _volume(
    slices: np.ndarray,
    rows: np.ndarray,
    frames: np.ndarray,
    general: dict[str, Any],
    affine: np.ndarray,
    name: str,
    allocator: voxels.Allocator,
) -> Volume:
    own = rows[frames]
    places = rows["index in REC file"]
    places = places[frames] if np.array_equal(np.sort(places), np.arange(len(rows))) else frames
    slope = own["rescale slope"]
    intercept = own["rescale intercept"]
    tr, notes = repetition_time(_frame_step(own[:, 0], general), "sec", name)
    gain = slope * own["scale slope"]
    if gain.min() > 0 and np.ptp(gain) > 1e-3 * gain.min():
        slope = slope / gain
        intercept = intercept / gain
        notes.append(f"The console's scale varies within {name}, so it has Philips's floating-point values instead.")
    plain = (slope == 1).all() and not intercept.any()

    def values_in(part: voxels.Part) -> np.ndarray:
        values = slices[places[part[:2]]]
        if not plain:
            values = values * slope[part[:2]][..., None, None] + intercept[part[:2]][..., None, None]
        return values[(..., *(*part[2:], slice(None), slice(None))[:2])]

    dtype = slices.dtype.newbyteorder("=") if plain else np.dtype(np.float32)
    data = voxels.converted((*frames.shape, *slices.shape[1:]), dtype, values_in, allocator)
    gradients = None
    if general["diffusion"] and len(frames) > 1:
        if "diffusion" in (rows.dtype.names or ()) and own["diffusion"].any():  # in the patient's ap, fh and rl
            directions = own["diffusion"][:, 0] @ PSL_TO_RAS[:3, :3].T
            gradients = Gradients(own["diffusion_b_factor"][:, 0], directions, frame="scanner")
        elif own["diffusion_b_factor"].any():
            notes.append(f"The header of {name} gives b-values but no gradient directions.")
    data = data if len(frames) > 1 else data[0]
    header = Header(sform_code=1).with_slice_axis(2)
    return Volume(data, affine, tr=tr, gradients=gradients, name=name, header=header, notes=notes)


def _frame_step(frames: np.ndarray, general: dict[str, Any]) -> float:
    """Seconds, or 0 if the frames are no series in time. A volume may take many excitations, and so many TRs."""
    dynamics, phases = (len(set(frames[key])) for key in _TIME)
    if len(frames) == 1 or len(frames) not in (dynamics, phases):
        return 0.0
    if len(frames) == phases:
        return float(np.median(np.diff(frames["trigger_time"]))) / 1000
    stated = general["repetition_time"][0] / 1000
    timed = float(np.median(np.diff(frames["dyn_scan_begin_time"])))
    return timed if timed > 1.05 * stated + 0.01 else float(stated)
