"""Series that were acquired apart and then joined, each at its own gain.

The log of each volume's level is modelled as a function of its gradient, a slow drift, and a step where a series
begins. Steps are added one at a time, and those that are small or uncertain are taken out again.
"""

import itertools
import math
from typing import NamedTuple

import numpy as np

from napari_medgpu.core.gradients import HIGHEST_REFERENCE_B
from napari_medgpu.dmri.scan.survey import Survey
from napari_medgpu.errors import MedGPUError

_LEAST_VOXELS = 8
_LEAST_STEP = 0.04  # motion and pulsation change a volume's level by less
_LEAST_BLIND_STEP = 0.1  # the same, for a series that has no reference
_TRIED_T = 3.0
_KEPT_T = 6.0
_MOST_STEPS = 8
_LEAST_SCATTER = 0.005  # of a log level
_DRIFT = 0.02  # the standard deviation of its prior, over the whole scan
_FAINT = 0.02  # of the unweighted level; real-valued data scatter about 0 below it
_LEAST_FREEDOM = 4
_SHORTEST_SERIES = 6  # weighted volumes, for a series without a reference
_OTHER_CONTRAST = 0.1  # between the log gains of bright and dark voxels
_OFF_THE_CURVE = 1.12
_LEAST_DIRECTIONS = 6
_REMEDY = (
    "Bring the series to one scale, leave some out with drop or shells, or fit the scan as it is with "
    "match_gains=False (--no-match-gains)."
)


class _Fit(NamedTuple):
    steps: np.ndarray
    t: np.ndarray
    further: np.ndarray
    """For a further step before each volume, its squared t."""


def gains_of(survey: Survey, numbers: np.ndarray, scan: str) -> np.ndarray:
    """Each volume's gain, where the first weighted volume's is 1. `numbers` are the volumes' own, for messages."""
    assert survey.gradients is not None
    is_reference = survey.gradients.bvals <= HIGHEST_REFERENCE_B
    if survey.bright.shape[1] < _LEAST_VOXELS or survey.levels.max() <= 0:
        return np.ones(len(numbers))
    series = _Series(survey, is_reference)
    cuts = series.cuts()
    if not cuts:
        return np.ones(len(numbers))
    for index, cut in enumerate(cuts):
        further = series.fit(cuts[:index] + cuts[index + 1 :]).further
        cuts[index] = _placed(further, is_reference, numbers, scan) if further.any() else cut
    cuts.sort()
    logs = (np.arange(len(numbers))[:, None] >= cuts) @ series.fit(cuts).steps
    _refuse_other_contrast(survey, is_reference, cuts, numbers, scan)
    return np.exp(logs - logs[is_reference.argmin()])


