"""Designs, nuisance, blocks and variance smoothing, against Freedman and Lane's recipe carried out step by step."""

import itertools
import math

import numpy as np
import pandas
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage, stats

import napari_medgpu as mg
from napari_medgpu.stats.analysis import Analysis, Contrast, Design
from napari_medgpu.stats.glm import model_for
from napari_medgpu.stats.permutation.shuffles import shuffles_for

AGE = np.array([0.3, -1.2, 0.8, 2.0, -0.4, 1.1, -0.9, 0.1])
GROUPS = np.eye(2)[[0, 0, 0, 1, 1, 1]]
PAIRED = np.column_stack([np.tile([1, -1], 4), np.eye(4).repeat(2, axis=0)])
PAIRS = np.arange(8) // 2
PERMUTED_WHOLE = {"whole_blocks": True, "shuffle": "permute"}


def fit(design, weights, values, smooth=lambda variance: variance):
    """The textbook t for a vector of weights, and F for a matrix."""
    estimate = np.linalg.pinv(design) @ values
    variance = smooth(((values - design @ estimate) ** 2).sum(axis=0) / (len(design) - np.linalg.matrix_rank(design)))
    effect, spread = weights @ estimate, weights @ np.linalg.pinv(design.T @ design) @ weights.T
    if weights.ndim == 1:
        return effect / np.sqrt(variance * spread)
    return (effect * np.linalg.solve(spread, effect)).sum(axis=0) / len(weights) / variance


def freedman_lane(design, weights, values, shuffles, **options):
    rows = np.atleast_2d(weights)
    nuisance = design @ (np.eye(design.shape[1]) - np.linalg.pinv(rows) @ rows).round(12)
    residuals = values - nuisance @ np.linalg.pinv(nuisance) @ values
    return np.array([fit(design, weights, shuffle(residuals), **options) for shuffle in shuffles])


def permutations(n, allowed=lambda order: True):
    return [
        lambda e, order=order: e[order] for order in map(np.array, itertools.permutations(range(n))) if allowed(order)
    ]


def flips(units):
    every = itertools.product([1, -1], repeat=max(units) + 1)
    return [lambda e, signs=signs: e * np.array(signs)[units, None] for signs in every]


def swaps_within_pairs():
    return [lambda e, swap=swap: e[np.arange(8) ^ np.repeat(swap, 2)] for swap in itertools.product([0, 1], repeat=4)]


def orders_of_pairs():
    return [
        lambda e, order=order: e.reshape(4, 2, -1)[list(order)].reshape(8, -1)
        for order in itertools.permutations(range(4))
    ]


