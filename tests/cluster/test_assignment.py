"""Every way to assign gives the labels of float64."""

import numpy as np
import pytest
from cluster.test_kmeans import assert_same_as_scikit_learn, blobs, centres_of, image_of, labels_of
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.distance import cdist

import napari_medgpu as mg
from napari_medgpu import compute
from napari_medgpu.cluster import assignment, integers_cpu, kd_tree, tensor_cores
from napari_medgpu.cluster.points import Points

HARD = {
    "structureless": lambda x, rng: x,
    "on a baseline": lambda x, rng: x + 10_000,
    "close centres far from the mean": lambda x, rng: x + 300 * rng.normal(size=(2, x.shape[1]))[np.arange(len(x)) % 2],
    "exact ties": lambda x, rng: np.sign(x) * (abs(x) > 1),
    "one huge outlier": lambda x, rng: np.vstack([x[:-1], x[-1:] * 1e7]),
    "tiny": lambda x, rng: x * 1e-20,
}


def hard_points(kind, count, features):
    rng = np.random.default_rng(0)
    return HARD[kind](rng.normal(size=(count, features)), rng).astype(np.float32)


def chosen_by(device, points, centres):
    if device == "cpu" and not integers_cpu.has_avx2():
        pytest.skip("the integer products need a processor with AVX2")
    with compute.on(device) as backend:
        held = Points(backend, np.ascontiguousarray(points.T), len(centres), compute.Progress(None, 1))
        chooser = tensor_cores.TensorCores(held, len(centres)) if backend.is_gpu else integers_cpu.Integers(held)
        return backend.download(chooser(backend.upload(centres, np.float64))(held.whole)).copy()


