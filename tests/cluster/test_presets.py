"""Parcels, directions, compression and the sweep, against planted truths, NumPy and scikit-learn."""

import doctest
import importlib
import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from scipy import ndimage

import napari_medgpu as mg
from napari_medgpu import compute
from napari_medgpu.cluster import presets
from napari_medgpu.cluster.presets import agreement, compress, directions, parcels, sweep
from napari_medgpu.cluster.presets.connecting import connect

metrics = pytest.importorskip("sklearn.metrics", reason="scikit-learn is the reference")
AFFINE = np.array([[-2, 0, 0, 30], [0, 3, 0, -20], [0, 0, 4, 5], [0, 0, 0, 1]])
BLOCKS = np.kron(np.arange(6).reshape(1, 2, 3), np.ones((4, 5, 6), int))


def rand(truth, result):
    return metrics.adjusted_rand_score(truth.ravel(), result["labels"].data.ravel())


def columns(table, prefix="centre_"):
    return table.filter(like=prefix).to_numpy()


def run_of(networks, noise=0.5, frames=40):
    """Each network's own time course, under a baseline and a gain that differ from voxel to voxel."""
    rng = np.random.default_rng(0)
    signal = rng.normal(size=(frames, networks.max() + 1))[:, networks]
    gain, baseline = rng.uniform(5, 50, networks.shape), rng.uniform(5000, 10_000, networks.shape)
    return mg.Volume(baseline + gain * (signal + rng.normal(0, noise, signal.shape)), AFFINE, tr=2.0)


def bundles(groups, noise=0.1):
    rng = np.random.default_rng(0)
    axes = np.array([[1, 0, 0], [0, 0.6, 0.8], [0, -0.8, 0.6]])
    vectors = axes.T[:, groups] + rng.normal(0, noise, (3, *groups.shape))
    return mg.Volume(vectors * rng.choice([-3, -0.2, 0.5, 1], groups.shape), AFFINE), axes


def planes(groups, noise=0.01):
    rng = np.random.default_rng(0)
    means, bases = rng.normal(10_000, 5, (groups.max() + 1, 12)), rng.normal(size=(groups.max() + 1, 2, 12))
    values = means[groups] + np.einsum("...c,...cf->...f", rng.normal(size=(*groups.shape, 2)), bases[groups])
    return np.moveaxis(values + rng.normal(0, noise, values.shape), -1, 0)


def test_parcels_find_planted_regions_and_give_their_mean_time_courses(device):
    run = run_of(BLOCKS)
    result = parcels(run, 6, device=device)
    labels, table, courses = result["labels"].data, result.tables["clusters"], result.tables["time_courses"]
    assert rand(BLOCKS, result) == 1 and table["volume_mm3"].tolist() == [120 * 24] * 6
    for label in range(1, 7):
        expected = run.data[:, labels == label].mean(axis=1)
        np.testing.assert_allclose(courses[f"parcel_{label}"], expected, rtol=1e-7)
        np.testing.assert_allclose(columns(table)[label - 1], expected, rtol=1e-7)
        centroid = AFFINE @ [*ndimage.center_of_mass(labels == label)[::-1], 1]
        np.testing.assert_allclose(table.loc[label - 1, ["x_mm", "y_mm", "z_mm"]], centroid[:3], atol=1e-9)
    np.testing.assert_array_equal(courses["time_s"], 2 * np.arange(40))


def test_position_parts_the_distant_regions_of_one_network(real_device):
    networks = np.array([0, 1, 2, 3, 4, 0])[BLOCKS]
    assert rand(networks, parcels(run_of(networks), 5, position_weight=0, restarts=3, device=real_device)) == 1
    assert rand(BLOCKS, parcels(run_of(networks), 6, restarts=3, device=real_device)) == 1


