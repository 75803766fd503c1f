"""Densities, connectomes and profiles, against brute force and MRtrix3; and from scans to a group test."""

import numpy as np
import pandas
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage
from scipy.spatial.transform import Rotation
from support import fibres
from support.commands import app
from typer.testing import CliRunner

import napari_medgpu as mg

X, Y, Z = fibres.positions()


def wanderers(rng, count=12):
    """Random walks that leave a small oblique grid and come back, with a lone point and an empty line."""
    affine = np.eye(4)
    affine[:3, :3] = Rotation.random(rng=rng).as_matrix() * (2, -3, 2.5)
    affine[:3, 3] = -affine[:3, :3] @ (2.5, 2, 1.5)
    walks = [rng.normal(0, 3, (length, 3)).cumsum(axis=0) for length in (1, 0, *rng.integers(2, 12, count))]
    return mg.Streamlines(walks), mg.Volume(rng.integers(1, 5, (4, 5, 6)) * (rng.random((4, 5, 6)) < 0.2), affine)


def check_density(seed, device):
    lines, grid = wanderers(np.random.default_rng(seed))
    centres = np.indices(grid.shape)[::-1].reshape(3, -1).T
    expected = np.zeros(len(centres))
    for line in filter(len, lines):
        index = (line - grid.affine[:3, 3]) @ np.linalg.inv(grid.affine[:3, :3]).T
        steps = np.diff(index, axis=0, append=index[-1:]) + 1e-12
        times = np.sort([(centres[:, None] + side - index) / steps for side in (-0.5, 0.5)], axis=0)
        expected += (times[0].max(axis=2).clip(0) < times[1].min(axis=2).clip(None, 1)).any(axis=1)
    np.testing.assert_array_equal(mg.tracts.density(lines, like=grid, device=device)["density"].data.ravel(), expected)


def check_connectome(seed, device):
    lines, atlas = wanderers(np.random.default_rng(seed), 40)
    centres = fibres.positions(atlas.shape, atlas.affine).reshape(3, -1).T
    labels = atlas.data.ravel()
    expected = np.zeros((5, 5), int)
    for line in filter(len, lines):
        ends = []
        for end in line[[0, -1]]:
            index = np.rint(np.linalg.solve(atlas.affine, [*end, 1])[2::-1]).astype(int)
            own = atlas.data[tuple(index)] if ((index >= 0) & (index < atlas.shape)).all() else 0
            distances = np.where(labels > 0, np.linalg.norm(centres - end, axis=1), np.inf)
            ends.append(own or labels[distances.argmin()] * (distances.min() < 4))
        expected[min(ends), max(ends)] += 1
    table = mg.tracts.connectome(lines, atlas, device=device).tables["connectome"]
    np.testing.assert_array_equal(table["streamlines"], expected[table["label_a"], table["label_b"]])
    np.testing.assert_allclose(table["share"], table["streamlines"] / 41)


@pytest.mark.parametrize("check", [check_density, check_connectome])
def test_counts_equal_brute_force(device, check):
    check(0, device)


@pytest.mark.parametrize("check", [check_density, check_connectome])
@given(seed=st.integers(0, 2**32 - 1))
def test_counts_equal_brute_force_for_any_lines(check, seed):
    check(seed, "cpu")


def test_a_connectome_equals_mrtrix3s(data, real_device):
    folder = data("tracts/phantoms/sift")
    matrix = mg.tracts.connectome(folder / "tracks.tck", folder / "parc.mif", device=real_device).tables["matrix"]
    np.testing.assert_array_equal(np.triu(matrix.iloc[:, 2:]), np.loadtxt(folder / "connectome.csv"))


def test_a_bundles_mean_is_tcksamples(data):
    folder = data("tracts/files")
    result = mg.tracts.measure(folder / "mrtrix_tracks.tck", folder / "mrtrix_fa.mif")
    assert result.summary["mean"] == pytest.approx(np.loadtxt(folder / "mrtrix_mean.csv").mean(), rel=0.01)


