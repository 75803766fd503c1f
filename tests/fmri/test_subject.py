"""The single-subject test as people use it: its model, its error rate, its report and its refusals."""

import json

import numpy as np
import pandas
import pytest
from scipy import ndimage, signal, stats

import napari_medgpu as mg
from napari_medgpu.errors import MedGPUError
from napari_medgpu.fmri.methods_text import methods_text
from napari_medgpu.fmri.subject import parametric
from napari_medgpu.fmri.subject.time_course import time_course
from napari_medgpu.stats.analysis import Contrast, Design
from napari_medgpu.stats.glm import model_for

BLOCKS = "rest 14, faces 10, rest 6, houses 12"
GRID = np.diag([3, 3, 3, 1])


def scan(frames=60, shape=(3, 6, 7), seed=0, **known):
    values = 100 + np.random.default_rng(seed).normal(size=(frames, *shape))
    return mg.Volume(values.astype(np.float32), GRID, **{"tr": 2} | known)


def run(bold=None, events=BLOCKS, contrast="faces - houses", **options):
    options = {"n_permutations": 20, "device": "cpu"} | options
    return mg.fmri.subject_test(scan() if bold is None else bold, events, contrast, **options)


def spm_response(times, onset, duration):
    def integral(t):
        t = np.clip(t, 0, 32)
        return (stats.gamma.cdf(t, 6) - stats.gamma.cdf(t, 16) / 6) / (5 / 6)

    return integral(times - onset) - integral(times - onset - duration)


@pytest.mark.parametrize("start", [None, 1.0])
def test_a_condition_is_spms_response_sampled_at_the_slices_reference_time(start):
    events = {"a": [[10, 12, 1], [70, 5, 2]], "early": [[-40, 50]]}
    design = run(scan(start_time=start), events, "a").tables["design"]
    times = 2 * np.arange(60) + (start or 0)
    np.testing.assert_allclose(design["a"], spm_response(times, 10, 12) + 2 * spm_response(times, 70, 5), atol=0.04)
    np.testing.assert_allclose(design["early"], spm_response(times, -40, 50), atol=0.02)
    assert list(design) == ["a", "early", "drift_1", "drift_2", "drift_3", "constant"]


def test_uncorrected_slices_are_modelled_at_their_middle():
    raw, shifted = run(scan(slice_times=[0, 1.5, 0.75])), run(scan(start_time=0.75))
    np.testing.assert_array_equal(raw.tables["design"], shifted.tables["design"])
    in_ms = run(scan(slice_times=[0, 1500, 750]))
    assert in_ms.settings["start_time"] == [0] and "not seconds within its TR" in in_ms.warnings[0]


def test_a_task_that_the_cosines_remove_is_reported():
    assert "of task. Lower high_pass" in run(scan(180), "rest 60, task 60", None, drift="cosine").warnings[0]
    assert not run(scan(180), "rest 30, task 30", None, drift="cosine").warnings


def test_derivative_and_cosine_drift_span_nilearns_design():
    from nilearn.glm.first_level import make_first_level_design_matrix

    events = pandas.DataFrame({"onset": [8, 50, 90], "duration": 9, "trial_type": ["a", "b", "a"]})
    ours = run(None, events, "a", derivative=True, drift="cosine", high_pass=0.02).tables["design"].to_numpy()
    theirs = make_first_level_design_matrix(2.0 * np.arange(60), events, "spm + derivative", high_pass=0.02).to_numpy()
    np.testing.assert_allclose(ours @ np.linalg.pinv(ours), theirs @ np.linalg.pinv(theirs), atol=1e-8)


def test_runs_share_conditions_and_have_their_own_baseline_and_voxel_order():
    first, second = scan(), scan(50, seed=1)
    plain = run([first, second], [BLOCKS, "faces 10, rest 20"], scaling="none")
    mirror = np.array([[-1, 0, 0, 6], [0, 1, 0, 0], [0, 0, 1, 0], [0, 0, 0, 1]])
    moved = mg.Volume(second.data[..., ::-1] + 50 + np.arange(50)[:, None, None, None], GRID @ mirror, tr=2)
    again = run([first, moved], [BLOCKS, "faces 10, rest 20"], scaling="none")
    np.testing.assert_allclose(again["t"].data, plain["t"].data, atol=1e-3)
    assert plain.summary["df"] == 110 - 10 and not plain.tables["design"]["houses"][60:].any()


