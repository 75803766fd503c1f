"""The gradient table that an analysis uses: the user's or the scan's own, with its timings and shapes."""

import os
from contextlib import suppress
from typing import Any

from napari_medgpu.core.gradients import Gradients, encoding_of, with_encoding
from napari_medgpu.core.volume import Volume
from napari_medgpu.errors import MedGPUError
from napari_medgpu.io.metadata.encoding import encoding_beside
from napari_medgpu.io.metadata.gradient_files import (
    GradientsLike,
    as_gradients,
    check_length,
    gradient_fault,
    gradient_files_of,
)
from napari_medgpu.io.tables.text import as_path, read_numbers


def table_of(scan: Volume, chosen: GradientsLike | None, **encoding: Any) -> Gradients:
    """In the frame in which it was given. `encoding` has timings or shapes, or their files, that overrule all others.

    Those that a chosen table lacks are the scan's, since FSL's files cannot hold them.
    """
    given = {name: _numbers(values) for name, values in encoding.items() if values is not None}
    if chosen is None and scan.gradients is None:
        if not ("b_delta" in given and scan.origin and gradient_fault(scan)):
            raise MedGPUError(
                gradient_fault(scan)
                or f"{scan.name} has no gradients. Put its .bval and .bvec files beside it, with the same name, or "
                "bvals and bvecs in its folder, or give them as the gradients."
            )
        chosen = gradient_files_of(scan.origin)  # their vectors of 0 may be those of spherical encoding
    if chosen is None:
        table = as_gradients(scan.gradients, **given)
    else:
        own = _own_encoding(scan)
        has_shapes = getattr(chosen, "btens", None) is not None or (
            isinstance(chosen, Gradients) and "b_delta" in encoding_of(chosen)
        )
        if not has_shapes:
            given.setdefault("b_delta", own.get("b_delta"))
        table = as_gradients(chosen, **given)
        check_length(table, scan)
        lacking = [name for name in ("big_delta", "small_delta") if getattr(table, name) is None]
        with suppress(MedGPUError):  # a model that needs them says that they are missing
            table = with_encoding(table, **{name: own.get(name) for name in lacking})
    check_length(table, scan)
    return table


def _own_encoding(scan: Volume) -> dict[str, Any]:
    if scan.gradients is not None:
        return encoding_of(scan.gradients)
    return encoding_beside(scan.origin) if scan.origin else {}


def _numbers(values: Any) -> Any:
    return read_numbers(as_path(values), columns=1) if isinstance(values, str | os.PathLike) else values