def arcs(rng, count=60):
    """Half circles of radius 10 about the z axis, through positive y, with uneven points and in both directions."""
    lines = []
    for _ in range(count):
        angles = np.r_[0, np.sort(rng.uniform(0, np.pi, 80)), np.pi]
        line = np.column_stack([10 * np.cos(angles), 10 * np.sin(angles), np.full(82, rng.normal())])
        lines.append(line[:: rng.choice([-1, 1])])
    return lines


def test_a_profile_runs_one_way_and_gives_a_stray_line_little_weight():
    lines = arcs(np.random.default_rng(0))
    result = mg.tracts.profile(mg.Streamlines(lines), mg.Volume(X, fibres.AFFINE), nodes=21)
    table = result.tables["profile"]
    np.testing.assert_allclose(table["mean"], -10 * np.cos(np.linspace(0, np.pi, 21)), atol=0.02)
    np.testing.assert_allclose(table["distance_mm"], np.linspace(0, 10 * np.pi, 21), atol=0.1)
    assert result.summary["course"] == "from left to right" and not result.warnings
    stray = mg.Streamlines([*lines, lines[0] - (0, 12, 0)])
    middle = mg.tracts.profile(stray, mg.Volume(Y, fibres.AFFINE), nodes=21).tables["profile"]["mean"][10]
    assert 10 - middle < 12 / 61 / 4


def test_a_profile_of_a_sample_tells_how_many_streamlines_there_were(monkeypatch):
    monkeypatch.setattr("napari_medgpu.tracts.bundles._MOST_PROFILED", 25)
    lines = mg.Streamlines(arcs(np.random.default_rng(0)))
    summary = mg.tracts.profile(lines, mg.Volume(X, fibres.AFFINE)).summary
    assert (summary["streamlines"], summary["used"]) == (60, 25)
    assert summary["core_length_mm"] == pytest.approx(10 * np.pi, abs=0.2)


def test_a_mean_is_by_length_and_leaves_out_voxels_without_data():
    lines = mg.Streamlines([[(-10, 0, 0), (-9.9, 0, 0), (-9.8, 0, 0), (10, 0, 0)]])
    assert mg.tracts.measure(lines, mg.Volume(X + 5, fibres.AFFINE)).summary["mean"] == pytest.approx(5)
    result = mg.tracts.measure(lines, mg.Volume(np.where(X > 0, np.nan, 3), fibres.AFFINE))
    assert result.summary["mean"] == pytest.approx(3) and "only 55%" in result.warnings[0]


@given(st.integers(0, 10**6))
def test_a_short_lines_mean_is_scipys_interpolation_at_its_middle(seed):
    rng = np.random.default_rng(seed)
    values = rng.normal(size=rng.integers(2, 6, 3))
    affine = np.eye(4)
    affine[:3] = np.c_[Rotation.random(random_state=rng).as_matrix() * rng.uniform(1, 3, 3), rng.normal(size=3)]
    place = rng.uniform(-0.45, np.array(values.shape) - 0.55)
    middle = affine[:3] @ [*place[::-1], 1]
    result = mg.tracts.measure(mg.Streamlines([[middle - 0.01, middle + 0.01]]), mg.Volume(values, affine))
    expected = ndimage.map_coordinates(values, place[:, None], order=1, mode="nearest").item()
    assert result.summary["mean"] == pytest.approx(expected, abs=1e-4)


def test_bad_input_is_refused_or_named():
    lines = mg.Streamlines(arcs(np.random.default_rng(0), 3))
    far = mg.Volume(1 + (X > 0), fibres.AFFINE + 900 * np.eye(4, k=3))
    for call, message in (
        (lambda: mg.tracts.density(lines), "records no grid"),
        (lambda: mg.tracts.connectome(lines, far), "wholly outside"),
        (lambda: mg.tracts.connectome(lines, mg.Volume(1 * (X > 0), fibres.AFFINE)), "needs 2 to"),
        (lambda: mg.tracts.measure(mg.Streamlines([]), far), "holds no streamlines"),
        (lambda: mg.tracts.profile(lines, fibres.fods(fibres.ring())), "Give a 3D map"),
    ):
        with pytest.raises(mg.MedGPUError, match=message):
            call()
    tangle = mg.Streamlines(np.random.default_rng(0).uniform(-4, 4, (50, 2, 3)) * (4, 3, 1))
    assert "same two ends" in mg.tracts.profile(tangle, mg.Volume(X, fibres.AFFINE)).warnings[0]


