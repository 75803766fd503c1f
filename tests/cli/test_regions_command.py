"""`medgpu regions` and `medgpu list-clusters`."""

from pathlib import Path

import numpy as np
import pandas

import napari_medgpu as mg


def test_from_maps_to_named_clusters_and_their_measures(medgpu):
    maps = np.random.default_rng(0).normal(size=(12, 6, 6, 6)).astype(np.float32)
    maps[:, 4, 3, 2] += 5
    mg.save(mg.Volume(maps, np.eye(4)), "maps.nii")
    mg.save(mg.Volume(np.ones((6, 6, 6)), np.eye(4)), "atlas.nii")
    Path("atlas.tsv").write_text("index\tname\n1\tthe whole\n")
    assert medgpu("group", "maps.nii", "-o", "test", "-n", 100, "--device", "cpu")[0] == 0
    assert medgpu("list-clusters", "test", "--atlas", "atlas.nii", "--level", 0.02, "-o", "named")[0] == 0
    assert pandas.read_csv("named/clusters.tsv", sep="\t")["region"].tolist() == ["the whole"]
    for number, labels in enumerate([["named"], ["2,3,4", "--radius", 0]]):
        assert medgpu("regions", "maps.nii", "--labels", *labels, "-o", f"out{number}")[0] == 0
        np.testing.assert_allclose(pandas.read_csv(f"out{number}/regions.tsv", sep="\t")["mean"], maps[:, 4, 3, 2])
