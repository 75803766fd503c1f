"""The permutation test of one contrast: every kind of inference from one pass over the shuffles."""

import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from napari_medgpu.compute import Array, Backend, Progress, blocks, spans
from napari_medgpu.compute.threads import made_ahead
from napari_medgpu.filters.gaussian import FWHM_PER_SIGMA, MaskedGaussian
from napari_medgpu.stats.analysis import Analysis
from napari_medgpu.stats.permutation.enhancement import Clusters, Enhancer
from napari_medgpu.stats.permutation.loops import loops_for
from napari_medgpu.stats.permutation.residuals import Residuals
from napari_medgpu.stats.permutation.shuffles import Shuffles

# Voxels times shuffles in one batch. On the CPU that takes well under a second. On a GPU it is for each multiprocessor,
# which keeps several maps in flight on each, and a launch short on a small card.
_CPU_BATCH = 1 << 24
_BATCHES_AHEAD = 2  # of the GPU; any more would only delay a cancelling
_GPU_BATCH = {True: 1 << 21, False: 1 << 22}  # by whether clusters are sought
_MOST_IN_CPU_BATCH = 256
_MAPS_DRAWN_AHEAD = 256  # blocks of shuffles times maps
_TIE = 1e-6


@dataclass(frozen=True)
class Outcome:
    """Arrays over the tested voxels or over the shuffles. The keys are the kinds of inference."""

    statistic: np.ndarray
    effect: np.ndarray
    without_residual: int
    scores: dict[str, np.ndarray]
    """What is compared with the maxima."""
    maxima: dict[str, np.ndarray]
    counts: dict[str, np.ndarray]
    """How many shuffles reach each voxel's score in that same voxel."""


def joined(shares: Sequence[Outcome]) -> Outcome:
    """The outcome of all shuffles, from those of consecutive shares of them."""
    first = shares[0]
    maxima = {}
    for kind, score in first.scores.items():
        # What ties with the observed maximum goes on doing so, though unlike devices may round that maximum apart.
        ties = [(share.maxima[kind], share.scores[kind].max()) for share in shares]
        maxima[kind] = np.concatenate([np.where(found == observed, score.max(), found) for found, observed in ties])
    counts = {kind: np.add.reduce([share.counts[kind] for share in shares]) for kind in first.counts}
    return replace(first, maxima=maxima, counts=counts)


