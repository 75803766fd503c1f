"""Which maps may differ in variance, for a contrast of a design."""

from dataclasses import replace
from itertools import compress

import numpy as np

from napari_medgpu.errors import MedGPUError
from napari_medgpu.stats.analysis import Analysis, Contrast, Design
from napari_medgpu.stats.exchangeability import with_block_means
from napari_medgpu.stats.glm import model_for
from napari_medgpu.stats.permutation.shuffles import shuffles_for
from napari_medgpu.stats.welch import residual_shares

_MOST_CODES = 3  # a factor's column holds 0 and 1, or -1, 0 and 1, however it was centred
_MOST_TRIED = 4  # columns, for a contrast that involves no factor
_LEAST_DF = 0.5  # of a group, whose variance cannot be estimated from fewer
_LEAST_IN_SITE = 6  # maps in a block, on average; smaller blocks are subjects or families


def with_variance_groups(design: Design, analysis: Analysis, *, find: bool) -> tuple[Design, Analysis]:
    """Set the test up for the design's own variance groups or, with `find`, for those that its factors show."""
    if design.variance_groups is not None:
        _check_given(design, analysis)
        return design, analysis
    if not find or analysis.shuffle == "permute":
        return design, analysis
    analysis = replace(analysis, equal_variances=False)
    fitted = design
    tested = analysis
    if design.blocks is not None and not analysis.whole_blocks:
        if _are_small(design.blocks):  # shuffling within such blocks keeps each one's variance
            return design, analysis
        shuffles_for(design, analysis)  # which refuses blocks that cannot serve this contrast
        if analysis.shuffle == "auto":
            fitted, tested = with_block_means(design, analysis, design.blocks)
    groups = _cells(design, analysis.contrast, residual_shares(model_for(fitted, tested.contrast)))
    if not groups.any():
        return design, analysis
    return replace(fitted, variance_groups=groups, blocks=design.blocks if analysis.whole_blocks else None), tested


def _are_small(blocks: np.ndarray) -> bool:
    return bool(1 < len(blocks) / len(np.unique(blocks)) < _LEAST_IN_SITE)


def _cells(design: Design, contrast: Contrast, shares: np.ndarray) -> np.ndarray:
    """The cells of the factors that the contrast involves, or else the levels of the design's first factor."""
    codes = [np.unique(column, return_inverse=True)[1] for column in design.matrix.T]
    of_factors = [column for column, own in enumerate(codes) if 0 < own.max() < _MOST_CODES]
    compared = [column for column in np.flatnonzero(contrast.weights.any(axis=0)).tolist() if codes[column].any()]
    cells = np.zeros(len(design.matrix), np.intp)
    for start in (compared, *([column] for column in of_factors[:_MOST_TRIED])):
        for column in _involved(design.matrix, start, of_factors):
            finer = np.unique(cells * _MOST_CODES + codes[column], return_inverse=True)[1]
            if np.bincount(finer, shares).min() >= _LEAST_DF:
                cells = finer
        if cells.any():
            break
    return cells


def _involved(matrix: np.ndarray, compared: list[int], of_factors: list[int]) -> list[int]:
    """The factors' columns that are compared, then those that share a factor or an interaction with one that is.

    The design can fit the product of two such columns.
    """
    others = [column for column in of_factors if column not in compared]
    unit = matrix / np.maximum(np.abs(matrix).max(axis=0), np.finfo(float).tiny)
    inverse = np.linalg.pinv(unit)
    is_related = np.zeros(len(others), bool)
    for column in compared:
        products = unit[:, [column]] * unit[:, others]
        is_related |= np.abs(products - unit @ (inverse @ products)).max(axis=0) < 1e-4  # files hold about 6 digits
    return [*(column for column in compared if column in of_factors), *compress(others, is_related)]


def _check_given(design: Design, analysis: Analysis) -> None:
    assert design.variance_groups is not None
    if analysis.shuffle == "permute":
        raise MedGPUError("Maps of unequal variance cannot be permuted. Leave shuffle out, or pool the variance.")
    if design.blocks is not None and not analysis.whole_blocks:
        raise MedGPUError(
            "Variance groups need sign flips, which cannot stay within blocks. If the blocks are subjects, leave them "
            "out or shuffle whole blocks. If they are sites, put them in the design instead."
        )
    df = np.bincount(design.variance_groups, residual_shares(model_for(design, analysis.contrast)))
    if df.min() < _LEAST_DF:
        first = np.flatnonzero(design.variance_groups == df.argmin())[0] + 1
        raise MedGPUError(
            f"The variance group of map {first} has too few maps to estimate its variance. Join it to another."
        )