def medgpu(*words):
    outcome = CliRunner().invoke(app, list(map(str, words)))
    assert outcome.exit_code == 0, outcome.output


def test_commands_go_from_a_scan_to_a_bundles_fa(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    mg.save(fibres.scan(fibres.cross(), noise=5), "dwi.nii.gz")
    mg.save(mg.Volume(1 * (X < -17) + 2 * (X > 17) + 3 * (Y > 11) * (abs(X) < 9), fibres.AFFINE), "ends.nii.gz")
    medgpu("deconvolve", "dwi.nii.gz", "-o", "fods")
    medgpu("fit", "tensor", "dwi.nii.gz", "-o", "tensor")
    medgpu("track", "fods", "-o", "bundle", "--seeds", "-15,0,0,2", "--waypoint", "20,0,0,4", "-n", 200)
    medgpu("track", "fods/fod.nii.gz", "-o", "all", "-n", 200, "--no-store", "--labels", "ends.nii.gz")
    medgpu("track", "fods", "-o", "peaks", "-n", 50, "--method", "peaks")
    medgpu("density", "bundle/tracks.tck", "-o", "density")
    medgpu("connectome", "bundle", "--labels", "ends.nii.gz", "-o", "connectome")
    medgpu("profile", "bundle", "--image", "tensor/fa.nii.gz", "-o", "profile")
    medgpu("bundle", "bundle", "--image", "tensor/fa.nii.gz", "-o", "mean")
    np.testing.assert_array_equal(mg.load("density")["density"].data, mg.load("bundle")["density"].data)
    assert mg.load("connectome").tables["matrix"]["2"][0] > 0.7 * len(mg.load("bundle/tracks.tck")) > 30
    fa = mg.load("profile").tables["profile"]["mean"]
    assert fa[10] == pytest.approx(0.836, abs=0.01) and fa[50] < 0.55 < mg.load("mean").summary["mean"] < fa[10]


def test_a_batch_gives_tables_that_the_group_test_takes(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for subject in range(6):
        fluid = (0.1 + 0.3 * (subject % 2) + 0.01 * subject) * (X > 11) * (abs(Y) < 7)
        bundle = fibres.cross()[0][0], 1.0 * (abs(Y) < 3 + 2 * (subject // 2))
        scan = fibres.scan([bundle], (1000,), fluid=fluid * bundle[1], noise=5)
        mg.save(scan, f"study/sub-0{subject}/dwi/sub-0{subject}_dwi.nii.gz")
    mg.save(mg.Volume(1 * (X < -17) + 2 * (X > 17), fibres.AFFINE), "ends.nii.gz")
    design = pandas.DataFrame({"participant_id": [f"sub-0{n}" for n in range(6)][::-1], "wet": [1, 0] * 3})
    design.to_csv("participants.tsv", sep="\t", index=False)
    medgpu("batch", "study", "-o", "profiles", "--run", "fit tensor, track -n 40, profile --image @md --nodes 10")
    medgpu("group", "profiles", "-o", "test", "--design", "participants.tsv", "--formula", "wet", "--contrast", "wet")
    (table,) = (own for name, own in mg.load("test").tables.items() if name.endswith("regions"))
    assert table["t"][8:].min() > 10 > table["t"][:7].abs().max()
    medgpu(
        "batch",
        "study",
        "-o",
        "joined",
        "--run",
        "deconvolve, track -n 100 --mask auto, connectome --labels ends.nii.gz",
    )
    counts = pandas.read_csv("joined/connectome.tsv", sep="\t").query("label_a < label_b")["streamlines"]
    result = mg.fmri.group_test("joined", device="cpu")
    assert result.tables["regions"].set_index("label")["effect"]["1_2"] == pytest.approx(counts.mean())
    medgpu("batch", "study", "-o", "lines", "--run", "deconvolve, track -n 20")
    assert len(list(tmp_path.glob("lines/sub-*/dwi/*.tck"))) == 6
