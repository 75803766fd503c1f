"""Where each map of a group has data (docs/methods/group.md)."""

from collections.abc import Sequence

import numpy as np

from napari_medgpu.compute import in_threads, to_host
from napari_medgpu.core.known import Known
from napari_medgpu.core.volume import Volume
from napari_medgpu.filters.zeros import coverage_by_zeros
from napari_medgpu.stats.group.voxels import Voxels


def gaps_in(
    stack: Volume, members: Sequence[Known], names: Sequence[str], voxels: Voxels
) -> tuple[np.ndarray, np.ndarray]:
    """The `voxels` at which some map may lack data, by their numbers, and (maps, those voxels): which do.

    A map that does not say where it has data is judged by its zeros.
    """
    mask, values = voxels.mask, voxels.values
    whole = voxels.is_finite & ~voxels.has_zero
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
