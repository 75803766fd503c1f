"""Whether the maps of a group lie in one space, so that a voxel is the same place in every brain.

See docs/methods/group.md.
"""

import math
from collections.abc import Sequence

import numpy as np

from napari_medgpu.compute import to_host
from napari_medgpu.core.grid import is_own_space
from napari_medgpu.core.known import Known
from napari_medgpu.core.volume import Volume
from napari_medgpu.errors import MedGPUError
from napari_medgpu.filters.zeros import axes_enclosing
from napari_medgpu.io.metadata.spaces import is_scanner_coded, lies_in_mni_space, names_a_template

_REMEDY = "Register each subject to one template first."
_OVERRULE = "If they are registered, say so with registered=True or --registered."
# The share of a brain that sticks out of another while that one sticks out of it. A shift of 6 mm gives about 8%,
# and real heads as they lay in a scanner 30%.
_MOST_MISMATCH = 0.08
_MOST_MISMATCH_IN_SCANNER = 0.06
_NO_HEADS = 0.8  # regions that overlap less are lesions or the like
_MOST_MAPS, _MOST_VOXELS = 32, 40_000  # that are compared


def check_one_grid(volumes: Sequence[Volume]) -> None:
    for volume in volumes[1:]:
        try:
            volume.data_on_grid_of(volumes[0])
        except MedGPUError as error:
            cause = str(error).rpartition(". ")[0]
            if all(map(names_a_template, (volume, volumes[0]))):
                raise
            raise MedGPUError(
                f"{cause}, so the maps seem to lie in their subjects' own spaces. {_REMEDY} "
                "Resampling is enough only for maps that are already in one space."
            ) from None


def check_one_space(stack: Volume, members: Sequence[Known], *, have_outlines: bool) -> None:
    """Refuse maps on one grid whose names, histories or outlines show that they were never registered."""
    people = {member.identity("sub") for member in members}
    if len(people) == 1 and None not in people:
        return
    spaces = sorted({member.space for member in members if member.space})
    if lies_in_mni_space(stack):  # a name may keep the space from before its registration
        spaces = [space for space in spaces if not is_own_space(space)]
    if own := [space for space in spaces if is_own_space(space)]:
        raise MedGPUError(f"The maps lie in their subjects' own spaces (space-{own[0]}). {_REMEDY} {_OVERRULE}")
    if len({space.casefold() for space in spaces}) > 1:
        raise MedGPUError(f"The maps lie in different spaces ({', '.join(spaces)}). {_REMEDY} {_OVERRULE}")
    if spaces:
        return
    if len({_scanner_grid(member) for member in members} - {None}) > 1:
        raise MedGPUError(
            f"The maps were resampled from their subjects' own spaces, which aligns nothing. {_REMEDY} {_OVERRULE}"
        )
    was_resampled = any(member.steps("resampled") for member in members)
    if not have_outlines or (names_a_template(stack) and not was_resampled):
        return
    mismatch = outline_mismatch(_outlines(stack, members))
    if (_MOST_MISMATCH_IN_SCANNER if is_scanner_coded(stack) else _MOST_MISMATCH) < mismatch < _NO_HEADS:
        raise MedGPUError(
            f"The maps' outlines do not line up ({mismatch:.0%} of one lies outside another), so they seem to lie in "
            f"their subjects' own spaces. {_REMEDY} {_OVERRULE} If their zeros are data, as around a lesion, use "
            'uncovered="keep" or --uncovered keep.'
        )


def _scanner_grid(known: Known) -> object:
    first = next(iter(known.steps("resampled")), None)
    return None if first is None else first.details.get("scanner_grid")


def _outlines(stack: Volume, members: Sequence[Known]) -> np.ndarray:
    """Where some of the maps have data, on a coarse grid. Maps of a few marks, such as lesions, show no outline."""
    coarse = (slice(None, None, math.ceil((math.prod(stack.grid_shape) / _MOST_VOXELS) ** (1 / 3))),) * 3
    some = slice(None, None, math.ceil(stack.n_frames / _MOST_MAPS))
    values = to_host(stack.data[(some, *coarse)])
    outlines = np.isfinite(values) & (values != 0)
    for outline, own, known in zip(outlines, values, members[some], strict=True):
        if known.covered is not None:
            outline[...] = known.covered.reshape(stack.grid_shape)[coarse]
        elif not outline.all() and (own[outline] == own[outline][:1]).all():
            outline[...] = True
    return np.asarray(outlines)


def outline_mismatch(outlines: np.ndarray) -> float:
    """How far two of the (maps, k, j, i) outlines each stick out of the other: the upper quartile over all pairs.

    A map that only lacks some of another's voxels gives 0, and gaps within an outline do not count.
    """
    if (outlines == outlines[0]).all():
        return 0.0
    filled = (axes_enclosing(outlines) >= 2).reshape(len(outlines), -1).astype(np.float32)
    sizes = filled.sum(axis=1)
    smaller = np.minimum.outer(sizes, sizes)
    shares = (smaller - filled @ filled.T) / np.maximum(smaller, 1)
    return float(np.quantile(shares[np.triu_indices(len(shares), 1)], 0.75))
