"""The shuffles of a permutation test: which kind, how many there are, and drawing or listing them."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from napari_medgpu.compute import spans
from napari_medgpu.errors import MedGPUError
from napari_medgpu.stats.analysis import Analysis, Design
from napari_medgpu.stats.exchangeability import check_blocks, indicators, refuse_if_unmoved, restoration, shares_in
from napari_medgpu.stats.glm import Model, model_for
from napari_medgpu.stats.welch import Welch

_BLOCK = 2048
"""Shuffles drawn from one random stream. Changing it would change every seeded result."""
_MEAN_MATTERS = 0.01  # the cosine between the tested space and a constant; rounding in a centred column is far less


@dataclass(frozen=True, eq=False)
class Shuffles:
    """Sign flips or permutations of units, which are single maps or whole blocks.

    All the distinct ones are used if there are at most `wanted`; otherwise they are drawn with replacement. The first
    always changes nothing.
    """

    model: Model
    basis: np.ndarray
    """The tested basis, then those directions of the nuisance that a shuffle can turn, or Welch's vectors."""
    flips: bool
    unit_of: np.ndarray
    """Each map's unit, from 0."""
    pools: np.ndarray
    """For each unit, the set within which it may move, from 0."""
    wanted: int
    seed: int
    warnings: tuple[str, ...]
    restoration: np.ndarray | None
    """Applied to the residuals before they are shuffled."""
    welch: Welch | None = None
    scales: np.ndarray | None = None
    """The SD that each place gives to a residual that is permuted into it. `basis` includes them."""

    @cached_property
    def _members(self) -> np.ndarray:
        """(units, maps in each), for permutations."""
        return np.argsort(self.unit_of, kind="stable").reshape(len(self.pools), -1)

    @cached_property
    def _kinds(self) -> np.ndarray:
        """Equal for units of one pool whose rows of the model are equal, so that swapping them changes nothing."""
        rows = self.basis[self._members].reshape(len(self.pools), -1).round(9) + 0.0
        return np.unique(np.column_stack([self.pools, rows]), axis=0, return_inverse=True)[1].ravel()

    @cached_property
    def possible(self) -> int:
        if self.flips:
            return int(2 ** len(self.pools))
        orders, repeats = (math.prod(map(math.factorial, np.bincount(x).tolist())) for x in (self.pools, self._kinds))
        return orders // repeats

    @property
    def exhaustive(self) -> bool:
        return self.possible <= self.wanted

    def __len__(self) -> int:
        return min(self.possible, self.wanted)

    def __iter__(self) -> Iterator[tuple[slice, np.ndarray, np.ndarray]]:
        """Blocks of shuffles: their place among all, and `order` and `signs`, each (shuffles, maps).

        Shuffle s turns a matrix with a row for each map into `signs[s, :, None] * matrix[order[s]]`.
        """
        arrangements = self._arrangements()
        for number, part in enumerate(spans(len(self), _BLOCK)):
            shape = part.stop - part.start, len(self.unit_of)
            order = np.broadcast_to(np.arange(shape[1]), shape)
            signs = np.broadcast_to(np.int8(1), shape)
            draws = np.random.default_rng([self.seed, number]).random((shape[0], len(self.pools)))
            if number == 0:
                draws[0] = np.linspace(0.5, 1, len(self.pools), endpoint=False)  # no flip, and already in order
            if self.flips:
                if self.exhaustive:
                    draws[:] = ~np.arange(part.start, part.stop)[:, None] >> np.arange(len(self.pools)) & 1
                signs = (1 - 2 * (draws < 0.5).view(np.int8)).take(self.unit_of, axis=1)
            else:
                # Sorting by keys that keep the pools apart, or by kinds, pairs each unit with one that may replace it.
                keys = draws + self.pools
                own = self.pools
                if self.exhaustive:
                    keys = np.array([next(arrangements) for _ in draws])
                    own = self._kinds
                units = np.empty(keys.shape, np.intp)
                order = np.empty(shape, np.intp)
                np.put_along_axis(units, keys.argsort(axis=1, kind="stable"), own.argsort(kind="stable")[None], axis=1)
                order[:, self._members] = self._members[units]
            yield part, order, signs

    def within(self, share: slice) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
        """The blocks of a share of the shuffles, each with the place of its first in that share."""
        for part, order, signs in self:
            first = max(part.start, share.start)
            stop = min(part.stop, share.stop)
            if first < stop:
                own = slice(first - part.start, stop - part.start)
                yield first - share.start, order[own], signs[own]
            if stop == share.stop:
                return

    def _arrangements(self) -> Iterator[np.ndarray]:
        """Every distinct arrangement of the kinds within their pools, starting from their own, like an odometer."""
        places = [np.flatnonzero(self.pools == pool) for pool in range(self.pools.max() + 1)]
        starts = [self._kinds[place].tolist() for place in places]
        wheels = [start.copy() for start in starts]
        arrangement = self._kinds.copy()
        while True:
            yield arrangement.copy()
            for place, wheel, start in zip(places, wheels, starts, strict=True):
                _advance(wheel)
                arrangement[place] = wheel
                if wheel != start:
                    break

    def rows(self, order: np.ndarray, signs: np.ndarray) -> np.ndarray:
        """The shuffled bases, as (shuffles, basis vectors, maps)."""
        return np.asarray(self.basis.T * signs[:, None] if self.flips else self.basis.T[:, order].transpose(1, 0, 2))

    def moved_weights(self, order: np.ndarray) -> np.ndarray | None:
        """Welch's weights as (shuffles, components, maps), or None if the shuffles leave them as they are."""
        if self.welch is None or self.flips:
            return None
        weights = self.welch.weights if self.scales is None else self.welch.weights * self.scales**2
        return np.asarray(weights[:, order].transpose(1, 0, 2))

    def changes_nothing(self, rows: np.ndarray, *, up_to_sign: bool) -> np.ndarray:
        """Which shuffled bases give the observed statistics again. These must tie exactly, whatever the rounding."""
        if self.welch is not None:  # its vectors are not orthonormal, so they are compared one by one
            overlap = rows[:, 0] @ self.basis[:, 0] / (self.basis[:, 0] ** 2).sum()
            same = (np.abs(overlap) if up_to_sign else overlap) > 1 - 1e-9
            turned = rows[same] * overlap[same, None, None]
            same[same] = np.abs(turned - self.basis.T).max(axis=(1, 2), initial=0) < 1e-9
            return np.asarray(same)
        rank = self.model.rank
        overlap = rows[:, : self.model.rank] @ self.model.tested
        same = ((overlap**2).sum(axis=(1, 2)) > rank - 1e-9) & (up_to_sign | (overlap[:, 0, 0] > 0))
        nuisance = rows[same, rank:] @ self.basis[:, rank:]
        same[same] = (nuisance**2).sum(axis=(1, 2)) > nuisance.shape[1] - 1e-9
        return np.asarray(same)


