"""Tracking in fibres whose course is known."""

import doctest
import importlib

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import spatial, stats
from scipy.spatial.transform import Rotation
from support import fibres

import napari_medgpu as mg
from napari_medgpu.cli import main
from napari_medgpu.core import harmonics, phantom

CROSS = fibres.fods(fibres.cross())
X, Y, Z = fibres.positions()
LEFT = (-15, 0, 0, 2)


def image(values, name="region"):
    return mg.Volume(values, fibres.AFFINE, name=name)


def lines_of(source, seeds=LEFT, device="cpu", **options):
    return mg.tracts.track(source, seeds, **{"count": 60} | options, device=device).outputs["tracks"]


def peaks(bundles):
    return image(np.concatenate([(0.8 - 0.1 * n) * axes * amount for n, (axes, amount) in enumerate(bundles)]))


def write_bedpostx(folder, bundles, affine=fibres.AFFINE, spread=0.05, samples=12):
    """Its angles are along the voxel axes, with the first reversed if the determinant is positive."""
    rng = np.random.default_rng(0)
    for n, (axes, amount) in enumerate(bundles, 1):
        along_voxels = np.einsum("ab,b...->a...", np.linalg.inv(affine[:3, :3]), axes)
        along_voxels[0] *= -np.sign(np.linalg.det(affine))
        x, y, z = along_voxels[:, None] + rng.normal(0, spread / 2, (3, samples, *fibres.SHAPE))
        maps = {"th": np.arctan2(np.hypot(x, y), z), "ph": np.arctan2(y, x), "f": 0.4 * amount + 0 * x}
        for name, values in maps.items():
            mg.save(mg.Volume(values, affine), folder / f"merged_{name}{n}samples.nii.gz")
        mg.save(mg.Volume(2 * along_voxels, affine), folder / f"dyads{n}.nii.gz")
        mg.save(mg.Volume(0.4 * amount, affine), folder / f"mean_f{n}samples.nii.gz")
    return folder


@pytest.mark.parametrize(
    "source", [fibres.fods(fibres.ring()), fibres.fods(fibres.ring(), order=10), peaks(fibres.ring())]
)
def test_deterministic_lines_keep_to_a_circle(device, source):
    lines = lines_of(source, (9, 0, 0, 1), device, count=4, method="deterministic", step=0.1, max_length=30)
    assert len(lines) >= 3
    for line in lines:
        radii = np.hypot(line[:, 0], line[:, 1])
        np.testing.assert_allclose(np.ptp(radii), 30 * 0.1 / (2 * 9), atol=0.05)  # the drift of Euler's method
        assert np.ptp(line[:, 2]) < 0.02
    np.testing.assert_allclose(lines.lengths_mm, 30, atol=0.02)


@pytest.mark.parametrize("source", [CROSS, peaks(fibres.cross())])
def test_deterministic_lines_go_straight_through_a_crossing_to_the_edges(device, source):
    lines = lines_of(source, device=device, count=6, method="deterministic")
    assert len(lines) >= 5
    for line in lines:
        np.testing.assert_allclose(np.sort(line[[0, -1], 0]), [-21, 21], atol=0.21)
        assert np.ptp(line[:, 1:], axis=0).max() < 0.05


def test_ifod2_draws_a_step_by_the_geometric_mean_of_the_amplitudes_along_its_arc():
    lobe = fibres.fods([(np.reshape([1.0, 0, 0], (3, 1, 1, 1)), 1)]).data
    uniform = mg.Volume(np.broadcast_to(lobe, (45, 31, 31, 31)), np.eye(4))
    lines = lines_of(uniform, (15, 15, 15, 0), count=4000, step=1, min_length=0, max_length=1, cutoff=0.2)
    found = np.array([abs(line[1, 0] - line[0, 0]) for line in lines])

    rng = np.random.default_rng(0)
    headings = rng.normal(size=(40_000, 3))
    headings /= np.linalg.norm(headings, axis=1, keepdims=True)
    headings = headings[headings[:, 0] ** 8 > 0.2][:, None]
    sides = np.cross(headings, rng.normal(size=(len(headings), 60, 3)))
    sides /= np.linalg.norm(sides, axis=2, keepdims=True)
    turns = np.arccos(rng.uniform(np.cos(np.pi / 4), 1, sides.shape[:2]))
    heights = np.array(
        [(np.cos(turns * t) * headings[..., 0] + np.sin(turns * t) * sides[..., 0]) ** 8 for t in (1 / 3, 2 / 3, 1)]
    )
    chances = (heights[0] * heights[1] * np.sqrt(heights[2])) ** (1 / 3) * (heights > 0.2).all(axis=0)
    drawn = (chances.cumsum(axis=1) < rng.random((len(chances), 1)) * chances.sum(axis=1, keepdims=True)).sum(axis=1)
    advances = np.abs(np.sin(turns) * headings[..., 0] + (1 - np.cos(turns)) * sides[..., 0]) / turns
    assert len(found) == 4000 and stats.ks_2samp(found, advances[np.arange(len(drawn)), drawn]).pvalue > 0.01


