"""A scan's shells as a few numbers that do not depend on how the tissue lies: their means, and their anisotropy.

Each shell is fitted with even polynomials of the gradient, which span the even spherical harmonics. The mean is that of
the fit, so it is right for unevenly spread directions. The scatter about the fit gives the noise. With few directions
that is largely anisotropy, and a noise map takes its place.

The floor of a magnitude image lifts each volume by what its own signal decides, so it is taken from each volume, as
the Rician mean's excess at the fitted signal, before any mean is formed. For that, each degree of the fit is shrunk by
the share of it that is noise.

The harmonics of degree 2 point the same way in every shell, that of the fibres. Each shell's are projected on that
common direction, which keeps their noise Gaussian and their sign, which is negative for planar encoding.
"""

import itertools
import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cache

import numpy as np

from napari_medgpu.compute import Array, Backend, array_module
from napari_medgpu.core.gradients import HIGHEST_REFERENCE_B, Gradients
from napari_medgpu.dmri.models.layout import GRADIENT_NAMES, SUPPLIED, Layout
from napari_medgpu.dmri.scan.shells import encodings_of, shells_of, split_by
from napari_medgpu.errors import MedGPUError
from napari_medgpu.filters import rician

BYTES_PER_VALUE = 48

_ORDERS = (8, 6, 4, 2)
_LEAST_EFFICIENCY = 0.6  # of a fit's mean or anisotropy, against evenly spread directions
_POOREST_EFFICIENCY = 0.25  # the same for degree 2, without which uneven directions bias the mean
_MOST_TERMS = 0.65  # for each volume, in the fit whose scatter gives the noise
_MOST_ALIGNED = 0.45  # the largest mean squared cosine of a shell's directions with any axis; even ones give 1/3
_WIDEST_SHELL = 0.15  # of its b-value
_SAME_REFERENCE = 20  # s/mm^2
_LEAST_FREEDOM = 10
_FAINT_MEAN, _FAINT_SLOPE = 1.3636, 0.3598
"""The Rician mean of 0.6 sigma, and its slope. Below, the inverse is so steep that its tangent stands in for it."""
_LEAST_MEAN = 0.95  # in sigmas; a fit that is further below the floor has missed the signal's shape
_OUTLYING = 2.5  # standard deviations of the log of a ratio of variances, beyond which scatter is taken for anisotropy
_INFLATED = 1.25  # the scatter over the noise map, which chance seldom reaches
_ROUNDS = 3


@dataclass(frozen=True)
class _Shell:
    volumes: np.ndarray
    mean: np.ndarray
    """The volumes' weights."""
    anisotropy: np.ndarray | None
    """(5, volumes): the weights of the harmonics of degree 2, whose length is the invariant."""
    basis: np.ndarray
    """(volumes, terms): orthonormal columns, by rising degree."""
    bands: list[slice]
    """The terms of each degree above 0."""
    shape: float
    is_reference: bool

    @property
    def freedom(self) -> int:
        return len(self.volumes) - self.basis.shape[1]


class ShellMeans:
    """One protocol's rows: a mean for each shell and then, for a model of invariants, those that have an anisotropy.

    Each row is multiplied by its `weight`, after which all have the noise of a mean of `count` volumes.
    """

    def __init__(
        self, layout: Layout, gradients: Gradients | None, known: Mapping[str, np.ndarray], scan: str, *, force: bool
    ) -> None:
        """`known` has what the model needs of each volume that is fitted."""
        if gradients is None:
            count = len(known[SUPPLIED["weight"]])
            gradients = Gradients(known.get("b", np.zeros(count)), np.zeros((count, 3)))
        constants = [known[name] for name in layout.per_measurement]
        groups = split_by(_by_b(gradients.bvals), np.column_stack([encodings_of(gradients), *constants]))
        self.shells = [_shell(group, gradients, layout.data == "invariants") for group in groups]
        if not force:
            for shell in self.shells:
                _check(shell, gradients, layout.name, scan)
        self.anisotropic = [shell for shell in self.shells if shell.anisotropy is not None]
        rows = [*self.shells, *self.anisotropic]
        variances = [np.square(shell.mean).sum() for shell in self.shells]
        variances += [np.square(shell.anisotropy).sum() / 5 for shell in self.shells if shell.anisotropy is not None]
        counts = 1 / np.array(variances)
        self.count = float(counts.mean())
        self.weights = np.sqrt(counts / self.count)
        self.known = {
            name: np.array([values[shell.volumes].mean() for shell in rows])
            for name, values in known.items()
            if name not in GRADIENT_NAMES
        }
        self.known[SUPPLIED["degree"]] = 2.0 * (np.arange(len(rows)) >= len(self.shells))
        self.known[SUPPLIED["weight"]] = self.weights
        # References scatter with the pulse and with drift too, so they tell the noise only if nothing else does.
        weighted = sum(shell.freedom for shell in self.shells if not shell.is_reference)
        self.shows_noise = [not (shell.is_reference and weighted >= 2 * _LEAST_FREEDOM) for shell in self.shells]
        self.has_noise = sum(shell.freedom for shell in self.shells) >= _LEAST_FREEDOM


