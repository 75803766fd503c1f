"""What the frames are, and how strong each one's noise is."""

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from scipy import ndimage

import napari_medgpu as mg
from napari_medgpu.denoise.axes import identify_frames
from napari_medgpu.denoise.frame_order import bright_voxels, has_references
from napari_medgpu.denoise.operator import adaptive_result

pytestmark = pytest.mark.filterwarnings("ignore:The TR of")

GATED = np.where((np.arange(10) >= 3) & (np.arange(10) < 6), 0.1, 0.025)


def error(estimate, truth):
    return np.sqrt(np.mean((np.asarray(estimate) - truth) ** 2))


def normal(shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape)


def per_frame(values):
    return np.reshape(values, (-1, 1, 1, 1))


def beating_ball(frames=10, shape=(12, 30, 32)):
    radius = np.sqrt(sum(axis**2 for axis in np.ix_(*(np.linspace(-1, 1, n) for n in shape))))
    sizes = 0.7 + 0.05 * np.cos(2 * np.pi * np.arange(frames) / frames)
    return 0.2 + 0.6 * np.clip((per_frame(sizes) - radius) * 10, 0, 1)


def noise_of(image, **options):
    return adaptive_result(image, part=(slice(1),) * 4, device="cpu", **options).estimate


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("dmri/b6k/dwi", "channels"),
        ("dmri/wholebrain/ortho", "channels"),
        ("tracts/fsl/data", "channels"),
        ("tracts/fibercup/dwi_b650", "channels"),
        ("anatomy/heart/cine", "time"),
        ("denoise/heart_clean", "time"),
        ("files/itksnap/img4d_11f", "time"),
        ("fmri/task_av/bold", "time"),
        ("fmri/rest/abide_pitt0050048_slice", "time"),
    ],
)
def test_the_values_of_real_scans_tell_what_their_frames_are(data, name, kind):
    values = mg.load(data(f"{name}.nii.gz")).data
    for order in (values, values[::-1]):
        assert identify_frames(mg.Volume(order, tr=3)).kind == kind


def test_directions_are_recognised_without_any_unweighted_frame(data):
    weighted = mg.load(data("tracts/fibercup/dwi_b650.nii.gz")).data[1:]
    assert identify_frames(mg.Volume(weighted)).kind == "channels"


TIMES = np.arange(40)


