"""Slow trends in time."""

import numpy as np

TREND_DEGREE = 3


def cubic_trends(frames: int) -> np.ndarray:
    """Orthonormal (frames, 3) trends, which have no mean."""
    powers = np.vander(np.linspace(-1, 1, frames), TREND_DEGREE + 1, increasing=True)
    return np.linalg.qr(powers)[0][:, 1:]
