"""The single-subject statistics and their null distributions, against plain float64 arithmetic and peers."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import linalg, ndimage, optimize, signal, stats

import napari_medgpu as mg
from napari_medgpu import compute
from napari_medgpu.fmri.subject import innovations, noise, sums_cuda
from napari_medgpu.fmri.subject.permutation import draw_orders
from napari_medgpu.fmri.subject.series import MemoryNeeds, Series
from napari_medgpu.fmri.subject.spatial_filters import Basis, Box, Gaussian
from napari_medgpu.fmri.subject.sums import summer_for

BLOCKS = "rest 10, faces 10, rest 6, houses 12"
SPACING = np.array([4.0, 3.0, 2.5])


def scan(frames=45, shape=(4, 5, 7), seed=0, rho=0.3):
    values = signal.lfilter([1], [1, -rho], np.random.default_rng(seed).normal(size=(frames, *shape)), axis=0)
    values[:, shape[0] // 2, 2, 2:5] += 2 * (np.arange(frames)[:, None] % 19 // 5 == 2)
    return mg.Volume((values + 1000).astype(np.float32), np.diag([*SPACING[::-1], 1]), tr=2)


@pytest.fixture
def models(monkeypatch):
    """The noise model of each run that is tested."""
    found, fit_noise = [], noise.fit_noise
    monkeypatch.setattr(noise, "fit_noise", lambda *given: found.append(fit_noise(*given)) or found[-1])
    return found


def ragged(shape=(4, 5, 7)):
    return np.random.default_rng(1).random(shape) < 0.8


def smoothed(data, mask, fwhm):
    def blur(values):
        return ndimage.gaussian_filter(
            values * mask, fwhm / np.sqrt(8 * np.log(2)) / SPACING, mode="constant", axes=(-3, -2, -1)
        )

    return blur(np.asarray(data, float))[:, mask] / blur(np.ones(mask.shape))[mask]


def through_basis(data, mask, basis):
    """(filters, frames, voxels)"""
    kernels = np.zeros((basis.count, *(2 * np.array(basis.reach) + 1)))
    for step, weights in zip(basis.steps, basis.weights, strict=True):
        for side in (1, -1):
            kernels[(slice(None), *(basis.reach + side * step))] += weights
    return np.array([ndimage.convolve(data * mask, kernel[None], mode="constant")[:, mask] for kernel in kernels])


def plain_fit(design, data, weights):
    """The effects, and t for one row of weights or F for several."""
    beta, df = np.linalg.pinv(design) @ data, len(design) - np.linalg.matrix_rank(design)
    variance, effect = ((data - design @ beta) ** 2).sum(axis=0) / df, weights @ beta
    covariance = weights @ np.linalg.pinv(design.T @ design) @ weights.T
    if len(weights) == 1:
        return effect[0], effect[0] / np.sqrt(variance * covariance[0, 0])
    return effect, (effect * np.linalg.solve(covariance, effect)).sum(axis=0) / len(weights) / variance


def weights_in(result, prefix=""):
    return np.array(result.settings["contrasts"][result.summary[f"{prefix}contrast"]])


@pytest.mark.parametrize(
    ("shape", "fwhm", "dimensions", "lags", "steps"),
    [
        ((14, 5, 37), 6, 0, 4, False),
        ((3, 17, 9), 13, 0, 6, True),
        ((1, 6, 5), 0, 0, 13, False),
        ((3, 17, 19), 0, 0, 4, True),
        ((4, 5, 7), 7, 2, 8, False),
        ((4, 5, 7), 7, 3, 4, False),
    ],
)
def test_the_hot_loop_reorders_recolours_filters_and_sums(device, monkeypatch, shape, fwhm, dimensions, lags, steps):
    monkeypatch.setattr(sums_cuda, "_LONGEST_STRETCH", 8)

    rng, mask, runs = np.random.default_rng(0), ragged(shape), [slice(0, 19), slice(19, 25)]
    box, voxels = Box(mask, SPACING), mask.sum()
    filters = Basis.of(box, fwhm, dimensions) if dimensions else Gaussian.of(box, fwhm)
    white, regressors = rng.normal(size=(25, voxels)), rng.normal(size=(25, 5))
    colours, orders = rng.uniform(-0.2, 0.2, (2, lags, voxels)), draw_orders(runs, 0, slice(1, 3))
    with compute.on(device) as backend:
        series = Series(backend.upload(white, "f4"), runs, list(backend.upload(colours, "f4")), regressors)
        sums = summer_for(backend, box, filters, series, MemoryNeeds(0, 0, 2), steps=steps)(orders)
        squares, products = backend.download(sums.squares), backend.download(sums.products)
    for number, order in enumerate(orders):
        data = np.zeros((25, *shape))
        for run, own in zip(runs, colours, strict=True):
            data[run, mask] = np.transpose(
                [signal.lfilter([1], [1, *-a], w) for a, w in zip(own.T, white[order[run]].T, strict=True)]
            )
        if dimensions:
            out = through_basis(data, mask, filters)
        else:
            for axis, taps in enumerate(filters.taps, 1):
                data = ndimage.convolve1d(data, np.r_[taps[:0:-1], taps], axis, mode="constant")
            out = data[None, :, mask]
        expected = [(out[i] * out[j]).sum(axis=0) for i, j in zip(*np.tril_indices(len(out)), strict=True)]
        expected += [sum((np.diff(out[0, run], axis=0) ** 2).sum(axis=0) for run in runs)] * steps
        np.testing.assert_allclose(squares[: len(expected), number], expected, rtol=1e-4, atol=1e-5)
        np.testing.assert_allclose(products[:, :, number], np.einsum("tc,ftv->cfv", regressors, out), atol=1e-4)


def test_t_f_and_the_effect_are_those_of_the_smoothed_data(real_device):
    bold, mask = scan(), ragged()
    contrasts = {"t": "faces - houses", "f": "faces; houses"}
    result = mg.fmri.subject_test(bold, BLOCKS, contrasts, mask=mask, n_permutations=2, device=real_device)
    design, data = result.tables["design"].to_numpy(), smoothed(bold.data, mask, 6)
    effect, t = plain_fit(design, data, weights_in(result, "t/"))
    np.testing.assert_allclose(result["t/t"].data[mask], t, atol=1e-4)
    np.testing.assert_allclose(result["t/effect"].data[mask], 100 * effect / data.mean(axis=0), atol=1e-5)
    np.testing.assert_allclose(
        result["f/F"].data[mask], plain_fit(design, data, weights_in(result, "f/"))[1], rtol=1e-3, atol=1e-4
    )


def test_prewhitening_is_generalised_least_squares(real_device):
    bold, mask = [scan(rho=0.5), scan(38, seed=1, rho=0.5)], ragged()
    contrasts = {"t": "faces - houses", "f": "faces; houses"}
    result = mg.fmri.subject_test(
        bold, BLOCKS, contrasts, mask=mask, noise_model="ar", scaling="none", n_permutations=2, device=real_device
    )
    design, data = result.tables["design"].to_numpy(), np.vstack([smoothed(run.data, mask, 6) for run in bold])
    steps, identity = np.delete(np.diff(np.eye(83), axis=0), 44, axis=0), np.eye(83)
    leftover, lags = identity - design @ np.linalg.pinv(design), np.abs(np.subtract.outer(range(83), range(83)))
    same_run = np.equal.outer(np.arange(83) < 45, np.arange(83) < 45)

    def ratio(covariance):
        return np.trace(steps @ leftover @ covariance @ leftover @ steps.T) / np.trace(leftover @ covariance)

    for voxel in range(0, mask.sum(), 9):
        y = data[:, voxel : voxel + 1]
        rho = optimize.brentq(lambda rho, y=y: ratio(rho**lags * same_run) - ratio(y @ y.T), -0.9, 0.99)
        whiten = np.linalg.cholesky((1 - min(rho, 0.9)) ** 2 * identity + min(rho, 0.9) * steps.T @ steps).T
        effect, t = plain_fit(whiten @ design, whiten @ y, weights_in(result, "t/"))
        f = plain_fit(whiten @ design, whiten @ y, weights_in(result, "f/"))[1]
        found = [result[name].data[mask][voxel] for name in ("t/effect", "t/t", "f/F")]
        np.testing.assert_allclose(found, [effect[0], t[0], f[0]], rtol=0.05, atol=0.02)


def test_z_and_the_variance_follow_from_each_runs_noise_model(real_device, models):
    bold, mask = [scan(90, rho=0.5), scan(82, seed=1, rho=0.2)], ragged()
    contrasts = {"t": "faces - houses", "f": "faces; houses"}
    result = mg.fmri.subject_test(
        bold, BLOCKS, contrasts, mask=mask, scaling="none", n_permutations=1, device=real_device
    )
    design, data = result.tables["design"].to_numpy(), np.vstack([smoothed(run.data, mask, 6) for run in bold])
    estimator, runs = (weights_in(result, "t/") @ np.linalg.pinv(design))[0], [slice(0, 90), slice(90, 172)]
    for voxel in range(0, mask.sum(), 9):
        rows, variance = [], 0
        for run, model in zip(runs, models[:2], strict=True):
            taps = np.r_[1, -compute.to_host(model.coefficients)[:, voxel]]
            white = signal.lfilter(taps, 1, np.c_[design[run], data[run, voxel]], axis=0)[6:]
            left = white[:, -1] - white[:, :2] @ np.linalg.lstsq(design, data[:, voxel])[0][:2]
            left -= white[:, 2:-1] @ np.linalg.lstsq(white[:, 2:-1], left)[0]
            innovation = left @ left / (len(left) - 5)  # a run's own four columns, and half of the two conditions
            rows.append(white / np.sqrt(innovation))
            variance += innovation * (signal.lfilter([1], taps, np.pad(estimator[run], (0, 500))) ** 2).sum()
        white = np.vstack(rows)
        t, f = (plain_fit(white[:, :-1], white[:, -1:], weights_in(result, name))[1][0] for name in ("t/", "f/"))
        inflation = 1 + 2 / 75  # Meier's, for two runs of 75 degrees of freedom
        z_of_t = stats.norm.isf(stats.t.sf(t / np.sqrt(inflation), result.summary["t/effective_df"]))
        z_of_f = max(0, stats.norm.isf(stats.f.sf(f / inflation, 2, result.summary["f/effective_df"])))
        found = [result[name].data[mask][voxel] for name in ("t/z", "f/z", "t/variance")]
        np.testing.assert_allclose(found, [z_of_t, z_of_f, variance], rtol=0.01, atol=1e-4)


def test_permuted_maps_are_as_smooth_as_the_slow_noise():
    rng, mask = np.random.default_rng(0), np.ones((1, 40, 40), bool)
    slow = ndimage.gaussian_filter(rng.normal(size=(200, 40, 40)), (3, 3, 3), mode="wrap")
    fast = np.diff(ndimage.gaussian_filter(rng.normal(size=(202, 40, 40)), (0, 1.5, 1.5), mode="wrap"), 2, axis=0)
    white = (slow / slow.std() + 3 * fast / fast.std()).reshape(200, -1).astype(np.float32)
    before = white.copy()
    with compute.on("cpu") as backend:
        colourless = noise.Noise(np.zeros((4, mask.size), np.float32))
        innovations.whiten_to_slow_smoothness(backend, white, colourless, 2.0, mask, 0, compute.Progress(None, 1))
    roughness = [np.diff(each.reshape(200, 40, 40)).std() / each.std() for each in (before, white, slow)]
    assert roughness[0] > 1.5 * roughness[2] and roughness[1] == pytest.approx(roughness[2], rel=0.15)
    np.testing.assert_allclose((white**2).sum(axis=0), (before**2).sum(axis=0), rtol=1e-4)


def best_correlation(outputs, x):
    """Of x with any non-negative mixture of the columns, by non-negative least squares."""
    weights, rest = optimize.nnls(outputs, x / np.linalg.norm(x))
    return (
        np.sqrt(1 - rest**2)
        if weights.any()
        else (x @ outputs / np.linalg.norm(outputs, axis=0)).max() / np.linalg.norm(x)
    )


@pytest.mark.parametrize(("basis", "two_sided"), [("2d", False), ("3d", True)])
def test_restricted_cca_is_the_exact_optimum(device, basis, two_sided):
    bold, mask = scan(), ragged()
    options = {"statistic": "rcca", "basis": basis, "fwhm": 8, "two_sided": two_sided, "n_permutations": 2}
    contrasts = {"t": "faces", "f": "faces; houses"}
    result = mg.fmri.subject_test(bold, BLOCKS, contrasts, mask=mask, device=device, **options)
    design = result.tables["design"].to_numpy()
    outputs = through_basis(bold.data.astype(float), mask, Basis.of(Box(mask, SPACING), 8, int(basis[0])))

    def less(values, nuisance):
        return values - nuisance @ np.linalg.pinv(nuisance) @ values

    x, pair = less(design[:, 0], design[:, 1:]), np.linalg.qr(less(design[:, :2], design[:, 2:]))[0]
    for voxel in range(mask.sum()):
        own = less(outputs[:, :, voxel].T, design[:, 1:])
        up, down = best_correlation(own, x), best_correlation(own, -x)
        assert result["t/correlation"].data[mask][voxel] == pytest.approx(
            -down if two_sided and down > up else up, abs=2e-4
        )
        if voxel % 10 == 0:
            own = less(outputs[:, :, voxel].T, design[:, 2:])
            best = max(best_correlation(own, pair @ (np.cos(a), np.sin(a))) for a in np.radians(np.arange(0, 360, 2)))
            assert result["f/correlation"].data[mask][voxel] == pytest.approx(best, abs=3e-4)


@pytest.mark.parametrize("dimensions", [2, 3])
def test_the_oriented_filters_add_up_to_the_gaussian(dimensions):
    basis = Basis.of(Box(np.ones((15, 15, 15), bool), SPACING), 8, dimensions)
    gaussian = np.exp(-4 * np.log(2) * ((basis.steps * SPACING / 8) ** 2).sum(axis=1)) / (1 + ~basis.steps.any(axis=1))
    assert basis.count == {2: 4, 3: 7}[dimensions] and basis.weights.min() >= 0
    assert optimize.nnls(basis.weights[:, 1:].astype(float), gaussian)[1] < 1e-6


@pytest.mark.parametrize("null_model", ["adaptive", "ar4"])
def test_each_null_maximum_is_that_of_a_whitened_reordered_and_recoloured_run(device, models, monkeypatch, null_model):
    monkeypatch.setattr(innovations, "_FEWEST_WINDOWS", 1000)  # so that the innovations are smoothed no further
    bold, mask = scan(), ragged()
    options = {"inference": ("extent", "mass"), "cluster_threshold": 1.0, "n_permutations": 6, "seed": 3}
    options["null_model"] = null_model
    result = mg.fmri.subject_test(bold, BLOCKS, "faces", mask=mask, device=device, **options)
    design, data = result.tables["design"].to_numpy(), smoothed(bold.data, mask, 6 * (null_model == "adaptive"))
    residuals, colours = data - design @ np.linalg.pinv(design) @ data, compute.to_host(models[0].coefficients).T
    white = np.empty_like(residuals)
    for voxel, own in enumerate(colours):  # exactly, by the model's own covariance matrix
        impulse = signal.lfilter([1], [1, *-own], np.eye(1, 2000)[0])
        covariances = np.array([impulse[lag:] @ impulse[: 2000 - lag] for lag in range(45)])
        matrix = covariances[np.abs(np.subtract.outer(range(45), range(45)))]
        white[:, voxel] = np.linalg.solve(np.linalg.cholesky(matrix), residuals[:, voxel])
    expected, reached = [], 0
    for order in [None, *draw_orders([slice(0, 45)], 3, slice(1, 6))]:
        run, t = np.array(bold.data, float), np.zeros(mask.shape)
        if order is not None:
            run[:, mask] = np.transpose(
                [signal.lfilter([1], [1, *-a], w) for a, w in zip(colours, white[order].T, strict=True)]
            )
        fwhm = 6 if order is None or null_model == "ar4" else 0
        t[mask] = plain_fit(design, smoothed(run, mask, fwhm), weights_in(result))[1]
        labels = ndimage.label(t > 1, np.ones((3, 3, 3)))[0][t > 1]
        expected.append([t[mask].max(), np.bincount(labels, minlength=1).max(), np.bincount(labels, t[t > 1], 1).max()])
        reached += t[mask] >= result["t"].data[mask] - 1e-4
    np.testing.assert_allclose(result.tables["null"], expected, rtol=1e-3)
    np.testing.assert_allclose(result["p_uncorrected"].data[mask], reached / 6)
    p = (np.array(expected)[:, :1] >= result["t"].data[mask] - 1e-4).mean(axis=0)
    np.testing.assert_allclose(result["p_fwe"].data[mask], p, rtol=1e-6)


@given(st.lists(st.floats(-1.5, 1.5), min_size=4, max_size=4))
def test_any_autocorrelations_give_a_stable_model(correlations):
    model = noise._levinson(compute.Backend(), np.array([1, *correlations], np.float32)[:, None])[0]
    assert np.abs(np.roots([1, *-model[:, 0].astype(float)])).max() < 1


@pytest.mark.parametrize("order", [4, 7])
def test_a_model_solves_the_yule_walker_equations_and_continues_its_autocorrelations(device, order):
    series = signal.lfilter([1], [1, -0.6, 0.3], np.random.default_rng(0).normal(size=(60, 150)), axis=0)
    covariances = np.array([(series[lag:] * series[: 60 - lag]).sum(axis=0) for lag in range(order + 1)])
    with compute.on(device) as backend:
        found = noise._levinson(backend, backend.upload(covariances, "f4"))
        extended = backend.download(noise._extended(backend, found[1], found[0]))
        predictors, _, errors = map(backend.download, found)
    for voxel, own in enumerate((covariances / covariances[0]).T):
        expected = linalg.solve_toeplitz(own[:-1], own[1:])
        response = signal.lfilter([1], [1, *-expected], np.eye(1, 500)[0])
        np.testing.assert_allclose(predictors[:, voxel], expected, atol=1e-5)
        assert errors[voxel] == pytest.approx(1 - expected @ own[1:], abs=1e-5)
        lagged = np.correlate(np.pad(response, (0, len(extended) - 1)), response)
        np.testing.assert_allclose(extended[:, voxel], lagged / lagged[0], atol=1e-5)


def test_the_devices_tame_impossible_autocorrelations_alike(emulated):
    covariances = np.random.default_rng(0).uniform(-1, 1, (9, 200)).astype(np.float32)
    covariances[0] = 1
    with compute.on(emulated) as backend:
        found = noise._levinson(backend, covariances)[0]
    np.testing.assert_allclose(found, noise._levinson(compute.Backend(), covariances)[0], atol=1e-4)


def test_the_noise_model_is_free_of_the_bias_that_the_design_causes(models):
    mg.fmri.subject_test(scan(80, (8, 24, 24), rho=0.4), BLOCKS, "faces", fwhm=0, n_permutations=1, device="cpu")
    np.testing.assert_allclose(models[-1].coefficients.mean(axis=1), 0.4 * np.eye(4)[0], atol=0.03)


def test_pooling_keeps_true_differences_between_neighbours(models):
    even, slow = scan(120, (4, 16, 16), rho=0), np.random.default_rng(0).random((4, 16, 16)) < 0.5
    mixed = even.with_data(np.where(slow, scan(120, slow.shape, rho=0.5).data, even.data))
    for bold in (even, mixed):
        mg.fmri.subject_test(bold, BLOCKS, "faces", fwhm=0, n_permutations=1, device="cpu")
    spreads = [model.coefficients[0].std() for model in models]  # for each run, that of the fit and that of the null
    assert max(spreads[:2]) < 0.04 and spreads[2:] == pytest.approx([0.25, 0.25], abs=0.04)


@given(st.integers(0, 200), st.integers(1, 80), st.integers(0, 9))
def test_draws_do_not_depend_on_the_batch_and_stay_within_runs(start, count, seed):
    runs = [slice(0, 21), slice(21, 50)]
    orders = draw_orders(runs, seed, slice(start, start + count))
    np.testing.assert_array_equal(orders, draw_orders(runs, seed, slice(0, 300))[start : start + count])
    for run in runs:
        assert (np.sort(orders[:, run]) == np.arange(50)[run]).all()


@pytest.mark.parametrize("options", [{"noise_model": "ar"}, {"statistic": "rcca"}], ids=["ar", "rcca"])
def test_a_small_budget_and_another_device_give_the_same_result(real_device, monkeypatch, options):
    bold = scan(90, (10, 24, 24))
    options = options | {"n_permutations": 40, "inference": ("mass", "tfce"), "two_sided": True}
    roomy = mg.fmri.subject_test(bold, BLOCKS, "faces", device="cpu", **options)
    monkeypatch.setenv("MEDGPU_MEMORY_LIMIT", "8MB")
    monkeypatch.setenv("MEDGPU_THREADS", "8")
    tight = mg.fmri.subject_test(bold, BLOCKS, "faces", device=real_device, **options)
    np.testing.assert_allclose(tight.tables["null"], roomy.tables["null"], rtol=2e-3)


@pytest.mark.parametrize("factor", [1e-20, 1e20])
def test_the_unit_of_the_data_does_not_matter(factor):
    bold = scan()
    results = [
        mg.fmri.subject_test(given, BLOCKS, "faces", n_permutations=9, device="cpu")
        for given in (bold, bold.with_data(bold.data * np.float32(factor)))
    ]
    np.testing.assert_allclose(results[1].tables["null"], results[0].tables["null"], rtol=1e-3)
    np.testing.assert_allclose(results[1]["effect"].data, results[0]["effect"].data, atol=1e-4)
    np.testing.assert_allclose(results[1]["variance"].data, results[0]["variance"].data, rtol=0.01)


def reference(data, name):
    return mg.load(data(f"fmri/reference/{name}_t.nii.gz")).data


@pytest.mark.parametrize("ready", [True, False], ids=["its design", "our design"])
def test_nilearns_t_maps(real_device, data, ready):
    cases = [
        ("task_av/{}", "bold", "mask", "av", {"visual": "visual", "auditory": "auditory"}),
        ("task_haxby/run01_{}", "bold_1slice", "mask_1slice", "haxby01", {"house-face": "house - face"}),
    ]
    for pattern, bold, mask, name, contrasts in cases:
        model = {"events": data(f"fmri/{pattern.format('events.tsv')}")}
        model = {"design": data(f"fmri/reference/{name}_design.tsv")} if ready else model
        mask = mg.load(data(f"fmri/{pattern.partition('/')[0]}/{mask}.nii.gz"))
        for key, contrast in contrasts.items():
            options = {"mask": mask, "fwhm": 0, "n_permutations": 1, "device": real_device}
            result = mg.fmri.subject_test(
                data(f"fmri/{pattern.format(bold)}.nii.gz"), contrast=contrast, **model, **options
            )
            np.testing.assert_allclose(result["t"].data, reference(data, f"{name}_ols_{key}"), atol=1e-3)


def test_visual_and_auditory_cortex_survive_correction(real_device, data):
    given = [data(f"fmri/task_av/{name}") for name in ("bold.nii.gz", "events.tsv")]
    options = {"mask": data("fmri/task_av/mask.nii.gz"), "n_permutations": 100, "device": real_device}
    plain = mg.fmri.subject_test(*given, ["visual", "auditory"], fwhm=6, **options)
    whitened = mg.fmri.subject_test(*given, ["visual", "auditory"], fwhm=0, noise_model="ar", **options)
    for name, peak in {"visual": (7, 9, 35), "auditory": (8, 30, 20)}.items():
        assert plain[f"{name}/p_fwe"].data[peak] <= 0.0101 and whitened[f"{name}/p_fwe"].data[peak] <= 0.0101
        assert 50 < plain.summary[f"{name}/significant_voxel"] < 1000
        inner = np.s_[2:-2, 3:-3, 3:-3]  # nilearn mirrors the image at its edge
        np.testing.assert_allclose(
            plain[f"{name}/t"].data[inner], reference(data, f"av_ols_fwhm6_{name}")[inner], atol=2e-3
        )
        assert np.corrcoef(whitened[f"{name}/t"].data.ravel(), reference(data, f"av_ar1_{name}").ravel())[0, 1] > 0.98


@given(st.lists(st.floats(-1, 1), min_size=20, max_size=20))
def test_a_long_model_stays_stable_whatever_the_autocorrelations(correlations):
    """At a short TR, a few voxels of every brain get estimates that no noise could give."""
    model = noise._levinson(compute.Backend(), np.array([1, *correlations], np.float32)[:, None])[0][:, 0]
    assert np.abs(np.roots([1, *-model.astype(float)])).max(initial=0) < 1 + 1e-3
