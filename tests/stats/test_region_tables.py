"""The group test of a table of regions."""

import itertools

import numpy as np
import pandas
import pytest
from scipy import stats

import napari_medgpu as mg
from napari_medgpu.fmri.methods_text import methods_text
from napari_medgpu.stats.group import region_sources

LABELS = np.repeat([2, 5, 7, 9], 4).reshape(1, 4, 4)


def volumes_of(means, names):
    return [mg.Volume(own.repeat(4).reshape(LABELS.shape), name=name) for own, name in zip(means, names, strict=True)]


def measured(means, names=None):
    return mg.regions.measure(volumes_of(means, names or [f"sub-{n}_cope" for n in range(len(means))]), LABELS)


@pytest.fixture
def means():
    return np.random.default_rng(0).normal([0, 0, 2, 0.5], 1, (8, 4))


def test_p_is_corrected_by_the_maximum_over_regions(means, device):
    result = mg.fmri.group_test(measured(means), device=device)
    t = np.array(
        [stats.ttest_1samp(means * np.array(signs)[:, None], 0)[0] for signs in itertools.product((1, -1), repeat=8)]
    )
    table = result.tables["regions"]
    assert table["label"].tolist() == [2, 5, 7, 9]
    np.testing.assert_allclose(table["t"], t[0], rtol=1e-5)
    np.testing.assert_allclose(table["p_fwe"], (t.max(axis=1)[:, None] >= t[0]).mean(axis=0))
    assert "maximum t over all regions" in methods_text(result)


@pytest.mark.parametrize("form", ["folder", "file", "large file", "frame", "spreadsheet"])
def test_rows_find_their_participants_and_runs_are_averaged(means, tmp_path, monkeypatch, form):
    runs = np.concatenate([means + 1, means[:3] - 1])
    result = measured(runs, [f"sub-{n % 8}_run-{n // 8}" for n in range(11)])
    mg.save(result, tmp_path)
    shuffled = result.tables["regions"].sample(frac=1, random_state=0)
    shuffled.to_csv(tmp_path / "own.csv", sep=";", decimal=",", index=False)
    if form == "large file":
        monkeypatch.setattr(region_sources, "_LARGEST_BY_HAND", 0)
    given = {"folder": tmp_path, "frame": shuffled, "spreadsheet": tmp_path / "own.csv"}
    people = pandas.DataFrame({"participant_id": [f"sub-{n}" for n in range(8)], "group": list("abbabaab")})[::-1]
    options = {"formula": "group", "variance_groups": "pooled", "device": "cpu"}
    test = mg.fmri.group_test(given.get(form, tmp_path / "regions.tsv"), people, "a - b", **options)
    averaged = means + (np.arange(8) >= 3)[:, None]
    expected = stats.ttest_ind(averaged[[0, 3, 5, 6]], averaged[[1, 2, 4, 7]])[0]
    np.testing.assert_allclose(test.tables["regions"].sort_values("label")["t"], expected, rtol=1e-5)
    assert test.summary["subjects"] == 8


def test_a_region_that_a_subject_lacks_is_left_out_and_says_so(means):
    volumes = volumes_of(means, [f"sub-{n}" for n in range(8)])
    volumes[3].data[0, 0] = np.nan
    volumes[4].data[0, 1, 1:] = np.nan
    table = mg.regions.measure(volumes, LABELS).tables["regions"]
    for given in table, table.dropna(subset="mean"):
        result = mg.fmri.group_test(given, device="cpu")
        tested = result.tables["regions"]
        assert tested["status"].tolist() == ["no value in sub-3", "less than half covered in sub-4", "ok", "ok"]
        assert tested["p_fwe"].isna().tolist() == [True, True, False, False]
        assert "2 of 4 regions were left out" in result.warnings[0]
    assert mg.fmri.group_test(table, uncovered="keep", device="cpu").summary["regions"] == 3


def test_a_stack_and_unnamed_images_give_a_map_each(means):
    stack = means.repeat(4, axis=1).reshape(8, *LABELS.shape)
    for images in stack, list(stack), [mg.Volume(frame) for frame in stack]:
        result = mg.fmri.group_test(mg.regions.measure(images, LABELS), measure="median", device="cpu")
        np.testing.assert_allclose(result.tables["regions"]["effect"], means.mean(axis=0), rtol=1e-5)
        assert result.summary["subjects"] == 8


def test_what_maps_are_refused_for_a_table_is_too(means, tmp_path):
    volumes = volumes_of(means, [f"sub-{n}" for n in range(8)])
    volumes = [own.after("smoothed", "filters.smooth", fwhm_mm=4 + 4 * (n == 0)) for n, own in enumerate(volumes)]
    mg.save(mg.regions.measure(volumes, LABELS), tmp_path)
    table = measured(means).tables["regions"]
    for given, options, cause in [
        (tmp_path / "regions.tsv", {}, "different settings"),
        (table.assign(quantity=["scalar map"] * 28 + ["statistic map"] * 4), {}, "not of one quantity"),
        (table.assign(name=range(32)), {}, "one atlas"),
        (table.drop(columns="mean"), {}, "no table of regions"),
        (table[:4], {}, "holds one map"),
        (table.assign(mean=np.nan), {}, "No region can be tested"),
        (table, {"inference": "tfce"}, "needs voxels"),
        ([table, volumes[0]], {}, "cannot be tested together"),
        (volumes, {"measure": "sd"}, "these are images"),
    ]:
        with pytest.raises(mg.MedGPUError, match=cause):
            mg.fmri.group_test(given, device="cpu", **options)
