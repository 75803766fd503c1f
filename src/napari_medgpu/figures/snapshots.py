"""Small PNG pictures by which a report's reader checks a scan, a mask or a registration."""

from napari_medgpu.core.volume import Volume
from napari_medgpu.figures.content import content_of
from napari_medgpu.figures.layers import Edges, Layer, Outline, Scale, Values, window_of
from napari_medgpu.figures.layouts import Layout, rows_of
from napari_medgpu.figures.picture import Picture
from napari_medgpu.figures.planes import single_frame
from napari_medgpu.figures.sheets import sheet

_OUTLINE_BESIDE_EDGES = (0.2, 0.8, 1.0)


def snapshot(
    scan: Volume,
    *,
    outline: Volume | None = None,
    edges: Volume | None = None,
    layout: Layout | None = None,
    pixels: int = 1000,
) -> bytes:
    """A PNG of a scan's first frame, `pixels` wide, under a mask's `outline` and another scan's `edges`.

    They may lie on any grids in one space. The slices are spread over the mask, or else over the other scan.
    """
    scan = single_frame(scan)
    layers: list[Layer] = [Values(scan, (Scale("gray", window_of(scan)),), smooth=True)]
    guide = scan if edges is None else single_frame(edges)
    if edges is not None:
        layers.append(Edges.of(guide))
    if outline is None:
        interest = guide.map_of(content_of(guide), "interest")
    else:
        mask = single_frame(outline)
        layers.append(Outline(mask) if edges is None else Outline(mask, _OUTLINE_BESIDE_EDGES))
        interest = mask.map_of(mask.data > 0, "interest")
    picture = Picture(tuple(layers), interest, beneath=None if outline is None else scan)
    dpi = 140
    return sheet(rows_of([picture], layout or Layout()), width=25.4 * pixels / dpi + 1e-6, dpi=dpi).to_bytes()
