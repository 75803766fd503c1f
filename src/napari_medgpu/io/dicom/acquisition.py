"""Adding how a scan was made to its volume: its BIDS fields and its gradients."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from napari_medgpu.core.gradients import HIGHEST_REFERENCE_B, Gradients, in_fsl_frame
from napari_medgpu.core.volume import Volume
from napari_medgpu.io.dicom import bids
from napari_medgpu.io.dicom.stacks import Stack


def with_fields(volume: Volume, stack: Stack, found: Mapping[str, Any]) -> Volume:
    """Add the standard's fields and those that were `found`, less any that could name the patient."""
    image = stack.first.image
    fields = bids.harmless(image.fields | dict(found), image.private)
    if fields.get("CardiacNumberOfImages") != volume.n_frames:  # it tells a heartbeat's frames from a time series
        fields.pop("CardiacNumberOfImages", None)
    if image.description:
        fields["SeriesDescription"] = image.description
    return replace(volume, header=replace(volume.header, acquisition=fields))


def standard_timing(stack: Stack) -> dict[str, Any]:
    """The times in the standard's fields, in BIDS's terms."""
    planes = [frame[0].plane for frame in stack.frames]
    fields: dict[str, Any] = {"EchoTime": planes[0].echo_time, "RepetitionTime": planes[0].repetition_time}
    listed = {
        "TriggerTimes": [plane.trigger_time for plane in planes],
        "NominalPercentageOfCardiacPhase": [plane.cardiac_percent for plane in planes],
        "FrameReferenceTime": [plane.reference_time for plane in planes],
        "InversionTime": [plane.inversion_time for plane in planes],
    }
    return fields | {key: values for key, values in listed.items() if len(set(values)) > 1}


def standard_gradients(stack: Stack) -> np.ndarray | None:
    """For each frame, b and a vector in RAS axes, if the standard's fields give them."""
    planes = [frame[0].plane for frame in stack.frames]
    table = np.array([(plane.b_value, *(plane.gradient or (0, 0, 0))) for plane in planes], float) * (1, -1, -1, 1)
    return table if len(table) > 1 and np.isfinite(table).all() and table[:, 0].any() else None


def with_gradients(volume: Volume, stack: Stack, table: np.ndarray | None) -> list[Volume]:
    """The volume, and after it any trace images that the scanner added to a diffusion scan.

    For each frame, `table` has b and a vector in RAS axes, or NaN if the frame is no measurement.
    """
    if volume.ndim < 4 or (table is None and not stack.first.image.is_diffusion):
        return [volume]
    measured = np.zeros(volume.n_frames, bool) if table is None else table[:, 0] >= 0
    if table is None or not measured.any():
        note = f"{volume.name} is a diffusion scan whose gradients cannot be found. Give its .bval and .bvec files."
        return [replace(volume, notes=(*volume.notes, note))]
    directed = np.linalg.norm(table[:, 1:], axis=1) > 1e-3
    weighted = table[:, 0] > HIGHEST_REFERENCE_B
    if (weighted & directed).any():  # a clinical scan may hold nothing but trace images
        measured &= directed | ~weighted
    gradients = in_fsl_frame(Gradients(table[measured, 0], table[measured, 1:], frame="scanner"), volume.affine)
    if measured.all():
        return [replace(volume, gradients=gradients)]
    rest = volume.data[~measured]
    trace = volume.map_of(rest if len(rest) > 1 else rest[0], f"{volume.name} trace")
    trace = replace(trace, files=volume.files, secondary=True)
    return [replace(volume, data=volume.data[measured], gradients=gradients), trace]