def stricter(first: Outcome, second: Outcome) -> Outcome:
    """The outcome whose every p is the larger of the two, from two sets of shuffles of one test."""
    count = max(len(outcome.maxima["voxel"]) for outcome in (first, second))

    def falling(maxima: np.ndarray) -> np.ndarray:
        return np.sort(maxima)[::-1][np.arange(count) * len(maxima) // count]

    def scaled(outcome: Outcome, kind: str) -> np.ndarray:
        return -(-outcome.counts[kind].astype(np.int64) * count // len(outcome.maxima["voxel"]))

    maxima = {}
    for kind, own in first.maxima.items():
        larger = np.maximum(falling(own), falling(second.maxima[kind]))
        maxima[kind] = np.roll(larger, -int(np.abs(larger - own[0]).argmin()))  # the observed one comes first
    counts = {kind: np.maximum(scaled(first, kind), scaled(second, kind)) for kind in first.counts}
    return replace(first, maxima=maxima, counts=counts)


def run_test(
    mask: np.ndarray,
    spacing_mm: np.ndarray,
    analysis: Analysis,
    shuffles: Shuffles,
    share: slice,
    backend: Backend,
    progress: Progress,
    values: Array,
) -> Outcome:
    """Test with a share of the shuffles. `values` are (maps, the voxels of the 3D `mask`), and none is missing."""
    drawn = shuffles.within(share)
    if backend.is_gpu:  # drawing a block takes half as long as testing it
        drawn = made_ahead(drawn, max(1, _MAPS_DRAWN_AHEAD // len(values)))
    loops = loops_for(backend)
    model = shuffles.model
    two_sided = analysis.two_sided
    smooth = clusters = enhancer = None
    if analysis.variance_fwhm and not model.is_f:
        smooth = MaskedGaussian(backend, mask, analysis.variance_fwhm / FWHM_PER_SIGMA / spacing_mm)
    data = Residuals(backend, loops, values, shuffles, two_sided, smooth, progress)
    scores = {"voxel": np.abs(data.observed) if two_sided else data.observed}
    heights = partial(np.clip, data.observed, -model.ceiling, model.ceiling)
    counts = {"voxel": backend.xp.zeros(data.voxels, np.int32)}
    if analysis.extent_threshold is not None or analysis.mass_threshold is not None:
        clusters = Clusters(backend, loops, mask, analysis)
        scores |= clusters.observed(heights())
    if analysis.tfce is not None:
        enhancer = Enhancer(backend, loops, mask, model, two_sided, analysis.tfce)
        scores["tfce"] = enhancer.observed(heights())
        if analysis.tfce.uncorrected:
            counts["tfce"] = backend.xp.zeros(data.voxels, np.int32)
            tfce_bar = backend.upload(scores["tfce"] * (1 - _TIE), np.float32)
    # A shuffle that changes nothing is not computed: it keeps these values, and so ties with the observed ones.
    maxima = {kind: np.full(share.stop - share.start, score.max()) for kind, score in scores.items()}
    is_spatial = bool(clusters or enhancer)
    adding = threading.Lock()
    arriving: dict[str, list[tuple[np.ndarray, Callable[[], np.ndarray]]]] = {"voxel": [], "tfce": []}

    def evaluate(batch: tuple[int, np.ndarray, np.ndarray]) -> None:
        first, order, signs = batch
        rows = shuffles.rows(order, signs)
        new = np.flatnonzero(~shuffles.changes_nothing(rows, up_to_sign=two_sided or model.is_f))
        reached = {kind: backend.xp.full(data.voxels, len(rows) - len(new), np.int32) for kind in counts}
        if len(new):
            weights = shuffles.moved_weights(order)
            if len(new) < len(rows):
                rows = rows[new]
                weights = None if weights is None else weights[new]
            highest, maps = data.shuffled(rows, weights, reached["voxel"], needs_maps=is_spatial)
            arriving["voxel"].append((first + new, highest))
            if len(arriving["voxel"]) > _BATCHES_AHEAD:
                arriving["voxel"][-1 - _BATCHES_AHEAD][1]()
            if is_spatial and (backend.is_gpu or highest().max() > model.ceiling):  # a GPU would stand still to tell
                backend.xp.clip(maps, -model.ceiling, model.ceiling, out=maps)
            if clusters:
                for kind, largest in clusters.maxima(maps).items():
                    maxima[kind][first + new] = largest
            if enhancer:
                enhanced = enhancer.scores(maps, whole="tfce" in counts)
                if "tfce" in counts:
                    reached["tfce"] += (enhanced >= tfce_bar).sum(axis=0, dtype=np.int32)
                    enhanced = enhanced.max(axis=1)
                arriving["tfce"].append((first + new, backend.download_later(enhanced)))
        with adding:
            for kind in counts:
                counts[kind] += reached[kind]

    each = (
        data.bytes_per_map
        + 4 * shuffles.basis.size
        + max(part.bytes_per_map if part else 0 for part in (clusters, enhancer))
    )
    if backend.is_gpu:
        most = max(backend.multiprocessors, _GPU_BATCH[is_spatial] * backend.multiprocessors // data.voxels)
    else:
        most = min(_MOST_IN_CPU_BATCH, _CPU_BATCH // data.voxels // (4 if enhancer else 1))
    most = max(1, min(most, _CPU_BATCH // shuffles.basis.size))  # the bases are shuffled on the host
    size = backend.how_many_fit(1.25 * each * backend.workers, reserved=data.held_bytes, most=most)
    for first, order, signs in drawn:
        even = blocks(len(order), blocks(len(order), size))
        batches = [(first + some.start, order[some], signs[some]) for some in spans(len(order), even)]
        # The very first shuffle is not computed, and the memory of a batch without it would be too small for the next.
        backend.each(evaluate, [*batches[1:], batches[0]], lambda batch: progress.advance(len(batch[1])))
    for kind, own in arriving.items():
        for places, highest in own:
            maxima[kind][places] = highest()
    return Outcome(
        data.observed,
        data.effect,
        data.without_residual,
        scores,
        maxima,
        {k: backend.download(c) for k, c in counts.items()},
    )