class _Series:
    """The model of the levels, by weighted least squares. A cut is the first volume of a series."""

    def __init__(self, survey: Survey, is_reference: np.ndarray) -> None:
        count = len(is_reference)
        self._is_reference = is_reference
        self._groups = survey.groups
        self._is_usable = survey.levels > _FAINT * survey.levels.max()
        self._logs = np.log(np.where(self._is_usable, survey.levels, 1))
        self._design = np.zeros((count, sum(basis.shape[1] for basis in survey.bases) + 1))
        first = 0
        for group, basis in zip(survey.groups, survey.bases, strict=True):
            self._design[group, first : first + basis.shape[1]] = basis
            first += basis.shape[1]
        self._design[:, -1] = np.linspace(0, 1, count)
        self._reference_scatter = _reference_scatter(survey)

    def cuts(self) -> list[int]:
        cuts: list[int] = []
        fit = self.fit(cuts)
        while len(cuts) < _MOST_STEPS and fit.further.max() > _TRIED_T**2:
            cuts.append(int(fit.further.argmax()))
            fit = self.fit(cuts)
        while cuts:
            merit = np.minimum(np.abs(fit.steps) / self._least_steps(cuts), np.abs(fit.t) / _KEPT_T)
            if merit.min() >= 1:
                break
            del cuts[merit.argmin()]
            fit = self.fit(cuts)
        return cuts

    def fit(self, cuts: list[int]) -> _Fit:
        count = len(self._logs)
        design = np.column_stack([np.arange(count)[:, None] >= np.array(cuts, int), self._design])
        weights = self._is_usable / self._scatters(design)
        prior = np.eye(design.shape[1])[-1] / _DRIFT
        vectors, sizes, axes = _decomposed(np.vstack([design * weights[:, None], prior]))
        target = np.append(self._logs * weights, 0)
        inverse = axes.T[: len(cuts)] / sizes
        steps = inverse @ (vectors.T @ target)
        residuals = (target - vectors @ (vectors.T @ target))[:count]

        # Sums from each volume to the last are the products with a step that begins there.
        whole = _tail_sums(weights**2)
        unexplained = whole - np.square(_tail_sums(vectors[:count] * weights[:, None])).sum(axis=1)
        is_open = (unexplained > 1e-7 * whole[0]) & self._may_begin(cuts)
        further = np.where(is_open, _tail_sums(residuals * weights) ** 2 / np.maximum(unexplained, 1e-300), 0)
        return _Fit(steps, steps / np.maximum(np.linalg.norm(inverse, axis=1), 1e-300), further)

    def _least_steps(self, cuts: list[int]) -> np.ndarray:
        """How large each step must be to count, by what the series on its two sides have in common."""
        edges = [0, *sorted(cuts), len(self._logs)]
        counts = np.array([np.histogram(group[self._is_usable[group]], edges)[0] for group in self._groups])
        least = []
        for cut in cuts:
            series = edges.index(cut)
            shared = np.minimum(counts[:, series - 1], counts[:, series])
            if any(count and self._is_reference[group[0]] for count, group in zip(shared, self._groups, strict=True)):
                least.append(_LEAST_STEP)
            else:
                least.append(_LEAST_BLIND_STEP if shared.max() >= _SHORTEST_SERIES else np.inf)
        return np.array(least)

    def _scatters(self, design: np.ndarray) -> np.ndarray:
        """Of each volume's log level. A shell's is that of its residuals, and at least that of all shells'."""
        rows = self._is_usable & ~self._is_reference
        scatters = np.where(self._is_reference, self._reference_scatter, 1.0)
        if not rows.any():
            return scatters
        vectors = _decomposed(design[rows])[0]
        squares, freedoms = np.zeros((2, len(rows)))
        squares[rows] = np.square(self._logs[rows] - vectors @ (vectors.T @ self._logs[rows]))
        freedoms[rows] = 1 - np.square(vectors).sum(axis=1)
        if freedoms.sum() < _LEAST_FREEDOM:
            return scatters
        least = max(squares.sum() / freedoms.sum(), _LEAST_SCATTER**2)
        for group in self._groups:
            own = squares[group].sum() / max(freedoms[group].sum(), 1)
            scatters[group[rows[group]]] = math.sqrt(max(own, least))
        return scatters

    def _may_begin(self, cuts: list[int]) -> np.ndarray:
        """A few weighted volumes at another level are spoilt by motion, and make no series."""
        places = np.arange(len(self._logs))
        edges = np.array([0, *sorted(cuts), len(places)])
        following = np.searchsorted(edges, places, side="right")
        size = np.append(0, np.cumsum(np.where(self._is_reference, _SHORTEST_SERIES, 1)))
        shorter = np.minimum(size[places] - size[edges[following - 1]], size[edges[following]] - size[places])
        return shorter >= _SHORTEST_SERIES


