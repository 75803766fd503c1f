"""Thresholded pictures: a permutation test's corrected maps, and statistics or p values on their own."""

from dataclasses import dataclass

import numpy as np

from napari_medgpu.core.result import Map
from napari_medgpu.core.volume import Volume
from napari_medgpu.figures.colours import usual_cut
from napari_medgpu.figures.layers import Scale, Values
from napari_medgpu.figures.picture import peak_of
from napari_medgpu.figures.planes import single_frame
from napari_medgpu.stats.inference import ALPHA
from napari_medgpu.stats.reporting.inferences import KINDS, Inference

_ALREADY_CUT = 0.1  # of its peak: a map with no value between 0 and this has been thresholded


@dataclass(frozen=True, eq=False)
class Thresholded:
    """The part of a map that passes, and the words that say why."""

    layer: Values
    interest: Volume
    peak: np.ndarray
    note: str


def corrected(inference: Inference, alpha: float) -> Thresholded:
    """A contrast's statistic where its family-wise corrected p is at most `alpha`."""
    item = inference.statistic
    volume = single_frame(item.volume)
    letter = inference.figure("statistic")
    label = f"pseudo-{letter}" if item.description.startswith("pseudo-") else letter
    passes = inference.passes(alpha).reshape(volume.shape)
    how = KINDS[inference.kind] if inference.kind == "voxel" else f"by {KINDS[inference.kind]}"
    if (forming := _forming_threshold(inference)) is not None:
        how += f" at {_size_of(label, item.two_sided)} > {forming:.3g}"
    sides = "" if letter != "t" else "two-sided, " if item.two_sided else "one-sided, "
    note = f"p ≤ {alpha:g}, family-wise corrected {how} ({sides}{inference.shuffles})"
    if not passes.any():
        note = f"No voxel is significant at {note}. The least corrected p is {inference.least_p:.2g}"
    return _passing(volume, passes, label, note, two_sided=item.two_sided)


def _forming_threshold(inference: Inference) -> float | None:
    """The summary holds one, which is the extent's where there are both."""
    result = inference.result
    if inference.kind != ("extent" if "extent" in result.tables[f"{inference.prefix}null"] else "mass"):
        return None
    return result.summary.get(f"{inference.prefix}cluster_threshold")


def cut_statistic(item: Map, volume: Volume, label: str, threshold: float | None) -> Thresholded:
    """A statistic from the given threshold, else from its own, else from a usual one. `volume` is its 3D frame."""
    values = volume.data
    sizes = np.abs(values[np.isfinite(values) & (values != 0)])
    two_sided = item.two_sided or (item.threshold is None and bool((values < 0).any()))
    if threshold is not None:
        cut = threshold
        why = "a chosen threshold, with no correction for multiple comparisons"
    elif item.threshold is not None:
        cut = item.threshold
        why = "the map's own threshold of significance"
    elif len(sizes) and sizes.min() > _ALREADY_CUT * sizes.max():
        cut = float(sizes.min())
        why = "as thresholded in the file"
    else:
        cut = usual_cut(float(sizes.max(initial=0)))
        why = "for display only, with no correction for multiple comparisons"
    passes = ((np.abs(values) if two_sided else values) >= np.float32(cut)) & (values != 0)
    note = f"{_size_of(label, two_sided)} ≥ {cut:.3g}: {why}"
    return _passing(volume, passes, label, note if passes.any() else f"No voxel has {note}", two_sided=two_sided)


def cut_p(item: Map, volume: Volume, alpha: float | None) -> Thresholded:
    """The p values up to `alpha`, or the map's own level. A 0 is taken for background."""
    level = alpha or item.threshold or ALPHA
    values = volume.data.astype(np.float32)
    passes = (values <= np.float32(level)) & (values > 0)
    least = float(values[passes].min(initial=level))
    span = (least, float(np.float32(level)))
    layer = Values(volume.map_of(values, "p"), (Scale("hot_r", (0, level), span),) if passes.any() else (), "p")
    interest = volume.map_of(np.where(passes, 1 - values / 2, 0), "interest")
    note = f"p ≤ {level:g}" if passes.any() else f"No voxel has p ≤ {level:g}"
    return Thresholded(layer, interest, peak_of(volume, np.where(values > 0, -values, np.nan)), note)


def _passing(volume: Volume, passes: np.ndarray, label: str, note: str, *, two_sided: bool) -> Thresholded:
    """Both signs share one range of sizes, so that equal sizes are equally bright."""
    values = volume.data.astype(np.float32)
    finite = np.isfinite(values)
    top = np.abs(values[finite]).max(initial=1)
    values = np.clip(values, -top, top)  # an infinite statistic is as strong as any
    shown = values[passes]
    scales = []
    if len(shown):
        least = float(np.abs(shown).min())
        most = float(np.abs(shown).max())
        if len(negative := shown[shown < 0]):
            scales.append(Scale("cold", (-most, -least), (float(negative.min()), float(negative.max()))))
        if len(positive := shown[shown >= 0]):
            scales.append(Scale("hot", (least, most), (float(positive.min()), float(positive.max()))))
    interest = np.where(passes, np.abs(values), 0)
    score = interest if len(shown) else np.abs(values) if two_sided else np.where(values != 0, values, np.nan)
    layer = Values(volume.map_of(np.where(passes, values, np.nan), volume.name), tuple(scales), label)
    return Thresholded(layer, volume.map_of(interest, "interest"), peak_of(volume, score), note)


def _size_of(label: str, two_sided: bool) -> str:
    return f"|{label}|" if two_sided else label
