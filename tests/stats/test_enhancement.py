"""Cluster extent, cluster mass and TFCE, against SciPy's labelling and the `tfce` package."""

import itertools
from functools import partial

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage, stats

import napari_medgpu as mg
from napari_medgpu import compute
from napari_medgpu.stats.analysis import Analysis, Contrast, Design, Tfce
from napari_medgpu.stats.group.result import analyse
from napari_medgpu.stats.group.voxels import Voxels
from napari_medgpu.stats.permutation.grid import LEVELS, Grid, Levels
from napari_medgpu.stats.permutation.loops import loops_for
from napari_medgpu.stats.reporting.cluster_table import cluster_table

STRUCTURES = {n: ndimage.generate_binary_structure(3, rank) for rank, n in enumerate((6, 18, 26), 1)}


def smooth_study(subjects, shape, seed=0, width=1.0):
    noise = ndimage.gaussian_filter(np.random.default_rng(seed).normal(size=(subjects, *shape)), (0, *[width] * 3))
    return noise / noise.std() + np.linspace(-0.7, 1, shape[-1])


def every_t(maps):
    flips = itertools.product([1, -1], repeat=len(maps))
    return [stats.ttest_1samp((maps.T * signs).T, 0).statistic for signs in flips]


def cluster_sums(above, values, connectivity):
    labels, _ = ndimage.label(above, STRUCTURES[connectivity])
    return np.bincount(labels.ravel(), np.broadcast_to(values, above.shape).ravel())[labels] * above


def stepped_tfce(t, thresholds, connectivity=6, height=2, extent=0.5):
    return sum((cluster_sums(t > h, 1, connectivity) ** extent * h**height for h in thresholds), np.zeros(t.shape))


@pytest.mark.parametrize(("connectivity", "two_sided"), [(6, False), (18, True), (26, False)])
def test_cluster_extent_and_mass_over_every_flip(device, connectivity, two_sided):
    maps, mask = smooth_study(5, (7, 9, 11), width=0.6), np.random.default_rng(1).random((7, 9, 11)) < 0.9
    options = {"cluster_threshold": 1.7, "connectivity": connectivity, "two_sided": two_sided, "device": device}
    result = mg.fmri.group_test(maps, mask=mask, inference=("extent", "mass"), **options)
    sides = (1, -1)[: 1 + two_sided]
    for kind in ("extent", "mass"):
        every = [
            sum(cluster_sums((side * t > 1.7) & mask, abs(t) if kind == "mass" else 1, connectivity) for side in sides)
            for t in every_t(maps)
        ]
        maxima = np.max(every, axis=(1, 2, 3))
        np.testing.assert_allclose(result[kind].data, every[0], rtol=1e-6)
        np.testing.assert_allclose(np.sort(result.tables["null"][kind]), np.sort(maxima), rtol=1e-4)
        np.testing.assert_array_equal(result[f"{kind}_p_fwe"].data, (maxima >= every[0][..., None]).mean(axis=-1))


@pytest.mark.parametrize(("two_sided", "p"), [(False, 0.001), (True, 0.0005)])
def test_clusters_form_at_an_uncorrected_p_of_one_in_a_thousand(two_sided, p):
    result = mg.fmri.group_test(smooth_study(9, (3, 4, 5)), inference="mass", two_sided=two_sided, n_permutations=20)
    assert result.summary["cluster_threshold"] == pytest.approx(stats.t.isf(p, 8))


