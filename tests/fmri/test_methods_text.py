"""The methods paragraph says what was done, and cites only what was used."""

import re
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import napari_medgpu as mg
from napari_medgpu.fmri.methods_text import methods_text

RANDOM = np.random.default_rng(0)
MAPS = RANDOM.normal(0.5, 1, (12, 4, 5, 6))
TABLE = pd.DataFrame(
    {
        "group": ["a", "b"] * 6,
        "site": list("xxxxyyyyzzzz"),
        "pair": list("ppqqrrssttuu"),
        "age": RANDOM.normal(40, 9, 12),
    }
)
ALWAYS = {"Nichols", "Winkler"}


def run(*design, maps=MAPS, **options):
    return mg.fmri.group_test(maps, *design, **{"n_permutations": 100, "device": "cpu"} | options)


def cited(text):
    paragraph, references = text.split("\n\n")
    listed = {line.split()[0] for line in references.splitlines()}
    assert listed == set(re.findall(r"\b([A-Z]\w+)(?: et al\.| and \w+)?, \d{4}", paragraph))
    return listed


def test_a_one_sample_test_gives_its_counts_and_the_critical_value_at_the_level_asked_for():
    maps = MAPS[:6]
    text = methods_text(run(maps=maps), alpha=0.1)
    signs = 1 - 2 * (np.arange(64)[:, None] >> np.arange(6) & 1)
    maxima = stats.ttest_1samp(signs[:, :, None] * maps.reshape(6, -1), 0, axis=1).statistic.max(axis=1)
    for words in [
        "6 maps, in 120 voxels",
        "one-sided one-sample t test (5 degrees",
        "above zero",
        "all 64 distinct sign",
    ]:
        assert words in text
    assert "controlled at 0.1 " in text and f"critical value was {np.sort(maxima)[-7]:.4g}." in text
    assert cited(text) == ALWAYS and "seed" not in text and "No correction" not in text


def test_a_negative_mean_is_not_called_positive():
    assert "below zero" in methods_text(run(None, [-1]))


def test_each_kind_of_inference_gives_its_own_settings_and_citation():
    result = run(inference=("extent", "mass", "tfce"), two_sided=True, seed=7)
    voxel, extent, mass, tfce = (methods_text(result, kind=kind) for kind in ("voxel", "extent", "mass", "tfce"))
    assert [cited(text) - ALWAYS for text in (voxel, extent, mass, tfce)] == [set(), set(), {"Bullmore"}, {"Smith"}]
    assert "100 sign flips (the unshuffled data and 99 drawn at random, seed 7)" in voxel and "maximum |t|" in voxel
    assert f"|t| > {stats.t.isf(0.0005, 11):.4g} (two-sided uncorrected p < 0.001), with 26-connectivity" in extent
    assert "6-connectivity, integrated" in tfce and "26-" not in tfce and "Clusters" not in voxel + tfce


def test_chosen_options_replace_the_defaults():
    options = {"cluster_threshold": 2.5, "connectivity": 18, "tfce_convention": "palm", "variance_fwhm": 3}
    result = run(inference=("extent", "tfce"), **options)
    assert "pseudo-t > 2.5, with 18-connectivity" in methods_text(result, kind="extent")
    tfce = methods_text(result, kind="tfce")
    assert all(words in tfce for words in ["3 mm FWHM", "converted to z", "18-connectivity", "as in PALM"])


@pytest.mark.parametrize(("formula", "has_nuisance"), [("group", False), ("group + age", True)])
def test_freedman_and_lane_are_cited_only_for_nuisance_beyond_the_mean(formula, has_nuisance):
    text = methods_text(run(TABLE, "a - b", formula=formula, variance_groups="pooled"))
    assert ("Freedman" in cited(text)) == has_nuisance
    assert f"({formula})" in text and '"a - b" [1 -1' in text and f"({10 - has_nuisance} degrees" in text
    assert "100 permutations" in text and "blocks" not in text


def test_variance_groups_and_repeated_maps_are_described():
    text = methods_text(run(TABLE, "a - b", formula="group"))
    assert "Each variance group (of 6, 6 maps)" in text and "Welch" in cited(text)
    assert "100 sign flips and permutations" in text and "the larger of" in text
    text = methods_text(run(subjects=TABLE["pair"]))
    assert "12 maps of 6 subjects" in text and "averaged, which left 6" in text and "(5 degrees" in text
    assert "each subject's maps as one block" in methods_text(run(TABLE, "a - b", formula="group", subjects="pair"))


def test_blocks_are_named_only_where_they_bind():
    assert "permutations within 6 exchangeability" in methods_text(run(TABLE, "a - b", formula="group", blocks="pair"))
    assert "64 distinct sign flips of 6 whole" in methods_text(run(blocks=TABLE["pair"], whole_blocks=True))
    assert "blocks" not in methods_text(run(blocks=TABLE["pair"], shuffle="flip"))


def test_an_f_test_among_several_contrasts_has_two_degrees_of_freedom_and_no_sides():
    result = run(TABLE, {"first": "x - y", "any": ["x - y", "y - z", "x - z"]}, formula="site", two_sided=True)
    text = methods_text(result, "any/")
    assert "an F test (2 and 9 degrees" in text and "sided" not in text and "across the 2 contrasts" in text
    assert "two-sided t test (9 degrees" in methods_text(result, "first/")


def test_what_was_not_run_is_refused():
    result = run()
    for arguments in [(result, "other/"), (result, "", "tfce"), (replace(result, operator="cluster.kmeans"),)]:
        with pytest.raises(mg.MedGPUError):
            methods_text(*arguments)


def test_a_level_that_the_shuffles_cannot_reach_is_not_claimed():
    with pytest.raises(mg.MedGPUError, match="no p below"):
        methods_text(run(), alpha=1e-5)
