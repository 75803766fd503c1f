"""`mg.figure`."""

import os
from collections.abc import Sequence
from dataclasses import replace
from numbers import Integral
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, TypeVar

import numpy as np

from napari_medgpu.anatomy.templates import is_template_name, template
from napari_medgpu.core.result import Result
from napari_medgpu.core.streamlines import Streamlines
from napari_medgpu.core.types import Image
from napari_medgpu.core.volume import Volume
from napari_medgpu.errors import MedGPUError, check_amount, check_choice, check_count
from napari_medgpu.figures import tract_charts, volume_curves
from napari_medgpu.figures.charts import Chart, chart_sheet, charts_of, charts_of_measures, read_measures
from napari_medgpu.figures.content import Choices, pictures_of
from napari_medgpu.figures.layouts import LAYOUTS, Layout, rows_of
from napari_medgpu.figures.planes import AXES
from napari_medgpu.figures.sheets import Row, sheet
from napari_medgpu.io import as_volume
from napari_medgpu.io.atomic import check_writable, writing
from napari_medgpu.io.files import checked_path
from napari_medgpu.io.results.folder import is_result, read_result
from napari_medgpu.io.streamlines.files import is_streamlines, read_streamlines
from napari_medgpu.stats.group.region_sources import table_file
from napari_medgpu.stats.reporting.inferences import KINDS

if TYPE_CHECKING:
    from matplotlib.figure import Figure

FORMATS = ("png", "pdf", "svg")

Titled = TypeVar("Titled", Row, Chart)

_MOST_SLICES = 200


def figure(
    result: Result | Image | Streamlines,
    path: str | os.PathLike[str] | None = None,
    *,
    layout: Literal["planes", "row", "mosaic", "glass"] | None = None,
    at: Sequence[float] | None = None,
    axis: Literal["axial", "coronal", "sagittal"] | None = None,
    slices: int | Sequence[float] | None = None,
    maps: str | Sequence[str] | None = None,
    contrast: str | None = None,
    inference: Literal["voxel", "extent", "mass", "tfce"] | None = None,
    alpha: float | None = None,
    threshold: float | None = None,
    limits: Sequence[float] | None = None,
    underlay: Image | None = None,
    frame: int | None = None,
    radiological: bool = False,
    title: str | None = None,
    width: float | None = None,
    height: float | None = None,
    dpi: float = 300,
) -> "Figure":
    """Draw a result or a map as a figure for a paper, and return it as a matplotlib `Figure`. No display is needed.

    Parameters
    ----------
    result : Result, image, Streamlines or path
        A result, its folder, or any one map or scan. A table of regions is drawn as a chart. Streamlines are drawn
        whole on three planes, and cut to each slice of a row or a mosaic.
    path : str or path, optional
        A .png, .pdf or .svg file to write.
    layout : {"planes", "row", "mosaic", "glass"}, optional
        By default three planes through the peak, or a row of slices for a scan that has only a few.
    at : (x, y, z), optional
        The point in RAS mm where three planes meet.
    axis : {"axial", "coronal", "sagittal"}, optional
        Of a row or a mosaic.
    slices : int or sequence of float, optional
        How many slices a row or a mosaic has, or a list of their positions in mm.
    maps : str or sequence of str, optional
        The maps to draw, a row each. By default a test's contrasts, or a result's main maps.
    contrast : str, optional
        Draw only this contrast of a test.
    inference : {"voxel", "extent", "mass", "tfce"}, optional
        Which correction decides what is significant. By default the one that the test was asked for.
    alpha : float, optional
        The level of the corrected p. By default 0.05.
    threshold : float, optional
        Show values from this size, in place of any corrected inference.
    limits : (low, high), optional
        The values at the ends of the colour map. For a thresholded map they are sizes, and hold for both signs.
    underlay : image, "mni" or "none", optional
        The anatomy to draw on. For a registration, the image whose edges are drawn; for another scan, the one to
        compare it with.
    frame : int, optional
        Of a 4D image, from 0.
    radiological : bool
        Put the patient's right on the left.
    title : str, optional
        In place of a single row's title, or above several rows. With "" there are no titles.
    width, height : float, optional
        In mm. By default it is 180 wide, or less where it would be taller than a page, and as high as it needs.
    dpi : float
        Pixels an inch: of the whole of a PNG, and of the slices in a PDF or SVG.
    """
    target = None if path is None else _checked_target(path)
    check_choice("layout", layout, (None, *LAYOUTS))
    check_choice("axis", axis, (None, *AXES))
    check_choice("inference", inference, (None, *KINDS))
    dpi = _checked_dpi(dpi)
    width = None if width is None else check_amount("width", width, zero=False)
    height = None if height is None else check_amount("height", height, zero=False)
    if threshold is not None and (alpha is not None or inference is not None):
        raise MedGPUError("threshold takes the place of the corrected inference. Leave it out, or alpha and inference.")
    is_bare = isinstance(underlay, str) and underlay.casefold() == "none"
    choices = Choices(
        maps=[maps] if isinstance(maps, str) else list(maps or ()),
        contrast=contrast,
        inference=inference,
        alpha=_checked_alpha(alpha),
        threshold=None if threshold is None else check_amount("threshold", threshold),
        limits=_checked_limits(limits),
        underlay=None if underlay is None or is_bare else _read_underlay(underlay),
        is_bare=is_bare,
        frame=frame,
        is_sliced=layout in ("row", "mosaic") or axis is not None or slices is not None,
    )
    point = None if at is None else _numbers("at", at, 3, "x, y and z in mm")
    cutting = Layout(layout, point, axis, _checked_slices(slices), bool(radiological))

    source = _read(result)
    of_images: dict[str, Any] = {"layout": layout, "at": at, "axis": axis, "slices": slices, "maps": maps}
    of_images |= {"frame": frame, "inference": inference, "threshold": threshold, "limits": limits}
    given = [name for name, value in (of_images | {"underlay": underlay}).items() if value is not None]
    if isinstance(source, Result) and source.operator == volume_curves.OPERATOR and not given:
        page = volume_curves.volume_sheet(source, width=width, height=height, dpi=dpi, title=title)
    elif isinstance(source, Path):
        if given:
            raise MedGPUError(f"{source.name} is a table, so {given[0]} does not apply to it.")
        charts = _titled(charts_of_measures(read_measures(source), source.stem), title)
        page = chart_sheet(charts, width=width, height=height, dpi=dpi, title=str(title or ""))
    elif isinstance(source, Result) and not source.maps:
        if given:
            raise MedGPUError(f"This result of {source.operator} has no maps, so {given[0]} does not apply to it.")
        if source.operator in tract_charts.OPERATORS:
            page = tract_charts.tract_sheet(source, width=width, height=height, dpi=dpi, title=title)
        else:
            charts = _titled(charts_of(source, choices), title)
            page = chart_sheet(charts, width=width, height=height, dpi=dpi, title=str(title or ""))
    else:
        rows = _titled(rows_of(pictures_of(source, choices), cutting), title)
        page = sheet(rows, width=width, height=height, dpi=dpi, title=str(title or ""))
    if target is not None:
        content = page.to_bytes(target.suffix[1:].lower())
        with writing(target) as stage:
            stage(target).write_bytes(content)
    return page


