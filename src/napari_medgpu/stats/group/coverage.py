"""Where each map of a group has data (docs/methods/group.md)."""

from collections.abc import Sequence

import numpy as np

from napari_medgpu.compute import Array, array_module, in_threads, spans, to_host
from napari_medgpu.core.known import Known
from napari_medgpu.core.volume import Volume
from napari_medgpu.filters.zeros import coverage_by_zeros

_VOXELS_PER_TASK = 1 << 14


def gaps_in(
    stack: Volume, members: Sequence[Known], names: Sequence[str], mask: np.ndarray | None, values: Array
) -> tuple[np.ndarray, np.ndarray]:
    """The voxels at which some map may lack data, as columns of `values`, and (maps, those voxels): which do.

    `values` are (maps, the voxels of `mask`). A map that does not say where it has data is judged by its zeros.
    """
    xp = array_module(values)

    def is_whole(part: slice) -> np.ndarray:
        return to_host((values[:, part] != 0).all(axis=0) & xp.isfinite(values[:, part]).all(axis=0))

    whole = np.concatenate(in_threads(is_whole, spans(values.shape[1], _VOXELS_PER_TASK)))
    stated = {id(known.covered): known.covered for known in members if known.covered is not None}
    if not stated and whole.all():
        return np.empty(0, np.intp), np.empty((len(values), 0), bool)
    places = np.arange(len(whole)) if mask is None else np.flatnonzero(mask)
    for covered in stated.values():
        whole &= covered.ravel()[places]
    columns = np.flatnonzero(~whole)
    doubtful = to_host(values.take(columns, axis=1))
    is_zero = doubtful == 0
    lacking = ~np.isfinite(doubtful)
    zeros_differ = (is_zero & ~(is_zero | lacking).all(axis=0)).any(axis=1)

    def judge(index: int) -> None:
        covered = members[index].covered
        if covered is None and zeros_differ[index]:
            covered = coverage_by_zeros(to_host(stack.data[index]), names[index] or stack.name)
        lacking[index] |= is_zero[index] if covered is None else ~covered.ravel()[places[columns]]

    if len(columns):
        in_threads(judge, range(stack.n_frames))
    return columns, lacking
