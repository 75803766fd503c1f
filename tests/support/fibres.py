"""Scans and FODs of known fibres."""

import numpy as np

import napari_medgpu as mg
from napari_medgpu.core import harmonics
from napari_medgpu.core.gradients import fsl_to_scanner

AFFINE = np.array([[2.0, 0, 0, -20], [0, 2, 0, -14], [0, 0, 2, -4], [0, 0, 0, 1]])
SHAPE = (5, 15, 21)
"""Its middle voxel lies at the origin."""
ALONG, ACROSS, GREY, FLUID = 1.7e-3, 0.25e-3, 0.8e-3, 3e-3


def positions(shape=SHAPE, affine=AFFINE):
    """(3, k, j, i): the x, y and z of the voxels."""
    return np.einsum("ab,b...->a...", affine[:3, :3], np.indices(shape)[::-1]) + affine[:3, 3, None, None, None]


def cross():
    """Two bundles, along x and y, as (axis, amount) pairs of images. They are 14 mm wide, and cross at the origin."""
    x, y, _ = positions()
    return [
        (np.broadcast_to(np.eye(3)[n][:, None, None, None], (3, *SHAPE)), 1.0 * (abs(other) < 7))
        for n, other in enumerate((y, x))
    ]


def ring():
    """Circles about the z axis, 5 to 13 mm from it."""
    x, y, z = positions()
    radius = np.maximum(np.hypot(x, y), 1e-9)
    return [(np.stack([-y, x, 0 * z]) / radius, 1.0 * ((radius > 5) & (radius < 13)))]


def fods(bundles, affine=AFFINE, order=8):
    """A smooth lobe of height about 1 for each fibre, with no ripples."""
    samples = harmonics.spiral(400)
    fit = np.linalg.pinv(harmonics.basis(samples, order))
    lobes = sum(amount * np.tensordot(samples, axes, 1) ** order for axes, amount in bundles)
    return mg.Volume(np.tensordot(fit, lobes, 1).astype(np.float32), affine, name="fod")


def protocol(shells=(2000,), directions=40):
    """The b-values, and vectors in scanner axes."""
    rng = np.random.default_rng(0)
    turns = [np.linalg.qr(rng.normal(size=(3, 3)))[0] for _ in shells]
    vectors = np.vstack([np.zeros((2, 3)), *(harmonics.spiral(directions) @ turn for turn in turns)])
    return np.repeat([0, *shells], [2] + [directions] * len(shells)), vectors


def fibre_signal(bvals, cosines):
    return np.exp(-bvals * (ACROSS + (ALONG - ACROSS) * cosines**2))


def scan(bundles, shells=(2000,), *, grey=0.0, fluid=0.0, affine=AFFINE, noise=0.0):
    """Each tissue gives 1000 times its amount at b = 0."""
    bvals, vectors = protocol(shells)
    b = bvals[:, None, None, None]
    signal = sum(amount * fibre_signal(b, np.tensordot(vectors, axes, 1)) for axes, amount in bundles)
    signal = 1000 * (signal + grey * np.exp(-b * GREY) + fluid * np.exp(-b * FLUID))
    signal += noise * (signal > 0) * np.random.default_rng(1).normal(size=signal.shape)
    gradients = mg.dmri.Gradients(bvals, vectors @ np.linalg.inv(fsl_to_scanner(affine)).T)
    return mg.Volume(signal.astype(np.float32), affine, gradients=gradients, name="dwi")


def responses(shells):
    """The true ones of the fibres, grey matter and CSF, with b = 0, by Gauss's quadrature."""
    cosines, weights = np.polynomial.legendre.leggauss(30)
    b = np.array([0.0, *shells])[:, None]
    fibre = 2000 * np.pi * (fibre_signal(b, cosines) * weights) @ harmonics.zonal_basis(cosines, 8)
    return [fibre, *(1000 * np.sqrt(4 * np.pi) * np.exp(-b * own) for own in (GREY, FLUID))]


def mirrored(volume):
    """The same image stored with its first axis reversed. FSL's vectors stay as they are."""
    flip = np.diag([-1.0, 1, 1, 1])
    flip[0, 3] = volume.shape[-1] - 1
    return volume.with_data(np.ascontiguousarray(volume.data[..., ::-1]), affine=volume.affine @ flip)


def degrees_between(a, b):
    """Of axes whose components come first."""
    return np.degrees(np.arccos(np.abs((a * b).sum(axis=0)).clip(0, 1)))