def _titled(rows: list[Titled], title: str | None) -> list[Titled]:
    """The user's title stands in for a single row's own, and an empty one for all."""
    if title is not None and (len(rows) == 1 or not title):
        return [replace(row, title="") for row in rows]
    return rows


def _read(source: Any) -> Result | Volume | Streamlines | Path:
    """What is to be drawn, or the file of a table of regions."""
    if isinstance(source, Result | Streamlines):
        return source
    if isinstance(source, str | os.PathLike) and is_streamlines(file := checked_path(source)):
        return read_streamlines(file)
    if isinstance(source, str | os.PathLike) and is_result(folder := checked_path(source)):
        return read_result(folder)
    if isinstance(source, str | os.PathLike) and (table := table_file(checked_path(source))) and table.is_file():
        return table
    return as_volume(source)


def _read_underlay(underlay: Any) -> Volume:
    return template(underlay) if is_template_name(underlay) else as_volume(underlay, "the underlay")


def _checked_target(path: str | os.PathLike[str]) -> Path:
    target = checked_path(path)
    if target.suffix[1:].lower() not in FORMATS:
        raise MedGPUError(f"A figure cannot be written as {target.name}. End its name with .png, .pdf or .svg.")
    check_writable(target, is_folder=False)
    return target


def _checked_dpi(dpi: float) -> float:
    if check_amount("dpi", dpi, zero=False) < 30:
        raise MedGPUError(f"At {dpi:g} dpi no text can be drawn. Give 30 or more; journals ask for 300.")
    return float(dpi)


def _checked_alpha(alpha: float | None) -> float | None:
    if alpha is not None and check_amount("alpha", alpha, zero=False) >= 1:
        raise MedGPUError(f"alpha must be a p value below 1, such as 0.05, not {alpha!r}.")
    return alpha


def _checked_limits(limits: Sequence[float] | None) -> tuple[float, float] | None:
    if limits is None:
        return None
    low, high = _numbers("limits", limits, 2, "a low and a high value").tolist()
    if low >= high:
        raise MedGPUError(f"limits must rise, but {low:g} is not below {high:g}.")
    return low, high


def _checked_slices(slices: int | Sequence[float] | None) -> int | list[float] | None:
    if slices is None:
        return None
    if isinstance(slices, Integral):
        return check_count("slices", slices, 1, _MOST_SLICES)
    positions: list[float] = _numbers("slices", slices, None, "a count, or a list of positions in mm").tolist()
    check_count("The number of slices", len(positions), 1, _MOST_SLICES)
    return positions


def _numbers(name: str, given: Any, count: int | None, meaning: str) -> np.ndarray:
    try:
        numbers = np.array(given, np.float64)
    except (TypeError, ValueError):
        numbers = np.array(np.nan)
    if numbers.ndim != 1 or count not in (None, len(numbers)) or not np.isfinite(numbers).all():
        raise MedGPUError(f"{name} must be {meaning}, not {given!r}.")
    return numbers
