"""Where each map of a group has data (docs/group.md)."""

import re
from collections.abc import Sequence

import numpy as np

from napari_medgpu.compute import Array, array_module, in_threads, spans, to_host
from napari_medgpu.known import Known
from napari_medgpu.volume import Volume

_NEVER_ZERO = re.compile(r"(?<![a-z])(fa|md|rd|adc|l1|mk)(?![a-z])", re.IGNORECASE)
_VOXELS_PER_TASK = 1 << 15
_FEW_ZEROS = 0.02  # of the other voxels. A map with more zeros scattered through it has 0 as a bound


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
    places = np.arange(len(whole)) if mask is None else np.flatnonzero(mask)
    for covered in {id(known.covered): known.covered for known in members if known.covered is not None}.values():
        whole &= covered.ravel()[places]
    columns = np.flatnonzero(~whole)
    doubtful = to_host(values.take(columns, axis=1))
    is_zero = doubtful == 0
    lacking = ~np.isfinite(doubtful)
    zeros_differ = (is_zero & ~(is_zero | lacking).all(axis=0)).any(axis=1)

    def judge(index: int) -> None:
        covered = members[index].covered
        if covered is None and zeros_differ[index]:
            covered = judged_by_zeros(to_host(stack.data[index]), names[index] or stack.name)
        lacking[index] |= is_zero[index] if covered is None else ~covered.ravel()[places[columns]]

    if len(columns):
        in_threads(judge, range(stack.n_frames))
    return columns, lacking


def judged_by_zeros(values: np.ndarray, name: str = "") -> np.ndarray:
    """Where a 3D map has data, given that tools write 0 outside their mask and that 0 may be a value too."""
    from scipy import ndimage

    present = (values != 0) & ~np.isnan(values)
    if present.all() or not present.any():
        return present
    others = values[present]
    is_whole = np.array_equal(others, np.rint(others))
    if is_whole and others.min() == others.max():  # lesions, or other marks of presence
        return np.ones_like(present)
    if _NEVER_ZERO.search(name) or (others.min() < 0 and not is_whole):
        return present
    # Everything beyond the image counts as outside, except along an axis that is too short to have an inside.
    margins = [(1, 1) if length > 2 else (0, 0) for length in values.shape]
    zeros = np.pad(~present, margins, constant_values=True)
    width = [2 * before + 1 for before, _ in margins]
    solid = ndimage.maximum_filter(ndimage.minimum_filter(zeros, width, mode="nearest"), width, mode="nearest")
    inner = tuple(slice(before, before + length) for (before, _), length in zip(margins, values.shape, strict=True))
    if (zeros & ~solid)[inner].sum() > _FEW_ZEROS * len(others):
        zeros = solid | np.pad(np.zeros_like(present), margins, constant_values=True)
    regions = ndimage.label(zeros)[0]
    return np.asarray(~zeros[inner] | (regions[inner] != regions.flat[0]))
