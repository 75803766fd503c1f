"""The table of each scan's measures of quality, with its outliers flagged."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

_FEWEST = 5  # scans, to say what is usual
_FAR = 3.5  # robust standard deviations
_NOTABLE = 0.2  # of the median: among scans that are all alike, a small difference is no outlier


@dataclass(frozen=True)
class Measure:
    key: str
    title: str
    pattern: str
    worse: int
    """1 if a high value is bad, -1 if a low one is, and 0 if both are."""
    limit: float | None = None
    """Beyond it a scan is flagged, whatever the others are like."""
    help: str = ""


MEASURES = (
    Measure("mean_framewise_displacement_mm", "Mean FD", "{:.2f}", 1, 0.5, "Framewise displacement, in mm"),
    Measure("largest_framewise_displacement_mm", "Max FD", "{:.2f}", 1, 3.0, "Framewise displacement, in mm"),
    Measure("spikes", "Spikes", "{:.0f}", 1, help="Volumes that were left out of the fit"),
    Measure("outlier_slices_percent", "Lost slices", "{:.1f}%", 1, 5.0, "Those that lost signal, in percent"),
    Measure("dvars_percent", "DVARS", "{:.2f}", 1, help="The median change from volume to volume, in percent"),
    Measure("tsnr", "tSNR", "{:.0f}", -1, 15, "The median temporal signal-to-noise ratio"),
    Measure("brain_covered", "Covered", "{:.0%}", -1, help="The share of the template's brain that has signal"),
    Measure("epi_quality", "EPI match", "{:.2f}", -1, 0.12, "The quality of the registration to the T1, from 0 to 1"),
    Measure("template_correlation", "Template match", "{:.2f}", -1, help="The T1's local correlation with it"),
    Measure("brain_ml", "Brain (ml)", "{:.0f}", 0, help="The volume of the T1's mask"),
)
_LEAST_SPREAD = {
    "spikes": 1.5,
    "outlier_slices_percent": 0.3,
    "mean_framewise_displacement_mm": 0.03,
    "largest_framewise_displacement_mm": 0.25,
}


def for_diffusion(measure: Measure) -> Measure:
    """The limits on motion are those of fMRI. A diffusion scan's is only compared with the other scans'."""
    return replace(measure, limit=None) if "framewise" in measure.key else measure


def flagged(rows: Sequence[Mapping[str, Any]], measure: Measure) -> list[bool]:
    """For each row, whether its value is beyond the limit, or far on the bad side of the others."""
    values = np.array([row.get(measure.key, np.nan) for row in rows], float)
    flags = np.zeros(len(rows), bool)
    if measure.limit is not None:
        flags |= measure.worse * (values - measure.limit) > 0
    if np.isfinite(values).sum() >= _FEWEST:
        usual = np.nanmedian(values)
        spread = max(1.4826 * np.nanmedian(np.abs(values - usual)), _LEAST_SPREAD.get(measure.key, 0))
        excess = measure.worse * (values - usual) if measure.worse else np.abs(values - usual)
        flags |= excess > max(_FAR * spread, _NOTABLE * abs(usual))
    return list(map(bool, flags))
