"""Preprocessing and real time with their defaults, through saved files and the commands, from a known truth."""

import json

import numpy as np
import pytest
from scipy import ndimage, signal, stats

import napari_medgpu as mg
from napari_medgpu.cli import main

EVENTS = "rest 20, task 20"
SHAPE = 10, 20, 20


def medgpu(*words):
    with pytest.raises(SystemExit, match="0"):
        main([*map(str, words), "--device", "cpu"])


def scan(path, voxel_mm, tr, volumes):
    """A head in slow noise, in which a ball responds to the task. Returns the distance from that, in voxels."""
    random = np.random.default_rng(0)
    radius = sum(axis**2 for axis in np.ix_(*(np.linspace(-1, 1, n) for n in SHAPE)))
    texture = ndimage.gaussian_filter(random.normal(size=SHAPE), 1.2)
    head = ndimage.gaussian_filter((radius < 0.7) * (1000 + 200 * texture / texture.std()), 0.7)
    distance = np.linalg.norm(np.indices(SHAPE).T - (5, 10, 7), axis=-1).T
    times = tr * np.arange(volumes)
    response = np.convolve(times % 40 >= 20, tr * stats.gamma.pdf(times, 6))[:volumes]
    kept = np.exp(-tr / 6)
    slow = signal.lfilter([np.sqrt(1 - kept**2)], [1, -kept], random.normal(size=(volumes, *SHAPE)), axis=0)
    noise = 5 * random.normal(size=slow.shape) + 5 * slow
    data = 30 + head + noise + 25 * np.multiply.outer(response, distance < 1.8)
    mg.save(mg.Volume(np.float32(data), np.diag([voxel_mm] * 3 + [1]), tr=tr), path)
    return distance


def found_only_the_ball(folder, distance):
    t = mg.load(folder / "t.nii.gz")
    beyond = abs(t.data) > t.known.meaning.threshold
    return beyond[distance < 1.5].all() and not beyond[distance > 4.5].any()


@pytest.mark.parametrize(("voxel_mm", "tr", "volumes"), [(3, 0.8, 200), (0.4, 2, 80)], ids=["human", "mouse"])
def test_the_saved_live_map_shows_the_activity_and_nothing_else(voxel_mm, tr, volumes, tmp_path):
    distance = scan(tmp_path / "bold.nii", voxel_mm, tr, volumes)
    medgpu("realtime", tmp_path / "bold.nii", "--events", EVENTS, "--no-wait", "-o", tmp_path / "live")
    assert found_only_the_ball(tmp_path / "live", distance)


def test_a_run_is_smoothed_once_however_often_it_is_preprocessed_and_replayed(tmp_path):
    distance = scan(tmp_path / "bold.nii", 3, 2, 80)
    medgpu("preprocess", tmp_path / "bold.nii", "-o", tmp_path / "once")
    medgpu("preprocess", tmp_path / "once/bold.nii.gz", "-o", tmp_path / "twice")
    once, twice = (mg.load(tmp_path / name / "bold.nii.gz") for name in ("once", "twice"))
    np.testing.assert_array_equal(twice.data, once.data)
    medgpu("realtime", tmp_path / "twice/bold.nii.gz", "--events", EVENTS, "--no-wait", "-o", tmp_path / "live")
    assert json.loads((tmp_path / "live/result.json").read_text())["settings"]["fwhm"] == 0
    assert found_only_the_ball(tmp_path / "live", distance)
