"""`medgpu figure`."""

import warnings
from pathlib import Path
from typing import Annotated, Any

import typer

from napari_medgpu.cli.running import options_under, warn
from napari_medgpu.errors import MedGPUError, MedGPUWarning

_where = options_under("Slices")
_what = options_under("What is shown")
_page = options_under("Page")


def figure(
    result: Annotated[Path, typer.Argument(metavar="RESULT", help="A result's folder, or any one map or scan.")],
    destination: Annotated[Path, typer.Argument(metavar="OUT", help="A .png, .pdf or .svg file.")],
    layout: Annotated[
        str | None, _where("By default planes through the peak, or a row for a thin slab.", "planes|row|mosaic|glass")
    ] = None,
    at: Annotated[str | None, _where("The point in RAS mm where three planes meet.", "X,Y,Z")] = None,
    axis: Annotated[str | None, _where("Of a row or a mosaic.", "axial|coronal|sagittal")] = None,
    slices: Annotated[int | None, _where("How many slices a row or a mosaic has.", "N")] = None,
    positions: Annotated[str | None, _where("The slices' positions in mm, in place of --slices.", "MM,MM,...")] = None,
    radiological: Annotated[bool, _where("Put the patient's right on the left.", None, "--radiological")] = False,
    maps: Annotated[list[str] | None, _what("A map to draw. Repeat it for more rows.", "NAME", "--map")] = None,
    contrast: Annotated[str | None, _what("Draw only this contrast of a test.", "NAME")] = None,
    inference: Annotated[
        str | None, _what("The correction to show. By default the one that was asked for.", "voxel|extent|mass|tfce")
    ] = None,
    alpha: Annotated[float | None, _what("The level of the corrected p. By default 0.05.", "P")] = None,
    threshold: Annotated[float | None, _what("Show values from this size, with no correction.", "VALUE")] = None,
    limits: Annotated[str | None, _what("The values at the ends of the colour map.", "LOW,HIGH")] = None,
    underlay: Annotated[
        str | None, _what("The anatomy to draw on, or the scan to compare with.", "FILE|mni|none")
    ] = None,
    frame: Annotated[int | None, _what("Of a 4D image, from 0.", "N")] = None,
    title: Annotated[str | None, _page('The title, or "" for none.', "TEXT")] = None,
    width: Annotated[float | None, _page("In mm. By default 180, or less for a tall figure.", "MM")] = None,
    height: Annotated[float | None, _page("In mm. By default it follows from the slices.", "MM")] = None,
    dpi: Annotated[float, _page("Pixels an inch.", "N")] = 300,
) -> None:
    """Draw a result or a map as a PNG, PDF or SVG figure.

    A test is shown where its corrected p is significant, on the template if it is in MNI space. No display is needed.
    """
    from napari_medgpu.figures import drawing

    if slices is not None and positions is not None:
        raise MedGPUError("--slices and --positions both choose the slices. Give one of them.")
    choices: dict[str, Any] = {"layout": layout, "axis": axis, "inference": inference}
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", MedGPUWarning)
        page = drawing.figure(
            result,
            destination,
            **choices,
            at=_numbers("--at", at),
            slices=slices if positions is None else _numbers("--positions", positions),
            maps=maps,
            contrast=contrast,
            alpha=alpha,
            threshold=threshold,
            limits=_numbers("--limits", limits),
            underlay=underlay,
            frame=frame,
            radiological=radiological,
            title=title,
            width=width,
            height=height,
            dpi=dpi,
        )
    warn(str(warning.message) for warning in caught)
    page_width, page_height = 25.4 * page.get_size_inches()
    print(f"wrote {destination}: {page_width:.0f} x {page_height:.0f} mm at {dpi:g} dpi")


def _numbers(flag: str, text: str | None) -> list[float] | None:
    if text is None:
        return None
    try:
        return [float(word) for word in text.replace("\N{MINUS SIGN}", "-").replace(",", " ").split()]
    except ValueError:
        raise MedGPUError(f"{flag} takes numbers with commas between them, not {text!r}.") from None