def _by_b(bvals: np.ndarray) -> list[np.ndarray]:
    """The shells. References that differ on purpose, as for IVIM, are parted."""
    groups = []
    for shell in shells_of(bvals):
        are_several = bvals[shell].max() <= HIGHEST_REFERENCE_B and np.ptp(bvals[shell]) > _SAME_REFERENCE
        groups += split_by([shell], bvals[:, None].round() * are_several)
    return [np.sort(group) for group in groups]


def _shell(volumes: np.ndarray, gradients: Gradients, wants_anisotropy: bool) -> _Shell:
    count = len(volumes)
    vectors = gradients.bvecs[volumes]
    shape = float(gradients.b_delta[volumes[0]])
    is_reference = bool(gradients.bvals[volumes[0]] <= HIGHEST_REFERENCE_B)
    has_directions = shape != 0 and not is_reference and gradients.lengths[volumes].all()

    def orders(share: float) -> list[int]:
        return [order for order in _ORDERS if has_directions and (order + 1) * (order + 2) / 2 <= share * count]

    basis = np.full((count, 1), count**-0.5)
    bands = []
    for order in sorted(orders(_MOST_TERMS)):
        design = _monomials(vectors, order)
        columns, sizes, _ = np.linalg.svd(design - basis @ (basis.T @ design), full_matrices=False)
        if added := int(np.count_nonzero(sizes > 1e-6)):
            bands.append(slice(basis.shape[1], basis.shape[1] + added))
            basis = np.column_stack([basis, columns[:, :added]])
    plain = _Shell(volumes, np.full(count, 1 / count), None, basis, bands, shape, is_reference)
    for order in orders(1):
        design = _monomials(vectors, order)
        if np.linalg.matrix_rank(design, rtol=1e-6) < design.shape[1]:
            continue
        weights = _harmonics_of_monomials(order) @ np.linalg.pinv(design)
        inflations = count * np.square(weights).sum(axis=1)
        if max(inflations[0], inflations[1:].mean()) < 1 / (_LEAST_EFFICIENCY if order > 2 else _POOREST_EFFICIENCY):
            return replace(plain, mean=weights[0], anisotropy=weights[1:] / math.sqrt(5) if wants_anisotropy else None)
    return plain


def _monomials(vectors: np.ndarray, order: int) -> np.ndarray:
    return vectors[:, list(itertools.combinations_with_replacement(range(3), order))].prod(axis=2)


@cache
def _harmonics_of_monomials(order: int) -> np.ndarray:
    """(6, terms): the means over the sphere of each monomial times 1 and the harmonics of degree 2, whose rms is 1."""
    heights, weights = np.polynomial.legendre.leggauss(8)
    z, azimuth = (part.ravel() for part in np.meshgrid(heights, np.arange(16) * np.pi / 8, indexing="ij"))
    x, y = np.sqrt(1 - z * z) * [np.cos(azimuth), np.sin(azimuth)]
    second = math.sqrt(15) * np.array([x * y, x * z, y * z, (x * x - y * y) / 2, (3 * z * z - 1) / math.sqrt(12)])
    harmonics = np.vstack([np.ones(len(z)), second])
    return harmonics * np.repeat(weights, 16) / 32 @ _monomials(np.column_stack([x, y, z]), order)


def _check(shell: _Shell, gradients: Gradients, model: str, scan: str) -> None:
    if shell.is_reference:
        return
    bvals = gradients.bvals[shell.volumes]
    vectors = gradients.bvecs[shell.volumes]
    force = "To fit all the same, give force=True (--force)."
    if np.ptp(bvals) > max(_WIDEST_SHELL * bvals.mean(), 3 * _SAME_REFERENCE):
        raise MedGPUError(
            f"{model} is fitted to the means of shells, but the b-values of {scan} run from {bvals.min():.0f} to "
            f"{bvals.max():.0f} without a gap. Fit a model of volumes, such as noddi. {force}"
        )
    if shell.shape != 0 and np.linalg.eigvalsh((shell.mean * vectors.T) @ vectors)[-1] > _MOST_ALIGNED:
        raise MedGPUError(
            f"{model} is fitted to means over all directions, which the {len(bvals)} at b = {bvals.mean():.0f} in "
            f"{scan} do not give. Leave that shell out or, if its volumes are means already, make their vectors 0. "
            f"{force}"
        )


