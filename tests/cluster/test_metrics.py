"""The other metrics, splitting, and labelling by saved centres."""

import numpy as np
import pytest
from cluster.test_kmeans import blobs, centres_of, image_of, labels_of
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.distance import cdist
from sklearn.cluster import KMeans
from sklearn.decomposition import PCA
from sklearn.metrics import adjusted_rand_score

import napari_medgpu as mg

METRICS = [
    {"metric": "euclidean", "position_weight": 0.01},
    {"metric": "correlation"},
    {"metric": "correlation", "position_weight": 0.002},
    {"metric": "axial"},
    {"metric": "subspace", "components": 1},
]


def planted_subspaces(count, features, k, components, offset, seed=0):
    rng = np.random.default_rng(seed)
    bases = np.linalg.qr(rng.normal(size=(k, features, components)))[0]
    truth = rng.integers(k, size=count)
    points = np.einsum("pfc,pc->pf", bases[truth], rng.normal(size=(count, components)))
    return (points + offset * rng.normal(size=(k, features))[truth] + rng.normal(0, 0.02, points.shape)), truth


def distances_under(result, points):
    """From the definitions and the result's tables, for points along x at 1 mm."""
    centres, metric, points = centres_of(result), result.settings["metric"], points.astype(np.float32).astype(float)
    if metric == "subspace":
        bases = result.tables["components"].filter(like="value_").to_numpy().reshape(len(centres), -1, points.shape[1])
        offsets = points[:, None] - centres
        return ((offsets - np.einsum("pkf,kcf,kcg->pkg", offsets, bases, bases, optimize=True)) ** 2).sum(axis=2)
    distances = cdist(points, centres, {"euclidean": "sqeuclidean", "axial": "cosine"}.get(metric, metric))
    distances = 1 - (1 - distances) ** 2 if metric == "axial" else distances
    if weight := result.settings["position_weight"]:
        distances += (weight * (np.arange(len(points))[:, None] - result.tables["clusters"]["x_mm"].to_numpy())) ** 2
    return distances


@pytest.mark.parametrize("options", METRICS, ids=str)
def test_labels_and_error_follow_the_metrics_definition_and_saved_centres_repeat_them(device, tmp_path, options):
    points, others = np.split(blobs(800, 3, 5)[0] * 3, 2)
    result = mg.cluster.kmeans(image_of(points), 4, max_iter=5, device=device, **options)
    mg.save(result, tmp_path)
    again, new = (
        mg.cluster.predict(image_of(x), fitted, device=device) for x, fitted in ((points, result), (others, tmp_path))
    )
    for outcome, x in ((result, points), (again, points), (new, others)):
        distances = distances_under(result, x)
        np.testing.assert_array_equal(labels_of(outcome), distances.argmin(axis=1))
        assert outcome.summary["squared_error"] == pytest.approx(distances.min(axis=1).sum(), rel=1e-6)
        np.testing.assert_array_equal(
            outcome.tables["clusters"]["voxels"], np.bincount(labels_of(outcome), minlength=4)
        )


@given(options=st.sampled_from(METRICS), k=st.integers(1, 12), seed=st.integers(0, 999))
def test_under_any_metric_the_error_never_rises(real_device, options, k, seed):
    image = image_of(blobs(300, 3, 4, seed=seed)[0])
    fits = (
        mg.cluster.kmeans(image, k, max_iter=n, tol=0, seed=seed, device=real_device, **options) for n in (1, 2, 3, 8)
    )
    errors = [fit.summary["squared_error"] for fit in fits]
    assert (np.diff(errors) <= 1e-9 * errors[0]).all()


@pytest.mark.parametrize("gain", [2.0**-73, 2.0**-100, 2.0**45])
@pytest.mark.parametrize("options", [{}, {"init": "lbg"}, {"metric": "subspace", "components": 1}], ids=str)
def test_the_units_change_no_label_even_where_float32_squares_underflow(device, options, gain):
    image = image_of(blobs(400, 3, 5)[0])
    expected, scaled = (
        mg.cluster.kmeans(x, 4, max_iter=2, device=name, **options)
        for x, name in ((image, "cpu"), (gain * image, device))
    )
    np.testing.assert_array_equal(labels_of(scaled), labels_of(expected))


