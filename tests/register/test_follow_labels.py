"""`register.follow`, against a chamber of known size and contours of a real heart."""

import numpy as np
import pandas
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.commands import app
from typer.testing import CliRunner

import napari_medgpu as mg
from napari_medgpu.register.following.frames import walks

RADII = 10 + 2 * np.cos(np.arange(6) * np.pi / 3)
AFFINE = np.diag([1.5, 1.5, 3, 1])


def beat(radii=RADII, depth=15):
    """A bright ball in a wall of even thickness, and its true labels: 1 for the ball and 300 for the wall."""
    z, y, x = np.ix_(2 * (np.arange(depth) - depth // 2), np.arange(-18, 18) + 0.3, np.arange(-19, 19) + 0.2)
    inside = np.reshape(radii, (-1, 1, 1, 1)) - np.sqrt(z**2 + y**2 + x**2)
    values = 0.6 * np.clip(inside / 2 + 0.5, 0, 1) + 0.4 * np.clip(inside / 2 + 2.5, 0, 1)
    values += np.random.default_rng(0).normal(0, 0.01, values.shape)
    labels = np.select([inside > 0, inside > -4], [1, 300])
    return mg.Volume(values.astype(np.float32), AFFINE, tr=0.1, name="beat"), labels


def dice(first, second):
    return 2 * (first & second).sum() / (first.sum() + second.sum())


@pytest.mark.parametrize("depth", [15, 1])
def test_a_chamber_is_followed_and_measured(real_device, depth):
    scan, truth = beat(depth=depth)
    result = mg.register.follow(scan, truth[1], frame=1, device=real_device)
    labels = result["labels"].data
    np.testing.assert_array_equal(labels[1], truth[1])
    assert min(dice(labels[frame] == 1, truth[frame] == 1) for frame in range(6)) > 0.95
    assert result["labels"].tr == 0.1 and result.settings["cycle"] and not result.warnings
    wall = result.tables["volumes"].query("label == 300")
    np.testing.assert_allclose(wall.volume_mm3, (labels == 300).sum(axis=(1, 2, 3)) * 6.75)
    np.testing.assert_allclose(wall.time_s, np.arange(6) / 10)
    ball = result.tables["ejection"].iloc[0]
    assert (ball.end_diastolic_frame, ball.end_systolic_frame) == (0, 3)
    assert ball.ejection_fraction_percent == pytest.approx(100 * (1 - (8 / 12) ** (3 if depth > 1 else 2)), abs=4)


def test_the_kernels_follow_as_the_cpu_does(emulated):
    scan, truth = beat([2.5, 2], 1)
    crop = np.s_[..., 14:22, 15:23]
    found = [mg.register.follow(scan.data[crop], truth[0][crop], frame=0, device=name) for name in (emulated, "cpu")]
    np.testing.assert_array_equal(found[0]["labels"].data, found[1]["labels"].data)


def test_growth_is_no_cycle_unless_the_user_says_so():
    scan, truth = beat([8, 9, 10, 11, 12], 1)
    result = mg.register.follow(scan, truth[2], frame=2, device="cpu")
    assert "ejection" not in result.tables and "set cycle" in result.warnings[0]
    assert result.tables["volumes"].query("label == 1").voxels.is_monotonic_increasing
    assert "ejection" in mg.register.follow(scan, truth[2], frame=2, cycle=True, device="cpu").tables


@given(st.integers(2, 30), st.integers(0, 29), st.booleans())
def test_each_frame_is_reached_once_from_a_neighbour(count, start, cycle):
    start %= count
    forward, backward = walks(count, start, cycle)
    assert sorted([start, *forward, *backward]) == list(range(count))
    steps = np.r_[np.diff([start, *forward]), -np.diff([start, *backward])]
    assert ((steps % count if cycle else steps) == 1).all()


def test_the_command_finds_the_painted_frame_in_another_voxel_order(tmp_path):
    scan, truth = beat(depth=1)
    painted = truth * (np.arange(6) == 2).reshape(-1, 1, 1, 1)
    flip = np.diag([-1.0, 1, 1, 1])
    flip[0, 3] = truth.shape[-1] - 1
    mg.save(scan, tmp_path / "beat.nii")
    mg.save(mg.Volume(painted[..., ::-1].astype(np.float32), AFFINE @ flip), tmp_path / "drawn.nii")
    words = ["follow", tmp_path / "beat.nii", "--labels", tmp_path / "drawn.nii", "-o", tmp_path / "out"]
    ran = CliRunner().invoke(app, [*map(str, words), "--device", "cpu"])
    assert ran.exit_code == 0, ran.output
    np.testing.assert_array_equal(mg.load(tmp_path / "out/labels.nii.gz").data[2], truth[2])
    assert len(pandas.read_csv(tmp_path / "out/volumes.tsv", sep="\t")) == 12


def test_bad_input_is_refused():
    scan, truth = beat(depth=1)
    for series, labels, frame, message in [
        (scan.data[0], truth[0], 0, "needs a 4D image"),
        (scan.knowing(frames="diffusion"), truth[0], 0, "through time"),
        (scan, truth[0], 6, "frames 0 to 5"),
        (scan, truth[0], None, "Give frame"),
        (scan, truth, None, "Choose one"),
        (scan, truth[:3], 0, "has 3 frames"),
        (scan, truth[0, :, 1:], 0, "not on the grid"),
        (scan, 0 * truth[0], 0, "marks nothing"),
        (scan, truth[0] / 2, 0, "no labels"),
        (scan, -truth[0], 0, "no labels"),
        (scan, truth[0] * np.nan, 0, "no labels"),
    ]:
        with pytest.raises(mg.MedGPUError, match=message):
            mg.register.follow(series, labels, frame=frame, device="cpu")


@pytest.mark.parametrize(
    "spoiled", [0, np.nan, np.random.default_rng(0).random((15, 36, 38))], ids=["0", "nan", "noise"]
)
def test_a_frame_of_something_else_fails(spoiled):
    scan, truth = beat(RADII[:2])
    scan.data[1] = spoiled
    with pytest.raises(mg.MedGPUError, match="failed: frame 1 of beat"):
        mg.register.follow(scan, truth[0], frame=0, device="cpu")


def test_a_real_cavity_is_followed_to_the_end_of_systole(real_device, data):
    contours = mg.load(data("anatomy/heart/cine_labels.nii.gz"))
    cine = mg.load(data("anatomy/heart/cine.nii.gz"))
    cavity = contours.data == 1
    result = mg.register.follow(
        cine.with_data(cine.data[[18, 1, 4, 7, 10, 14]]), cavity[18], frame=0, device=real_device
    )
    assert dice(result["labels"].data[3] == 1, cavity[7]) > 0.9
    expected = 100 * (1 - cavity[7].sum() / cavity[18].sum())
    assert result.summary["ejection_fraction_percent_1"] == pytest.approx(expected, abs=5)
