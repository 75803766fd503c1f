"""The live map's prewhitened fit, against dense algebra and against noise whose truth is known."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import linalg, signal, stats

import napari_medgpu as mg
from napari_medgpu import compute
from napari_medgpu.fmri import RealTimeSession
from napari_medgpu.fmri.realtime import autoregression
from napari_medgpu.fmri.realtime.lagged_sums import LaggedSums
from napari_medgpu.fmri.realtime.threshold import p_for_each_look
from napari_medgpu.fmri.realtime.whitened_design import DesignSoFar

AFFINE = np.diag([3.0, 3.0, 3.0, 1.0])
BLOCKS = "rest 14, faces 12, rest 9, houses 15"


def slow_noise(volumes, shape, kept, seed=0):
    shocks = np.random.default_rng(seed).normal(size=(volumes + 200, *shape))
    return signal.lfilter([np.sqrt(1 - kept**2)], [1, -kept], shocks, axis=0)[200:]


def fed(data, tr, contrast="faces", order=None, **options):
    options = {"motion": False, "fwhm": 0, "n_volumes": len(data), "device": "cpu"} | options
    with RealTimeSession(mg.Volume(data[0], AFFINE, tr=tr), BLOCKS, contrast, **options) as session:
        for index in range(len(data)) if order is None else order:
            session.add(data[index], index)
    return session


def lag_matrix(paired, lag):
    below = np.diag(paired[lag, lag:] / 2, -lag)
    return below + below.T


def summed(device, order, values, rows):
    with compute.on(device) as backend:
        sums = LaggedSums(backend, 3, rows.shape[1], values.shape[1], len(values))
        for index in order:
            sums.prepare(index, backend.upload(values[index]), rows.__getitem__)()
        return sums.paired, backend.download(sums.squares), backend.download(sums.products)


@settings(max_examples=10)
@given(order=st.lists(st.integers(0, 19), min_size=1, unique=True))
def test_the_sums_are_those_of_the_pairs_that_they_report_in_any_order(device, order):
    random = np.random.default_rng(0)
    values, rows = random.normal(size=(20, 7)).astype(np.float32), random.normal(size=(20, 2))
    paired, squares, products = summed(device, order, values, rows)
    assert np.flatnonzero(paired[0]).tolist() == sorted(order)
    for lag in range(4):
        lagged = lag_matrix(paired, lag) @ values
        np.testing.assert_allclose(squares[lag], (values * lagged).sum(axis=0), atol=1e-12)
        np.testing.assert_allclose(products[lag], rows.T @ lagged, atol=1e-12)


def test_a_volume_that_is_a_little_late_is_paired_with_all_its_neighbours():
    paired = summed("cpu", [0, 1, 2, 3, 5, 6, 7, 8, 4, 9], np.ones((10, 1), np.float32), np.ones((10, 1)))[0]
    assert paired.sum(axis=1).tolist() == [10, 9, 8, 7]


def test_the_filter_solves_the_yule_walker_equations():
    correlations = np.array([1, 0.6, 0.5, 0.2, 0.25])
    taps, variance = autoregression.whitening_filter(correlations)
    coefficients = linalg.solve_toeplitz(correlations[:-1], correlations[1:])
    np.testing.assert_allclose([*-taps[1:], variance], [*coefficients, 1 - coefficients @ correlations[1:]])
    np.testing.assert_allclose(autoregression.correlations_of(taps, 5), correlations, atol=1e-9)


@pytest.mark.parametrize(("tr", "volumes", "size"), [(0.4, 150, 10), (0.4, 150, 30), (1, 240, 10), (2, 30, 3)])
def test_strong_breathing_and_pulse_give_no_activity(tr, volumes, size):
    random = np.random.default_rng(0)
    times = tr * np.arange(volumes)[:, None, None, None]
    share = random.random((4, 10, 10))
    waves = share * np.sin(2 * np.pi * 0.3 * times + 6 * share) + 2 * share**8 * np.sin(2 * np.pi * 1.1 * times)
    data = np.float32(1000 + random.normal(size=waves.shape) + size * waves)
    t = fed(data, tr, fwhm=6).result()["t"]
    assert np.abs(t.data).max() < t.known.meaning.threshold


def test_with_gaps_the_true_noise_is_recovered_and_the_estimate_is_unbiased_efficient_and_of_variance_1():
    came = ~np.isin(np.arange(90), [20, 50, 51])
    rows = np.c_[np.arange(90) % 5 < 2, np.vander(np.linspace(-1, 1, 90), 4)] * came[:, None]
    paired = np.array([came & np.r_[np.zeros(lag, bool), came[: 90 - lag]] for lag in range(4)])
    lags = np.array([lag_matrix(paired, lag) for lag in range(4)])
    covariance = linalg.toeplitz(0.7 ** np.arange(90))
    leaves = np.eye(90) - rows @ np.linalg.pinv(rows)
    design = DesignSoFar(rows, 5, paired)
    taps = autoregression.unbiased_filter(np.einsum("kij,ij->k", lags, leaves @ covariance @ leaves), design.expected)
    np.testing.assert_allclose(taps, [1, -0.7, 0, 0], atol=1e-3)

    weighting = design.weighting(np.eye(1, 5), 1, taps)
    to_sums = np.vstack(rows.T @ lags)
    effect, tested = weighting.effect @ to_sums, (weighting.tested @ to_sums)[0]
    np.testing.assert_allclose(effect @ rows, np.eye(5)[0], atol=1e-9)
    assert tested @ covariance @ tested == pytest.approx(1, abs=5e-3)
    best = np.linalg.inv(rows[came].T @ np.linalg.solve(covariance[came][:, came], rows[came]))[0, 0]
    ordinary = np.linalg.pinv(rows)[0]
    assert effect @ covariance @ effect < 1.03 * best < 0.9 * ordinary @ covariance @ ordinary


@pytest.mark.parametrize("tr", [0.5, 2])
def test_null_t_has_a_spread_of_1_in_slow_noise_and_in_white_noise_beside_it(real_device, tr):
    volumes = round(200 / tr)
    data = np.random.default_rng(1).normal(1000, 1, (volumes, 4, 16, 32))
    data[..., :16] += slow_noise(volumes, (4, 16, 16), np.exp(-tr / 6))
    data += 0.7 * np.sin(2 * np.pi * 0.3 * tr * np.arange(volumes))[:, None, None, None] * (data[0] - 1000)
    order = [index for index in range(volumes) if index % 37 != 5]
    session = fed(data, tr, order=order, device=real_device)
    t = session.statistic().data
    assert 0.8 < t[..., :14].std() < 1.08 and 0.8 < t[..., 18:].std() < 1.08 and abs(t).max() < session.threshold()
    assert fed(data, tr, order=order, noise_model="ols").statistic().data[..., :14].std() > 1.2


def test_null_f_has_a_mean_of_1_and_the_threshold_of_t_is_for_both_signs_and_all_looks(real_device):
    data = 1000 + slow_noise(150, (4, 16, 16), 0.6)
    result = fed(data, 2, {"both": "faces; houses", "faces": "faces"}, device=real_device).result()
    assert 0.8 < result["both/F"].data.mean() < 1.1
    expected = stats.t.isf(p_for_each_look(0.05 / 1024, 150, 1) / 2, result.summary["faces/df"])
    assert result.maps["faces/t"].two_sided and result.maps["faces/t"].threshold == pytest.approx(expected)


def test_the_device_does_not_change_the_map_and_a_known_effect_is_found(device):
    data = 1000 + slow_noise(80, (2, 5, 6), 0.5)
    regressor = fed(data, 2).result().tables["design"]["faces"].to_numpy()
    data[:, 1, 2, 3] += 20 * regressor
    data[:, 0, 0] = 5
    found, expected = (fed(data, 2, device=where).result() for where in (device, "cpu"))
    np.testing.assert_allclose(found["t"].data, expected["t"].data, atol=1e-3, rtol=1e-3)
    assert np.argwhere(abs(found["t"].data) > found.maps["t"].threshold).tolist() == [[1, 2, 3]]
    assert found["effect"].data[1, 2, 3] == pytest.approx(20, abs=1)
    assert not found["t"].covered[0, 0].any() and found.mask.data.sum() == 54


def test_every_look_from_the_first_is_finite_even_without_noise():
    data = np.full((30, 1, 2, 3), 100.0)
    data[:, 0, 0, 0] += np.arange(30)
    with RealTimeSession(data[0], BLOCKS, "faces", tr=2, motion=False, fwhm=0, device="cpu") as session:
        for frame in data:
            session.add(frame)
            if (t := session.statistic()) is not None:
                assert np.isfinite(t.data).all() and abs(t.data).max() < session.threshold() < np.inf
    assert t is not None


def test_a_mouse_gets_lengths_that_suit_its_head():
    reference = mg.Volume(np.ones((4, 8, 8)), np.diag([0.4, 0.4, 0.4, 1]), tr=1)
    with RealTimeSession(reference, motion=False, device="cpu") as session:
        assert (session.fwhm, session.head_radius) == (0.8, 6.7)


@settings(max_examples=10)
@given(power=st.integers(-30, 30))
def test_the_residuals_do_not_depend_on_the_size_of_a_regressor(power):
    random = np.random.default_rng(0)
    plain = np.c_[np.arange(20) == 19, np.vander(np.arange(20) / 100, 4)]
    rows, values = plain * [10.0**power, 1, 1, 1, 1], random.normal(size=20)
    to_coefficients, to_fitted = DesignSoFar(rows, 5, np.ones((1, 20), bool)).residual_terms()
    sums = rows.T @ values
    rss = values @ values + (to_coefficients @ sums) @ (to_fitted[0] @ sums - 2 * sums)
    assert rss == pytest.approx(np.linalg.lstsq(plain, values)[1][0], rel=1e-9)


def test_whole_numbers_that_the_drift_fits_by_chance_give_no_activity_in_the_first_volumes():
    data = np.random.default_rng(0).normal(1000, 5, (14, 10, 20, 20)).round()
    with RealTimeSession(data[0], "rest 9, task 20", tr=2, motion=False, fwhm=0, device="cpu") as session:
        for frame in data:
            session.add(frame)
            assert (t := session.statistic()) is None or abs(t.data).max() < session.threshold()
    assert t is not None


@pytest.mark.parametrize(("volumes", "rank"), [(1, 1), (30, 1), (300, 1), (100, 2)])
def test_a_random_walk_that_is_tested_after_every_step_errs_as_often_as_it_is_allowed(volumes, rank):
    random = np.random.default_rng(0)
    sums, crossed = np.zeros((rank, 100_000)), False
    threshold = stats.chi2.isf(p_for_each_look(0.005, volumes, rank), rank)
    for count in range(1, volumes + 1):
        sums += random.standard_normal(sums.shape)
        crossed |= (sums**2).sum(axis=0) > count * threshold
    assert crossed.mean() == pytest.approx(0.005, rel=0.2)


@pytest.mark.parametrize("noise_model", ["ar", "ols"])
def test_a_response_that_has_begun_only_by_rounding_has_no_map(noise_model):
    data = np.random.default_rng(0).normal(1000, 5, (21, 2, 3, 4))
    options = {"tr": 1, "n_volumes": 240, "motion": False, "fwhm": 0, "noise_model": noise_model, "device": "cpu"}
    with RealTimeSession(data[0], {"task": [[18.97, 23.4]]}, **options) as session:
        for frame in data[:20]:
            session.add(frame)
        assert session.statistic() is None
        session.add(data[20])
        assert session.statistic() is not None