class Reducer:
    """`ShellMeans` on one device. Products are in float64, so that the size of a batch leaves no trace in them."""

    def __init__(self, backend: Backend, plan: ShellMeans) -> None:
        self._plan = plan
        self._shells = [
            replace(
                shell,
                **{name: backend.upload(getattr(shell, name)) for name in ("volumes", "mean", "basis")},
                anisotropy=None if shell.anisotropy is None else backend.upload(shell.anisotropy),
            )
            for shell in plan.shells
        ]
        self._weights = backend.upload(plan.weights[:, None])

    def __call__(
        self, signals: Array, floor: Array | None, *, is_rician: bool, mapped: Array | None = None
    ) -> tuple[Array, Array | None]:
        """(rows, voxels) of (volumes, voxels), and each voxel's sigma as its scatter shows it, if it does.

        `floor` is the sigma of a floor that denoising left. That of Rician noise is the scatter's, or the one
        `mapped` from the neighbouring voxels if that is clearly less.
        """
        xp = array_module(signals)
        blocks = [signals[shell.volumes].astype(np.float64) for shell in self._shells]
        fits = [shell.basis.T @ block for shell, block in zip(self._shells, blocks, strict=True)]
        sigma = self._sigma(blocks, fits, is_rician) if self._plan.has_noise else None
        if mapped is not None:
            sigma = mapped if sigma is None else xp.where(sigma > _INFLATED * mapped, mapped, sigma)
        floor = sigma if is_rician else floor
        if floor is not None:
            floor = xp.maximum(floor, 1e-30).astype(np.float32)
            for shell, block, fit in zip(self._shells, blocks, fits, strict=True):
                block -= floor * _excess(_smoothed(shell, block, fit).astype(np.float32) / floor)
        rows = [shell.mean @ block for shell, block in zip(self._shells, blocks, strict=True)]
        pairs = zip(self._shells, blocks, strict=True)
        if harmonics := [shell.anisotropy @ block for shell, block in pairs if shell.anisotropy is not None]:
            rows += self._invariants(harmonics, sigma)
        return (xp.stack(rows) * self._weights).astype(np.float32), sigma

    def _sigma(self, blocks: list[Array], fits: list[Array], is_rician: bool) -> Array:
        """A magnitude scatters less where it is near the floor, and a high shell more where its fit is too smooth.

        So a shell counts only if it scatters about as little as those below it.
        """
        xp = array_module(blocks[0])
        chosen = [index for index, shell in enumerate(self._shells) if self._plan.shows_noise[index] and shell.freedom]
        freedoms = [self._shells[index].freedom for index in chosen]
        squares = [_sum_of_squares(blocks[index]) - _sum_of_squares(fits[index]) for index in chosen]
        means = [blocks[index].mean(axis=0) for index in chosen]
        variance = xp.maximum(sum(squares) / sum(freedoms), 1e-60)
        for _ in range(_ROUNDS + 1):
            sigma = xp.sqrt(variance)
            total = expected = 0.0
            below = 0
            for freedom, square, mean in zip(freedoms, squares, means, strict=True):
                share = freedom * (rician.variance(mean / sigma) if is_rician else 1)
                counts = True
                if below >= _LEAST_FREEDOM:
                    counts = square * expected < total * share * math.exp(
                        _OUTLYING * math.sqrt(2 / freedom + 2 / below)
                    )
                total = total + counts * square
                expected = expected + counts * share
                below += freedom
            variance = xp.maximum(total / expected, 1e-60)
        return xp.sqrt(variance).astype(np.float32)

    def _invariants(self, harmonics: list[Array], sigma: Array | None) -> list[Array]:
        """From each shell's (5, voxels). The noise of the other four harmonics adds to the length, and is taken off."""
        xp = array_module(harmonics[0])
        counts = (self._plan.count * self._plan.weights[-len(harmonics) :] ** 2).tolist()
        shapes = [shell.shape for shell in self._plan.anisotropic]
        pulls = shapes
        for _ in range(_ROUNDS):
            axis = sum(count * pull * part for count, pull, part in zip(counts, pulls, harmonics, strict=True))
            axis /= xp.sqrt(xp.maximum(_sum_of_squares(axis), 1e-300))
            pulls = [(axis * part).sum(axis=0) for part in harmonics]
        if sigma is None:
            return pulls
        power = sum(count * pull * pull for count, pull in zip(counts, pulls, strict=True))
        share = xp.sqrt(xp.maximum(1 - 4 * xp.square(sigma.astype(np.float64)) / xp.maximum(power, 1e-300), 0))
        return [pull * share for pull in pulls]


def _smoothed(shell: _Shell, block: Array, fit: Array) -> Array:
    """The shell's fit, with each degree shrunk by the share of its power that the scatter explains."""
    if not shell.bands:
        return block.mean(axis=0)
    xp = array_module(block)
    variance = (_sum_of_squares(block) - _sum_of_squares(fit)) / shell.freedom
    shrunk = fit.copy()
    for band in shell.bands:
        power = xp.maximum(_sum_of_squares(fit[band]), 1e-300)
        shrunk[band] *= xp.clip(1 - (band.stop - band.start) * variance / power, 0, 1)
    return shell.basis @ shrunk


def _sum_of_squares(rows: Array) -> Array:
    return (rows * rows).sum(axis=0)


def _excess(means: Array) -> Array:
    """By how much Rician means exceed their signals, in sigmas."""
    xp = array_module(means)
    means = xp.clip(means, np.float32(_LEAST_MEAN), np.float32(1e3))  # beyond, the difference is all rounding
    signals = xp.maximum(means, np.float32(_FAINT_MEAN))
    below = (means - signals) / np.float32(_FAINT_SLOPE)
    rician.remove_floor(signals, 1.0, xp.empty_like(signals), xp.empty_like(signals))
    return means - signals - below
