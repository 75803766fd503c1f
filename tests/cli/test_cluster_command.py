"""`medgpu cluster`: its methods, and the options that go with each."""

import json
from pathlib import Path

import numpy as np
import pandas
import pytest

import napari_medgpu as mg
from napari_medgpu.core.result import Map, Record

GROUPS = np.broadcast_to(np.arange(12) // 4, (5, 6, 12))


@pytest.fixture(autouse=True)
def images(medgpu):
    rng = np.random.default_rng(0)
    for name, values in {
        "t1": 100 + 100 * GROUPS + rng.normal(0, 5, GROUPS.shape),
        "bold": 1000 + rng.normal(0, 10, (20, 3))[:, GROUPS] + rng.normal(size=(20, *GROUPS.shape)),
        "v1": (np.eye(3)[:, GROUPS] + rng.normal(0, 0.05, (3, *GROUPS.shape))) * rng.choice([-1, 1], GROUPS.shape),
    }.items():
        mg.save(mg.Volume(values, np.diag([2, 2, 2, 1])), f"{name}.nii")


@pytest.mark.parametrize(
    ("line", "settings", "file"),
    [
        ("t1.nii --method tissues --smoothness 0.5", {"k": 3, "smoothness": 0.5}, "membership_3.nii.gz"),
        ("bold.nii --method parcels -k 3 --connected", {"connected": True}, "time_courses.tsv"),
        ("v1.nii --method directions -k 3 --position-weight 0.01", {"position_weight": 0.01}, "direction.nii.gz"),
        ("bold.nii --method compress -k 3 --components 1", {"components": 1}, "reconstruction.nii.gz"),
        ("t1.nii bold.nii --method sweep -k 2-4,6 --samples 99", {"k": [2, 3, 4, 6], "samples": 99}, "sweep.tsv"),
        ("bold.nii -k 3 --metric correlation --init lbg", {"metric": "correlation", "init": "lbg"}, "clusters.tsv"),
        ("t1.nii -k 3 --assignment kd-tree", {"k": 3}, "clusters.tsv"),
    ],
)
def test_each_method_finds_the_groups_and_writes_its_files(medgpu, real_device, line, settings, file):
    assert medgpu(f"cluster {line} -o out --device {real_device}").code == 0
    labels = mg.load("out/labels.nii.gz").data
    assert len(np.unique(labels)) == len(np.unique(labels * 3 + GROUPS)) == 3
    assert pandas.read_csv("out/clusters.tsv", sep="\t")["volume_mm3"].tolist() == [960] * 3
    assert json.loads(Path("out/result.json").read_text())["settings"].items() >= settings.items()
    assert Path("out", file).exists()


def test_saved_centres_label_new_data_inside_a_thresholded_mask(medgpu):
    assert medgpu("cluster t1.nii -k 3 -o fitted").code == 0
    mg.save(mg.Volume(np.array([[[310, 20, 190, 90]]], np.int16), np.eye(4)), "new.nii")
    assert medgpu("cluster new.nii --centres fitted --mask new.nii --mask-above 50 -o out").code == 0
    assert mg.load("out/labels.nii.gz").data.ravel().tolist() == [3, 0, 2, 1]
    assert "is an input" in medgpu("cluster new.nii --centres fitted -o ./fitted/").err


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("t1.nii", "-k is missing"),
        ("t1.nii -k three", "a whole number"),
        ("t1.nii -k 2-5", "--method sweep"),
        ("t1.nii -k -1", "k must be"),
        ("t1.nii -k 5-2 --method sweep", "rising range"),
        ("t1.nii -k 2,,3 --method sweep", "rising range"),
        ("t1.nii -k 3 --method ward", "--method must be one of"),
        ("t1.nii -k 3 --connected", "--connected does not go with --method kmeans"),
        ("t1.nii --method tissues --position-weight 0", "--position-weight does not go with --method tissues"),
        ("t1.nii --method tissues --centres gone", "--centres does not go with --method tissues"),
        ("t1.nii -k 3 --centres gone", "-k does not go with --centres"),
        ("t1.nii --centres gone", "gone"),
        ("t1.nii -k 3 --mask-above 1", "Add --mask"),
        ("t1.nii -k 3 --mask t1.nii --mask-above 999", "t1 above 999 is empty"),
        ("t1.nii -k 3 --method parcels", "needs a 4D image"),
        ("bold.nii -k 3 --method directions", "need three"),
    ],
)
def test_a_fault_is_one_line_and_writes_nothing(medgpu, line, message):
    code, _, err = medgpu(f"cluster {line} -o out")
    assert code == 2 and err.count("\n") == 1 and message in err and not Path("out").exists()


def test_directions_are_taken_from_a_fits_folder(medgpu):
    axes = mg.load("v1.nii")
    maps = [
        Map(axes.map_of(axes.data[0], "fa"), "scalar", ""),
        Map(axes.map_of(axes.data, "direction"), "direction", ""),
    ]
    mg.save(Record("dmri.fit").result(axes, maps, device="cpu"), "fit")
    assert medgpu("cluster fit --method directions -k 3 -o out").code == 0
    labels = mg.load("out/labels.nii.gz").data
    assert len(np.unique(labels)) == len(np.unique(labels * 3 + GROUPS)) == 3
