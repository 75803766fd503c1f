"""Runs with prospective motion correction, whose slices follow the head from volume to volume."""

from dataclasses import replace

import numpy as np

from napari_medgpu.io.dicom.images import Image

_ROUNDING_MM = 0.01
_FARTHEST_MM = 25.0


def held_still(images: list[Image]) -> tuple[list[Image], float]:
    """The files of such a run with the first one's positions, and how many mm they moved. Other series stay, with 0."""
    first = images[0]
    layouts = {(image.shape, len(image.planes), bool(image.tiles_across)) for image in images}
    moments = {(image.planes[0].time_index, image.acquisition) for image in images if image.planes}
    is_run = len(layouts) == 1 and len(first.planes) > 1 and len(moments) > 1
    if not is_run or not (first.tiles_across or first.planes[0].time_index):
        return images, 0
    if any(plane.corner is None for image in images for plane in image.planes):
        return images, 0
    outlines = np.array([_outline(image) for image in images])
    moved = float(np.linalg.norm(outlines - outlines[0], axis=-1).max())
    depth = np.linalg.norm(outlines[0, -1, 0] - outlines[0, 0, 0])
    if not _ROUNDING_MM < moved < min(_FARTHEST_MM, depth / 2):
        return images, 0

    def held(image: Image) -> Image:
        pairs = zip(image.planes, first.planes, strict=True)
        return replace(image, planes=[replace(own, corner=fixed.corner, steps=fixed.steps) for own, fixed in pairs])

    return list(map(held, images)), moved


def _outline(image: Image) -> np.ndarray:
    """Three corners of each plane."""
    ends = np.array([(0, 0), (image.shape[1], 0), (0, image.shape[0])])
    return np.array([ends @ plane.steps + np.asarray(plane.corner) for plane in image.planes])