def _decomposed(matrix: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The singular value decomposition, without the values that are 0."""
    vectors, sizes, axes = np.linalg.svd(matrix, full_matrices=False)
    is_real = sizes > 1e-9 * sizes[0]
    return vectors[:, is_real], sizes[is_real], axes[is_real]


def _tail_sums(values: np.ndarray) -> np.ndarray:
    return np.cumsum(values[::-1], axis=0)[::-1]


def _reference_scatter(survey: Survey) -> float:
    """The standard error of a reference's log level, from how the voxels disagree about it."""
    shares = survey.bright[survey.groups[0]] / survey.unweighted[survey.is_bright]
    return math.hypot(shares.std(axis=1).max() * math.sqrt(2 / shares.shape[1]), _LEAST_SCATTER)


def _placed(further: np.ndarray, is_reference: np.ndarray, numbers: np.ndarray, scan: str) -> int:
    """The best place for a cut. A shell that only one series has fits on either side of it, so custom decides."""
    best = int(further.argmax())
    near = np.flatnonzero(further >= further[best] - _TRIED_T**2)
    equal = np.flatnonzero(further >= further[best] * (1 - 1e-6))
    between_shells = [cut for cut in equal.tolist() if not is_reference[cut - 1 : cut + 1].any()]
    if is_reference[0]:  # each series begins with its references
        usual = [cut for cut in near.tolist() if is_reference[cut]]
        lacks_a_shell = bool(usual) and is_reference[usual[-1] :].all()
    else:
        usual = [cut for cut in near.tolist() if is_reference[cut - 1] and is_reference[-1]]
        lacks_a_shell = False
    if usual and not (lacks_a_shell and between_shells):
        return max(usual, key=lambda cut: further[cut])
    if len(equal) == 1:
        return best
    if len(between_shells) == 1 and not usual:
        return between_shells[0]
    raise MedGPUError(
        f"The gain of {scan} changes, as where series were joined, but that may be at volume "
        f"{' or '.join(map(str, numbers[equal[:4]]))} (counting from 0). {_REMEDY}"
    )


def _refuse_other_contrast(
    survey: Survey, is_reference: np.ndarray, cuts: list[int], numbers: np.ndarray, scan: str
) -> None:
    """Another echo time changes each tissue by another factor, which no gain undoes."""
    means = {}
    for first, last in itertools.pairwise([0, *cuts, len(numbers)]):
        references = first + np.flatnonzero(is_reference[first:last])
        if 0 < len(references) < last - first:
            means[first] = np.maximum(survey.bright[references].mean(axis=0), 1e-30)
    for (_, one), (first, other) in itertools.pairwise(means.items()):
        ratios = np.log(other / one)[np.argsort(one * other)]
        part = max(len(ratios) // 10, 1)
        error = 1.25 * 1.48 * np.median(np.abs(ratios - np.median(ratios))) / math.sqrt(part)
        if abs(np.median(ratios[-part:]) - np.median(ratios[:-part])) > max(_OTHER_CONTRAST, 4 * error):
            raise MedGPUError(
                f"From volume {numbers[first]} on (counting from 0), {scan} has another contrast, as from another echo "
                "time. Divide each series by its own mean b = 0 image, fit one series with drop, or fit the scan as "
                "it is with match_gains=False (--no-match-gains)."
            )


def refuse_impossible_decay(survey: Survey, scan: str) -> None:
    """Refuse shells that no tissue gives. Any sum of decays falls with b, and its logarithm is convex."""
    assert survey.gradients is not None
    if survey.bright.shape[1] < _LEAST_VOXELS or survey.levels[survey.groups[0]].mean() <= 0:
        return
    groups = [survey.groups[0], *(group for group in survey.groups[1:] if len(group) >= _LEAST_DIRECTIONS)]
    b = np.array([survey.gradients.bvals[group].mean() for group in groups])
    levels = np.array([survey.levels[group].mean() for group in groups])
    errors = np.array([survey.levels[group].std() / math.sqrt(len(group)) for group in groups])
    least = levels - 3 * errors
    most = np.maximum(levels + 3 * errors, 0) + _FAINT * abs(levels[0])
    for n in range(1, len(groups)):
        limit = most[n - 1]
        if n + 1 < len(groups):
            share = (b[n] - b[n - 1]) / (b[n + 1] - b[n - 1])
            limit = min(limit, limit ** (1 - share) * most[n + 1] ** share)
        if least[n] > _OFF_THE_CURVE * limit:
            around = range(max(n - 1, 1), min(n + 2, len(groups)))
            shown = ", ".join(f"{levels[k] / levels[0]:.2f} at b = {b[k]:.0f}" for k in around)
            raise MedGPUError(
                f"The signal of {scan} does not decay as diffusion makes it: its share of the unweighted signal is "
                f"{shown}. Either the b-values are wrong, or series were joined at different gains. {_REMEDY}"
            )
