"""N4's sharpening of a histogram, which tells how much of each log value is due to the field."""

from pathlib import Path

import numpy as np

from napari_medgpu.compute import Array, Backend, Kernels, read_source
from napari_medgpu.filters.gaussian import FWHM_PER_SIGMA

_BINS = 200
_PADDED_BINS = 512
_STEPS_PER_BIN = 16  # values are counted in whole steps, since sums of floats differ from run to run on a GPU
_BLUR = 0.15 / FWHM_PER_SIGMA  # of the log values, by the field that remains
_WIENER_NOISE = 0.01
_LEAST_RANGE = 1e-3


def load_kernels(backend: Backend) -> Kernels:
    source = read_source(Path(__file__).with_suffix(".cu"))
    return backend.load(source, BINS=_BINS, PADDED_BINS=_PADDED_BINS, STEPS_PER_BIN=_STEPS_PER_BIN)


def excess(backend: Backend, logs: Array) -> Array:
    """How far each float32 log value lies above what a sharpened histogram leads one to expect."""
    if backend.is_gpu:
        kernels = load_kernels(backend)
        out = backend.empty(len(logs))
        kernels.launch("excess", 1, _PADDED_BINS, logs, len(logs), _BLUR, _WIENER_NOISE, _LEAST_RANGE, out)
        return out
    low = float(logs.min())
    width = max(float(logs.max()) - low, _LEAST_RANGE) / (_BINS - 1)
    steps = ((logs - low) * (_STEPS_PER_BIN / width) + 0.5).astype(np.int32)
    counts = np.bincount(steps)
    places = np.arange(len(counts)) / _STEPS_PER_BIN
    below = places.astype(int)
    upper_share = places - below
    histogram = np.bincount(below, counts * (1 - upper_share), _BINS + 1)
    histogram += np.bincount(below + 1, counts * upper_share, _BINS + 1)
    expected = np.interp(places, np.arange(_BINS + 1), _expected_bins(histogram, _BLUR / width))
    return ((places - expected) * width).astype(np.float32).take(steps)


def _expected_bins(histogram: np.ndarray, sigma_bins: float) -> np.ndarray:
    """For each bin, the mean bin that its values came from before a Gaussian blur."""
    bins = np.fft.fftfreq(_PADDED_BINS, 1 / _PADDED_BINS)
    gaussian = np.exp(-0.5 * (bins / sigma_bins) ** 2)
    blur = np.fft.rfft(gaussian / gaussian.sum()).real
    sharp = np.fft.irfft(np.fft.rfft(histogram, _PADDED_BINS) * blur / (blur**2 + _WIENER_NOISE)).clip(0)
    unwrapped = (np.arange(_PADDED_BINS) + (_PADDED_BINS - _BINS) // 2) % _PADDED_BINS - (_PADDED_BINS - _BINS) // 2
    moment, mass = np.fft.irfft(np.fft.rfft([sharp * unwrapped, sharp]) * blur)[:, : len(histogram)]
    return np.divide(moment, mass, out=np.arange(len(histogram), dtype=float), where=mass > 1e-9 * mass.max())