def test_connected_parcels_are_one_piece_each_and_nearer_the_truth(real_device):
    run = run_of(BLOCKS, noise=2.5)
    loose, joined = (
        parcels(run, 6, position_weight=0.01, connected=connected, device=real_device) for connected in (False, True)
    )
    pieces = [[ndimage.label(fit["labels"].data == n)[1] for n in range(1, 7)] for fit in (loose, joined)]
    assert max(pieces[0]) > 1 and pieces[1] == [1] * 6 and rand(BLOCKS, joined) > rand(BLOCKS, loose)
    assert joined.summary["moved_voxels"] == (loose["labels"].data != joined["labels"].data).sum()
    expected = run.data[:, joined["labels"].data == 2].mean(axis=1)
    np.testing.assert_allclose(joined.tables["time_courses"]["parcel_2"], expected, rtol=1e-7)


def connected_labels(run, labels, means):
    with compute.on("cpu") as backend:
        return connect(backend, mg.Volume(run), labels, means, compute.Progress(None, 1))


@pytest.mark.parametrize("like", [1, 2])
def test_a_stray_piece_joins_the_neighbour_that_it_correlates_with(like):
    means = np.random.default_rng(0).normal(size=(3, 20)) * [[1], [100], [1]] + [[1e4], [0], [5]]
    run = means[[0, 0, like - 1, 1, 1, 2, 2]].T.reshape(20, 1, 1, 7) + 500
    assert connected_labels(run, np.array([[[1, 1, 3, 2, 2, 3, 3]]]), means).tolist() == [[[1, 1, like, 2, 2, 3, 3]]]


@given(arrays(np.int32, (2, 4, 5), elements=st.integers(0, 4), fill=st.nothing()))
def test_any_labels_become_connected_and_only_islands_are_lost(labels):
    labels[0, 0, 0] = 1
    rng = np.random.default_rng(0)
    joined = connected_labels(rng.normal(size=(5, *labels.shape)), labels, rng.normal(size=(4, 5)))
    for label in np.unique(labels[labels > 0]):
        assert ndimage.label(joined == label)[1] == 1
        largest = np.bincount(ndimage.label(labels == label)[0].ravel())[1:].max()
        assert ((joined == label) & (labels == label)).sum() >= largest
    np.testing.assert_array_equal(ndimage.binary_propagation(joined > 0, mask=labels > 0), joined > 0)


def test_parcels_leave_out_constant_and_nan_voxels_and_islands(real_device):
    run, mask = run_of(BLOCKS), np.ones(BLOCKS.shape, bool)
    mask[:2, :2, :2], mask[0, 0, 0] = False, True
    run.data[:, 3, 9, 9], run.data[7, 3, 9, 17] = 4, np.nan
    result = parcels(run, 6, mask=mask, connected=True, device=real_device)
    mask[0, 0, 0] = mask[3, 9, 9] = mask[3, 9, 17] = False
    np.testing.assert_array_equal(result["labels"].data > 0, mask)
    assert all(word in " ".join(result.warnings) for word in ("constant", "NaN", "islands"))
    assert np.isfinite(result.tables["time_courses"]).all(axis=None)


def test_parcels_of_a_real_run_follow_its_task(data, real_device):
    run, mask = (data(f"fmri/task_av/{name}.nii.gz") for name in ("bold", "mask"))
    result = parcels(run, 100, mask=mask, connected=True, device=real_device)
    for i, j, k in ((35, 9, 7), (20, 30, 8)):  # the visual and the auditory peak
        course = result.tables["time_courses"][f"parcel_{result['labels'].data[k, j, i]}"]
        assert np.corrcoef(course, mg.load(run).data[:, k, j, i])[0, 1] > 0.8


def test_directions_ignore_sign_and_length(device):
    vectors, axes = bundles(BLOCKS % 3)
    result = directions(vectors, 3, device=device)
    assert rand(BLOCKS % 3, result) == 1 and result.maps["direction"].kind == "direction"
    found = result["direction"].data
    assert abs((found * axes.T[:, BLOCKS % 3]).sum(axis=0)).min() > np.cos(np.radians(1.5))
    cosines = abs((found * vectors.data).sum(axis=0)) / np.linalg.norm(vectors.data, axis=0)
    np.testing.assert_allclose(result["angle"].data, np.degrees(np.arccos(cosines)), atol=0.01)
    expected = ndimage.mean(result["angle"].data, result["labels"].data, [1, 2, 3])
    np.testing.assert_allclose(result.tables["clusters"]["mean_angle_deg"], expected, rtol=1e-5)