RESAVED = {
    "semicolons and decimal commas": lambda text: text.replace("\t", ";").replace(".", ",").encode("utf-8-sig"),
    "a title and blank rows": lambda text: ("Clusters\n\n" + text + "\t\t\n").replace("\n", "\r\n").encode("utf-16"),
    "a column of names": lambda text: text.replace("\n", "\tname\n").encode(),
    "capitals, and commas": lambda text: text.upper().replace("\t", ",").encode(),
}


@pytest.mark.parametrize("form", RESAVED)
@pytest.mark.parametrize("options", [METRICS[0], METRICS[-1]], ids=str)
def test_tables_that_a_spreadsheet_has_saved_again_give_the_same_labels(tmp_path, options, form):
    image = image_of(blobs(200, 3, 5)[0])
    mg.save(fitted := mg.cluster.kmeans(image, 4, **options), tmp_path)
    for path in tmp_path.glob("*.tsv"):
        path.write_bytes(RESAVED[form](path.read_text()))
    np.testing.assert_array_equal(labels_of(mg.cluster.predict(image, tmp_path)), labels_of(fitted))


def test_correlation_ignores_gain_and_baseline_and_leaves_out_flat_courses(device):
    rng = np.random.default_rng(0)
    courses, truth = blobs(300, 40, 4, spread=1.5)
    points = courses * rng.uniform(1, 50, (300, 1)) + rng.uniform(0, 10_000, (300, 1))
    points[0], points[1] = 1234.567, 0
    result = mg.cluster.kmeans(image_of(points), 4, metric="correlation", restarts=2, device=device)
    labels = labels_of(result)
    assert labels[:2].tolist() == [-1, -1] and "2 voxels" in result.warnings[0] and "constant" in result.warnings[0]
    assert adjusted_rand_score(truth[2:], labels[2:]) == 1 and (np.diff(np.bincount(labels[2:])) <= 0).all()
    scored = (courses - courses.mean(axis=1, keepdims=True)) / courses.std(axis=1, keepdims=True)
    mean = scored[labels == 0].mean(axis=0)
    np.testing.assert_allclose(centres_of(result)[0], mean / mean.std(), atol=1e-4)


def test_bundles_with_scrambled_signs_are_recovered_and_zero_vectors_left_out(device):
    rng = np.random.default_rng(0)
    axes, truth = np.array([[1, 0, 0], [0.5, 0.85, 0], [0, 0.3, 1]]), rng.integers(3, size=900)
    vectors = (axes[truth] + rng.normal(0, 0.12, (900, 3))) * rng.choice([-1, -0.2, 0.3, 2], (900, 1))
    vectors[0] = 0
    result = mg.cluster.kmeans(image_of(vectors), 3, metric="axial", device=device)
    labels = labels_of(result)
    assert labels[0] == -1 and "zero vector" in result.warnings[0] and adjusted_rand_score(truth[1:], labels[1:]) > 0.95
    units = vectors[labels == 0] / np.linalg.norm(vectors[labels == 0], axis=1, keepdims=True)
    assert abs(np.linalg.eigh(units.T @ units)[1][:, 2] @ centres_of(result)[0]) == pytest.approx(1, abs=1e-5)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(("features", "k", "components", "offset"), [(12, 4, 2, 0), (40, 8, 4, 0), (30, 6, 13, 0.1)])
def test_planted_subspaces_are_recovered(real_device, features, k, components, offset, seed):
    points, truth = planted_subspaces(4000, features, k, components, offset, seed)
    result = mg.cluster.kmeans(image_of(points + 500), k, metric="subspace", components=components, device=real_device)
    assert adjusted_rand_score(truth, labels_of(result)) > 0.95


def test_each_subspace_is_its_clusters_pca_also_when_streamed(device, monkeypatch):
    points = planted_subspaces(900, 16, 3, 13, 0.5)[0].astype(np.float32)
    options = {"metric": "subspace", "components": 13, "tol": 0, "device": device}
    result = mg.cluster.kmeans(image_of(points), 3, **options)
    for label, rows in result.tables["components"].groupby("label"):
        members = points[labels_of(result) == label - 1].astype(float)
        pca = PCA(13).fit(members)
        np.testing.assert_allclose(centres_of(result)[label - 1], pca.mean_, atol=1e-9)
        np.testing.assert_allclose(abs((rows.filter(like="value_") * pca.components_).sum(axis=1)), 1, atol=1e-6)
        np.testing.assert_allclose(rows["variance"], pca.explained_variance_ * (1 - 1 / len(members)), rtol=1e-7)
    monkeypatch.setenv("MEDGPU_MEMORY_LIMIT", "90kB")
    np.testing.assert_array_equal(
        labels_of(mg.cluster.predict(image_of(points), result, device=device)), labels_of(result)
    )


