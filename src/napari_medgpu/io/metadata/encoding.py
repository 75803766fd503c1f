"""A diffusion scan's pulse timings and b-tensor shapes, as fields of its sidecar."""

from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from napari_medgpu.core.gradients import Gradients, encoding_of
from napari_medgpu.errors import MedGPUError
from napari_medgpu.io.metadata.sidecars import inherited, sidecar_fields
from napari_medgpu.io.names import beside

FIELDS = {
    "big_delta": ("DiffusionGradientSeparation", "LargeDelta", "BigDelta"),
    "small_delta": ("DiffusionGradientDuration", "SmallDelta"),
    "b_delta": ("BDelta",),
}
"""The names that are read, of which the first is written. Each holds one number, or one for each volume."""
TIMING_IGNORED = "The pulse timing is ignored. "
NAMES = frozenset(name for names in FIELDS.values() for name in names)


def encoding_beside(path: Path) -> dict[str, Any]:
    """What the sidecars of the image `path` state, as arguments of `Gradients`. The nearest counts."""
    stated: dict[str, Any] = {}
    for sidecar in (*inherited(path, "dwi.json"), beside(path, ".json")):
        with suppress(MedGPUError):  # the reader of the timing notes a faulty file
            stated |= encoding_in(sidecar_fields(sidecar))
    return stated


def encoding_in(fields: Mapping[str, Any]) -> dict[str, Any]:
    return {key: fields[name] for key, names in FIELDS.items() for name in reversed(names) if name in fields}


def encoding_fields(gradients: Gradients | None) -> dict[str, Any]:
    """The reverse of `encoding_in`."""
    known = {} if gradients is None else encoding_of(gradients)
    return {FIELDS[key][0]: each[0].item() if (each == each[0]).all() else each.tolist() for key, each in known.items()}
