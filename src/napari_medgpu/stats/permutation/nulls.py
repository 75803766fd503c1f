"""The sets of shuffles against all of which a group test's result must hold (docs/methods/group.md).

Sign flips allow each voxel its own variances. But they hide a skew of the errors, and a small group has few of them.
Permutations keep the skew, and are valid once the groups are on one scale. So where either matters, both are used.
"""

from dataclasses import replace

import numpy as np

from napari_medgpu.compute import Array, to_host
from napari_medgpu.errors import MedGPUError
from napari_medgpu.stats.analysis import Analysis, Design
from napari_medgpu.stats.glm import Model
from napari_medgpu.stats.permutation.shuffles import Shuffles, depends_on_mean, shuffles_for
from napari_medgpu.stats.welch import residual_shares

_SKEW_MATTERS = 0.04  # the share of the errors' skew that the effect has: 0.032 with like groups of 19 and 21
_ENOUGH_FOR_FLIPS = 10  # maps in each group
_MOST_VALUES = 1 << 20  # from which the maps' variances are estimated
_FEWEST_FOR_A_TREND = 12
_FEWEST_VOXELS = 100
_UNDERSTATED = 1.05  # the ratio of a slope's variance to what equal variances would give
_MOST_UNMIXED = 4  # the factor by which undoing the fit's mixing may change a map's variance
_LEAST_SCALE = 1e-3  # of the largest, for a group without any noise


def nulls_for(design: Design, analysis: Analysis, first: Shuffles, values: Array) -> list[Shuffles]:
    """`first` and, where it is needed too, the other kind of shuffle. `values` are (maps, voxels)."""
    model = first.model
    groups = design.variance_groups
    if analysis.shuffle != "auto" or depends_on_mean(model):
        return [first]
    if groups is None:
        may_flip = not analysis.equal_variances and (design.blocks is None or analysis.whole_blocks)
        if _is_uneven(design) or (may_flip and _has_noisy_extremes(model, values)):
            return _for_unlike_maps(design, analysis, values)
        return [first]
    scales = _scales(model, groups, values)
    effect = scales * model.tested[:, 0]
    skew = abs((effect**3).sum()) / np.linalg.norm(effect) ** 3
    if not model.is_f and skew < _SKEW_MATTERS and np.bincount(groups).min() >= _ENOUGH_FOR_FLIPS:
        return [first]
    try:
        permutations = shuffles_for(design, replace(analysis, shuffle="permute"))
    except MedGPUError:  # whole blocks of unequal size
        return [first]
    return [first, _on_one_scale(permutations, scales)]


def _for_unlike_maps(design: Design, analysis: Analysis, values: Array) -> list[Shuffles]:
    """Sign flips and, if each map's own scale can be estimated, permutations on one scale."""
    flips = shuffles_for(design, replace(analysis, shuffle="flip"))
    if not _show_their_variances(values):
        return [flips]
    one_group = replace(
        design, variance_groups=np.zeros(len(values), np.intp)
    )  # whose Welch statistic is the pooled one
    permutations = shuffles_for(one_group, replace(analysis, shuffle="permute"))
    return [flips, _on_one_scale(permutations, _own_scales(flips.model, values))]


def _is_uneven(design: Design) -> bool:
    """Whether the rows are means of unequal numbers of maps. A mean of more maps varies less."""
    if design.averaging is None or design.blocks is not None:
        return False
    return bool(np.ptp(np.count_nonzero(design.averaging, axis=1)) > 0)


def _show_their_variances(values: Array) -> bool:
    return bool(len(values) >= _FEWEST_FOR_A_TREND and values.shape[1] >= _FEWEST_VOXELS)


def _own_scales(model: Model, values: Array) -> np.ndarray:
    """Each map's SD over all voxels, as a share of the largest.

    The fit mixes the maps' errors, so a noisy extreme has too small a residual. That is undone, as in Rao's MINQUE.
    """
    fit = np.hstack([model.tested, model.nuisance])
    mixing = (np.eye(len(fit)) - fit @ fit.T) ** 2
    squares = _residual_squares(model, values)
    plain = squares / np.maximum(residual_shares(model), 1e-9)
    variances = np.clip(np.linalg.lstsq(mixing, squares)[0], plain / _MOST_UNMIXED, plain * _MOST_UNMIXED)
    return np.asarray(np.maximum(np.sqrt(variances / variances.max()), _LEAST_SCALE))


def _has_noisy_extremes(model: Model, values: Array) -> bool:
    """Whether the maps that weigh most in a slope are the noisier ones, so that permuting understates its noise."""
    if not _show_their_variances(values):
        return False
    variances = _residual_squares(model, values) / np.maximum(residual_shares(model), 1e-9)
    return bool((model.tested**2).mean(axis=1) @ variances > _UNDERSTATED * variances.mean())


def _residual_squares(model: Model, values: Array) -> np.ndarray:
    """Each map's sum over a sample of the voxels."""
    step = max(1, values.size // _MOST_VALUES)
    sample = to_host(values[:, ::step]).astype(np.float64)
    fit = np.hstack([model.tested, model.nuisance])
    return np.asarray(((sample - fit @ (fit.T @ sample)) ** 2).sum(axis=1))


def _scales(model: Model, groups: np.ndarray, values: Array) -> np.ndarray:
    """For each map, the residual SD of its group over all voxels, as a share of the largest."""
    squares = _residual_squares(model, values)
    spreads = np.sqrt(np.bincount(groups, squares) / np.bincount(groups, residual_shares(model)))
    if not spreads.any():
        return np.ones(len(groups))
    return np.asarray(np.maximum(spreads / spreads.max(), _LEAST_SCALE)[groups])


def _on_one_scale(shuffles: Shuffles, scales: np.ndarray) -> Shuffles:
    """Permutations of the weighted null model's residuals, each of which then takes the scale of its new place."""
    nuisance = np.linalg.qr(shuffles.model.nuisance / scales[:, None])[0]
    standardise = (
        np.eye(len(scales)) - nuisance @ nuisance.T + _noise_for_the_mean(shuffles, nuisance, scales)
    ) / scales
    restoration = standardise if shuffles.restoration is None else shuffles.restoration @ standardise
    return replace(shuffles, basis=shuffles.basis * scales[:, None], restoration=restoration, scales=scales)


def _noise_for_the_mean(shuffles: Shuffles, nuisance: np.ndarray, scales: np.ndarray) -> np.ndarray:
    """A matrix that gives the residuals' mean the noise that the null model took, borrowed from one residual direction.

    Every permutation keeps that mean, and unequal scales turn it into an effect. Without it the null is too narrow.
    """
    fit = np.linalg.qr(np.hstack([shuffles.model.tested, shuffles.model.nuisance]) / scales[:, None])[0]
    pattern = np.cos(shuffles.unit_of**2.0)  # any that no design fits
    donor = pattern - fit @ (fit.T @ pattern)
    lost = nuisance @ nuisance.sum(axis=0)
    size = float(np.linalg.norm(donor) * np.linalg.norm(lost))
    return np.outer(lost, donor) / size if size > 1e-9 else np.zeros((len(scales), len(scales)))
