"""What the kernels are told of a job: its rules, and for iFOD2 the arcs that a step may take."""

import math
from enum import IntEnum
from functools import lru_cache

import numpy as np

from napari_medgpu.core import harmonics

RULES = np.dtype(
    [("seed", "u8")]
    + [(name, "i8") for name in ("first", "places", "place_stride", "place_offset")]
    + [(name, "f4") for name in ("step", "cosine", "cutoff", "min_length")]
    + [(name, "i4") for name in ("most_steps", "stride", "checks", "reach")]
    + [(name, "i4") for name in ("samples", "sticks", "probes", "has_spheres")]
)
"""Seed number n lies in the place (place_offset + n place_stride) % places. A point is kept every `stride` steps, and
the mask is looked at `checks` times a step. A line has room for `reach` points on either side of its seed."""

ARCS = 2048
TRIALS = 1000
HEADROOM_PERCENT = 220
"""The bound of rejection sampling, over the best probe's probability."""
ROUNDNESS_PERMILLE = 50
"""A peak that is flatter than this along one axis is a ridge, which gives no direction."""

_PROBE_SPACING = math.radians(39)  # for order 8. Seven probes then cover a cone of 45 degrees best
_MOST_PROBES = 31  # a warp's lanes, less one


class Stepping(IntEnum):
    ALONG_ARCS = 0
    TO_PEAKS = 1
    ALONG_AXES = 2


class Outcome(IntEnum):
    NO_START = 0
    TOO_SHORT = 1
    ENDED = 2
    STOPPED = 3


@lru_cache(maxsize=8)
def arcs_within(angle: float, step_mm: float, order: int) -> np.ndarray:
    """`ARCS` arcs whose end tangents cover the cone of `angle` radians evenly, and then the probes, as rows of 16.

    A row has, at the end of the arc and at two thirds and one third of it, the offset along the heading and to the
    side, and the tangent likewise. Then come the cosine and the sine of the side's azimuth.
    """
    x, y, z = harmonics.spiral(ARCS, math.cos(angle)).T
    bends = np.concatenate([np.arccos(z) * np.exp(1j * np.arctan2(y, x)), _probes(angle, order)])
    shares = np.array([3, 2, 1]) / 3
    turns = np.abs(bends)[:, None] * shares
    along = step_mm * shares * np.sinc(turns / np.pi)
    aside = step_mm * shares * np.sin(turns / 2) * np.sinc(turns / (2 * np.pi))
    rows = np.zeros((len(bends), 16), np.float32)
    rows[:, :12] = np.stack([along, aside, np.cos(turns), np.sin(turns)], axis=2).reshape(-1, 12)
    rows[:, 12] = np.cos(np.angle(bends))
    rows[:, 13] = np.sin(np.angle(bends))
    return rows


def _probes(angle: float, order: int) -> np.ndarray:
    """A hexagonal lattice within the cone, as complex numbers whose size is the angle from the heading."""
    spacing = min(_PROBE_SPACING * 8 / order, angle * math.sqrt(3) / 2)
    lattice = (np.arange(-4, 5)[:, None] + np.arange(-4, 5) * np.exp(1j * np.pi / 3)).ravel()
    lattice = lattice[np.argsort(np.abs(lattice).round(6), kind="stable")][:_MOST_PROBES]
    bends = lattice * max(spacing, angle / 3.1)
    return np.asarray(bends[np.abs(bends) <= angle])
