"""The contract of `cluster.kmeans`, on every device."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.distance import cdist
from sklearn.cluster import KMeans
from sklearn.metrics import adjusted_rand_score

import napari_medgpu as mg
from napari_medgpu.cluster import seeding


def blobs(count, features, k, spread=1.0, seed=0):
    rng = np.random.default_rng(seed)
    truth = rng.integers(k, size=count)
    return (spread * rng.normal(size=(k, features))[truth] + rng.normal(size=(count, features))).astype(
        np.float32
    ), truth


def image_of(points):
    return points.T[:, None, None, :]


def labels_of(result):
    return result["labels"].data.ravel() - 1


def centres_of(result):
    return result.tables["clusters"].filter(like="centre_").to_numpy()


def assert_same_as_scikit_learn(points, start, device, **options):
    result = mg.cluster.kmeans(image_of(points), len(start), init=start, device=device, **options)
    peer = KMeans(len(start), init=start.astype(float), n_init=1, **options).fit(points.astype(float))
    np.testing.assert_array_equal(labels_of(result), peer.labels_)
    np.testing.assert_allclose(centres_of(result), peer.cluster_centers_, rtol=1e-9, atol=1e-8)
    np.testing.assert_array_equal(result.tables["clusters"]["voxels"], np.bincount(peer.labels_))
    assert result.summary["iterations"] == peer.n_iter_
    assert result.summary["squared_error"] == pytest.approx(peer.inertia_, rel=1e-8)


@pytest.mark.parametrize(
    ("count", "features", "k", "baseline", "options"),
    [
        (1500, 1, 3, 0, {}),
        (1100, 16, 21, 0, {"tol": 0}),
        (1100, 16, 21, 10_000, {"max_iter": 3}),
        (700, 33, 9, 0, {"tol": 0.05}),
        (600, 150, 70, 0, {}),
    ],
)
def test_gives_the_result_of_scikit_learn_from_the_same_start(device, count, features, k, baseline, options):
    points = blobs(count, features, k, spread=0.7)[0] + baseline
    assert_same_as_scikit_learn(points, points[:k], device, **options)


def test_follows_scikit_learn_through_a_long_fit_of_structureless_data(real_device):
    points = blobs(100_000, 16, 1)[0]
    assert_same_as_scikit_learn(points, points[:128], real_device, max_iter=40)


def test_an_empty_cluster_takes_the_farthest_point_as_in_scikit_learn(device):
    points = blobs(500, 3, 4, spread=3)[0]
    assert_same_as_scikit_learn(points, np.vstack([points[:3], [[500, 500, 500]]]), device)


def test_copies_of_one_point_fill_only_one_empty_cluster(device):
    image = np.tile(np.arange(12), (20, 1))
    result = mg.cluster.kmeans(image, 12, init=np.zeros(12), max_iter=5, device=device)
    assert result.summary["squared_error"] == 0 and not result.warnings


def test_an_outlier_that_ends_the_fit_early_or_swamps_the_sums_is_reported(real_device):
    points = blobs(5000, 1, 3)[0]
    assert not mg.cluster.kmeans(image_of(points), 3, device=real_device).warnings
    points[0] = 1e6
    early, settled, exact = (
        mg.cluster.kmeans(image_of(points), 3, init=[0, 1, 2], tol=tol, device=real_device) for tol in (1e-4, None, 0)
    )
    assert "Mask those" in early.warnings[0] and not settled.warnings
    assert settled.summary["squared_error"] < 1.01 * exact.summary["squared_error"] < early.summary["squared_error"]
    points[0] = 9e14
    with pytest.raises(mg.MedGPUError, match=r"up to 9e\+14, too far from the rest"):
        mg.cluster.kmeans(image_of(points), 3, device=real_device)
    tailing_off = np.exp(-(np.linspace(-9, 9, 5000) ** 4))[None]
    assert mg.cluster.kmeans(tailing_off, 2, device=real_device)["labels"].data[0, [0, 2500]].tolist() == [1, 2]


def test_a_distant_cluster_does_not_blur_near_ones(device):
    points = np.repeat([0, 1, 1e7], 100).astype(np.float32)[:, None]
    result = mg.cluster.kmeans(image_of(points), 3, init=[0.2, 0.7, 9e6], device=device)
    np.testing.assert_array_equal(labels_of(result), np.repeat([0, 1, 2], 100))


@given(
    count=st.integers(30, 3000),
    features=st.sampled_from([1, 3, 33]),
    k=st.integers(1, 20),
    gain=st.sampled_from([1e-6, 1, 1e6]),
    seed=st.integers(0, 999),
)
def test_each_point_has_its_nearest_centre_and_the_error_never_rises(real_device, count, features, k, gain, seed):
    points = gain * blobs(count, features, 5, seed=seed)[0]
    results = [mg.cluster.kmeans(image_of(points), k, max_iter=n, seed=seed, device=real_device) for n in (1, 2, 9)]
    for result in results:
        np.testing.assert_array_equal(labels_of(result), cdist(points, centres_of(result)).argmin(axis=1))
    errors = [result.summary["squared_error"] for result in results]
    assert (np.diff(errors) <= 1e-12 * errors[0]).all()


def test_seeding_finds_planted_clusters_and_orders_them(device):
    points, truth = blobs(900, 3, 12, spread=40)
    result = mg.cluster.kmeans(image_of(points), 12, device=device)
    assert adjusted_rand_score(truth, labels_of(result)) == 1
    assert (np.diff(centres_of(result).mean(axis=1)) > 0).all()


def test_a_seed_gives_the_same_labels_on_any_device_and_with_any_threads(device, monkeypatch):
    monkeypatch.setattr(seeding, "_LEAST_SAMPLE", 1100)
    image = image_of(blobs(1500, 33, 4, spread=2)[0])
    expected = mg.cluster.kmeans(image, 5, seed=7, max_iter=4, device="cpu")
    assert not np.array_equal(centres_of(expected), centres_of(mg.cluster.kmeans(image, 5, max_iter=4, device="cpu")))
    monkeypatch.setenv("MEDGPU_THREADS", "3")
    result = mg.cluster.kmeans(image, 5, seed=7, max_iter=4, device=device)
    np.testing.assert_array_equal(labels_of(result), labels_of(expected))
    np.testing.assert_array_equal(centres_of(result), centres_of(expected))


def test_data_larger_than_the_budget_are_streamed(device, monkeypatch):
    points = blobs(3000, 33, 4)[0]
    monkeypatch.setenv("MEDGPU_MEMORY_LIMIT", "250kB")
    assert_same_as_scikit_learn(points, np.vstack([points[:3], np.full(33, 99)]), device)
    monkeypatch.setenv("MEDGPU_MEMORY_LIMIT", "20kB")
    with pytest.raises(mg.MedGPUError, match=r"Too little .*memory"):
        mg.cluster.kmeans(image_of(points), 4, device=device)


@pytest.mark.parametrize("options", [{}, {"init": "lbg"}, {"metric": "subspace", "components": 1}], ids=str)
def test_progress_rises_to_its_total_and_may_cancel(real_device, options):
    image, calls = image_of(blobs(500, 3, 4)[0]), []
    mg.cluster.kmeans(image, 4, restarts=2, device=real_device, progress=lambda *call: calls.append(call), **options)
    assert calls == sorted(calls) and calls[-1] == (600, 600)
    with pytest.raises(ZeroDivisionError):
        mg.cluster.kmeans(image, 4, device=real_device, progress=lambda done, total: done and 1 / 0, **options)


def test_restarts_keep_the_best(real_device):
    image = image_of(blobs(2000, 3, 30, spread=3)[0])
    errors = [mg.cluster.kmeans(image, 30, restarts=n, device=real_device).summary["squared_error"] for n in (1, 3, 9)]
    assert errors == sorted(errors, reverse=True) and errors[2] < errors[0]


def test_masked_and_nan_voxels_get_label_zero(device):
    first = np.array([[[1, 2, 50, 51, np.nan, 3, 900]]])
    second = np.array([[[5, 5, 5, 5, 5, np.inf, 5]]])
    volumes = [mg.Volume(values, np.diag([2, 2, 3, 1])) for values in (first, second)]
    result = mg.cluster.kmeans(volumes, 2, mask=first != 900, device=device)
    assert result["labels"].data.tolist() == [[[1, 1, 2, 2, 0, 0, 0]]]
    assert result.tables["clusters"].to_numpy().tolist() == [[1, 2, 24, 1.5, 5], [2, 2, 24, 50.5, 5]]
    assert "2 voxels with NaN" in result.warnings[0]


def test_rare_values_that_the_seeding_sample_misses_get_their_clusters(real_device):
    image = np.zeros((100, 100, 100), np.uint8)
    image[5, 5, 5], image[9, 9, 9] = 100, 200
    np.testing.assert_array_equal(mg.cluster.kmeans(image, 3, device=real_device)["labels"].data, image // 100 + 1)


@pytest.mark.parametrize("values", [[0.1], [0.1, 0.7, 1e4]])
def test_more_clusters_than_distinct_values_are_refused(device, values):
    with pytest.raises(mg.MedGPUError, match=f"only {len(values)} distinct"):
        mg.cluster.kmeans(np.tile(values, (20, 3)), 5, device=device)


@pytest.mark.parametrize("where", ["cpu", "cuda"])
def test_takes_cupy_arrays(gpu, where):
    import cupy

    image = image_of(blobs(5000, 3, 4)[0]).copy()
    image[0, 0, 0, 5] = np.nan
    result = mg.cluster.kmeans(cupy.asarray(image), 4, device=where)
    np.testing.assert_array_equal(labels_of(result), labels_of(mg.cluster.kmeans(image, 4, device="cpu")))


@pytest.mark.parametrize(
    ("k", "options", "message"),
    [
        (0, {}, "k must be"),
        (2.5, {}, "k must be"),
        (10**6, {}, "to 65,535"),
        (13, {}, "has 12 usable voxels"),
        (2, {"init": "random"}, "init must be"),
        (2, {"init": np.zeros((3, 1))}, r"shape \(3, 1\), but 2 centres of 1"),
        (2, {"init": [0, np.nan]}, "NaN"),
        (2, {"init": [0, 1], "restarts": 2}, "restart"),
        (2, {"tol": -1}, "tol must be"),
        (2, {"mask": np.zeros((3, 4))}, "is empty"),
    ],
)
def test_bad_input_is_explained(k, options, message):
    with pytest.raises(mg.MedGPUError, match=message):
        mg.cluster.kmeans(np.arange(12).reshape(3, 4), k, **options)


def test_an_image_of_nan_is_refused():
    with pytest.raises(mg.MedGPUError, match="has 0 usable voxels"):
        mg.cluster.kmeans(np.full((3, 4), np.nan), 2)


def test_finds_the_tissue_classes_of_the_mni_t1(real_device):
    datasets = pytest.importorskip("nilearn.datasets", reason="nilearn holds the MNI template")
    t1 = datasets.load_mni152_template(resolution=1)
    grey, white = (
        load(resolution=1).get_fdata().T
        for load in (datasets.load_mni152_gm_template, datasets.load_mni152_wm_template)
    )
    labels = mg.cluster.kmeans(t1, 3, mask=t1, device=real_device)["labels"].data
    for label, tissue in ((2, grey > 0.5), (3, white > 0.5)):
        dice = 2 * (tissue & (labels == label)).sum() / (tissue.sum() + (labels == label).sum())
        print(f"MNI T1, label {label}: Dice {dice:.3f}")
        assert dice > 0.88


def test_seeding_and_streaming_fit_a_gpu_budget_of_half_the_data(gpu, monkeypatch):
    image = image_of(blobs(2_000_000, 16, 8, spread=2)[0])
    expected = mg.cluster.kmeans(image, 8, max_iter=5, restarts=2, device=gpu)
    monkeypatch.setenv("MEDGPU_MEMORY_LIMIT", "64MB")
    result = mg.cluster.kmeans(image, 8, max_iter=5, restarts=2, device=gpu)
    np.testing.assert_array_equal(labels_of(result), labels_of(expected))