@pytest.mark.parametrize("options", [{}, {"connectivity": 26, "extent_power": 1.0, "height_power": 1.5, "step": 0.2}])
@pytest.mark.parametrize("uncorrected", [False, True])
def test_the_convention_of_randomise_over_every_flip(device, options, uncorrected):
    maps, contrast = smooth_study(4, (6, 8, 9)), Contrast("mean", np.ones((1, 1)))
    analysis = Analysis(contrast, 16, tfce=(tfce := Tfce("randomise", **options, uncorrected=uncorrected)))
    design = Design(np.ones((4, 1)), ("mean",), (contrast,))
    stack = mg.Volume(maps)
    result = analyse(stack, Voxels.of(stack, None), design, [analysis], device=device, progress=None)
    ts = every_t(maps)
    step, inner = tfce.step or ts[0].max() / 100 * (1 + 1e-9), np.pad(np.ones((4, 6, 7)), 1)
    powers = tfce.connectivity, tfce.height_power, tfce.extent_power
    every = np.array([stepped_tfce(t * inner, np.arange(step, t.max(), step), *powers) for t in ts])
    np.testing.assert_allclose(result["tfce"].data, every[0], rtol=1e-5)
    np.testing.assert_allclose(np.sort(result.tables["null"]["tfce"]), np.sort(every.max(axis=(1, 2, 3))), rtol=1e-3)
    if uncorrected:
        np.testing.assert_array_equal(result["tfce_p_uncorrected"].data, (every >= every[0] * (1 - 1e-9)).mean(axis=0))


def exact_tfce(t, connectivity, two_sided=False):
    peer = pytest.importorskip("tfce", reason="the tfce package is not installed")
    return np.abs(peer.tfce(t, connectivity=connectivity, two_sided=two_sided))


def test_exact_tfce_of_every_flip(device):
    maps = smooth_study(4, (5, 8, 9))
    result = mg.fmri.group_test(maps, inference="tfce", two_sided=True, device=device)
    maxima = [exact_tfce(t, 6, two_sided=True).max() for t in every_t(maps)]
    np.testing.assert_allclose(np.sort(result.tables["null"]["tfce"]), np.sort(maxima), rtol=0.01)


@given(
    shape=st.tuples(st.integers(1, 20), st.integers(3, 20), st.integers(3, 20)),
    subjects=st.integers(4, 40),
    width=st.sampled_from([0, 1, 3]),
    connectivity=st.sampled_from([6, 18, 26]),
    seed=st.integers(0, 999),
)
def test_tfce_is_within_a_hundredth_of_the_exact_peak(real_device, shape, subjects, width, connectivity, seed):
    options = {"connectivity": connectivity, "two_sided": True, "n_permutations": 2, "device": real_device}
    result = mg.fmri.group_test(smooth_study(subjects, shape, seed, width), inference="tfce", **options)
    exact = exact_tfce(result["t"].data, connectivity, two_sided=True)
    np.testing.assert_allclose(result["tfce"].data, exact, atol=0.01 * exact.max())


def test_f_is_enhanced_as_z(real_device):
    design, weights = np.eye(3).repeat(4, axis=0), {"groups": np.array([[1, -1, 0], [0, 1, -1]])}
    result = mg.fmri.group_test(
        smooth_study(12, (8, 9, 10)), design, weights, inference="tfce", n_permutations=5, device=real_device
    )
    exact = exact_tfce(stats.norm.isf(stats.f.sf(result["F"].data, 2, 9)), 6)
    np.testing.assert_allclose(result["tfce"].data, exact, atol=0.01 * exact.max())


@pytest.mark.parametrize("connectivity", [6, 26])
def test_tfce_of_a_real_study(real_device, data, connectivity):
    folder = data("fmri/group_emoreg")
    options = {"mask": folder / "brain_mask.nii.gz", "connectivity": connectivity, "device": real_device}
    result = mg.fmri.group_test(folder / "contrasts_30.nii.gz", inference="tfce", n_permutations=20, **options)
    exact = exact_tfce(result["t"].data, connectivity)
    error = np.abs(result["tfce"].data - exact).max() / exact.max()
    print(f"TFCE with {connectivity} neighbours: peak {exact.max():.2f}, largest error {error:.3%} of it")
    assert error < 0.01


def test_a_small_budget_and_other_threads_give_the_same(device, monkeypatch):
    maps, design = smooth_study(60, (10, 10, 12)), np.column_stack([np.arange(60), np.arange(60) % 7, np.ones(60)])
    options = {"inference": ("extent", "mass", "tfce"), "cluster_threshold": 2, "n_permutations": 12, "device": device}
    expected = mg.fmri.group_test(maps, design, [1, 0, 0], **options)
    monkeypatch.setenv("MEDGPU_MEMORY_LIMIT", "500kB")
    monkeypatch.setenv("MEDGPU_THREADS", "3")
    result = mg.fmri.group_test(maps, design, [1, 0, 0], **options)
    for name in result:
        np.testing.assert_allclose(result[name].data, expected[name].data, rtol=1e-6)
    np.testing.assert_allclose(result.tables["null"], expected.tables["null"], rtol=1e-5)


