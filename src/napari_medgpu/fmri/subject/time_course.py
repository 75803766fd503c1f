"""One voxel's time course with the model's fit, for a plot."""

from collections.abc import Sequence
from functools import reduce
from typing import TYPE_CHECKING

import numpy as np

from napari_medgpu.compute import to_host
from napari_medgpu.core.result import Result
from napari_medgpu.core.types import Image
from napari_medgpu.errors import MedGPUError
from napari_medgpu.filters.gaussian import FWHM_PER_SIGMA, gaussian_taps
from napari_medgpu.fmri.subject.runs import as_runs

if TYPE_CHECKING:
    from pandas import DataFrame


def time_course(
    bold: Image | Sequence[Image], result: Result, voxel: Sequence[int], prefix: str = ""
) -> "DataFrame | None":
    """A row for each volume at the (k, j, i) index `voxel`, or None if that was not tested.

    `bold` is what `subject_test` was given. The columns are `time` in seconds with the runs end to end, `run` from 1,
    `signal` after Gaussian smoothing and in the first run's units, and its
    ordinary least-squares `fit`. `adjusted` and `adjusted_fit` are those two
    less the fit of the columns that the contrast of `prefix` does not use, such as drift.
    """
    import pandas

    runs = as_runs(bold)
    settings = result.settings
    mask = to_host(result["mask"].data) > 0
    if [run.n_frames for run in runs] != settings["volumes"] or runs[0].grid_shape != mask.shape:
        raise MedGPUError(f"{runs[0].name} is not the scan that was tested. Run the test again.")
    if not all(0 <= index < length for index, length in zip(voxel, mask.shape, strict=True)) or not mask[tuple(voxel)]:
        return None
    fwhm = settings.get("added_fwhm", settings["fwhm"])
    factors = np.repeat(settings.get("run_factors", [1.0] * len(runs)), settings["volumes"])
    near = []
    profiles = []
    for index, length, size in zip(voxel, mask.shape, runs[0].spacing_mm, strict=True):
        taps = gaussian_taps(fwhm / FWHM_PER_SIGMA / size, length)
        near.append(slice(max(0, index - len(taps) + 1), min(length, index + len(taps))))
        profiles.append(taps[np.abs(np.arange(length)[near[-1]] - index)].astype(np.float64))
    inside = mask[tuple(near)]
    weights = reduce(np.multiply.outer, profiles)[inside]
    signal = np.concatenate([to_host(run.data[(slice(None), *near)])[:, inside] @ weights for run in runs])
    signal *= factors / weights.sum()

    design = result.tables["design"].to_numpy(np.float64)
    design = design / np.maximum(np.linalg.norm(design, axis=0), np.finfo(float).tiny)
    coefficients = np.linalg.lstsq(design, signal, rcond=1e-6)[0]
    used = np.any(settings["contrasts"][result.summary[f"{prefix}contrast"]], axis=0)
    others = design[:, ~used] @ coefficients[~used]
    steps = np.repeat(settings["tr"], settings["volumes"])
    return pandas.DataFrame(
        {
            "time": np.cumsum(steps) - steps + np.repeat(settings["start_time"], settings["volumes"]),
            "run": np.repeat(np.arange(len(runs)) + 1, settings["volumes"]),
            "signal": signal,
            "fit": design @ coefficients,
            "adjusted": signal - others,
            "adjusted_fit": design @ coefficients - others,
        }
    )
