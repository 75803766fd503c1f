"""Brings a subject's runs to one gain, and tells whether their effects can be given in percent."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

_LEAST_LEVEL = 0.25  # of the range over time, which is about one SD; even air in a magnitude image lies above it
_FLAT = 0.01  # of the spread that noise alone would give the voxels' means
_FEWEST_VOXELS = 20


@dataclass(frozen=True)
class Scaling:
    factors: tuple[float, ...]
    """What each run is multiplied by. That of the first is 1."""
    in_percent: bool


def has_baseline(means: np.ndarray, ranges: np.ndarray) -> bool:
    """Whether voxels with these means and ranges over time still have the scanner's signal level."""
    return bool(means.sum(dtype=np.float64) > _LEAST_LEVEL * ranges.sum(dtype=np.float64))


def scaling_of(samples: Sequence[np.ndarray], names: Sequence[str], wanted: str, warnings: list[str]) -> Scaling:
    """From the same voxels' time series in each run. Runs without a baseline are brought to one level of noise."""
    if wanted == "none":
        return Scaling((1.0,) * len(samples), False)
    without = [name for name, sample in zip(names, samples, strict=True) if not _has_own_baseline(sample)]
    if without:
        levels = [np.diff(sample, axis=0).std(axis=0).mean() for sample in samples]
        others = " The other runs were scaled to its level of noise." if len(samples) > 1 else ""
        warnings.append(
            f"{without[0]} has lost its baseline, as after demeaning or z-scoring, so the effect is not in percent "
            f"but in the units of {names[0]}.{others}"
        )
    else:
        levels = [sample.mean() for sample in samples]
    return Scaling(tuple(float(levels[0] / level) if level else 1.0 for level in levels), not without)


def _has_own_baseline(sample: np.ndarray) -> bool:
    """One mean in all voxels was added afterwards, unless it is 100, which stands for percent."""
    means = sample.mean(axis=0)
    by_noise = np.median(sample.std(axis=0)) / np.sqrt(len(sample))
    if len(means) >= _FEWEST_VOXELS and means.std() < _FLAT * by_noise and not np.allclose(means, 100, rtol=1e-3):
        return False
    return has_baseline(means, np.ptp(sample, axis=0))
