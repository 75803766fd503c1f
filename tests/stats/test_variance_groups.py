"""Welch's statistic and its shuffles, against peers and against the recipe carried out step by step."""

import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

import napari_medgpu as mg
from napari_medgpu.stats.analysis import Analysis, Contrast, Design
from napari_medgpu.stats.permutation.nulls import nulls_for
from napari_medgpu.stats.permutation.shuffles import shuffles_for

AGE = np.array([0.3, -1.2, 0.8, 2.0, -0.4, 1.1, -0.9, 0.1, 0.6])


def sandwich_t(design, weights, groups, values):
    """The estimate over its standard error, with each group's variance from its own residuals."""
    inverse = np.linalg.pinv(design)
    residuals, left = values - design @ inverse @ values, 1 - np.diag(design @ inverse)
    variances = np.array([(residuals[groups == g] ** 2).sum(axis=0) / left[groups == g].sum() for g in groups])
    return weights @ inverse @ values / np.sqrt((weights @ inverse) ** 2 @ variances)


def welch_f(groups, values):
    """Welch (1951)."""
    parts = [values[groups == g] for g in range(groups.max() + 1)]
    k, sizes = len(parts), np.bincount(groups)[:, None]
    means = np.array([part.mean(axis=0) for part in parts])
    weights = sizes / np.array([part.var(axis=0, ddof=1) for part in parts])
    between = (weights * (means - (weights * means).sum(axis=0) / weights.sum(axis=0)) ** 2).sum(axis=0) / (k - 1)
    return between / (1 + 2 * (k - 2) / (k * k - 1) * ((1 - weights / weights.sum(axis=0)) ** 2 / (sizes - 1)).sum(0))


def every_flip(residuals):
    return [np.array(signs)[:, None] * residuals for signs in itertools.product([1, -1], repeat=len(residuals))]


def noise(groups, voxels=24):
    return np.random.default_rng(0).normal(size=(len(groups), voxels)) * (3 - groups[:, None]) + 5


def assert_null(result, every):
    maxima, bar = every.max(axis=1), every[0] - 1e-8 * np.abs(every[0])
    np.testing.assert_allclose(np.sort(result.tables["null"]["voxel"]), np.sort(maxima), rtol=1e-6)
    np.testing.assert_allclose(result["p_fwe"].data.ravel(), (maxima[:, None] >= bar).mean(axis=0), rtol=1e-6)
    np.testing.assert_allclose(result["p_uncorrected"].data.ravel(), (every >= bar).mean(axis=0), rtol=1e-6)


@given(sizes=st.lists(st.integers(2, 20), min_size=3, max_size=4), seed=st.integers(0, 99))
def test_groups_get_welch_s_t_and_f(real_device, sizes, seed):
    oneway = pytest.importorskip("statsmodels.stats.oneway", reason="statsmodels is not installed")
    groups = np.repeat(range(len(sizes)), sizes)
    values = np.random.default_rng(seed).normal(100, 1 + groups[:, None], (len(groups), 2))
    table, options = {"group": [f"g{g}" for g in groups]}, {"n_permutations": 5, "device": real_device}
    result = mg.fmri.group_test(
        values[:, None, None], table, {"t": "g0 - g1", "F": "group"}, formula="group", **options
    )
    peer = stats.ttest_ind(values[groups == 0], values[groups == 1], equal_var=False)
    np.testing.assert_allclose(result["t/t"].data.ravel(), peer.statistic, rtol=1e-5)
    assert result["F/F"].data[0, 0, 1] == pytest.approx(oneway.anova_oneway(values[:, 1], groups).statistic, rel=1e-5)


@pytest.mark.parametrize("two_sided", [False, True])
def test_sign_flips_with_a_covariate_equal_the_recipe(device, two_sided):
    groups = np.array([0, 0, 0, 1, 1, 1, 1])
    design, weights, values = np.column_stack([np.eye(2)[groups], AGE[:7]]), np.array([1.0, -1, 0]), noise(groups)
    options = {"shuffle": "flip", "two_sided": two_sided, "device": device}
    result = mg.fmri.group_test(values.reshape(7, 2, 3, 4), design, weights, **options)
    nuisance = np.column_stack([np.ones(7), AGE[:7]])
    residuals = values - nuisance @ np.linalg.pinv(nuisance) @ values
    every = np.array([sandwich_t(design, weights, groups, flipped) for flipped in every_flip(residuals)])
    np.testing.assert_allclose(result["t"].data.ravel(), every[0], rtol=1e-6)
    assert_null(result, np.abs(every) if two_sided else every)