@pytest.mark.parametrize("kind", ["fods", "samples"])
def test_the_kernels_give_the_cpus_probabilistic_lines(device, kind, tmp_path):
    source = CROSS if kind == "fods" else write_bedpostx(tmp_path, fibres.cross()[:1])
    options = {"count": 7, "stop": image(X > 3), "min_length": 2, "exclude": (-5, 6, 3, 1)}
    ours, expected = (mg.tracts.track(source, LEFT, device=own, **options) for own in (device, "cpu"))
    np.testing.assert_allclose(ours.outputs["tracks"].points, expected.outputs["tracks"].points, atol=1e-3)
    np.testing.assert_array_equal(ours["density"].data, expected["density"].data)
    assert 3 <= ours.outputs["tracks"].points[:, 0].max() < 3.4


@pytest.mark.parametrize("method", ["auto", "deterministic"])
@pytest.mark.parametrize("handedness", [1, -1])
def test_a_bedpostx_folder_is_followed_in_the_scanners_axes(tmp_path, handedness, method):
    affine = fibres.AFFINE * (handedness, 1, 1, 1)
    affine[0, 3] *= handedness
    diagonal = np.broadcast_to(np.reshape([0.8, 0.6, 0], (3, 1, 1, 1)), (3, *fibres.SHAPE))
    upright = np.broadcast_to(np.reshape([0, 0, 1.0], (3, 1, 1, 1)), diagonal.shape)
    is_first = X**2 + Y**2 < 30  # elsewhere the second stick goes on
    bundles = [
        (np.where(is_first, *pair), np.ones(fibres.SHAPE)) for pair in ((diagonal, upright), (upright, diagonal))
    ]
    lines = lines_of(write_bedpostx(tmp_path, bundles, affine), (0, 0, 0, 0.5), method=method)
    courses = np.array([line[-1] - line[0] for line in lines]).T
    assert len(lines) == 60 and lines.lengths_mm.min() > 45
    assert fibres.degrees_between(courses / np.linalg.norm(courses, axis=0), diagonal[:, 0, 0, :1]).max() < 2


@pytest.mark.parametrize("options", [{"model": "tensor"}, {"model": "ball-sticks", "sticks": 1, "sampler": "mcmc"}])
def test_a_fit_is_tracked_from_its_result_and_its_folder(tmp_path, options):
    axes, amount = fibres.ring()[0]
    dwi = fibres.scan([(axes, amount * (Z == 0))], (1000,), noise=10)
    options = options | ({"burn_in": 40, "length": 40, "thin": 4, "keep": "samples"} if "sampler" in options else {})
    fit = mg.dmri.fit(dwi, **options, gradient_check="skip", device="cpu")
    mg.save(fit, tmp_path)
    result = mg.tracts.track(fit, (9, 0, 0, 0.2), count=30, max_length=25, device="cpu")
    lines = result.outputs["tracks"]
    assert ("samples" in result.summary["algorithm"]) == ("sampler" in options)
    assert np.median(lines.lengths_mm) > 24 and np.abs(np.hypot(*lines.points.T[:2]) - 9).max() < 2.5
    np.testing.assert_array_equal(lines_of(tmp_path, (9, 0, 0, 0.2), count=30, max_length=25).points, lines.points)