def test_position_parts_parallel_bundles(real_device):
    vectors = bundles(np.array([0, 1, 2, 2, 1, 0])[BLOCKS])[0]
    truth = np.array([0, 1, 2, 3, 1, 4])[BLOCKS]
    assert rand(truth, directions(vectors, 5, position_weight=0.03, restarts=3, device=real_device)) > 0.95
    assert rand(truth, directions(vectors, 5, restarts=3, device=real_device)) < 0.8


def test_directions_take_a_diffusion_fit_and_leave_out_its_zero_vectors(real_device):
    axes, rng = np.eye(3), np.random.default_rng(0)
    bvecs = rng.normal(size=(20, 3))
    bvecs /= np.linalg.norm(bvecs, axis=1, keepdims=True)
    bvals = np.r_[0, [1000] * 19]
    signal = 100 * np.exp(-bvals[:, None] * (3e-4 + 1.4e-3 * (bvecs @ axes) ** 2))[:, BLOCKS % 3]
    gradients = mg.dmri.Gradients(bvals, bvecs)
    fit = mg.dmri.fit(mg.Volume(signal, AFFINE), "tensor", gradients=gradients, mask=BLOCKS > 0, device="cpu")
    result = directions(fit, 3, device=real_device)
    assert rand(np.where(BLOCKS > 0, BLOCKS % 3, -1), result) == 1
    assert np.count_nonzero(result.mask.data == 0) == 120
    with pytest.raises(mg.MedGPUError, match="no map of directions"):
        directions(mg.cluster.kmeans(BLOCKS, 2), 2)


def test_one_cluster_compresses_as_the_svd_does(device):
    image = planes(BLOCKS)
    rows = image.astype(np.float32).reshape(12, -1).T.astype(float)
    left, singular, right = np.linalg.svd(rows - rows.mean(axis=0), full_matrices=False)
    result = compress(image, 1, components=3, device=device)
    expected = rows.mean(axis=0) + left[:, :3] * singular[:3] @ right[:3]
    np.testing.assert_allclose(result["reconstruction"].data.reshape(12, -1).T, expected, atol=0.02)
    assert result.summary["explained_variance"] == pytest.approx(sum(singular[:3] ** 2) / sum(singular**2), abs=1e-4)


@pytest.mark.parametrize("components", [0, 2])
def test_the_reconstruction_error_and_ratio_follow_from_what_is_stored(real_device, components):
    image, inside = mg.Volume(planes(BLOCKS), AFFINE, tr=2.0), BLOCKS > 0
    result = compress(image, 5, components=components, mask=inside, restarts=3, device=real_device)
    own, rebuilt = result["labels"].data[inside] - 1, result["reconstruction"]
    stored = [columns(result.tables["clusters"])]
    expected = stored[0][own].T
    if components:
        stored += [columns(result.tables["components"], "value_").reshape(5, 2, 12), result["weights"].data[:, inside]]
        expected = expected + np.einsum("vcf,cv->fv", stored[1][own], stored[2])
        assert rand(BLOCKS, result) > 0.95 and result.summary["rms_error"] < 0.01
    np.testing.assert_allclose(rebuilt.data[:, inside], expected, atol=3e-3)
    assert not rebuilt.data[:, ~inside].any() and rebuilt.tr == 2
    squares = (rebuilt.data - image.data.astype(np.float32))[:, inside] ** 2
    np.testing.assert_allclose(result["error"].data[inside], np.sqrt(squares.mean(axis=0)), rtol=1e-5)
    np.testing.assert_allclose(result.tables["clusters"]["rms_error"][1], np.sqrt(squares[:, own == 1].mean()), 1e-5)
    assert result.summary["rms_error"] == pytest.approx(np.sqrt(squares.mean()), rel=1e-5)
    assert result.summary["ratio"] == pytest.approx(600 * 12 / (600 * 3 / 32 + sum(part.size for part in stored)))