def test_sign_flips_of_an_f_equal_the_recipe(device):
    groups = np.repeat([0, 1, 2], 3)
    values, contrast = noise(groups), {"c": np.array([[1, -1, 0], [0, 1, -1]])}
    result = mg.fmri.group_test(values.reshape(9, 2, 3, 4), np.eye(3)[groups], contrast, shuffle="flip", device=device)
    assert_null(result, np.array([welch_f(groups, flipped) for flipped in every_flip(values - values.mean(axis=0))]))


@pytest.mark.parametrize("is_f", [False, True])
def test_unlike_groups_get_the_larger_p_of_flips_and_of_permutations_on_one_scale(device, is_f):
    groups = np.array([0, 0, 0, 1, 1, 1, 1, 1])
    design, weights, values = np.eye(2)[groups], np.array([1.0, -1]), noise(groups)
    result = mg.fmri.group_test(
        values.reshape(8, 2, 3, 4), design, {"c": weights[None] if is_f else weights}, device=device
    )
    scales = np.sqrt([values[groups == g].var(axis=0, ddof=1).sum() for g in groups])[:, None]
    standard = (values - np.average(values, 0, scales[:, 0] ** -2)) / scales
    donor = np.cos(np.arange(8.0) ** 2)
    donor -= design @ np.linalg.pinv(design) @ donor
    standard += (1 / scales) / np.linalg.norm(1 / scales) * (donor / np.linalg.norm(donor) @ standard)
    orders = [[*small, *sorted({*range(8)} - {*small})] for small in itertools.combinations(range(8), 3)]
    p_fwe, p_uncorrected = [], []
    for shuffled in every_flip(values - values.mean(axis=0)), [scales * standard[order] for order in orders]:
        every = np.array([sandwich_t(design, weights, groups, each) for each in shuffled]) ** (1 + is_f)
        bar = every[0] - 1e-8 * np.abs(every[0])
        p_fwe.append(np.ceil(256 * (every.max(axis=1)[:, None] >= bar).mean(axis=0) - 1e-9) / 256)
        p_uncorrected.append(np.ceil(256 * (every >= bar).mean(axis=0) - 1e-9) / 256)
    assert result.summary["shuffling"] == "sign flips and permutations"
    assert result.tables["null"]["voxel"][0] == pytest.approx(every[0].max())
    np.testing.assert_allclose(result["p_fwe"].data.ravel(), np.max(p_fwe, axis=0), rtol=1e-6)
    np.testing.assert_allclose(result["p_uncorrected"].data.ravel(), np.max(p_uncorrected, axis=0), rtol=1e-6)


def test_a_smoothed_variance_is_the_groups_own(device):
    groups = np.array([0, 0, 0, 1, 1, 1, 1])
    values, design = noise(groups), np.eye(2)[groups]
    options = {"variance_fwhm": 1e5, "shuffle": "flip", "device": device}  # so wide that it gives the mean variance
    result = mg.fmri.group_test(values.reshape(7, 2, 3, 4), design, [1, -1], **options)
    every = np.array(
        [
            (y[:3].mean(axis=0) - y[3:].mean(axis=0))
            / np.sqrt(np.mean(y[:3].var(axis=0, ddof=1) / 3 + y[3:].var(axis=0, ddof=1) / 4))
            for y in every_flip(values - values.mean(axis=0))
        ]
    )
    np.testing.assert_allclose(np.sort(result.tables["null"]["voxel"]), np.sort(every.max(axis=1)), rtol=1e-4)


