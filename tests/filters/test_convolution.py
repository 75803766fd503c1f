import doctest

import dask.array
import nibabel
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage, signal

import napari_medgpu as mg
from napari_medgpu.filters import bank, convolution
from napari_medgpu.filters.convolution import convolve

METHODS = ["spatial", "fft"]
PADDING = {"reflect": "symmetric", "mirror": "reflect", "nearest": "edge", "wrap": "wrap", "constant": "constant"}


def random(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).normal(size=shape)


def assert_close(found, expected, tolerance=1e-5):
    assert found.dtype == np.float32 and found.shape == expected.shape
    np.testing.assert_allclose(found, expected, rtol=0, atol=tolerance * np.nanmax(np.abs(expected)))


def by_padding(image, kernel, modes):
    """Also right for a kernel that is many times longer than the image, which scipy.ndimage is not."""
    for axis, (taps, mode) in enumerate(zip(kernel.shape, modes, strict=True)):
        widths = [((taps - 1) // 2, taps // 2) if other == axis else (0, 0) for other in range(image.ndim)]
        image = np.pad(image, widths, PADDING[mode])
    return signal.fftconvolve(image, kernel, "valid")


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("mode", PADDING)
def test_a_bank_equals_scipy_in_every_border_mode(device, method, mode):
    image, kernels = random(4, 5, 9, 35), random(2, 2, 3, 4, 3)
    expected = np.stack([ndimage.convolve(image, kernel, mode=mode, cval=1.5) for kernel in kernels])
    assert_close(convolve(image, kernels, method=method, mode=mode, cval=1.5, device=device), expected)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize(
    ("shape", "taps", "count"),
    [((67, 45), (3, 3), 2), ((37, 41), (27, 14), 1), ((19, 6, 7), (15, 2, 3), 11), ((3, 2, 5, 4), (7, 7, 7, 7), 14)],
)
def test_odd_shapes_long_kernels_and_large_banks(device, method, shape, taps, count):
    image, kernels = random(*shape), random(count, *taps)
    expected = np.stack([by_padding(image, kernel, ["reflect"] * len(shape)) for kernel in kernels])
    assert_close(convolve(image, kernels, method=method, device=device), expected)


@given(data=st.data(), n=st.integers(2, 4), method=st.sampled_from(METHODS))
def test_any_shapes_and_a_mode_for_each_axis(real_device, data, n, method):
    shape = data.draw(st.tuples(*[st.integers(1, 9)] * n))
    taps = data.draw(st.tuples(*[st.sampled_from([1, 2, 5, 13])] * n))
    modes = data.draw(st.tuples(*[st.sampled_from(list(PADDING))] * n))
    image, kernel = random(*shape), random(*taps, seed=1)
    found = convolve(image, kernel, method=method, mode=modes, device=real_device)
    np.testing.assert_allclose(found, by_padding(image, kernel, modes), atol=3e-5 * np.abs(kernel).sum())


@pytest.mark.parametrize("dtype", ["u1", ">i2", "?", "i8", "f2"])
def test_a_strided_view_of_any_type_is_read_and_left_alone(device, dtype):
    whole = np.random.default_rng(0).integers(0, 200, (12, 9, 20)).astype(dtype)
    before, view, kernel = whole.copy(), whole[::-2, 1:, ::3].transpose(2, 0, 1), random(3, 3, 3)
    assert_close(convolve(view, kernel, device=device), ndimage.convolve(view.astype(float), kernel))
    np.testing.assert_array_equal(whole, before)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("mode", ["reflect", "wrap", "constant"])
def test_tiles_within_a_small_budget_equal_the_whole(real_device, monkeypatch, method, mode):
    image, kernels, totals = random(5, 31, 42, 53), random(2, 3, 4, 5, 6), set()
    monkeypatch.setenv("MEDGPU_MEMORY_LIMIT", "2MB")
    options = {"method": method, "mode": mode, "cval": 2, "progress": lambda done, total: totals.add(total)}
    found = convolve(image, kernels, device=real_device, **options)
    assert min(totals) > 8
    assert_close(found, np.stack([ndimage.convolve(image, kernel, mode=mode, cval=2) for kernel in kernels]))


@pytest.mark.parametrize("method", METHODS)
def test_missing_voxels_stay_and_count_as_their_neighbours_own_value(device, method):
    image, kernel = random(6, 9, 11) + 50, random(3, 3, 3)
    image[2, 3:5, 4], image[0, 0, 0], image[5, 8, 2] = np.nan, np.inf, -np.inf
    with pytest.warns(mg.MedGPUWarning, match="4 voxels"):
        found = convolve(image, kernel, method=method, device=device)
    usable, weights = np.isfinite(image), kernel.ravel()[::-1]
    gaps = np.where(usable, image, np.nan)
    expected = ndimage.generic_filter(gaps, lambda near: np.where(np.isnan(near), near[13], near) @ weights, 3)
    np.testing.assert_array_equal(found[~usable], image[~usable])
    np.testing.assert_allclose(found[usable], expected[usable], atol=1e-3)


def test_the_choice_follows_the_cost_and_keeps_clear_of_extreme_contrast(monkeypatch):
    from napari_medgpu.filters.bank_cpu import CpuLoops

    used, original = [], CpuLoops.fourier
    monkeypatch.setattr(CpuLoops, "fourier", lambda *arguments: used.append(original(*arguments)))
    image, kernel = random(200, 200), random(41, 41)
    convolve(image, kernel[:3, :3], device="cpu")
    assert not used
    convolve(image, kernel, device="cpu")
    assert len(used) == 1
    image[:, :50] = 1e3 * bank.HIGHEST_CONTRAST
    assert_close(convolve(image, kernel, device="cpu")[:, 80:], ndimage.convolve(image, kernel)[:, 80:])


def test_huge_values_do_not_overflow_in_the_transforms(real_device):
    found = convolve(np.full((400, 400), 1e29), np.full((3, 3), 1e4), method="fft", device=real_device)
    np.testing.assert_allclose(found, 9e33, rtol=1e-5)


def test_a_list_of_arrays_is_a_bank_also_if_they_have_one_axis():
    image, rows = np.arange(30.0).reshape(5, 6) ** 2, [np.array([1, 0, -1]), np.array([1, -2, 1])]
    expected = [ndimage.convolve1d(image, row) for row in rows]
    np.testing.assert_allclose(convolve(image, rows, device="cpu"), expected, atol=1e-3)


def test_an_image_that_can_only_be_sliced_is_read_by_slices():
    values = np.arange(30.0).reshape(5, 6) ** 2

    class OnlySlices:
        shape, dtype, ndim = values.shape, values.dtype, values.ndim

        def __getitem__(self, box):
            assert all(isinstance(span, slice) for span in box)
            return values[box]

    expected = ndimage.convolve(values, np.eye(3))
    np.testing.assert_allclose(convolve(OnlySlices(), np.eye(3), device="cpu"), expected, atol=1e-3)


def test_the_output_has_the_form_of_the_input():
    image, small, large = random(5, 6, 7), random(2, 3), random(3, 4, 5)
    expected = np.stack([ndimage.convolve(image, small[None]), ndimage.convolve(image, large)])
    assert_close(convolve(image, [small, large], device="cpu"), expected)
    assert_close(convolve(image, small.tolist(), device="cpu"), expected[0])
    lazy = convolve(dask.array.from_array(image, chunks=3), [small, large], device="cpu")
    assert isinstance(lazy, dask.array.Array)
    assert_close(lazy.compute(), expected)
    volumes = convolve(mg.Volume(image, np.diag([2, 3, 4, 1])), [small, large], device="cpu")
    assert_close(volumes[1].data, expected[1])
    assert volumes[1].spacing_mm.tolist() == [4, 3, 2]
    modes = ["wrap", "nearest", "mirror"]
    scan = convolve(nibabel.Nifti1Image(image, np.eye(4)), large, mode=modes, device="cpu")
    assert_close(np.asarray(scan.dataobj), by_padding(image, large, modes))


@pytest.mark.parametrize("limit", ["300kB", "1GB"])
def test_a_cupy_array_stays_on_the_gpu(gpu, monkeypatch, limit):
    import cupy

    image, kernels = random(29, 30, 31), random(2, 3, 3, 3)
    monkeypatch.setenv("MEDGPU_MEMORY_LIMIT", limit)
    found = convolve(cupy.asarray(image), kernels, mode="wrap", device=gpu)
    assert_close(found.get(), np.stack([ndimage.convolve(image, kernel, mode="wrap") for kernel in kernels]))


@pytest.mark.parametrize(
    ("kernels", "options", "message"),
    [
        ([], {}, "empty"),
        (np.ones((0, 3)), {}, "none empty"),
        (2.0, {}, "1 to 2 axes"),
        (np.ones((2, 2, 2, 2)), {}, "1 to 2 axes"),
        ([[1, 2], [3]], {}, "differ in length"),
        ("sobel", {}, "Give numbers"),
        (np.ones((3, 3), complex), {}, "real and imaginary"),
        (np.full((3, 3), np.nan), {}, "NaN or infinite weights"),
        (np.broadcast_to(1.0, (10**5, 10**5)), {}, "weights in all"),
        (np.ones((3, 3)), {"mode": "same"}, "mode must be one of"),
        (np.ones((3, 3)), {"mode": ["wrap"]}, "one for each"),
        (np.ones((3, 3)), {"method": "direct"}, "method must be one of"),
        (np.ones((3, 3)), {"cval": np.nan}, "finite number"),
    ],
)
def test_bad_options_are_refused(kernels, options, message):
    with pytest.raises(mg.MedGPUError, match=message):
        convolve(np.ones((4, 4)), kernels, device="cpu", **options)


@pytest.mark.parametrize("method", METHODS)
def test_progress_can_cancel_within_a_tile(method):
    calls = []

    def cancel(done, total):
        calls.append(done)
        if len(calls) == 3:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        convolve(random(9, 30, 30), random(3, 3, 3), method=method, device="cpu", progress=cancel)
    assert calls == [0, 0, 0]


def test_the_example_in_the_docstring_runs():
    outcome = doctest.testmod(convolution)
    assert outcome.attempted and not outcome.failed