def test_confounds_are_removed_and_a_constant_one_changes_nothing():
    bold, motion = scan(), np.random.default_rng(1).normal(size=(60, 2))
    moved = bold.with_data(bold.data + 5 * motion[:, :1, None, None])
    clean, redundant = run(bold, confounds=motion), run(moved, confounds=np.c_[motion, np.full(60, 0.1), np.zeros(60)])
    np.testing.assert_allclose(redundant["t"].data, clean["t"].data, atol=1e-3)
    assert redundant.summary["df"] == clean.summary["df"] == 60 - 8


def test_a_ready_design_that_lacks_a_constant_gets_one():
    plain = run()
    result = run(events=None, design=plain.tables["design"].drop(columns="constant"))
    np.testing.assert_allclose(result.tables["null"], plain.tables["null"], rtol=1e-4)
    assert "constant was added" in result.warnings[0]


def test_nan_and_constant_voxels_are_left_out_and_the_input_is_kept():
    bold, mask = scan(), np.ones((3, 6, 7), bool)
    bold.data[7, 1, 2, 3], bold.data[:, 0, 0, 0] = np.nan, 0
    before = bold.data.copy()
    spoilt = run(bold, mask=mask)
    mask[1, 2, 3] = mask[0, 0, 0] = False
    np.testing.assert_array_equal(spoilt["p_fwe"].data, run(mask=mask)["p_fwe"].data)
    np.testing.assert_array_equal(bold.data, before)
    assert "2 masked voxels were left out" in spoilt.warnings[0] and (spoilt["mask"].data == mask).all()


@pytest.mark.parametrize("statistic", ["t", "rcca"])
def test_a_single_slice_is_a_plane_along_whichever_axis(statistic):
    bold = scan(shape=(1, 6, 7))
    axial, sagittal = (
        run(bold.with_data(bold.data.reshape(60, *shape)), statistic=statistic) for shape in [(1, 6, 7), (6, 7, 1)]
    )
    np.testing.assert_array_equal(axial.tables["null"], sagittal.tables["null"])


@pytest.mark.parametrize("options", [{}, {"noise_model": "ar"}, {"statistic": "rcca"}], ids=["ols", "ar", "rcca"])
def test_activity_without_noise_is_finite_and_has_the_least_p(real_device, options):
    bold = scan()
    bold.data[:, :, :, :3] = 50 + run().tables["design"]["faces"].to_numpy()[:, None, None, None]
    mask = np.broadcast_to(np.arange(7) % 6 == 0, (3, 6, 7))
    result = run(bold, mask=mask, fwhm=4, inference=("mass", "tfce"), n_permutations=4, device=real_device, **options)
    assert all(np.isfinite(volume.data).all() for volume in result.values())
    assert (result["p_fwe"].data[..., 0] == 1 / 4).all()


@pytest.mark.parametrize("options", [{}, {"noise_model": "ar"}, {"statistic": "rcca"}], ids=["ols", "ar", "rcca"])
def test_corrected_p_is_uniform_in_autocorrelated_noise(options):
    design, least = run(scan(80), "rest 20, task 20", None).tables["design"], []
    for seed in range(400):
        bold = scan(80, (1, 10, 10), seed)
        slow = bold.with_data(signal.lfilter([1], [1, -0.5], bold.data - 100, axis=0))
        least.append(run(slow, None, "task", design=design, seed=seed, **options)["p_fwe"].data.min())
    assert 0.42 < np.mean(least) < 0.65 and np.mean(np.array(least) <= np.float32(0.1)) < 0.16


