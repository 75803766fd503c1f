"""The pictures that the stages draw for the report. Each is a JPEG file's bytes."""

import io
import itertools
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from scipy import ndimage

from napari_medgpu.core.volume import Volume
from napari_medgpu.figures.drawing import figure
from napari_medgpu.figures.layouts import Layout
from napari_medgpu.figures.snapshots import snapshot
from napari_medgpu.filters.gaussian import bounding_box
from napari_medgpu.io.tables.confounds import MOTION

if TYPE_CHECKING:
    from matplotlib.figure import Figure
    from pandas import DataFrame

_PIXELS = 900
_DPI = 110
_WIDTH_MM = 25.4 * _PIXELS / _DPI
_NEAR_BRAIN_MM = 7.0  # which shows what a mask has missed, and ends within the skull
_COARSE_MM = 3.0
_ROW = Layout("row", slices=6)
_COLOURS = ("#0072b2", "#e69f00", "#009e73")
_Z_SHOWN = 3.1
_MOST_NAMES = 48
_LONGEST_NAME = 26


def named(word: str) -> str:
    """How the name of a picture's file ends."""
    return f"desc-{word}_figure.jpg"


def without_face(scan: Volume, brain: Volume) -> Volume:
    """The scan, cleared but for a few mm around the voxels of `brain` that are not 0. It may be on another grid."""
    steps = np.maximum(np.rint(_COARSE_MM / brain.spacing_mm), 1).astype(int)
    coarse = np.pad(np.asarray(brain)[:: steps[0], :: steps[1], :: steps[2]] > 0, 4)
    distance = ndimage.distance_transform_edt(~coarse, brain.spacing_mm * steps).astype(np.float32)
    to_coarse = np.linalg.solve(brain.affine, scan.affine)[2::-1][:, [2, 1, 0, 3]] / steps[:, None]
    linear = to_coarse[:, :3]
    offset = to_coarse[:, 3] + 4
    kept = np.zeros(scan.grid_shape, np.float32)
    if coarse.any():
        corners = itertools.product(*((part.start - 1, part.stop) for part in bounding_box(distance <= _NEAR_BRAIN_MM)))
        reached = np.linalg.solve(linear, (np.array(list(corners)) - offset).T)
        first, last = np.clip([reached.min(axis=1), reached.max(axis=1) + 1], 0, scan.grid_shape).astype(int)
        box = tuple(map(slice, first, last))
        near = ndimage.affine_transform(
            distance, linear, offset + linear @ first, tuple(last - first), order=1, cval=2 * _NEAR_BRAIN_MM
        )
        np.copyto(kept[box], np.asarray(scan)[box], casting="unsafe", where=near <= _NEAR_BRAIN_MM)
    return scan.map_of(kept, scan.name)


def outlined(scan: Volume, mask: Volume, *, in_row: bool = False) -> bytes:
    return _from_png(snapshot(scan, outline=mask, layout=_ROW if in_row else None, pixels=_PIXELS))


def with_edges(scan: Volume, other: Volume) -> bytes:
    return _from_png(snapshot(scan, edges=other, pixels=_PIXELS))


def in_colour(image: Volume) -> bytes:
    return as_jpeg(figure(image, layout="row", slices=6, underlay="none", title="", width=_WIDTH_MM, dpi=_DPI))


def activity(z: Volume, underlay: Volume, title: str) -> bytes:
    options: dict[str, Any] = {"underlay": underlay, "title": title, "width": _WIDTH_MM, "dpi": _DPI}
    return as_jpeg(figure(z, layout="row", slices=6, threshold=_Z_SHOWN, **options))