@pytest.mark.parametrize(
    ("formula", "contrast", "sizes"),
    [
        ("group + sex + age", "a - b", [4, 8, 12]),
        ("sex + group", "a - b", [4, 8, 12]),
        ("group * age", "a:age - b:age", [4, 8, 12]),
        ("sex * group", "sex:group", [2, 2, 4, 4, 6, 6]),
        ("age", "age", []),
        ("case", "case", []),
    ],
)
def test_the_groups_are_those_that_a_contrast_compares(formula, contrast, sizes):
    rng = np.random.default_rng(0)
    table = {"group": list("a" * 4 + "b" * 8 + "c" * 12), "sex": list("fm" * 12), "age": rng.uniform(20, 60, 24)}
    table["case"] = np.arange(24) == 0
    result = mg.fmri.group_test(rng.normal(size=(24, 1, 2, 2)), table, contrast, formula=formula, n_permutations=5)
    assert sorted(map(int, result.summary.get("variance_groups", "").replace(",", " ").split())) == sizes


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"variance_groups": [0, 0, 0, 1, 1, 2]}, "map 6 has too few"),
        ({"variance_groups": [0, 0, 0, 1, 1, 1], "shuffle": "permute"}, "cannot be permuted"),
        ({"variance_groups": [0, 0, 0, 1, 1, 1], "blocks": [0, 1, 2] * 2}, "cannot stay within blocks"),
        ({"variance_groups": "Pooled"}, "neither a file nor a column"),
    ],
)
def test_variance_groups_that_cannot_serve_are_refused(options, message):
    design = np.column_stack([np.eye(2)[[0, 0, 0, 1, 1, 1]], np.arange(6) == 5])
    with pytest.raises(mg.MedGPUError, match=message):
        mg.fmri.group_test(np.random.default_rng(0).normal(size=(6, 2, 2, 2)), design, [1, -1, 0], **options)


def test_a_small_noisy_group_with_skewed_errors_keeps_the_family_wise_error(real_device):
    """The pooled test finds an effect in about half of these studies, and Welch's with sign flips alone in a fifth."""
    groups, found = np.repeat([0, 1], [10, 30]), 0
    for seed in range(200):
        maps = (4 - np.random.default_rng(seed).gamma(4, size=(40, 1, 20, 25))) * (1.5 - groups / 2)[
            :, None, None, None
        ]
        options = {"n_permutations": 60, "seed": seed, "device": real_device}
        found += mg.fmri.group_test(maps, np.eye(2)[groups], [1, -1], **options).summary["significant_voxel"] > 0
    assert 0 < found <= stats.binom.interval(0.995, 200, 0.05)[1]


def test_a_variance_that_rises_with_a_skewed_score_keeps_the_family_wise_error(real_device):
    """Permutations alone find an effect in over half of these studies."""
    found = 0
    for seed in range(100):
        rng = np.random.default_rng(seed)
        score = rng.exponential(size=24)
        maps = rng.normal(size=(24, 1, 20, 25)) * (1 + 2 * score / score.max())[:, None, None, None]
        options = {"n_permutations": 60, "seed": seed, "device": real_device}
        found += mg.fmri.group_test(maps, {"score": score}, **options).summary["significant_voxel"] > 0
    assert found <= stats.binom.interval(0.995, 100, 0.05)[1]


def test_maps_of_unlike_noise_are_permuted_on_their_true_scales():
    rng = np.random.default_rng(0)
    score = rng.exponential(size=24)
    spreads = 1 + 2 * score / score.max()
    values = rng.normal(size=(24, 20_000)) * spreads[:, None] + np.outer(score, rng.normal(size=20_000))
    design = Design(np.column_stack([score, np.ones(24)]), ("score", "mean"), ())
    analysis = Analysis(Contrast("score", np.array([[1.0, 0]])), 100, equal_variances=False)
    flips, permutations = nulls_for(design, analysis, shuffles_for(design, analysis), values)
    assert flips.flips and not permutations.flips
    np.testing.assert_allclose(permutations.scales, spreads / spreads.max(), rtol=0.05)


def test_unlike_groups_with_unequal_numbers_of_runs_meet_both_kinds_of_shuffle(real_device):
    subjects = np.repeat(np.arange(16), [1, 2] * 8)
    maps = np.random.default_rng(0).normal(size=(len(subjects), 1, 10, 12))
    design = np.eye(2)[(subjects < 4).astype(int)]
    result = mg.fmri.group_test(maps, design, [1, -1], subjects=subjects, n_permutations=50, device=real_device)
    assert result.summary["shuffling"] == "sign flips and permutations"