def test_subspaces_that_fit_exactly_come_to_rest_and_spare_ones_are_reported(real_device):
    line = np.outer(np.arange(50), [1, 2, 3])
    result = mg.cluster.kmeans(image_of(line), 3, metric="subspace", components=1, device=real_device)
    assert result.summary["squared_error"] < 1e-6 and result.summary["iterations"] < 50
    result = mg.cluster.kmeans(image_of(np.ones((9, 3))), 3, metric="subspace", components=1, device=real_device)
    assert result.warnings == ("2 of the 3 clusters ended empty.",)


@pytest.mark.parametrize("metric", ["euclidean", "axial"])
def test_splitting_finds_planted_clusters_on_any_device(device, metric):
    points, truth = blobs(600, 3, 5, spread=40, seed=3)
    cpu, ours = (
        mg.cluster.kmeans(image_of(points), 5, init="lbg", metric=metric, device=name) for name in ("cpu", device)
    )
    assert adjusted_rand_score(truth, labels_of(ours)) > 0.95
    np.testing.assert_array_equal(labels_of(ours), labels_of(cpu))


def test_splitting_gives_as_good_a_codebook_as_scikit_learn(real_device):
    points = blobs(8000, 4, 6, spread=2)[0]
    ours = mg.cluster.kmeans(image_of(points), 50, init="lbg", device=real_device).summary["squared_error"]
    assert ours < 1.02 * KMeans(50, n_init=1, random_state=0).fit(points).inertia_


@pytest.mark.parametrize(
    ("points", "options", "message"),
    [
        (np.eye(4), {"metric": "cosine"}, "metric must be"),
        (np.eye(4), {"metric": "axial"}, "needs 3 frames"),
        (np.eye(2), {"metric": "correlation"}, "3 frames or more"),
        (np.zeros((9, 3)), {"metric": "axial"}, "0 usable voxels. Those with NaN.*, or with a zero"),
        (np.outer([1, -2, 3, 0.5], [1, 2, 3]), {"metric": "axial"}, "only 1 distinct"),
        (np.outer([1, 2, 3, 7], [1, 2, 4]), {"metric": "correlation"}, "only 1 distinct"),
        (np.ones((9, 2)), {"init": "lbg"}, "k is 2, but the voxels have only 1 distinct"),
        (np.eye(3), {"metric": "axial", "init": np.zeros((2, 3))}, "zero vector"),
        (np.eye(3), {"position_weight": 1, "init": np.zeros((2, 3))}, "6 features, the last three"),
        (np.eye(4), {"metric": "subspace"}, "components must be a whole number from 1 to 3"),
        (np.eye(4)[:2], {"metric": "subspace", "components": 2}, "only 2 usable voxels. Ask for fewer components"),
        (np.eye(4), {"components": 2}, "components needs metric='subspace'"),
        (np.eye(4), {"metric": "subspace", "components": 1, "init": "lbg"}, "init does not go with metric='subspace'"),
        (np.eye(4), {"metric": "subspace", "components": 1, "position_weight": 1}, "no position_weight"),
    ],
)
def test_bad_input_is_explained(points, options, message):
    with pytest.raises(mg.MedGPUError, match=message):
        mg.cluster.kmeans(image_of(points), 2, **options)


def test_centres_that_do_not_suit_are_refused(tmp_path):
    fitted, image = mg.cluster.kmeans(image_of(np.eye(3)), 2), image_of(np.eye(3))
    with pytest.raises(mg.MedGPUError, match="centres of 3 features, but data has 4"):
        mg.cluster.predict(image_of(np.eye(4)), fitted)
    with pytest.raises(mg.MedGPUError, match=r"result\.json cannot be read"):
        mg.cluster.predict(image, tmp_path)
    mg.save(fitted, tmp_path)
    table = tmp_path / "clusters.tsv"
    table.write_text("".join(table.read_text().splitlines(keepends=True)[:-1]))
    with pytest.raises(mg.MedGPUError, match="changed or cut short"):
        mg.cluster.predict(image, tmp_path)
