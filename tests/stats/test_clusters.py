"""Sub-peaks, regions' names, images of clusters and the subjects' values."""

import numpy as np
import pandas
import pytest
from scipy import ndimage

import napari_medgpu as mg
from napari_medgpu.stats.reporting import peaks, subject_values
from napari_medgpu.stats.reporting.cluster_table import cluster_table

AFFINE = np.diag([4.0, 4, 4, 1])
CORNERS = np.ones((3, 3, 3))


def table_above(t, level, affine=AFFINE, **options):
    return cluster_table(mg.Volume(t, affine), mg.Volume(np.where(t > level, 0.01, 1), affine), 0.05, **options)


def test_only_peaks_that_stand_out_and_apart_get_a_row():
    t = np.array([[[3, 8, 4, 4.2, 4, 3, 6, 6, 4, 0, 5]]])
    table = table_above(t, 1)
    columns = ["cluster", "subpeak", "voxels", "peak_voxels", "peak", "x_mm"]
    assert table[columns].to_numpy().tolist() == [[1, 0, 9, 5, 8, 4], [1, 1, 0, 4, 6, 24], [2, 0, 1, 1, 5, 40]]
    assert table_above(t, 1, np.eye(4))["subpeak"].tolist() == [0, 0]


@pytest.mark.parametrize("seed", range(4))
def test_subpeaks_are_the_maxima_that_a_threshold_parts_from_all_higher_voxels(seed, monkeypatch):
    monkeypatch.setattr(peaks, "MOST_SUBPEAKS", 1000)
    t = 1 + 9 * ndimage.gaussian_filter(np.random.default_rng(seed).normal(size=(10, 12, 14)), 1)
    expected = []
    for voxel in map(tuple, np.argwhere((t == ndimage.maximum_filter(t, 3)) & (t > 1))):
        islands = ndimage.label((t > 1) & (t >= 0.9 * t[voxel]), CORNERS)[0]
        if t[islands == islands[voxel]].max() == t[voxel]:
            expected.append(t[voxel])
    table = table_above(t, 1)
    assert sorted(table["peak"]) == sorted(expected)
    assert table["subpeak"].max() > 2
    sums = table.groupby("cluster")[["voxels", "peak_voxels"]].sum()
    assert sums["voxels"].tolist() == sums["peak_voxels"].tolist()
    assert sorted(sums["voxels"]) == sorted(np.bincount(ndimage.label(t > 1, CORNERS)[0].ravel())[1:])


def test_a_peak_is_named_by_its_region_or_the_nearest():
    t = np.array([[[5, 4, 3, 2, 0, 4, 0, 0, 0, 3.0]]])
    atlas = mg.Volume(np.array([[[1, 2, 2, 2, 0, 0, 0, 0, 0, 0]]]), AFFINE).knowing(label_names={1: "a", 2: "b"})
    table = table_above(t, 1, atlas=atlas)
    assert table["region"].tolist() == ["a", "b", "n/a"]
    np.testing.assert_array_equal(table["region_distance_mm"], [0, 8, np.nan])
    assert table["cluster_regions"][0] == "b (75%); a (25%)"
    assert list(table_above(t, 9, atlas=atlas)) == list(table)


@pytest.fixture(scope="module")
def study():
    rng = np.random.default_rng(0)
    people = pandas.DataFrame({"participant_id": [f"sub-{n:02}" for n in range(20)], "age": rng.integers(20, 70, 20)})
    people["group"] = ["patients", "controls"] * 10
    people["address"] = [f"secret {n}" for n in range(20)]
    maps = rng.normal(size=(20, 6, 8, 10)).astype(np.float32)
    maps[::2, 1:4, 1:4, 1:4] += 2.5
    maps[:, 4, 6, 8] += 0.3 * people["age"]
    volumes = [mg.Volume(own, AFFINE, name=name) for own, name in zip(maps, people["participant_id"], strict=True)]
    options = {"formula": "group + age", "n_permutations": 200, "inference": "extent", "device": "cpu"}
    options |= {"design": people[::-1], "contrasts": {"sick": "patients - controls", "age": "age"}}
    return maps, people, lambda: mg.fmri.group_test(volumes, **options)