def test_the_error_of_compression_is_in_the_datas_units_however_small(real_device):
    image = np.array([[1, 3], [50, 52]]) * 1e-25
    assert mg.cluster.compress(image, 2, device=real_device).summary["rms_error"] / 1e-25 == pytest.approx(1, rel=1e-4)


def test_a_small_budget_changes_no_result(real_device, monkeypatch):
    run = run_of(np.tile(BLOCKS, (3, 2, 1)), frames=60)

    def outputs():
        table = parcels(run, 6, connected=True, max_iter=5, device=real_device).tables["time_courses"]
        return table, compress(run, 4, components=2, max_iter=5, device=real_device)["reconstruction"].data

    expected = outputs()
    monkeypatch.setenv("MEDGPU_MEMORY_LIMIT", "8MB")
    for found, wanted in zip(outputs(), expected, strict=True):
        np.testing.assert_allclose(found, wanted, rtol=1e-5)


@pytest.mark.parametrize(
    ("image", "options"),
    [
        (planes(BLOCKS % 3), {}),
        (planes(BLOCKS % 3), {"metric": "subspace", "components": 2}),
        (run_of(BLOCKS % 3), {"metric": "correlation"}),
        (run_of(BLOCKS % 3), {"metric": "correlation", "split": "frames"}),
        (bundles(BLOCKS % 3)[0], {"metric": "axial"}),
    ],
)
def test_a_sweep_points_to_the_planted_k(real_device, image, options):
    result = sweep(image, [5, 2, 3], **options, samples=300, restarts=2, device=real_device)
    table = result.tables["sweep"].set_index("k")
    assert table.index.tolist() == [2, 3, 5] and table["squared_error"].is_monotonic_decreasing
    assert result.summary["best_k"] == 3 and rand(BLOCKS % 3, result) > 0.99
    assert table["stability"][3] > 0.99 > table["stability"][5]


@pytest.mark.parametrize(("metric", "weight"), [("euclidean", 0), ("correlation", 0), ("axial", 0), ("axial", 0.02)])
def test_the_silhouette_is_scikit_learns(real_device, metric, weight):
    image = bundles(BLOCKS % 3, noise=0.4)[0]
    rows, places = image.data.reshape(3, -1).T, np.indices(BLOCKS.shape).reshape(3, -1).T * [4, 3, 2]
    squares = metrics.pairwise_distances(
        rows, metric={"euclidean": "sqeuclidean", "axial": "cosine"}.get(metric, metric)
    )
    squares = 1 - (1 - squares) ** 2 if metric == "axial" else squares
    distances = np.sqrt(squares + metrics.pairwise_distances(weight * places, metric="sqeuclidean"))
    result = sweep(image, [4], metric=metric, position_weight=weight, device=real_device)
    expected = metrics.silhouette_score(distances, result["labels"].data.ravel(), metric="precomputed")
    assert result.tables["sweep"]["silhouette"][0] == pytest.approx(expected, abs=1e-6)


@given(arrays(np.int32, (2, 12), elements=st.integers(0, 5)))
def test_the_measures_are_scikit_learns_for_any_labels(labels):
    assert agreement.adjusted_rand(*labels) == pytest.approx(metrics.adjusted_rand_score(*labels))
    points = np.random.default_rng(0).normal(size=(12, 2))
    expected = metrics.silhouette_score(points, labels[0]) if np.ptp(labels[0]) else np.nan
    assert agreement.silhouette(compute.Backend(), points, labels[0]) == pytest.approx(expected, abs=1e-6, nan_ok=True)


def test_noise_is_unstable_and_too_few_voxels_are_reported(real_device):
    noise = np.random.default_rng(0).normal(size=(30, *BLOCKS.shape))
    assert sweep(noise, [4], device=real_device).tables["sweep"]["stability"][0] < 0.2
    assert "Raise samples" in sweep(noise, [4], samples=19, device=real_device).warnings[0]
    result = sweep(np.arange(1, 7).reshape(2, 3) ** 2, [1, 2, 5], device=real_device)
    assert result.tables["sweep"].isna().sum().tolist() == [0, 0, 1, 1, 0] and "k = 5" in result.warnings[0]


