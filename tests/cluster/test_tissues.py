"""`cluster.tissues` against phantoms with a known truth, a plain statement of its model, and DIPY."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage, special

import napari_medgpu as mg
from napari_medgpu.cluster.presets import tissues


def shells(shape=(14, 17, 20)):
    """Three nested classes, with 0 around them."""
    radius = np.sqrt(sum(np.square(np.meshgrid(*(np.linspace(-1, 1, n) for n in shape), indexing="ij"))))
    return np.digitize(radius, [0.95, 0.78, 0.52])


def scan(truth, levels, noise, seed=0):
    values = np.array([0, *levels])[truth] + np.random.default_rng(seed).normal(0, noise, truth.shape)
    return np.where(truth > 0, values, 0)


def memberships(result):
    return np.array([result[name].data for name in result if name.startswith("membership")])


def accuracy(result, truth):
    return (result["labels"].data == truth)[truth > 0].mean()


def test_labels_rise_with_intensity_and_the_table_is_in_the_datas_units(device):
    truth = np.array([0, 3, 1, 2])[shells()]
    image = scan(truth, [10_100, 10_200, 10_300], 8)
    before = image.copy()
    result = tissues(mg.Volume(image, np.diag([2, 2, 3, 1])), device=device)
    np.testing.assert_array_equal(result["labels"].data, truth)
    np.testing.assert_array_equal(image, before)
    table = result.tables["clusters"]
    assert table["label"].tolist() == [1, 2, 3] and not result.warnings
    np.testing.assert_allclose(table["volume_mm3"], 12 * np.bincount(truth.ravel())[1:])
    np.testing.assert_allclose(table["centre_0"], ndimage.mean(image, truth, [1, 2, 3]), rtol=1e-7)
    shares = memberships(result)
    np.testing.assert_allclose(table["membership_mm3"], 12 * shares.sum(axis=(1, 2, 3), dtype=float), rtol=1e-6)
    np.testing.assert_allclose(shares.sum(axis=0), truth > 0, atol=1e-6)
    assert [item.kind for item in result.maps.values()] == ["labels", *["fraction"] * 3]


@pytest.mark.parametrize("shape", [(30, 33, 36), (60, 71)])
def test_the_spatial_prior_mends_noisy_labels(real_device, shape):
    truth = shells(shape)
    image = scan(truth, [100, 200, 300], 40)
    assert accuracy(tissues(image, smoothness=0, device=real_device), truth) < 0.88
    assert accuracy(tissues(image, device=real_device), truth) > 0.94


def test_the_memberships_solve_the_mean_field_equations(real_device):
    truth = shells()
    images = np.array([scan(truth, [100, 200, 300], 50), scan(truth, [3, 1, 2], 0.9, seed=1)])
    result = tissues(mg.Volume(images, np.diag([1, 2, 4, 1])), smoothness=0.5, tol=1e-7, device=real_device)
    shares, inside = memberships(result).astype(float), truth > 0
    kernel = np.zeros((1, 3, 3, 3))
    kernel[0, ::2, 1, 1], kernel[0, 1, ::2, 1], kernel[0, 1, 1, ::2] = 1 / 4, 1 / 2, 1
    pull = 0.5 * ndimage.correlate(shares, kernel, mode="constant")[:, inside]
    shares, values = shares[:, inside], images[:, inside]
    offsets = values - (shares @ values.T / shares.sum(axis=1, keepdims=True))[:, :, None]
    covariance = np.einsum("kv,kiv,kjv->ij", shares, offsets, offsets) / inside.sum()
    fit = -0.5 * np.einsum("kiv,ij,kjv->kv", offsets, np.linalg.inv(covariance), offsets)
    priors = np.zeros((3, 1))
    for _ in range(200):
        priors += np.log(shares.sum(axis=1) / special.softmax(priors + pull, axis=0).sum(axis=1))[:, None]
    assert ((shares > 0.1) & (shares < 0.9)).mean() > 0.1
    np.testing.assert_allclose(shares, special.softmax(priors + pull + fit, axis=0), atol=2e-3)


def test_without_the_prior_it_is_scikit_learns_tied_mixture(real_device):
    mixture = pytest.importorskip("sklearn.mixture", reason="scikit-learn is the reference")
    truth = shells()
    image = scan(truth, [100, 200, 300], 28)
    points, start = image[truth > 0, None], [[100], [200], [300]]
    model = mixture.GaussianMixture(3, covariance_type="tied", means_init=start, tol=1e-10, random_state=0).fit(points)
    shares = memberships(tissues(image, smoothness=0, tol=1e-7, device=real_device))
    np.testing.assert_allclose(shares[:, truth > 0].T, model.predict_proba(points), atol=2e-3)


@given(st.integers(-6, 6), st.integers(-6, 6))
def test_two_layers_together_tell_what_neither_does_in_any_units(first, second):
    truth = shells()
    layers = [scan(truth, [1, 2, 2.03], 0.05) * 10.0**first, scan(truth, [5, 5, 9], 0.2, seed=1) * 10.0**second]
    assert accuracy(tissues(layers, device="cpu"), truth) == 1


def test_a_few_wild_values_get_no_class_of_their_own(real_device):
    truth = shells((30, 33, 36))
    image = scan(truth, [100, 200, 300], 10)
    image[15, 16, 15:20] = 1e7
    assert accuracy(tissues(image, device=real_device), truth) == 1


def test_a_noisy_surround_is_background_and_an_image_without_one_keeps_every_voxel(real_device):
    truth = np.pad(shells((30, 33, 36)), 2)
    image = abs(scan(truth, [200, 300, 400], 0) + np.random.default_rng(0).normal(0, 10, truth.shape))
    result = tissues(image, device=real_device)
    assert (result["labels"].data == truth).mean() > 0.99 and "dark surround" in result.warnings[0]
    slabs = np.broadcast_to(np.arange(30) // 10 + 1, (12, 12, 30))
    result = tissues(scan(slabs, [10, 100, 200], 2), device=real_device)
    assert accuracy(result, slabs) == 1 and "no background was found" in result.warnings[0]


def test_nan_voxels_and_constant_layers_are_left_out_with_a_warning(real_device):
    truth = shells()
    image = scan(truth, [100, 200, 300], 5)
    image[7, 8, 9:11], truth[7, 8, 9:11] = (np.nan, np.inf), 0
    result = tissues([np.full(truth.shape, 7.0), image], mask=shells(), device=real_device)
    np.testing.assert_array_equal(result["labels"].data, truth)
    assert "2 voxels with NaN" in result.warnings[0] and "Frame(s) 0" in result.warnings[1]
    assert result.tables["clusters"]["centre_0"].tolist() == [7, 7, 7]


def test_devices_and_budgets_agree(real_device, monkeypatch):
    image = scan(shells((40, 50, 60)), [100, 200, 300], 40)
    expected = tissues(image, device="cpu")
    monkeypatch.setenv("MEDGPU_MEMORY_LIMIT", "9MB")
    monkeypatch.setenv("MEDGPU_THREADS", "16")  # those with no work take none of it
    np.testing.assert_allclose(memberships(tissues(image, device=real_device)), memberships(expected), atol=1e-3)
    monkeypatch.setenv("MEDGPU_MEMORY_LIMIT", "1MB")
    with pytest.raises(mg.MedGPUError, match="needs at least"):
        tissues(image, device=real_device)


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        (shells(), {"k": 4}, "only 3 distinct"),
        (shells(), {"k": 1}, "k must be"),
        (shells(), {"smoothness": -1}, "smoothness must be"),
        (shells(), {"smoothness": 1e30}, "smoothness must be"),
        (shells(), {"mask": 0 * shells()}, "is empty"),
        (shells() > 0, {}, "is constant"),
        (0 * shells(), {}, "has 0 usable voxels"),
        (np.nan * shells(), {}, "has 0 usable voxels"),
        ([shells(), shells()[1:]], {}, "not on the grid"),
        (np.ones((65, 2, 2, 2)), {}, "use parcels"),
    ],
)
def test_bad_input_is_explained(real_device, data, options, message):
    with pytest.raises(mg.MedGPUError, match=message):
        tissues(data, **options, device=real_device)


def test_dice_on_the_noisy_mni_t1_is_at_least_dipys(real_device):
    """On a slab, for time's sake; benchmarks/tissues.py takes the whole brain."""
    datasets = pytest.importorskip("nilearn.datasets", reason="nilearn holds the MNI template")
    dipy = pytest.importorskip("dipy.segment.tissue", reason="DIPY is the reference")
    loaders = datasets.load_mni152_template, datasets.load_mni152_gm_template, datasets.load_mni152_wm_template
    t1, grey, white = (load(resolution=1).get_fdata()[24:174, 24:210, 84:92] for load in loaders)
    noisy = abs(t1 + np.random.default_rng(1).normal(0, 0.05 * t1.max(), t1.shape)) * (t1 > 0)
    ours = tissues(noisy, device=real_device)["labels"].data
    theirs = dipy.TissueClassifierHMRF(verbose=False).classify(noisy, 3, 0.1)[1]
    for label, true in ((2, grey > 0.5), (3, white > 0.5)):
        dice = [2 * (true & (found == label)).sum() / (true.sum() + (found == label).sum()) for found in (ours, theirs)]
        assert dice[0] >= max(dice[1], 0.88)
