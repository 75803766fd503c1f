"""`medgpu group` with a design."""

import json
from pathlib import Path

import nibabel
import numpy as np
import pandas
import pytest
import statsmodels.formula.api as smf
from scipy import ndimage, stats

import napari_medgpu as mg

SHAPE = (6, 5, 4)


def values_in(name):
    return nibabel.load(name).get_fdata()


@pytest.fixture
def study(medgpu):
    """Twelve subjects in FEAT's layout, whose paths sort as 1, 10, 11, 12, 2, and a table that has a thirteenth."""
    rng = np.random.default_rng(0)
    table = pandas.DataFrame({"participant_id": [f"sub-{n}" for n in range(1, 14)], "age": rng.integers(20, 70, 13)})
    table["group"] = ["patients"] * 5 + ["controls"] * 8
    table.to_csv("participants.tsv", sep="\t", index=False)
    maps = rng.normal(size=(12, *SHAPE)).astype(np.float32)
    for subject, values in zip(table["participant_id"], maps, strict=False):
        Path(subject).mkdir()
        nibabel.Nifti1Image(values, np.diag([2, 2, 2, 1])).to_filename(f"{subject}/cope1.nii")
    return sorted(Path().glob("sub-*/cope1.nii")), table[:12], maps


def test_a_table_and_formula_give_a_folder_for_each_contrast(medgpu, study):
    paths, table, maps = study
    model = ["--design", "participants.tsv", "--formula", "group + age", "--variance-groups", "pooled"]
    contrasts = ["--contrast", "sick=patients - controls", "--contrast", "-age", "--contrast", "group"]
    code, _, err = medgpu("group", *paths, "-o", "out", *model, *contrasts, "-n", 40, "--device", "cpu")
    assert (code, err) == (0, "")
    t = smf.ols("y ~ group + age", table.assign(y=maps[:, 1, 2, 3])).fit().tvalues
    assert values_in("out/sick/t.nii.gz")[1, 2, 3] == pytest.approx(t["group[T.patients]"], rel=1e-4)
    assert values_in("out/minus_age/t.nii.gz")[1, 2, 3] == pytest.approx(-t["age"], rel=1e-4)
    assert values_in("out/group/F.nii.gz")[1, 2, 3] == pytest.approx(t["group[T.patients]"] ** 2, rel=1e-4)


def test_a_paired_test_with_clusters_and_tfce(medgpu, study):
    maps = study[2]
    mg.save(mg.Volume(maps.transpose(0, 3, 2, 1), np.eye(4)), "all.nii")
    Path("pairs.csv").write_text("id,time\n" + "".join(f"{n // 2},{('pre', 'post')[n % 2]}\n" for n in range(12)))
    model = ["--design", "pairs.csv", "--formula", "id + time", "--contrast", "post > pre", "--blocks", "id"]
    inference = ["--clusters", "--cluster-threshold", 1, "--connectivity", 6, "--tfce", "--tfce-convention", "palm"]
    assert medgpu("group", "all.nii", "-o", "out", *model, *inference, "--device", "cpu")[0] == 0
    t = stats.ttest_rel(maps[1::2], maps[::2]).statistic
    np.testing.assert_allclose(values_in("out/t.nii.gz"), t, atol=1e-4)
    labels = ndimage.label(t > 1)[0]
    np.testing.assert_array_equal(values_in("out/extent.nii.gz"), np.bincount(labels.ravel())[labels] * (labels > 0))
    null = pandas.read_csv("out/null.tsv", sep="\t")
    assert len(null) == 2**6 and list(null) == ["voxel", "extent", "mass", "tfce"]
    assert json.loads(Path("out/result.json").read_text())["settings"]["tfce_convention"] == "palm"


def test_matrix_files_and_the_shuffling_options_reach_the_operator(medgpu, study):
    np.savetxt("design.csv", np.repeat(np.eye(2), 6, axis=0), delimiter=",")
    np.savetxt("blocks.txt", np.arange(12) // 2)
    Path("tests.fts").write_text("/NumWaves 1\n/NumContrasts 1\n/Matrix\n1\n")
    model = ["--design", "design.csv", "--contrast", "-1 1", "--f-tests", "tests.fts", "--blocks", "blocks.txt"]
    options = ["--whole-blocks", "--shuffle", "flip", "--variance-fwhm", 4, "--device", "cpu"]
    assert medgpu("group", *study[0], "-o", "out", *model, *options)[0] == 0
    description = json.loads(Path("out/result.json").read_text())
    assert description["summary"]["F1/shuffles"] == 2**6 and description["settings"]["variance_fwhm"] == 4


def test_the_design_is_not_overwritten_by_the_results_own(medgpu, study):
    before = Path("participants.tsv").rename("design.tsv").read_bytes()
    model = ["--design", "design.tsv", "--formula", "age", "--contrast", "age"]
    code, _, err = medgpu("group", *study[0], "-o", ".", *model, "-n", 20, "--device", "cpu")
    assert code == 2 and "design.tsv is an input" in err and Path("design.tsv").read_bytes() == before