@pytest.mark.parametrize(
    ("operator", "image", "k", "options", "message"),
    [
        (parcels, BLOCKS, 2, {}, "needs a 4D image"),
        (parcels, np.ones((5, 2, 3, 4)), 2, {}, "0 usable voxels"),
        (parcels, run_of(BLOCKS), 0, {}, "k must be"),
        (parcels, run_of(BLOCKS), 721, {}, "720 usable voxels"),
        (parcels, run_of(BLOCKS), 2, {"position_weight": -1}, "position_weight must be"),
        (parcels, run_of(BLOCKS), 2, {"mask": 0 * BLOCKS}, "is empty"),
        (directions, run_of(BLOCKS), 2, {}, "40 frame"),
        (directions, np.zeros((3, 2, 3, 4)), 2, {}, "0 usable voxels"),
        (compress, BLOCKS, 7, {}, "only 6 distinct"),
        (compress, planes(BLOCKS), 2, {"components": 12}, "would not compress"),
        (compress, [BLOCKS, BLOCKS[1:]], 2, {}, "not on the grid"),
        (sweep, BLOCKS, 7, {}, "only 6 distinct"),
        (sweep, BLOCKS, [], {}, "k has 0 values"),
        (sweep, BLOCKS, [2, 2.5], {}, "k must be"),
        (sweep, BLOCKS, range(2, 10**12), {}, "k must be"),
        (sweep, BLOCKS, 3, {"split": "frames"}, "needs a 4D image"),
    ],
)
def test_bad_input_is_explained(operator, image, k, options, message):
    with pytest.raises(mg.MedGPUError, match=message):
        operator(image, k, **options)


@pytest.mark.parametrize("name", presets.__all__)
def test_each_preset_reports_progress_can_be_cancelled_and_saves(real_device, name, tmp_path):
    operator, image, reports = getattr(presets, name), bundles(BLOCKS % 3)[0], []
    result = operator(image, np.int64(3), device=real_device, progress=lambda done, total: reports.append(done / total))
    assert reports == sorted(reports) and reports[0] == 0 and reports[-1] == 1
    assert result.tables["clusters"].columns[:3].tolist() == ["label", "voxels", "volume_mm3"]
    mg.save(result, tmp_path / "out")
    assert json.loads((tmp_path / "out/result.json").read_text())["device"].startswith(real_device)
    with pytest.raises(ZeroDivisionError):
        operator(image, 3, device=real_device, progress=lambda done, total: 1 / (done == 0))
    outcome = doctest.testmod(importlib.import_module(operator.__module__))
    assert outcome.attempted and not outcome.failed


@pytest.mark.parametrize("name", presets.__all__)
def test_each_preset_takes_a_cupy_array(gpu, name):
    image, operator = bundles(BLOCKS % 3)[0].data, getattr(presets, name)
    on_gpu = importlib.import_module("cupy").asarray(image)
    for device in (gpu, "cpu"):
        found, expected = (operator(data, 3, device=device)["labels"].data for data in (on_gpu, image))
        np.testing.assert_array_equal(found, expected)


def test_a_saved_sweep_labels_new_data_and_an_unstable_best_k_is_doubted(tmp_path):
    image = np.arange(600).reshape(20, 30) % 3 * 10 + np.linspace(0, 1, 30)
    clear = mg.cluster.sweep(image, 4, device="cpu")
    mg.save(clear, tmp_path)
    np.testing.assert_array_equal(mg.cluster.predict(image, tmp_path)["labels"].data, clear["labels"].data)
    noise = mg.cluster.sweep(np.random.default_rng(0).normal(size=(30, 1, 20, 20)), 3, device="cpu")
    assert not clear.warnings and "a stability of only" in noise.warnings[-1]


def test_parcels_that_reach_the_border_without_a_mask_are_doubted():
    run = np.random.default_rng(0).normal(size=(9, 1, 8, 8))
    stripped = np.pad(run, ((0, 0), (0, 0), (1, 1), (1, 1)))
    warned = [any("air" in text for text in mg.cluster.parcels(x, 2, device="cpu").warnings) for x in (run, stripped)]
    assert warned == [True, False]
