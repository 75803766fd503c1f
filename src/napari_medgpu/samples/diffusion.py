"""A multi-shell diffusion scan of a slab of the brain.

The signal is NODDI's (Zhang et al. 2012, doi:10.1016/j.neuroimage.2012.03.072), integrated numerically over the Watson
distribution. It shares no code with the fit, so each checks the other.
"""

from dataclasses import dataclass, replace

import numpy as np
from scipy import ndimage

from napari_medgpu.core.gradients import Gradients
from napari_medgpu.core.volume import Volume
from napari_medgpu.samples import head
from napari_medgpu.samples.bundles import fibres
from napari_medgpu.samples.grid import Grid

_GRID = Grid((5, 91, 75), 2.0, head.CENTRE_MM)
_SHELLS = {0: 6, 1000: 24, 2500: 36}  # b in s/mm^2, and its number of volumes
_D_PARALLEL, _D_FREE = 1.7e-3, 3.0e-3  # mm^2/s
_S0_FLUID = 1500.0
_S0_GREY = 1000.0
_S0_WHITE = 750.0


@dataclass(frozen=True)
class DiffusionScan:
    dwi: Volume
    mask: Volume
    """The voxels that are mostly tissue: in fluid, neurite density and direction mean nothing."""
    anatomy: Volume
    ndi: np.ndarray
    odi: np.ndarray
    fiso: np.ndarray
    direction: np.ndarray
    """(3, k, j, i) unit vectors in RAS axes."""


def diffusion_scan(*, snr: float = 50.0, seed: int = 0) -> DiffusionScan:
    """Curved bundles, cortex and fluid, with Rician noise. `snr` is that of white matter at b = 0."""
    fluid, grey, white = head.tissues(_GRID)
    inside = fluid + grey + white > 0.5
    direction, bundle = fibres(_GRID, white)
    whiteness = white / np.maximum(grey + white, 1e-6)
    fiso = np.clip(1 - grey - white, 0, 1)
    ndi = 0.35 + whiteness * (0.2 + 0.15 * bundle)
    odi = np.round(0.55 - whiteness * (0.3 + 0.19 * bundle), 2)  # few distinct values, so few integrals

    bvals = np.repeat(list(_SHELLS), list(_SHELLS.values())).astype(float)
    vectors = np.concatenate([_spiral(count) * (b > 0) for b, count in _SHELLS.items()])
    s0 = (_S0_FLUID * fiso + _S0_GREY * grey + _S0_WHITE * white)[inside]
    signal = s0 * _signal(bvals, vectors @ direction[:, inside], ndi[inside], odi[inside], fiso[inside])
    real, imaginary = np.random.default_rng(seed).normal(0, _S0_WHITE / snr, (2, *signal.shape))
    data = np.zeros((len(bvals), *_GRID.shape), np.float32)
    data[:, inside] = np.hypot(signal + real, imaginary)

    gradients = Gradients(bvals, vectors * (-1, 1, 1))  # FSL's frame reverses x on a right-handed grid
    dwi = replace(head.in_mni(data, _GRID, "dwi"), gradients=gradients)
    mask = head.in_mni((fiso < 0.5).astype(np.uint8), _GRID, "dwi mask")
    return DiffusionScan(dwi, mask, head.anatomy(), ndi * inside, odi * inside, fiso * inside, direction * inside)


def _spiral(count: int) -> np.ndarray:
    """Unit vectors spread evenly over a hemisphere."""
    z = (np.arange(count) + 0.5) / count
    turn = np.pi * (3 - np.sqrt(5)) * np.arange(count)
    return np.stack([np.sqrt(1 - z**2) * np.cos(turn), np.sqrt(1 - z**2) * np.sin(turn), z], axis=1)


def _signal(bvals: np.ndarray, cosine: np.ndarray, ndi: np.ndarray, odi: np.ndarray, fiso: np.ndarray) -> np.ndarray:
    """(volumes, voxels) signals over S0. `cosine` is between each gradient and each voxel's direction."""
    levels, level = np.unique(odi, return_inverse=True)
    height, weight = np.polynomial.legendre.leggauss(64)  # of a neurite along the mean direction
    watson = weight * np.exp(height**2 / np.tan(np.pi / 2 * levels[:, None]))
    watson /= watson.sum(axis=1, keepdims=True)

    # The sticks' signal is tabulated against the gradient's angle to the mean direction.
    angle = np.linspace(0, np.pi / 2, 181)[:, None, None]
    azimuth = (np.arange(24) + 0.5) * np.pi / 24
    along = np.cos(angle) * height[:, None] + np.sin(angle) * np.sqrt(1 - height[:, None] ** 2) * np.cos(azimuth)
    column = np.arccos(np.minimum(np.abs(cosine), 1)) / angle[1].item()
    sticks = np.empty_like(cosine)
    for b in np.unique(bvals):
        table = watson @ np.exp(-b * _D_PARALLEL * along**2).mean(axis=2).T
        index = np.broadcast_arrays(level, column[bvals == b])
        sticks[bvals == b] = ndimage.map_coordinates(table, index, order=1, mode="nearest")

    tau = (watson @ height**2)[level]
    alignment = tau * cosine**2 + (1 - tau) * (1 - cosine**2) / 2
    hindered = np.exp(-bvals[:, None] * _D_PARALLEL * (1 - ndi + ndi * alignment))
    return (1 - fiso) * (ndi * sticks + (1 - ndi) * hindered) + fiso * np.exp(-bvals[:, None] * _D_FREE)
