"""Streamlines, and their files, against nibabel and trx-python."""

import json
import struct
import zipfile

import nibabel
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.transform import Rotation
from support.commands import app
from typer.testing import CliRunner

import napari_medgpu as mg

SUFFIXES = [".tck", ".trk", ".trx"]
seeds = st.integers(0, 2**32 - 1)


def random_lines(seed, count=6, *, least=0, values=False):
    """On an oblique grid of any handedness, which some of the points lie outside of."""
    rng = np.random.default_rng(seed)
    affine = np.eye(4)
    affine[:3, :3] = Rotation.random(rng=rng).as_matrix() * rng.uniform(0.5, 3, 3) * rng.choice([-1, 1], 3)
    affine[:3, 3] = rng.normal(0, 50, 3)
    lines = [rng.normal(0, 60, (length, 3)) for length in rng.integers(least, 9, count)]
    points = sum(map(len, lines))
    named = {
        "per_line": {"weight": rng.random(count, np.float32), "colour": rng.random((count, 3), np.float32)},
        "per_point": {"fa": rng.random(points, np.float32)},
    }
    return mg.Streamlines(lines, grid=mg.Volume(np.zeros(rng.integers(2, 9, 3)), affine), **(named if values else {}))


@pytest.mark.parametrize("suffix", SUFFIXES)
@given(seed=seeds, count=st.integers(0, 12))
def test_a_round_trip_keeps_the_points_the_values_and_the_grid(tmp_path, suffix, seed, count):
    lines = random_lines(seed, count, values=suffix != ".tck")
    mg.save(lines, tmp_path / f"a{suffix}")
    again = mg.load(tmp_path / f"a{suffix}")
    np.testing.assert_array_equal(again.offsets, lines.offsets)
    np.testing.assert_allclose(again.points, lines.points, rtol=0, atol=2e-4 if suffix == ".trk" else 0)
    np.testing.assert_equal([again.per_line, again.per_point], [lines.per_line, lines.per_point])
    np.testing.assert_allclose(again.grid.affine, lines.grid.affine, atol=1e-5)
    assert again.grid.shape == lines.grid.shape


@pytest.mark.parametrize("suffix", SUFFIXES[:2])
@given(seed=seeds)
def test_nibabel_and_we_put_each_others_points_in_the_same_place(tmp_path, suffix, seed):
    lines = random_lines(seed, least=1, values=suffix == ".trk")
    mg.save(lines, tmp_path / f"ours{suffix}")
    theirs = nibabel.streamlines.load(tmp_path / f"ours{suffix}")
    np.testing.assert_allclose(theirs.streamlines.get_data(), lines.points, atol=1e-3)
    if suffix == ".trk":
        np.testing.assert_array_equal(theirs.tractogram.data_per_streamline["colour"], lines.per_line["colour"])
        theirs.header["voxel_order"] = "LPS"  # which need not be the affine's
    nibabel.streamlines.save(theirs, tmp_path / f"theirs{suffix}")
    np.testing.assert_allclose(mg.load(tmp_path / f"theirs{suffix}").points, lines.points, atol=1e-3)


def test_trx_python_reads_our_file_and_we_its(tmp_path):
    trx = pytest.importorskip("trx.trx_file_memmap", reason="trx-python is not installed")
    own = random_lines(1, least=1, values=True)
    lines = mg.Streamlines(own.points, own.offsets, per_line=own.per_line, groups={"left": [0, 4]}, grid=own.grid)
    mg.save(lines, tmp_path / "ours.trx")
    theirs = trx.load(str(tmp_path / "ours.trx"))
    np.testing.assert_array_equal(theirs.streamlines[4], lines[4])
    trx.save(theirs, str(tmp_path / "theirs.trx"), zipfile.ZIP_DEFLATED)
    theirs.close()
    again = mg.load(tmp_path / "theirs.trx")
    np.testing.assert_array_equal(again.points, lines.points)
    assert again.groups["left"].tolist() == [0, 4] and again[[4, 2]].groups["left"].tolist() == [0]


@pytest.mark.parametrize("name", ["mrtrix_tracks.tck", "tract.SLF1_R.tck", "tract.IFOF_R.trk", "spirals.trk"])
def test_other_programs_files_open_as_in_nibabel(data, name):
    file = data(f"tracts/files/{name}")
    np.testing.assert_allclose(mg.load(file).points, nibabel.streamlines.load(file).streamlines.get_data(), atol=1e-4)


def test_early_trx_files_open_whole(data):
    with pytest.warns(mg.MedGPUWarning, match="does not record where"):
        twin = mg.load(data("tracts/files/colby.trk"))
    np.testing.assert_allclose(mg.load(data("tracts/files/colby.trx")).points, twin.points, atol=0.07)
    with pytest.warns(mg.MedGPUWarning, match="counts 459 streamlines, but it holds 460"):
        assert len(mg.load(data("tracts/files/dpsv.trx")).per_line["DataSetID"]) == 460


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_a_file_that_is_cut_anywhere_is_refused(tmp_path, suffix):
    file = tmp_path / f"cut{suffix}"
    mg.save(random_lines(0, 3, least=1), file)
    content = file.read_bytes()
    for length in {*range(0, len(content), 37), *range(len(content) - 150, len(content))}:
        file.write_bytes(content[:length])
        with pytest.raises(mg.MedGPUError, match=f"cut{suffix} is (truncated|empty|no )"):
            mg.load(file)