def test_restricted_cca_finds_more_of_a_thin_oriented_activation():
    regressor = run(scan(100), "rest 20, task 20", None).tables["design"]["task"].to_numpy()
    y, x = np.indices((32, 32))
    line = np.broadcast_to((y % 16 == 8) & (x > 3) & (x < 28), (4, 32, 32)) & (np.arange(4) % 3 == 0)[:, None, None]
    found = {}
    for statistic in ("t", "rcca"):
        bold = scan(100, line.shape)
        bold.data[:, line] += 0.6 * regressor[:, None].astype(np.float32)
        result = run(bold, "rest 20, task 20", None, statistic=statistic, fwhm=8, n_permutations=100)
        found[statistic] = (result["p_fwe"].data[line] <= np.float32(0.05)).sum()
    assert found["rcca"] > 1.5 * found["t"]


def test_bonferroni_fdr_and_smoothness_match_their_formulas():
    result = run(scan(shape=(16, 20, 20)), fwhm=9, two_sided=True, n_permutations=1)
    p = 2 * stats.norm.sf(np.abs(result["z"].data.astype(float)))
    np.testing.assert_allclose(result["p_parametric_bonferroni"].data, np.minimum(p * p.size, 1), rtol=1e-4)
    np.testing.assert_allclose(
        result["p_parametric_fdr"].data.ravel(), stats.false_discovery_control(p.ravel()), rtol=1e-4
    )
    assert result.summary["smoothness_mm"] == pytest.approx(9, rel=0.12)


def test_resels_of_a_box_and_a_ring():
    a, b, c = 4 / 2, 6 / 3, 8 / 5
    expected = [1, a + b + c, a * b + b * c + a * c, a * b * c]
    np.testing.assert_allclose(parametric.resels(np.ones((5, 7, 9), bool), np.array([2, 3, 5.0])), expected)
    assert parametric.resels(np.arange(9).reshape(1, 3, 3) != 4, np.ones(3)).tolist() == [0, 8, 0, 0]


def test_random_field_p_matches_the_published_densities():
    df, t, r = 20, np.array([5.0, 7.0]), 4 * np.log(2)
    design = Design(np.eye(23, 3), ("a", "b", "c"), ())
    fall = (1 + t**2 / df) ** (-(df - 1) / 2)
    ratio = np.exp(stats.loggamma.logpdf(0, df / 2) - stats.loggamma.logpdf(0, (df + 1) / 2)) / np.sqrt(df / 2)
    densities = [
        r**0.5 / (2 * np.pi),
        r / (2 * np.pi) ** 1.5 * ratio * t,
        r**1.5 / (2 * np.pi) ** 2 * ((df - 1) / df * t**2 - 1),
    ]
    expected = stats.t.sf(t, df) + fall * (10 * densities[0] + 30 * densities[1] + 20 * densities[2])
    found = parametric.corrections(t, model_for(design, Contrast("a", np.eye(1, 3))), False, np.array([1, 10, 30, 20]))
    np.testing.assert_allclose(found["rft"], expected)


def test_random_field_p_of_f_holds_in_a_smooth_field():
    rng, model = (
        np.random.default_rng(0),
        model_for(Design(np.eye(23, 3), ("a", "b", "c"), ()), Contrast("f", np.eye(3), True)),
    )
    peaks = []
    for _ in range(300):
        squares = ndimage.gaussian_filter(rng.normal(size=(23, 40, 40)), (0, 3, 3), mode="wrap") ** 2
        peaks.append((squares[:3].mean(axis=0) / squares[3:].mean(axis=0)).max())
    counts = np.array([0, 0, (40 / 3) ** 2 / (8 * np.log(2)), 0])
    assert 0.05 < (parametric.corrections(np.array(peaks), model, False, counts)["rft"] <= 0.1).mean() < 0.14


def test_a_voxels_time_course_holds_the_fit_that_the_maps_show():
    bold, mask = [scan(), scan(50, seed=1)], np.random.default_rng(0).random((3, 6, 7)) < 0.8
    voxel = tuple(np.argwhere(mask)[40])
    result = run(bold, contrast="faces", mask=mask, scaling="none")
    course, faces = time_course(bold, result, voxel), result.tables["design"]["faces"]
    np.testing.assert_allclose(course["adjusted_fit"], faces * result["effect"].data[voxel], atol=1e-4)
    np.testing.assert_allclose(course["signal"] - course["fit"], course["adjusted"] - course["adjusted_fit"], atol=1e-9)
    assert course["time"].tolist() == list(range(0, 220, 2)) and course["run"].tolist() == [1] * 60 + [2] * 50
    assert time_course(bold, result, np.argwhere(~mask)[0]) is None and time_course(bold, result, (-1, 0, 0)) is None