def time_courses(
    columns: Mapping[str, np.ndarray], carpet: Mapping[str, np.ndarray], dummies: int, spikes: Sequence[int]
) -> bytes:
    """The head's motion, framewise displacement and DVARS, over a carpet plot if there is one."""
    curves = {
        "Shift (mm)": {name[-1]: columns[name] for name in MOTION[:3]},
        "Turn (°)": {name[-1]: np.degrees(columns[name]) for name in MOTION[3:]},
        "FD (mm)": {"": columns.get("framewise_displacement")},
        "DVARS (%)": {"": columns.get("dvars")},
    }
    curves = {title: own for title, own in curves.items() if all(values is not None for values in own.values())}
    heights = [1] * len(curves) + [3] * bool(carpet)
    page = _page(0.6 + 0.68 * sum(heights))
    margins = {"left": 0.085, "right": 0.94, "top": 0.98, "bottom": 0.45 / page.get_figheight(), "hspace": 0.15}
    rows = page.subplots(len(heights), sharex=True, height_ratios=heights, gridspec_kw=margins)
    frames = len(columns[MOTION[0]])
    for axes, (title, own) in zip(rows, curves.items(), strict=False):
        for colour, (name, values) in zip(_COLOURS, own.items(), strict=False):
            axes.plot(values, color=colour if name else "#333333", linewidth=1, label=name)
        if dummies:
            axes.axvspan(-0.5, dummies - 0.5, color="#bbbbbb", linewidth=0)
        if len(own) > 1:
            axes.legend(loc="center left", bbox_to_anchor=(1, 0.5), frameon=False, fontsize=7, handlelength=1)
        else:
            axes.set_ylim(0, None)
            axes.vlines(spikes, 0, 1, transform=axes.get_xaxis_transform(), color="#d55e00", alpha=0.4)
        axes.set_ylabel(title, fontsize=8)
    if carpet:
        _draw_carpet(rows[-1], carpet, dummies)
    for axes in rows:
        axes.tick_params(labelsize=7)
        axes.spines[["top", "right"]].set_visible(False)
    rows[-1].set_xlim(-0.5, frames - 0.5)
    rows[-1].locator_params(axis="x", integer=True)
    rows[-1].set_xlabel("Volume", fontsize=8)
    return as_jpeg(page)


def _draw_carpet(axes: Any, carpet: Mapping[str, np.ndarray], dummies: int) -> None:
    series = np.hstack(list(carpet.values())).astype(np.float64)
    drift = np.vander(np.linspace(-1, 1, len(series)), 2)
    series -= drift @ np.linalg.lstsq(drift[dummies:], series[dummies:])[0]
    series /= np.maximum(series[dummies:].std(axis=0), 1e-12)
    axes.imshow(series.T, cmap="gray", vmin=-2, vmax=2, aspect="auto", interpolation="nearest")
    counts = np.array([own.shape[1] for own in carpet.values()])
    axes.set_yticks(np.cumsum(counts) - counts / 2, list(carpet))
    for border in np.cumsum(counts)[:-1]:
        axes.axhline(border - 0.5, color=_COLOURS[1], linewidth=1)


def design_matrix(design: "DataFrame") -> bytes:
    page = _page(4.0)
    axes = page.add_axes((0.085, 0.03, 0.855, 0.55))
    axes.imshow(_shades(design.to_numpy(float)), cmap="gray", vmin=0, vmax=1, aspect="auto", interpolation="nearest")
    names = [name if len(name) <= _LONGEST_NAME else f"{name[: _LONGEST_NAME - 1]}…" for name in design.columns]
    names = names[:_MOST_NAMES] if len(names) <= 1.5 * _MOST_NAMES else names[:1]
    axes.xaxis.tick_top()
    axes.set_xticks(range(len(names)), names, rotation=90, parse_math=False)
    axes.tick_params(labelsize=7)
    axes.set_ylabel("Volume", fontsize=8)
    return as_jpeg(page)


def _shades(design: np.ndarray) -> np.ndarray:
    """Scale each column from 0 to 1, ignoring the volumes that have a regressor of their own.

    A dummy volume is so bright that it would flatten the tissues' signals.
    """
    is_unusual = design != np.median(design, axis=0)
    is_mark = is_unusual.sum(axis=0) == 1
    is_censored = is_unusual[:, is_mark].any(axis=1)
    kept = design if is_censored.all() else design[~is_censored]
    spans = np.ptp(kept, axis=0)
    scaled = (design - kept.min(axis=0)) / np.where(spans > 0, spans, 1)
    return np.asarray(np.where(spans > 0, scaled.clip(0, 1), is_unusual | ~is_mark))


def as_jpeg(page: "Figure") -> bytes:
    content = io.BytesIO()
    page.savefig(content, format="jpg", pil_kwargs={"quality": 85})
    return content.getvalue()


def _page(height_inches: float) -> "Figure":
    from matplotlib.figure import Figure

    return Figure((_PIXELS / _DPI, height_inches), dpi=_DPI, facecolor="white")


def _from_png(png: bytes) -> bytes:
    """A JPEG is a quarter of the size, which counts in a report of many subjects."""
    from matplotlib import image

    content = io.BytesIO()
    image.imsave(content, image.imread(io.BytesIO(png)), format="jpg", pil_kwargs={"quality": 85})
    return content.getvalue()