@pytest.mark.filterwarnings("ignore::napari_medgpu.MedGPUWarning")
@pytest.mark.parametrize("suffix", SUFFIXES)
@given(seed=seeds)
def test_damaged_bytes_give_streamlines_or_a_message(tmp_path, suffix, seed):
    file = tmp_path / f"damaged{suffix}"
    mg.save(random_lines(seed, values=suffix != ".tck"), file)
    whole = np.fromfile(file, np.uint8)
    rng = np.random.default_rng(seed)
    for _ in range(10):
        content = whole.copy()
        content[rng.integers(len(content), size=4)] = rng.integers(256, size=4)
        content.tofile(file)
        try:
            assert np.isfinite(mg.load(file).points).all()
        except mg.MedGPUError as error:
            assert file.name in str(error)


def test_headers_that_claim_too_much_are_refused(tmp_path):
    for suffix in SUFFIXES:
        mg.save(random_lines(0, least=1), tmp_path / f"a{suffix}")
    trk = (tmp_path / "a.trk").read_bytes()
    most = struct.pack("<i", 2**31 - 1)
    (tmp_path / "count.tck").write_bytes((tmp_path / "a.tck").read_bytes().replace(b"count: 6", b"count: 9"))
    (tmp_path / "count.trk").write_bytes(trk[:988] + most + trk[992:])
    (tmp_path / "points.trk").write_bytes(trk[:1000] + most + trk[1004:])
    with zipfile.ZipFile(tmp_path / "a.trx") as source, zipfile.ZipFile(tmp_path / "points.trx", "w") as target:
        for name in source.namelist():
            lie = json.dumps(json.loads(source.read("header.json")) | {"NB_VERTICES": 10**14})
            target.writestr(name, lie if name == "header.json" else source.read(name))
    for name in "count.tck", "count.trk", "points.trk", "points.trx":
        with pytest.raises(mg.MedGPUError, match=f"{name} is truncated or damaged: .* claims"):
            mg.load(tmp_path / name)


def test_what_a_format_cannot_hold_is_said_and_nothing_is_replaced(tmp_path):
    with pytest.warns(mg.MedGPUWarning, match="no place for weight, colour, fa"):
        mg.save(random_lines(0, values=True), tmp_path / "a.tck")
    for suffix in SUFFIXES[1:]:
        (tmp_path / f"a{suffix}").write_text("earlier")
        with pytest.raises(mg.MedGPUError, match="cannot hold the name"):
            mg.save(mg.Streamlines([[(0, 0, 0)]], per_line={"../" * 9: [1]}), tmp_path / f"a{suffix}")
        assert (tmp_path / f"a{suffix}").read_text() == "earlier"
    with pytest.raises(mg.MedGPUError, match="End the name with"):
        mg.save(random_lines(0), tmp_path / "a.nii")


@pytest.mark.parametrize(
    ("arguments", "named", "message"),
    [
        ([[[(0, 0)]]], {}, r"\(n, 3\) array"),
        ([[[(0, 0, np.nan)]]], {}, "NaN"),
        ([np.zeros((4, 3)), [0, 3, 2, 4]], {}, "offsets"),
        ([[[(0, 0, 0)]]], {"per_point": {"fa": [1, 2]}}, "a row for each point"),
        ([[[(0, 0, 0)]]], {"groups": {"left": [1]}}, "indices"),
    ],
)
def test_unfit_arrays_are_refused(arguments, named, message):
    with pytest.raises(mg.MedGPUError, match=message):
        mg.Streamlines(*arguments, **named)


@given(seed=seeds)
def test_lengths_and_equal_steps_are_those_of_each_line_alone(seed):
    lines = random_lines(seed)
    for line, length, nodes in zip(lines, lines.lengths_mm, lines.resampled(7), strict=True):
        along = np.append(0, np.cumsum(np.linalg.norm(np.diff(line, axis=0), axis=1)))
        assert length == pytest.approx(along[-1], rel=1e-5)
        for axis in range(3):
            expected = np.interp(np.linspace(0, length, 7), along, line[:, axis]) if len(line) else np.nan
            np.testing.assert_allclose(nodes[:, axis], expected, atol=1e-3)


def test_streamlines_go_where_an_image_does(tmp_path):
    z, y, x = np.indices((24, 24, 24))
    blob = mg.Volume(np.exp(-((x - 9) ** 2 + (y - 12) ** 2 + (z - 14) ** 2) / 2), np.eye(4))
    matrix = np.eye(4)
    matrix[:3, 3] = -2, 1, 0
    bend = np.stack([np.sin(y / 8), np.cos(z / 8), 2 * np.sin(x / 9)])
    transform = mg.Transform.deformable(matrix, bend, np.eye(4), fixed=blob, moving=blob)
    moved = mg.register.apply(blob, transform, device="cpu").data
    mg.save(transform, tmp_path / "warp.h5")
    mg.save(mg.Streamlines([[(9, 12, 14)]], per_line={"weight": [2.0]}), tmp_path / "in.trx")
    for source, target, *flags in ("in.trx", "out.trk"), ("out.trk", "back.trx", "--inverse"):
        files = [str(tmp_path / name) for name in (source, target, "warp.h5")]
        assert CliRunner().invoke(app, ["apply", *files[:2], "--transform", files[2], *flags]).exit_code == 0
    centre = [(moved * axis).sum() / moved.sum() for axis in (x, y, z)]
    np.testing.assert_allclose(mg.load(tmp_path / "out.trk")[0], [centre], atol=0.05)
    back = mg.load(tmp_path / "back.trx")
    np.testing.assert_allclose(back[0], [(9, 12, 14)], atol=0.01)
    assert back.per_line["weight"].tolist() == [2]
    with pytest.raises(mg.MedGPUError, match="outside the image that the transform starts from"):
        mg.register.apply(mg.Streamlines([[(90, 0, 0)]]), transform)
