"""What an image's values mean, in NIfTI's codes, whatever the file's format."""

from dataclasses import replace

from napari_medgpu.core.volume import Volume

STATISTICS = range(2, 25)
P = 22
LABELS = 1002
NEURONAMES = 1003
COLOURS = {3: 2003, 4: 2004}
"""By the number of channels."""
COMPONENTS = (1004, 1005, 1006, 1007, 1010, *COLOURS.values())
"""Matrices, vectors, quaternions and colours, whose parts NIfTI keeps along the fifth axis."""
SURFACES = range(3000, 3100)


def marked(volume: Volume, code: int) -> Volume:
    return replace(volume, header=replace(volume.header, intent_code=code))


def holds_colour(volume: Volume) -> bool:
    """Whether the frames are red, green, blue and perhaps alpha."""
    return volume.header.intent_code == COLOURS.get(volume.n_frames)