def test_the_gpu_agrees_with_the_cpu_when_many_threads_race(gpu):
    maps = smooth_study(20, (40, 45, 50), width=1.5)
    options = {"inference": ("extent", "mass", "tfce"), "cluster_threshold": 0.5, "n_permutations": 300}
    result, again, expected = (mg.fmri.group_test(maps, **options, device=where) for where in (gpu, gpu, "cpu"))
    np.testing.assert_array_equal(result.tables["null"], again.tables["null"])
    np.testing.assert_allclose(result.tables["null"], expected.tables["null"], rtol=2e-3)
    np.testing.assert_allclose(result["tfce"].data, expected["tfce"].data, rtol=1e-5, atol=1e-3)


def test_the_cluster_table_keeps_signs_apart_and_gives_peaks_in_mm():
    t, p = np.zeros((3, 4, 6)), np.ones((3, 4, 6), np.float32)
    t[1, 2, 1:6], p[1, 2, 1:6] = [4, 6, -7, -5, -3], [0.05, 0.01, 0.002, 0.02, 0.06]
    affine = np.array([[-2, 0, 0, 90], [0, 3, 0, -10], [0, 0, 4, 5], [0, 0, 0, 1]])
    table = cluster_table(mg.Volume(t, affine), mg.Volume(p, affine), 0.05)
    expected = [[1, 2, 48, -7, 84, -4, 9, 0.002, 0, 2], [2, 2, 48, 6, 86, -4, 9, 0.01, 0, 2]]
    np.testing.assert_allclose(table, expected, rtol=1e-6)
    assert cluster_table(mg.Volume(t, affine), mg.Volume(p, affine), 0.001).empty


@pytest.mark.parametrize(
    "options", [{"inference": ("mass", "tfce")}, {"variance_fwhm": 3}, {"inference": "tfce", "tfce_convention": "palm"}]
)
@pytest.mark.parametrize("limit", ["40MB", "150MB"])
def test_a_gpu_budget_that_the_test_fills_is_enough(gpu, monkeypatch, options, limit):
    maps, design = smooth_study(60, (40, 45, 50)), np.column_stack([np.arange(60), np.arange(60) % 7, np.ones(60)])
    expected = mg.fmri.group_test(maps, design, [1, 0, 0], **options, n_permutations=200, device=gpu)
    monkeypatch.setenv("MEDGPU_MEMORY_LIMIT", limit)
    result = mg.fmri.group_test(maps, design, [1, 0, 0], **options, n_permutations=200, device=gpu)
    np.testing.assert_allclose(result.tables["null"], expected.tables["null"], rtol=2e-3)


@pytest.mark.parametrize(("connectivity", "width"), [(6, 0), (6, 1.5), (26, 0.7)])
def test_tfce_of_large_maps_with_plateaus_and_holes_is_the_sum_over_steps(device, connectivity, width):
    rng = np.random.default_rng(connectivity)
    noise = ndimage.gaussian_filter(rng.normal(size=(3, 12, 20, 22)), (0, *[width] * 3))
    mask = rng.random(noise.shape[1:]) < 0.9
    images = np.rint(3 * noise / noise.std()) * mask
    images[2] = -1
    expected = np.array([stepped_tfce(image + 0.5, range(1, 20), connectivity) for image in images])[:, mask]
    with compute.on(device) as backend:
        below = backend.upload(np.cumsum(np.arange(float(LEVELS)) ** 2))
        levels = Levels(backend.upload(np.ones(3), np.float32), 0.5, below, 0.5)
        maps = backend.upload(images[:, mask], np.float32)
        tfce = partial(loops_for(backend).tfce, maps, 1, levels, Grid.of(backend, mask, connectivity))
        np.testing.assert_allclose(backend.download(tfce(whole=True)), expected, rtol=1e-5)
        np.testing.assert_allclose(backend.download(tfce(whole=False)), expected.max(axis=1), rtol=1e-5)
