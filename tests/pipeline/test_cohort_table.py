"""`regions` as a batch step, and its table in a group test."""

from pathlib import Path

import numpy as np
import pandas
import pytest

import napari_medgpu as mg
from napari_medgpu.cli import main


def test_a_cohort_gets_one_table_that_follows_its_names_and_can_be_tested(batch):
    maps = np.random.default_rng(0).normal(3, 1, (6, 2, 4, 4)).astype(np.float32)
    labels = np.repeat([1, 2], 16).reshape(2, 4, 4)
    Path("maps").mkdir()
    for number, values in enumerate(maps):
        mg.save(mg.Volume(values, np.eye(4)), f"maps/sub-{number}_cope.nii")
    Path("maps/sub-9_cope.nii").write_text("damaged")
    mg.save(mg.Volume(labels, np.eye(4)), "atlas.nii")
    for name in "low", "=renamed":
        Path("atlas.csv").write_text(f"index,name\n1,{name}\n2,high\n")
        assert batch("maps", "--run", "regions --labels atlas.nii").code == 1
    assert "6 done before" in batch("maps", "--run", "regions --labels atlas.nii").out
    table = pandas.read_csv("out/regions.tsv", sep="\t")
    assert table["subject"].tolist() == [f"sub-{number // 2}" for number in range(12)]
    assert table["name"][0] == "'=renamed"
    np.testing.assert_allclose(table["mean"], maps.mean(axis=(2, 3)).ravel(), rtol=1e-6)
    with pytest.raises(SystemExit) as stop:
        main(["group", "out/regions.tsv", "-o", "tested", "--device", "cpu"])
    assert not stop.value.code
    np.testing.assert_allclose(mg.load("tested").tables["regions"]["effect"], maps.mean(axis=(0, 2, 3)), rtol=1e-6)

    Path("out/regions.tsv").write_text("mine")
    assert "no batch wrote" in batch("maps", "--run", "regions --labels atlas.nii").err