@pytest.mark.parametrize(
    ("options", "kind", "phrases"),
    [
        (
            {"two_sided": True},
            "voxel",
            ["One run of 60 volumes (TR 2 s)", "two-sided t test", "6 mm FWHM", "maximum |t|"],
        ),
        ({"noise_model": "ar", "drift": "cosine", "contrast": "faces; houses"}, "tfce", ["AR(1)", "0.01 Hz", "F test"]),
        ({"statistic": "rcca", "confounds": np.cos(np.arange(60))}, "mass", ["4 filters", "confound_1", "Friman O"]),
    ],
)
def test_the_methods_paragraph_says_what_was_done(options, kind, phrases):
    result = run(inference=kind, **options)
    text = methods_text(result, "", kind)
    assert all(phrase in text for phrase in [*phrases, "19 random permutations", "Eklund A"]), text
    json.dumps([dict(result.settings), dict(result.summary)], allow_nan=False)


def test_progress_counts_to_the_end_and_can_cancel():
    seen = []
    run(progress=lambda done, total: seen.append((done, total)))
    assert seen == sorted(seen) and seen[0] == (0, 20) and seen[-1] == (20, 20)
    with pytest.raises(ZeroDivisionError):
        run(n_permutations=1_000_000, progress=lambda done, total: 1 / (done < 2))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"contrast": "faces - cats"}, "unknown name 'cats'. Choose from faces, houses\\."),
        ({"contrast": None}, "say which contrast"),
        ({"events": {"a": [[9, 9]], "b": [[9, 9]]}, "contrast": "a"}, "cannot be estimated"),
        ({"events": {"a": [[20000, 10000], [80000, 10000]]}}, "in ms"),
        ({"events": {"a": [[20, 10], [180, 10]]}}, "1 of its 2 events start after its end"),
        ({"events": None}, "timing is missing"),
        ({"events": None, "design": np.ones((59, 1))}, "59 rows"),
        ({"events": None, "design": np.ones((60, 1)), "drift": "cosine"}, "used as it is"),
        ({"bold": scan(tr=None)}, "TR of image is not known"),
        ({"tr": 2000}, "give 2\\."),
        ({"bold": scan(12)}, "12 frames"),
        ({"bold": scan().data[0]}, "3D"),
        ({"bold": [scan(), scan(shape=(3, 6, 8))]}, "not on the grid"),
        ({"bold": [scan(), scan()], "events": [BLOCKS] * 3}, "2 runs, but 3"),
        ({"bold": np.ones((60, 2, 2, 2)), "tr": 2}, "NaN or constant"),
        ({"confounds": np.eye(60, 50)}, "too few"),
        ({"confounds": np.ones((59, 2))}, "59 rows, but image has 60"),
        ({"drift": "cosine", "high_pass": 128}, "removes everything"),
        ({"fwhm": 600}, "more than 20 voxels"),
        ({"statistic": "rcca", "fwhm": 0}, "do not reach"),
        ({"statistic": "rcca", "basis": "3d", "bold": scan(shape=(1, 6, 7))}, "Use the 2D basis"),
        ({"statistic": "rcca", "noise_model": "ar"}, "noise_model does not go with statistic='rcca'"),
        ({"statistic": "rcca", "derivative": True, "contrast": "faces; houses; faces_derivative"}, "one or two"),
        ({"statistic": "rcca", "inference": "mass", "cluster_threshold": 3.1}, "is a correlation"),
        ({"scaling": "z"}, "scaling must be one of"),
        ({"null_model": "ar5"}, "null_model must be one of"),
        ({"statistic": "z"}, "statistic must be one of"),
    ],
)
def test_bad_input_is_refused_with_its_cause(options, message):
    with pytest.raises(MedGPUError, match=message):
        run(**options)
