"""Reading a figure as its reader would: by its pixels and its words."""

import io

import numpy as np
from matplotlib.text import Text
from PIL import Image

MNI_SHAPE = (31, 37, 31)
MNI_AFFINE = np.array([[-6.0, 0, 0, 90], [0, 6, 0, -126], [0, 0, 6, -72], [0, 0, 0, 1]])


def blob(centre, width_mm):
    """A Gaussian on the coarse MNI grid."""
    points = np.stack(np.indices(MNI_SHAPE)[::-1], axis=-1) @ MNI_AFFINE[:3, :3].T + MNI_AFFINE[:3, 3]
    return np.exp(-((points - centre) ** 2).sum(axis=-1) / (2 * width_mm**2))


def words(figure):
    """All text, with plain minus signs."""
    texts = [text.get_text() for text in figure.findobj(Text) if text.get_figure() and text in figure.texts]
    return [text.replace("\N{MINUS SIGN}", "-") for text in texts]


def prose(figure):
    return " ".join(words(figure))


def panels(figure, label="slice"):
    return [axes for axes in figure.axes if axes.get_label() == label]


def pixels(figure):
    return np.asarray(Image.open(io.BytesIO(figure.to_bytes())).convert("RGB"), int)


def is_warm(picture):
    return (picture[..., 0] > 200) & (picture[..., 2] < 110)


def is_cold(picture):
    return (picture[..., 2] > 200) & (picture[..., 0] < 130)


def places_in(figure, axes, chosen):
    """(n, 2) data coordinates of the `chosen` pixels of the saved figure that lie in these axes."""
    rows, columns = np.nonzero(chosen)
    display = np.column_stack([columns + 0.5, len(chosen) - rows - 0.5])
    box = axes.get_window_extent()
    inside = ((display > box.min) & (display < box.max)).all(axis=1)
    return axes.transData.inverted().transform(display[inside])


def nearest_letter(figure, axes, place):
    """The side letter of these axes that is nearest to a place in them."""
    box = axes.get_window_extent()
    x = axes.transData.transform(place)[0]
    letters = [(text.get_window_extent(), text.get_text()) for text in figure.texts if text.get_text() in tuple("LRAP")]
    return min((abs(own.x0 - x), letter) for own, letter in letters if box.containsx(own.intervalx.mean()))[1]
