"""What a result records of its input, as JSON: the mask, the gradients and the history."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from napari_medgpu.core.gradients import ENCODING, Gradients, encoding_of
from napari_medgpu.core.result import Result
from napari_medgpu.core.volume import Volume
from napari_medgpu.io.metadata.known_text import history_fields, history_from, packed_mask, unpacked_mask


def input_fields(result: Result) -> dict[str, Any]:
    fields: dict[str, Any] = {"history": history_fields(result.history)}
    if (mask := result.mask) is not None:
        fields["mask"] = {
            "voxels": int(np.count_nonzero(mask.data)),
            "shape": list(mask.shape),
            "affine": mask.affine.tolist() if mask.placed else None,
            "bits": packed_mask(mask.data),
        }
    if (gradients := result.gradients) is not None:
        fields["gradients"] = {
            "bvals": gradients.bvals.tolist(),
            "bvecs": (gradients.bvecs * gradients.lengths[:, None]).tolist(),
            "frame": gradients.frame,
            **{name: values.tolist() for name, values in encoding_of(gradients).items()},
        }
    return fields


def input_from(fields: Mapping[str, Any]) -> dict[str, Any]:
    """The reverse of `input_fields`, as arguments of `Result`."""
    found: dict[str, Any] = {"history": history_from(fields.get("history", ()))}
    if mask := fields.get("mask"):
        inside = unpacked_mask(mask["bits"], tuple(mask["shape"]))
        found["mask"] = Volume(inside.astype(np.uint8), mask["affine"], name="mask")
    if gradients := fields.get("gradients"):
        encoding = {name: gradients.get(name) for name in ENCODING}
        found["gradients"] = Gradients(gradients["bvals"], gradients["bvecs"], frame=gradients["frame"], **encoding)
    return found
