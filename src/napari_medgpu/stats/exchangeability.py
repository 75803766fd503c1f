"""Whether shuffling by blocks can give a valid test of a contrast.

The maps of a block, such as one subject's sessions, may share noise. Shuffling within blocks cannot test a difference
between them, and shuffling whole blocks needs blocks left over to compare with.
"""

from dataclasses import replace

import numpy as np

from napari_medgpu.errors import MedGPUError
from napari_medgpu.stats.analysis import Analysis, Design
from napari_medgpu.stats.glm import Model

_TRACE, _SUBSTANTIAL = 0.01, 0.25  # shares of a regressor's sum of squares


def indicators(sets: np.ndarray) -> np.ndarray:
    """An orthonormal basis of what is constant within each of the sets, which are numbered from 0."""
    return np.asarray(np.equal.outer(sets, np.arange(sets.max() + 1)) / np.sqrt(np.bincount(sets)))


def shares_in(space: np.ndarray, basis: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """`basis` turned so that each direction has a definite share in `space`: the shares, rising, and the directions."""
    shares, turn = np.linalg.eigh(basis.T @ space @ (space.T @ basis))
    return shares, basis @ turn


def with_block_means(design: Design, analysis: Analysis, blocks: np.ndarray) -> tuple[Design, Analysis]:
    """The same test, with each block's mean as a further nuisance."""
    means = indicators(blocks)
    weights = np.pad(analysis.contrast.weights, ((0, 0), (0, means.shape[1])))
    columns = (*design.columns, *(f"block {number}" for number in range(1, means.shape[1] + 1)))
    wider = replace(design, matrix=np.hstack([design.matrix, means]), columns=columns)
    return wider, replace(analysis, contrast=replace(analysis.contrast, weights=weights))


def refuse_if_unmoved(orbits: np.ndarray, design: Design, analysis: Analysis) -> None:
    """Refuse permutations within `orbits` that leave the tested regressors as they are."""
    regressors = design.matrix @ np.linalg.pinv(analysis.contrast.weights)
    constant = indicators(orbits)
    if np.abs(regressors - constant @ (constant.T @ regressors)).max() > 1e-9 * np.abs(regressors).max():
        return
    tested = f"what the contrast {analysis.contrast.name} tests"
    if design.blocks is None or len(np.unique(design.blocks)) == 1:
        raise MedGPUError(f"No permutation changes {tested}, since it is the same for every map. Use sign flips.")
    if analysis.whole_blocks:
        raise MedGPUError(f"Whole blocks allow no shuffle: {tested} is the same in all. Shuffle within blocks instead.")
    raise MedGPUError(
        f"The blocks allow no shuffle: {tested} is constant within each. FEAT's design.grp holds variance groups, "
        "not exchangeability blocks: leave it out. If the blocks are subjects, shuffle whole blocks."
    )


def restoration(blocks: np.ndarray, nuisance: np.ndarray, moving: np.ndarray) -> np.ndarray | None:
    """A matrix that readies residuals for shuffling as whole blocks, or None if they need none.

    Removing the nuisance takes a larger share of the few degrees of freedom between blocks than of those within them.
    Shuffles spread that loss over the tested direction but not over most of the residual, so their statistics come out
    too small, and the family-wise error too large: 9% with 12 pairs and two covariates. So each part is scaled up for
    its own loss. `moving` is the part of the nuisance's basis that the shuffles turn.
    """
    between = indicators(blocks)
    n = len(blocks)
    all_between, moving_between = (float(((between.T @ basis) ** 2).sum()) for basis in (nuisance, moving))
    left = np.array([between.shape[1] - all_between, n - between.shape[1] - (nuisance.shape[1] - all_between)])
    if left.min() < 0.5:  # only one part is left, and a common scale changes nothing
        return None
    gain_between, gain_within = np.sqrt(1 + np.array([moving_between, moving.shape[1] - moving_between]) / left)
    if abs(gain_between / gain_within - 1) < 1e-9:
        return None
    return np.asarray(gain_within * np.eye(n) + (gain_between - gain_within) * between @ between.T)


def check_blocks(blocks: np.ndarray, model: Model, analysis: Analysis, *, flips: bool) -> list[str]:
    """Refuse a use of blocks that would find far too much, and return warnings about one that is only approximate."""
    n_blocks = blocks.max() + 1
    name = analysis.contrast.name
    if n_blocks in (1, len(blocks)):
        return []
    between = indicators(blocks)
    tested, nuisance = (shares_in(between, basis)[0] for basis in (model.tested, model.nuisance))
    has_mixed_nuisance = ((nuisance > _TRACE) & (nuisance < 1 - _TRACE)).any()

    if analysis.whole_blocks:
        whole_design = shares_in(between, np.hstack([model.tested, model.nuisance]))[0]
        if tested[-1] > _TRACE and (whole_design > 1 - 1e-9).sum() >= n_blocks:
            raise MedGPUError(
                f"The contrast {name} compares whole blocks, but the design fits each block's own mean, which leaves "
                "nothing to compare with. Take the blocks' columns out of the design."
            )
    elif flips:
        if analysis.shuffle == "auto":
            raise MedGPUError(
                f"The contrast {name} depends on the maps' mean, so it needs sign flips, which have no use for blocks "
                "unless they flip them whole. If the blocks are subjects, shuffle whole blocks. If the maps are "
                "independent, leave the blocks out."
            )
        return [f"For {name}, signs are flipped map by map whatever the blocks, which assumes independent maps."]
    elif tested[-1] > _TRACE and has_mixed_nuisance:
        problem = f"{tested[-1]:.0%} of what the contrast {name} tests is a difference between blocks"
        remedy = "If they are subjects, shuffle whole blocks. If they are sites, add them to the design."
        if tested[-1] > _SUBSTANTIAL:
            raise MedGPUError(f"{problem}, which shuffling within them cannot test. {remedy}")
        return [f"{problem}, so its test is liberal if the blocks differ. {remedy}"]
    return []
