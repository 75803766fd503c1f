"""Subjects with several maps, such as runs or sessions, which must not count as several people.

See docs/methods/group.md.
"""

from collections.abc import Hashable, Sequence
from dataclasses import replace

import numpy as np

from napari_medgpu.errors import MedGPUError
from napari_medgpu.stats.analysis import Analysis, Design
from napari_medgpu.stats.exchangeability import indicators, shares_in, with_block_means
from napari_medgpu.stats.glm import model_for

# Shares of the tested regressors' sum of squares that lie between subjects.
_MOSTLY_WITHIN = 0.25
_MOSTLY_BETWEEN = 0.75


def numbered(labels: Sequence[Hashable]) -> np.ndarray:
    """Labels as integers from 0, in the order in which they first appear."""
    numbers: dict[Hashable, int] = {}
    return np.array([numbers.setdefault(label, len(numbers)) for label in labels])


def by_subject(design: Design, analysis: Analysis, *, are_sure: bool) -> tuple[Design, Analysis]:
    """The design and analysis in which each subject counts once.

    Unless the subjects `are_sure`, maps of one label may be two people's, and are not compared as pairs.
    """
    subjects = design.subjects
    blocks = design.blocks
    if subjects is None or subjects.max() + 1 in (1, len(subjects)):
        return design, analysis
    if blocks is not None and _lies_within(blocks, subjects):  # the user has said how to shuffle a subject's maps
        return design, analysis
    labels = [subjects, *(given for given in (blocks, design.variance_groups) if given is not None)]
    design = _averaged(design, numbered([tuple(row) for row in np.column_stack([*labels, design.matrix])]))
    assert design.subjects is not None
    if design.subjects.max() + 1 < len(design.subjects):
        if design.blocks is not None:
            if analysis.whole_blocks and _lies_within(design.subjects, design.blocks):
                return design, analysis
            design, analysis = _blocks_as_nuisance(design, analysis)
        design, analysis = _for_contrast(design, analysis, are_sure)
    return design, analysis


def _blocks_as_nuisance(design: Design, analysis: Analysis) -> tuple[Design, Analysis]:
    """Blocks such as sites go into the model, since the subjects take their place in the shuffles."""
    assert design.blocks is not None
    wider, tested = with_block_means(design, analysis, design.blocks)
    if analysis.whole_blocks or not _can_test(wider, tested):
        raise MedGPUError(
            "Some subjects have several maps, and the blocks are not the subjects. Nested blocks are not supported: "
            "leave the blocks out, or put them in the formula."
        )
    return replace(wider, blocks=None), tested


def _for_contrast(design: Design, analysis: Analysis, are_sure: bool) -> tuple[Design, Analysis]:
    """For subjects whose maps have different rows in the design."""
    subjects = design.subjects
    assert subjects is not None
    shares = shares_in(indicators(subjects), model_for(design, analysis.contrast).tested)[0]
    if shares.min() > _MOSTLY_BETWEEN:
        averaged = _averaged(design, subjects)
        if _can_test(averaged, analysis):
            return averaged, analysis
    elif shares.max() < _MOSTLY_WITHIN and are_sure:
        paired = with_block_means(design, analysis, subjects)
        if _can_test(*paired):
            design, analysis = paired
    shuffle = "flip" if analysis.shuffle == "auto" else analysis.shuffle
    return replace(design, blocks=subjects), replace(analysis, whole_blocks=True, shuffle=shuffle)


def _can_test(design: Design, analysis: Analysis) -> bool:
    try:
        model_for(design, analysis.contrast)
    except MedGPUError:
        return False
    return True


def _averaged(design: Design, sets: np.ndarray) -> Design:
    """The design with one row for each set of its rows."""
    means = np.equal.outer(np.arange(sets.max() + 1), sets) / np.bincount(sets)[:, None]
    first = np.unique(sets, return_index=True)[1]

    def of_first(labels: np.ndarray | None) -> np.ndarray | None:
        return None if labels is None else numbered(labels[first].tolist())

    rows = design.matrix[first]
    return replace(
        design,
        matrix=rows + means @ (design.matrix - rows[sets]),  # so that equal rows stay exactly as they are
        blocks=of_first(design.blocks),
        subjects=of_first(design.subjects),
        variance_groups=of_first(design.variance_groups),
        averaging=means if design.averaging is None else means @ design.averaging,
    )


def _lies_within(inner: np.ndarray, outer: np.ndarray) -> bool:
    """Whether each set of `inner` lies in one set of `outer`."""
    return len(set(zip(inner.tolist(), outer.tolist(), strict=True))) == len(set(inner.tolist()))