@pytest.mark.parametrize("method", ["probabilistic", "deterministic"])
def test_a_seed_gives_the_same_lines_in_any_batches_threads_and_voxel_order(monkeypatch, method):
    first = mg.tracts.track(CROSS, image(X < -9), count=300, method=method, device="cpu")
    lines = first.outputs["tracks"]
    monkeypatch.setenv("MEDGPU_THREADS", "3")
    monkeypatch.setenv("MEDGPU_MEMORY_LIMIT", "1MB")
    again = mg.tracts.track(CROSS, image(X < -9), count=300, method=method, device="cpu")
    np.testing.assert_array_equal(again.outputs["tracks"].points, lines.points)
    np.testing.assert_array_equal(again["density"].data, first["density"].data)
    other = lines_of(fibres.mirrored(CROSS), fibres.mirrored(image(X < -9)), count=300, method=method)
    np.testing.assert_allclose(other.points, lines.points, atol=1e-3)
    few = mg.tracts.track(CROSS, image(X < -9), select=40, method=method, device="cpu")
    np.testing.assert_array_equal(few.outputs["tracks"].points, lines[:40].points)
    assert len(lines_of(CROSS, image(X < -9), count=few.summary["seeds"], method=method)) == 40
    assert not np.array_equal(lines_of(CROSS, image(X < -9), method=method, seed=1)[0], lines[0])


def test_a_tracker_gives_what_track_does():
    tracker = mg.tracts.Tracker(CROSS, device="cpu")
    for seeds in LEFT, "0,9,0,2; 0,-9,0,1":
        np.testing.assert_array_equal(
            tracker.track(seeds, count=60).outputs["tracks"].points, lines_of(CROSS, seeds).points
        )


@given(seed=st.integers(0, 2**32 - 1))
def test_regions_on_any_grid_keep_or_drop_the_lines_that_cross_them(seed):
    rng = np.random.default_rng(seed)
    affine = np.eye(4)
    affine[:3, :3] = Rotation.random(rng=rng).as_matrix() * (0.2, 4, -4)  # a plate, far thinner than a step
    affine[:3, 3] = rng.uniform(-3, 3, 3)
    plate = mg.Volume(np.ones((2, 2, 1)), affine)
    whole = lines_of(CROSS, seed=seed)
    index = (whole.resampled(3000) - affine[:3, 3]) @ np.linalg.inv(affine[:3, :3]).T
    depth = (np.abs(index - (0, 0.5, 0.5)) - (0.5, 1, 1)).max(axis=2).min(axis=1)
    for option, sign in ("waypoints", 1), ("exclude", -1):
        kept = {line.tobytes() for line in lines_of(CROSS, seed=seed, **{option: plate})}
        is_kept = np.array([line.tobytes() in kept for line in whole])
        assert is_kept[sign * depth < -0.06].all() and not is_kept[sign * depth > 0.06].any()


def test_seeds_are_spread_evenly_and_lines_stay_in_a_mask_on_another_grid():
    straight = peaks(fibres.cross()[:1])
    mask = mg.Volume(
        np.ones((30, 60, 41)), np.array([[-0.5, 0, 0, 10], [0, 0.5, 0, -15], [0, 0, 0.5, -7], [0, 0, 0, 1]])
    )
    in_sphere = np.array([line[0] for line in lines_of(straight, (0, 1, 0, 3), count=2000, mask=mask)])
    assert -10.25 <= in_sphere[:, 0].min() <= in_sphere[:, 0].max() < -10
    radii = np.hypot(in_sphere[:, 1] - 1, in_sphere[:, 2]) / 3
    assert stats.kstest(1 - (1 - radii**2) ** 1.5, "uniform").pvalue > 0.01
    density = mg.tracts.track(straight, image((X == 0) & (abs(Y) < 3)), count=15 * 20, device="cpu")["density"].data
    np.testing.assert_array_equal(density, 20 * (abs(Y) < 3))


def test_a_density_and_a_connectome_need_no_stored_lines(device):
    labels = image(1 * (X < -17) + 2 * (X > 17) + 3 * (Y > 11) * (abs(X) < 9))
    options = {"count": 12, "labels": labels, "method": "deterministic", "device": device}
    stored, unstored = (mg.tracts.track(CROSS, LEFT, store=store, **options) for store in (True, False))
    lines = stored.outputs["tracks"]
    assert not unstored.outputs and unstored.tables["matrix"]["2"].tolist() == [len(lines), 0, 0]
    np.testing.assert_array_equal(unstored["density"].data, mg.tracts.density(lines, device="cpu")["density"].data)
    assert unstored.tables["connectome"]["length_mm"][1] == pytest.approx(lines.lengths_mm.mean(), abs=1e-3)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"waypoints": image((X > 15) & (Y > 11), "corner")}, "met the waypoint, corner"),
        ({"exclude": (0, 90, 0, 2)}, "met the exclusion region, the sphere at (0, 90, 0)"),
        ({"stop": (0, 90, 0, 2)}, "met the stopping region"),
        ({"waypoints": [(0, 1.5, 0, 0.7), (0, -1.5, 0, 0.7)]}, "met every waypoint"),
        ({"exclude": image(X == 0)}, "avoided the exclusion regions"),
        ({"cutoff": 5}, "No streamline could start"),
        ({"min_length": 99}, "shorter than 99 mm"),
        ({"select": 500}, "of the 500 streamlines to select"),
    ],
)
def test_it_says_what_no_line_met(tmp_path, options, message):
    result = mg.tracts.track(CROSS, LEFT, count=100, method="deterministic", device="cpu", **options)
    assert len(result.warnings) == 1 and message in result.warnings[0]
    mg.save(result, tmp_path)
    assert len(mg.load(tmp_path).outputs["tracks"]) == result.summary["streamlines"]