@pytest.mark.parametrize("kind", HARD)
@pytest.mark.parametrize(("features", "k"), [(7, 45), (70, 33), (131, 37)])
def test_low_precision_products_choose_as_float64_does(request, device, features, k, kind):
    points = hard_points(kind, 61 if request.node.callspec.params["device"] == "emulated" else 20_001, features)
    centres = np.vstack([points[: k - 2], points[:1], np.full(features, 1e4 * np.ptp(points))]).astype(float)
    centres[k // 2 : k - 2] = (centres[k // 2 : k - 2] + centres[: k - 2 - k // 2]) / 2  # shorter than the points
    choices = chosen_by(device, points, centres)
    np.testing.assert_array_equal(choices, cdist(points, centres, "sqeuclidean").argmin(axis=1))


@pytest.mark.parametrize(("features", "k"), [(40, 150), (128, 70)])
def test_products_from_shared_memory_choose_as_float64_does(emulated, monkeypatch, features, k):
    """A Hopper takes this way in the tests below."""
    monkeypatch.setattr(compute.Backend, "has_warpgroups", lambda _: True)
    monkeypatch.setattr(tensor_cores, "STAGED_FROM", 0)
    points = np.random.default_rng(0).normal(size=(270, features)).astype(np.float32)
    centres = points[:k].astype(float) / 2
    choices = chosen_by(emulated, points, centres)
    np.testing.assert_array_equal(choices, cdist(points, centres, "sqeuclidean").argmin(axis=1))


@pytest.mark.parametrize(
    ("features", "k"), [(16, 128), (64, 290), (96, 200), (32, 100), (128, 1024), (1200, 400), (3000, 700)]
)
def test_low_precision_products_tell_apart_centres_that_only_just_differ(real_device, features, k):
    """Every point lies by a plane midway between two centres, at distances down to float32's rounding."""
    rng = np.random.default_rng(0)
    centres, (first, second) = 1 + rng.random((k, features)), rng.integers(k, size=(2, 3000))
    share = 0.5 + rng.choice([-1, 1], (3000, 1)) * 10 ** rng.uniform(-9, -1, (3000, 1))
    points = (share * centres[first] + (1 - share) * centres[second]).astype(np.float32)
    distances = ((points[:, None] - centres[np.stack([first, second], axis=1)]) ** 2).sum(axis=2)
    choices = chosen_by(real_device, points, centres)
    ours = ((points - centres[choices]) ** 2).sum(axis=1)
    assert (ours <= distances.min(axis=1) * (1 + 1e-13)).all()


@pytest.mark.parametrize(("features", "k", "spread"), [(16, 128, 0), (100, 300, 0), (100, 300, 30), (300, 280, 0.3)])
def test_a_fit_on_tensor_cores_is_the_cpus_to_the_last_bit(gpu, features, k, spread):
    image = image_of(blobs(140_000, features, 10, spread)[0])
    cpu, ours = (mg.cluster.kmeans(image, k, max_iter=6, device=name) for name in ("cpu", gpu))
    np.testing.assert_array_equal(labels_of(ours), labels_of(cpu))
    np.testing.assert_array_equal(centres_of(ours), centres_of(cpu))


@pytest.mark.parametrize("kind", HARD)
def test_the_kd_tree_gives_the_labels_of_brute_force(device, kind):
    points = hard_points(kind, 700, 3 if kind != "exact ties" else 6)
    options = {"init": np.unique(points, axis=0)[::-1][:75], "max_iter": 4, "device": device}
    tree, brute = (
        mg.cluster.kmeans(image_of(points), 75, assignment=way, **options) for way in ("kd-tree", "brute-force")
    )
    assert (tree.settings["assignment"], brute.settings["assignment"]) == ("kd-tree", "brute-force")
    np.testing.assert_array_equal(labels_of(tree), labels_of(brute))
    np.testing.assert_array_equal(labels_of(tree), cdist(points, centres_of(tree), "sqeuclidean").argmin(axis=1))


@given(
    count=st.integers(300, 5000), features=st.sampled_from([1, 3, 6]), k=st.integers(1, 300), seed=st.integers(0, 99)
)
def test_the_kd_tree_is_exact_for_any_size(real_device, count, features, k, seed):
    points = blobs(count, features, 5, spread=3, seed=seed)[0]
    result = mg.cluster.kmeans(image_of(points), k, assignment="kd-tree", max_iter=3, seed=seed, device=real_device)
    np.testing.assert_array_equal(labels_of(result), cdist(points, centres_of(result)).argmin(axis=1))


def test_the_kd_tree_is_chosen_for_few_features_and_many_centres_and_follows_scikit_learn(real_device, monkeypatch):
    monkeypatch.setattr(kd_tree, "LEAST_GPU_WORK", 1 << 25)
    points = blobs(70_000, 3, 1)[0]
    assert_same_as_scikit_learn(points, points[:512], real_device, max_iter=12)
    ways = [mg.cluster.kmeans(image_of(points), k, init=points[:k], max_iter=1, device=real_device) for k in (512, 8)]
    assert [result.settings["assignment"] for result in ways] == ["kd-tree", "brute-force"]


def test_a_kd_tree_that_cannot_be_had_is_refused_or_passed_over(device, monkeypatch):
    with pytest.raises(mg.MedGPUError, match="up to 12 features, and there are 13"):
        mg.cluster.kmeans(image_of(blobs(50, 13, 2)[0]), 2, assignment="kd-tree", device=device)
    points = blobs(1100, 1, 2)[0]
    monkeypatch.setattr(assignment, "LEAST_WORK", 0)
    monkeypatch.setattr(kd_tree, "wins", lambda points, k: True)
    options = {"init": points[:3], "max_iter": 1, "device": device}
    assert mg.cluster.kmeans(image_of(points), 3, **options).settings["assignment"] == "kd-tree"
    monkeypatch.setenv("MEDGPU_MEMORY_LIMIT", "60kB")
    with pytest.raises(mg.MedGPUError, match="kd-tree needs all the points in the device's memory"):
        mg.cluster.kmeans(image_of(points), 3, assignment="kd-tree", **options)
    assert mg.cluster.kmeans(image_of(points), 3, **options).settings["assignment"] == "brute-force"
