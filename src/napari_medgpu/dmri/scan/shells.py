"""A scan's shells, and the choice of the volumes that a model is fitted to."""

import re
from collections.abc import Callable, Iterable, Sequence
from numbers import Real
from typing import Any, TypeAlias

import numpy as np

from napari_medgpu.core.gradients import HIGHEST_REFERENCE_B, Gradients, encoding_of
from napari_medgpu.errors import MedGPUError

Numbers: TypeAlias = str | float | Sequence[float]
"""Numbers, or text such as "3, 7, 10-12"."""

JITTER = 1.05
"""Scanners miss a round b-value by less than this factor."""

_SHELL_GAP = 80  # s/mm^2; the b-values of one shell lie closer
_REFERENCE_JITTER = 20  # s/mm^2
_MOST_LISTED = 10
_NUMBER_OR_RANGE = re.compile(r"(\d+(?:\.\d*)?)(?:-(\d+(?:\.\d*)?))?")


def shells_of(bvals: np.ndarray) -> list[np.ndarray]:
    """The volumes of each shell, lowest first. The references make one. Fits use each b-value as it is."""
    order = np.argsort(bvals, kind="stable")
    rising = bvals[order]
    is_weighted = rising > HIGHEST_REFERENCE_B
    gaps = np.diff(rising) > np.maximum(_SHELL_GAP, 0.02 * rising[1:])
    return np.split(order, 1 + np.flatnonzero(np.diff(is_weighted) | (gaps & is_weighted[1:])))


def encodings_of(gradients: Gradients) -> np.ndarray:
    """(volumes, columns): the timings and shapes. A reference has no pulses to speak of, and gets zeros."""
    columns = np.column_stack([np.zeros(len(gradients)), *encoding_of(gradients).values()])
    return columns * (gradients.bvals > HIGHEST_REFERENCE_B)[:, None]


def has_one_encoding(gradients: Gradients) -> bool:
    return len(np.unique(encodings_of(gradients)[gradients.bvals > HIGHEST_REFERENCE_B], axis=0)) <= 1


def split_by(groups: Iterable[np.ndarray], columns: np.ndarray) -> list[np.ndarray]:
    """Part each group of volumes into those that have the same row of (volumes, columns)."""
    kinds = np.unique(columns, axis=0, return_inverse=True)[1].ravel()
    return [group[kinds[group] == kind] for group in groups for kind in np.unique(kinds[group])]


def shell_values(bvals: np.ndarray) -> list[int]:
    """The median b-value of each shell. References that differ on purpose, as for IVIM, are each given."""
    values: list[float] = []
    for shell in shells_of(bvals):
        are_several = bvals[shell].max() <= HIGHEST_REFERENCE_B and np.ptp(bvals[shell]) > _REFERENCE_JITTER
        values += np.unique(bvals[shell].round()).tolist() if are_several else [float(np.median(bvals[shell]))]
    return [round(value) for value in values]


def listed(bvals: np.ndarray) -> str:
    """Such as "0, 1000, 2000"."""
    values = shell_values(bvals)
    return ", ".join(map(str, values)) if len(values) <= _MOST_LISTED else f"{values[0]} to {values[-1]}"


def not_dropped(drop: Numbers | None, count: int, scan: str) -> np.ndarray:
    """The indices of the volumes that remain."""
    is_kept = np.ones(count, bool)
    for first, last in _ranges(drop, "drop", "volume numbers, such as 3,7,10-12"):
        if not (first.is_integer() and last.is_integer() and last < count):
            raise MedGPUError(f"drop holds {last:g}, but the volumes of {scan} are numbered 0 to {count - 1}.")
        is_kept[int(first) : int(last) + 1] = False
    if np.count_nonzero(is_kept) < 2:
        raise MedGPUError(f"drop leaves fewer than two volumes of {scan}. Drop fewer.")
    return np.flatnonzero(is_kept)


def in_named_shells(shells: Numbers, bvals: np.ndarray, scan: str) -> np.ndarray:
    """Whether each volume is a reference, or lies in one of the shells or ranges of b that the user names."""
    is_chosen = bvals <= HIGHEST_REFERENCE_B
    for low, high in _ranges(shells, "shells", "'auto', 'all', or b-values such as 1000,2000 or 0-1500"):
        is_near = (bvals >= low / JITTER - _SHELL_GAP / 2) & (bvals <= high * JITTER + _SHELL_GAP / 2)
        if not is_near.any() and high > HIGHEST_REFERENCE_B:
            raise MedGPUError(f"{scan} has no shell at b = {high:g}. Choose among {listed(bvals)}.")
        is_chosen |= is_near
    return is_chosen


def in_lowest_shells(bvals: np.ndarray, highest_b: float, suffices: Callable[[np.ndarray], bool]) -> np.ndarray:
    """Whether each volume is at most at `highest_b`, or in one of the next shells that a model cannot do without."""
    is_chosen = bvals <= highest_b * JITTER
    for shell in shells_of(bvals):
        if is_chosen[shell].all():
            continue
        if is_chosen.any() and suffices(is_chosen):
            break
        is_chosen[shell] = True
    return is_chosen


def as_setting(shells: Numbers) -> str:
    """A choice of shells as text that is the same however it was written."""
    if isinstance(shells, str) and (word := shells.strip().lower()) in ("auto", "all"):
        return word
    ranges = sorted(_ranges(shells, "shells", "b-values"))
    return ",".join(f"{low:g}" if low == high else f"{low:g}-{high:g}" for low, high in ranges)


def _ranges(given: Any, option: str, wanted: str) -> list[tuple[float, float]]:
    if given is None:
        return []
    if isinstance(given, str):
        parts: list[Any] = re.sub(r"\s*-\s*", "-", given).replace(",", " ").split()
    else:
        parts = list(given) if isinstance(given, Iterable) else [given]
    ranges = []
    for part in parts:
        is_number = isinstance(part, Real) and not isinstance(part, bool)
        found = _NUMBER_OR_RANGE.fullmatch(f"{part:f}" if is_number else str(part))
        if found is None or float(found[2] or found[1]) < float(found[1]):
            raise MedGPUError(f"{option} holds {part!r}. Give {wanted}.")
        ranges.append((float(found[1]), float(found[2] or found[1])))
    return ranges
