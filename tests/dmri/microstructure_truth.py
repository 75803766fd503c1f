"""Signals of compartments, in float64 and by routes that share nothing with the package."""

import numpy as np
from scipy import optimize, special

from napari_medgpu.dmri import Gradients

WATER = 3e-3


def even_axes(count, turn=0.0):
    z = (np.arange(count) + 0.5) / count
    azimuth = np.arange(count) * np.pi * (3 - np.sqrt(5)) + turn
    return np.column_stack([np.sqrt(1 - z**2) * np.cos(azimuth), np.sqrt(1 - z**2) * np.sin(azimuth), z])


def protocol(bvals, directions=30, references=6, shapes=1, **timing):
    """Spherically encoded volumes have no vector."""
    counts = [references, *np.broadcast_to(directions, len(bvals))]
    b_delta = np.repeat([1, *np.broadcast_to(shapes, len(bvals))], counts)
    vectors = np.vstack([even_axes(count, turn) for turn, count in enumerate(counts)]) * (b_delta != 0)[:, None]
    return Gradients(np.repeat([0, *bvals], counts), vectors, b_delta=b_delta, **timing)


def b_tensors(gradients):
    shapes = gradients.b_delta[:, None, None]
    along = gradients.bvecs[:, :, None] * gradients.bvecs[:, None]
    return gradients.bvals[:, None, None] * (shapes * along + (1 - shapes) / 3 * np.eye(3))


def sphere_points(count=32):
    z, weights = np.polynomial.legendre.leggauss(count)
    z, azimuth = np.meshgrid(z, np.arange(count) * np.pi / count, indexing="ij")
    points = np.stack([np.sqrt(1 - z**2) * np.cos(azimuth), np.sqrt(1 - z**2) * np.sin(azimuth), z], axis=-1)
    return points.reshape(-1, 3), np.repeat(weights, count) / (2 * count)


def watson(kappa, axes, count=32):
    """(voxels, points) weights of `sphere_points`, and each voxel's p2."""
    points, weights = sphere_points(count)
    squares = (axes @ points.T) ** 2
    density = np.exp(np.reshape(kappa, (-1, 1)) * squares) * weights
    density /= density.sum(axis=1, keepdims=True)
    return density, (density * (1.5 * squares - 0.5)).sum(axis=1)


def zeppelins(gradients, parallel, perpendicular, density):
    """(voxels, volumes), as a sum over the axes that `watson` weights."""
    points, _ = sphere_points(round(density.shape[1] ** 0.5))
    along = np.einsum("pi,mij,pj->pm", points, b_tensors(gradients), points)
    triples = zip(*np.broadcast_arrays(parallel, perpendicular, density[:, 0])[:2], density, strict=True)
    return np.array([weights @ np.exp(-d * along - r * (gradients.bvals - along)) for d, r, weights in triples])


def roots(is_sphere, count=60):
    if not is_sphere:
        return special.jnp_zeros(1, count)
    lows = [1, *(5 + np.pi * np.arange(count - 1))]
    return np.array([optimize.brentq(lambda x: special.spherical_jn(1, x, True), low, low + 2) for low in lows])


def restricted(gradients, radius_um, diffusivity, is_sphere=True):
    """(voxels, volumes): the log signal of a sphere, or across a cylinder, as the papers write it."""
    b = gradients.bvals[:, None]
    big = gradients.big_delta[:, None]
    small = gradients.small_delta[:, None]
    x = roots(is_sphere)
    alpha = x / (np.reshape(radius_um, (-1, 1, 1)) * 1e-3)
    k = alpha**2 * diffusivity
    pulses = 2 + np.exp(-k * (big - small)) - 2 * np.exp(-k * small) - 2 * np.exp(-k * big) + np.exp(-k * (big + small))
    terms = (2 * small - pulses / k) / alpha**4 / (x**2 - 1 - is_sphere)
    return (-2 * b / (small**2 * (big - small / 3)) / diffusivity * terms).sum(axis=-1)


def smt(gradients, intra, d, density):
    share = intra[:, None]
    return share * zeppelins(gradients, d, 0, density) + (1 - share) * zeppelins(gradients, d, (1 - intra) * d, density)


def sandi(gradients, fneurite, fsoma, radius, d_neurite, d_extra, density):
    neurites = fneurite[:, None] * zeppelins(gradients, d_neurite, 0, density)
    somas = fsoma[:, None] * np.exp(restricted(gradients, radius, WATER))
    return neurites + somas + (1 - fneurite - fsoma)[:, None] * np.exp(-np.outer(d_extra, gradients.bvals))


def standard(gradients, f, da, de_par, de_perp, fiso, density):
    inside = f[:, None] * zeppelins(gradients, da, 0, density)
    outside = (1 - f - fiso)[:, None] * zeppelins(gradients, de_par, de_perp, density)
    return inside + outside + np.outer(fiso, np.exp(-gradients.bvals * WATER))


def magnitudes(signals, sigma, seed=0):
    real, imaginary = np.random.default_rng(seed).normal(size=(2, *signals.shape)) * sigma
    return np.hypot(signals + real, imaginary)
