"""The monomial method's kernels, and its steps on one tile against the formulas in float64."""

import numpy as np
import pytest
from scipy import ndimage

from napari_medgpu import compute
from napari_medgpu.denoise.method import Task
from napari_medgpu.denoise.monomial import Monomial, design


def response(kernel, frequency):
    offsets = np.indices(kernel.shape) - len(kernel) // 2
    return (kernel * np.exp(-1j * np.tensordot(frequency, offsets, 1))).sum()


@pytest.mark.parametrize(("n", "monomials", "reconstruction"), [(2, 5, 4), (3, 9, 7), (4, 14, 11)])
def test_the_kernels_have_the_published_counts_and_responses(n, monomials, reconstruction):
    first, second = design.monomial_kernels((1.0,) * n), design.reconstruction_kernels((1.0,) * n)
    assert first.shape == (monomials, *[7] * n) and second.shape == (reconstruction, *[11] * n)
    rng = np.random.default_rng(0)
    for radius in np.linspace(1, 2.4, 8):
        u = rng.normal(size=n)
        u /= np.linalg.norm(u)
        even = np.outer(u, u)[np.triu_indices(n)]
        band, low = np.exp(-4 * np.log(radius / (0.6 * np.pi)) ** 2 / (2.5**2 * np.log(2))), np.exp(-(radius**2) / 2)
        found = [[response(kernel, radius * u) for kernel in bank] for bank in (first, second)]
        np.testing.assert_allclose(found[0], band * np.r_[-1j * u, even], atol=0.15)
        np.testing.assert_allclose(found[1], np.r_[low, (1 - low) * even], atol=0.08)


@pytest.mark.parametrize("rates", [(1.0, 1.0), (0.3, 1.0, 1.0), (1.0, 0.01, 0.8, 1.0)])
def test_only_the_low_pass_sees_a_constant_and_the_identity_rebuilds_the_image(rates):
    low, *high = design.reconstruction_kernels(rates)
    np.testing.assert_allclose([kernel.sum() for kernel in (*high, *design.monomial_kernels(rates))], 0, atol=1e-12)
    impulse = low + sum(kernel for kernel, (i, j) in zip(high, design.pairs(len(rates)), strict=True) if i == j)
    impulse[(5,) * len(rates)] -= 1
    np.testing.assert_allclose(impulse, 0, atol=1e-9)


def matrices(components, n):
    full = np.empty((*components[0].shape, n, n))
    for (i, j), values in zip(design.pairs(n), components, strict=True):
        full[..., i, j] = full[..., j, i] = values
    return full


def convolved(image, kernels, modes):
    from scipy.signal import fftconvolve

    for axis, mode in enumerate(modes):
        widths = [(kernels.shape[1] // 2 * (other == axis),) * 2 for other in range(image.ndim)]
        image = np.pad(image, widths, {"reflect": "symmetric"}.get(mode, mode))
    return [fftconvolve(image, kernel, "valid") for kernel in kernels]


def raw_tensor(image, rates, modes):
    n, responses = image.ndim, convolved(image, design.monomial_kernels(rates), modes)
    odd, even = np.stack(responses[:n], axis=-1), matrices(responses[n:], n)
    return odd[..., :, None] * odd[..., None, :] + even @ even


@pytest.mark.parametrize("blur", [[1.0], [0.25, 0.5, 0.25]])
def test_the_noise_floor_is_the_tensor_of_simulated_noise(blur):
    noise = ndimage.convolve1d(np.random.default_rng(0).normal(size=(300, 300)), blur, 1, mode="wrap")
    row = np.convolve(blur, blur)
    correlation = np.array([np.arange(len(row)) == len(row) // 2, row / row.max()])
    mean = raw_tensor(noise / noise.std(), (0.7, 1.0), ["wrap"] * 2).mean(axis=(0, 1))
    assert design.noise_floor((0.7, 1.0), correlation) == pytest.approx(np.linalg.eigvalsh(mean)[-1], rel=0.02)


def by_eigenvectors(image, sigma, variance, rates, modes):
    """The method as docs/methods/denoising.md gives it, with the matrix functions applied to eigenvalues."""
    n = image.ndim

    def blur(values, scale):
        widths = scale * np.array(rates)
        return ndimage.gaussian_filter(values, widths, mode=modes, truncate=3, axes=range(n))

    floor = sigma**2 * design.noise_floor(rates, np.ones((n, 1))) * variance
    values, vectors = np.linalg.eigh(blur(raw_tensor(image, rates, modes) / floor[..., None, None], 0.77))
    largest = (values**16).sum(axis=-1, keepdims=True) ** (1 / 16)
    f, y = (values / largest) ** 2 * (3 - 2 * values / largest), (np.sqrt(largest) / 2.6) ** 5.2
    gains = y / (1 + y) * (1 - (1 - f) ** 8 * (1 + 8 * f))
    control = np.einsum("...ik,...k,...jk->...ij", vectors, gains, vectors)
    low, *high = convolved(image, design.reconstruction_kernels(rates), modes)
    removed = (image - low - (control * matrices(high, n)).sum(axis=(-1, -2))) / (1 + largest[..., 0] / 15**2)
    removed = removed.clip(-4 * sigma * np.sqrt(variance), 4 * sigma * np.sqrt(variance))
    return image - removed + blur(removed, 1.15)


@pytest.mark.parametrize("convolution", ["spatial", "fft"])
@pytest.mark.parametrize(
    ("shape", "rates", "cyclic"),
    [((21, 38), (1.0, 0.8), False), ((2, 12, 13), (0.4, 1.0, 1.0), False), ((3, 2, 9, 11), (1.0,) * 4, True)],
)
def test_a_tile_follows_the_formulas(device, convolution, shape, rates, cyclic):
    rng, n = np.random.default_rng(0), len(shape)
    variance = rng.uniform(0.5, 2, shape) if n < 4 else np.ones(shape)
    image = 100 + 0.5 * rng.normal(size=shape) + 4 * (np.indices(shape).sum(axis=0) > sum(shape) / 2)
    with compute.on(device) as backend:
        task = Task(backend, list(rates), 0 if cyclic else -1, 0.5, np.ones((n, 1)), lambda: None)
        method = Monomial(task, convolution)
        tile, local = (backend.upload(values[(None,) * (4 - n)], np.float32) for values in (image, variance))
        core, fields = backend.empty(tile.shape), backend.empty((method.n_fields, *tile.shape))
        box = tuple(slice(0, length) for length in tile.shape)
        method.filter(tile, local if n < 4 else None, box, core, fields, lambda: None)
        found = backend.download(core).reshape(shape)
    expected = by_eigenvectors(image, 0.5, variance, rates, ["wrap" if cyclic else "reflect"] + ["reflect"] * (n - 1))
    np.testing.assert_allclose(found, expected, atol=2e-4)
    assert abs(found.mean(dtype=float) - image.mean()) < 1e-5