def _advance(items: list[int]) -> None:
    """Step to the next arrangement in dictionary order, or from the last to the first."""
    pivot = len(items) - 2
    while pivot >= 0 and items[pivot] >= items[pivot + 1]:
        pivot -= 1
    if pivot >= 0:
        larger = max(i for i in range(pivot + 1, len(items)) if items[i] > items[pivot])
        items[pivot], items[larger] = items[larger], items[pivot]
    items[pivot + 1 :] = reversed(items[pivot + 1 :])


def depends_on_mean(model: Model) -> bool:
    return bool(np.linalg.norm(model.tested.sum(axis=0)) > _MEAN_MATTERS * math.sqrt(len(model.tested)))


def shuffles_for(design: Design, analysis: Analysis) -> Shuffles:
    """Permutations leave the maps' mean as it is, so a contrast that depends on the mean gets sign flips.

    So does any contrast with variance groups, whose maps cannot be exchanged.
    """
    model = model_for(design, analysis.contrast)
    n = len(design.matrix)
    needs_flips = depends_on_mean(model) or design.variance_groups is not None
    welch = None if design.variance_groups is None else Welch.of(model, design.variance_groups)
    flips = bool(needs_flips if analysis.shuffle == "auto" else analysis.shuffle == "flip")
    if analysis.whole_blocks and design.blocks is None:
        raise MedGPUError("Shuffling whole blocks needs blocks. Give them, or leave whole_blocks out.")
    blocks = np.zeros(n, np.intp) if design.blocks is None else np.unique(design.blocks, return_inverse=True)[1]
    sizes = np.bincount(blocks)
    unit_of, pools = (blocks, np.zeros(len(sizes), np.intp)) if analysis.whole_blocks else (np.arange(n), blocks)

    nuisance = model.nuisance
    if not flips:
        orbits = blocks  # the sets of rows that the permutations mix
        if analysis.whole_blocks:
            if sizes.min() != sizes.max():
                raise MedGPUError(
                    f"Whole blocks can be permuted only if they are of one size, but these hold {sizes.min()} to "
                    f"{sizes.max()} maps. Drop the incomplete ones, or average the maps of each block."
                )
            orbits = np.argsort(np.argsort(blocks, kind="stable")) % sizes[0]
        refuse_if_unmoved(orbits, design, analysis)
        # Nuisance that is constant on every orbit stays orthogonal to the residuals, and needs no product.
        shares, directions = shares_in(indicators(orbits), nuisance)
        nuisance = directions[:, shares < 1 - 1e-12]
    basis = np.hstack([model.tested, nuisance if welch is None else welch.vectors])
    warnings = tuple(check_blocks(blocks, model, analysis, flips=flips))
    restore = restoration(blocks, model.nuisance, nuisance) if analysis.whole_blocks else None
    return Shuffles(
        model, basis, flips, unit_of, pools, analysis.n_permutations, analysis.seed, warnings, restore, welch
    )
