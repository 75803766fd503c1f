"""Signals with a known truth, in float64 and by routes that share nothing with the package."""

import numpy as np
from scipy import special
from scipy.spatial.transform import Rotation

from napari_medgpu.dmri import Gradients

PARALLEL, ISOTROPIC = 1.7e-3, 3.0e-3


def unit_vectors(count, seed=0):
    vectors = np.random.default_rng(seed).normal(size=(count, 3))
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)


def shells(bvals=(1000, 2500), directions=20, references=3, reference_b=0):
    b = np.concatenate([np.full(references, reference_b), np.repeat(bvals, directions)])
    return Gradients(b, unit_vectors(len(b), seed=1))


def as_scan(signals):
    """(voxels, measurements) as a (t, z, y, x) array of one row."""
    return np.ascontiguousarray(signals.T)[:, None, None, :]


def flat(result, name):
    """A map as (voxels,), or as (voxels, 3) for a direction."""
    return result[name].data.reshape(3, -1).T if result.maps[name].kind == "direction" else result[name].data.ravel()


def degrees_between(axes, others):
    sines, cosines = np.linalg.norm(np.cross(axes, others), axis=-1), np.abs((axes * others).sum(axis=-1))
    return np.degrees(np.arctan2(sines, cosines))


def tensor_signals(gradients, eigenvalues, seed=0):
    """Signals of tensors turned at random, and their first axes."""
    frames = np.linalg.qr(np.random.default_rng(seed).normal(size=(len(eigenvalues), 3, 3)))[0]
    along = np.einsum("mx,vxe->vme", gradients.bvecs, frames) ** 2
    return np.exp(-gradients.bvals * np.einsum("vme,ve->vm", along, eigenvalues)), frames[:, :, 0]


def kappa_of(odi):
    return 1 / np.tan(np.pi / 2 * np.asarray(odi))


def noddi_signals(gradients, ndi, kappa, fiso, axes):
    """Zhang's model, by summing sticks and tensors over 18,432 points of the sphere."""
    z, weights = np.polynomial.legendre.leggauss(96)
    z, azimuth = np.meshgrid(z, np.arange(192) * np.pi / 96, indexing="ij")
    radius = np.sqrt(1 - z**2)
    points = np.stack([radius * np.cos(azimuth), radius * np.sin(azimuth), z], axis=-1).reshape(-1, 3)
    ndi, kappa, fiso = (np.asarray(values, float).reshape(-1, 1) for values in (ndi, kappa, fiso))
    density = np.exp(kappa * (axes @ points.T) ** 2) * np.repeat(weights, 192)
    density /= density.sum(axis=1, keepdims=True)
    b, squares = gradients.bvals, (points @ gradients.bvecs.T) ** 2
    inside = density @ np.exp(-b * PARALLEL * squares)
    outside = np.exp(-b * PARALLEL * (1 - ndi + ndi * (density @ squares)))
    return (1 - fiso) * (ndi * inside + (1 - ndi) * outside) + fiso * np.exp(-b * ISOTROPIC)


def tissue(gradients, count, *, noise=0.0, seed=0):
    """NODDI signals with an s0 of 1 over the range that tissue has, and their truth."""
    rng = np.random.default_rng(seed)
    ndi, odi, fiso = rng.uniform((0.1, 0.03, 0), (0.9, 0.8, 0.7), (count, 3)).T
    axes = unit_vectors(count, seed + 100)
    signals = noddi_signals(gradients, ndi, kappa_of(odi), fiso, axes)
    return signals + rng.normal(0, noise, signals.shape), {"ndi": ndi, "odi": odi, "fiso": fiso, "direction": axes}


def bingham_signals(gradients, ndi, odi_s, odi_p, fiso, axes, fans, parallel=PARALLEL, isotropic=ISOTROPIC, dot=0):
    """Tariq's model, by the same sum over the sphere. With odi_p = odi_s it is Zhang's."""
    z, weights = np.polynomial.legendre.leggauss(96)
    z, azimuth = np.meshgrid(z, np.arange(192) * np.pi / 96, indexing="ij")
    radius = np.sqrt(1 - z**2)
    points = np.stack([radius * np.cos(azimuth), radius * np.sin(azimuth), z], axis=-1).reshape(-1, 3)
    ndi, odi_s, odi_p, fiso, dot = (np.asarray(x, float).reshape(-1, 1) for x in (ndi, odi_s, odi_p, fiso, dot))
    kappa, beta = kappa_of(odi_s), kappa_of(odi_s) - kappa_of(odi_p)
    density = np.exp(kappa * (axes @ points.T) ** 2 + beta * (fans @ points.T) ** 2) * np.repeat(weights, 192)
    density /= density.sum(axis=1, keepdims=True)
    b, squares = gradients.bvals, (points @ gradients.bvecs.T) ** 2
    inside = density @ np.exp(-b * parallel * squares)
    outside = np.exp(-b * parallel * (1 - ndi + ndi * (density @ squares)))
    return dot + (1 - dot) * ((1 - fiso) * (ndi * inside + (1 - ndi) * outside) + fiso * np.exp(-b * isotropic))


def stick_signals(gradients, fractions, axes, d, d_std=None):
    """A ball and sticks, from (voxels, sticks) fractions. A gamma distribution is summed over 400 of its quantiles."""
    diffusivities, weights = np.asarray(d, float).reshape(-1, 1), np.ones(1)
    if d_std is not None:
        steps = np.linspace(-3, 3, 400)  # the tanh-sinh rule, since the quantiles are singular at both ends
        shares = 1 / (1 + np.exp(np.pi * np.sinh(steps)))
        weights = np.cosh(steps) * shares * (1 - shares)
        scale = np.reshape(d_std, (-1, 1)) ** 2 / diffusivities
        diffusivities, weights = special.gammainccinv(diffusivities / scale, shares) * scale, weights / weights.sum()
    squares = np.concatenate([np.ones((len(axes), 1, len(gradients))), (axes @ gradients.bvecs.T) ** 2], axis=1)
    decays = np.exp(-(gradients.bvals * squares)[..., None] * diffusivities[:, None, None]) @ weights
    return np.einsum("vc,vcm->vm", np.column_stack([1 - fractions.sum(axis=1), fractions]), decays)


def frames(count, seed=0):
    """(count, 3, xyz): three perpendicular unit vectors each, turned at random."""
    return Rotation.random(count, random_state=seed).as_matrix()