@pytest.mark.parametrize("level", [0.01, 0.05, 0.2])
def test_a_saved_result_gives_each_subjects_values_at_any_level(study, tmp_path, level):
    maps, people, test = study
    mg.save(test(), tmp_path)
    assert not any("secret" in file.read_text() for file in [*tmp_path.rglob("*.tsv"), tmp_path / "result.json"])
    listed = mg.fmri.list_clusters(tmp_path, level=level)
    labels = listed["sick/cluster_labels"].data
    np.testing.assert_array_equal(labels > 0, listed["sick/p_fwe"].data <= np.float32(level))
    values = mg.fmri.subject_values(tmp_path, inference="voxel", level=level)
    assert values.attrs == {"against": "group", "is_grouping": True}
    assert values[["subject", "age", "group"]].to_numpy().tolist() == people.iloc[:, :3].to_numpy().tolist()
    rows = listed.tables["sick/clusters"].query("inference == 'voxel'")
    assert len(rows)
    for row in rows.itertuples():
        at_peak = maps[:, int(row.z_mm / 4), int(row.y_mm / 4), int(row.x_mm / 4)]
        np.testing.assert_array_equal(values[subject_values.column_of("voxel", row.cluster, row.subpeak)], at_peak)
        mean = maps[:, labels == row.cluster].mean(axis=1)
        np.testing.assert_allclose(values[f"voxel_{row.cluster}_mean"], mean, atol=1e-6)
    assert mg.fmri.subject_values(tmp_path, contrast="age").attrs == {"against": "age", "is_grouping": False}


def test_a_very_large_study_keeps_the_values_of_its_own_table(study, monkeypatch):
    whole = mg.fmri.subject_values(study[2]())
    monkeypatch.setattr(subject_values, "_MOST_VALUES", 10)
    result = mg.fmri.list_clusters(study[2]())
    assert not result.outputs
    pandas.testing.assert_frame_equal(mg.fmri.subject_values(result), whole)
    with pytest.raises(mg.MedGPUError, match="level of its own table"):
        mg.fmri.subject_values(result, level=0.2)


def test_a_results_atlas_is_saved_and_its_clusters_can_be_measured(study, tmp_path):
    maps, _, test = study
    atlas = mg.regions.atlas(mg.Volume(np.ones((12, 16, 20)), np.diag([2.0, 2, 2, 1])), {1: "all"})
    mg.save(mg.fmri.list_clusters(test(), atlas=atlas), tmp_path)
    assert set(mg.fmri.list_clusters(tmp_path, level=0.1).tables["sick/clusters"]["region"]) == {"all"}
    table = mg.regions.measure(mg.Volume(maps, AFFINE), tmp_path / "sick").tables["regions"].query("label == 1")
    assert set(table["name"]) == {"cluster 1 (all)"}
    np.testing.assert_allclose(table["mean"], mg.fmri.subject_values(tmp_path)["extent_1_mean"], atol=1e-6)
    with pytest.raises(mg.MedGPUError, match="several contrasts"):
        mg.regions.atlas(tmp_path)
    (tmp_path / "voxel_values.npz").write_bytes(b"PK")
    with pytest.raises(mg.MedGPUError, match="cut short"):
        mg.load(tmp_path)


def test_a_subject_test_names_its_clusters():
    bold = np.random.default_rng(0).normal(size=(100, 4, 8, 8))
    bold[:, 2, 4, 4] += 3 * ((np.arange(100) - 3) % 20 >= 10)
    atlas = np.arange(256).reshape(4, 8, 8)
    result = mg.fmri.subject_test(bold, "rest 20, task 20", tr=2, fwhm=0, n_permutations=40, atlas=atlas, device="cpu")
    assert result.tables["clusters"]["region"][0] == f"label {atlas[2, 4, 4]}"
    assert result["cluster_labels"].data[2, 4, 4] == 1


def test_the_left_lateral_region_of_a_real_study_has_a_row(data):
    result = mg.fmri.group_test(
        data("fmri/group_emoreg/contrasts_30.nii.gz"),
        data("fmri/group_emoreg/behaviour.txt"),
        "mean",
        formula="Y_Reappraisal_Success",
        mask=data("fmri/group_emoreg/brain_mask.nii.gz"),
        inference="tfce",
        n_permutations=300,
        atlas=data("anatomy/atlases/schaefer200.nii.gz"),
        device="cpu",
    )
    row = result.tables["clusters"].query("inference == 'tfce' and x_mm < -40").iloc[0]
    assert row["peak"] == pytest.approx(5.3, abs=0.05)
    assert "LH_Default_PFC" in row["region"]
