"""Carrying where an image has data through a filter, after which its zeros no longer show it."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from napari_medgpu.core.volume import Volume
from napari_medgpu.filters.zeros import coverage_by_zeros

_MOST_VOXELS_JUDGED = 1 << 23  # a 1 mm template has fewer


def carried(
    source: Volume, output: Volume, change: Callable[[np.ndarray], np.ndarray], *, infer_coverage: bool
) -> Volume:
    """`output`, covering `change` of what `source` covers, in each frame of a stack too.

    With `infer_coverage`, a map that does not say where it has data is judged by its zeros.
    """

    def changed(covered: np.ndarray | None, values: object) -> np.ndarray | None:
        if covered is None and infer_coverage:
            covered = _judged(values, source.name)
        return None if covered is None else change(covered.reshape(source.grid_shape))

    members = source.known.members if len(source.known.members) == source.n_frames else ()
    steps = output.history[len(source.history) :]
    frames = [
        replace(known, covered=changed(known.covered, source.data[index]), history=known.history + steps)
        for index, known in enumerate(members)
    ]
    return output.knowing(covered=changed(source.covered, source.data), members=tuple(frames))


def known_coverage(volume: Volume) -> np.ndarray | None:
    """Where an image says that it has data: for a stack, in each frame."""
    members = volume.known.members
    if len(members) != volume.n_frames or all(known.covered is None for known in members):
        return volume.covered
    whole = np.ones(volume.grid_shape, bool)
    return np.array([whole if known.covered is None else known.covered.reshape(whole.shape) for known in members])


def _judged(values: object, name: str) -> np.ndarray | None:
    if not isinstance(values, np.ndarray) or values.ndim != 3 or values.dtype.kind != "f":
        return None
    if values.size > _MOST_VOXELS_JUDGED:
        return None
    covered = coverage_by_zeros(values, name)
    return None if covered.all() or not covered.any() else covered
