"""Figures of streamlines, read back from their pixels."""

import numpy as np
import pytest

import napari_medgpu as mg

GRID = mg.Volume(np.zeros((41, 41, 41), np.float32), np.diag([2.0, 2, 2, 1]))
# A red line high up at the front, and a green one beneath it on the right.
LINES = mg.Streamlines([[(10, 60, 60), (70, 60, 60)], [(60, 10, 20), (60, 70, 20)]], grid=GRID)


def places_of(channel, axes):
    """The horizontal and the vertical mm of the pixels that are of one pure colour."""
    image = axes.images[0]
    pixels = np.asarray(image.get_array())
    rows, columns = np.nonzero((pixels[..., channel] > 0) & (pixels.sum(axis=-1) == pixels[..., channel]))
    left, right, bottom, top = image.get_extent()
    across = left + (columns + 0.5) * (right - left) / pixels.shape[1]
    return across, top + (rows + 0.5) * (bottom - top) / pixels.shape[0]


def slices_of(page):
    return [axes for axes in page.axes if axes.images]


@pytest.mark.parametrize("radiological", [False, True])
def test_three_planes_show_whole_lines_in_their_places_with_the_nearer_on_top(radiological):
    _, coronal, axial = slices_of(mg.figure(LINES, radiological=radiological))
    x, y = places_of(0, axial)
    np.testing.assert_allclose([x.min(), x.max(), y.min(), y.max()], [10, 70, 60, 60], atol=0.3)
    np.testing.assert_allclose(np.mean(places_of(1, coronal), axis=1), (60, 20), atol=0.3)
    is_red_whole = np.diff(np.sort(x)).max() < 1.5 * np.diff(np.sort(x)).min()
    assert is_red_whole != radiological  # which looks from below


def test_a_row_cuts_the_lines_to_its_slices():
    low, high = slices_of(mg.figure(LINES, slices=[20, 60]))
    assert [len(places_of(channel, axes)[0]) > 0 for axes in (low, high) for channel in (0, 1)] == [0, 1, 1, 0]
    (across,) = slices_of(mg.figure(LINES, axis="coronal", slices=[30]))
    assert not len(places_of(0, across)[0]) and len(places_of(1, across)[0])


def test_no_streamlines_and_options_of_maps_are_refused():
    with pytest.raises(mg.MedGPUError, match="no streamlines to draw"):
        mg.figure(mg.Streamlines([]))
    with pytest.raises(mg.MedGPUError, match="take no maps, threshold"):
        mg.figure(LINES, threshold=2)


def test_a_profile_is_drawn_against_its_distance():
    ramp = GRID.with_data(np.broadcast_to(np.arange(41, dtype=np.float32), GRID.shape))
    (curve,) = mg.figure(mg.tracts.profile(LINES[:1], ramp, nodes=4)).axes[-1].lines
    np.testing.assert_allclose(curve.get_data(), [(0, 20, 40, 60), (5, 15, 25, 35)], atol=1e-3)