CASES = {
    "two samples": (GROUPS, [1, -1], {}, permutations(6), 20),
    "redundant columns": (np.column_stack([GROUPS, np.ones(6)]), [1, -1, 0], {}, permutations(6), 20),
    "regression with a nuisance": (
        np.column_stack([AGE[:5], AGE[3:], np.ones(5)]),
        [1, 0, 0],
        {},
        permutations(5),
        120,
    ),
    "two-sided": (np.column_stack([AGE[:5], np.ones(5)]), [1, 0], {"two_sided": True}, permutations(5), 120),
    "one sample with a covariate": (np.column_stack([np.ones(6), AGE[:6]]), [1, 0], {}, flips(range(6)), 64),
    "one group's mean": (GROUPS, [1, 0], {}, flips(range(6)), 64),
    "anova": (np.eye(3).repeat(2, axis=0), [[1, -1, 0], [0, 1, -1]], {}, permutations(6), 90),
    "paired": (PAIRED, [1, 0, 0, 0, 0], {"blocks": PAIRS}, swaps_within_pairs(), 16),
    "paired with a nuisance": (
        np.column_stack([PAIRED, AGE]),
        [1, 0, 0, 0, 0, 0],
        {"blocks": PAIRS},
        swaps_within_pairs(),
        16,
    ),
    "whole blocks": (
        np.column_stack([AGE[:4].repeat(2), np.tile([1, -1], 4), np.ones(8)]),
        [1, 0, 0],
        {"blocks": PAIRS, "whole_blocks": True},
        orders_of_pairs(),
        24,
    ),
    "flips of unequal blocks": (
        np.ones((6, 1)),
        [1],
        {"blocks": [5, 7, 5, 9, 9, 9], "whole_blocks": True},
        flips([0, 1, 0, 2, 2, 2]),
        8,
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_equals_the_recipe_over_every_shuffle(device, case):
    design, weights, options, shuffles, distinct = CASES[case]
    weights = np.array(weights, float)
    values = np.random.default_rng(0).normal(0.3, 1, (len(design), 60))
    options = options | {"variance_groups": "pooled", "device": device}
    result = mg.fmri.group_test(values.reshape(-1, 3, 4, 5), design, {"c": weights}, **options)
    every = freedman_lane(design, weights, values, shuffles)
    np.testing.assert_allclose(
        result["t" if weights.ndim == 1 else "F"].data.ravel(), fit(design, weights, values), rtol=1e-6
    )
    if weights.ndim == 1:
        np.testing.assert_allclose(result["effect"].data.ravel(), weights @ np.linalg.pinv(design) @ values, rtol=1e-6)
    every = np.abs(every) if options.get("two_sided") else every
    maxima, bar = every.max(axis=1), every[0] - 1e-8 * np.abs(every[0])
    assert result.summary["exhaustive"] and result.summary["shuffles"] == distinct
    np.testing.assert_allclose(
        np.sort(result.tables["null"]["voxel"]), np.sort(maxima)[:: len(every) // distinct], rtol=1e-7
    )
    np.testing.assert_allclose(result["p_fwe"].data.ravel(), (maxima[:, None] >= bar).mean(axis=0), rtol=1e-6)
    uncorrected = (every >= bar).mean(axis=0)
    np.testing.assert_allclose(result["p_uncorrected"].data.ravel(), uncorrected, rtol=1e-6)
    np.testing.assert_allclose(result["p_fdr"].data.ravel(), stats.false_discovery_control(uncorrected), rtol=1e-6)


def test_variance_smoothing_is_redone_in_every_shuffle(device):
    rng = np.random.default_rng(0)
    maps, mask = rng.normal(0.3, 1, (6, 5, 6, 7)) * rng.uniform(1, 3, (5, 6, 7)), rng.random((5, 6, 7)) < 0.8
    design, weights = np.column_stack([np.ones(6), AGE[:6]]), np.array([1.0, 0])

    def smooth(variance):
        volume, sigma = np.zeros(mask.shape), 7 / math.sqrt(8 * math.log(2)) / np.array([4, 3, 2])
        volume[mask] = variance
        return (
            ndimage.gaussian_filter(volume, sigma, mode="constant")
            / ndimage.gaussian_filter(1.0 * mask, sigma, mode="constant")
        )[mask]

    result = mg.fmri.group_test(
        mg.Volume(maps, np.diag([2, 3, 4, 1])), design, weights, mask=mask, variance_fwhm=7, device=device
    )
    every = freedman_lane(design, weights, maps[:, mask], flips(range(6)), smooth=smooth)
    np.testing.assert_allclose(result["t"].data[mask], every[0], rtol=1e-5)
    np.testing.assert_allclose(np.sort(result.tables["null"]["voxel"]), np.sort(every.max(axis=1)), rtol=1e-5)
    np.testing.assert_array_equal(result["p_uncorrected"].data[mask], (every >= every[0]).mean(axis=0))


@given(n=st.integers(8, 40), columns=st.integers(2, 5), unit=st.sampled_from([1e-6, 1, 1e6]), seed=st.integers(0, 99))
def test_t_and_f_agree_with_statsmodels(real_device, n, columns, unit, seed):
    api = pytest.importorskip("statsmodels.api", reason="statsmodels is not installed")
    rng = np.random.default_rng(seed)
    design, values = api.add_constant(rng.normal(5, 1, (n, columns - 1))), rng.normal(1000, 1, (n, 1, 1, 3))
    units, weights = np.r_[1, unit, np.ones(columns - 2)], rng.normal(size=(2, columns))
    contrasts = {"one": weights[0] * units, "both": weights * units}
    result = mg.fmri.group_test(values, design * units, contrasts, n_permutations=20, device=real_device)
    peer = api.OLS(values[:, 0, 0, 2], design).fit()
    assert result["one/t"].data[0, 0, 2] == pytest.approx(peer.t_test(weights[0]).tvalue.item(), rel=1e-5)
    assert result["both/F"].data[0, 0, 2] == pytest.approx(peer.f_test(weights).fvalue, rel=1e-5)
    assert result.summary["one/df"] == peer.df_resid


def test_a_voxel_that_the_design_fits_perfectly_harms_no_other(device):
    values = np.random.default_rng(0).normal(size=(8, 1, 1, 5))
    design = np.column_stack([np.arange(8) < 4, AGE, np.ones(8)])
    values[:, 0, 0, 0], values[:, 0, 0, 1] = 3 * AGE + 1, design[:, 0]
    options = {"inference": ["mass", "tfce"], "n_permutations": 50, "variance_groups": "pooled", "uncovered": "keep"}
    result = mg.fmri.group_test(values, design, [1, 0, 0], **options, device=device)
    assert result["t"].data[0, 0, 0] == 0 and result["t"].data[0, 0, 1] > 1e6
    assert "fits 2 voxels perfectly" in result.warnings[0]
    assert all(np.isfinite(result[name].data).all() for name in result)
    np.testing.assert_allclose(
        result["t"].data[0, 0, 2:], fit(design, np.array([1, 0, 0]), values[:, 0, 0, 2:]), rtol=1e-5
    )


@pytest.mark.parametrize("whole", [False, True])
def test_drawn_permutations_respect_the_blocks_and_are_uniform(whole):
    blocks, contrast = np.tile(np.arange(9), 4), Contrast("x", np.array([[1.0, 0]]))
    design = Design(
        np.column_stack([np.random.default_rng(0).normal(size=36), np.ones(36)]), ("x", "1"), (contrast,), blocks
    )
    orders = np.vstack([order for _, order, _ in shuffles_for(design, Analysis(contrast, 5000, whole_blocks=whole))])
    assert (orders[0] == np.arange(36)).all() and (np.sort(orders) == np.arange(36)).all() and len(orders) == 5000
    if whole:
        assert (orders // 9 == np.arange(36) // 9).all() and (blocks[orders] == np.tile(blocks[orders[:, :9]], 4)).all()
    else:
        assert (blocks[orders] == blocks).all()
    assert stats.chisquare(np.unique(orders[:, 0], return_counts=True)[1]).pvalue > 0.001


@pytest.mark.parametrize(("rank", "df"), [(0, 1), (0, 5), (0, 900), (1, 4), (3, 40), (12, 900)])
def test_z_has_the_p_value_of_the_statistic(rank, df):
    design = Design(np.random.default_rng(0).normal(size=(df + max(rank, 1), max(rank, 1))), (), ())
    model = model_for(design, Contrast("c", np.eye(max(rank, 1)), rank > 0))
    z = np.linspace(0 if rank else -6, 6, 500)
    statistic = (stats.f(rank, df) if rank else stats.t(df)).isf(stats.norm.sf(z))
    np.testing.assert_allclose(model.as_z(statistic), z, atol=1e-4)
    assert model.statistic_at(stats.norm.sf(z[400])) == pytest.approx(statistic[400])


@pytest.mark.parametrize(
    ("design", "weights", "options", "message"),
    [
        (np.column_stack([GROUPS, np.ones(6)]), [1, 0, 0], {}, "cannot be estimated"),
        (GROUPS, [0, 0], {}, "zero"),
        (np.eye(6), [1, -1, 0, 0, 0, 0], {}, "no residual"),
        (GROUPS, [1, -1], {"blocks": [1, 1, 1, 2, 2, 2]}, "blocks allow no shuffle.*variance groups"),
        (np.column_stack([GROUPS, AGE[:6]]), [1, -1, 0], {"blocks": [1, 1, 1, 2, 2, 2]}, "blocks allow no shuffle"),
        (GROUPS, [1, -1], {"blocks": [1, 2, 3, 1, 2, 3], **PERMUTED_WHOLE}, "Whole blocks allow no shuffle"),
        (GROUPS, [1, -1], {"blocks": [1, 1, 2, 3, 3, 3], **PERMUTED_WHOLE}, "1 to 3 maps"),
        (GROUPS, [1, -1], {"whole_blocks": True}, "needs blocks"),
        (np.ones((6, 1)), [1], {"shuffle": "permute"}, "Use sign flips"),
    ],
)
def test_a_test_that_cannot_be_made_is_explained(design, weights, options, message):
    with pytest.raises(mg.MedGPUError, match=message):
        mg.fmri.group_test(np.random.default_rng(0).normal(size=(6, 2, 2, 2)), design, weights, **options)


def test_each_contrast_has_a_null_and_a_safe_folder_of_its_own(tmp_path):
    maps = np.random.default_rng(0).normal(size=(6, 3, 4, 5))
    result = mg.fmri.group_test(maps, GROUPS, {"a > b": [1, -1], "A > B": [-1, 1], "../x/.": [1, 0], "NUL": [0, 1]})
    mg.save(result, tmp_path / "out")
    assert {path.parent.name for path in tmp_path.rglob("t.nii.gz")} == {"a_gt_b", "A_gt_B_2", "x", "NUL_4"}
    np.testing.assert_array_equal(
        result["A_gt_B_2/p_fwe"].data, mg.fmri.group_test(maps, GROUPS, [-1, 1])["p_fwe"].data
    )


def test_perfect_fits_of_binary_maps_tie_with_those_of_the_shuffles(device):
    groups = np.arange(6) < 3
    maps = np.array(list(itertools.product([0, 1], repeat=6))[1:-1]).T.reshape(6, 1, 2, 31)  # every pattern once
    options = {"inference": ("mass", "tfce"), "cluster_threshold": 100, "variance_groups": "pooled", "device": device}
    result = mg.fmri.group_test(maps, GROUPS, [1, -1], **options)
    perfect = (groups == maps.T).all(axis=-1).T
    assert result["p_uncorrected"].data[perfect] == np.float32(1 / 20)
    assert result["p_fwe"].data[perfect] == result["mass_p_fwe"].data[perfect] == 1
    np.testing.assert_allclose(result.tables["null"]["tfce"], 1e9 / 3, rtol=1e-4)
    assert "20 tie" in result.warnings[-1]


SESSIONS = pandas.DataFrame(
    {"subject": np.repeat(list("abcdefgh"), 2), "time": ["pre", "post"] * 8, "group": np.repeat(["pat", "con"], 8)}
).assign(site=[0] * 5 + [1] * 3 + [0] * 3 + [1] * 5, motion=lambda table: np.sin(np.arange(16)) + table["site"])


@pytest.mark.parametrize(
    ("formula", "contrast", "options", "message"),
    [
        ("group * time", "pat:post - con:post", {}, "50% of what .* is a difference between blocks"),
        ("time", "mean", {}, "needs sign flips.*shuffle whole blocks"),
        ("subject + time", "post", {"whole_blocks": True}, "fits each block's own mean"),
    ],
)
def test_blocks_that_would_give_false_positives_are_refused(formula, contrast, options, message):
    maps = np.random.default_rng(0).normal(size=(16, 2, 2, 2))
    with pytest.raises(mg.MedGPUError, match=message):
        mg.fmri.group_test(maps, SESSIONS, contrast, formula=formula, blocks="subject", **options)


@pytest.mark.parametrize(
    ("formula", "contrast", "options", "warning"),
    [
        ("subject + time + motion", "post - pre", {}, None),
        ("subject + group * time", "group:time", {}, None),
        ("group * time", "pat - con", {"whole_blocks": True}, None),
        ("group + motion", "pat - con", {"whole_blocks": True}, None),
        ("group + motion", "pat - con", {"blocks": "site"}, None),
        ("group + motion", "pat - con", {"blocks": "site", "subjects": "independent", "shuffle": "permute"}, "liberal"),
        ("group + motion + C(site)", "pat - con", {"blocks": "site"}, None),
        ("time", "mean", {"shuffle": "flip"}, "map by map"),
    ],
)
def test_only_an_approximate_use_of_blocks_is_warned_of(formula, contrast, options, warning):
    maps = np.random.default_rng(0).normal(size=(16, 2, 2, 2))
    result = mg.fmri.group_test(maps, SESSIONS, contrast, formula=formula, **({"blocks": "subject"} | options))
    said = [text for text in result.warnings if "block" in text]
    assert (warning in said[0]) if warning else not said


def test_columns_that_are_redundant_but_for_rounding_are_noticed():
    rng = np.random.default_rng(0)
    maps, parts = rng.normal(size=(20, 2, 2, 2)), rng.normal(0, 50, (20, 2))
    design = np.column_stack([np.ones(20), parts, parts.sum(axis=1)])
    with pytest.raises(mg.MedGPUError, match="cannot be estimated"):
        mg.fmri.group_test(maps, np.char.mod("%e", design).astype(float), [0, 1, 0, 0])
    assert "can barely be estimated" in mg.fmri.group_test(maps, design.round(2), [0, 1, 0, 0]).warnings[0]
    assert not mg.fmri.group_test(maps, np.column_stack([np.ones(20), 2010 + parts[:, 0] / 20]), [0, 1]).warnings


def test_files_of_one_name_are_matched_by_their_folders(tmp_path):
    scores = np.random.default_rng(0).normal(size=6)
    files = [tmp_path / f"sub-{number}" / "cope.nii" for number in range(6)]
    for file, score in zip(files, scores, strict=True):
        mg.save(score + np.random.default_rng(1).normal(size=(2, 2, 2)) * score**2, file)
    table = pandas.DataFrame({"participant_id": [file.parent.name for file in files], "score": scores})[::-1]
    result = mg.fmri.group_test(files, table, "score", formula="score")
    np.testing.assert_allclose(result.tables["design"]["score"], scores - scores.mean())
    assert not result.warnings
    stacked = np.array([mg.load(file).data for file in files])
    assert "are not in order" in mg.fmri.group_test(stacked, table, "score", formula="score").warnings[0]
    np.testing.assert_allclose(mg.fmri.group_test([*files, files[0]])["t"].data, mg.fmri.group_test(files)["t"].data)


def test_one_cluster_threshold_is_not_used_for_both_t_and_f():
    with pytest.raises(mg.MedGPUError, match="both t and F"):
        mg.fmri.group_test(np.ones((6, 2, 2, 2)), GROUPS, [1, -1], f_tests=[[1]], inference="mass", cluster_threshold=3)


def test_whole_blocks_with_a_nuisance_keep_the_family_wise_error(real_device):
    """Plain Freedman-Lane finds an effect in about 15% of these studies."""
    found, blocks = 0, np.arange(30) // 3
    for seed in range(400):
        rng = np.random.default_rng(seed)
        design = np.column_stack([rng.normal(size=(10, 4)), np.ones(10)])[blocks]
        maps = rng.normal(size=(10, 1, 10, 10))[blocks] * 0.3 + rng.normal(size=(30, 1, 10, 10))
        options = {"blocks": blocks, "whole_blocks": True, "n_permutations": 60, "seed": seed, "device": real_device}
        found += mg.fmri.group_test(maps, design, [1, 0, 0, 0, 0], **options).summary["significant_voxel"] > 0
    low, high = stats.binom.interval(0.995, 400, 0.05)
    assert low <= found <= high, found