def test_a_job_that_would_fill_the_memory_is_refused_early_unless_nothing_is_stored(monkeypatch):
    monkeypatch.setattr("napari_medgpu.tracts.following.run._WORTH_CHECKING", 1)
    monkeypatch.setattr("napari_medgpu.compute.free_memory", lambda threads: 1 << 30)
    with pytest.raises(mg.MedGPUError, match="--no-store"):
        mg.tracts.track(CROSS, LEFT, count=10**8, device="cpu")

    def cancel(done, total):
        if done > 2000:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        mg.tracts.track(CROSS, LEFT, count=10**8, store=False, device="cpu", progress=cancel)


def in_dipys_basis():
    degrees = harmonics.degrees(8)
    return image(fibres.fods(fibres.ring()).data[degrees * (degrees + 1) - np.arange(45)])


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        (CROSS, {"seeds": image(X > 99)}, "is empty"),
        (CROSS, {"seeds": (0, 0, 500, 3)}, "lie outside fod"),
        (CROSS, {"seeds": image((X > 15) & (Y > 11))}, "outside the mask"),
        (CROSS, {"seeds": np.ones((3, 3, 3))}, "has no affine"),
        (CROSS, {"seeds": (0, 0, 0, -1)}, "radius"),
        (CROSS, {"min_length": 50, "max_length": 20}, "above max_length"),
        (CROSS, {"step": 1e-9}, "steps"),
        (CROSS, {"method": "peaks"}, "no maps of peaks"),
        (image(X), {}, "no FOD: it has 1 volume,"),
        (image(0 * CROSS.data), {}, "is empty"),
        (image(np.random.default_rng(0).normal(size=CROSS.shape)), {}, "no FOD: read as harmonics"),
        (image(np.ones((6, *X.shape))), {}, "no FOD and no image of peaks"),
        (image(fibres.ring()[0][0] * fibres.ring()[0][1]), {}, "nothing says whether"),
        (in_dipys_basis(), {}, "descoteaux07"),
        (fibres.scan(fibres.cross()), {}, "is a diffusion scan"),
        (peaks(fibres.ring()), {"method": "probabilistic"}, "only be tracked deterministically"),
        (CROSS.after("analysed", "dmri.deconvolve").after("registered", "register.apply"), {}, "does not turn"),
    ],
)
def test_bad_input_is_refused(source, options, message):
    with pytest.raises(mg.MedGPUError, match=message):
        mg.tracts.track(source, **options, count=10, device="cpu")


@pytest.mark.parametrize(
    "module",
    [
        "core.streamlines",
        "dmri.deconvolution.operator",
        *(f"tracts.{name}" for name in ("operator", "tracker", "counting", "bundles")),
    ],
)
def test_the_examples_in_the_docstrings_run(module):
    outcome = doctest.testmod(importlib.import_module(f"napari_medgpu.{module}"))
    assert outcome.attempted and not outcome.failed


def test_a_fit_without_a_mask_is_not_tracked_in_the_air(tmp_path):
    scan = phantom.diffusion_scan()
    signal = np.zeros((scan.n_frames, 12, 12, 24))
    signal[:, 4:8, 4:8] = scan.data[:, :1, :1, :1]
    noise = np.random.default_rng(0).normal(0, signal.max() / 100, (2, *signal.shape))
    fit = mg.dmri.fit(scan.with_data(np.hypot(signal + noise[0], noise[1])), "tensor", device="cpu")
    mg.save(fit, tmp_path / "fit")
    for source in (fit, tmp_path / "fit", tmp_path / "fit" / "direction.nii.gz"):
        density = mg.tracts.track(source, count=500, min_length=0, device="cpu")["density"].data
        assert density[4:8, 4:8].sum() == density.sum() > 0
    everywhere = fit["fa"].with_data(np.ones(signal.shape[1:]))
    assert mg.tracts.track(fit, mask=everywhere, count=500, min_length=0, device="cpu")["density"].data[:3].any()