@pytest.mark.parametrize(
    ("brightness", "kind", "is_fmri"),
    [
        (1 + 0.01 * (TIMES // 8 % 2), "time", True),
        (1 + 0.6 * (TIMES == 0), "time", True),
        (1 - 0.35 * np.exp(-(((TIMES - 18) / 3) ** 2)), "time", False),
        (1 + 2 * (TIMES > 8) * np.exp(-TIMES / 40), "time", False),
        (1 - 0.01 * (TIMES % 2), "channels", False),
        (0.6 ** TIMES[:4], "channels", False),
    ],
    ids=["blocks", "a bright first frame", "a bolus", "enhancement", "spin labelling", "echoes"],
)
def test_the_course_of_the_brightness_tells_what_the_frames_are(brightness, kind, is_fmri):
    clean = beating_ball(1) * per_frame(brightness)
    found = identify_frames(mg.Volume(clean + 0.01 * normal(clean.shape), tr=2))
    assert (found.kind, found.is_fmri) == (kind, is_fmri)


class LargeBall:
    """A ball with a sharp edge that beats, made only where it is read."""

    dtype = np.dtype(np.float32)

    def __init__(self, frames, side, stroke):
        self.shape = (frames, side * 7 // 8, side, side)
        self.radii = 0.6 + stroke * np.cos(2 * np.pi * np.arange(frames) / frames)

    def __getitem__(self, box):
        squares = sum(
            np.ix_(*(np.linspace(-1, 1, n)[part] ** 2 for n, part in zip(self.shape[1:], box[1:], strict=True)))
        )
        inside = np.sqrt(squares) < per_frame(self.radii[box[0]])
        return inside + 0.1 * normal(inside.shape, [part.start for part in box])


@given(frames=st.integers(10, 30), side=st.integers(200, 700), stroke=st.floats(0.02, 0.12))
def test_an_edge_that_sweeps_over_the_sample_of_a_large_scan_is_no_change_of_weighting(frames, side, stroke):
    assert not has_references(bright_voxels(mg.Volume(LargeBall(frames, side, stroke)), None))


@pytest.mark.parametrize("frames", [10, 20])
def test_a_beating_ball_of_a_cardiac_cts_size_is_a_time_series(frames):
    assert identify_frames(mg.Volume(LargeBall(frames, 512, 0.1))).kind == "time"


@settings(max_examples=15)
@given(frames=st.integers(2, 30), sigma=st.floats(0.001, 0.4), width=st.sampled_from([0, 1]), seed=st.integers(0, 99))
@example(frames=2, sigma=0.25, width=0, seed=1)
@example(frames=30, sigma=0.3, width=1, seed=4)
def test_noise_alone_never_makes_channels_of_a_series(frames, sigma, width, seed):
    clean = beating_ball(frames)
    noise = ndimage.gaussian_filter(normal(clean.shape, seed), (0, width, width, width))
    levels = np.random.default_rng(seed).choice([sigma, sigma / 4], frames)
    assert identify_frames(mg.Volume(clean + per_frame(levels) * noise / noise.std())).kind == "time"


@pytest.mark.parametrize("options", [{}, {"dimensions": 3}, {"fourth_axis": "channels"}, {"method": "monomial"}])
def test_each_frame_is_filtered_by_its_own_noise(real_device, options):
    clean = beating_ball()
    noise = normal(clean.shape)
    result = adaptive_result(clean + per_frame(GATED) * noise, device=real_device, **options)
    assert result.summary["noise"] == "Gaussian, varying between frames"
    np.testing.assert_allclose(result.estimate.sigma * result.estimate.frame_levels, GATED, rtol=0.08)
    for sigma, allowance in ((0.1, 1.15), (0.025, 1.25)):
        frames = sigma == GATED
        even = mg.denoise.adaptive(clean + sigma * noise, device=real_device, **options)
        assert error(result["denoised"].data[frames], clean[frames]) < allowance * error(even[frames], clean[frames])


def test_frames_with_more_correlated_noise_are_cleaned_as_well_as_any():
    clean = beating_ball(shape=(24, 30, 32))
    noise = ndimage.gaussian_filter(normal(clean.shape), (0, 0.7, 0.7, 0.7), mode="wrap")
    noise /= noise.std()
    result = adaptive_result(clean + per_frame(GATED) * noise, device="cpu")
    even = mg.denoise.adaptive(clean + 0.1 * noise, device="cpu")
    assert result.summary["noise"] == "Gaussian, varying between frames, correlated"
    assert error(result["denoised"].data[3:6], clean[3:6]) < 1.05 * error(even[3:6], clean[3:6])
    assert error(result["denoised"].data[7:], clean[7:]) < 0.7 * 0.025


def test_a_region_gives_the_level_of_the_typical_frame():
    clean = beating_ball()
    found = noise_of(clean + per_frame(GATED) * normal(clean.shape), noise_region=clean.max(axis=0) == 0.2)
    np.testing.assert_allclose(found.sigma * found.frame_levels, GATED, rtol=0.08)


@pytest.mark.parametrize("noise", ["auto", "poisson"])
def test_counts_that_rise_over_time_need_no_levels_of_their_own(noise):
    counts = np.random.default_rng(0).poisson(beating_ball() * per_frame(np.linspace(30, 200, 10)))
    found = noise_of(counts, noise=noise)
    assert found.ramp and found.frame_levels is None


@pytest.mark.parametrize("options", [{"per_frame": False}, {"sigma": 0.05}])
def test_one_level_can_be_asked_for(options):
    clean = beating_ball()
    assert noise_of(clean + per_frame(GATED) * normal(clean.shape), **options).frame_levels is None


@pytest.mark.parametrize("count", [3, 12])
def test_a_channel_with_far_less_noise_than_the_rest_gets_no_worse(count):
    clean = np.stack([np.roll(beating_ball(1)[0], 2 * step, -1) for step in range(count)])
    noise = 0.2 * normal(clean.shape)
    noise[0] *= 0.1
    result = adaptive_result(clean + noise, fourth_axis="channels", device="cpu")
    assert not result.warnings
    assert error(result["denoised"].data[0], clean[0]) < 0.8 * 0.02
    assert error(result["denoised"].data[1:], clean[1:]) < 0.4 * 0.2
