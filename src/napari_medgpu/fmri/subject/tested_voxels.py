"""Which voxels of a subject's runs are tested."""

import math
from collections.abc import Sequence
from functools import reduce

import numpy as np

from napari_medgpu.compute import in_threads, is_cupy, spans, to_host
from napari_medgpu.core.types import Image
from napari_medgpu.core.volume import Volume
from napari_medgpu.errors import MedGPUError
from napari_medgpu.filters.brain_mask import brain_in
from napari_medgpu.fmri.subject.scaling import has_baseline
from napari_medgpu.io import as_mask

BRAIN = "auto"
EVERY_VOXEL = "all"
_SAMPLED_FRAMES = 32
_VALUES_PER_TASK = 1 << 21
# A run whose skull was stripped keeps the dim parts of its brain, such as those near the sinuses.
_MOST_IF_STRIPPED = 0.8  # the share of the image that varies
_BRAIN_IF_STRIPPED = 2 / 3  # the share of those voxels that is bright brain
_DIMMEST = 0.1  # of the brain's median


def voxels_to_test(runs: Sequence[Volume], mask: Image | None, warnings: list[str]) -> tuple[np.ndarray, float]:
    """The chosen voxels that are covered, finite and varying in every run, and a power of two near their range."""
    is_given = not (mask is None or (isinstance(mask, str) and mask in (BRAIN, EVERY_VOXEL)))
    chosen = None
    if is_given:
        chosen = as_mask(mask, runs[0])
    elif mask != EVERY_VOXEL:
        chosen = _brain(runs[0], warnings)
    finite = varying = np.ones(math.prod(runs[0].grid_shape) if chosen is None else int(chosen.sum()), bool)
    for run in runs:
        least, most = _extremes(run, chosen)
        finite = finite & np.isfinite(least) & np.isfinite(most)
        varying = varying & (least < most)
        if run.covered is not None:
            varying &= run.covered.ravel() if chosen is None else run.covered[chosen]
    usable = finite & varying
    if not usable.any():
        raise MedGPUError(
            f"No voxel of {runs[0].name} can be tested: each is NaN or constant. Check the scan and mask."
        )
    if is_given and not usable.all():
        warnings.append(
            f"{(~usable).sum():,} masked voxels were left out: NaN at some time, or constant or without data in a run."
        )
    elif not finite.all():
        warnings.append(f"{(~finite).sum():,} voxels were left out, since they are NaN at some time.")
    typical = np.log2(most[usable].astype(np.float64) - least[usable]).mean()
    return runs[0].scatter(usable, chosen, "tested").data, 2.0 ** np.clip(round(typical), -120, 120)


def _brain(run: Volume, warnings: list[str]) -> np.ndarray | None:
    """None if the run's mean does not show it."""
    if (remembered := run.remembered_mask) is not None:
        return np.array(remembered)
    frames = to_host(run.data[:: max(1, run.n_frames // _SAMPLED_FRAMES)])
    with np.errstate(invalid="ignore", over="ignore"):
        mean = frames.mean(axis=0, dtype=np.float32)
        spread = frames.max(axis=0).astype(np.float32) - frames.min(axis=0)
    varying = np.isfinite(spread) & (spread > 0)
    if not varying.any():
        return None
    if has_baseline(mean[varying], spread[varying]):
        brain = brain_in(mean, run)
        found = np.count_nonzero(brain & varying)
        if varying.mean() < _MOST_IF_STRIPPED and found > _BRAIN_IF_STRIPPED * np.count_nonzero(varying):
            return np.asarray(brain | (varying & (mean > _DIMMEST * np.median(mean[brain]))))
        if found:
            return brain
    if varying.mean() >= _MOST_IF_STRIPPED:
        warnings.append(
            f"The mean of {run.name} shows no brain, as after demeaning, so every voxel was tested. "
            "The test is valid, but finds more with a mask."
        )
    return None


def _extremes(run: Volume, mask: np.ndarray | None) -> tuple[np.ndarray, np.ndarray]:
    def of(part: slice) -> tuple[np.ndarray, np.ndarray]:
        frames = run.data[part] if is_cupy(run.data) else np.asarray(run.data[part])
        return to_host(frames.min(axis=0)), to_host(frames.max(axis=0))

    size = max(_VALUES_PER_TASK // math.prod(run.grid_shape), run.n_frames // 32, 1)
    least, most = zip(*in_threads(of, spans(run.n_frames, size)), strict=True)
    extremes = run.with_data(np.array([reduce(np.minimum, least), reduce(np.maximum, most)])).gather(mask)
    return extremes[0], extremes[1]


def sample_of(run: Volume, voxels: np.ndarray, count: int) -> np.ndarray:
    """(frames, at most `count`): the time series of some of these voxels, in the grid's order."""
    places = np.flatnonzero(voxels)
    if len(places) > count:
        places = np.random.default_rng(0).choice(places, count, replace=False, shuffle=False)
    chosen = np.zeros(voxels.shape, bool)
    chosen.flat[places] = True
    return to_host(run.gather(chosen)).astype(np.float64)