def test_a_real_fit_without_a_mask_is_tracked_in_the_brain(data):
    fit = mg.dmri.fit(data("dmri/wholebrain/ortho.nii.gz"), "tensor", device="cpu")
    density = mg.tracts.track(fit, count=3000, device="cpu")["density"].data
    brain = np.argwhere(mg.load(data("dmri/wholebrain/ortho_mask.nii.gz")).data)  # it leaves out dark, deep tissue
    hull = spatial.ConvexHull(brain).equations
    is_within = (np.argwhere(density) @ hull[:, :3].T + hull[:, 3]).max(axis=1) < 1
    assert density[density > 0][is_within].sum() > 0.99 * density.sum()


@pytest.mark.parametrize("volumes", [3, 6, 15, 28, 45])
def test_a_scan_that_lost_its_gradients_is_no_source(volumes):
    scan = np.random.default_rng(0).normal(0, 3, (volumes, 8, 8, 8))  # resampling leaves both signs in the air
    scan[:, 2:6, 2:6] += 100
    scan[0] *= 3
    with pytest.raises(mg.MedGPUError, match="is no FOD"):
        mg.tracts.track(scan, count=10, device="cpu")


@pytest.mark.parametrize(
    "order", ["xx yy zz xy xz yz", "xx xy xz yy yz zz", "xx xy yy xz yz zz", "xx xy xz yx yy yz zx zy zz"]
)
def test_a_tensor_in_any_order_is_no_image_of_peaks(order):
    roots = np.random.default_rng(0).normal(size=(6, 6, 6, 3, 3))
    tensors = roots @ roots.swapaxes(-1, -2)
    image = np.array([tensors[..., "xyz".index(a), "xyz".index(b)] for a, b in order.split()])
    with pytest.raises(mg.MedGPUError, match="tensor"):
        mg.tracts.track(image, count=10, device="cpu")


def test_a_line_whose_fibre_ends_does_not_go_on_along_one_that_crosses_it():
    peaks = np.zeros((6, 3, 30, 30))
    peaks[0, :, :, :15] = -0.8
    peaks[3:5] = np.reshape([-0.5 * np.cos(np.radians(50)), -0.5 * np.sin(np.radians(50))], (2, 1, 1, 1))
    lines = lines_of(peaks, (5, 10, 1, 0.3), count=10)
    assert len(lines) == 10 and np.abs(lines.points[:, 1] - 10).max() < 0.5 and lines.points[:, 0].max() > 14


def test_a_sampled_fit_that_kept_no_samples_says_how_it_is_tracked():
    dwi = fibres.scan([(fibres.ring()[0][0], 0.6 * (Z == 0))], (1000,), noise=10)
    options = {"sticks": 1, "sampler": "mcmc", "burn_in": 10, "length": 10, "thin": 2, "gradient_check": "skip"}
    fit = mg.dmri.fit(dwi, "ball-sticks", **options, device="cpu")
    for method, count in ("auto", 1), ("deterministic", 0):
        warnings = mg.tracts.track(fit, (9, 0, 0, 0.2), count=5, method=method, device="cpu").warnings
        assert sum("kept no samples" in text for text in warnings) == count


def test_the_commands_carry_a_trackings_folder_and_convert_its_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    result = mg.tracts.track(mg.Volume(np.full((3, 12, 12, 12), -0.5), np.eye(4)), count=20, device="cpu")
    mg.save(result, "tracks")
    mg.save(mg.Transform.linear(np.eye(4) - 2 * np.eye(4, k=3)), "shift.h5")
    for command, shift in (
        ("apply tracks out.trk --transform shift.h5", 2),
        ("convert tracks/tracks.tck out.trx", 0),
        ("convert tracks of_folder.trx", 0),
    ):
        with pytest.raises(SystemExit, match=r"^0$"):
            main(command.split())
        np.testing.assert_allclose(
            mg.load(command.split()[2]).points, np.add(result.outputs["tracks"].points, (shift, 0, 0)), atol=1e-4
        )
